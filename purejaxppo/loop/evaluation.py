"""Runs whole episodes with a fixed policy."""

import functools
import math
from collections.abc import Collection
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from purejaxppo.algorithm.agent_sums import (
    add_step,
    create_agent_sums,
    list_info_names,
    summarize_episodes,
)
from purejaxppo.algorithm.metrics import Evaluation
from purejaxppo.config.pytree import CHECKS, Config
from purejaxppo.divergence import check_not_diverged
from purejaxppo.envs.base import PLAYER_KEY, Step
from purejaxppo.envs.host.lifetime import call_program, release_envs
from purejaxppo.envs.task import Episode, Task
from purejaxppo.loop.input_checks import check_evaluation_inputs
from purejaxppo.loop.random_actions import sample_random_actions
from purejaxppo.policy import Memory, Policy
from purejaxppo.support.trees import PyTree, Struct, select_tree
from purejaxppo.xla.prng import check_key


class EvaluationState(Struct):
    """N episodes that run in parallel and are never reset."""

    rng: jax.Array
    time: jax.Array
    episode: Episode  # [N]
    memory: Memory  # [N * A]
    finished: jax.Array  # [N]

    @classmethod
    def start(cls, rng: jax.Array, policy: Policy, task: Task, count: int) -> Self:
        _check_actions("policy", policy, task)
        task.env.check_num_envs(count)
        start_key, rng = jax.random.split(rng)
        episode = jax.vmap(task.start)(jax.random.split(start_key, count))
        memory = policy.initial_memory(count * task.env.rows_per_env)
        return cls(rng, jnp.int32(0), episode, memory, jnp.zeros(count, bool))

    def step(
        self, policy: Policy, task: Task, deterministic: bool, opponent: Policy | None = None
    ) -> tuple[Self, Step]:
        """Return the next state, and a `Step` [N] whose `action` is set.

        In a turn-based game `policy` moves first in the even episodes, and a missing `opponent`
        moves at random.
        """
        action_key, step_key = jax.random.split(jax.random.fold_in(self.rng, self.time))
        obs, key = task.merge_agents(self.episode.obs), None if deterministic else action_key
        action, memory = policy.step(self.memory, obs, key)
        if task.env.is_turn_based:
            reply = (
                sample_random_actions(action_key, task, obs)
                if opponent is None
                else opponent.act(obs, key)
            )
            action = select_tree(obs[PLAYER_KEY] == _get_players(len(action)), action, reply)
        action = jax.vmap(task.clip_action)(self.episode, task.split_agents(action))
        step = jax.vmap(task.step)(jax.random.split(step_key, len(action)), self.episode, action)
        finished = self.finished | task.reduce_agents(jnp.all, task.merge_agents(step.done))
        episode = self.episode.apply_step(step)
        # A finished episode keeps its previous state: a step from a final one may be undefined.
        if not task.env.runs_on_host:
            episode = select_tree(finished, self.episode, episode)
        state = self.replace(time=self.time + 1, episode=episode, memory=memory, finished=finished)
        return state, step.replace(action=action)


def _check_actions(label: str, policy: Policy, task: Task) -> None:
    if policy.architecture.action != task.action_spec:
        raise ValueError(
            f"the {label} gives {policy.architecture.action}, but {task.env.name} takes "
            f"{task.action_spec}; it was trained on another environment"
        )


def _get_players(count: int) -> np.ndarray:
    """The evaluated policy's player in each of `count` games."""
    return np.arange(count, dtype=np.int32) % 2


def list_evaluation_updates(config: Config) -> np.ndarray:
    """The update counts [num_evals] at which training evaluates: evenly spaced, up to the last."""
    return np.arange(1, config.num_evals + 1) * config.num_updates // config.num_evals


def create_empty_evaluation(task: Task, *shape: int) -> Evaluation:
    zeros = jnp.zeros(shape, jnp.float32)
    info_sums = dict.fromkeys(list_info_names(task), zeros)
    return Evaluation(zeros, jnp.zeros(shape, jnp.int32), info_sums, jnp.zeros(shape, bool))


