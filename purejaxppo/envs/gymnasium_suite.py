"""Gymnasium's vector environments, EnvPool and Atari among them, behind a host callback.

The environments stay on the host. A state holds the ID and the time of their session, which orders
the callbacks, and shows when a state is not the latest: after resuming, or when it is used twice.
Training then opens a new session, in a step that is not learnt from.
"""

import copy
import importlib.util
import inspect
import itertools
import math
import warnings
from typing import Self

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from purejaxppo.envs.adapting import DEFAULT_LIMIT, Limit
from purejaxppo.envs.base import Env, Step
from purejaxppo.envs.host_sessions import (
    Factory,
    HostStep,
    SessionPool,
    Settings,
    create_vector_env,
)
from purejaxppo.envs.spaces import Space
from purejaxppo.support.trees import PyTree
from purejaxppo.xla.host_call import call_host
from purejaxppo.xla.prng import to_seed

ATARI_PREFIX, ATARI_LIMIT, FRAME_SKIP = "ALE/", 27_000, 4  # 30 minutes of play
# These run JAX themselves, which can deadlock inside a callback, or are only placeholders.
EXCLUDED_PREFIXES = ("phys2d/", "tabular/", "GymV2")
# The state of a run that has no session yet: [session ID, time, is training, seed].
INITIAL_TRAINING_STATE = np.array([0, 0, 1, 0], np.uint32)
_STATE_SHAPE = jax.ShapeDtypeStruct((4,), np.uint32)


def names() -> list[str]:
    if importlib.util.find_spec("ale_py"):
        importlib.import_module("ale_py")  # registers Atari's names
    return [name for name in gymnasium.registry if not name.startswith(EXCLUDED_PREFIXES)]


def refusal(name: str) -> str | None:
    """Return the reason why a name cannot be used, or None."""
    if name.startswith(ATARI_PREFIX) and not importlib.util.find_spec("ale_py"):
        return f"gymnasium/{name} needs the Atari emulator: pip install ale-py"
    return None


def make(name: str) -> Env:
    is_atari = name.startswith(ATARI_PREFIX)

    def create_env(num_envs: int, seed: int, limit: int) -> VectorEnv:
        if is_atari:  # with the usual scaling and stacking
            frames = {"frameskip": FRAME_SKIP, "max_num_frames_per_episode": FRAME_SKIP * limit}
            return gymnasium.make_vec(name, num_envs, reward_clipping=False, **frames)
        options = {"autoreset_mode": AutoresetMode.SAME_STEP, "copy": False}
        return gymnasium.make_vec(
            name, num_envs, "sync", options, disable_env_checker=True, max_episode_steps=limit
        )

    limit = ATARI_LIMIT if is_atari else gymnasium.spec(name).max_episode_steps
    if limit is None:
        warnings.warn(
            f"{name} has no time limit, so an episode may take {DEFAULT_LIMIT:,} steps; "
            "max_steps_in_episode in env_params sets one",
            stacklevel=1,
        )
    return GymnasiumEnv(create_env, f"gymnasium/{name}", Limit(limit or DEFAULT_LIMIT))


def adapt(env: Factory | VectorEnv) -> Env:
    if not isinstance(env, VectorEnv):
        try:
            inspect.signature(env).bind(1, 0)
        except TypeError:
            raise TypeError(
                "a function given as env must take (num_envs, seed), and return a Gymnasium "
                f"vector environment; this one takes {inspect.signature(env)}"
            ) from None
    return GymnasiumEnv(env)


