"""Statistics, tables and plots, on results that are synthetic."""

import dataclasses

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest

import purejaxppo as ppo
from purejaxppo.algorithm.metrics import EvaluationCurve
from purejaxppo.algorithm.state import Divergence
from purejaxppo.maths.counting import Count
from purejaxppo.maths.statistics import bootstrap_interval, interquartile_mean
from purejaxppo.runtime.plotting import MAX_POINTS, interpolate_curves
from purejaxppo.sweeps.scores import score_runs

NAN = np.nan


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def create_step_count(count, shape):
    low = np.broadcast_to(count, shape).astype(np.uint32)
    return Count(np.zeros_like(low), low)


def create_result(returns, diverged=False, evaluations=None, **hook_metrics):
    """A result with these returns [..., updates], of one episode each; NaN is no episode."""
    returns = np.asarray(returns, np.float32)
    *batch, updates = returns.shape
    ones = {field.name: np.ones_like(returns) for field in dataclasses.fields(ppo.Metrics)}
    metrics = ppo.Metrics(**ones).replace(
        step_count=create_step_count(10 * np.arange(1, updates + 1), returns.shape),
        episodes=np.isfinite(returns).astype(np.int32),
        return_sum=np.nan_to_num(returns),
        info_sums={},
        hook_metrics=hook_metrics,
    )
    state = ppo.State(**{field.name: None for field in dataclasses.fields(ppo.State)}).replace(
        update=np.full(batch, updates),
        divergence=Divergence(np.broadcast_to(diverged, batch) * 3, np.zeros(batch, int)),
        evaluations=evaluations,
    )
    return ppo.Result(state, metrics, ppo.Config("CartPole-v1"))


def create_sweep(scores, results=None, name="learning_rate", values=None):
    scores = np.array(scores, float)
    settings = [{name: value} for value in values or np.arange(len(scores)) / 10]
    configs = [ppo.Config("CartPole-v1", **setting) for setting in settings]
    results = results or [create_result(np.c_[row, row], np.isnan(row)) for row in scores]
    return ppo.SweepResult(settings, configs, results, scores, "return")


def test_the_interquartile_mean_drops_a_quarter_at_each_end():
    assert interquartile_mean([1000, 4, 1, 2, 3, 7, -1000, 0]) == 2.5
    assert interquartile_mean([[1, 2, 9], [3, 3, 3]]).tolist() == [4, 3]


def test_the_interval_covers_the_truth_about_95_times_in_100():
    samples = np.random.default_rng(1).normal(size=(1000, 32))
    low, high = bootstrap_interval(samples, resamples=400)
    assert 0.91 < np.mean((low < 0) & (high > 0)) < 0.98


def test_one_seed_has_no_interval():
    table = create_sweep([[1], [2]]).table()
    assert table["iqm"].tolist() == [2, 1]
    assert np.isnan([table["ci_low"], table["ci_high"]]).all()


def test_failures_count_against_a_setting():
    # Without its failures the first would win, and the second would beat the third.
    swept = create_sweep([[900, 900, NAN, NAN], [NAN, 1, 5, 9], [4, 4, 4, 4], [3, 3, 3, 3]])
    table = swept.table()
    assert table["setting"].tolist() == [2, 3, 1, 0]
    assert table["iqm"].tolist() == [4, 3, 3, -np.inf]
    assert table["diverged"].tolist() == [0, 0, 1, 2]
    assert table["ci_low"].tolist() == [4, 3, -np.inf, -np.inf]
    assert swept.best.learning_rate == 0.2


def test_a_higher_rung_counts_only_among_settings_that_failed_equally():
    scores = [[NAN, NAN, NAN], [NAN, 1, 1], [NAN, 0, 0], [5, 5, 5], [2, 2, 2]]
    swept = dataclasses.replace(create_sweep(scores), rungs=[2, 0, 2, 0, 1])
    assert swept.ranking == [4, 3, 2, 1, 0]


def test_a_retrained_score_stays_with_its_setting_under_another_ranking():
    retrained = create_sweep([[7, 7]], values=[0.1])
    swept = dataclasses.replace(create_sweep([[8, 8], [NAN, NAN]]), retrained=retrained)
    np.testing.assert_array_equal(swept.table()["retrained"], [NAN, 7])


@pytest.mark.parametrize(("diverged", "cause"), [(True, "in update 3"), (False, "no episode")])
def test_nothing_is_best_if_every_run_failed(diverged, cause):
    swept = create_sweep([[NAN, NAN]], [create_result([[NAN], [NAN]], [False, diverged])])
    with pytest.raises(RuntimeError, match=cause):
        _ = swept.best


