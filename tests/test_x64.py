"""With `jax_enable_x64`, environments may use 64 bits, and learning stays in float32."""

import jax
import numpy as np
import pytest
from runs import create_tiny_config

import purejaxppo as ppo
from purejaxppo.config.pytree import FLOAT_FIELDS


@pytest.fixture(autouse=True)
def enable_x64():
    with jax.enable_x64():
        yield


def assert_float32(result):
    leaves = jax.tree.leaves((result.policy.params, result.metrics.policy_loss))
    assert {str(leaf.dtype) for leaf in leaves} == {"float32"}


@pytest.mark.parametrize("env", ["Pendulum-v1", "BernoulliBandit-misc", "Pong-misc"])
def test_a_64_bit_reset_state_may_become_32_bit(env):
    assert_float32(ppo.train.eval_shape(jax.random.key(0), create_tiny_config(env)))


def test_every_float_field_accepts_float64():
    reference = ppo.init(jax.random.key(0), create_tiny_config()).policy
    schedules = {"ent_coef": lambda progress: np.float64(0.5)}
    floats = dict.fromkeys(FLOAT_FIELDS, 0.5)
    config = create_tiny_config(reference_policy=reference, schedules=schedules, **floats)
    assert_float32(ppo.train.eval_shape(jax.random.key(0), jax.tree.map(np.asarray, config)))


def test_a_sweep_trains_each_learning_rate():
    grid, config = {"learning_rate": [0.5, 0.25]}, create_tiny_config(updates=1)
    sweep = ppo.sweep(jax.random.key(0), config, grid, eval_episodes=2, progress=False)
    assert [result.metrics.learning_rate.item() for result in sweep.results] == [0.5, 0.25]
    assert_float32(sweep.results[0])
