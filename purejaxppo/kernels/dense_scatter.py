"""Rewrites `x.at[index].set(value)` on small arrays as a select.

On a GPU every scatter is a launch, and often a copy too; a select fuses with its neighbours.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from purejaxppo.kernels.compiler.staging import bind_equation, inline_jaxpr

_COMBINERS: dict[str, Callable[[jax.Array, jax.Array], jax.Array]] = {
    "scatter": lambda _, update: update,
    "scatter-add": jnp.add,
}


def call_with_dense_scatters[T](function: Callable[[], T], max_size: int) -> T:
    """Return `function()`, rewriting its scatters into arrays of up to `max_size` elements."""
    traced, shapes = jax.make_jaxpr(function, return_shape=True)()
    results = inline_jaxpr(traced, [], functools.partial(_apply_equation, max_size))
    return jax.tree.unflatten(jax.tree.structure(shapes), map(jnp.asarray, results))


def _apply_equation(max_size: int, eqn: JaxprEqn, operands: list[Any]) -> list[Any]:
    if eqn.primitive.name not in _COMBINERS:
        return bind_equation(eqn, operands)
    (x, indices, updates), axes = map(jnp.asarray, operands), eqn.params["dimension_numbers"]
    batch_axes = dict(
        zip(axes.scatter_indices_batching_dims, axes.operand_batching_dims, strict=True)
    )
    if not 0 < x.size <= max_size or len(batch_axes) != indices.ndim - 1:  # several windows
        return bind_equation(eqn, operands)

    # Give the update and each start the axes of `x`.
    index_axes = [batch_axes[axis] for axis in range(indices.ndim - 1)]
    window_axes = [a for a in range(x.ndim) if a not in (*index_axes, *axes.inserted_window_dims)]
    updates = jnp.moveaxis(updates, axes.update_window_dims, range(len(index_axes), updates.ndim))
    update = _to_axes(updates, index_axes + window_axes, x.ndim)
    if any(size not in (1, whole) for size, whole in zip(update.shape, x.shape, strict=True)):
        return bind_equation(eqn, operands)
    indices = indices.astype(jnp.int32) if indices.dtype.itemsize < 4 else indices
    starts = dict(
        zip(axes.scatter_dims_to_operand_dims, jnp.unstack(indices, axis=-1), strict=True)
    )

    is_written = jnp.asarray(True)
    for axis, (size, whole) in enumerate(zip(update.shape, x.shape, strict=True)):
        start = _to_axes(starts[axis], index_axes, x.ndim) if axis in starts else jnp.int32(0)
        if eqn.params["mode"] == lax.GatherScatterMode.CLIP:
            start = jnp.clip(start, 0, whole - size)
        is_written &= start == (
            0 if size == whole else lax.broadcasted_iota(start.dtype, x.shape, axis)
        )
    return [jnp.where(is_written, _COMBINERS[eqn.primitive.name](x, update), x)]


def _to_axes(array: jax.Array, axes: list[int], rank: int) -> jax.Array:
    """Move the axes of `array` to `axes` of an array of `rank` axes; the others have size 1."""
    padded = array.reshape(array.shape + (1,) * (rank - array.ndim))
    return jnp.moveaxis(padded, range(array.ndim), axes)
