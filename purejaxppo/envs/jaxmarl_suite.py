"""JaxMARL's environments, with their dicts by agent stacked along an agent axis A."""

import contextlib
import functools
import io
import itertools
import sys
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from purejaxppo.envs import adapting, spaces
from purejaxppo.envs.adapting import DEFAULT_LIMIT, Limit, Timed
from purejaxppo.envs.base import Env, Step
from purejaxppo.envs.multi_agent import MultiAgent
from purejaxppo.envs.spaces import Box, Discrete, MultiDiscrete, Space
from purejaxppo.envs.specs import MASK_KEY
from purejaxppo.support.trees import PyTree, is_traced

# The import prints, and the command line's standard output is for results. Before it prints, it
# sets `sys.stdout` and `sys.stderr` to the original streams, which would also break a notebook's.
with (
    adapting.patch_attribute(sys, "__stdout__", io.StringIO()),
    contextlib.redirect_stdout(sys.__stdout__),
    contextlib.redirect_stderr(sys.stderr),
):
    import jaxmarl
    from jaxmarl import environments
    from jaxmarl.environments.smax.smax_env import MAP_NAME_TO_SCENARIO
    from jaxmarl.wrappers import baselines

type SuiteEnv = Any
"""A `MultiAgentEnv`, or a `JaxMARLWrapper` around one."""

TRAINING_WRAPPERS = (
    *(baselines.LogWrapper, baselines.MPELogWrapper, baselines.SMAXLogWrapper),
    *(baselines.OvercookedV2LogWrapper, baselines.CTRolloutManager),
)
MABRAX_NAMES = ("ant_4x2", "halfcheetah_6x1", "hopper_3x1", "humanoid_9|8", "walker2d_2x3")
SMAX_SETTINGS = {"see_enemy_actions": True, "walls_cause_death": True, "attack_mode": "closest"}
# Overcooked's observation announces the limit, and the other two are games of a fixed length.
LIMIT_IS_END = (environments.Overcooked, environments.SwitchRiddle, environments.CoinGame)
# These compare `max_steps` with the count before the step, so episodes last `max_steps + 1` steps.
# Only their `dones` depend on it.
LATE_LIMIT = (environments.SimpleMPE, environments.SMAX)
# Below the int32 maximum, so that `max_steps + 1` does not overflow.
UNREACHABLE_LIMIT = 2**30
# `_measure_limit_offset` tries each `max_steps` below the first number, in that many episodes.
PROBE_LIMIT_COUNT, PROBE_EPISODE_COUNT = 4, 8


def names() -> list[str]:
    return sorted(
        [name for name in jaxmarl.registered_envs if not refusal(name)]
        + [f"overcooked/{layout}" for layout in environments.overcooked_layouts]
        + [f"SMAX/{scenario}" for scenario in MAP_NAME_TO_SCENARIO]
    )


def refusal(name: str) -> str | None:
    """Return the reason why a task cannot be trained, or None."""
    if name not in jaxmarl.registered_envs:
        return None
    if name.startswith("storm"):
        return _describe_missing_dicts(f"jaxmarl/{name}")
    if name == "LearnedPolicyEnemySMAX":
        return (
            f"jaxmarl/{name} needs the enemy's policy and params; construct it and pass it as env"
        )
    if name.startswith("JaxRobotarium"):
        return (
            f"jaxmarl/{name} is in the separate package jaxrobotarium; "
            "install that, construct the environment and pass it as env"
        )
    if name in MABRAX_NAMES and not environments.MABRAX_AVAILABLE:
        return f"jaxmarl/{name} needs Brax; in a clone of purejaxppo, run: pip install '.[brax]'"
    return None


def make(name: str) -> Env:
    family, _, variant = name.partition("/")
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        if not variant:
            env = jaxmarl.make(name)
        elif family == "overcooked":
            env = jaxmarl.make(family, layout=environments.overcooked_layouts[variant])
        else:
            scenario = MAP_NAME_TO_SCENARIO[variant]
            env = jaxmarl.make("HeuristicEnemySMAX", scenario=scenario, **SMAX_SETTINGS)
    return MultiAgent(JaxMARLEnv(env, f"jaxmarl/{name}"))


def adapt(env: SuiteEnv) -> Env:
    env = adapting.unwrap_env(env, "_env", TRAINING_WRAPPERS)[0]
    return MultiAgent(JaxMARLEnv(env, type(env).__name__))


