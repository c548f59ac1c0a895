"""Finds a vector wrapper that transforms observations, but not those of a same-step reset."""

import copy
from collections.abc import Mapping

import jax
import numpy as np
from gymnasium.vector import VectorEnv

from purejaxppo.support.trees import PyTree

FINAL_OBS_KEYS = ("final_obs", "final_observation", "terminal_observation")


def find_final_obs(info: Mapping) -> PyTree:
    return next((info[key] for key in FINAL_OBS_KEYS if key in info), None)


class WrapperCheck:
    """Records what the environment inside the wrappers returns at the end of an episode."""

    def __init__(self, env: VectorEnv) -> None:
        self._env = env
        self._recorded: tuple[list, list, list] | None = None
        if env is not env.unwrapped:
            vars(env.unwrapped)["step"] = self._record_step

    def check_step(self, obs: PyTree, info: Mapping) -> None:
        """Raise if the wrappers gave another `obs`, and passed the final observations on as is."""
        recorded, self._recorded = self._recorded, None
        if recorded is None:
            return
        (inner_obs, arrays, values), final = recorded, _list_arrays(find_final_obs(info))
        is_untouched = list(map(id, final)) == list(map(id, arrays)) and _are_equal(final, values)
        if is_untouched and not _are_equal(_list_arrays(obs), inner_obs):
            raise ValueError(
                f"a wrapper in {self._env} does not transform the info['final_obs'] of a "
                "same-step reset; wrap each sub-environment instead"
            )

    def _record_step(self, action: np.ndarray) -> tuple:
        base = self._env.unwrapped
        outputs = type(base).step(base, action)
        if (final := find_final_obs(outputs[-1])) is not None:
            arrays = _list_arrays(final)
            self._recorded = copy.deepcopy(_list_arrays(outputs[0])), arrays, copy.deepcopy(arrays)
        return outputs


def _list_arrays(obs: PyTree) -> list:
    """`obs` is a batch, or an array of objects with an observation or None for each row."""
    is_by_row = isinstance(obs, np.ndarray) and obs.dtype == object
    return jax.tree.leaves(list(obs) if is_by_row else obs)


def _are_equal(first: list, second: list) -> bool:
    return len(first) == len(second) and all(
        np.array_equal(np.ravel(np.float32(x)), np.ravel(np.float32(y)), equal_nan=True)
        for x, y in zip(first, second, strict=True)
    )
