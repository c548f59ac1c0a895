"""Environments of A agents, which share one policy. Each agent is a row of the batch."""

import copy
import functools
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from purejaxppo import envs
from purejaxppo.envs.base import Env, EnvParams, Renderer, Step, use_highest_precision
from purejaxppo.envs.spaces import Space, flatten_space
from purejaxppo.support.trees import PyTree, Struct, flatten_with_names

WORLD_STATE_KEY = "world_state"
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

    def add_world_state(self) -> Self:
        """Return the environment whose observations have a world state, for the critic alone."""
        env = copy.copy(self)
        env.has_world_state = True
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
        return Step(
            obs=self._convert_obs(step.obs),
            state=AgentsState(step.state, finished & ~finished.all()),
            reward=jnp.where(
                active, broadcast_to_agents(self, "reward", step.reward, jnp.float32), 0.0
            ),
            terminated=terminated,
            truncated=truncated,
            info=step.info,
            restart_obs=self._convert_obs(step.restart_obs) if self.resets_itself else None,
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
        if WORLD_STATE_KEY in obs:
            return obs
        # The critic has its agent's own observation, so the other agents' complete it.
        count = self.agent_count
        others = (np.arange(count)[:, None] + np.arange(1, count)) % count
        return obs | {WORLD_STATE_KEY: jax.tree.map(lambda x: x[others].reshape(count, -1), obs)}


def broadcast_to_agents(env: Env, label: str, value: ArrayLike, dtype: DTypeLike) -> jax.Array:
    """Return one number for each agent [A]; for a single agent, a scalar."""
    value = jnp.asarray(value, dtype)
    shape = (env.agent_count,) if env.agent_count else ()
    if value.size == 1:
        return jnp.broadcast_to(value.reshape(()), shape)
    if value.shape == shape:
        return value
    expected = (
        f"one number, or one for each agent {shape}"
        if shape
        else "one number, for one environment (the trainer does the vmap). For several agents, "
        "pass MultiAgent(env)"
    )
    raise ValueError(
        f"{env.name}: step returned {label} of shape {value.shape}; it must be {expected}"
    )
