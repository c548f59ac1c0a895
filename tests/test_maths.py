"""Advantages, the loss, clipping and running statistics, against values worked by hand."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import purejaxppo as ppo
from purejaxppo.algorithm.optimizer import clip_gradients
from purejaxppo.maths.advantages import accumulate_in_episodes
from purejaxppo.maths.counting import Count
from purejaxppo.maths.distributions import Categorical
from purejaxppo.maths.normalize import (
    Moments,
    scale_observation,
    scale_rewards,
    standardize_advantages,
)

close = np.testing.assert_allclose
gae = jax.jit(ppo.gae)


@pytest.mark.parametrize(
    ("terminated", "truncated", "expected"),
    [(0, 1, [4.85, 7, 1.5]), (1, 0, [0.8, -2, 1.5]), (1, 1, [0.8, -2, 1.5])],
)
def test_gae_at_the_end_of_an_episode(terminated, truncated, expected):
    advantages, targets = ppo.gae(
        [1, 1, 1], [2, 3, 4], [3, 10, 5], [0, terminated, 0], [0, truncated, 0], 0.9, 0.5
    )
    close(advantages, expected, 1e-6)
    close(targets, np.add(expected, [2, 3, 4]), 1e-6)


def n_step_return(rewards, next_values, terminated, start, stop, gamma):
    tail = 0 if terminated[stop - 1] else gamma ** (stop - start) * next_values[stop - 1]
    return sum(gamma**k * reward for k, reward in enumerate(rewards[start:stop])) + tail


@pytest.mark.parametrize("seed", range(12))
def test_gae_targets_are_the_lambda_weighted_mean_of_n_step_returns(seed):
    rng, steps = np.random.default_rng(seed), 20
    gamma, lam = rng.uniform(0.5, 1), [0.0, 1.0, rng.uniform()][seed % 3]
    rewards, values, next_values = rng.normal(size=(3, steps))
    terminated, truncated = rng.random((2, steps)) < 0.15
    done = terminated | truncated
    next_values[:-1] = np.where(done[:-1], next_values[:-1], values[1:])
    next_values[terminated] = np.nan  # what follows a real end must not be read
    expected = []
    for t in range(steps):
        end = next((u + 1 for u in range(t, steps) if done[u]), steps)
        returns = [
            n_step_return(rewards, next_values, terminated, t, stop, gamma)
            for stop in range(t + 1, end + 1)
        ]
        weights = [(1 - lam) * lam**n for n in range(end - t - 1)] + [lam ** (end - t - 1)]
        expected.append(np.dot(weights, returns))
    _, targets = gae(rewards, values, next_values, terminated, truncated, gamma, lam)
    close(targets, expected, atol=1e-5)


def test_gae_refuses_arrays_that_would_broadcast():
    flat, column = np.zeros(3), np.zeros((3, 1))
    with pytest.raises(AssertionError, match="shape"):
        ppo.gae(flat, column, flat, flat, flat, 0.9, 0.9)


def test_the_discounted_return_restarts_with_each_episode():
    carried, returns = accumulate_in_episodes(jnp.float32(0), jnp.ones(4), jnp.arange(4) == 2, 0.5)
    close(returns, [1, 1.5, 1.75, 1])
    assert carried == 1


@jax.jit
@jax.value_and_grad
def loss_at(ratio_and_value, advantage, config):
    """The loss of one sample whose old value is 0 and whose target is 1."""
    ratio, value = ratio_and_value
    uniform, zero = Categorical.from_logits(jnp.zeros((1, 2))), jnp.zeros(1)
    batch = ppo.Batch(zero, zero, uniform, zero, zero, advantage + zero, zero + 1)
    return ppo.ppo_loss(ppo.Outputs(uniform, jnp.log(ratio) + zero, value + zero), batch, config)[0]


@pytest.mark.parametrize(
    ("advantage", "ratio", "loss", "gradient"),
    [
        (2.0, 1.5, -2.4, 0),
        (2.0, 0.5, -1.0, -2),
        (-2.0, 1.5, 3.0, 2),
        (-2.0, 0.5, 1.6, 0),
        (2.0, 1.0, -2.0, -2),
    ],
)
def test_the_clip_table(advantage, ratio, loss, gradient):
    got, (slope, _) = loss_at((ratio, 1.0), advantage, ppo.Config("CartPole-v1"))
    close([got, slope], [loss, gradient], 1e-6)


@pytest.mark.parametrize(
    ("value", "error", "gradient"), [(0.1, 0.81, -1.8), (0.9, 0.64, 0), (-1.0, 4, -4), (3.0, 4, 4)]
)
def test_vf_clip_takes_the_larger_error(value, error, gradient):
    config = ppo.Config("CartPole-v1", vf_clip=0.2, vf_coef=1)
    got, (_, slope) = loss_at((1.0, value), 0.0, config)
    close([got, slope], [error, gradient], 1e-6)


@pytest.mark.parametrize("level", [0.0, 3.0])
def test_equal_advantages_give_a_finite_loss_and_gradient(level):
    stats = Moments.from_samples(jnp.full(5, level))
    advantage = standardize_advantages(jnp.float32(level), stats, stats)
    loss, gradients = loss_at((1.1, 0.0), advantage, ppo.Config("CartPole-v1"))
    close([loss, *gradients], [0.5, 0, -1])


def test_each_networks_gradient_is_clipped_by_its_whole_norm():
    gradients = {"actor": jnp.array([3.0, 4.0]), "critic": jnp.zeros(2)}
    clipped, squared_norm = clip_gradients(gradients, ppo.Config("CartPole-v1", max_grad_norm=1.0))
    close([*clipped["actor"], squared_norm], [0.6, 0.8, 25], 1e-6)
    close(clipped["critic"], 0)
    small = clip_gradients(
        gradients | {"critic": jnp.array([0.3, 0.4])}, ppo.Config("CartPole-v1", max_grad_norm=1.0)
    )
    close(small[0]["critic"], [0.3, 0.4], 1e-6)


def test_running_moments_match_those_of_all_the_samples():
    samples = np.random.default_rng(0).normal([1000, -1], [2, 0.1], (5000, 2))
    stats = Moments.create_empty((2,))
    for part in np.split(samples, [10, 500, 501]):
        stats = stats.add_samples(jnp.asarray(part), len(part))
    close(stats.mean, samples.mean(0), 1e-5)
    close(stats.std, samples.std(0), 1e-4)
    close(scale_observation(jnp.array([1e9, -1e9]), stats), [10, -10])


@pytest.mark.parametrize("seen", [2**24 + 1, 2**32 - 1])
def test_moments_keep_moving_after_many_samples(seen):
    stats = (
        Moments.create_empty()
        .replace(count=Count.from_int(seen))
        .add_samples(jnp.ones(2), 2**20 + 1)
    )
    assert stats.count.value == seen + 2**20 + 1
    close(stats.mean, (2**20 + 1) / (seen + 2**20 + 1), 1e-5)


def test_rewards_are_scaled_but_not_centred_and_the_scale_has_a_floor():
    rewards, stats = jnp.array([0.0, 2.0, 1e3]), Moments.create_empty().replace(std=jnp.float32(2))
    close(scale_rewards(rewards, stats.replace(mean=jnp.float32(5))), [0, 1, 500], 1e-6)
    close(scale_rewards(rewards, stats.replace(mean=jnp.float32(-80))), [0, 0.2, 100], 1e-6)


def test_a_count_is_exact_across_powers_of_two():
    for start, step in itertools.product([0, 2**31 - 1, 2**32 - 1, 2**40], [1, 2**31, 2**33 + 5]):
        assert Count.from_int(start).add(step).value == start + step
