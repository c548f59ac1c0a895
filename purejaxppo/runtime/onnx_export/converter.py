"""Walks a jaxpr: computes what does not depend on the inputs, and converts the rest."""

import functools
from collections.abc import Callable, Sequence

import jax
from jax.extend import source_info_util
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params
from jax.typing import ArrayLike

from purejaxppo.runtime.onnx_export.decompositions import DECOMPOSITIONS
from purejaxppo.runtime.onnx_export.dtypes import UnsupportedError
from purejaxppo.runtime.onnx_export.graph import Graph, ShapesByName
from purejaxppo.runtime.onnx_export.operators import RULES, get_dtype, get_shape

_CALLS = ("jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "remat2", "checkpoint")

type Value = str | ArrayLike
"""The name of a tensor in the graph, or a constant that is not in it yet."""


def convert_to_onnx(
    function: Callable[..., object], inputs: ShapesByName, output_names: Sequence[str]
) -> bytes:
    """Return `function(*inputs.values())` as a serialized ONNX model.

    Args:
        function: Maps arrays to an array or a tuple of them.
        inputs: Shapes whose first axis, and no other, is one symbolic dimension.
        output_names: One for each result of `function`.

    Raises:
        ValueError: If a result depends on a primitive that is not converted.
    """
    graph, jaxpr = Graph(inputs), jax.make_jaxpr(function)(*inputs.values())
    outputs = dict(zip(output_names, map(_get_type, jaxpr.outvars), strict=True))
    try:
        values = _convert_jaxpr(graph, jaxpr, list(inputs))
        return graph.serialize(outputs, _add_constants(graph, values, jaxpr.outvars))
    except UnsupportedError as error:
        raise ValueError(
            f"cannot export to ONNX, because the policy uses {error}. Rewrite that operation, "
            "or export to a .jaxexport file"
        ) from None


def _convert_jaxpr(graph: Graph, jaxpr: Jaxpr, arguments: Sequence[Value]) -> list[Value]:
    variables = (*jaxpr.constvars, *jaxpr.invars)
    values: dict[Var, Value] = dict(zip(variables, (*jaxpr.consts, *arguments), strict=True))

    def get_value(atom: Var | Literal) -> Value:
        return atom.val if isinstance(atom, Literal) else values[atom]

    for equation in _list_live_equations(jaxpr):
        results = _convert_equation(graph, equation, list(map(get_value, equation.invars)))
        values.update(zip(equation.outvars, results, strict=True))
    return list(map(get_value, jaxpr.outvars))


def _convert_equation(graph: Graph, equation: JaxprEqn, operands: list[Value]) -> list[Value]:
    primitive, name = equation.primitive, equation.primitive.name
    if name in _CALLS:
        return _convert_jaxpr(graph, next(iter(jaxprs_in_params(equation.params))), operands)
    sizes = [size for output in equation.outvars for size in get_shape(output)]
    is_dynamic = name == "dim_as_value" or any(map(jax.export.is_symbolic_dim, sizes))
    if not (is_dynamic or equation.effects or any(isinstance(x, str) for x in operands)):
        result = primitive.bind(*operands, **equation.params)
        return result if primitive.multiple_results else [result]
    try:
        if name in RULES:
            tensors = _add_constants(graph, operands, equation.invars)
            return [RULES[name](graph, equation, *tensors)]
        if name not in DECOMPOSITIONS:
            raise UnsupportedError
        decomposition = functools.partial(DECOMPOSITIONS[name], equation.params)
        jaxpr = jax.make_jaxpr(decomposition)(*map(_get_type, equation.invars))
    except UnsupportedError as error:
        use = f" with {error}" if error.args else ""
        location = source_info_util.summarize(equation.source_info)
        raise UnsupportedError(f"JAX's {name}{use}, at {location}") from None
    return _convert_jaxpr(graph, jaxpr, operands)


def _list_live_equations(jaxpr: Jaxpr) -> list[JaxprEqn]:
    """Drop those that no output needs, such as an NNX module's initialisers."""
    live = {atom for atom in jaxpr.outvars if isinstance(atom, Var)}
    equations = []
    for equation in reversed(jaxpr.eqns):
        if not live.isdisjoint(equation.outvars):
            equations.append(equation)
            live.update(atom for atom in equation.invars if isinstance(atom, Var))
    return equations[::-1]


def _add_constants(
    graph: Graph, values: Sequence[Value], atoms: Sequence[Var | Literal]
) -> list[str]:
    return [
        value if isinstance(value, str) else graph.add_constant(value, get_dtype(atom))
        for value, atom in zip(values, atoms, strict=True)
    ]


def _get_type(atom: Var | Literal) -> jax.ShapeDtypeStruct:
    is_weak = getattr(atom.aval, "weak_type", False)
    return jax.ShapeDtypeStruct(get_shape(atom), get_dtype(atom), weak_type=is_weak)
