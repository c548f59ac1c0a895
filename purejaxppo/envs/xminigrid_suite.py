"""XLand-MiniGrid's MiniGrid and XLand tasks."""

import abc
from collections.abc import Mapping
from types import MappingProxyType

import jax
import jax.numpy as jnp
import numpy as np
import xminigrid
from jax.typing import ArrayLike
from xminigrid import wrappers
from xminigrid.core.constants import NUM_COLORS, NUM_LAYERS, NUM_TILES
from xminigrid.core.rules import NUM_RULES
from xminigrid.environment import Environment, EnvParams
from xminigrid.envs.xland import XLandEnvParams
from xminigrid.types import RuleSet, TimeStep

from purejaxppo.envs.adapting import list_layers, raw_key, unwrap_env
from purejaxppo.envs.base import Env, Renderer, Step
from purejaxppo.envs.spaces import Discrete, Space
from purejaxppo.support.eager_checks import check_if_concrete
from purejaxppo.support.trees import PyTree, Struct, flatten_with_names

TRAINING_WRAPPERS = (wrappers.GymAutoResetWrapper, wrappers.DmEnvAutoResetWrapper)
# One range for both layers compiles as one operation, for any view size.
CELL_SPACE = Discrete(max(NUM_TILES, NUM_COLORS))
# From RulesAndGoalsObservationWrapper. A goal may hold coordinates; the largest XLand is 25 x 25.
ENCODING_SPACES = {
    "goal_encoding": Discrete(25),
    "rule_encoding": Discrete(max(NUM_RULES, CELL_SPACE.n)),
}
RULESET_FIELDS = ("goal", "rules", "init_tiles")


class GridParams(Struct, abc.ABC):
    """The traced params of a task. All fields of the suite's own `EnvParams` are static."""

    max_steps_in_episode: int


class XLandParams(GridParams):
    ruleset: RuleSet | Mapping[str, ArrayLike] | None = None


# As virtual subclasses, the params that `xminigrid.make` returns are valid `env_params` too.
GridParams.register(EnvParams)
XLandParams.register(XLandEnvParams)


def names() -> list[str]:
    return sorted(name for name in xminigrid.registered_environments() if not refusal(name))


def refusal(name: str) -> str | None:
    """Return the reason why a task cannot be trained, or None."""
    if name != "MiniGrid-Playground":
        return None
    return (
        f"{name} has no goal, so every reward is 0; to train it with a reward_model, "
        f"pass the results of xminigrid.make({name!r}) as env and env_params"
    )


def make(name: str) -> Env:
    env, params = xminigrid.make(name)
    return XMiniGridEnv(env, params, f"xminigrid/{name}")


def adapt(env: Environment) -> Env:
    params = env.default_params()
    if getattr(params, "grid_type", None) == "1R":  # XLand's default, which its reset rejects
        params = params.replace(grid_type="R1")
    return XMiniGridEnv(env, params, type(list_layers(env, "_env")[-1]).__name__)


class XMiniGridEnv(Env):
    costly_reset = True
    channels_first = False
    log_info = MappingProxyType({"success": "final"})

    def __init__(self, env: Environment, suite_params: EnvParams, name: str) -> None:
        self.env, self.name = unwrap_env(env, "_env", TRAINING_WRAPPERS)[0], name
        self._suite_params = suite_params
        params_type = XLandParams if isinstance(suite_params, XLandEnvParams) else GridParams
        self.default_params = params_type(suite_params.max_steps)

    def reset(self, key: jax.Array, params: GridParams) -> tuple[PyTree, TimeStep]:
        # Checked here, after `randomize` has had the chance to supply one.
        if isinstance(params, XLandParams) and params.ruleset is None:
            raise ValueError(self._describe_missing_goal())
        timestep = self.env.reset(self._to_suite_params(params), raw_key(key))
        return timestep.observation, timestep

    def step(self, key: jax.Array, state: TimeStep, action: jax.Array, params: GridParams) -> Step:
        suite_params = self._to_suite_params(params)
        timestep = self.env.step(suite_params, state, action)
        terminated = timestep.last() & (timestep.discount == 0)
        # The discount has only the termination if both occur in one step.
        is_at_limit = timestep.state.step_num >= suite_params.max_steps
        truncated = (timestep.last() & ~terminated) | is_at_limit
        info = {"success": terminated & (timestep.reward > 0)}
        return Step(timestep.observation, timestep, timestep.reward, terminated, truncated, info)

    def action_space(self, params: GridParams) -> Space:
        if isinstance(params, XLandEnvParams):
            # The only method that gets concrete params before a run is traced.
            check_if_concrete(self._check_goal, params.ruleset.goal)
        return Discrete(self.env.num_actions(self._to_suite_params(params)))

    def observation_space(self, params: GridParams) -> Space:
        # Traced, since a wrapper need not declare its observation's shape and cannot its dtype.
        suite_params = self._to_suite_params(params)
        timestep = jax.eval_shape(lambda: self.env.reset(suite_params, jax.random.PRNGKey(0)))
        spaces = {
            name: CELL_SPACE if leaf.shape[2:] == (NUM_LAYERS,) else ENCODING_SPACES.get(name)
            for name, leaf in flatten_with_names(timestep.observation).items()
            if jnp.issubdtype(leaf.dtype, jnp.integer)
        }
        return spaces.get("", spaces)

    def get_renderer(self) -> Renderer:
        return lambda state, params: self.env.render(
            self._to_suite_params(params).replace(render_mode="rgb_array"), state
        )

    def _to_suite_params(self, params: GridParams) -> EnvParams:
        if isinstance(params, EnvParams):
            return params
        # The suite only does arithmetic on max_steps, so the static field can hold a tracer.
        suite_params = self._suite_params.replace(max_steps=params.max_steps_in_episode)
        ruleset = getattr(params, "ruleset", None)
        return (
            suite_params if ruleset is None else suite_params.replace(ruleset=_to_ruleset(ruleset))
        )

    def _check_goal(self, goal: ArrayLike) -> None:
        if not np.any(goal, -1).all():
            raise ValueError(self._describe_missing_goal())

    def _describe_missing_goal(self) -> str:
        return (
            f"{self.name} has no goal without a ruleset, so every reward would be 0; set ruleset "
            "in env_params to an xminigrid.types.RuleSet, such as "
            "xminigrid.load_benchmark('trivial-21k').get_ruleset(0), which downloads that benchmark"
        )


def _to_ruleset(ruleset: object) -> RuleSet:
    """Convert a `RuleSet`, or a dict of its fields, which a saved file can hold."""
    fields = vars(ruleset) if isinstance(ruleset, RuleSet) else ruleset
    if not isinstance(fields, Mapping) or fields.keys() != set(RULESET_FIELDS):
        actual = list(fields) if isinstance(fields, Mapping) else type(ruleset).__name__
        raise TypeError(
            "env_params['ruleset'] must be an xminigrid.types.RuleSet or a dict with the keys "
            f"{list(RULESET_FIELDS)}, not {actual}"
        )
    arrays = {name: jnp.asarray(fields[name]).astype(jnp.uint8) for name in RULESET_FIELDS}
    # An omitted axis would shift the encodings silently, since JAX clamps indices.
    default = XLandEnvParams().ruleset
    for name, array in arrays.items():
        shape = getattr(default, name).shape
        if array.ndim != len(shape) or array.shape[-1] != shape[-1]:
            expected = f"({shape[-1]},)" if len(shape) == 1 else f"(count, {shape[-1]})"
            raise ValueError(f"the ruleset's {name} must have shape {expected}, not {array.shape}")
    return RuleSet(**arrays)
