"""The Beta distribution as a policy (Chou et al., 2017), in elementwise arithmetic.

JAX's sampler is a loop, and the GPU kernels have no `lgamma` or `digamma` primitive.
"""

import math

import jax
import jax.numpy as jnp

from purejaxppo.maths.distributions import HALF_LOG_2PI
from purejaxppo.support.trees import Struct

# Each is accepted with a probability above 0.95, so all fail less than 6 times in a million.
GAMMA_PROPOSALS = 4
MAX_SAMPLE = 1 - 1e-6  # the log density is infinite at -1 and 1


class Beta(Struct):
    """Independent Betas on [-1, 1]. `alpha`, `beta` and an action are [..., d].

    `alpha` and `beta` must be at least 1.
    """

    alpha: jax.Array
    beta: jax.Array

    @staticmethod
    def draw_noise(rng: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        """Return [*shape, alpha or beta, proposal, normal or exponential]."""
        normal_key, exponential_key = jax.random.split(rng)
        shape = (*shape, 2, GAMMA_PROPOSALS)
        normal = jax.random.normal(normal_key, shape, jnp.float32)
        return jnp.stack([normal, jax.random.exponential(exponential_key, shape, jnp.float32)], -1)

    def sample_from(self, noise: jax.Array) -> jax.Array:
        concentrations = jnp.stack([self.alpha, self.beta], -1)
        upper, lower = jnp.unstack(_sample_gamma(concentrations, noise), axis=-1)
        return jnp.clip((upper - lower) / (upper + lower), -MAX_SAMPLE, MAX_SAMPLE)

    def sample(self, rng: jax.Array) -> jax.Array:
        return self.sample_from(self.draw_noise(rng, self.alpha.shape))

    def mode(self) -> jax.Array:
        excess = (self.alpha - 1) + (self.beta - 1)  # 0 for the uniform distribution
        return (self.alpha - self.beta) / jnp.where(excess == 0, 1.0, excess)

    def log_prob(self, action: jax.Array) -> jax.Array:
        action = jnp.clip(action, -MAX_SAMPLE, MAX_SAMPLE)
        return self._compute_log_density(jnp.log((1 + action) / 2), jnp.log((1 - action) / 2))

    def entropy(self) -> jax.Array:
        return -self._compute_log_density(*self._compute_mean_logs())

    def kl(self, other: "Beta") -> jax.Array:
        """KL(self || other)."""
        logs = self._compute_mean_logs()
        return self._compute_log_density(*logs) - other._compute_log_density(*logs)

    def _compute_log_density(self, log_x: jax.Array, log_complement: jax.Array) -> jax.Array:
        """For x = (action + 1) / 2. It is linear in both logs, so their means give its mean."""
        alpha, beta = self.alpha, self.beta
        log_beta = _log_gamma(alpha) + _log_gamma(beta) - _log_gamma(alpha + beta)
        return ((alpha - 1) * log_x + (beta - 1) * log_complement - log_beta - math.log(2)).sum(-1)

    def _compute_mean_logs(self) -> tuple[jax.Array, jax.Array]:
        total = _digamma(self.alpha + self.beta)
        return _digamma(self.alpha) - total, _digamma(self.beta) - total


def _sample_gamma(concentration: jax.Array, noise: jax.Array) -> jax.Array:
    """Marsaglia and Tsang's (2000) rejection sampler, on `noise` [..., proposals, 2]."""
    scale, accepted = concentration - 1 / 3, jnp.ones_like(concentration)
    for proposal in jnp.unstack(noise, axis=-2):
        normal, exponential = jnp.unstack(proposal, axis=-1)
        cube = jnp.maximum((1 + normal * jax.lax.rsqrt(9 * scale)) ** 3, 1e-30)
        log_acceptance = 0.5 * jnp.square(normal) + scale * (1 - cube + jnp.log(cube))
        accepted = jnp.where(-exponential < log_acceptance, cube, accepted)
    return scale * accepted


def _log_gamma(x: jax.Array) -> jax.Array:
    """For x >= 1: Stirling's series at x + 3, where its error is below 1e-7."""
    z = x + 3
    series = (1 / 12 - (1 / 360 - 1 / 1260 / z**2) / z**2) / z
    return (z - 0.5) * jnp.log(z) - z + HALF_LOG_2PI + series - jnp.log(x * (x + 1) * (x + 2))


def _digamma(x: jax.Array) -> jax.Array:
    return jax.jvp(_log_gamma, (x,), (jnp.ones_like(x),))[1]
