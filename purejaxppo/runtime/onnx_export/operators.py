"""The primitives that map to ONNX operators. A rule takes and returns the names of tensors."""

import functools
import string
from collections.abc import Callable, Sequence

import numpy as np
from jax.extend.core import JaxprEqn, Literal, Var

from purejaxppo.runtime.onnx_export.dtypes import (
    UnsupportedError,
    get_compute_dtype,
    get_storage_dtype,
)
from purejaxppo.runtime.onnx_export.graph import Dimension, Graph

type Rule = Callable[..., str]
"""`(graph, equation, *operands)`."""

_SAME_NAMES = (
    "abs acos acosh add asin asinh atan atanh ceil cos cosh div erf exp floor log max min mul neg "
    "pow sign sin sinh sqrt sub tan tanh"
)
_ELEMENTWISE = {name: name.capitalize() for name in _SAME_NAMES.split()} | {
    "add_any": "Add",
    "logistic": "Sigmoid",
    "eq": "Equal",
    "lt": "Less",
    "le": "LessOrEqual",
    "gt": "Greater",
    "ge": "GreaterOrEqual",
}
_REDUCTIONS = {f"reduce_{x}": f"Reduce{x.capitalize()}" for x in ("sum", "prod", "max", "min")}


def get_shape(variable: Var | Literal) -> tuple[Dimension, ...]:
    return variable.aval.shape  # type: ignore[attr-defined]


def get_dtype(variable: Var | Literal) -> np.dtype:
    return variable.aval.dtype  # type: ignore[attr-defined]


def _add_in_compute_dtype(rule: Rule, graph: Graph, equation: JaxprEqn, *operands: str) -> str:
    """Apply `rule` to operands of a dtype that has a kernel, and cast its result back."""
    name, output_dtype = equation.primitive.name, get_dtype(equation.outvars[0])
    tensors = list(operands)
    for index, atom in enumerate(equation.invars):
        # A product accumulates in the dtype of its result.
        is_product = name in ("dot_general", "conv_general_dilated")
        dtype = get_compute_dtype(name, output_dtype if is_product else get_dtype(atom))
        is_selector = name == "select_n" and index == 0
        if dtype != get_storage_dtype(get_dtype(atom)) and not is_selector:
            tensors[index] = graph.add_cast(operands[index], dtype)
    result = rule(graph, equation, *tensors)
    return result if tensors == list(operands) else graph.add_cast(result, output_dtype)


def _add_elementwise(graph: Graph, equation: JaxprEqn, *operands: str) -> str:
    return graph.add_node(_ELEMENTWISE[equation.primitive.name], *operands)


def _add_logical(graph: Graph, equation: JaxprEqn, *operands: str) -> str:
    prefix = "" if get_dtype(equation.outvars[0]).kind == "b" else "Bitwise"
    return graph.add_node(prefix + equation.primitive.name.capitalize(), *operands)


def _add_conversion(graph: Graph, equation: JaxprEqn, x: str) -> str:
    source, target = get_storage_dtype(get_dtype(equation.invars[0])), equation.params["new_dtype"]
    if source.kind == "f" and target.kind in "iu":
        # XLA saturates, but ONNX's Cast is undefined outside the range of the target.
        low, high = np.iinfo(target).min, np.iinfo(target).max
        rounded = source.type(high)
        high = rounded if int(rounded) <= high else np.nextafter(rounded, source.type(0))
        x = graph.add_node("Clip", x, *(graph.add_constant(bound, source) for bound in (low, high)))
    return graph.add_cast(x, target)


def _add_round(graph: Graph, equation: JaxprEqn, x: str) -> str:
    if equation.params["rounding_method"].name != "TO_NEAREST_EVEN":
        raise UnsupportedError("rounding away from zero")
    return graph.add_node("Round", x)


def _add_select(graph: Graph, equation: JaxprEqn, index: str, *cases: str) -> str:
    result, index_dtype = cases[0], get_dtype(equation.invars[0])
    for value, case in enumerate(cases[1:], start=1):
        is_selected = index
        if index_dtype.kind != "b":
            is_selected = graph.add_node("Equal", index, graph.add_constant(value, index_dtype))
        result = graph.add_node("Where", is_selected, case, result)
    return result


