"""Describes what a host environment does, by its settings and a short seeded rollout."""

import contextlib
import time

import jax
import numpy as np
from gymnasium.vector import VectorEnv

from purejaxppo.envs.adapting import get_packages
from purejaxppo.envs.base import Probe
from purejaxppo.envs.host.sampling import create_action_sampler
from purejaxppo.envs.host.session import Session
from purejaxppo.envs.host.source import Params, Source
from purejaxppo.envs.host.vector_envs import find_attribute
from purejaxppo.support.trees import PyTree

PROBE_STEPS, PROBE_SECONDS = 256, 2.0  # a rollout ends at the first of these limits
# Fields of EnvPool's config that do not change the task.
_ENVPOOL_RUNTIME_FIELDS = ("num_", "batch_", "seed", "env_seed", "thread_", "base_", "render_")


def probe_source(source: Source, params: Params) -> Probe:
    """Record the first environment's steps, which do not depend on its autoreset mode."""
    with source.program_lock, source.step_lock:
        session = source.create_session(1, 0, params)
        with contextlib.closing(session):
            probe = Probe(settings=_read_settings(session.env), series={})
            # Training reports a failure itself, unless this one leaves the user's object broken.
            with contextlib.suppress(*(() if source.fixed_count else (Exception,))):
                _record_rollout(session, probe["series"])
    return probe


def _read_settings(env: VectorEnv) -> dict[str, str]:
    if "envpool" not in get_packages(env.unwrapped):
        # The first is the attribute of `TimeLimit`, and the second of a native vector environment.
        limits = (find_attribute(env, x) for x in ("_max_episode_steps", "max_episode_steps"))
        return {"max_episode_steps": str(next((x for x in limits if x is not None), None))}
    fields = find_attribute(env, "config").items()
    return {
        name: repr(value)
        for name, value in fields
        if isinstance(value, str | int | float) and not name.startswith(_ENVPOOL_RUNTIME_FIELDS)
    }


def _record_rollout(session: Session, series: dict[str, list[float]]) -> None:
    observations, rewards, ends = (
        series.setdefault(name, []) for name in ("observation", "reward", "episode end")
    )
    sample_action = create_action_sampler(session.env.single_action_space)
    obs, deadline = _get_first_row(session.initial_obs), time.monotonic() + PROBE_SECONDS
    weights = np.cos(np.arange(sum(x.size for x in jax.tree.leaves(obs))) ** 2 % 1_000_003)
    while len(rewards) < PROBE_STEPS and time.monotonic() < deadline:
        action = sample_action(obs)
        actions = np.broadcast_to(action, (session.env.num_envs, *action.shape))
        step = session.step(actions)
        # arcsinh keeps huge elements from hiding the rest.
        values = np.concatenate(
            [x[0].ravel() for x in jax.tree.leaves(step.final_obs)], dtype=float
        )
        observations.append(_round(np.sum(np.arcsinh(np.nan_to_num(values)) * weights)))
        rewards.append(_round(np.nan_to_num(step.reward[0])))
        ends.append(1 if step.terminated[0] else 2 * int(step.truncated[0]))
        if session.is_resetting[0]:
            step = session.step(actions)
        obs = _get_first_row(step.obs)


def _get_first_row(obs: PyTree) -> PyTree:
    return jax.tree.map(lambda x: x[0], obs)


def _round(value: float) -> float:
    return float(f"{value:.9g}")
