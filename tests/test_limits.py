"""Sizes that could not be allocated are refused by name, and large real ones are accepted."""

import jax
import pytest

import purejaxppo as ppo
from purejaxppo.sweeps.search import choose_settings


@pytest.mark.parametrize(
    "fields",
    [
        {"num_envs": 1e9},
        {"num_envs": 1e7},
        {"num_steps": 1e9},
        {"num_epochs": 1e9},
        {"total_timesteps": 1e15},
        {"total_timesteps": 1e300},
        {"hidden_sizes": (1e6, 1e6)},
        {"hidden_sizes": (16_384,) * 8},
        {"hidden_sizes": (8,) * 10_000},
        {"memory_size": 1e6},
        {"episodes_per_eval": 1e9},
        {"episodes_per_eval": 1e6, "num_evals": 500},
        {"num_devices": 1e6},
    ],
)
def test_an_oversized_config_names_the_parameter_and_its_limit(fields):
    message = rf"{next(iter(fields))}.* must be at most [\d,]+, not"
    with pytest.raises(ValueError, match=message):
        ppo.Config("CartPole-v1", **fields)
    with pytest.raises(ValueError, match=message):
        ppo.Config("CartPole-v1").replace(**fields)


@pytest.mark.parametrize(
    ("fields", "num_updates"),
    [
        ({"num_envs": 2**23, "num_devices": 256, "total_timesteps": 2**40}, 1024),
        ({"num_envs": 2**20, "hidden_sizes": (8192,) * 4}, 500),
        ({"total_timesteps": 2**36}, 2**25),
    ],
)
def test_a_large_config_is_accepted(fields, num_updates):
    assert ppo.Config("CartPole-v1", **fields).num_updates == num_updates


def test_an_oversized_search_is_refused_before_it_is_enumerated():
    key = jax.random.key(0)
    grid = dict.fromkeys(["vf_coef", "ent_coef", "kl_coef", "learning_rate"], range(1000))
    with pytest.raises(ValueError, match=r"1000 of vf_coef x .* at most 100,000"):
        choose_settings(key, grid, None)
    with pytest.raises(ValueError, match="samples must be at most 100,000"):
        choose_settings(key, grid, 10**7)
    assert len(choose_settings(key, grid, 5)) == 5


def test_a_sweep_with_too_many_seeds_is_refused():
    with pytest.raises(ValueError, match="num_seeds must be at most 100,000"):
        ppo.sweep(jax.random.key(0), ppo.Config("CartPole-v1"), num_seeds=10**7)