class JaxMARLEnv(Env):
    """Observations, actions, rewards and flags are [A, ...]; the spaces describe one agent."""

    def __init__(self, env: SuiteEnv, name: str) -> None:
        self.env, self.name = env, name
        self.layers = _list_suite_layers(env, name)
        self.core = self.layers[-1]
        self.agents = list(env.agents)
        self.agent_action_spaces = [env.action_space(agent) for agent in self.agents]
        self._action_space = _merge_action_spaces(self.agent_action_spaces, name)
        self.is_smax = isinstance(self.core, environments.SMAX)
        self.is_built_in = all(map(_is_built_in, self.layers))
        self.limit_is_end = isinstance(self.core, LIMIT_IS_END)
        if self.is_smax:
            self.log_info = {"won": "final"}
        # `jit` caches by the identity of a static `self`, so each concrete limit keeps its copy.
        self._copies: dict[int | None, SuiteEnv] = {}
        # An episode lasts `max_steps + limit_offset` steps; None if `max_steps` does not end it.
        self.limit_offset = self._find_limit_offset()
        self.default_params = Limit(self._get_default_length())

    def reset(self, key: jax.Array, params: Limit) -> tuple[PyTree, Timed]:
        obs, state = self._get_copy(self._get_max_steps(params)).reset(adapting.raw_key(key))
        return self._stack_obs(obs, state), Timed(state, jnp.int32(0))

    def step(self, key: jax.Array, state: Timed, action: jax.Array, params: Limit) -> Step:
        arguments = adapting.raw_key(key), state.inner, self._split_action(action)
        max_steps, time = self._get_max_steps(params), state.time + 1
        obs, inner, rewards, dones, info = self._get_copy(max_steps).step(*arguments)
        truncated = time >= params.max_steps_in_episode
        if isinstance(self.core, environments.CoinGame) and self.is_built_in:
            dones = {"__all__": False}  # only its limit ends it, and a closure holds that
        elif self.limit_offset is not None and self._reads_limit:
            # `dones` include the limit, so termination comes from a step with none.
            is_done, dones = dones["__all__"], self._get_copy(UNREACHABLE_LIMIT).step(*arguments)[3]
            truncated |= jnp.logical_and(is_done, jnp.logical_not(dones["__all__"]))
        terminated = jnp.full(len(self.agents), dones["__all__"], bool)
        info = self._stack_info(info)
        if self.is_smax:
            # A dead unit still receives its team's reward, so it does not terminate.
            info["won"] = self._has_won(inner)
        else:
            terminated |= _stack_scalars([dones.get(agent, False) for agent in self.agents], bool)
        return Step(
            obs=self._stack_obs(obs, inner),
            state=Timed(inner, time),
            reward=_stack_scalars([rewards[agent] for agent in self.agents], jnp.float32),
            terminated=terminated,
            truncated=jnp.broadcast_to(truncated, terminated.shape),
            info=info,
        )

    def action_space(self, params: Limit) -> Space:
        return self._action_space

    def observation_space(self, params: Limit) -> Space:
        return {"obs": self._obs_space, "agent_id": Discrete(len(self.agents))}

    @property
    def channels_first(self) -> bool | None:
        if isinstance(self.core, environments.Overcooked | environments.OvercookedV2):
            return False
        return super().channels_first

    def check_time_limit(self, params: Limit, action: jax.Array) -> None:
        if self.limit_offset is None and not _is_built_in(self.core):
            raise ValueError(
                f"{self.name}: a time limit cannot be distinguished from termination, because "
                "dones['__all__'] does not follow an attribute max_steps. Make step_env compare "
                "its step count with self.max_steps, which may be traced; or, if there is no "
                "limit or it is part of the task, set bootstrap_truncation=False"
            )

    @property
    def _reads_limit(self) -> bool:
        """Whether observations, rewards or info may depend on `max_steps`."""
        return not (self.is_built_in and isinstance(self.core, LATE_LIMIT))

    def _get_max_steps(self, params: Limit) -> int | None:
        if self.limit_offset is None:
            return None
        if not self._reads_limit:
            return UNREACHABLE_LIMIT  # one step then gives the flags too
        return params.max_steps_in_episode - self.limit_offset

    def _get_copy(self, max_steps: Any) -> SuiteEnv:
        if is_traced(max_steps):
            return _copy_layers(self.layers, max_steps)
        max_steps = None if max_steps is None else int(max_steps)
        return self._copies.setdefault(max_steps, _copy_layers(self.layers, max_steps))

    def _get_default_length(self) -> int:
        if self.limit_offset is not None:
            return int(self.env.max_steps) + self.limit_offset
        if isinstance(self.core, environments.CoinGame):
            return self.core.num_inner_steps * self.core.num_outer_steps
        return self.core.episode_length if _is_mabrax(self.core) else DEFAULT_LIMIT

    def _find_limit_offset(self) -> int | None:
        if getattr(self.env, "max_steps", None) is None:
            return None
        if self.is_built_in:
            return int(isinstance(self.core, LATE_LIMIT))
        return self._measure_limit_offset()

    def _measure_limit_offset(self) -> int | None:
        """Find the highest `max_steps` at which an episode ends after its first step."""

        def is_done(max_steps: jax.Array, key: jax.Array) -> jax.Array:
            env = self._get_copy(max_steps)
            reset_key, step_key, *keys = jax.random.split(key, 2 + len(self.agents))
            actions = {
                agent: env.action_space(agent).sample(action_key)
                for agent, action_key in zip(self.agents, keys, strict=True)
            }
            dones = env.step(step_key, env.reset(reset_key)[1], actions)[3]
            return jnp.asarray(dones["__all__"], bool).reshape(())

        limits = np.array([*range(PROBE_LIMIT_COUNT), UNREACHABLE_LIMIT], np.int32)
        keys = jax.random.split(jax.random.PRNGKey(0), PROBE_EPISODE_COUNT)
        probe = jax.jit(jax.vmap(jax.vmap(is_done, (None, 0)), (0, None)))
        try:
            dones = np.asarray(probe(limits, keys))
        except (TypeError, jax.errors.JAXIndexError):
            return None  # `max_steps` is a shape or is used in Python, so it cannot be replaced
        ending_limits = np.flatnonzero((dones[:-1] & ~dones[-1]).any(1))
        if not ending_limits.size or ending_limits[-1] == PROBE_LIMIT_COUNT - 1:
            return None
        return 1 - int(ending_limits[-1])

    @functools.cached_property
    def _obs_space(self) -> Space:
        obs = jax.eval_shape(self.reset, jax.random.key(0), self.default_params)[0]["obs"]
        try:
            declared = [self.env.observation_space(agent) for agent in self.agents]
        except (AttributeError, KeyError, NotImplementedError):
            return None  # a subclass need not declare it
        return _merge_observation_spaces(declared, obs)

    def _stack_obs(self, obs: Mapping[str, PyTree], state: PyTree) -> dict[str, PyTree]:
        if not isinstance(obs, Mapping) or not all(agent in obs for agent in self.agents):
            raise TypeError(_describe_missing_dicts(self.name))
        agent_count, by_agent = len(self.agents), [obs[agent] for agent in self.agents]
        if len({jax.tree.structure(x) for x in by_agent}) > 1 or any(
            len(set(map(jnp.ndim, leaves))) > 1
            for leaves in zip(*map(jax.tree.leaves, by_agent), strict=True)
        ):
            raise ValueError(
                f"{self.name}: the agents share one policy, so their observations must have the "
                f"same keys and ranks, but have the shapes {jax.tree.map(jnp.shape, by_agent)}"
            )
        stacked = jax.tree.map(lambda *leaves: _stack_padded(leaves), *by_agent)
        if isinstance(self.core, environments.Overcooked):
            # These are flags and small counts; as uint8 they would be divided by 255.
            stacked = jax.tree.map(_to_signed, stacked)
        result = {"obs": stacked, "agent_id": jnp.arange(agent_count, dtype=jnp.int32)}
        if (mask := self._get_action_mask(state)) is not None:
            result[MASK_KEY] = mask
        if "world_state" in obs:
            result["world_state"] = jax.tree.map(self._add_agent_axis, obs["world_state"])
        return result

    def _add_agent_axis(self, x: jax.Array) -> jax.Array:
        # The wrappers of JaxMARL's MAPPO baselines already give [A, features].
        has_axis = jnp.ndim(x) == 2 and len(x) == len(self.agents)
        return x if has_axis else jnp.broadcast_to(x, (len(self.agents), *jnp.shape(x)))

    def _get_action_mask(self, state: PyTree) -> jax.Array | None:
        """Return bool [A, n], or None if every action is always legal."""
        if not isinstance(self._action_space, Discrete):
            return None
        sizes = [int(space.n) for space in self.agent_action_spaces]
        masks = self._get_legal_actions(state)
        if masks is not None:
            return _stack_padded([jnp.asarray(masks[agent], bool) for agent in self.agents])
        return _stack_padded([jnp.ones(n, bool) for n in sizes]) if len(set(sizes)) > 1 else None

    def _get_legal_actions(self, state: PyTree) -> Mapping[str, jax.Array] | None:
        if isinstance(self.core, environments.JaxNav):
            return None  # its masks have two elements, whatever the action space
        is_hanabi = isinstance(self.core, environments.Hanabi)
        method = "get_legal_moves" if is_hanabi else "get_avail_actions"
        for layer in self.layers:
            if hasattr(type(layer), method):
                with contextlib.suppress(NotImplementedError):
                    return getattr(layer, method)(state)
                break
            state = getattr(state, "env_state", state)  # where JaxMARL's wrappers keep it
        return None

    def _split_action(self, action: jax.Array) -> dict[str, jax.Array]:
        """Convert [A, ...] to a dict by agent, without the padding."""
        actions = {}
        for agent, space, x in zip(self.agents, self.agent_action_spaces, action, strict=True):
            if isinstance(self._action_space, Box):
                x = jnp.clip(x[*map(slice, spaces.get_shape(space))], *spaces.get_bounds(space))
            actions[agent] = x
        return actions

    def _stack_info(self, info: Mapping[str, Any]) -> dict[str, jax.Array]:
        """Keep the entries that are a scalar, an array [A] or a scalar for each agent."""
        stacked = {}
        for name, value in info.items():
            if isinstance(value, Mapping) and all(agent in value for agent in self.agents):
                values = [value[agent] for agent in self.agents]
                if all(map(jnp.isscalar, values)):
                    stacked[name] = jnp.stack(values)
            elif jnp.isscalar(value) or getattr(value, "shape", None) == (len(self.agents),):
                stacked[name] = value
        return stacked

    def _has_won(self, state: PyTree) -> jax.Array:
        """Whether an ally is alive and no enemy is, as for SMAX's bonus."""
        while not hasattr(state, "unit_alive"):
            state = state.env_state if hasattr(state, "env_state") else state.state
        allies, enemies = jnp.split(state.unit_alive, [self.core.num_allies])
        return allies.any() & ~enemies.any()


