"""Running statistics, and the scaling of observations, rewards and advantages.

By default no absolute epsilon is used and no raw value is squared, so the results do not depend on
the scale of the inputs between about 1e-30 and 1e30.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from purejaxppo.maths.counting import Count
from purejaxppo.support.trees import PyTree, Struct

OBSERVATION_LIMIT = 10.0
# Reset observations usually vary less than those of whole episodes.
INITIAL_STD_FACTOR = 4.0
# Advantages below this fraction of the value targets are float32 rounding errors.
ADVANTAGE_RESOLUTION = 1e-6
MINIBATCH_EPSILON = 1e-8  # CleanRL's and Stable-Baselines3's

type Average = Callable[[PyTree], PyTree]
"""Averages a tree of arrays over devices."""


def _identity(tree: PyTree) -> PyTree:
    return tree


def _invert_nonzero(scale: jax.Array) -> jax.Array:
    """Return `1 / scale`, or 0 where `scale` is 0."""
    return 1 / jnp.where(scale == 0, jnp.inf, scale)


class Moments(Struct):
    """Statistics of all samples so far; each array has the shape of one sample.

    While `count` is 0 they are a prior, which the first `add_samples` discards.
    """

    mean: jax.Array
    std: jax.Array
    absolute_deviation: jax.Array  # the mean distance of a sample from the running mean
    count: Count

    @classmethod
    def create_empty(cls, shape: tuple[int, ...] = ()) -> "Moments":
        ones = jnp.ones(shape, jnp.float32)
        return cls(jnp.zeros(shape, jnp.float32), ones, ones, Count.from_int(0))

    @classmethod
    def from_samples(
        cls, samples: jax.Array, average: Average = _identity, weight: jax.Array | None = None
    ) -> "Moments":
        """Compute the statistics of `samples` [B, ...], pooled over devices.

        With a `weight` for each of the scalars [B], those whose weight is 0 are left out.
        """
        if weight is None:
            return cls.create_empty(samples.shape[1:]).add_samples(samples, len(samples), average)
        is_kept = weight.ravel() > 0
        fraction, total = average(
            (is_kept.mean(dtype=jnp.float32), jnp.where(is_kept, samples, 0.0).mean())
        )
        # A sample at the mean only dilutes the deviations.
        factor = _invert_nonzero(fraction)
        stats = cls.from_samples(jnp.where(is_kept, samples, total * factor), average)
        return stats.replace(
            std=stats.std * jnp.sqrt(factor), absolute_deviation=stats.absolute_deviation * factor
        )

    def add_samples(
        self, samples: jax.Array, count: int, average: Average = _identity
    ) -> "Moments":
        """Merge `samples` [B, ...], pooled over devices, with the weight of `count` samples."""
        samples, old_count = samples.astype(jnp.float32), self.count.as_float()
        old_weight, new_weight = (n / (old_count + float(count)) for n in (old_count, float(count)))
        # Subtracting a sample keeps a large offset out of the sum, and a constant's mean exact.
        batch_mean = samples[0] + (samples - samples[0]).mean(0)
        batch_mean, magnitude = average((batch_mean, jnp.abs(samples).mean(0)))
        old_mean = jnp.where(old_count > 0, self.mean, batch_mean)
        mean = old_mean + new_weight * (batch_mean - old_mean)

        # Squares are taken in units of `magnitude`, where they neither overflow nor underflow.
        old_std = jnp.where(old_count > 0, self.std, 0.0)
        magnitude = magnitude + jnp.abs(old_mean) + old_std
        inverse, distances = _invert_nonzero(magnitude), jnp.abs(samples - mean)
        batch_square, batch_deviation = average(
            (jnp.square(distances * inverse).mean(0), distances.mean(0))
        )
        old_square = jnp.square(old_std * inverse) + jnp.square((old_mean - mean) * inverse)
        return Moments(
            mean=mean,
            std=magnitude * jnp.sqrt(old_weight * old_square + new_weight * batch_square),
            absolute_deviation=old_weight * self.absolute_deviation + new_weight * batch_deviation,
            count=self.count.add(count),
        )

    def pool_axes(self, axes: tuple[int, ...]) -> "Moments":
        """Merge the statistics of all elements along `axes`, which keep length 1."""

        def average(values: jax.Array) -> jax.Array:
            return values.mean(axes, keepdims=True)

        pivot = self.mean.min(axes, keepdims=True)
        mean = pivot + average(self.mean - pivot)
        distances = jnp.abs(self.mean - mean)
        magnitude = average(self.std + distances)
        inverse = _invert_nonzero(magnitude)
        square = average(jnp.square(self.std * inverse) + jnp.square(distances * inverse))
        deviation = average(jnp.maximum(self.absolute_deviation, distances))
        return Moments(mean, magnitude * jnp.sqrt(square), deviation, self.count)

    def reset_count(self) -> "Moments":
        """Keep these statistics only until the next `add_samples`."""
        return self.replace(count=Count.from_int(0))

    @property
    def scale(self) -> jax.Array:
        """`std`, with a floor that maps the rare values of a sparse quantity to about 8.

        Dividing by `std` alone would map a value of frequency p to 1 / sqrt(p).
        """
        sparsity = self.std * _invert_nonzero(self.absolute_deviation)
        return self.std * jnp.maximum(1.0, sparsity / 4)


def estimate_observation_prior(reset_obs: jax.Array) -> Moments:
    """Return the statistics for the first rollout, from the reset observations [N, ...]."""
    # A non-finite observation must fail one update, not corrupt the statistics of all.
    stats = Moments.from_samples(jnp.nan_to_num(reset_obs, posinf=0.0, neginf=0.0))
    std = INITIAL_STD_FACTOR * stats.std
    return Moments(stats.mean, std, std, Count.from_int(0))


def scale_observation(obs: jax.Array, stats: Moments) -> jax.Array:
    """Standardise `obs` [B, ...]. A feature that has never varied maps to 0."""
    scaled = (obs - stats.mean) * _invert_nonzero(stats.scale)
    return jnp.clip(scaled, -OBSERVATION_LIMIT, OBSERVATION_LIMIT)


def compute_reward_unit(stats: Moments) -> jax.Array:
    """The raw reward that scales to 1, from the statistics of the discounted return."""
    # The floor bounds the value targets where returns are almost constant.
    return jnp.maximum(stats.scale, jnp.abs(stats.mean) / 8)


def scale_rewards(rewards: jax.Array, stats: Moments) -> jax.Array:
    """Divide by one factor, without clipping, so that rewards keep their order and ratio."""
    return rewards * _invert_nonzero(compute_reward_unit(stats))


def standardize_advantages(
    advantages: jax.Array, stats: Moments, target_stats: Moments
) -> jax.Array:
    """Standardise `advantages` by their `stats`, without amplifying rounding errors."""
    resolution = ADVANTAGE_RESOLUTION * (jnp.abs(target_stats.mean) + target_stats.std)
    return (advantages - stats.mean) * _invert_nonzero(jnp.maximum(stats.std, resolution))


def standardize_minibatch(
    advantages: jax.Array, count: int, average: Average, weight: jax.Array | None = None
) -> jax.Array:
    """Standardise `count` advantages, pooled over devices, as Stable-Baselines3 does.

    The deviation is the unbiased one, and a single advantage is left as it is.
    """
    if count == 1:
        return advantages
    stats = Moments.from_samples(advantages, average, weight)
    return (advantages - stats.mean) / (
        stats.std * (count / (count - 1)) ** 0.5 + MINIBATCH_EPSILON
    )
