"""The primitives that ONNX lacks, as JAX functions of those that `operators` converts."""

import functools
import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive, jaxpr_as_fun

from purejaxppo.runtime.onnx_export.dtypes import UnsupportedError

type Params = Mapping[str, Any]
type Decomposition = Callable[..., object]
"""`(params, *operands)`, giving the primitive's result or results."""

# `vector[indices]`. Every indexing function of JAX would trace to the `gather` being decomposed.
_take = Primitive("onnx_take")
_take.def_abstract_eval(lambda vector, indices: vector.update(shape=indices.shape))
_take.def_impl(jnp.take)


def _gather(params: Params, x: jax.Array, indices: jax.Array) -> jax.Array:
    """Compute the flat index of each output element, by XLA's definition of Gather."""
    numbers, sizes = params["dimension_numbers"], params["slice_sizes"]
    gather = functools.partial(lax.gather, dimension_numbers=numbers, slice_sizes=sizes)
    shape = jax.eval_shape(gather, x, indices).shape
    index_axes = [axis for axis in range(len(shape)) if axis not in numbers.offset_dims]
    dropped_axes = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    kept_axes = [axis for axis in range(x.ndim) if axis not in dropped_axes]
    batch_axes = [index_axes[axis] for axis in numbers.start_indices_batching_dims]
    strides = [math.prod(x.shape[axis + 1 :]) for axis in range(x.ndim)]

    flat_index, is_inside = jnp.zeros(shape, jnp.int32), jnp.ones(shape, bool)
    for axis, output_axis in zip(
        (*kept_axes, *numbers.operand_batching_dims),
        (*numbers.offset_dims, *batch_axes),
        strict=True,
    ):
        flat_index += lax.broadcasted_iota(jnp.int32, shape, output_axis) * strides[axis]
    for axis, starts in zip(numbers.start_index_map, jnp.unstack(indices, axis=-1), strict=True):
        starts = lax.broadcast_in_dim(starts.astype(jnp.int32), shape, index_axes)
        clipped = jnp.clip(starts, 0, jnp.asarray(x.shape[axis]) - sizes[axis])
        flat_index, is_inside = (
            flat_index + clipped * strides[axis],
            is_inside & (clipped == starts),
        )
    output = _take.bind(x.ravel(), flat_index)
    if params["mode"] != lax.GatherScatterMode.FILL_OR_DROP:
        return output
    return jnp.where(is_inside, output, jnp.asarray(params["fill_value"], x.dtype))


def _slice_dynamically(params: Params, x: jax.Array, *starts: jax.Array) -> jax.Array:
    axes = tuple(range(x.ndim))
    numbers = lax.GatherDimensionNumbers(axes, collapsed_slice_dims=(), start_index_map=axes)
    return lax.gather(x, jnp.stack(starts), numbers, params["slice_sizes"], mode="clip")


def _reduce_windows(
    combine: Callable[[jax.Array, jax.Array], jax.Array],
    identity: float,
    params: Params,
    x: jax.Array,
) -> jax.Array:
    """Pool one axis at a time. ONNX's pooling operators accept only one layout."""
    if set(params["base_dilation"]) != {1} or not jnp.issubdtype(x.dtype, jnp.floating):
        raise UnsupportedError("input dilation or integers")
    x = jnp.pad(x, params["padding"], constant_values=identity)
    windows = (params[name] for name in ("window_dimensions", "window_strides", "window_dilation"))
    for axis, (size, stride, dilation) in enumerate(zip(*windows, strict=True)):
        span = x.shape[axis] - (size - 1) * dilation
        starts = range(0, size * dilation, dilation)
        shifts = (lax.slice_in_dim(x, start, start + span, stride, axis) for start in starts)
        x = functools.reduce(combine, shifts)
    return x


