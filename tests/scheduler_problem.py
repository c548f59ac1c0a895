"""Shared by the tests of the schedulers."""

import itertools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sweep_problem import CONFIG, Wage

import purejaxppo as ppo


class Lever(Wage):
    """Only action 1 is rewarded, so the return shows how much the policy has learnt."""

    def step_env(self, key, state, action, params):
        obs, state, reward, done, info = super().step_env(key, state, action, params)
        return obs, state, reward * action.astype(jnp.float32), done, info


LEVER_CONFIG = CONFIG.replace(
    env=Lever(), env_params={"max_steps_in_episode": 4}, num_envs=8, total_timesteps=12 * 32
)


def interrupt_sweep(run_sweep, chunk_count, **options):
    """Call `run_sweep` with chunks of one update, and fail after `chunk_count` are saved."""
    counter = itertools.count(1)

    def count_chunk(*_):
        if next(counter) == chunk_count:
            raise InterruptedError

    with (
        mock.patch("purejaxppo.runtime.driver.CHUNK_SECONDS", 0),
        mock.patch.object(ppo.Progress, "advance", count_chunk),
        pytest.raises(InterruptedError),
    ):
        run_sweep(checkpoint_seconds=0, **options)


def assert_same_sweep(actual, expected):
    assert repr(actual) == repr(expected)
    assert actual.rounds == expected.rounds
    np.testing.assert_array_equal(actual.scores, expected.scores)
    for pair in zip(actual.results, expected.results, strict=True):
        trees = [(result.policy.params, result.state.seed, result.metrics) for result in pair]
        jax.tree.map(np.testing.assert_array_equal, *trees)
