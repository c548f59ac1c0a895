"""Steps one Gymnasium vector environment in NumPy, whichever way it resets."""

import dataclasses
from collections.abc import Mapping

import jax
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv, VectorObservationWrapper

from purejaxppo.envs.adapting import get_packages, list_layers
from purejaxppo.envs.host.conversion import are_equal, convert_action, convert_obs, get_obs_shapes
from purejaxppo.envs.host.info import InfoReader
from purejaxppo.envs.host.vector_envs import WORKER_ERRORS, close_vector_env, get_autoreset_mode
from purejaxppo.envs.host.workarounds import (
    patch_info_merging,
    patch_sub_environments,
    restart_statistics,
)
from purejaxppo.envs.host.wrapper_check import WrapperCheck, find_final_obs
from purejaxppo.support.trees import PyTree


@dataclasses.dataclass
class HostStep:
    """One step of N environments; every array is [N, ...]."""

    obs: PyTree  # what the next action is chosen from
    final_obs: PyTree  # differs from `obs` where an episode has ended and the next has begun
    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    active: np.ndarray  # False for a step that only resets
    info: list[np.ndarray]


class Session:
    """A vector environment since its last full reset. `close` closes it only if `owns_env`."""

    def __init__(self, env: VectorEnv, seed: int, owns_env: bool) -> None:
        self.env, self._owns_env = env, owns_env
        self._is_busy = True  # still so after a call that has raised
        try:
            self._reset(seed)
        except BaseException:
            self.close()
            raise
        self._is_busy = False

    def step(self, action: np.ndarray, info_names: tuple[str, ...] = ()) -> HostStep:
        """Step with `action` [N, ...]."""
        self._is_busy = True
        try:
            step = self._step(action, info_names)
        except WORKER_ERRORS as error:
            # An environment may raise these too. A worker that reports one loses its pipe.
            if None in getattr(self.env.unwrapped, "parent_pipes", [None]):
                raise
            raise RuntimeError(f"a worker of {self.env} has died: {error!r}") from error
        self._is_busy = False
        return step

    def close(self) -> None:
        if self._owns_env:
            close_vector_env(self.env, has_failed=self._is_busy)

    def _reset(self, seed: int) -> None:
        env, count = self.env, self.env.num_envs
        self._mode, self._layers = get_autoreset_mode(env), list_layers(env, "env")
        self._action_space = env.single_action_space
        self._shapes = get_obs_shapes(env.single_observation_space)
        self.is_resetting = np.zeros(count, bool)
        patch_info_merging(env)
        patch_sub_environments(env)
        self._wrapper_check = WrapperCheck(env)
        is_seeded_at_creation = "envpool" in get_packages(env.unwrapped)
        obs, info = env.reset(seed=None if is_seeded_at_creation else seed)
        if not isinstance(info, Mapping):
            raise TypeError(f"{env} must give its info as a dict; remove DictInfoToList")
        if (batch_size := len(jax.tree.leaves(obs, _is_list)[0])) != count:
            raise ValueError(
                f"{env} gives {batch_size} observations for {count} environments; they must "
                "all step together, so set batch_size to num_envs"
            )
        self._info_reader = InfoReader(info, count)
        self.initial_obs = convert_obs(obs, self._shapes, (count,))

    def _step(self, action: np.ndarray, info_names: tuple[str, ...]) -> HostStep:
        count, active = len(action), ~self.is_resetting
        obs, reward, terminated, truncated, info = self.env.step(
            convert_action(action, self._action_space)
        )
        # As copies, since a reset may write to the environment's arrays.
        reward = np.array(reward, float).reshape(count)
        terminated = np.array(terminated, bool).reshape(count)
        truncated = np.array(truncated, bool).reshape(count)
        done = terminated | truncated
        if self._mode is None and (self.is_resetting & (done | (reward != 0))).any():
            raise ValueError(
                f"{self.env} declares no autoreset mode, and gave a reward or an end in the step "
                "after an episode, which should only reset it. If it resets in the same step, put "
                "the last observations in info['final_obs']; else set metadata['autoreset_mode']"
            )
        if (is_nan := np.isnan(action)).any():  # the environment got 0, but the NaN must show
            reward[is_nan.reshape(count, -1).any(-1)] = np.nan
        values = [np.where(active, self._info_reader.read(x, info, done), 0) for x in info_names]
        raw_obs, obs = obs, convert_obs(obs, self._shapes, (count,))
        final_obs = obs
        self.is_resetting = np.zeros(count, bool)
        if done.any():
            obs, final_obs = self._end_episodes(obs, info, done)
            if self._mode is AutoresetMode.SAME_STEP:
                self._wrapper_check.check_step(raw_obs, info)
        return HostStep(obs, final_obs, reward, terminated | ~active, truncated, active, values)

    def _end_episodes(self, obs: PyTree, info: Mapping, done: np.ndarray) -> tuple[PyTree, PyTree]:
        """Return the next observations [N] and the final ones [N], given a step's `obs`."""
        reported = self._read_final_obs(obs, info, done)
        # Final observations show a same-step reset, whatever mode is declared or inherited.
        is_unexpected = reported is not None and self._mode is not AutoresetMode.SAME_STEP
        if is_unexpected and (self._mode is None or not are_equal(reported, obs)):
            self._mode = AutoresetMode.SAME_STEP
        if self._mode is AutoresetMode.SAME_STEP:
            self._check_final_obs(reported)
            with restart_statistics(self._layers, done):
                return obs, reported
        if self._mode is not AutoresetMode.DISABLED:
            self.is_resetting = done
            return obs, obs
        final_obs = jax.tree.map(np.array, obs)
        with restart_statistics(self._layers, done):
            restarted, _ = self.env.reset(options={"reset_mask": done.copy()})
        restarted = convert_obs(restarted, self._shapes, done.shape)
        return _replace_rows(final_obs, done, restarted), final_obs

    def _read_final_obs(self, obs: PyTree, info: Mapping, done: np.ndarray) -> PyTree:
        """Return `obs` with the final observations that `info` reports, or None if it has none."""
        reported = find_final_obs(info)
        if reported is None:
            return None
        is_tuple_of_batches = isinstance(reported, tuple) and isinstance(self._shapes, tuple)
        if isinstance(reported, Mapping) or is_tuple_of_batches:
            return _replace_rows(obs, done, convert_obs(reported, self._shapes, done.shape))
        final_obs = jax.tree.map(np.array, obs)
        for index in np.flatnonzero(done):
            rows = convert_obs(reported[index], self._shapes, (), "final observation")
            for array, row in zip(*map(jax.tree.leaves, (final_obs, rows)), strict=True):
                array[index] = row
        return final_obs

    def _check_final_obs(self, final_obs: PyTree) -> None:
        if final_obs is None:
            raise ValueError(
                f"{self.env} resets in the same step, so its info must hold 'final_obs', the "
                "last observation of each episode that ends"
            )
        for layer in self._layers:
            if type(layer).step is VectorObservationWrapper.step:
                raise ValueError(
                    f"{type(layer).__name__} does not transform the info['final_obs'] of a "
                    "same-step reset; wrap each sub-environment instead"
                )


def _replace_rows(tree: PyTree, mask: np.ndarray, source: PyTree) -> PyTree:
    """Return a copy of `tree` [N, ...] with the rows of `source` where `mask` [N] is true."""
    return jax.tree.map(lambda old, new: np.where(mask, new.T, old.T).T, tree, source)


def _is_list(value: object) -> bool:
    return isinstance(value, list)
