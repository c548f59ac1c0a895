"""The XLA program for a GPU or TPU: few launches, and no loop whose length depends on data."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from purejaxppo.algorithm import epochs, rollout
from purejaxppo.algorithm.autoreset import MAX_PREDRAWN_SIZE, AutoResetStrategy
from purejaxppo.algorithm.context import Context
from purejaxppo.algorithm.epochs import GradientFunction, Report, Sequences
from purejaxppo.algorithm.rollout import Draws, Rollout, Stepper, StepRecord, Values
from purejaxppo.algorithm.state import EnvBatchState, State
from purejaxppo.config.pytree import Config
from purejaxppo.envs.task import Episode, Task
from purejaxppo.kernels.dense_scatter import call_with_dense_scatters
from purejaxppo.maths.losses import Outputs, ppo_loss
from purejaxppo.networks.actor_critic import Memory
from purejaxppo.networks.architecture import ROLES
from purejaxppo.networks.dense import Params, apply_dense, apply_mlp
from purejaxppo.policy import Policy
from purejaxppo.support.trees import PyTree, create_zeros, merge_axes, select_tree
from purejaxppo.xla.packing import scan_packed
from purejaxppo.xla.prng import split

UNROLLED_STEPS = 4  # of the rollout; they share the loop's counter, copies and output writes
MAX_DENSE_SCATTER_SIZE = 4096  # elements for each environment


class PolicyOutputs(NamedTuple):
    """What the networks give for one step's observations [N]. None leaves it to the algorithm."""

    head: jax.Array
    sample: jax.Array | None = None
    value: jax.Array | None = None


type PolicyStep = Callable[[PyTree, PyTree, jax.Array], tuple[PolicyOutputs, jax.Array]]
"""From observations, the last step's final ones and noise, to the outputs and the final values."""


class _DenseStepper(Stepper):
    def step(self, head: jax.Array, *arguments: PyTree, **options: PyTree) -> PyTree:
        step = functools.partial(super().step, head, *arguments, **options)
        return call_with_dense_scatters(step, MAX_DENSE_SCATTER_SIZE * len(head))


def collect_rollout(
    rng: jax.Array,
    state: State,
    context: Context,
    create_policy_step: Callable[[Policy], PolicyStep] | None = None,
) -> tuple[State, Rollout]:
    """Store a large observation once, by evaluating its successor inside the loop."""
    workers = state.workers
    obs_size = sum(x.size for x in jax.tree.leaves(workers.episode.obs)) // len(
        workers.episode_start
    )
    has_critic_inputs = not context.task.env.defers_world_state
    if obs_size > MAX_PREDRAWN_SIZE and not workers.memory and has_critic_inputs:
        create_policy_step = create_policy_step or _create_xla_policy_step
    scan_env_steps: Callable[..., PyTree] = rollout.scan_env_steps
    estimate_values = rollout.estimate_values
    if create_policy_step:
        scan_env_steps = functools.partial(_scan_with_critic, create_policy_step(state.policy))
        estimate_values = _estimate_remaining_values
    # A costly environment or a user's network would take as many times longer to compile.
    is_cheap = not context.task.env.costly_reset and context.config.actor == "mlp"

    def scan(stepper: Stepper, workers: EnvBatchState, draws: Draws) -> PyTree:
        if is_cheap:
            return scan_env_steps(_DenseStepper(*stepper), workers, draws, UNROLLED_STEPS)
        return scan_env_steps(stepper, workers, draws)

    return rollout.collect_rollout(rng, state, context, scan, estimate_values, _create_cyclic_pool)


def create_gradient_function(policy: Policy, data: Sequences, config: Config) -> GradientFunction:
    # Another loss may read the features, and with split="networks" a device has one network.
    if config.loss is not ppo_loss or config.split == "networks" or not _has_twin_mlps(policy):
        return epochs.create_gradient_function(policy, data, config)

    def compute_minibatch_loss(params: Params, indices: jax.Array) -> tuple[jax.Array, Report]:
        batch, networks = merge_axes(data.take(indices).batch), policy.replace(params=params)
        head, value = _apply_twin_mlps(networks, networks.encode_flat("actor", batch.obs))
        distribution = networks.create_distribution(head, batch.obs)
        return epochs.compute_loss(
            Outputs(distribution, distribution.log_prob(batch.action), value), batch, config
        )

    return jax.grad(compute_minibatch_loss, has_aux=True)


def _has_twin_mlps(policy: Policy) -> bool:
    """Whether the actor and the critic are separate MLPs that differ only in their heads."""
    architecture = policy.architecture
    is_mlp = architecture.actor == architecture.critic == "mlp" and architecture.memory is None
    has_same_inputs = architecture.actor_inputs == architecture.critic_inputs
    has_one_value = architecture.critic_head is None
    return is_mlp and has_same_inputs and has_one_value and bool(architecture.hidden_sizes)