def _add_reduction(graph: Graph, equation: JaxprEqn, x: str) -> str:
    operator, axes = _REDUCTIONS[equation.primitive.name], equation.params["axes"]
    shape, is_integer = get_shape(equation.invars[0]), get_dtype(equation.invars[0]).kind in "iu"
    if not (is_integer and operator in ("ReduceSum", "ReduceProd")) or 0 in shape:
        return graph.add_node(operator, x, graph.add_constant(axes), keepdims=0) if axes else x
    # On integers, ONNX Runtime's two operators saturate where JAX wraps.
    for axis in sorted(axes, reverse=True):
        if operator == "ReduceSum":
            sums = graph.add_node("CumSum", x, graph.add_constant(axis))
            x = graph.add_node("Gather", sums, graph.add_constant(-1), axis=axis)
        elif not isinstance(shape[axis], int):
            raise UnsupportedError("integers along the batch axis")
        else:
            indices = map(graph.add_constant, range(shape[axis]))
            factors = [graph.add_node("Gather", x, index, axis=axis) for index in indices]
            x = functools.reduce(functools.partial(graph.add_node, "Mul"), factors)
    return x


def _add_arg_reduction(operator: str, graph: Graph, equation: JaxprEqn, x: str) -> str:
    (axis,) = equation.params["axes"]
    index = graph.add_node(operator, x, axis=axis, keepdims=0)
    return graph.add_cast(index, equation.params["index_dtype"])


def _add_cumsum(graph: Graph, equation: JaxprEqn, x: str) -> str:
    axis = graph.add_constant(equation.params["axis"])
    return graph.add_node("CumSum", x, axis, reverse=int(equation.params["reverse"]))


def _add_dot(graph: Graph, equation: JaxprEqn, left: str, right: str) -> str:
    contracted, batched = equation.params["dimension_numbers"]
    left_rank, right_rank = (len(get_shape(operand)) for operand in equation.invars)
    if right_rank == 2 and not batched[0] and contracted == ((left_rank - 1,), (0,)):
        return graph.add_node("MatMul", left, right)
    letters = string.ascii_lowercase
    left_axes, right_axes = letters[:left_rank], list(letters[left_rank:][:right_rank])
    for left_index, right_index in (*zip(*contracted, strict=True), *zip(*batched, strict=True)):
        right_axes[right_index] = left_axes[left_index]
    all_axes = [*left_axes, *right_axes]
    output_axes = [left_axes[i] for i in batched[0]]
    output_axes += [axis for axis in all_axes if all_axes.count(axis) == 1]
    formula = f"{left_axes},{''.join(right_axes)}->{''.join(output_axes)}"
    return graph.add_node("Einsum", left, right, equation=formula)


def _add_convolution(graph: Graph, equation: JaxprEqn, x: str, kernel: str) -> str:
    params, pads = equation.params, np.array(equation.params["padding"])
    if set(params["lhs_dilation"]) != {1} or params["batch_group_count"] != 1 or pads.min() < 0:
        raise UnsupportedError("input dilation, batch groups or negative padding")
    input_axes, kernel_axes, output_axes = params["dimension_numbers"]
    output = graph.add_node(
        "Conv",
        graph.add_transpose(x, input_axes),
        graph.add_transpose(kernel, kernel_axes),
        strides=params["window_strides"],
        pads=pads.T.ravel().tolist(),
        dilations=params["rhs_dilation"],
        group=params["feature_group_count"],
    )
    return graph.add_transpose(output, np.argsort(output_axes).tolist())


def _add_reshape(graph: Graph, equation: JaxprEqn, x: str) -> str:
    if equation.primitive.name == "reshape":
        x = graph.add_transpose(x, equation.params["dimensions"] or ())
    return graph.add_reshape(x, get_shape(equation.outvars[0]))


