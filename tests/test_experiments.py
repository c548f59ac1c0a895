"""Variants, several environments and retraining."""

import json
import pickle

import jax
import matplotlib.pyplot as plt
import numpy as np
import pytest
from scheduler_problem import assert_same_sweep, interrupt_sweep
from sweep_problem import CONFIG, SEEDS, Params, Wage, sweep
from test_comparison import create_result
from test_sweeps import read_files

import purejaxppo as ppo
from purejaxppo.maths.statistics import bootstrap_interval, estimate_improvement
from purejaxppo.sweeps import trainer
from purejaxppo.sweeps.labels import label_settings
from purejaxppo.sweeps.ranking import rank_candidates
from purejaxppo.sweeps.search import create_search
from purejaxppo.sweeps.tables import format_value

NAN = np.nan
KEY = jax.random.key(0)
ENVS = ["CartPole-v1", "Acrobot-v1"]
VARIANTS = {"low pay": {"env_params.reward": 1}, "high/pay": {"env_params.reward": 2}}
RATES = {"learning_rate": [1e-3, 1e-2]}


class HighWage(Wage):
    default_params = Params(reward=100.0)


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def sweep_variants(**options):
    return sweep(**{"grid": RATES, "variants": VARIANTS} | options)


def create_comparison(scores, metric="return"):
    """A sweep of the variants a and b on `ENVS`, with `scores` [4, seeds]."""
    search = create_search(KEY, ppo.Config(ENVS[0]), {"env": ENVS}, {"a": {}, "b": {}}, None)
    scores = np.array(scores, float)
    results = [
        create_result(np.c_[row, row], np.isnan(row)).replace(config=config)
        for row, config in zip(scores, search.configs, strict=True)
    ]
    return ppo.SweepResult(search.settings, search.configs, results, scores, metric)


def test_every_variant_is_combined_with_the_same_samples():
    variants = {"clip": {}, "penalty": {"clip_eps": None, "kl_target": 0.01}}
    search = create_search(KEY, CONFIG, {"gamma": ppo.Uniform(0, 1)}, variants, 2)
    assert [setting["variant"] for setting in search.settings] == ["clip"] * 2 + ["penalty"] * 2
    assert [config.clip_eps for config in search.configs] == [0.2, 0.2, None, None]
    gammas = [config.gamma for config in search.configs]
    assert gammas[:2] == gammas[2:] and gammas[0] != gammas[1]


def test_every_sample_is_trained_on_every_environment():
    grid = {"gamma": ppo.Uniform(0, 1), "env": ENVS}
    settings = create_search(KEY, ppo.Config(ENVS[0]), grid, None, 3).settings
    assert [setting["env"] for setting in settings] == ENVS * 3
    assert [x["gamma"] for x in settings[::2]] == [x["gamma"] for x in settings[1::2]]


@pytest.mark.parametrize(
    ("variants", "message"),
    [
        ([{"gamma": 0.5}], "variants must be a dict by name"),
        ({}, "variants must be a dict by name"),
        ({1: {}}, "variants must be a dict by name"),
        ({"gamma": 0.5}, "variant 'gamma': overrides must be a dict"),
        ({"a": {}, "b": {"gama": 0.5}}, "variant 'b': .*did you mean 'gamma'"),
        ({"a": {"gamma": [0.5, 0.6]}}, "variant 'a': gamma must be one number"),
        ({"a": {"learning_rate": 0.1}}, "variant 'a': learning_rate is also in the grid"),
    ],
)
def test_an_invalid_variant_is_named(variants, message):
    with pytest.raises((TypeError, ValueError), match=message):
        sweep_variants(variants=variants)


def test_names_are_in_the_table_the_legend_and_the_directory(tmp_path):
    result = sweep_variants(directory=tmp_path)
    assert result.table()["variant"].tolist() == ["high/pay"] * 2 + ["low pay"] * 2
    assert result.table()["iqm"].tolist() == [12, 12, 6, 6]
    assert set(result.curves()["variant"]) == set(VARIANTS)
    assert result.plot().get_legend().texts[0].get_text() == "high/pay, learning_rate=0.001"
    assert {"setting-0-low_pay.safetensors", "setting-3-high_pay.safetensors"} < {
        *read_files(tmp_path)
    }
    assert json.loads((tmp_path / "sweep.json").read_text())["variants"] == VARIANTS
    assert_same_sweep(ppo.load_sweep(tmp_path), result)
    assert result.compare_variants("high/pay", "low pay") == (1, 1, 1)


