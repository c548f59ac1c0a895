"""Evaluates a jaxpr one array element at a time, on NumPy object arrays.

An element is a Python number or whatever the `Emitter` returns. Moving data costs nothing.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol, cast

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from purejaxppo.kernels.compiler.decompositions import DECOMPOSITIONS
from purejaxppo.kernels.compiler.intrinsics import APPROXIMATE_SCOPE, intrinsic_p, loop_p

type Element = Any
type Elements = np.ndarray

CALL_PRIMITIVES = {"jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "remat2"}
MATH_PRIMITIVES = {
    *("exp", "exp2", "expm1", "log", "log1p", "sqrt", "rsqrt", "cbrt", "erf", "floor", "ceil"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "atan2", "sinh", "cosh", "tanh", "atanh"),
}
ELEMENTWISE_PRIMITIVES = {
    *MATH_PRIMITIVES,
    *("add", "sub", "mul", "div", "rem", "pow", "neg", "abs", "max", "min", "round"),
    *("and", "or", "xor", "eq", "ne", "lt", "le", "gt", "ge"),
    *("select_n", "convert_element_type", "bitcast_convert_type"),
}
MAX_UNROLLED_LENGTH = 64
_IDENTITIES = {"copy", "stop_gradient", "optimization_barrier", "pvary", "reshard"}
_REDUCTIONS = {
    "reduce_sum": ("add", 0),
    "reduce_prod": ("mul", 1),
    "reduce_max": ("max", None),
    "reduce_min": ("min", None),
    "reduce_or": ("or", False),
    "reduce_and": ("and", True),
}


class UnsupportedError(Exception):
    """The computation cannot run in a kernel; the message gives the cause."""


class Emitter(Protocol):
    def emit_scalar(
        self, name: str, eqn: JaxprEqn, approximate: bool, *operands: Element
    ) -> Element:
        """Apply the elementwise primitive `name`, with the types and parameters of `eqn`."""

    def emit_intrinsic(self, eqn: JaxprEqn, operands: list[Elements]) -> list[Elements]: ...


def get_aval(var: Var | Literal) -> jax.core.ShapedArray:
    return cast(jax.core.ShapedArray, var.aval)


def to_elements(values: Sequence[Element], shape: tuple[int, ...]) -> Elements:
    return np.fromiter(values, object, len(values)).reshape(shape)


def get_called_jaxpr(eqn: JaxprEqn) -> Jaxpr:
    return eqn.params["jaxpr" if "jaxpr" in eqn.params else "call_jaxpr"]


def find_live_equations(eqns: Sequence[JaxprEqn], outputs: Sequence[Any]) -> list[JaxprEqn]:
    """Drop the equations that have no effect and that `outputs` do not depend on."""
    live_vars, live_eqns = {var for var in outputs if isinstance(var, Var)}, []
    for eqn in reversed(eqns):
        has_effect = eqn.effects or eqn.primitive in (intrinsic_p, loop_p)
        if has_effect or not live_vars.isdisjoint(eqn.outvars):
            live_vars.update(var for var in eqn.invars if isinstance(var, Var))
            live_eqns.append(eqn)
    return live_eqns[::-1]


def evaluate_jaxpr(
    emitter: Emitter, jaxpr: Jaxpr, inputs: Sequence[Elements], approximate: bool = False
) -> list[Elements]:
    constants = [np.asarray(x).astype(object) for x in jaxpr.consts]
    values = dict(zip(jaxpr.all_invars, [*constants, *inputs], strict=True))

    def read_var(var: Any) -> Elements:
        if isinstance(var, Literal):
            return np.asarray(var.val, get_aval(var).dtype).astype(object)
        return values[var]

    for eqn in find_live_equations(jaxpr.eqns, jaxpr.outvars):
        in_scope = approximate or APPROXIMATE_SCOPE in str(eqn.source_info.name_stack)
        results = _evaluate_equation(emitter, eqn, list(map(read_var, eqn.invars)), in_scope)
        values.update(zip(eqn.outvars, results, strict=True))
    return list(map(read_var, jaxpr.outvars))


def _evaluate_equation(
    emitter: Emitter, eqn: JaxprEqn, operands: list[Elements], approximate: bool
) -> list[Elements]:
    name = eqn.primitive.name
    if eqn.primitive in (intrinsic_p, loop_p):
        return emitter.emit_intrinsic(eqn, operands)
    if name in CALL_PRIMITIVES:
        return evaluate_jaxpr(emitter, get_called_jaxpr(eqn), operands, approximate)
    if name in _IDENTITIES:
        return operands
    if name in _DATA_MOVEMENT:
        moved = _DATA_MOVEMENT[name](*operands, **eqn.params)
        return [np.asarray(x, object) for x in (moved if isinstance(moved, list) else [moved])]
    is_binary_select = name == "select_n" and get_aval(eqn.invars[0]).dtype == bool and operands[2:]
    if name in DECOMPOSITIONS and not is_binary_select:
        return evaluate_jaxpr(emitter, _decompose(eqn), operands, approximate)
    if name not in ELEMENTWISE_PRIMITIVES and name not in _REDUCTIONS:
        raise UnsupportedError(f"it uses the primitive {name}")
    shape = get_aval(eqn.outvars[0]).shape
    if name in _REDUCTIONS:
        name, identity = _REDUCTIONS[name]
        combine = functools.partial(emitter.emit_scalar, name, eqn, approximate)
        axes = eqn.params["axes"]
        moved = np.moveaxis(operands[0], axes, range(-len(axes), 0))
        groups = [moved[(*position, ...)].ravel() for position in np.ndindex(shape)]
        return [to_elements([_reduce(combine, group, identity) for group in groups], shape)]
    columns = [np.broadcast_to(x, shape).ravel() for x in operands]
    emit = functools.partial(emitter.emit_scalar, name, eqn, approximate)
    return [to_elements(list(map(emit, *columns)), shape)]


def _reduce(combine: Callable[..., Element], elements: Elements, identity: Element) -> Element:
    """Combine pairwise, so that the instructions do not form one dependency chain."""
    if len(elements) < 2:
        return elements[0] if len(elements) else identity
    halves = np.array_split(elements, 2)
    return combine(*(_reduce(combine, half, identity) for half in halves))


def _decompose(eqn: JaxprEqn) -> Jaxpr:
    params = dict(eqn.params)
    if eqn.primitive.name == "scan":
        if params["length"] > MAX_UNROLLED_LENGTH:
            raise UnsupportedError(f"it has a loop of {params['length']} iterations")
        outputs = zip(eqn.outvars, params["jaxpr"].out_avals, strict=True)
        params["carry_count"] = sum(get_aval(var).ndim == aval.ndim for var, aval in outputs)
    rule = functools.partial(DECOMPOSITIONS[eqn.primitive.name], **params)
    return jax.make_jaxpr(rule)(
        *(jax.ShapeDtypeStruct(get_aval(v).shape, get_aval(v).dtype) for v in eqn.invars)
    )


def _broadcast_in_dim(x: Elements, shape: tuple[int, ...], **params: Any) -> Elements:
    new_axes = [axis for axis in range(len(shape)) if axis not in params["broadcast_dimensions"]]
    return np.broadcast_to(np.expand_dims(x, new_axes), shape)


def _slice(x: Elements, **params: Any) -> Elements:
    strides = params["strides"] or [1] * x.ndim
    slices: list[slice] = list(
        map(slice, params["start_indices"], params["limit_indices"], strides)
    )
    return x[tuple(slices)] if slices else x


def _pad(x: Elements, value: Elements, padding_config: Sequence[tuple[int, int, int]]) -> Elements:
    for axis, (before, after, interior) in enumerate(padding_config):
        size = x.shape[axis]
        sources = np.full(before + after + size + max(size - 1, 0) * interior, size)
        positions = before + np.arange(size) * (interior + 1)
        inside = (positions >= 0) & (positions < len(sources))
        sources[positions[inside]] = np.flatnonzero(inside)
        border = np.broadcast_to(value, (*x.shape[:axis], 1, *x.shape[axis + 1 :]))
        x = np.concatenate([x, border], axis).take(sources, axis)
    return x


def _iota(dtype: np.dtype, shape: tuple[int, ...], dimension: int, **_: Any) -> Elements:
    return np.indices(shape, dtype)[dimension].astype(object)


_DATA_MOVEMENT: dict[str, Callable[..., Elements | list[Elements]]] = {
    "broadcast_in_dim": _broadcast_in_dim,
    "concatenate": lambda *parts, dimension: np.concatenate(parts, dimension),
    "empty": lambda shape, **_: np.zeros(shape, object),
    "iota": _iota,
    "pad": _pad,
    "reshape": lambda x, new_sizes, dimensions, **_: (
        x if dimensions is None else x.transpose(dimensions)
    ).reshape(new_sizes),
    "rev": lambda x, dimensions: np.flip(x, dimensions),
    "slice": _slice,
    "split": lambda x, sizes, axis: np.split(x, np.cumsum(sizes)[:-1], axis),
    "squeeze": lambda x, dimensions: x.squeeze(dimensions),
    "stack": lambda *parts, axis: np.stack(parts, axis),
    "tile": lambda x, reps: np.tile(x, reps),
    "transpose": lambda x, permutation: x.transpose(permutation),
    "unstack": lambda x, axis: [part.squeeze(axis) for part in np.split(x, x.shape[axis], axis)],
}