def _list_suite_layers(env: SuiteEnv, name: str) -> list[SuiteEnv]:
    """Return `env` and the JaxMARL objects in it; raise if they cannot step without a reset."""
    base = environments.MultiAgentEnv
    layers = list(
        itertools.takewhile(
            lambda layer: isinstance(layer, base | baselines.JaxMARLWrapper),
            adapting.list_layers(env, "_env"),
        )
    )
    if not layers or not isinstance(layers[-1], base):
        raise TypeError(f"{name} must be a MultiAgentEnv, or a JaxMARLWrapper around one")
    for layer in layers:
        if isinstance(layer, base) and (type(layer).step is not base.step or "step" in vars(layer)):
            raise TypeError(
                f"{type(layer).__name__} overrides step, which resets and so loses the final "
                "observation; move that code to step_env or to a JaxMARLWrapper's step"
            )
        if _is_mabrax(layer) and layer.action_repeat != 1:
            raise ValueError(f"{name}: action_repeat must be 1, not {layer.action_repeat}")
    return layers


def _copy_layers(layers: list[SuiteEnv], max_steps: int | jax.Array | None) -> SuiteEnv:
    """Return a shallow copy whose `step` does not reset, with `max_steps` unless that is None.

    Setting the original's attribute would have no effect on the traces that `jit` has cached.
    """
    inner = None
    for layer in reversed(layers):
        duplicate = object.__new__(type(layer))  # `copy.copy` recurses in their `__getattr__`
        attributes = vars(duplicate)
        attributes.update(vars(layer))
        if inner is not None:
            attributes["_env"] = inner
        if max_steps is not None:
            attributes["max_steps"] = max_steps
        if _is_mabrax(layer):
            attributes["env"] = layer.env.unwrapped  # Brax's wrappers limit and reset episodes
        # A wrapper's own `step` stays, and calls the inner copy's.
        has_own_step = isinstance(layer, baselines.JaxMARLWrapper) and hasattr(type(layer), "step")
        if not has_own_step and hasattr(type(layer), "step_env"):
            attributes["step"] = duplicate.step_env
        inner = duplicate
    return inner


