"""Scheduling for a CPU, where a data-dependent loop is cheap and the cache is small."""

import functools

import jax
import jax.numpy as jnp

from purejaxppo.algorithm import epochs, rollout
from purejaxppo.algorithm.context import Context
from purejaxppo.algorithm.optimizer import FlatOptimizer, OptimizerState
from purejaxppo.maths.losses import ppo_loss
from purejaxppo.networks.actor_critic import Memory
from purejaxppo.networks.dense import Params
from purejaxppo.policy import Policy
from purejaxppo.support.trees import PyTree, create_zeros, find_largest_divisor
from purejaxppo.xla.platform import count_usable_cores, get_mesh_size
from purejaxppo.xla.sequential_vmap import map_runs_sequentially

# Samples in a chunk of a minibatch. One core needs few enough for its cache; a device that uses
# all cores needs enough to keep them busy.
CHUNK_SIZE_ON_ONE_CORE = 512
CHUNK_SIZE_ON_ALL_CORES = 4096
# Minimum `minibatch_size * parameter_count` at which a loop over runs is faster than `vmap` on one
# core, and minimum `minibatch_size` at which one run keeps several cores busy.
MIN_SEQUENTIAL_WORK = 250_000
MIN_SEQUENTIAL_SIZE = 1024


def estimate_values(
    policy: Policy, records: rollout.StepRecord, memory: Memory, episode_start: jax.Array
) -> rollout.Values:
    """Take `next_value` from the following step, except at the last step and at time limits.

    Each iteration evaluates the earliest remaining one of those in every environment.
    """
    values, step = rollout.estimate_values(policy, records, memory, episode_start), records.step
    num_steps, num_envs = episode_start.shape
    times = jnp.arange(num_steps)[:, None]

    def evaluate_earliest(carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        next_value, is_pending = carry
        earliest = jnp.where(is_pending, times, num_steps - 1).min(0)
        inputs = jax.tree.map(
            lambda x: x[earliest, jnp.arange(num_envs)], (step.obs, values.memories)
        )
        is_earliest = is_pending & (times == earliest)
        next_value = jnp.where(is_earliest, policy.compute_values(*inputs), next_value)
        return next_value, is_pending & ~is_earliest

    is_pending = (step.truncated | (times == num_steps - 1)) & ~step.terminated
    carry = (jnp.roll(values.value, -1, axis=0), is_pending)
    next_value, _ = jax.lax.while_loop(lambda carry: carry[1].any(), evaluate_earliest, carry)
    return values._replace(next_value=next_value)


def run_gradient_steps(
    optimizer: FlatOptimizer,
    state: OptimizerState,
    gradient_function: epochs.GradientFunction,
    minibatches: jax.Array,
    context: Context,
) -> epochs.StepsResult:
    """Keep the matrices in the cache: large minibatches in chunks, and vmapped runs in a loop."""
    config = context.config
    sample_count = config.rollout_size * context.task.env.rows_per_env
    size = sample_count // config.env_shares // config.num_minibatches
    limit = CHUNK_SIZE_ON_ALL_CORES if get_mesh_size() == 1 else CHUNK_SIZE_ON_ONE_CORE
    chunk_size = find_largest_divisor(size, at_most=limit)
    # Another loss may relate a minibatch's samples to each other, so it has to see them all.
    is_mean = config.loss is ppo_loss and not config.normalizes_minibatches
    if is_mean and config.memory is None and limit // 4 <= chunk_size < size:
        gradient_function = functools.partial(_average_chunks, gradient_function, chunk_size)

    def run_steps() -> epochs.StepsResult:
        return epochs.run_gradient_steps(optimizer, state, gradient_function, minibatches, context)

    work = size * sum(leaf.size for leaf in state.params.values())
    fills_cores = count_usable_cores() <= get_mesh_size() or size >= MIN_SEQUENTIAL_SIZE
    is_sequential = config.num_devices == 1 and work >= MIN_SEQUENTIAL_WORK and fills_cores
    return map_runs_sequentially(run_steps) if is_sequential else run_steps()


def _average_chunks(
    gradient_function: epochs.GradientFunction, chunk_size: int, params: Params, indices: jax.Array
) -> tuple[Params, epochs.Report]:
    chunks = indices.reshape(-1, chunk_size)
    jitted = jax.jit(gradient_function)  # so that `eval_shape` and the loop share one trace

    def add_chunk(mean: PyTree, chunk: jax.Array) -> tuple[PyTree, None]:
        return jax.tree.map(lambda m, x: m + x / len(chunks), mean, jitted(params, chunk)), None

    return jax.lax.scan(add_chunk, create_zeros(jitted.eval_shape(params, chunks[0])), chunks)[0]
