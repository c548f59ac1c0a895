import jax
import numpy as np
import pytest
from sweep_problem import CONFIG, Params

import purejaxppo as ppo
from purejaxppo.envs.task import Task
from purejaxppo.sweeps.search import apply_setting, choose_settings


def choose(grid, samples=None, seed=0):
    return choose_settings(jax.random.key(seed), grid, samples)


def test_a_grid_is_every_combination_with_the_last_name_changing_fastest():
    settings = choose({"gamma": np.array([0.5, 1]), "hidden_sizes": [[8], (8, 8)]})
    assert [tuple(setting.values()) for setting in settings] == [
        *[(0.5, (8,)), (0.5, (8, 8))],
        *[(1.0, (8,)), (1.0, (8, 8))],
    ]
    assert choose(None) == choose({}) == [{}]


def test_a_random_search_follows_its_ranges_and_its_key():
    space = {
        "learning_rate": ppo.LogUniform(1e-5, 1e-1),
        "gamma": ppo.Uniform(0.5, 0.9),
        "num_epochs": range(1, 4),
    }
    settings = choose(space, 4000)
    rates, gammas, epochs = np.array([list(setting.values()) for setting in settings]).T
    quantiles = [0, 0.25, 0.5, 0.75, 1]
    np.testing.assert_allclose(np.quantile(np.log10(rates), quantiles), range(-5, 0), atol=0.15)
    np.testing.assert_allclose(np.quantile(gammas, quantiles), np.linspace(0.5, 0.9, 5), atol=0.015)
    assert set(epochs) == {1, 2, 3}
    assert settings[:5] == choose(space, 5) != choose(space, 5, seed=1)


def test_draws_from_lists_do_not_repeat():
    settings = choose({"num_epochs": [1, 2, 3], "anneal_lr": [True, False]}, samples=6)
    assert len({tuple(setting.values()) for setting in settings}) == 6


@pytest.mark.parametrize("given", [{"max_steps_in_episode": 9}, Params(max_steps_in_episode=9)])
@pytest.mark.parametrize("name", ["reward", "width"])
def test_a_params_field_leaves_the_others_as_given(given, name):
    config = apply_setting(CONFIG.replace(env_params=given), {f"env_params.{name}": 5})
    assert Task.from_config(config).params == Params(max_steps_in_episode=9, **{name: 5})


def test_fields_that_fit_only_together_change_together():
    assert apply_setting(CONFIG, {"num_minibatches": 3, "num_envs": 3}).num_minibatches == 3


@pytest.mark.parametrize(
    ("grid", "samples", "message"),
    [
        ([("gamma", [0.5])], None, "grid must be a dict"),
        ({"gamma": 0.5}, None, r"such as \[0.5\]"),
        ({"activation": "relu"}, None, r"such as \['relu'\]"),
        ({"hidden_sizes": (64, 64)}, None, "list of widths"),
        ({"gamma": []}, None, "no values for gamma"),
        ({"gama": [0.5]}, None, "did you mean 'gamma'"),
        ({"gamma": ppo.Uniform(0, 1)}, None, "pass samples=N"),
        ({"gamma": ppo.Uniform(0.9, 1.001)}, 2, "gamma must be between 0 and 1"),
        ({"num_envs": ppo.Uniform(1, 9)}, 2, "num_envs is not a float"),
        ({"gamma": [0.5, 0.6]}, 3, "more than the grid's 2 settings"),
        ({"gamma": [0.5, 0.6]}, 0, "samples must be at least 1"),
    ],
)
def test_errors_name_the_fix(grid, samples, message):
    with pytest.raises((TypeError, ValueError), match=message):
        [apply_setting(CONFIG, setting) for setting in choose(grid, samples)]


@pytest.mark.parametrize(("kind", "bounds"), [(ppo.Uniform, (2, 1)), (ppo.LogUniform, (0, 1))])
def test_a_range_checks_its_bounds(kind, bounds):
    with pytest.raises(ValueError, match="low below high"):
        kind(*bounds)
