"""Primitives, batches and whole runs of the fused backend, on a real GPU."""

import fused_cases
import jax
import kernel_cases
import numpy as np
import pytest
from fused_cases import KEY
from scipy import stats

import purejaxppo as ppo
from purejaxppo.kernels import verification
from purejaxppo.kernels.selection import find_target

pytestmark = [pytest.mark.gpu, pytest.mark.optimized]


def test_every_primitive_gives_the_result_of_xla():
    assert kernel_cases.find_wrong_results(approximation_tolerance=2**-10) == []


def test_the_check_at_first_use_passes():
    assert verification.find_disagreement(find_target()) is None


def test_vmap_over_seeds_hyperparameters_and_env_params():
    fused_cases.check_vmap("gpu", num_envs=33)


def test_vmap_of_wide_networks():
    fused_cases.check_vmap("gpu", num_envs=3, hidden_sizes=(80,))


def test_a_run_resumes_on_the_other_backend(tmp_path):
    fused_cases.check_resuming("gpu", tmp_path)


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
def test_returns_over_64_seeds_are_those_of_xla(env):
    """The score is the mean return over the whole of training, which no ceiling hides."""
    train_seeds, scores = jax.vmap(ppo.train, (0, None)), []
    for backend in ("fused", "xla"):
        metrics = train_seeds(jax.random.split(KEY, 64), ppo.preset(env, backend=backend)).metrics
        scores.append(np.nanmean(metrics.episode_return, axis=1))
    p_value = stats.mannwhitneyu(*scores).pvalue
    print(f"{env}: {np.mean(scores, 1)} +- {stats.sem(scores, 1)}, p = {p_value:.2f}")
    assert p_value > 0.01


def test_a_run_repeats_bit_for_bit():
    """A race between threads would show here."""
    config = ppo.preset("CartPole-v1", backend="fused")
    keys = jax.random.split(KEY, 1)[np.zeros(64, int)]
    for leaf in jax.tree.leaves(jax.vmap(ppo.train, (0, None))(keys, config).policy.params):
        assert (leaf == leaf[0]).all()
