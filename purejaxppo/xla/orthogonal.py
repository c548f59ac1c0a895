"""Uniformly random orthogonal matrices, made with matmuls alone.

The usual QR calls LAPACK on a CPU. Its threads then spin against the training's, and under `vmap`
it can deadlock jaxlib.
"""

import functools
import math

import jax
import jax.numpy as jnp

from purejaxppo.xla.platform import apply_cpu_barrier
from purejaxppo.xla.prng import to_fast_key

SMALLEST_SINGULAR_VALUE = 1e-7  # as a fraction of the Frobenius norm


@functools.partial(jax.jit, static_argnums=(1, 2))
def draw_orthonormal_columns(rng: jax.Array, rows: int, columns: int) -> jax.Array:
    """The polar factor of a Gaussian matrix [rows, columns], by scaled Newton-Schulz steps."""
    # Between barriers, XLA compiles this once for all layers of one shape.
    key = to_fast_key(apply_cpu_barrier(rng))
    x = apply_cpu_barrier(jax.random.normal(key, (rows, columns), jnp.float32))
    matmul = functools.partial(jnp.matmul, precision="highest")

    def step(x: jax.Array, scale: jax.Array) -> tuple[jax.Array, None]:
        cubed = apply_cpu_barrier(matmul(x, matmul(x.T, x)))
        return 1.5 * scale * x - 0.5 * scale**3 * cubed, None

    return jax.lax.scan(step, x * jax.lax.rsqrt(1.1 * jnp.square(x).sum()), _compute_scales())[0]


def _compute_scales() -> jax.Array:
    """The factors that bring singular values in [lowest, 1] to 1 soonest (Chen and Chow, 2014)."""
    scales, lowest = [], SMALLEST_SINGULAR_VALUE
    while lowest < 1 - 1e-7:
        scales.append(math.sqrt(3 / (1 + lowest + lowest**2)))
        lowest = 1.5 * scales[-1] * lowest - 0.5 * (scales[-1] * lowest) ** 3
    return jnp.array(scales, jnp.float32)
