"""Action distributions. Leading axes [...] are batch axes; every statistic has that shape.

Sampling is split into `draw_noise` and `sample_from`, so a rollout draws its noise at once.
"""

import math
from typing import Protocol, Self

import jax
import jax.numpy as jnp
import numpy as np

from purejaxppo.support.trees import Struct

# Finite, so that 0 * log 0 is 0.
FORBIDDEN_LOGIT = -1e9
HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)
MAX_UNROLLED_CHOICES = 4


class Distribution(Protocol):
    """A pytree of arrays that have the batch axes first."""

    def sample_from(self, noise: jax.Array) -> jax.Array: ...
    def mode(self) -> jax.Array: ...
    def log_prob(self, action: jax.Array) -> jax.Array: ...
    def entropy(self) -> jax.Array: ...
    def kl(self, other: Self) -> jax.Array: ...


class Categorical(Struct):
    """One choice among n: `logits` is [..., n] and an action is an integer [...]."""

    logits: jax.Array

    @classmethod
    def from_logits(cls, logits: jax.Array, mask: jax.Array | None = None) -> "Categorical":
        if mask is not None:
            # If no action is legal, all are equally likely.
            forbidden = jnp.where(jnp.any(mask, -1, keepdims=True), FORBIDDEN_LOGIT, 0.0)
            logits = jnp.where(mask, logits, forbidden)
        return cls(logits)

    @property
    def log_probs(self) -> jax.Array:
        return jax.nn.log_softmax(self.logits)

    @staticmethod
    def draw_noise(rng: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        return jax.random.gumbel(rng, shape, jnp.float32)

    def sample_from(self, noise: jax.Array) -> jax.Array:
        return _argmax(self.logits + noise)

    def sample(self, rng: jax.Array) -> jax.Array:
        return self.sample_from(self.draw_noise(rng, self.logits.shape))

    def mode(self) -> jax.Array:
        return self.sample_from(jnp.zeros_like(self.logits))

    def log_prob(self, action: jax.Array) -> jax.Array:
        # A select, since the gradient of a gather is a slow scatter.
        taken = jnp.asarray(action)[..., None] == np.arange(self.logits.shape[-1])
        return self._sum_terms(jnp.where(taken, self.log_probs, 0.0))

    def entropy(self) -> jax.Array:
        log_probs = self.log_probs
        return -self._sum_terms(jnp.exp(log_probs) * log_probs)

    def kl(self, other: "Categorical") -> jax.Array:
        """KL(self || other)."""
        log_probs = self.log_probs
        return self._sum_terms(jnp.exp(log_probs) * (log_probs - other.log_probs))

    def _sum_terms(self, terms: jax.Array) -> jax.Array:
        return terms.sum(-1)


def _argmax(scores: jax.Array) -> jax.Array:
    """Along the last axis. A few comparisons fuse into the next kernel; a reduction does not."""
    if scores.shape[-1] > MAX_UNROLLED_CHOICES:
        return jax.lax.argmax(scores, scores.ndim - 1, jnp.int32)
    best, *others = jnp.unstack(scores, axis=-1)
    choice = jnp.zeros(best.shape, jnp.int32)
    for index, score in enumerate(others, start=1):
        choice, best = jnp.where(score > best, index, choice), jnp.maximum(score, best)
    return choice


class MultiCategorical(Categorical):
    """k independent choices: `logits` is [..., k, largest n] and an action is [..., k]."""

    def _sum_terms(self, terms: jax.Array) -> jax.Array:
        return terms.sum((-2, -1))


class Gaussian(Struct):
    """A diagonal Gaussian: `mean`, `log_std` and an action are [..., d]."""

    mean: jax.Array
    log_std: jax.Array

    @staticmethod
    def draw_noise(rng: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        return jax.random.normal(rng, shape, jnp.float32)

    def sample_from(self, noise: jax.Array) -> jax.Array:
        return self.mean + jnp.exp(self.log_std) * noise

    def sample(self, rng: jax.Array) -> jax.Array:
        return self.sample_from(self.draw_noise(rng, self.mean.shape))

    def mode(self) -> jax.Array:
        return self.mean

    def log_prob(self, action: jax.Array) -> jax.Array:
        deviations = (action - self.mean) * jnp.exp(-self.log_std)
        return (-0.5 * jnp.square(deviations) - self.log_std - HALF_LOG_2PI).sum(-1)

    def entropy(self) -> jax.Array:
        return (self.log_std + 0.5 + HALF_LOG_2PI).sum(-1)

    def kl(self, other: "Gaussian") -> jax.Array:
        """KL(self || other)."""
        log_ratio = self.log_std - other.log_std
        shift = (self.mean - other.mean) * jnp.exp(-other.log_std)
        return (0.5 * (jnp.expm1(2 * log_ratio) + jnp.square(shift)) - log_ratio).sum(-1)


class SquashedGaussian(Gaussian):
    """The tanh of a Gaussian, in the dimensions where `squashed` [..., d] is true.

    An action is the sample before the tanh, which cannot be recovered near the bounds. Densities
    are those of the squashed value. The KL is the Gaussians', as tanh is invertible.
    """

    squashed: jax.Array

    def log_prob(self, action: jax.Array) -> jax.Array:
        return super().log_prob(action) - self._compute_log_slope(action)

    def entropy(self) -> jax.Array:
        # There is no closed form: Gauss-Hermite quadrature gives the mean log slope.
        nodes, weights = np.polynomial.hermite_e.hermegauss(24)
        slopes = jax.vmap(lambda node: self._compute_log_slope(self.sample_from(node)), out_axes=-1)
        mean_slope = slopes(nodes.astype(np.float32)) * (weights / weights.sum()).astype(np.float32)
        return super().entropy() + mean_slope.sum(-1)

    def _compute_log_slope(self, action: jax.Array) -> jax.Array:
        """log(1 - tanh(action) ** 2), in a form that does not underflow."""
        log_slope = 2 * (math.log(2) - action - jax.nn.softplus(-2 * action))
        return jnp.where(self.squashed, log_slope, 0.0).sum(-1)
