"""Short forms of benchmarks/learning.py. Each threshold is far above a random policy's return."""

import jax
import numpy as np
import pytest

import purejaxppo as ppo

pytestmark = pytest.mark.optimized

WIDE = dict(num_envs=2048, num_steps=8, num_minibatches=16)


@pytest.mark.parametrize(
    ("env", "fields", "min_return"),
    [
        ("CartPole-v1", dict(total_timesteps=120_000), 400),  # random policy: 22
        ("Pendulum-v1", dict(total_timesteps=300_000, learning_rate=1e-3), -400),  # -1,200
        ("CartPole-v1", dict(total_timesteps=250_000, **WIDE), 200),
    ],
)
def test_a_short_run_learns(env, fields, min_return):
    config = ppo.Config(env, **fields)
    returns = []
    for key in jax.random.split(jax.random.key(0), 3):
        returns.append(ppo.evaluate(key, ppo.train(key, config).policy, config, 32).returns.mean())
        if sum(value > min_return for value in returns) == 2:
            break
    assert np.median(returns) > min_return