def _unroll_scan(params: Params, *operands: jax.Array) -> list[jax.Array]:
    body, length = params["jaxpr"], params["length"]
    if jax.export.is_symbolic_dim(length):
        raise UnsupportedError("a loop over the batch axis")
    constant_count, carry_count, _ = map(len, params["ft_in"].unpack())
    constants, carry = operands[:constant_count], operands[constant_count:][:carry_count]
    order, rows = slice(None, None, -1 if params["reverse"] else 1), []
    for index in range(length)[order]:
        inputs = (x[index] for x in operands[constant_count + carry_count :])
        outputs = jaxpr_as_fun(body)(*constants, *carry, *inputs)
        carry = outputs[:carry_count]
        rows.append(outputs[carry_count:])
    return [*carry, *map(jnp.stack, zip(*rows[order], strict=True))]


def _select_branch(params: Params, index: jax.Array, *operands: jax.Array) -> list[jax.Array]:
    results = [jaxpr_as_fun(branch)(*operands) for branch in params["branches"]]
    return [lax.select_n(index, *cases) for cases in zip(*results, strict=True)]


def _split(params: Params, x: jax.Array) -> list[jax.Array]:
    bounds = itertools.pairwise(itertools.accumulate(params["sizes"], initial=0))
    return [lax.slice_in_dim(x, start, end, axis=params["axis"]) for start, end in bounds]


def _unstack(params: Params, x: jax.Array) -> list[jax.Array]:
    axis = params["axis"]
    return [lax.index_in_dim(x, index, axis, keepdims=False) for index in range(x.shape[axis])]


def _tile(params: Params, x: jax.Array) -> jax.Array:
    for axis, count in enumerate(params["reps"]):
        x = lax.concatenate([x] * count, axis)
    return x


def _raise_to_integer(params: Params, x: jax.Array) -> jax.Array:
    power = math.prod([x] * abs(params["y"]), start=jnp.ones_like(x))
    return 1 / power if params["y"] < 0 else power


def _count_true(params: Params, x: jax.Array) -> jax.Array:
    if x.dtype != bool:  # on integers, the reduction is bitwise
        raise UnsupportedError(f"the dtype {x.dtype}")
    return x.sum(params["axes"])


def _compute_atan2(_: Params, y: jax.Array, x: jax.Array) -> jax.Array:
    angle = jnp.where(x == 0, jnp.sign(y) * (math.pi / 2), jnp.arctan(y / x))
    return angle + jnp.where(x < 0, jnp.where(y < 0, -math.pi, math.pi), 0)


_IDENTITIES = ("copy", "device_put", "name", "optimization_barrier", "stop_gradient")
DECOMPOSITIONS: dict[str, Decomposition] = {
    **dict.fromkeys(_IDENTITIES, lambda _, *operands: operands),
    "atan2": _compute_atan2,
    "clamp": lambda _, low, x, high: lax.min(lax.max(x, low), high),
    "cond": _select_branch,
    "dynamic_slice": _slice_dynamically,
    "erfc": lambda _, x: 1 - lax.erf(x),
    "exp2": lambda _, x: jnp.exp(x * math.log(2)),
    "expm1": lambda _, x: jnp.exp(x) - 1,
    "gather": _gather,
    "integer_pow": _raise_to_integer,
    "is_finite": lambda _, x: abs(x) < math.inf,
    "log1p": lambda _, x: jnp.log(1 + x),
    "log2": lambda _, x: jnp.log(x) / math.log(2),
    "ne": lambda _, x, y: ~(x == y),
    "reduce_and": lambda params, x: _count_true(params, ~x) == 0,
    "reduce_or": lambda params, x: _count_true(params, x) > 0,
    "reduce_window_max": functools.partial(_reduce_windows, lax.max, -math.inf),
    "reduce_window_min": functools.partial(_reduce_windows, lax.min, math.inf),
    "reduce_window_sum": functools.partial(_reduce_windows, lax.add, 0.0),
    "rsqrt": lambda _, x: 1 / jnp.sqrt(x),
    "scan": _unroll_scan,
    "split": _split,
    "square": lambda _, x: x * x,
    "stack": lambda params, *xs: lax.concatenate(
        [jnp.expand_dims(x, params["axis"]) for x in xs], params["axis"]
    ),
    "tile": _tile,
    "unstack": _unstack,
}
