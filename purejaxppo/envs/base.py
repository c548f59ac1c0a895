"""The one interface through which the trainer uses every suite's environments."""

import abc
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from types import MappingProxyType
from typing import TypedDict

import jax

from purejaxppo.envs.spaces import Space
from purejaxppo.support.trees import PyTree, Struct

type EnvParams = PyTree
"""A dataclass, named tuple or dict whose fields the environment defines, or None."""
type Renderer = Callable[[PyTree, EnvParams], object]
"""Maps a state and its params to an RGB array [H, W, 3], a figure or `(figure, axes)`."""

PLAYER_KEY = "player"
"""In a turn-based game's observation: 0 if the first player moves next, and otherwise 1."""


def use_highest_precision() -> AbstractContextManager[None]:
    """Trace float32 matmuls and convolutions as float32, not as TF32 (GPU) or bfloat16 (TPU)."""
    return jax.default_matmul_precision("highest")


class Probe(TypedDict):
    """What an environment on the host does, in place of a traced program."""

    settings: dict[str, str]
    series: dict[str, list[float]]  # by name, a number for each step of a seeded rollout


class Step(Struct):
    """The outcome of one step of one environment. The reward and the flags are scalars, or [A]."""

    obs: PyTree  # before any reset, so the final observation if the episode has ended
    state: PyTree
    reward: jax.Array
    terminated: jax.Array
    truncated: jax.Array
    info: dict[str, jax.Array]
    restart_obs: PyTree = None  # set only by an environment that has already reset `state`
    action: jax.Array | None = None  # as received; set by `Task` when bounds vary by episode
    # False where no transition took place, which also sets `terminated`. None is all true.
    active: jax.Array | None = None

    @property
    def done(self) -> jax.Array:
        return self.terminated | self.truncated


class Env(abc.ABC):
    """An adapter for one suite. Its methods are pure and handle a single environment."""

    name: str
    default_params: EnvParams
    resets_itself = False  # `step` starts the next episode itself, and sets `restart_obs`
    costly_reset = False  # a reset costs many steps, so it is computed only when episodes end
    pool_share = 8  # such resets are computed `num_envs / pool_share` at a time
    limit_is_end = False  # the time limit is part of the task, so it is not bootstrapped
    has_wrong_bounds = False  # observations leave their declared space; `check_env` allows it
    privileged_inputs: tuple[str, ...] = ()  # observation keys hidden from the actor by default
    log_info: Mapping[str, str] = MappingProxyType({})  # always reported; see `Config.log_info`
    param_aliases: Mapping[str, str] = MappingProxyType({})  # other names for fields of the params
    agent_count = 0  # the length of the agent axis, if there is one; see `MultiAgent`
    has_default_world_state = False  # the critic reads the other agents' observations
    defers_world_state = False  # `reset` and `step` omit that world state; see `world_state`
    is_turn_based = False  # two players, zero-sum: rewards are the first's; see `PLAYER_KEY`
    runs_on_host = False  # in Python, behind a callback; see `gymnasium_suite`
    program_lock: AbstractContextManager[object] = nullcontext()  # held while a program uses it

    @abc.abstractmethod
    def reset(self, key: jax.Array, params: EnvParams) -> tuple[PyTree, PyTree]:
        """Start an episode.

        Args:
            key: A typed PRNG key.
            params: `default_params`, with the config's `env_params` applied.

        Returns:
            `(obs, state)`, each a pytree of arrays with no batch axis.
        """

    @abc.abstractmethod
    def step(self, key: jax.Array, state: PyTree, action: jax.Array, params: EnvParams) -> Step:
        """Advance an episode by one step, without resetting it.

        Args:
            key: A typed PRNG key.
            state: From `reset` or the previous step.
            action: An int32 or float32 array of the action space's shape, within its bounds.
            params: As in `reset`.

        Returns:
            A `Step` whose `obs` and `state` have the shapes and dtypes that `reset` returns.
        """

    @abc.abstractmethod
    def action_space(self, params: EnvParams) -> Space:
        """Return a Discrete, MultiDiscrete, MultiBinary or Box."""

    def observation_space(self, params: EnvParams) -> Space | None:
        """Needed only to mark the discrete parts of an observation, for one-hot coding."""
        return None

    @property
    def rows_per_env(self) -> int:
        """Rows of a batch that one environment fills: one for each agent."""
        return self.agent_count or 1

    @property
    def channels_first(self) -> bool | None:
        """The layout of images, if the wrapped environment declares it."""
        return getattr(getattr(self, "env", None), "channels_first", None)

    def get_renderer(self) -> Renderer | None:
        return None

    def check_time_limit(self, params: EnvParams, action: jax.Array) -> None:
        """Raise if `step`, traced with `action`, cannot tell truncation from termination."""
        return None

    def resolve_aliases[T](self, fields: Mapping[str, T]) -> dict[str, T]:
        return {self.param_aliases.get(name, name): value for name, value in fields.items()}

    def select_info(self, names: tuple[str, ...]) -> "Env":
        """Return this environment, with at least these entries in each `Step.info`."""
        return self

    def start_training(self, state: PyTree) -> PyTree:
        """Convert the states [N] from `reset` to those that a run starts from."""
        return state

    def check_num_envs(self, num_envs: int) -> None:
        """Raise if a run cannot have `num_envs` of these environments."""
        return None

    def check_run_count(self, count: int) -> None:
        """Raise if `count` runs cannot use this environment at once."""
        return None

    def probe(self) -> Probe:
        """Try an environment that `runs_on_host`, so that a run resumes only as the same task."""
        return {"settings": {}, "series": {}}
