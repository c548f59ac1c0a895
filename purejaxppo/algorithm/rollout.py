"""The first phase of an update: run T steps in each of N environments, and estimate values.

With A agents in each environment, every agent is a row, and N * A takes the place of N.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from purejaxppo.algorithm.autoreset import (
    AutoResetStrategy,
    PoolFactory,
    create_refilled_pool,
    select_autoreset,
)
from purejaxppo.algorithm.context import Context
from purejaxppo.algorithm.host_envs import call_with_envs
from purejaxppo.algorithm.opponents import Opponents
from purejaxppo.algorithm.state import EnvBatchState, State
from purejaxppo.config.pytree import Config
from purejaxppo.envs.base import Step
from purejaxppo.envs.specs import ActionSpec, InputSpec
from purejaxppo.envs.task import Episode, Task
from purejaxppo.envs.world_state import gather_world_state
from purejaxppo.maths.distributions import Distribution
from purejaxppo.maths.losses import Batch, ppo_loss
from purejaxppo.networks.actor_critic import Memory
from purejaxppo.policy import Policy
from purejaxppo.support import trees
from purejaxppo.support.trees import PyTree, Struct, merge_axes, split_axis, static_field
from purejaxppo.xla.packing import scan_packed
from purejaxppo.xla.prng import separate_keys, split, to_fast_key

MAX_PACKED_SIZE = 16  # values for each environment, in an array that the scan packs
MAX_CRITIC_ROWS = 8192  # observations evaluated at once, which bounds a large rollout's memory


class Transitions(Struct):
    """Raw environment steps: every array is [T, N, ...]."""

    obs: PyTree
    action: jax.Array  # as the environment received it
    reward: jax.Array
    next_obs: PyTree  # at the end of an episode its final observation, not the next one's first
    terminated: jax.Array
    truncated: jax.Array
    info: dict[str, jax.Array]  # the entries named in `log_info`
    input_specs: tuple[InputSpec, ...] = static_field()
    action_spec: ActionSpec = static_field()
    # False for a finished agent or a host environment's reset step; None if neither can occur.
    active: jax.Array | None = dataclasses.field(default=None, kw_only=True)

    @property
    def done(self) -> jax.Array:
        return self.terminated | self.truncated


class Rollout(Transitions):
    """Transitions, with the outputs of the policy that collected them."""

    sample: jax.Array  # the action as drawn from `distribution`
    distribution: Distribution
    log_prob: jax.Array
    value: jax.Array  # in scaled reward units
    next_value: jax.Array  # of `next_obs`; undefined where the episode terminated
    episode_start: jax.Array
    reference: Distribution | None  # the reference policy's distribution

    def to_transitions(self) -> Transitions:
        fields = dataclasses.fields(Transitions)  # type: ignore[arg-type]
        return Transitions(**{field.name: getattr(self, field.name) for field in fields})

    def to_batch(self, advantage: jax.Array, target: jax.Array, config: Config) -> Batch:
        """Return the samples [T, N] that the loss reads."""
        outputs = (self.distribution, self.log_prob, self.value)
        batch = Batch(self.obs, self.sample, *outputs, advantage, target, self.reference)
        if config.loss is ppo_loss:
            return batch
        names = ("next_obs", "reward", "terminated", "truncated")
        return batch.replace(**{name: getattr(self, name) for name in names})


class Draws(NamedTuple):
    """A rollout's randomness [T, N, ...], drawn before the loop to keep its body short."""

    noise: jax.Array  # for sampling actions
    keys: jax.Array  # for the environments' steps
    resets: PyTree


class StepRecord(NamedTuple):
    obs: PyTree
    head: jax.Array  # the actor's output
    sample: jax.Array
    step: Step  # without the environment's state
    # If a backend runs the critic inside the loop.
    value: jax.Array | None = None
    next_value: jax.Array | None = None


class Values(NamedTuple):
    """The critic's outputs [T, N, ...]."""

    value: jax.Array
    next_value: jax.Array
    memories: Memory  # after each step


