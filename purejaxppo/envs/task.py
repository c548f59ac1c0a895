"""An environment bound to its params, with checked shapes and stable dtypes."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from purejaxppo import envs
from purejaxppo.envs import spaces, world_state
from purejaxppo.envs.base import PLAYER_KEY, EnvParams, Step, use_highest_precision
from purejaxppo.envs.multi_agent import MultiAgent, broadcast_to_agents
from purejaxppo.envs.params import resolve_params
from purejaxppo.envs.specs import ActionSpec, InputSpec, infer_input_specs, is_within
from purejaxppo.support.names import describe_unknown_name
from purejaxppo.support.trees import (
    PyTree,
    Struct,
    create_zeros,
    flatten_with_names,
    merge_axes,
    remove_weak_types,
    select_tree,
    split_axis,
)

# An episode with no time limit is abandoned after this many steps, so that nothing hangs.
MAX_EPISODE_STEPS = 100_000


class Episode(Struct):
    """The current state of one environment."""

    obs: PyTree
    state: PyTree
    params: EnvParams  # this episode's own under `randomize`, otherwise None

    def apply_step(self, step: Step) -> "Episode":
        """Return the episode after `step`, or the next one if the environment has reset itself."""
        obs = step.obs if step.restart_obs is None else step.restart_obs
        return self.replace(obs=obs, state=step.state)


class Task:
    """What `start` and `step` return has the same shapes and dtypes on every call."""

    def __init__(
        self,
        env: object,
        env_params: EnvParams = None,
        randomize: Callable[[jax.Array, EnvParams], EnvParams] | None = None,
        log_info: Mapping[str, str] | None = None,
        centralized_critic: bool = False,
        actor_inputs: tuple[str, ...] | None = None,
    ) -> None:
        self.env = envs.resolve(env)
        if getattr(env, "is_turn_based", False) and not self.env.is_turn_based:
            raise ValueError(
                f"{self.env.name} sets is_turn_based, which its suite does not support; write the "
                "game as a gymnax Environment (docs/multi_agent.md)"
            )
        if centralized_critic:
            if not isinstance(self.env, MultiAgent) or self.env.agent_count < 2:
                raise ValueError(
                    f"centralized_critic needs several agents that act at once, unlike "
                    f"{self.env.name}; for a critic that sees more than the actor, set actor_inputs"
                )
            # An actor that reads the world state needs it at every step.
            keys = actor_inputs or ()
            can_defer = not any(is_within(key, world_state.WORLD_STATE_KEY) for key in keys)
            self.env = self.env.add_world_state(can_defer)
        if isinstance(env_params, Mapping):
            env_params = self.env.resolve_aliases(env_params)
        self.params = resolve_params(self.env.default_params, env_params)
        self.randomize = randomize
        self.log_info = {**self.env.log_info, **(log_info or {})}
        self.env = self.env.select_info(tuple(self.log_info))
        # Each sample of `randomize` needs a call of `start`, even if the environment has reset.
        self.resets_itself = self.env.resets_itself and randomize is None

    @classmethod
    def from_config(cls, config: Any) -> "Task":  # a `Config`, which is in a higher layer
        fields = ("env", "env_params", "randomize", "log_info", "centralized_critic")
        return cls(*(getattr(config, name) for name in (*fields, "actor_inputs")))

    @functools.cached_property
    def action_spec(self) -> ActionSpec:
        return ActionSpec.from_space(self.env.action_space(self.params))

    @functools.cached_property
    def shared_info_names(self) -> frozenset[str]:
        """The `log_info` entries that are one scalar for several agents."""
        if not self.env.agent_count:
            return frozenset()

        def get_info(key: jax.Array) -> dict[str, jax.Array]:
            episode, action = self.start(key), self.create_placeholder_action()
            with use_highest_precision():
                info = self.env.step(key, episode.state, action, self._get_params(episode)).info
            return {name: jnp.asarray(info[name]) for name in self.log_info}

        shapes = jax.eval_shape(get_info, jax.random.key(0))
        return frozenset(name for name, value in shapes.items() if value.size == 1)

    def get_obs_shapes(self) -> PyTree:
        """The shapes and dtypes of one agent's observation."""

        def get_first_obs(key: jax.Array) -> PyTree:
            obs = self.add_world_state(self.start(key).obs)
            return jax.tree.map(lambda x: x[0], obs) if self.env.agent_count else obs

        return jax.eval_shape(get_first_obs, jax.random.key(0))

    def create_placeholder_action(self) -> jax.Array:
        """An argument for `step`, of which only the shape and the dtype count."""
        action = self.action_spec.create_placeholder()
        return create_zeros(action, self.env.agent_count) if self.env.agent_count else action

    def merge_agents[T](self, tree: T) -> T:
        """Give each agent a row: [N, A, ...] to [N * A, ...]. Without an agent axis, A is 1."""
        return merge_axes(tree) if self.env.agent_count else tree

    def split_agents[T](self, tree: T) -> T:
        return split_axis(tree, (-1, self.env.agent_count)) if self.env.agent_count else tree

    def reduce_agents(self, reduce: Callable[..., jax.Array], rows: jax.Array) -> jax.Array:
        """Reduce [..., N * A] to [..., N], as `jnp.all` or `jnp.mean` does."""
        count = self.env.agent_count
        return reduce(rows.reshape(*rows.shape[:-1], -1, count), -1) if count else rows

    def defer_world_state(self, obs: PyTree, batch_rank: int = 1) -> PyTree:
        """Give rows [..., N * A] a reference to their world state, if the environment omits it."""
        if obs is None or not self.env.defers_world_state:
            return obs
        return world_state.defer_world_state(obs, self.env.agent_count, batch_rank)

    def add_world_state(self, obs: PyTree) -> PyTree:
        """Give rows [N * A] the arrays of their world state, if the environment omits them."""
        return world_state.gather_world_state(self.defer_world_state(obs))

    def input_specs(self, obs: PyTree) -> tuple[InputSpec, ...]:
        return infer_input_specs(
            obs, self.env.observation_space(self.params), self.env.channels_first
        )

    def action_bounds(self) -> spaces.Bounds | None:
        """The bounds of continuous actions, or None. Invalid ones raise, except under `jit`."""
        if self.action_spec.choices:
            return None
        bounds = spaces.get_bounds(self.env.action_space(self.params))
        spaces.validate_bounds(f"{self.env.name}: the action space", *bounds)
        return spaces.to_action_bounds(*bounds)

    def get_step_limit(self) -> jax.Array:
        """The number of steps after which an unfinished episode is abandoned."""
        return jnp.maximum(getattr(self.params, "max_steps_in_episode", 0), MAX_EPISODE_STEPS)

    def clip_action(self, episode: Episode, action: jax.Array) -> jax.Array:
        """Clip one action to the bounds of its episode, whatever policy it comes from."""
        if self.action_spec.choices:
            return action
        try:
            space = self.env.action_space(self._get_params(episode))
        except (TypeError, ValueError):
            # The space needs concrete params, as Gymnasium's do, but an episode's are traced.
            space = self.env.action_space(self.params)
        return jnp.clip(action, *spaces.to_action_bounds(*spaces.get_bounds(space)))

    def start(self, key: jax.Array) -> Episode:
        with use_highest_precision():
            if self.randomize is None:
                return self._reset(key, self.params)
            key, params_key = jax.random.split(key)
            params = self.randomize(params_key, self.params)
            if type(params) is not type(self.params):
                raise TypeError(
                    f"randomize must return the environment's {type(self.params).__name__}, "
                    f"as params.replace(...) does, not {type(params).__name__}"
                )
            return self._reset(key, params)

    def step(self, key: jax.Array, episode: Episode, action: jax.Array) -> Step:
        """Take one step. Of `info`, only the logged entries are kept, as float32."""
        with use_highest_precision():
            action = self.clip_action(episode, action)
            step = self.env.step(key, episode.state, action, self._get_params(episode))
        for name in self.log_info:
            if name not in step.info:
                raise ValueError(
                    describe_unknown_name(f"log_info key for {self.env.name}", name, step.info)
                )
        terminated = broadcast_to_agents(self.env, "terminated", step.terminated, bool)
        truncated = broadcast_to_agents(self.env, "truncated", step.truncated, bool)
        if self.env.resets_itself:
            restart_obs = self._match_reset("observation", step.restart_obs, episode.obs)
            final_obs = self._match_reset("info['final_observation']", step.obs, episode.obs)
            # Within an episode, use `step`'s first result: a wrapper may change only that.
            obs = select_tree((terminated | truncated).all(), final_obs, restart_obs)
        else:
            obs = self._match_reset("observation", step.obs, episode.obs)
        return Step(
            obs=obs,
            state=self._match_reset("state", step.state, episode.state),
            reward=broadcast_to_agents(self.env, "reward", step.reward, jnp.float32),
            terminated=terminated,
            truncated=truncated,
            info={
                name: broadcast_to_agents(self.env, f"info[{name!r}]", step.info[name], jnp.float32)
                for name in self.log_info
            },
            restart_obs=restart_obs if self.resets_itself else None,
            action=None if self.randomize is None else action,
            active=step.active,
        )

    def _reset(self, key: jax.Array, params: EnvParams) -> Episode:
        obs, state = self.env.reset(key, params)
        episode = remove_weak_types(Episode(obs, state, None if self.randomize is None else params))
        if self.env.is_turn_based:
            _check_player(self.env.name, episode.obs)
        return episode

    def _get_params(self, episode: Episode) -> EnvParams:
        return self.params if self.randomize is None else episode.params

    def _match_reset(self, label: str, after_step: PyTree, after_reset: PyTree) -> PyTree:
        """Return `after_step` in the structure of `after_reset`; raise if a leaf's type differs."""
        old, new = map(flatten_with_names, (after_reset, remove_weak_types(after_step)))
        new = {name: _widen_dtype(leaf, old.get(name)) for name, leaf in new.items()}
        for name in new | old:
            after, before = _describe_leaf(new.get(name)), _describe_leaf(old.get(name))
            if after != before:
                raise ValueError(
                    f"{self.env.name}: the {label} {name + ' ' if name else ''}is {before} after "
                    f"reset but {after} after step; both must give the same shapes and types"
                )
        return jax.tree.unflatten(jax.tree.structure(after_reset), [new[name] for name in old])


def _check_player(env_name: str, obs: PyTree) -> None:
    player = obs.get(PLAYER_KEY) if isinstance(obs, Mapping) else None
    if getattr(player, "shape", None) != ():
        actual = {name or "array": _describe_leaf(x) for name, x in flatten_with_names(obs).items()}
        raise ValueError(
            f"{env_name} is turn-based, so its observation must be a dict with a scalar "
            f"{PLAYER_KEY!r}, the player to move (0 or 1), but it is {actual}"
        )


def _widen_dtype(leaf: jax.Array, target: jax.Array | None) -> jax.Array:
    """With `jax_enable_x64`, a state's 0 starts with 64 bits and may then get a 32-bit action."""
    wider = {"float32": "float64", "int32": "int64"}.get(str(leaf.dtype))
    return leaf.astype(wider) if target is not None and str(target.dtype) == wider else leaf


def _describe_leaf(leaf: jax.Array | None) -> str:
    return "missing" if leaf is None else f"{leaf.dtype}{list(leaf.shape)}"
