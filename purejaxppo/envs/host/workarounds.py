"""Corrects values that Gymnasium's vector environments and wrappers would lose."""

import contextlib
import contextvars
import copy
import functools
import types
from collections.abc import Callable, Iterator

import gymnasium
import jax
import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv, async_vector_env
from gymnasium.vector.utils import CloudpickleWrapper
from gymnasium.wrappers.vector import RecordEpisodeStatistics

from purejaxppo.envs.host.conversion import get_obs_shapes
from purejaxppo.support.trees import PyTree

type Constructor = Callable[[], gymnasium.Env]

_is_copying = contextvars.ContextVar("is_copying", default=False)


def patch_info_merging(env: VectorEnv) -> None:
    """Make `env` copy each final observation before its reset, and never truncate an entry."""
    if isinstance(base := env.unwrapped, SyncVectorEnv | AsyncVectorEnv):
        vars(base)["_add_info"] = functools.partial(_add_info, base)


def _add_info(env: VectorEnv, merged: dict, info: dict, index: int) -> dict:
    if not info:
        return merged
    if "final_obs" in info:  # the reset may write to the same array
        info = info | {"final_obs": copy.deepcopy(info["final_obs"])}
    for key, value in info.items():
        # An entry gets the dtype of the first environment's value, which may be 0 beside 0.5.
        array = merged.get(key)
        if isinstance(array, np.ndarray) and array.dtype.kind in "biu":
            dtype = np.asarray(value).dtype if np.isscalar(value) else getattr(value, "dtype", None)
            if dtype is not None and dtype != array.dtype and dtype.kind in "iuf":
                merged[key] = array.astype(np.promote_types(array.dtype, dtype))
    return type(env)._add_info(env, merged, info, index)


@contextlib.contextmanager
def copy_final_steps_in_workers() -> Iterator[None]:
    """The workers that start inside this block copy an episode's last step before they reset.

    A worker sends that step only after its reset, and offers no hook once it has started.
    """
    token = _is_copying.set(True)
    try:
        yield
    finally:
        _is_copying.reset(token)


def patch_sub_environments(env: VectorEnv) -> None:
    """Check the integer observations of sub-environments in this process, as workers do."""
    if isinstance(base := env.unwrapped, SyncVectorEnv):
        dtypes = (x.dtype for x in jax.tree.leaves(get_obs_shapes(base.single_observation_space)))
        for single in base.envs if any(dtype.kind != "f" for dtype in dtypes) else ():
            _create_patcher()(single)


def _create_patcher() -> Callable[[gymnasium.Env], gymnasium.Env]:
    # Local functions are pickled by value, so a worker need not import this package and JAX.
    def check_integers(obs: PyTree, space: PyTree) -> None:
        """Gymnasium casts to the dtype of the space when it stacks observations."""
        if isinstance(space, gymnasium.spaces.Dict | gymnasium.spaces.Tuple):
            for key in space if isinstance(space, gymnasium.spaces.Dict) else range(len(space)):
                check_integers(obs[key], space[key])
        elif (
            getattr(space.dtype, "kind", "f") in "biu"
            and (array := np.asarray(obs)).dtype != space.dtype
        ):
            with np.errstate(invalid="ignore"):
                is_changed = array.astype(space.dtype) != array
            if is_changed.any():
                raise ValueError(
                    f"the observation holds {array[is_changed][0]}, which does not fit "
                    f"{space.dtype}, the dtype of its space; rescale it, or declare a float32 Box"
                )

    def reset(env: gymnasium.Env, **options: PyTree) -> PyTree:
        outputs = type(env).reset(env, **options)
        check_integers(outputs[0], env.observation_space)
        return outputs

    def step(env: gymnasium.Env, action: PyTree) -> PyTree:
        outputs = type(env).step(env, action)
        check_integers(outputs[0], env.observation_space)
        return copy.deepcopy(outputs) if outputs[2] or outputs[3] else outputs

    def patch_env(env: gymnasium.Env) -> gymnasium.Env:
        for method in (reset, step):
            vars(env).setdefault(method.__name__, types.MethodType(method, env))
        return env

    return patch_env


def _wrap_constructor(constructor: Constructor) -> CloudpickleWrapper:
    patch_env = _create_patcher()
    return CloudpickleWrapper(
        (lambda: patch_env(constructor())) if _is_copying.get() else constructor
    )


vars(async_vector_env)["CloudpickleWrapper"] = _wrap_constructor


@contextlib.contextmanager
def restart_statistics(layers: list[VectorEnv], done: np.ndarray) -> Iterator[None]:
    """Enter this around the reset of the environments `done` [N], or after a same-step reset.

    The vector `RecordEpisodeStatistics` assumes next-step resets. After any other reset it would
    skip the episode's first reward, or clear the sums of all environments.
    """
    recorders = [layer for layer in layers if isinstance(layer, RecordEpisodeStatistics)]
    sums = [
        [np.where(done, 0, y) for y in (x.episode_returns, x.episode_lengths)] for x in recorders
    ]
    yield
    for recorder, (returns, lengths) in zip(recorders, sums, strict=True):
        recorder.episode_returns, recorder.episode_lengths = returns, lengths
        recorder.prev_dones = np.zeros_like(done)