class Stepper(NamedTuple):
    """A rollout's step, from the actor's output onwards."""

    policy: Policy
    task: Task
    autoreset: AutoResetStrategy
    opponents: Opponents | None = None  # past policies, in a turn-based game

    @classmethod
    def create(
        cls,
        rng: jax.Array,
        policy: Policy,
        episode: Episode,
        context: Context,
        create_pool: PoolFactory = create_refilled_pool,
    ) -> tuple["Stepper", Draws]:
        shape = (context.config.num_steps, len(jax.tree.leaves(episode.obs)[0]))
        noise_key, step_key, reset_key = separate_keys(rng, 3)
        is_built_in = isinstance(policy.architecture.distribution, str)
        rows = (shape[0], shape[1] * context.task.env.rows_per_env)
        noise = policy.draw_noise(to_fast_key(noise_key) if is_built_in else noise_key, rows)
        autoreset = select_autoreset(context.task, reset_key, episode, shape, create_pool)
        draws = Draws(noise, split(step_key, shape), autoreset.draws)
        return cls(policy, context.task, autoreset), draws

    def step(
        self,
        head: jax.Array,
        episode: Episode,
        pool: PyTree,
        draws: Draws,
        sample: jax.Array | None = None,
    ) -> tuple[Episode, PyTree, StepRecord]:
        """Sample actions from `head` [N, F], step `episode` [N], and reset it where it ends.

        A backend that has already drawn from `head` passes its `sample`.
        """
        task, obs = self.task, self.task.merge_agents(episode.obs)
        if sample is None:
            sample = self.policy.create_distribution(head, obs).sample_from(draws.noise)
        if self.opponents is not None:
            _, opponent_indices = pool
            sample = self.opponents.insert_moves(opponent_indices, obs, draws.noise, sample)
        action = task.split_agents(self.policy.to_env_action(sample))
        step = jax.vmap(task.step)(draws.keys, episode, action)
        rows = task.merge_agents(step.replace(state=None, restart_obs=None))
        done = task.reduce_agents(jnp.all, rows.done)
        pool, episode = self.autoreset.reset(pool, draws.resets, episode.apply_step(step), done)
        return episode, pool, StepRecord(obs, head, sample, rows)


def scan_env_steps(
    stepper: Stepper, workers: EnvBatchState, draws: Draws, unroll: int = 1
) -> tuple[EnvBatchState, StepRecord]:
    """Step the actor and the environments T times; the records are [T, N, ...]."""
    policy = stepper.policy

    def run_step(carry: PyTree, draws: Draws) -> tuple[PyTree, StepRecord]:
        episode, is_start, memory, pool = carry
        obs = stepper.task.merge_agents(episode.obs)
        features, memories = policy.compute_features("actor", obs, memory, is_start[None])
        head = policy.apply_actor_head(features)
        episode, pool, record = stepper.step(head, episode, pool, draws)
        return (episode, record.step.done, memory | _get_last(memories), pool), record

    carry = (workers.episode, workers.episode_start, workers.memory, stepper.autoreset.pool)
    max_size = MAX_PACKED_SIZE * len(workers.episode_start)
    (episode, is_start, memory, _), records = scan_packed(run_step, carry, draws, max_size, unroll)
    return workers.replace(episode=episode, episode_start=is_start, memory=memory), records


