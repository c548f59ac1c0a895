"""Records whole episodes of a policy, to imitate or to render."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from purejaxppo.config.pytree import CHECKS, Config
from purejaxppo.envs.base import Step
from purejaxppo.envs.host.lifetime import call_program, release_envs
from purejaxppo.envs.task import Episode, Task
from purejaxppo.loop.evaluation import EvaluationState
from purejaxppo.loop.input_checks import check_evaluation_inputs
from purejaxppo.policy import Policy
from purejaxppo.support.trees import PyTree
from purejaxppo.xla.prng import check_key

CHUNK_STEPS = 128

type Selector = Callable[[Episode, Step], PyTree]
"""Selects the arrays to record from N episodes and the step that they then take."""


class Demonstrations(NamedTuple):
    """The M steps of some episodes, one episode after another."""

    obs: PyTree  # [M, ...], raw
    action: jax.Array  # [M, ...], as the environment received it


def demonstrate(
    rng: jax.Array,
    policy: Policy,
    config: Config,
    num_episodes: int = 10,
    deterministic: bool = True,
) -> Demonstrations:
    """Record whole episodes for `GAIL`. Their lengths set the shapes, so this cannot be jitted.

    Args:
        rng, policy, config, num_episodes, deterministic: As in `evaluate`.

    Returns:
        `(obs, action)`, each [M, ...] for the M steps of all episodes, and of all their agents.

    Raises:
        ValueError: As in `evaluate`, and if an episode does not end.
    """
    check_evaluation_inputs(policy, config)
    count = CHECKS["episodes_per_eval"]("num_episodes", num_episodes)
    steps, finished = record_episodes(rng, policy, config, count, deterministic, _select_pair)
    task = Task.from_config(config)
    if not finished:
        limit = task.get_step_limit()
        raise ValueError(f"an episode had not ended after {limit} steps; give it a time limit")
    obs, action, active = task.merge_agents(jax.tree.map(jnp.asarray, steps))
    pair = task.add_world_state(obs), action
    return Demonstrations(*pair if active is None else jax.tree.map(lambda x: x[active], pair))


def _select_pair(episode: Episode, step: Step) -> PyTree:
    return episode.obs, step.action, step.active


def record_episodes(
    rng: jax.Array,
    policy: Policy,
    config: Config,
    count: int,
    deterministic: bool,
    select: Selector,
) -> tuple[PyTree, bool]:
    """Return `select`'s arrays [M, ...], one episode after another, and whether all ended."""
    task, chunks = Task.from_config(config), []
    with task.env.program_lock:
        state = call_program(task.env, _start_episodes, check_key(rng), policy, config, count)
        try:
            while not state.finished.all() and state.time < task.get_step_limit():
                arguments = (state, policy, config, bool(deterministic), select)
                state, chunk = call_program(task.env, _record_chunk, *arguments)
                chunks.append(jax.device_get(chunk))
        finally:
            release_envs(task.env, state.episode.state, None)

    def concatenate(*parts: np.ndarray) -> np.ndarray:
        module = np if isinstance(parts[0], np.ndarray) else jnp  # PRNG keys stay JAX arrays
        return module.concatenate(parts).swapaxes(0, 1)

    steps, is_active = jax.tree.map(concatenate, *chunks)
    return jax.tree.map(lambda x: x[is_active], steps), bool(state.finished.all())


@functools.partial(jax.jit, static_argnums=3)
def _start_episodes(rng: jax.Array, policy: Policy, config: Config, count: int) -> EvaluationState:
    return EvaluationState.start(rng, policy, Task.from_config(config), count)


@functools.partial(jax.jit, static_argnums=(3, 4))
def _record_chunk(
    state: EvaluationState, policy: Policy, config: Config, deterministic: bool, select: Selector
) -> tuple[EvaluationState, PyTree]:
    def take_step(state: EvaluationState, _: None) -> tuple[EvaluationState, PyTree]:
        next_state, step = state.step(policy, Task.from_config(config), deterministic, policy)
        return next_state, (select(state.episode, step), ~state.finished)

    return jax.lax.scan(take_step, state, length=CHUNK_STEPS)
