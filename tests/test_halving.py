import jax.numpy as jnp
import numpy as np
import pytest
from scheduler_problem import assert_same_sweep, interrupt_sweep
from sweep_problem import CONFIG, sweep
from test_sweeps import read_files, record_events

import purejaxppo as ppo
from purejaxppo.cli.reports import describe_sweep

NINE_UPDATES = CONFIG.replace(total_timesteps=9 * 8, env_params={"max_steps_in_episode": 4})
REWARDS = [3.0, 8.0, float("inf"), 1.0, 7.0, 5.0, 2.0, 6.0, 4.0]


def halve(**options):
    defaults = {"config": NINE_UPDATES, "grid": {"env_params.reward": REWARDS}, "num_seeds": 2}
    return sweep(**defaults | {"scheduler": ppo.SuccessiveHalving()} | options)


def count_updates(result):
    return [each.metrics.episodes.shape[-1] for each in result.results]


@pytest.fixture(scope="module")
def halved():
    return halve()


def test_each_rung_keeps_the_best_third_and_the_rest_stop(halved):
    assert count_updates(halved) == [1, 9, 1, 1, 3, 1, 1, 3, 1]
    assert [int(result.state.update[0]) for result in halved.results] == count_updates(halved)
    table = halved.table()
    assert table["setting"].tolist() == [1, 4, 7, 5, 8, 0, 6, 3, 2]
    assert table["timesteps"].tolist() == [72, 24, 24, *[8] * 6]
    assert table["iqm"].tolist() == [32, 28, 24, 20, 16, 12, 8, 4, -np.inf]
    assert table["diverged"].tolist() == [0] * 8 + [2]


def test_a_survivor_trains_as_it_would_without_a_scheduler(halved):
    plain = halve(scheduler=None)
    for index in (1, 4):
        expected = plain.results[index].metrics.value_loss[:, : count_updates(halved)[index]]
        np.testing.assert_allclose(halved.results[index].metrics.value_loss, expected, rtol=1e-4)


def test_progress_counts_only_the_steps_that_are_trained(halved, capsys):
    halve(progress=True)
    steps = sum(count_updates(halved)) * 2 * 8
    assert f"100%  {steps}/{steps} steps" in capsys.readouterr().err


def test_a_minus_keeps_the_lowest_and_other_values_compile_nothing(halved):
    with record_events("backend_compile") as compiled:
        lowest = halve(metric="-return", grid={"env_params.reward": REWARDS}, seed=1)
    assert count_updates(lowest) == [3, 1, 1, 9, 1, 1, 3, 1, 1]
    assert not [name for name in compiled if "map_runs" in name]


@pytest.mark.parametrize("chunk_count", [1, 2, 3, 6])
def test_an_interrupted_sweep_resumes_to_the_same_bits(halved, tmp_path, chunk_count, capsys):
    interrupt_sweep(halve, chunk_count, directory=tmp_path)
    assert max(count_updates(ppo.load_sweep(tmp_path))) == chunk_count
    assert_same_sweep(halve(directory=tmp_path, progress=True), halved)
    assert "100%  336/336 steps" in capsys.readouterr().err
    assert_same_sweep(ppo.load_sweep(tmp_path), halved)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"scheduler": None}, "scheduler was SuccessiveHalving and is now None"),
        ({"scheduler": ppo.SuccessiveHalving(factor=2)}, "scheduler.factor was 3 and is now 2"),
        ({"metric": "length"}, "metric was 'return'"),
        ({"config": NINE_UPDATES.replace(total_timesteps=80)}, "total_timesteps was"),
    ],
)
def test_what_would_change_past_decisions_is_refused(halved, tmp_path, change, message):
    halve(directory=tmp_path)
    before = read_files(tmp_path)
    with pytest.raises(ValueError, match=message):
        halve(directory=tmp_path, **change)
    assert read_files(tmp_path) == before


def test_a_setting_is_not_stopped_before_its_first_episode_ends():
    # Episodes of 40 steps outlast the 36 of a run.
    grid = {"env_params.max_steps_in_episode": [1, 2, 40, 3, 4, 1]}
    result = halve(grid=grid, scheduler=ppo.SuccessiveHalving(num_rungs=2))
    assert count_updates(result) == [3, 3, 9, 9, 9, 3]
    assert result.ranking[0] == 2


def test_each_variant_keeps_its_own_best():
    variants = {"short": {"env_params.max_steps_in_episode": 2}, "long": {}}
    grid = {"env_params.reward": [1.0, 1.2, 1.1]}
    result = halve(grid=grid, variants=variants, scheduler=ppo.SuccessiveHalving(num_rungs=2))
    assert count_updates(result) == [3, 9, 3] * 2
    assert result.ranking[:2] == [4, 1]  # a setting that stopped ranks below both


def test_variants_alone_compete_with_one_another():
    variants = {f"reward {index}": {"env_params.reward": x} for index, x in enumerate(REWARDS)}
    assert count_updates(halve(grid=None, variants=variants)) == [1, 9, 1, 1, 3, 1, 1, 3, 1]


@pytest.mark.parametrize(
    ("create", "message"),
    [
        (lambda: ppo.SuccessiveHalving(factor=1), "factor must be at least 2"),
        (lambda: ppo.SuccessiveHalving(num_rungs=2.5), "num_rungs must be an integer"),
        (lambda: halve(grid=None), "at least 2 settings"),
        (lambda: halve(scheduler=ppo.SuccessiveHalving), r"must be SuccessiveHalving\(\)"),
        (lambda: halve(scheduler="halving"), "not 'halving'"),
    ],
)
def test_invalid_input_raises(create, message):
    with pytest.raises((TypeError, ValueError), match=message):
        create()


def test_variants_that_stopped_at_different_rungs_are_not_compared():
    variants = {str(index): {"env_params.reward": x} for index, x in enumerate(REWARDS)}
    result = halve(grid=None, variants=variants)
    assert result.compare_variants("4", "7").probability == 1
    with pytest.raises(ValueError, match="different rungs"):
        result.compare_variants("1", "4")
    assert "probability" not in "".join(describe_sweep(result))


def test_a_finalist_that_diverges_ranks_below_the_settings_that_stopped(tmp_path):
    # The learning rate becomes NaN after the first rung, in which the highest reward wins.
    schedules = {"learning_rate": lambda progress: jnp.where(progress > 0.5, jnp.nan, 1.0)}
    result = halve(
        config=NINE_UPDATES.replace(schedules=schedules),
        grid=None,
        variants={str(x): {"env_params.reward": x} for x in (1.0, 2.0, 3.0)},
        scheduler=ppo.SuccessiveHalving(num_rungs=2),
        directory=tmp_path,
    )
    np.testing.assert_array_equal(result.scores[:, 0], [4, 8, np.nan])
    assert result.ranking == ppo.load_sweep(tmp_path).ranking == [1, 0, 2]
    assert result.best.env_params["reward"] == 2
    assert "probability that 2.0 beats 1.0: 1.00" in describe_sweep(result)[1]


def test_a_range_in_a_variant_is_named():
    with pytest.raises(TypeError, match="variant 'a' has a range for gamma"):
        halve(grid=None, variants={"a": {"gamma": ppo.Uniform(0.5, 1)}}, samples=3)
