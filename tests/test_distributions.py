import math

import jax
import numpy as np
import pytest
from scipy import integrate, special, stats

from purejaxppo.maths.beta import Beta
from purejaxppo.maths.distributions import Categorical, Gaussian, SquashedGaussian

SEEDS = range(4)
DRAWS = 20_000


def close(got, expected):
    np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-5)


@jax.jit
def statistics(p, q, action):
    return p.log_prob(action), p.entropy(), p.kl(q), p.kl(p), p.mode()


@jax.jit
def draw(key, distribution):
    return jax.vmap(distribution.sample)(jax.random.split(key, DRAWS))


@pytest.mark.parametrize("seed", SEEDS)
def test_categorical_matches_scipy(seed):
    rng = np.random.default_rng(seed)
    logits = rng.normal(0, 3**seed, (2, 6, 5))
    action = rng.integers(5, size=6)
    log_p, log_q = special.log_softmax(logits, -1)
    p, q = map(Categorical.from_logits, logits)
    log_prob, entropy, kl, own_kl, mode = statistics(p, q, action)
    close(log_prob, log_p[np.arange(6), action])
    close(entropy, stats.entropy(np.exp(log_p), axis=-1))
    close(kl, stats.entropy(np.exp(log_p), np.exp(log_q), axis=-1))
    close(own_kl, 0)
    close(mode, log_p.argmax(-1))
    shares = (np.asarray(draw(jax.random.key(seed), p))[..., None] == np.arange(5)).mean(0)
    np.testing.assert_allclose(shares, np.exp(log_p), atol=5 * 0.5 / math.sqrt(DRAWS))


def expectation(function, mean, std):
    weighted = lambda x: stats.norm.pdf(x, mean, std) * function(x)  # noqa: E731
    grid = np.linspace(mean - 9 * std, mean + 9 * std, 2001)
    return integrate.trapezoid(weighted(grid), grid, axis=0)


@pytest.mark.parametrize("seed", SEEDS)
def test_gaussian_matches_scipy_and_integration(seed):
    mean, log_std, other_mean, other_log_std, action = np.random.default_rng(seed).normal(
        size=(5, 6, 3)
    )
    actual, reference = (
        stats.norm(mean, np.exp(log_std)),
        stats.norm(other_mean, np.exp(other_log_std)),
    )
    p, q = Gaussian(mean, log_std), Gaussian(other_mean, other_log_std)
    log_prob, entropy, kl, own_kl, mode = statistics(p, q, action)
    close(log_prob, actual.logpdf(action).sum(-1))
    close(entropy, actual.entropy().sum(-1))
    close(
        kl,
        expectation(lambda x: actual.logpdf(x) - reference.logpdf(x), mean, actual.std()).sum(-1),
    )
    close(own_kl, 0)
    close(mode, mean)
    noise = ((np.asarray(draw(jax.random.key(seed), p)) - mean) / actual.std()).reshape(DRAWS, -1)
    assert stats.kstest(noise.ravel(), "norm").pvalue > 1e-6
    np.testing.assert_allclose(np.cov(noise.T), np.eye(18), atol=0.06)


@pytest.mark.parametrize("seed", SEEDS)
def test_squashed_gaussian_follows_the_change_of_variables(seed):
    mean, log_std, action = np.random.default_rng(seed).normal(
        [[0], [-0.5], [0]], [[1], [0.3], [9]], (3, 3)
    )
    squashed, normal = np.array([True, False, True]), stats.norm(mean, np.exp(log_std))

    def log_density(x):
        return normal.logpdf(x) + 2 * squashed * np.log(np.cosh(x))

    p = SquashedGaussian(mean, log_std, squashed)
    log_prob, entropy, *_ = statistics(p, p, action)
    close(log_prob, log_density(action).sum())
    close(entropy, -expectation(log_density, mean, normal.std()).sum())


@pytest.mark.parametrize("seed", SEEDS)
def test_beta_matches_scipy(seed):
    rng = np.random.default_rng(seed)
    alpha, beta, other_alpha, other_beta = 1 + np.exp(rng.uniform(-6, seed, (4, 6, 3)))
    action, expected = rng.uniform(-1, 1, (6, 3)), stats.beta(alpha, beta, loc=-1, scale=2)
    p, q = Beta(alpha, beta), Beta(other_alpha, other_beta)
    log_prob, entropy, kl, own_kl, mode = statistics(p, q, action)
    points = expected.ppf((np.arange(4000)[:, None, None] + 0.5) / 4000)
    log_ratio = expected.logpdf(points) - stats.beta.logpdf(points, other_alpha, other_beta, -1, 2)
    np.testing.assert_allclose(log_prob, expected.logpdf(action).sum(-1), 1e-4, 5e-5)
    np.testing.assert_allclose(entropy, expected.entropy().sum(-1), 1e-4, 5e-5)
    np.testing.assert_allclose(kl, log_ratio.mean(0).sum(-1), 1e-3, 1e-4)
    np.testing.assert_allclose(mode, 2 * (alpha - 1) / (alpha + beta - 2) - 1, atol=1e-4)
    close(own_kl, 0)
    quantiles = expected.cdf(np.asarray(draw(jax.random.key(seed), p))).reshape(DRAWS, -1)
    assert stats.kstest(quantiles, "uniform").pvalue.min() > 1e-5
    np.testing.assert_allclose(np.corrcoef(quantiles.T), np.eye(18), atol=0.04)


def test_beta_is_finite_at_its_limits():
    def sum_terms(concentrations):
        p = Beta(*concentrations)
        ends = np.float32([-1, 1, 1])
        return p.log_prob(ends) + p.entropy() + p.kl(p) + p.mode().sum()

    concentrations = np.float32([[1, 1e4, 1], [1, 1, 1e4]])
    value, gradient = jax.jit(jax.value_and_grad(sum_terms))(concentrations)
    assert np.isfinite(value) and np.isfinite(gradient).all()