def _is_built_in(env: SuiteEnv) -> bool:
    return type(env).__module__.startswith("jaxmarl.")


def _is_mabrax(env: SuiteEnv) -> bool:
    # By name, since the class exists only where Brax is installed.
    return any(base.__name__ == "MABraxEnv" for base in type(env).__mro__)


def _describe_missing_dicts(name: str) -> str:
    return (
        f"{name} does not return observations and rewards as dicts by agent, as JaxMARL specifies"
    )


def _to_signed(x: jax.Array) -> jax.Array:
    return x.astype(jnp.int16) if x.dtype == jnp.uint8 else x


def _stack_scalars(values: Sequence[jax.Array], dtype: type) -> jax.Array:
    return jnp.stack([jnp.asarray(value, dtype).reshape(()) for value in values])


def _stack_padded(arrays: Sequence[jax.Array]) -> jax.Array:
    """Stack A arrays of one rank as [A, ...], with zeros at the end of each shorter axis."""
    shape = np.max([jnp.shape(x) for x in arrays], 0)
    return jnp.stack(
        [jnp.pad(x, [(0, n) for n in shape - x.shape]) if shape.size else x for x in arrays]
    )


def _get_category_counts(space: Space) -> tuple[int, ...] | None:
    """Return the sizes of a MultiDiscrete, or None for any other space."""
    counts = getattr(space, "num_categories", None)
    return None if counts is None else tuple(np.asarray(counts).tolist())


