"""Corrects values that Gymnasium's vector environments and wrappers would lose."""

import contextlib
import contextvars
import copy
import functools
import types
from collections.abc import Callable, Iterator

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv, async_vector_env
from gymnasium.vector.utils import CloudpickleWrapper
from gymnasium.wrappers.vector import RecordEpisodeStatistics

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


def _wrap_constructor(constructor: Constructor) -> CloudpickleWrapper:
    # Local functions are pickled by value, so a worker need not import this package and JAX.
    def step(env: gymnasium.Env, action: PyTree) -> PyTree:
        outputs = type(env).step(env, action)
        return copy.deepcopy(outputs) if outputs[2] or outputs[3] else outputs

    def create_env() -> gymnasium.Env:
        env = constructor()
        vars(env).setdefault("step", types.MethodType(step, env))
        return env

    return CloudpickleWrapper(create_env if _is_copying.get() else constructor)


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
