"""Environments of A agents, which share one policy. Each agent is a row of the batch."""

import copy
import functools
from typing import Self

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from purejaxppo import envs
from purejaxppo.envs import world_state
from purejaxppo.envs.base import Env, EnvParams, Renderer, Step, use_highest_precision
from purejaxppo.envs.spaces import Space, flatten_space
from purejaxppo.envs.world_state import WORLD_STATE_KEY
from purejaxppo.support.trees import PyTree, Struct, flatten_with_names, select_tree

# Beyond this magnitude a finished agent's observation is a placeholder, which could overflow.
MAX_FINISHED_VALUE = 1e10
_FORWARDED = (
    *("name", "default_params", "resets_itself", "costly_reset", "pool_share", "limit_is_end"),
    *("has_wrong_bounds", "privileged_inputs", "log_info", "param_aliases"),
)


class AgentsState(Struct):
    inner: PyTree
    finished: jax.Array  # [A]


class MultiAgent(Env):
    """Declares that an environment has an agent axis; see docs/multi_agent.md.

    Args:
        env: An environment whose observations and actions are [A, ...], and whose reward and
            flags are [A], or scalars for all agents. Its spaces are those of one agent.
    """

    def __init__(self, env: object) -> None:
        self.env = envs.resolve(envs.check_reference(env))
        if self.env.agent_count:
            raise ValueError(f"{self.env.name} needs no MultiAgent; pass it as env directly")
        if isinstance(env, str) or self.env.is_turn_based or self.env.runs_on_host:
            raise ValueError(
                f"MultiAgent needs your own JAX environment with an agent axis, not {self.env.name}"
            )
        vars(self).update({name: getattr(self.env, name) for name in _FORWARDED})
        self.has_world_state = False

    @functools.cached_property
    def agent_count(self) -> int:  # type: ignore[override]
        shapes = {name or "obs": x.shape for name, x in flatten_with_names(self._obs).items()}
        axes = {shape[:1] for shape in shapes.values()}
        if len(axes) != 1 or () in axes:
            raise ValueError(
                f"{self.name}: every array of the observation must start with the agent axis, "
                f"but the shapes are {shapes}"
            )
        return axes.pop()[0]

    @functools.cached_property
    def _obs(self) -> PyTree:
        """The shapes of the wrapped environment's observation."""
        with use_highest_precision():
            reset = functools.partial(self.env.reset, params=self.default_params)
            return jax.eval_shape(reset, jax.random.key(0))[0]

    @property
    def _is_dict(self) -> bool:
        return isinstance(self._obs, dict)

    def add_world_state(self, can_defer: bool) -> Self:
        """Return the environment whose observations have a world state, for the critic alone."""
        env = copy.copy(self)
        env.has_world_state = True
        env.has_default_world_state = not (self._is_dict and WORLD_STATE_KEY in self._obs)
        has_many_agents = self.agent_count > world_state.MAX_STORED_AGENTS
        env.defers_world_state = can_defer and env.has_default_world_state and has_many_agents
        env.privileged_inputs = (*self.privileged_inputs, WORLD_STATE_KEY)
        return env

    def reset(self, key: jax.Array, params: EnvParams) -> tuple[PyTree, AgentsState]:
        obs, state = self.env.reset(key, params)
        return self._convert_obs(obs), AgentsState(state, jnp.zeros(self.agent_count, bool))

    def step(
        self, key: jax.Array, state: AgentsState, action: jax.Array, params: EnvParams
    ) -> Step:
        """An agent that has finished is inactive and terminated, until all have finished."""
        step, active = self.env.step(key, state.inner, action, params), ~state.finished
        terminated = broadcast_to_agents(self, "terminated", step.terminated, bool) | state.finished
        truncated = broadcast_to_agents(self, "truncated", step.truncated, bool) & active
        finished = terminated | truncated
        restart_obs = None
        if self.resets_itself:
            is_ignored = terminated & ~finished.all()
            restart_obs = self._convert_obs(self._zero_placeholders(step.restart_obs, is_ignored))
        return Step(
            obs=self._convert_obs(self._zero_placeholders(step.obs, terminated)),
            state=AgentsState(step.state, finished & ~finished.all()),
            reward=jnp.where(
                active, broadcast_to_agents(self, "reward", step.reward, jnp.float32), 0.0
            ),
            terminated=terminated,
            truncated=truncated,
            info=step.info,
            restart_obs=restart_obs,
            active=active,
        )

    def action_space(self, params: EnvParams) -> Space:
        return self.env.action_space(params)

    def observation_space(self, params: EnvParams) -> Space | None:
        space = self.env.observation_space(params)
        if not self._is_dict:
            return {"obs": space} if self.has_world_state else space
        parts = flatten_space(space).items()
        return {name: x for name, x in parts if self.has_world_state or name != WORLD_STATE_KEY}

    def get_renderer(self) -> Renderer | None:
        renderer = self.env.get_renderer()
        return renderer and (lambda state, params: renderer(state.inner, params))

    def check_time_limit(self, params: EnvParams, action: jax.Array) -> None:
        self.env.check_time_limit(params, action)

    def _convert_obs(self, obs: PyTree) -> PyTree:
        if not self.has_world_state:
            return {k: x for k, x in obs.items() if k != WORLD_STATE_KEY} if self._is_dict else obs
        obs = obs if self._is_dict else {"obs": obs}
        if not self.has_default_world_state or self.defers_world_state:
            return obs
        return world_state.gather_world_state(world_state.defer_world_state(obs, self.agent_count))

    def _zero_placeholders(self, obs: PyTree, is_terminated: jax.Array) -> PyTree:
        """A sample weight of 0 does not remove a NaN from a gradient, so these are replaced."""

        def zero_leaf(x: jax.Array) -> jax.Array:
            # `Task` reports a leaf whose shape is wrong.
            is_float = jnp.issubdtype(jnp.result_type(x), jnp.floating)
            if not is_float or jnp.shape(x)[:1] != is_terminated.shape:
                return x
            return select_tree(is_terminated, jnp.where(jnp.abs(x) < MAX_FINISHED_VALUE, x, 0), x)

        return jax.tree.map(zero_leaf, obs)


def broadcast_to_agents(env: Env, label: str, value: ArrayLike, dtype: DTypeLike) -> jax.Array:
    """Return one number for each agent [A]; for a single agent, a scalar."""
    value = jnp.asarray(value, dtype)
    shape = (env.agent_count,) if env.agent_count else ()
    if value.size == 1:
        return jnp.broadcast_to(value.reshape(()), shape)
    if value.shape == shape:
        return value
    if shape:
        expected = f"one number, or one for each agent {shape}"
    elif env.is_turn_based:
        expected = (
            "one number for the game. The reward is player 0's, and player 1 gets its negative"
        )
    else:
        expected = (
            "one number, for one environment (the trainer does the vmap). For several agents, "
            "pass MultiAgent(env)"
        )
    raise ValueError(
        f"{env.name}: step returned {label} of shape {value.shape}; it must be {expected}"
    )
