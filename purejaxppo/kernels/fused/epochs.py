"""All gradient steps of an update, in one block or spread over the GPU."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree

from purejaxppo.algorithm.context import Context
from purejaxppo.algorithm.epochs import Report, Sequences, draw_minibatches
from purejaxppo.config.pytree import Config
from purejaxppo.kernels.fused.gradients import MinibatchProblem
from purejaxppo.kernels.fused.loss import SampleLoss
from purejaxppo.kernels.fused.one_block import run_in_one_block
from purejaxppo.kernels.fused.optimizer import KernelOptimizer, Totals, TrainState
from purejaxppo.kernels.fused.run_count import select_by_run_count
from purejaxppo.kernels.fused.spread import compute_spread_gradient, run_spread
from purejaxppo.kernels.target import Target
from purejaxppo.networks.architecture import ROLES
from purejaxppo.policy import Policy
from purejaxppo.support.trees import PyTree, flatten_with_names, merge_axes

MAX_TILES_IN_ONE_BLOCK = 8


def run_epochs(
    target: Target,
    rng: jax.Array,
    policy: Policy,
    optimizer_state: PyTree,
    data: Sequences,
    context: Context,
    is_spread: bool = False,
) -> tuple[Policy, PyTree, Report]:
    """Replaces `algorithm.epochs.run_epochs`."""
    config = context.config
    minibatches = draw_minibatches(rng, data, config)
    problem = MinibatchProblem(
        policy, config, merge_axes(data.batch), minibatches, target.has_wgmma
    )
    compute_gradient = functools.partial(
        compute_spread_gradient, problem, target.multiprocessor_count
    )

    def take_steps(optimizer: KernelOptimizer, state: TrainState) -> TrainState:
        spread = functools.partial(
            run_spread, compute_gradient, len(minibatches), context.devices, optimizer, state
        )
        one_block = functools.partial(run_in_one_block, problem, optimizer, state, target)
        if is_spread or config.env_shares > 1:  # devices average each gradient between two kernels
            return spread()
        if problem.tile_count <= MAX_TILES_IN_ONE_BLOCK:
            return one_block()
        # Enough runs fill the GPU with one block each.
        return select_by_run_count(spread, one_block, target.multiprocessor_count // 4)

    return train_flat_state(take_steps, problem.loss, policy, optimizer_state, config)


def create_totals(loss: SampleLoss) -> jax.Array:
    """Return the `Totals` before the first step, as a vector."""
    return Totals(jnp.zeros(loss.metric_count, jnp.float32), *jnp.zeros(3, jnp.float32)).to_vector()


def train_flat_state(
    take_steps: Callable[[KernelOptimizer, TrainState], TrainState],
    loss: SampleLoss,
    policy: Policy,
    optimizer_state: PyTree,
    config: Config,
) -> tuple[Policy, PyTree, Report]:
    """Apply `take_steps` to the parameters and Adam's moments as vectors; average the metrics."""
    params, unravel = ravel_pytree(policy.params)
    moments = (
        ravel_pytree({role: getattr(optimizer_state[role], name) for role in ROLES})[0]
        for name in ("mu", "nu")
    )
    kl_index = list(flatten_with_names(loss.report)).index("approx_kl")
    actor_size = sum(leaf.size for leaf in jax.tree.leaves(policy.params["actor"]))
    optimizer = KernelOptimizer(config, optimizer_state["actor"].count, kl_index, actor_size)
    state = take_steps(optimizer, TrainState._make([params, *moments, create_totals(loss)]))

    totals = Totals.from_vector(state.totals)
    report = jax.tree.unflatten(jax.tree.structure(loss.report), totals.metrics / totals.evaluated)
    report["grad_norm"] = totals.grad_norm / totals.evaluated
    if config.kl_stop is not None:
        report["extras"]["gradient_steps"] = totals.applied
    params, first_moment, second_moment = map(unravel, state[:3])
    count = optimizer.initial_count + totals.applied.astype(jnp.int32)
    optimizer_state = {
        role: optax.ScaleByAdamState(count, first_moment[role], second_moment[role])
        for role in ROLES
    }
    return policy.replace(params=params), optimizer_state, report