def estimate_values(
    policy: Policy, records: StepRecord, memory: Memory, episode_start: jax.Array
) -> Values:
    """Run the critic on every observation and its successor, from its `memory` [N]."""

    def evaluate_span(memory: Memory, span: PyTree) -> tuple[Memory, Values]:
        obs, next_obs, is_start = span
        features, memories = policy.compute_features("critic", merge_axes(obs), memory, is_start)
        next_value = policy.compute_values(merge_axes(next_obs), merge_axes(memories))
        values = split_axis((policy.apply_critic_head(features), next_value), is_start.shape)
        return memory | _get_last(memories), Values(*values, memories)

    num_steps, num_envs = episode_start.shape
    length = trees.find_largest_divisor(num_steps, at_most=MAX_CRITIC_ROWS // num_envs)
    spans = split_axis(
        (records.obs, records.step.obs, episode_start), (num_steps // length, length)
    )
    return merge_axes(jax.lax.scan(evaluate_span, memory, spans)[1])


def collect_rollout(
    rng: jax.Array,
    state: State,
    context: Context,
    scan_env_steps: Callable[..., tuple[EnvBatchState, StepRecord]] = scan_env_steps,
    estimate_values: Callable[..., Values] = estimate_values,
    create_pool: PoolFactory = create_refilled_pool,
) -> tuple[State, Rollout]:
    """Do as `collect` does. A backend may replace either loop, and the pool of costly resets."""
    policy, initial = state.policy, state.workers
    stepper, draws = Stepper.create(rng, policy, initial.episode, context, create_pool)
    if state.opponents is not None:
        opponents = Opponents.draw(rng, state, context.config.num_steps)
        autoreset = opponents.extend_autoreset(stepper.autoreset)
        stepper = stepper._replace(autoreset=autoreset, opponents=opponents)
        draws = draws._replace(resets=autoreset.draws)
    workers, records = scan_env_steps(stepper, initial, draws)
    if stepper.opponents is not None:
        indices = stepper.opponents.get_final_indices(records.step.done)
        workers = workers.replace(opponent_index=indices)
    obs, next_obs = (context.task.defer_world_state(x, 2) for x in (records.obs, records.step.obs))
    records = records._replace(obs=obs, step=records.step.replace(obs=next_obs))
    step, obs = records.step, merge_axes(records.obs)
    shape, done = step.reward.shape, step.done
    episode_start = jnp.concatenate([initial.episode_start[None], done[:-1]])
    values = estimate_values(policy, records, initial.memory, episode_start)
    workers = workers.replace(memory=workers.memory | _get_last(values.memories))

    reference = None
    if (frozen := context.config.reference_policy) is not None:
        frozen, memory = (
            frozen.convert_action_bounds(policy.action_bounds),
            initial.reference_memory,
        )
        features, memories = frozen.compute_features("actor", obs, memory, episode_start)
        reference = frozen.create_distribution(frozen.apply_actor_head(features), obs)
        workers = workers.replace(reference_memory=memory | _get_last(memories))

    distribution = split_axis(policy.create_distribution(merge_axes(records.head), obs), shape)
    action = split_axis(policy.to_env_action(merge_axes(records.sample)), shape)
    return state.replace(workers=workers), Rollout(
        obs=gather_world_state(records.obs),
        action=action if step.action is None else step.action,
        reward=step.reward,
        next_obs=gather_world_state(step.obs),
        terminated=step.terminated,
        truncated=step.truncated,
        info=step.info,
        input_specs=policy.architecture.inputs,
        action_spec=policy.architecture.action,
        active=step.active,
        sample=records.sample,
        distribution=distribution,
        log_prob=distribution.log_prob(records.sample),
        value=values.value,
        next_value=values.next_value,
        episode_start=episode_start,
        reference=split_axis(reference, shape),
    )


def collect(rng: jax.Array, state: State, config: Config) -> tuple[State, Rollout]:
    """Run the policy for `config.num_steps` steps, without learning.

    Args:
        rng: Key for the actions and the environments.
        state: Training state from `init` or `Result.state`.
        config: The state's config.

    Returns:
        The state with its environments advanced, and the steps [num_steps, num_envs, ...].
    """
    context = Context.from_config(config)
    policy = state.policy.convert_action_bounds(context.task.action_bounds())
    program = functools.partial(collect_rollout, rng, context=context)
    return call_with_envs(context.task.env, program, state.replace(policy=policy))


def _get_last(memories: Memory) -> Memory:
    return jax.tree.map(lambda x: x[-1], memories)
