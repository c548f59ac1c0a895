"""`run` and `sweep` on an accelerator, where they train in blocks of a fixed length."""

import jax
import numpy as np
import pytest
from toys import Toy

import purejaxppo as ppo
from purejaxppo.runtime import blocks

KEY = jax.random.key(0)
UPDATE_COUNT = 23
CONFIG = ppo.Config(
    Toy(),
    num_envs=2,
    num_steps=4,
    num_epochs=1,
    num_minibatches=1,
    hidden_sizes=(4,),
    total_timesteps=8 * UPDATE_COUNT,
    num_evals=3,
    episodes_per_eval=2,
)

pytestmark = pytest.mark.usefixtures("accelerator", "float32_matmuls")


@pytest.fixture(autouse=True)
def use_long_blocks(monkeypatch):
    monkeypatch.setattr(blocks, "MIN_BLOCK_COUNT", 4)


def assert_same_run(actual, expected):
    def compare(x, y):
        np.testing.assert_allclose(x, y, rtol=1e-4, atol=1e-6)

    jax.tree.map(compare, (actual.state, actual.metrics), (expected.state, expected.metrics))


def test_blocks_give_the_results_of_train(tmp_path):
    assert blocks.get_block_length(CONFIG, 1) == 4  # which divides no evaluation's update count
    seen = []

    def stop_after_ten(result):
        seen.append(int(result.state.update))
        return seen[-1] == 10

    options = {"directory": tmp_path, "callbacks": stop_after_ten, "callback_every": 10}
    assert ppo.run(KEY, CONFIG, **options).state.update == 10
    assert_same_run(ppo.run(KEY, CONFIG, **options), ppo.train(KEY, CONFIG))
    assert seen == [10, 20, UPDATE_COUNT]


def test_a_sweep_in_blocks_gives_the_results_of_train():
    swept = ppo.sweep(KEY, CONFIG, grid={"ent_coef": [0.0, 0.5]}, num_seeds=1, eval_episodes=0)
    key = jax.random.split(KEY, 1)[0]
    assert_same_run(swept.results[1][0], ppo.train(key, CONFIG.replace(ent_coef=0.5)))


def test_a_side_effect_occurs_once_for_each_update():
    calls = []

    def count_calls(outputs, batch, config):
        jax.debug.callback(lambda: calls.append(None))
        return ppo.ppo_loss(outputs, batch, config)

    ppo.run(KEY, CONFIG.replace(loss=count_calls, num_evals=0))
    jax.effects_barrier()
    assert len(calls) == UPDATE_COUNT


@pytest.mark.parametrize(
    ("changes", "run_count", "callback_every", "expected"),
    [
        ({}, 1, None, 16),
        ({}, 1, 1, 1),
        ({}, 1, 17, 9),
        ({"num_evals": 1000}, 1, None, 5),
        ({}, 2048, None, 1),
        ({"num_steps": 4096}, 1, None, 1),
    ],
)
def test_a_block_is_short_and_wastes_little(changes, run_count, callback_every, expected):
    config = ppo.Config("CartPole-v1", total_timesteps=10**7, **changes)
    assert blocks.get_block_length(config, run_count, callback_every) == expected