def evaluate(
    rng: jax.Array,
    policy: Policy,
    config: Config,
    num_episodes: int = 128,
    deterministic: bool = True,
    *,
    opponent: Policy | None = None,
) -> Evaluation:
    """Run exactly one whole episode from each of `num_episodes` resets.

    Args:
        rng: PRNG key.
        policy: The policy of one run.
        config: Supplies `env`, `env_params`, `randomize` and `log_info`.
        num_episodes: Number of episodes; a static, positive integer.
        deterministic: Whether to take the most likely action, or else sample one.
        opponent: In a turn-based game, the other player's policy; None moves at random. The
            returns are those of `policy`, which moves first in the even episodes.

    Returns:
        An `Evaluation` whose arrays have shape [num_episodes], and `agent_returns`
        [num_episodes, agents].

    Raises:
        ValueError: If `policy` does not fit the environment or, outside `jit`, `env_params` has
            a NaN, changes a field that is never read or gives invalid action bounds.
        FloatingPointError: If the policy's run has diverged. Under `jit`, the returns are NaN.
    """
    return run_evaluation(rng, policy, config, num_episodes, deterministic, None, opponent)


def run_evaluation(
    rng: jax.Array,
    policy: Policy,
    config: Config,
    num_episodes: int,
    deterministic: bool,
    checked_fields: Collection[str] | None = (),
    opponent: Policy | None = None,
) -> Evaluation:
    """As `evaluate`, but only `checked_fields` must be read: a saved run may change others."""
    check_evaluation_inputs(policy, config, checked_fields)
    check_not_diverged(policy.divergence)
    count = CHECKS["episodes_per_eval"]("num_episodes", num_episodes)
    task = Task.from_config(config)
    if opponent is not None:
        _check_opponent(opponent, task)
    arguments = (check_key(rng), policy, opponent, config, count, bool(deterministic))
    return call_program(task.env, _evaluate, *arguments)


def _check_opponent(opponent: Policy, task: Task) -> None:
    if not isinstance(opponent, Policy):
        raise TypeError(f"opponent must be a Policy or None, not {type(opponent).__name__}")
    if not task.env.is_turn_based:
        raise ValueError(f"opponent is for two-player games, not {task.env.name}")
    _check_actions("opponent", opponent, task)
    check_not_diverged(opponent.divergence)


@functools.partial(jax.jit, static_argnums=(4, 5))
def _evaluate(
    rng: jax.Array,
    policy: Policy,
    opponent: Policy | None,
    config: Config,
    count: int,
    deterministic: bool,
) -> Evaluation:
    task = Task.from_config(config)
    run = functools.partial(_run_episodes, policy, opponent, task, deterministic)
    if not task.env.runs_on_host:
        return run(count, rng)
    # The host holds `num_envs` environments, which run one round of episodes after another.
    keys = jax.random.split(rng, math.ceil(count / config.num_envs))
    rounds = jax.lax.map(functools.partial(run, config.num_envs), keys)
    return jax.tree.map(lambda x: x.ravel()[:count], rounds)


def _run_episodes(
    policy: Policy,
    opponent: Policy | None,
    task: Task,
    deterministic: bool,
    count: int,
    rng: jax.Array,
) -> Evaluation:
    type Carry = tuple[EvaluationState, jax.Array]

    def take_step(carry: Carry) -> Carry:
        state, sums = carry
        next_state, step = state.step(policy, task, deterministic, opponent)
        reward = step.reward.reshape(count, -1)
        if task.env.is_turn_based:
            reward = select_tree(jnp.asarray(_get_players(count) == 0), reward, -reward)
        reward += jax.vmap(_sum_nans)(state.episode.obs)[:, None]
        active = step.active if task.env.agent_count else None
        updated = add_step(task, sums, reward, step.info, active)
        return next_state, select_tree(state.finished, sums, updated)

    def is_running(carry: Carry) -> jax.Array:
        return ~carry[0].finished.all() & (carry[0].time < task.get_step_limit())

    start = EvaluationState.start(rng, policy, task, count), create_agent_sums(task, count)
    state, sums = jax.lax.while_loop(is_running, take_step, start)
    sums = release_envs(task.env, state.episode.state, sums)
    returns, lengths, info_sums = summarize_episodes(task, sums)
    # Under `jit`, where `evaluate` cannot raise, the returns of a diverged policy read NaN.
    finished = state.finished & (policy.divergence.update == 0)
    return Evaluation(returns, lengths.astype(jnp.int32), info_sums, finished)


def _sum_nans(obs: PyTree) -> jax.Array:
    """Return NaN if `obs` holds one, else 0. A NaN state passes every test for termination."""
    sums = (jnp.where(jnp.isnan(x), x, 0).sum() for x in jax.tree.leaves(obs))
    return jnp.asarray(sum(sums), jnp.float32)
