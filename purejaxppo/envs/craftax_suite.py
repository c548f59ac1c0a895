"""Craftax and Craftax-Classic."""

import importlib
import inspect
from types import MappingProxyType

import jax
from craftax.craftax_env import make_craftax_env_from_name
from craftax.environment_base.environment_bases import EnvironmentNoAutoReset

from purejaxppo.envs.adapting import NO_TIME_LIMIT, raw_key
from purejaxppo.envs.base import Env, EnvParams, Renderer, Step
from purejaxppo.envs.spaces import Space
from purejaxppo.support.trees import PyTree

TILE_PIXELS = 16


def names() -> list[str]:
    games, views = ("Craftax", "Craftax-Classic"), ("Symbolic", "Pixels")
    return [f"{game}-{view}-v1" for game in games for view in views]


def make(name: str) -> Env:
    return CraftaxEnv(make_craftax_env_from_name(name, auto_reset=False), f"craftax/{name}")


def adapt(env: EnvironmentNoAutoReset) -> Env:
    if not inspect.unwrap(type(env).step).__module__.startswith("craftax."):
        raise TypeError(
            f"{type(env).__name__} overrides step, which the trainer does not call since it "
            "resets episodes itself; override step_env"
        )
    return CraftaxEnv(env, env.name)


class CraftaxEnv(Env):
    costly_reset = True
    param_aliases = MappingProxyType({"max_steps_in_episode": "max_timesteps"})

    def __init__(self, env: EnvironmentNoAutoReset, name: str) -> None:
        self.env, self.name, self.default_params = env, name, env.default_params
        self._step = jax.jit(env.step_env)  # so that it is traced once

    def reset(self, key: jax.Array, params: EnvParams) -> tuple[PyTree, PyTree]:
        return self.env.reset(raw_key(key), params)

    def step(self, key: jax.Array, state: PyTree, action: jax.Array, params: EnvParams) -> Step:
        obs, state, reward, _, info = self._step(raw_key(key), state, action, params)
        # Craftax's own flag includes the time limit.
        terminated = self.env.is_terminal(state, params.replace(max_timesteps=NO_TIME_LIMIT))
        return Step(obs, state, reward, terminated, state.timestep >= params.max_timesteps, info)

    def action_space(self, params: EnvParams) -> Space:
        return self.env.action_space(params)

    def get_renderer(self) -> Renderer:
        game = type(self.default_params).__module__.split(".")[1]
        renderer = importlib.import_module(f"craftax.{game}.renderer")
        render = jax.jit(renderer.make_craftax_pixel_renderer(TILE_PIXELS))
        return lambda state, params: render(state).astype("uint8")
