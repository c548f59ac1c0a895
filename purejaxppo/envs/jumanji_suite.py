"""Jumanji's single-agent environments."""

import math

import jax
import jax.numpy as jnp
import jumanji
from jumanji import specs, wrappers

from purejaxppo.envs import adapting
from purejaxppo.envs.adapting import DEFAULT_LIMIT, Limit, Timed
from purejaxppo.envs.base import Env, Step
from purejaxppo.envs.spaces import Box, Discrete, MultiDiscrete, Space
from purejaxppo.envs.specs import MASK_KEY
from purejaxppo.support.trees import PyTree, format_leaf_path

MULTI_AGENT = {
    *("Cleaner", "Connector", "LevelBasedForaging", "MMST", "MultiCVRP"),
    *("RobotWarehouse", "SearchAndRescue"),
}
TRAINING_WRAPPERS = (wrappers.AutoResetWrapper, wrappers.VmapWrapper, wrappers.VmapAutoResetWrapper)
# The cells of a board are one-hot coded if they have at most this many values.
MAX_CELL_VALUES = 32


def names() -> list[str]:
    return sorted(name for name in jumanji.registered_environments() if not refusal(name))


def refusal(name: str) -> str | None:
    """Return the reason why a task cannot be trained, or None."""
    return _describe_multi_agent(name) if name.partition("-")[0] in MULTI_AGENT else None


def make(name: str) -> Env:
    return JumanjiEnv(jumanji.make(name), f"jumanji/{name}")


def adapt(env: jumanji.Environment) -> Env:
    return JumanjiEnv(env, type(env.unwrapped).__name__)


class JumanjiEnv(Env):
    costly_reset = True

    def __init__(self, env: jumanji.Environment, name: str) -> None:
        self.env, self.name = adapting.unwrap_env(env, "_env", TRAINING_WRAPPERS)[0], name
        task = env.unwrapped
        agent_count = max(getattr(task, "num_agents", 1), math.prod(task.reward_spec.shape))
        if agent_count > 1 or type(task).__name__ in MULTI_AGENT:
            raise ValueError(_describe_multi_agent(name))
        self.has_limit = getattr(task, "time_limit", None) is not None
        self.default_params = Limit(task.time_limit if self.has_limit else DEFAULT_LIMIT)
        # A mask over combinations of choices cannot be split into one for each choice.
        action, mask = self.env.action_spec, getattr(self.env.observation_spec, MASK_KEY, None)
        is_multi = isinstance(action, specs.MultiDiscreteArray)
        sizes = tuple(action.num_values.ravel().tolist()) if is_multi else ()
        self.joint_shape = sizes if sizes and mask is not None and mask.shape == sizes else None
        self._action_space = (
            Discrete(math.prod(sizes)) if self.joint_shape else _to_action_space(action)
        )
        self._observation_space = _to_observation_space(self.env.observation_spec)

    def reset(self, key: jax.Array, params: Limit) -> tuple[PyTree, Timed]:
        with adapting.PATCH_LOCK:
            state, timestep = self.env.reset(adapting.raw_key(key))
        return self._get_obs(timestep), Timed(state, jnp.int32(0))

    def step(self, key: jax.Array, state: Timed, action: jax.Array, params: Limit) -> Step:
        if self.joint_shape:
            action = jnp.stack(jnp.unravel_index(action, self.joint_shape))
        action = jnp.asarray(action, self.env.action_spec.dtype).reshape(self.env.action_spec.shape)
        with adapting.PATCH_LOCK:
            next_state, timestep = self.env.step(state.inner, action)
        unlimited, time = timestep, state.time + 1
        if self.has_limit:
            # Most tasks report their limit as termination, so the flags come from a step with none.
            with adapting.patch_attribute(self.env.unwrapped, "time_limit", adapting.NO_TIME_LIMIT):
                _, unlimited = self.env.step(state.inner, action)
        terminated = unlimited.last() & (unlimited.discount == 0)
        truncated = (unlimited.last() & ~terminated) | (time >= params.max_steps_in_episode)
        obs, info = self._get_obs(timestep), dict(timestep.extras or {})
        return Step(obs, Timed(next_state, time), timestep.reward, terminated, truncated, info)

    def action_space(self, params: Limit) -> Space:
        return self._action_space

    def observation_space(self, params: Limit) -> Space:
        return self._observation_space

    def _get_obs(self, timestep: jumanji.types.TimeStep) -> PyTree:
        if not self.joint_shape:
            return timestep.observation
        return jax.tree.map_with_path(
            lambda path, x: x.ravel() if format_leaf_path(path) == MASK_KEY else x,
            timestep.observation,
        )


def _describe_multi_agent(name: str) -> str:
    return (
        f"{name} is a multi-agent task, which the Jumanji adapter does not cover; choose a "
        "single-agent one, such as 'jumanji/Knapsack-v1', or a task of jaxmarl/"
    )


def _to_action_space(spec: specs.Spec) -> Space:
    if isinstance(spec, specs.DiscreteArray):
        return Discrete(int(spec.num_values))
    if isinstance(spec, specs.MultiDiscreteArray):
        return MultiDiscrete(spec.num_values.ravel().tolist())
    if not isinstance(spec, specs.Array) or not jnp.issubdtype(spec.dtype, jnp.floating):
        raise TypeError(
            f"the action spec must be a DiscreteArray, a MultiDiscreteArray or floats, not {spec}"
        )
    return Box(getattr(spec, "minimum", -math.inf), getattr(spec, "maximum", math.inf), spec.shape)


def _to_observation_space(spec: specs.Spec) -> Space:
    """Mark the parts of an observation that are categorical."""
    if not isinstance(spec, specs.Array):
        return {
            name: _to_observation_space(part)
            for name, part in spec._specs.items()
            if name != "step_count"
        }
    if isinstance(spec, specs.DiscreteArray):
        return Discrete(int(spec.num_values))
    is_board = len(spec.shape) >= 2 and jnp.issubdtype(spec.dtype, jnp.integer)
    if is_board and isinstance(spec, specs.BoundedArray):
        low, high = int(spec.minimum.min()), int(spec.maximum.max())
        # -1, for an empty cell, is coded as all zeros.
        if low >= -1 and 1 < high < MAX_CELL_VALUES:
            return Discrete(high + 1)
    return None
