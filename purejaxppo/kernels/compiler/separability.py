"""Proves that a function of a batch is the mean of a function of each sample."""

import enum
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Literal

from purejaxppo.kernels.compiler.scalarize import UnsupportedError, find_live_equations, get_aval
from purejaxppo.kernels.compiler.staging import trace_inlined
from purejaxppo.support.trees import PyTree

# These keep an array's shape, but may move data between its samples.
_MIXING_PARAMETERS = {"rev": "dimensions", "sort": "dimension", "iota": "dimension"}
_OPAQUE = {"scan", "while", "cond", "random_bits", "random_split"}
_LINEAR = {"add", "add_any", "sub", "neg", "convert_element_type", "stop_gradient", "copy"}
_RESHAPES = {"reshape", "squeeze", "broadcast_in_dim", "slice", "stack", "concatenate"}


class _Kind(enum.Enum):
    CONSTANT = enum.auto()
    PER_SAMPLE = enum.auto()
    BATCH_SIZE = enum.auto()  # a multiple of it
    SUM = enum.auto()
    MEAN = enum.auto()


def check_is_mean_over_samples(
    function: Callable[..., PyTree], get_arguments: Callable[[Any], tuple[PyTree, ...]]
) -> None:
    """Raise `UnsupportedError` unless every result is a linear combination of means over samples.

    `get_arguments(batch_size)` gives the arguments' shapes. They are traced with a symbolic batch
    size, which marks the batch axis of every intermediate array.
    """
    [batch_size] = jax.export.symbolic_shape("batch_size")
    try:
        jaxpr, _ = trace_inlined(function, *get_arguments(batch_size))
    except UnsupportedError:
        raise
    except Exception as error:  # for example len(x); the XLA path reports a true error
        raise UnsupportedError("it needs a concrete minibatch size") from error
    kinds = dict.fromkeys(jaxpr.constvars, _Kind.CONSTANT) | dict.fromkeys(
        jaxpr.invars, _Kind.PER_SAMPLE
    )

    def get_kind(var: Any) -> _Kind:
        return _Kind.CONSTANT if isinstance(var, Literal) else kinds[var]

    for eqn in find_live_equations(jaxpr.eqns, jaxpr.outvars):
        kind = _infer_kind(eqn, list(map(get_kind, eqn.invars)), batch_size)
        if kind is None:
            raise UnsupportedError(
                f"it relates the samples of a minibatch (by {eqn.primitive.name})"
            )
        kinds.update(dict.fromkeys(eqn.outvars, kind))
    if not set(map(get_kind, jaxpr.outvars)) <= {_Kind.CONSTANT, _Kind.MEAN}:
        raise UnsupportedError("it is not a mean over the samples of a minibatch")


def _get_batch_axes(var: Any) -> list[int]:
    return [
        axis for axis, size in enumerate(get_aval(var).shape) if jax.export.is_symbolic_dim(size)
    ]


def _infer_kind(eqn: JaxprEqn, operands: list[_Kind], batch_size: Any) -> _Kind | None:
    name, varying = eqn.primitive.name, set(operands) - {_Kind.CONSTANT}
    if name == "dim_as_value":
        size = eqn.params["dim"]
        return (
            _Kind.BATCH_SIZE
            if not jax.export.is_symbolic_dim(size // batch_size) and size % batch_size == 0
            else None
        )
    if any(map(_get_batch_axes, eqn.outvars)):
        is_separable = varying <= {_Kind.PER_SAMPLE} and _keeps_samples_apart(eqn, batch_size)
        return _Kind.PER_SAMPLE if is_separable else None
    if not varying:
        return _Kind.CONSTANT
    if varying == {_Kind.PER_SAMPLE}:
        return _Kind.SUM if name == "reduce_sum" else None
    if name == "div" and operands == [_Kind.SUM, _Kind.BATCH_SIZE]:
        return _Kind.MEAN
    if len(varying) > 1:
        return None
    [kind] = varying
    is_scaling = (name == "mul" and _Kind.CONSTANT in operands) or (
        name == "div" and operands[1] is _Kind.CONSTANT
    )
    is_linear = name in {*_LINEAR, *_RESHAPES, "reduce_sum"} and (
        kind is _Kind.MEAN or _Kind.CONSTANT not in operands
    )
    is_rounded = kind is not _Kind.BATCH_SIZE and get_aval(eqn.outvars[0]).dtype.kind != "f"
    return kind if (is_scaling or is_linear) and not is_rounded else None


def _keeps_samples_apart(eqn: JaxprEqn, batch_size: Any) -> bool:
    """Whether `eqn` maps sample i to sample i."""
    batched = [var for var in (*eqn.invars, *eqn.outvars) if _get_batch_axes(var)]
    if any(
        [get_aval(var).shape[axis] for axis in _get_batch_axes(var)] != [batch_size]
        for var in batched
    ):
        return False
    name, params, [axis] = eqn.primitive.name, eqn.params, _get_batch_axes(batched[0])
    if name == "reshape":
        return (
            len({math.prod(get_aval(var).shape[: _get_batch_axes(var)[0]]) for var in batched}) == 1
        )
    if name in _MIXING_PARAMETERS:
        return axis not in np.ravel(params[_MIXING_PARAMETERS[name]])
    if name.startswith("cum"):
        return params["axis"] != axis
    if name == "gather" and _get_batch_axes(eqn.invars[0]):
        return axis not in params["dimension_numbers"].start_index_map
    if name.startswith("scatter"):
        return axis not in params["dimension_numbers"].scatter_dims_to_operand_dims
    if name == "pad":
        return not any(params["padding_config"][axis])
    return name not in _OPAQUE