class GymnasiumEnv(Env):
    """`reset` and `step` reach the host once for all environments of the innermost `vmap`."""

    resets_itself = runs_on_host = True

    def __init__(
        self, source: Factory | VectorEnv, name: str | None = None, params: Limit | None = None
    ) -> None:
        self.default_params = params
        is_fixed = isinstance(source, VectorEnv)
        env: VectorEnv = (
            source if is_fixed else create_vector_env(source, 1, 0, *jax.tree.leaves(params))
        )
        self.name = name or getattr(env.spec, "id", type(env.unwrapped).__name__)
        self._fixed_count = env.num_envs if is_fixed else None
        self._action_space = env.single_action_space
        self._observation_space = env.single_observation_space
        if not is_fixed:
            env.close()
        self._obs_shapes = _get_shapes(self._observation_space)
        self._pool = SessionPool(source)
        self._info_names: tuple[str, ...] = ()

    def select_info(self, names: tuple[str, ...]) -> Self:
        env = copy.copy(self)
        env._info_names = names
        return env

    def reset(self, key: jax.Array, params: Limit | None) -> tuple[PyTree, jax.Array]:
        shapes = (self._obs_shapes, _STATE_SHAPE)
        return _call_for_runs(self._reset_run, self._pool, shapes, _to_words(key, params))

    def start_training(self, state: jax.Array) -> jax.Array:
        return jnp.broadcast_to(INITIAL_TRAINING_STATE, state.shape)

    def step(
        self, key: jax.Array, state: jax.Array, action: jax.Array, params: Limit | None
    ) -> Step:
        # Each array that crosses to the host or back costs time, so the small ones are joined.
        numbers = jax.ShapeDtypeStruct((4 + len(self._info_names),), np.float32)
        shapes = (self._obs_shapes, self._obs_shapes, _STATE_SHAPE, numbers)
        words = jnp.concatenate([state, _to_words(key, params)])
        obs, final_obs, state, numbers = _call_for_runs(
            self._step_run, self._pool, shapes, words, action
        )
        reward, terminated, truncated, active, *values = numbers
        info = dict(zip(self._info_names, values, strict=True))
        return Step(
            final_obs, state, reward, terminated, truncated, info, obs, active=active.astype(bool)
        )

    def action_space(self, params: Limit | None) -> Space:
        return self._action_space

    def observation_space(self, params: Limit | None) -> Space:
        return self._observation_space

    def check_num_envs(self, num_envs: int) -> None:
        if self._fixed_count not in (None, num_envs):
            raise ValueError(
                f"{self.name} is a vector of {self._fixed_count} environments, not {num_envs}; "
                f"set num_envs={self._fixed_count} (for demonstrate, num_episodes), or set env to "
                "a function (num_envs, seed) that creates one"
            )

    def reserve_runs(self, count: int) -> None:
        self._pool.reserve_runs(count)

    def _reset_run(self, words: np.ndarray) -> PyTree:
        seed, *params = words[0].tolist()
        settings = Settings(False, tuple(params))
        session_id, session = self._pool.open_session(len(words), seed, settings)
        return session.initial_obs, np.array([session_id, 0, False, seed])

    def _step_run(self, words: np.ndarray, action: np.ndarray) -> PyTree:
        session_id, time, is_training, seed, new_seed, *params = words[0].tolist()
        count, settings = len(words), Settings(bool(is_training), tuple(params))
        session = self._pool.find_session(session_id, time, settings)
        if not (session or is_training or time):  # evaluations with one key share their reset
            session_id, session = self._pool.open_session(count, seed, settings)
        if session:
            step = session.step(action.astype(self._action_space.dtype), self._info_names)
            time = session.time
        elif is_training:
            session_id, session = self._pool.open_session(count, new_seed, settings)
            step, time = self._skip_step(session.initial_obs, np.zeros(count)), 0
        else:  # under vmap, an evaluation that has finished repeats its last step
            obs = jax.tree.map(lambda _: np.zeros(()), self._obs_shapes)
            step = self._skip_step(obs, np.full(count, np.nan))
        numbers = np.array([step.reward, step.terminated, step.truncated, step.active, *step.info])
        return step.obs, step.final_obs, np.array([session_id, time, is_training, seed]), numbers.T

    def _skip_step(self, obs: PyTree, reward: np.ndarray) -> HostStep:
        false = np.zeros(len(reward), bool)
        return HostStep(obs, obs, reward, ~false, false, false, [false] * len(self._info_names))


def _call_for_runs(
    function: PyTree, pool: SessionPool, shapes: PyTree, *arrays: jax.Array
) -> PyTree:
    """Call `function` with [N, ...] for each run; `shapes` are one environment's results.

    The first array is [K] for one environment. Results broadcast to [N, ...].
    """
    leaves, structure = jax.tree.flatten(shapes)

    def fill_runs(outputs: list[np.ndarray], inputs: list[np.ndarray]) -> None:
        if inputs[0].ndim == 1:  # one environment
            outputs, inputs = ([x[None] for x in arrays] for arrays in (outputs, inputs))
        runs = inputs[0].shape[:-2]
        pool.reserve_runs(math.prod(runs))
        for run in itertools.product(*map(range, runs)):
            values = jax.tree.leaves(function(*[x[run] for x in inputs]))
            for output, value in zip(outputs, values, strict=True):
                output[run] = value

    return jax.tree.unflatten(structure, call_host(fill_runs, leaves, *arrays))


def _to_words(key: jax.Array, params: Limit | None) -> jax.Array:
    """Return a seed, to which an environment's index can be added in int32, and the params."""
    high, low = to_seed(key)
    return jnp.stack([jnp.uint32(x) for x in ((high ^ low) >> 2, *jax.tree.leaves(params))])


def _get_shapes(space: gymnasium.Space) -> PyTree:
    """Return an observation's shapes, with at most 32 bits for each number."""
    if isinstance(space, gymnasium.spaces.Dict):
        return {name: _get_shapes(part) for name, part in space.items()}
    if isinstance(space, gymnasium.spaces.Tuple):
        return tuple(map(_get_shapes, space))
    if space.shape is None or space.dtype is None:
        raise TypeError(f"observations must be arrays of fixed shapes, not {space}")
    dtype = f"{space.dtype.kind}{min(space.dtype.itemsize, 4)}"
    return jax.ShapeDtypeStruct(space.shape, np.dtype(dtype))
