"""Keeps float16 operands in range.

An operand is stored divided by its unit, a power of two that follows a bound on its magnitude.
That division is exact, so the result has float16's mantissa and nearly float32's range.
"""

import jax
import jax.numpy as jnp

ACTIVATION_LIMIT = 2.0**14  # what the bound on an input or an activation is scaled to
_EXPONENT_MASK, _ONE_BINADE = 0x7F800000, 0x00800000
_MIN_UNIT_BITS, _MAX_UNIT_BITS = 27 * _ONE_BINADE, 253 * _ONE_BINADE  # 2**-100 and 2**126


def compute_unit(bound: jax.Array) -> jax.Array:
    """Return the smallest power of two above `bound`."""
    bits = (bound.view(jnp.uint32) & _EXPONENT_MASK) + _ONE_BINADE
    return jnp.clip(bits, _MIN_UNIT_BITS, _MAX_UNIT_BITS).view(jnp.float32)


def invert_unit(unit: jax.Array) -> jax.Array:
    """Return `1 / unit`, exactly and without a division."""
    return (254 * _ONE_BINADE - unit.view(jnp.uint32)).view(jnp.float32)