@pytest.mark.parametrize(
    ("variants", "message"),
    [
        (None, "variants was"),
        (dict(reversed(VARIANTS.items())), "variant order was"),
        (VARIANTS | {"low pay": {"env_params.reward": 3}}, "reward was 1 and is now 3"),
    ],
)
def test_a_directory_refuses_other_variants(tmp_path, variants, message):
    sweep_variants(directory=tmp_path)
    with pytest.raises(ValueError, match=message):
        sweep_variants(directory=tmp_path, variants=variants)


def test_a_directory_from_before_variants_and_crossed_samples_resumes(tmp_path, monkeypatch):
    options = {"grid": {"env": [CONFIG.env, HighWage()]} | RATES, "samples": 3}
    with monkeypatch.context() as patch:
        patch.setattr("purejaxppo.sweeps.sweep.has_sampled_envs", lambda _: True)
        expected = sweep(directory=tmp_path, **options)
    manifest = json.loads((tmp_path / "sweep.json").read_text())
    fields = {name: manifest[name] for name in ("settings", "metric", "scores", "identity")}
    for name in ("variants", "variant order", "scheduler"):
        del fields["identity"][name]
    (tmp_path / "sweep.json").write_text(json.dumps(fields))
    with pytest.raises(ValueError, match="scheduler was None"):
        sweep(directory=tmp_path, scheduler=ppo.SuccessiveHalving(), **options)
    for _ in range(2):
        assert_same_sweep(sweep(directory=tmp_path, **options), expected)


def test_the_ranking_does_not_pick_the_environment():
    # a leads by far in raw points, on CartPole; b leads once both scales count equally.
    result = create_comparison([[500, 400], [-100, -90], [400, 100], [-60, -60]])
    assert result.ranking == [2, 3, 0, 1]
    assert result.best.env == ENVS[0]
    assert result.table()["normalized"].tolist() == [0.375, 1, 0.875, 0.125]
    aggregate = result.aggregate_scores()
    assert aggregate["variant"].tolist() == ["b", "a"]
    assert aggregate["iqm"].tolist() == [0.875, 0.5]
    assert (aggregate["ci_low"].tolist(), aggregate["ci_high"].tolist()) == (
        [0.5, 0.375],
        [0.875, 0.625],
    )
    assert "over all environments" in repr(result)
    assert create_comparison(result.scores, "-return").ranking == [0, 1, 2, 3]


def test_failures_and_constant_scores_are_normalised():
    result = create_comparison([[500, 500], [NAN, NAN], [500, 500], [-1, -2]])
    assert result.table()["normalized"].tolist() == [1, 0.5, 1, -np.inf]
    assert result.compare_variants("b", "a").probability == 0.75


def test_a_bootstrap_resamples_within_each_stratum():
    constant_strata = np.array([[[0, 0, 0], [1, 1, 1]]])
    assert bootstrap_interval(constant_strata).tolist() == [[0.5], [0.5]]
    samples = np.random.default_rng(0).normal(size=(300, 2, 24)) + np.array([[-1], [1]])
    low, high = bootstrap_interval(samples, resamples=300)
    assert 0.9 < np.mean((low < 0) & (high > 0)) < 0.99


def test_the_probability_of_improvement_counts_pairs_within_each_stratum():
    first, second = np.array([[1, 3], [10, 10]]), np.array([[1, 2, 0], [20, 30, 40]])
    assert estimate_improvement(first, second).probability == (4.5 / 6 + 0) / 2
    assert np.isnan(estimate_improvement(first[:, :1], second)[1:]).all()
    generator = np.random.default_rng(0)
    shifted = estimate_improvement(*generator.normal([[[1]], [[0]]], size=(2, 3, 100)))
    assert shifted.ci_low < 0.760 < shifted.ci_high < shifted.ci_low + 0.1  # Phi(1 / sqrt(2))


def test_comparing_names_a_misspelt_variant():
    with pytest.raises(ValueError, match="unknown variant 'c'"):
        create_comparison(np.ones((4, 2))).compare_variants("a", "c")


def test_each_environment_has_a_panel_with_the_same_colours():
    result = create_comparison([[500, 400], [-100, NAN], [400, 100], [-60, -60]])
    figure = ppo.plot(result)
    assert [ax.get_title().split(":")[0] for ax in figure.axes] == ENVS
    assert [text.get_text() for text in figure.legends[0].texts] == ["b", "a (1 diverged)"]
    curves = [{x.get_color(): x.get_ydata()[0] for x in ax.lines} for ax in figure.axes]
    assert curves == [{"C0": 250, "C1": 450}, {"C0": -60, "C1": -100}]
    assert len(result.plot(plt.subplots()[1]).lines) == 4