def test_training_scores_come_from_the_last_tenth_in_which_episodes_ended():
    returns = np.tile(np.arange(20.0), (4, 1))
    returns[1, 10:] = returns[2] = NAN
    scores = score_runs(create_result(returns, diverged=[False, False, False, True]), "return")
    np.testing.assert_array_equal(scores, [18.5, 8.5, NAN, NAN])


def test_a_table_prints_and_converts():
    table = create_sweep(
        [[1, 1], [12345.6, 12345.6]], name="hidden_sizes", values=[(8,), (8, 8)]
    ).table()
    assert str(table).splitlines() == [
        "  setting    hidden_sizes    iqm    ci_low    ci_high    seeds    diverged",
        "        1          (8, 8)  12346     12346      12346        2           0",
        "        0            (8,)      1         1          1        2           0",
    ]
    assert pd.DataFrame(table).loc[0, ["hidden_sizes", "iqm"]].tolist() == [(8, 8), 12345.6]


def test_curves_have_a_row_for_each_setting_seed_and_update():
    long = np.arange(400.0).reshape(2, 200)
    results = [create_result([[1, NAN], [3, 4]], bonus=np.ones((2, 2))), create_result(long)]
    curves = create_sweep([[0, 0], [0, 0]], results).curves()
    frame = pd.DataFrame(curves).set_index(["learning_rate", "seed", "timesteps"])
    assert len(frame) == 404 and frame.index.is_unique
    assert frame.loc[(0.0, 1, 10), ["episode_return", "bonus"]].tolist() == [3, 1]
    assert frame.loc[(0.1, 1, 30), ["episode_return", "metrics/learning_rate"]].tolist() == [202, 1]
    assert "384 more rows" in str(curves) and len(str(curves).splitlines()) == 22


def test_gaps_are_interpolated_and_nothing_is_drawn_before_the_first_episode():
    returns = [[NAN, 2, NAN, 6, NAN], [NAN] * 5]
    points, curves = interpolate_curves([[10, 20, 30, 40, 50]] * 2, returns)
    assert (points.tolist(), curves.tolist()) == ([20, 30, 40, 50], [[2, 4, 6, 6]])


def test_long_curves_are_averaged_down_to_their_end():
    points, curves = interpolate_curves(np.arange(1, 1002), np.arange(1001) % 2)
    assert len(points) <= MAX_POINTS and points[-1] == 1001
    np.testing.assert_allclose(curves[0, :-1], 0.5)


def test_a_sweep_draws_interpolated_curves_with_bands_on_the_given_axes():
    results = [
        create_result([[1, NAN, 3], [3, 4, NAN]]),
        create_result([[9, 9, 9]] * 2, [True, False]),
    ]
    _, ax = plt.subplots()
    assert create_sweep([[1, 2], [NAN, 9]], results).plot(ax) is ax
    assert [line.get_ydata().tolist() for line in ax.lines] == [[2, 3, 3.5], [9, 9, 9]]
    assert [text.get_text() for text in ax.get_legend().texts] == [
        "learning_rate=0",
        "learning_rate=0.1 (1 diverged)",
    ]
    band = ax.collections[0].get_paths()[0].vertices[:, 1]
    assert (band.min(), band.max()) == (1, 4)


def test_only_the_best_of_many_settings_are_named():
    (ax,) = ppo.plot(create_sweep(np.arange(20)[:, None])).axes
    labels = [text.get_text() for text in ax.get_legend().texts]
    assert len(ax.lines) == 20
    assert (len(labels), labels[0], labels[-1]) == (8, "learning_rate=1.9", "13 more")


@pytest.mark.parametrize("batch", [(), (3,), (2, 2)])
@pytest.mark.parametrize("completed", [0, 1])
def test_a_result_plots_its_metrics_and_the_evaluations_made_so_far(batch, completed):
    sums = np.full((*batch, 2, 4), 7.0)
    curve = EvaluationCurve(
        sums, sums, {}, sums > 0, create_step_count([20 * completed, 0], (*batch, 2))
    )
    returns = np.broadcast_to([1, NAN, 3], (*batch, 3))
    figure = ppo.plot(create_result(returns, evaluations=curve, bonus=returns * NAN))
    panels = {ax.get_title(): ax for ax in figure.axes}
    assert {"entropy", "approx kl", "explained variance", "bonus"} < panels.keys()
    training, evaluation = panels["episode return"].lines
    assert training.get_xydata().tolist() == [[10, 1], [20, 2], [30, 3]]
    assert evaluation.get_xydata().tolist() == [[20, 7]] * completed
    assert len(panels["entropy"].collections) == bool(batch)


def test_plot_says_what_it_takes():
    with pytest.raises(TypeError, match="not Metrics"):
        ppo.plot(create_result([1.0]).metrics)