def _apply_twin_mlps(policy: Policy, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Map inputs [B, F], or [2, B, F] by role, to the actor's head [B, H] and the values [B]."""
    actor, critic = (
        {"torso": policy.params[role]["torso"], "head": policy.params[role]["head"]}
        for role in ROLES
    )
    critic = jax.tree.map(
        lambda a, c: jnp.pad(c, [(0, n - m) for n, m in zip(a.shape, c.shape, strict=True)]),
        actor,
        critic,
    )

    def apply_network(params: Params, x: jax.Array) -> jax.Array:
        x = apply_mlp(params["torso"]["mlp"], x, policy.architecture.activation, policy.matmul)
        return apply_dense(params["head"], x, policy.matmul)

    stacked = jax.tree.map(lambda *pair: jnp.stack(pair), actor, critic)
    heads = jax.vmap(apply_network, (0, 0 if x.ndim == 3 else None))(stacked, x)
    return heads[0], heads[1, :, 0]


def _create_xla_policy_step(policy: Policy) -> PolicyStep:
    def apply_networks(obs: PyTree, final_obs: PyTree, noise: jax.Array) -> PyTree:
        if _has_twin_mlps(policy):
            inputs = jnp.stack([policy.encode_flat("actor", x) for x in (obs, final_obs)])
            head, final_value = _apply_twin_mlps(policy, inputs)
            return PolicyOutputs(head), final_value
        features, _ = policy.compute_features("actor", obs, {}, jnp.zeros((1, len(noise)), bool))
        return PolicyOutputs(policy.apply_actor_head(features)), policy.compute_values(
            final_obs, {}
        )

    return apply_networks


def _scan_with_critic(
    step_policy: PolicyStep, stepper: Stepper, workers: EnvBatchState, draws: Draws, unroll: int = 1
) -> tuple[EnvBatchState, StepRecord]:
    merge_agents, num_steps = stepper.task.merge_agents, len(draws.noise)

    def run_step(carry: PyTree, inputs: PyTree) -> tuple[PyTree, StepRecord]:
        (outputs, episode, pool, all_obs), (time, draws, next_noise) = carry, inputs
        episode, pool, record = stepper.step(outputs.head, episode, pool, draws, outputs.sample)
        # Under vmap a stacked output is [T, runs, N], and would be copied to [runs, T * N].
        all_obs = jax.tree.map(
            lambda xs, x: jax.lax.dynamic_update_index_in_dim(xs, x, time, 0), all_obs, record.obs
        )
        upcoming, next_value = step_policy(merge_agents(episode.obs), record.step.obs, next_noise)
        record = record._replace(obs=None, value=outputs.value, next_value=next_value)
        return (upcoming, episode, pool, all_obs), record

    obs = merge_agents(workers.episode.obs)
    carry = (
        step_policy(obs, obs, draws.noise[0])[0],
        workers.episode,
        stepper.autoreset.pool,
        create_zeros(obs, num_steps),
    )
    inputs = jnp.arange(num_steps, dtype=jnp.uint32), draws, jnp.roll(draws.noise, -1, 0)
    max_size = rollout.MAX_PACKED_SIZE * len(workers.episode_start)
    (_, episode, _, all_obs), records = scan_packed(run_step, carry, inputs, max_size, unroll)
    done = records.step.done[-1]
    return workers.replace(episode=episode, episode_start=done), records._replace(obs=all_obs)


def _estimate_remaining_values(
    policy: Policy, records: StepRecord, memory: Memory, episode_start: jax.Array
) -> Values:
    # Unless a hook reads `next_obs`, nothing else does, and XLA does not store it.
    assert records.next_value is not None
    if records.value is not None:
        return Values(records.value, records.next_value, memories={})
    once = records._replace(step=records.step.replace(obs=records.obs))
    values = rollout.estimate_values(policy, once, memory, episode_start)
    return values._replace(next_value=records.next_value)


def _create_cyclic_pool(
    task: Task, rng: jax.Array, episode: Episode, num_envs: int
) -> AutoResetStrategy:
    """Draw N initial states before the loop. Only a rollout with more than N resets repeats one."""
    episodes = jax.vmap(task.start)(split(rng, num_envs))

    def reset(
        used_count: jax.Array, draws: None, episode: Episode, done: jax.Array
    ) -> tuple[jax.Array, Episode]:
        indices = (used_count + jnp.cumsum(done, dtype=jnp.int32) - 1) % num_envs
        initial = jax.tree.map(lambda x: jnp.take(x, indices, 0, mode="clip"), episodes)
        return used_count + done.sum(dtype=jnp.int32), select_tree(done, initial, episode)

    return AutoResetStrategy(reset, pool=jnp.int32(0))