def test_plot_takes_results_by_name():
    best_of_sweep = create_comparison([[1, 1], [1, 1], [7, 7], [7, 7]])
    (ax,) = ppo.plot({"one": create_result([1, 2]), "sweep": best_of_sweep}).axes
    assert [text.get_text() for text in ax.get_legend().texts] == ["one", "sweep"]
    assert [line.get_ydata().tolist() for line in ax.lines] == [[1, 2], [7, 7]]
    assert len(ppo.plot(dict(zip("abcd", best_of_sweep.results, strict=True))).axes) == 2
    for invalid in ({}, {"name": 1}):
        with pytest.raises(TypeError, match="plot needs"):
            ppo.plot(invalid)


def test_halving_and_retraining_keep_a_candidate_s_environments_together():
    grid = {"env": [CONFIG.env, HighWage()], "env_params.max_steps_in_episode": [2, 4, 3]}
    options = {"scheduler": ppo.SuccessiveHalving(num_rungs=2), "retrain": 1, "retrain_seeds": 3}
    result = sweep(grid=grid, **options)
    assert result.rungs == [0, 1, 0] * 2
    assert result.retrained.scores[:, 0].tolist() == [4, 400]
    np.testing.assert_array_equal(result.aggregate_scores()["retrained"], [1, NAN, NAN])


class NamedWage(Wage):
    """Its instances have one `__name__` and one repr, as closures and Gymnasium's objects do."""

    __name__ = "make_env"

    def __init__(self, reward):
        self.default_params = Params(reward=reward)

    def __repr__(self):
        return "NamedWage"


def test_environments_with_one_name_stay_apart_in_a_directory(tmp_path):
    grid = {"env": [NamedWage(1.0), NamedWage(-100.0)], "env_params.max_steps_in_episode": [2, 4]}
    result = sweep(grid=grid, directory=tmp_path, retrain=1, eval_episodes=0)
    assert result.candidates == [[0, 2], [1, 3]]
    assert result.table()["env"].tolist() == ["make_env #1", "make_env #2"] * 2
    assert result.table()["retrained"][:2].tolist() == [2, -200]
    assert result.settings[2]["env"] is grid["env"][1]
    assert_same_sweep(ppo.load_sweep(tmp_path), result)


@pytest.mark.parametrize(
    "values",
    [
        [lambda: 1, lambda: 2],
        [{"gamma": lambda: 1}, {"gamma": lambda: 2}],
        [{"g": np.float32(9.80001)}, {"g": np.float32(9.80002)}],
        [np.zeros(2000), np.eye(1, 2000, 1000)[0]],
        [jax.random.key(0), jax.random.key(1)],
    ],
    ids=["functions", "nested functions", "close numbers", "long arrays", "keys"],
)
def test_values_with_one_text_are_separate_candidates_after_saving(values):
    settings = [{"env": env, "field": value} for env in ENVS for value in values]
    saved = json.loads(json.dumps(label_settings(settings), default=format_value))
    scores = np.array([[1.0], [2], [10], [20]])
    assert rank_candidates(settings, scores) == rank_candidates(saved, scores) == [[1, 3], [0, 2]]


def test_the_best_settings_are_retrained_on_fresh_seeds(tmp_path):
    def search(**options):
        options = {"retrain": 2, "retrain_seeds": 6, "metric": "luck"} | options
        return sweep_variants(directory=tmp_path, **options)

    interrupt_sweep(search, CONFIG.num_updates + 2)
    assert ppo.load_sweep(tmp_path).retrained is None
    result = search()
    assert result.retrained.settings == [result.settings[index] for index in result.ranking[:2]]
    assert len({*result.scores[0], *result.retrained.scores[0]}) == SEEDS + 6
    fresh = result.retrained.table()["iqm"]
    np.testing.assert_array_equal(result.table()["retrained"], [*fresh, NAN, NAN])
    assert_same_sweep(ppo.load_sweep(tmp_path).retrained, result.retrained)
    assert search(metric="return").table()["retrained"][:2].tolist() == [12, 12]
    assert len(list(tmp_path.glob("retrained-*"))) == 2


def test_no_work_is_done_for_a_setting_until_its_result_is_read(monkeypatch):
    calls, slice_checkpoint = [], trainer._slice_checkpoint
    with monkeypatch.context() as patch:
        patch.setattr(
            trainer, "_slice_checkpoint", lambda *x: calls.append(x[1]) or slice_checkpoint(*x)
        )
        result = sweep_variants()
    assert result.ranking[0] == 2 and calls == []
    assert result.results[-1] is result.results[3:][0] and calls == [slice(9, 12)]


def test_results_can_be_pickled():
    config = ppo.Config(ENVS[0], num_envs=2, num_steps=4, num_minibatches=1, total_timesteps=8)
    result = sweep(
        config=config.replace(hidden_sizes=(4,)), grid=None, eval_episodes=0, num_seeds=1
    )
    assert_same_sweep(pickle.loads(pickle.dumps(result)), result)
