"""The products inside the built-in layers, with faster forms for a CPU."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental.layout import Layout, with_layout_constraint

from purejaxppo.xla.platform import is_cpu

MAX_TRANSPOSED_ROWS = 8192  # above this, a transpose leaves the cache and costs more than it saves


class Matmul(NamedTuple):
    """Multiplies in `dtype`, and sums in float32."""

    dtype: str = "float32"
    custom_backward: bool = False  # faster, but JAX then has no forward-mode derivative

    def __call__(self, x: jax.Array, kernel: jax.Array) -> jax.Array:
        """Multiply [B, inputs] by [inputs, outputs]."""
        multiply = _multiply_on_cpu if self.custom_backward and is_cpu() else _multiply
        return multiply(x, kernel, self.dtype)

    def convolve(self, x: jax.Array, kernel: jax.Array, window: int, stride: int) -> jax.Array:
        """Convolve [B, H, W, C] with [window * window * C, outputs], without padding."""
        if not is_cpu():
            kernel = kernel.reshape(window, window, -1, kernel.shape[1])
            operands = (x.astype(self.dtype), kernel.astype(self.dtype))
            return jax.lax.conv_general_dilated(
                *operands, (stride, stride), "VALID", dimension_numbers=("NHWC", "HWIO", "NHWC")
            ).astype(jnp.float32)
        # Inside a loop, XLA's CPU convolution is several times slower than a product of patches.
        for axis in (2, 1):
            size = x.shape[axis] - window + 1
            shifts = [jax.lax.slice_in_dim(x, i, i + size, stride, axis) for i in range(window)]
            x = jnp.concatenate(shifts, -1)
        return self(jax.lax.collapse(x, 0, 3), kernel).reshape(*x.shape[:3], -1)


def _multiply(a: jax.Array, b: jax.Array, dtype: str) -> jax.Array:
    return jnp.matmul(a.astype(dtype), b.astype(dtype), preferred_element_type=jnp.float32)


def _multiply_transposed(a: jax.Array, b: jax.Array, dtype: str) -> jax.Array:
    """`a.T @ b`. XLA's CPU matmul is faster if the narrower side is first transposed in memory."""
    if a.shape[1] > b.shape[1]:
        return jax.lax.optimization_barrier(_multiply_transposed(b, a, dtype)).T
    if len(a) > MAX_TRANSPOSED_ROWS:
        return _multiply(a.T, b, dtype)
    row_major = with_layout_constraint(jnp.transpose(a), Layout(major_to_minor=(0, 1)))
    return _multiply(jax.lax.optimization_barrier(row_major), b, dtype)


def _run_backward(
    dtype: str, operands: tuple[jax.Array, jax.Array], cotangent: jax.Array
) -> tuple[jax.Array, jax.Array]:
    x, kernel = operands
    return _multiply(cotangent, kernel.T, dtype), _multiply_transposed(x, cotangent, dtype)


_multiply_on_cpu = jax.custom_vjp(_multiply, nondiff_argnums=(2,))
_multiply_on_cpu.defvjp(lambda x, y, dtype: (_multiply(x, y, dtype), (x, y)), _run_backward)