def _merge_action_spaces(by_agent: list[Space], name: str) -> Space:
    """Return the smallest space that holds every agent's actions."""
    if all(hasattr(space, "n") for space in by_agent):
        return Discrete(max(int(space.n) for space in by_agent))
    counts = {_get_category_counts(space) for space in by_agent}
    if len(counts) == 1 and (nvec := counts.pop()):
        return MultiDiscrete(nvec)
    if all(hasattr(x, "low") and jnp.issubdtype(x.dtype, jnp.floating) for x in by_agent):
        shapes = [spaces.get_shape(space) for space in by_agent]
        if len(set(map(len, shapes))) == 1:
            shape = tuple(map(max, zip(*shapes, strict=True)))
            low, high = np.full(shape, np.inf, np.float32), np.full(shape, -np.inf, np.float32)
            for space, own_shape in zip(by_agent, shapes, strict=True):
                index, (own_low, own_high) = tuple(map(slice, own_shape)), spaces.get_bounds(space)
                low[index] = np.minimum(low[index], own_low)
                high[index] = np.maximum(high[index], own_high)
            if np.all(low <= high):
                return Box(low, high, shape)
    found = [f"{type(space).__name__}{getattr(space, 'shape', '')}" for space in by_agent]
    raise TypeError(
        f"{name}: the agents share one policy, so their action spaces must be all Discrete, all "
        f"the same MultiDiscrete, or all float Boxes of one rank, not {', '.join(found)}"
    )


def _merge_observation_spaces(by_agent: list[Space], obs: PyTree) -> Space:
    """Mark the categorical and the uint8 parts of `obs` [A, ...]; other bounds are often wrong."""
    if isinstance(obs, Mapping):
        parts = [getattr(space, "spaces", {}) for space in by_agent]
        return {
            key: _merge_observation_spaces([part.get(key) for part in parts], value)
            for key, value in obs.items()
        }
    if not hasattr(obs, "shape") or not jnp.issubdtype(obs.dtype, jnp.integer):
        return None
    shape, counts = obs.shape[1:], {_get_category_counts(space) for space in by_agent}
    if not shape and all(hasattr(space, "n") for space in by_agent):
        return Discrete(max(int(space.n) for space in by_agent))
    if len(counts) == 1 and (nvec := counts.pop()) and shape == (len(nvec),):
        return MultiDiscrete(nvec)
    if obs.dtype == jnp.uint8 and all(hasattr(space, "high") for space in by_agent):
        return Box(0, max(np.max(space.high) for space in by_agent), shape)
    return None
