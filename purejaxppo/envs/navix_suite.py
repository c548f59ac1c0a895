"""Navix's MiniGrid tasks."""

from types import MappingProxyType

import jax
import jax.numpy as jnp
import navix
import numpy as np
from navix import environments, observations
from navix.environments.environment import MAX_CATEGORICAL_VALUE, Environment, Timestep
from navix.environments.wrappers import ToGymnax
from navix.rendering.cache import RenderingCache

from purejaxppo.envs.adapting import Limit, raw_key, unwrap_env
from purejaxppo.envs.base import Env, Renderer, Step
from purejaxppo.envs.spaces import Discrete, MultiDiscrete, Space
from purejaxppo.support.trees import PyTree

SYMBOLIC_VIEWS = (observations.symbolic, observations.symbolic_first_person)
CATEGORICAL_VIEWS = (observations.categorical, observations.categorical_first_person)
PIXEL_VIEWS = (observations.rgb, observations.rgb_first_person)
# Each episode has a random target that no view shows. Memory's is excluded: it is the answer.
MISSION_TASKS = (
    environments.Fetch,
    environments.GoToDoor,
    environments.GoToObject,
    environments.PutNear,
)
COLOUR_COUNT = 6
# A custom observation is one-hot coded if its Discrete space has at most this many values.
MAX_CELL_VALUES = 32


def names() -> list[str]:
    return sorted(name for name in navix.registry() if not refusal(name))


def refusal(name: str) -> str | None:
    """Return the reason why a task cannot be trained, or None."""
    if name != "Navix-Playground-v0":
        return None
    return (
        f"{name} has no goal, so every reward is 0; to train it with a reward_model, "
        f"pass env=navix.make({name!r})"
    )


def make(name: str) -> Env:
    return NavixEnv(navix.make(name), f"navix/{name}")


def adapt(env: Environment | ToGymnax) -> Env:
    env = unwrap_env(env, "env", (ToGymnax,))[0]
    return NavixEnv(env, type(env).__name__)


class NavixEnv(Env):
    costly_reset = True
    channels_first = False
    log_info = MappingProxyType({"success": "final"})

    def __init__(self, env: Environment, name: str) -> None:
        if env.observation_fn is observations.none:
            raise ValueError(
                f"{name} has observation_fn=navix.observations.none, which gives an empty "
                "observation; choose another, such as navix.observations.symbolic"
            )
        self.env, self.name, self.default_params = env, name, Limit(env.max_steps)
        # Categorical views have -1 for a wall and 100 outside the grid; both are coded as zeros.
        self.has_wrong_bounds = env.observation_fn in CATEGORICAL_VIEWS
        self._keeps_cache = env.observation_fn not in (*SYMBOLIC_VIEWS, *CATEGORICAL_VIEWS)
        self._action_space = Discrete(len(env.action_set))
        self._observation_space = _get_view_space(env)
        if isinstance(env, MISSION_TASKS):
            target_count = len(jax.eval_shape(env.reset, jax.random.PRNGKey(0)).state.mission)
            mission = MultiDiscrete([env.height, env.width, COLOUR_COUNT] * target_count)
            self._observation_space = {"image": self._observation_space, "mission": mission}

    def reset(self, key: jax.Array, params: Limit) -> tuple[PyTree, Timestep]:
        timestep = self.env.reset(raw_key(key))
        return self._get_obs(timestep), self._remove_cache(timestep)

    def step(self, key: jax.Array, state: Timestep, action: jax.Array, params: Limit) -> Step:
        env = self.env.replace(max_steps=params.max_steps_in_episode)
        # Navix resets if step_type is nonzero. Unlike `disable_autoreset`, a constant also keeps
        # that branch's predicate unbatched, so `vmap` does not compute a reset in every step.
        timestep = env.step(_restore_cache(state).replace(step_type=np.int32(0)), action)
        terminated = timestep.is_termination()
        # step_type has only the termination if both occur in one step.
        truncated = timestep.is_truncation() | (timestep.t >= params.max_steps_in_episode)
        info = {"success": terminated & (timestep.reward > 0), **timestep.info}
        obs, state = self._get_obs(timestep), self._remove_cache(timestep)
        return Step(obs, state, timestep.reward, terminated, truncated, info)

    def action_space(self, params: Limit) -> Space:
        return self._action_space

    def observation_space(self, params: Limit) -> Space:
        return self._observation_space

    def get_renderer(self) -> Renderer:
        return lambda state, params: _render_grid(state)

    def _get_obs(self, timestep: Timestep) -> PyTree:
        if not isinstance(self.env, MISSION_TASKS):
            return timestep.observation
        targets = [jnp.append(event.position, event.colour) for event in timestep.state.mission]
        return {"image": timestep.observation, "mission": jnp.concatenate(targets)}

    def _remove_cache(self, timestep: Timestep) -> Timestep:
        """The rendering cache is 64 times the size of a symbolic view, which does not read it."""
        if self._keeps_cache:
            return timestep
        return timestep.replace(state=timestep.state.replace(cache=None))


def _restore_cache(timestep: Timestep) -> Timestep:
    """Rebuild a removed rendering cache. The compiler eliminates one that is not read."""
    if (state := timestep.state).cache is not None:
        return timestep
    return timestep.replace(state=state.replace(cache=RenderingCache.init(state.grid)))


@jax.jit
def _render_grid(timestep: Timestep) -> jax.Array:
    return observations.rgb(_restore_cache(timestep).state)


def _get_view_space(env: Environment) -> Space:
    """Mark a view as categorical. Navix declares pixels as Discrete too, with 256 values."""
    if env.observation_fn in (*SYMBOLIC_VIEWS, *CATEGORICAL_VIEWS):
        # One range for all channels compiles as one operation, for any size of grid.
        return Discrete(MAX_CATEGORICAL_VALUE)
    space = env.observation_space
    if env.observation_fn in PIXEL_VIEWS or not isinstance(space, navix.spaces.Discrete):
        return None
    value_count = int(np.max(space.n))
    return Discrete(value_count) if value_count <= MAX_CELL_VALUES else None
