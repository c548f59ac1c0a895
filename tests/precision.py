"""Tolerances that follow the default device's matmul precision: float32, TF32 or bfloat16."""

import functools

import jax.numpy as jnp
import numpy as np

# Two results that are compared each pass through a few layers.
ERROR_MULTIPLE = 16


@functools.cache
def measure_matmul_error():
    """The relative error of a product: about 1e-7 on a CPU, and 3e-4 in TF32."""
    left, right = np.random.default_rng(0).standard_normal((2, 64, 64), np.float32)
    expected = np.float64(left) @ np.float64(right)
    return np.linalg.norm(np.asarray(jnp.matmul(left, right)) - expected) / np.linalg.norm(expected)


def get_tolerance(float32_tolerance, magnitude=1.0):
    """The absolute tolerance for network outputs of about `magnitude`; unchanged on a CPU."""
    return max(float32_tolerance, ERROR_MULTIPLE * measure_matmul_error() * magnitude)
