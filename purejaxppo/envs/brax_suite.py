"""Brax environments."""

import brax.envs

from purejaxppo.envs.base import Env
from purejaxppo.envs.physics import PhysicsEnv, describe_incompatibility
from purejaxppo.support.trees import PyTree

# Brax's tasks have no time limit of their own; this is the one that `brax.envs.create` adds.
EPISODE_LENGTH = 1000


def names() -> list[str]:
    return [name for name in brax.envs._envs if not refusal(name)]


def refusal(name: str) -> str | None:
    return describe_incompatibility(f"brax/{name}")


def make(name: str) -> Env:
    return BraxEnv(brax.envs.get_environment(name), f"brax/{name}", EPISODE_LENGTH, 1)


def adapt(env: brax.envs.Env) -> Env:
    return BraxEnv(env, type(env.unwrapped).__name__, EPISODE_LENGTH, 1)


class BraxEnv(PhysicsEnv):
    model_attribute = "sys"

    def get_velocities(self, state: brax.envs.State) -> PyTree:
        return getattr(state.pipeline_state, "qd", None)