def _add_expand(
    graph: Graph, x: str, sizes_by_axis: dict[int, Dimension], shape: Sequence[Dimension]
) -> str:
    aligned_shape = tuple(sizes_by_axis.get(axis, 1) for axis in range(len(shape)))
    x = graph.add_reshape(x, aligned_shape)
    return x if aligned_shape == shape else graph.add_node("Expand", x, graph.add_shape(shape))


def _add_broadcast(graph: Graph, equation: JaxprEqn, x: str) -> str:
    axes, sizes = equation.params["broadcast_dimensions"], get_shape(equation.invars[0])
    return _add_expand(graph, x, dict(zip(axes, sizes, strict=True)), equation.params["shape"])


def _add_dimension(graph: Graph, size: Dimension) -> str:
    return graph.add_reshape(graph.add_shape([size]), ())


def _add_iota(graph: Graph, equation: JaxprEqn) -> str:
    axis, shape = equation.params["dimension"], equation.params["shape"]
    start, step = graph.add_constant(0), graph.add_constant(1)
    indices = graph.add_node("Range", start, _add_dimension(graph, shape[axis]), step)
    indices = graph.add_cast(indices, equation.params["dtype"])
    return _add_expand(graph, indices, {axis: shape[axis]}, shape)


def _add_slice(graph: Graph, equation: JaxprEqn, x: str) -> str:
    params, shape = equation.params, get_shape(equation.invars[0])
    starts, ends = params["start_indices"], params["limit_indices"]
    ranges = zip(
        starts, ends, range(len(shape)), params["strides"] or [1] * len(shape), strict=True
    )
    # Each is (start, end, axis, step), the order of Slice's inputs.
    cuts = [cut for cut in ranges if cut != (0, shape[cut[2]], cut[2], 1)]
    if not cuts:
        return x
    return graph.add_node("Slice", x, *map(graph.add_shape, zip(*cuts, strict=True)))


def _add_reverse(graph: Graph, equation: JaxprEqn, x: str) -> str:
    for axis in equation.params["dimensions"]:
        cut = (-1, np.iinfo(np.int64).min, axis, -1)
        x = graph.add_node("Slice", x, *(graph.add_constant([value]) for value in cut))
    return x


def _add_pad(graph: Graph, equation: JaxprEqn, x: str, value: str) -> str:
    low, high, interior = zip(*equation.params["padding_config"], strict=True)
    if any(interior):
        raise UnsupportedError("interior padding")
    return graph.add_node("Pad", x, graph.add_shape(low + high), value)


_ARITHMETIC_RULES: dict[str, Rule] = {
    **dict.fromkeys(_ELEMENTWISE, _add_elementwise),
    **dict.fromkeys(_REDUCTIONS, _add_reduction),
    "argmax": functools.partial(_add_arg_reduction, "ArgMax"),
    "argmin": functools.partial(_add_arg_reduction, "ArgMin"),
    "conv_general_dilated": _add_convolution,
    "cumsum": _add_cumsum,
    "dot_general": _add_dot,
    "pad": _add_pad,
    "rem": lambda graph, _, x, y: graph.add_node("Mod", x, y, fmod=1),
    "select_n": _add_select,
}
RULES: dict[str, Rule] = {
    **{name: functools.partial(_add_in_compute_dtype, x) for name, x in _ARITHMETIC_RULES.items()},
    **dict.fromkeys(("and", "or", "xor", "not"), _add_logical),
    "broadcast_in_dim": _add_broadcast,
    "concatenate": lambda graph, eq, *xs: graph.add_node(
        "Concat", *xs, axis=eq.params["dimension"]
    ),
    "convert_element_type": _add_conversion,
    "dim_as_value": lambda graph, eq: graph.add_cast(
        _add_dimension(graph, eq.params["dim"]), get_dtype(eq.outvars[0])
    ),
    "iota": _add_iota,
    "onnx_take": lambda graph, _, x, indices: graph.add_node("Gather", x, indices),
    "reshape": _add_reshape,
    "rev": _add_reverse,
    "round": _add_round,
    "slice": _add_slice,
    "squeeze": _add_reshape,
    "transpose": lambda graph, eq, x: graph.add_transpose(x, eq.params["permutation"]),
}
