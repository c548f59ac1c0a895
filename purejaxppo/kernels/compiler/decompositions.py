"""Indexing, small products and control flow, rewritten as selects and static slices.

A register cannot be indexed at run time. Each rule takes a primitive's operands and parameters.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import jaxpr_as_fun

type Start = int | jax.Array


def _select_by_start(start: Start, last_start: int, build: Callable[[int], jax.Array]) -> jax.Array:
    """Return `build(start)`, with `start` clamped to [0, last_start] as XLA does."""
    if isinstance(start, int):
        return build(start)
    index = jnp.clip(start.astype(jnp.int32), 0, last_start)
    return lax.select_n(index, *map(build, range(last_start + 1)))


def _dynamic_slice(x: jax.Array, *starts: Start, slice_sizes: Sequence[int]) -> jax.Array:
    for axis, (start, size) in enumerate(zip(starts, slice_sizes, strict=True)):

        def take_slice(
            first: int, x: jax.Array = x, axis: int = axis, size: int = size
        ) -> jax.Array:
            return lax.slice_in_dim(x, first, first + size, axis=axis)

        x = _select_by_start(start, x.shape[axis] - size, take_slice)
    return x


def _dynamic_update_slice(x: jax.Array, update: jax.Array, *starts: Start) -> jax.Array:
    margins = [size - length for size, length in zip(x.shape, update.shape, strict=True)]
    padding = [(margin, margin) for margin in margins]
    windows = [margin - start for margin, start in zip(margins, starts, strict=True)]
    update, mask = (
        _dynamic_slice(jnp.pad(array, padding), *windows, slice_sizes=x.shape)
        for array in (update, jnp.ones(update.shape, bool))
    )
    return jnp.where(mask, update, x)


def _locate_window(
    shape: Sequence[int],
    sizes: Sequence[int],
    indices: jax.Array,
    position: tuple[int, ...],
    indexed_axes: Sequence[int],
    batching_axes: tuple[Sequence[int], Sequence[int]],
) -> tuple[list[Start], jax.Array]:
    """Return where the window of `indices[position]` starts, and whether it is in bounds."""
    starts: list[Start] = [0] * len(shape)
    in_bounds = jnp.asarray(True)
    for operand_axis, index_axis in zip(*batching_axes, strict=True):
        starts[operand_axis] = position[index_axis]
    for axis, start in zip(indexed_axes, indices[position].astype(jnp.int32), strict=True):
        starts[axis] = start
        in_bounds &= (start >= 0) & (start <= shape[axis] - sizes[axis])
    return starts, in_bounds


def _gather(x: jax.Array, indices: jax.Array, **params: Any) -> jax.Array:
    axes, sizes = params["dimension_numbers"], params["slice_sizes"]
    batching_axes = (axes.operand_batching_dims, axes.start_indices_batching_dims)
    windows = []
    for position in np.ndindex(indices.shape[:-1]):
        starts, in_bounds = _locate_window(
            x.shape, sizes, indices, position, axes.start_index_map, batching_axes
        )
        window = _dynamic_slice(x, *starts, slice_sizes=sizes)
        if params["mode"] == lax.GatherScatterMode.FILL_OR_DROP:
            window = jnp.where(in_bounds, window, jnp.asarray(params["fill_value"], x.dtype))
        windows.append(window.squeeze((*axes.collapsed_slice_dims, *axes.operand_batching_dims)))
    stacked = jnp.stack(windows).reshape(*indices.shape[:-1], *windows[0].shape)
    return jnp.moveaxis(stacked, range(indices.ndim - 1, stacked.ndim), axes.offset_dims)


def _scatter(
    combine: Callable[[jax.Array, jax.Array], jax.Array],
    x: jax.Array,
    indices: jax.Array,
    updates: jax.Array,
    **params: Any,
) -> jax.Array:
    axes = params["dimension_numbers"]
    batching_axes = (axes.operand_batching_dims, axes.scatter_indices_batching_dims)
    updates = jnp.moveaxis(updates, axes.update_window_dims, range(indices.ndim - 1, updates.ndim))
    for position in np.ndindex(indices.shape[:-1]):
        unit_axes = (*axes.inserted_window_dims, *axes.operand_batching_dims)
        update = jnp.expand_dims(updates[position], unit_axes)
        starts, in_bounds = _locate_window(
            x.shape,
            update.shape,
            indices,
            position,
            axes.scatter_dims_to_operand_dims,
            batching_axes,
        )
        old = _dynamic_slice(x, *starts, slice_sizes=update.shape)
        is_written = in_bounds | (params["mode"] == lax.GatherScatterMode.CLIP)
        x = _dynamic_update_slice(x, jnp.where(is_written, combine(old, update), old), *starts)
    return x


def _dot_general(left: jax.Array, right: jax.Array, **params: Any) -> jax.Array:
    contracted, batch = params["dimension_numbers"]
    left, right = (
        jnp.moveaxis(
            x, (*batch[side], *contracted[side]), range(len(batch[0]) + len(contracted[0]))
        )
        for side, x in enumerate((left, right))
    )
    shared = len(batch[0]) + len(contracted[0])
    dtype = params["preferred_element_type"] or left.dtype
    left_columns = jnp.expand_dims(left, range(left.ndim, left.ndim + right.ndim - shared))
    right_rows = jnp.expand_dims(right, range(shared, left.ndim))
    products = left_columns.astype(dtype) * right_rows.astype(dtype)
    return products.sum(tuple(range(len(batch[0]), shared)), dtype)


def _find_extremum(
    is_better: Callable[[jax.Array, jax.Array], jax.Array], x: jax.Array, **params: Any
) -> jax.Array:
    best, *others = jnp.unstack(x, axis=params["axes"][0])
    best_index = jnp.zeros(best.shape, params["index_dtype"])
    for index, value in enumerate(others, start=1):
        replaces = is_better(value, best) | (
            (value != value) & (best == best)
        )  # the first NaN wins
        best_index, best = jnp.where(replaces, index, best_index), jnp.where(replaces, value, best)
    return best_index


def _cumsum(x: jax.Array, axis: int, reverse: bool) -> jax.Array:
    return lax.associative_scan(jnp.add, x, reverse, axis)


def _cond(index: jax.Array, *operands: jax.Array, **params: Any) -> list[jax.Array]:
    results = [jaxpr_as_fun(branch)(*operands) for branch in params["branches"]]
    return [lax.select_n(index, *cases) for cases in zip(*results, strict=True)]


def _scan(*operands: jax.Array, **params: Any) -> list[jax.Array]:
    body, length = params["jaxpr"], params["length"]
    unscanned = [x for x, aval in zip(operands, body.in_avals, strict=True) if x.ndim == aval.ndim]
    scanned, carry_count = operands[len(unscanned) :], params["carry_count"]
    constant_count = len(unscanned) - carry_count
    carry, outputs = unscanned[constant_count:], {}
    for index in reversed(range(length)) if params["reverse"] else range(length):
        results = jaxpr_as_fun(body)(
            *operands[:constant_count], *carry, *(x[index] for x in scanned)
        )
        carry, outputs[index] = results[:carry_count], results[carry_count:]
    return [*carry, *map(jnp.stack, zip(*map(outputs.get, range(length)), strict=True))]


def _select_n(which: jax.Array, *cases: jax.Array) -> jax.Array:
    result = cases[0]
    for index, case in enumerate(cases[1:], start=1):
        result = lax.select(which == index, case, result)
    return result


def _integer_pow(x: jax.Array, y: int) -> jax.Array:
    power = functools.reduce(jnp.multiply, [x] * abs(y)) if y else jnp.ones_like(x)
    return power if y >= 0 else 1 / power


DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update_slice,
    "gather": _gather,
    "scatter": functools.partial(_scatter, lambda _, update: update),
    "scatter-add": functools.partial(_scatter, jnp.add),
    "dot_general": _dot_general,
    "argmax": functools.partial(_find_extremum, jnp.greater),
    "argmin": functools.partial(_find_extremum, jnp.less),
    "cumsum": _cumsum,
    "cond": _cond,
    "scan": _scan,
    "select_n": _select_n,
    "integer_pow": _integer_pow,
    "add_any": jnp.add,
    "square": lambda x: x * x,
    "one_minus_square": lambda x: 1 - x * x,
    "clamp": lambda low, x, high: jnp.minimum(jnp.maximum(x, low), high),
    "logistic": lambda x, **_: 1 / (1 + jnp.exp(-x)),
    "sign": lambda x: jnp.where(x > 0, 1, jnp.where(x < 0, -jnp.ones_like(x), x)),
    "is_finite": lambda x: jnp.abs(x) < jnp.inf,
    "not": lambda x: x ^ np.invert(np.zeros((), x.dtype)),
}
