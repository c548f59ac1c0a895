"""Digests of traced programs that depend only on what they compute."""

import dataclasses
import enum
import hashlib
from collections.abc import Callable, Iterator, Sequence
from typing import TypedDict

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var
from jax.typing import ArrayLike

from purejaxppo.support.trees import PyTree, flatten_with_names

MAX_STORED_FLOATS = 64  # for each constant; a larger one is projected to this many
# Constants that a program computes, such as jnp.exp(2.0), round differently on each platform.
RELATIVE_TOLERANCE, ABSOLUTE_TOLERANCE = 2e-6, 5e-7

_CALL_PRIMITIVES = {
    *("jit", "closed_call", "remat2"),
    *("custom_jvp_call", "custom_vjp_call", "custom_vmap_call"),
}
_IGNORED_PARAMS = {"name", "precision", "unroll", "weak_type", "sharding", "out_sharding"}


class Program(TypedDict):
    structure: str  # a digest of the operations, shapes, types and exact constants
    constants: list[list[float]]  # the floating-point ones, which compare with a tolerance


@dataclasses.dataclass(eq=False)
class _Node:
    """An operation or a value in the data-flow graph."""

    label: str
    inputs: list["_Node"] = dataclasses.field(default_factory=list)
    constant: list[float] | None = None


def trace_program(function: Callable[..., PyTree], *arguments: PyTree) -> Program:
    """Describe the outputs of `function(*arguments)`, for any values of the arguments.

    Names, nested `jit`s, the order of independent operations and dead code do not count.
    """
    # A new function object, because JAX caches the trace of each.
    jaxpr, shapes = jax.make_jaxpr(lambda *xs: function(*xs), return_shape=True)(*arguments)
    paths = (jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(arguments))
    outputs = _build_graph(jaxpr, [_Node(path) for path in paths])
    nodes = [_Node(repr(list(flatten_with_names(shapes))), outputs)]
    indices = {nodes[0]: 0}
    digest = hashlib.sha256()
    for node in nodes:  # breadth first: the list grows
        for source in node.inputs:
            if indices.setdefault(source, len(nodes)) == len(nodes):
                nodes.append(source)
        digest.update(f"{node.label}{[indices[source] for source in node.inputs]}".encode())
    constants = [node.constant for node in nodes if node.constant]
    return {"structure": digest.hexdigest()[:16], "constants": constants}


def find_changed_constant(saved: Program, given: Program) -> str | None:
    """Describe the first constant that differs between programs of the same structure."""
    for before, after in zip(saved["constants"], given["constants"], strict=True):
        if before == after:
            continue
        # Not the maximum alone: one huge sentinel would hide changes to all other elements.
        magnitudes = np.sort(np.abs(before))
        scale = max(min(magnitudes[-1], 1), magnitudes[(len(before) - 1) // 2])
        if not np.allclose(after, before, RELATIVE_TOLERANCE, ABSOLUTE_TOLERANCE * scale):
            if len(before) > 1:
                return "a constant array has other values"
            return f"a constant was {before[0]} and is now {after[0]}"
    return None


def _build_graph(jaxpr: Jaxpr, arguments: Sequence[_Node]) -> list[_Node]:
    """Return the nodes of the outputs of `jaxpr`."""
    values = dict(zip(jaxpr.invars, arguments, strict=True))
    values.update(zip(jaxpr.constvars, map(_create_constant, jaxpr.consts), strict=True))

    def get_node(atom: Var | Literal) -> _Node:
        return _create_constant(atom.val) if isinstance(atom, Literal) else values[atom]

    for equation in jaxpr.eqns:
        outputs = _add_equation(equation, [get_node(atom) for atom in equation.invars])
        values.update(zip(equation.outvars, outputs, strict=True))
    return [get_node(atom) for atom in jaxpr.outvars]


def _add_equation(equation: JaxprEqn, inputs: list[_Node]) -> list[_Node]:
    name = equation.primitive.name
    if name == "device_put" or (name == "convert_element_type" and _is_promotion(equation)):
        return inputs
    if name in _CALL_PRIMITIVES:
        (body,) = (x for x in equation.params.values() if isinstance(x, Jaxpr))
        return _build_graph(body, inputs)
    params = [
        _Node(key, list(_describe_param(value)))
        for key, value in sorted(equation.params.items())
        if key not in _IGNORED_PARAMS and value is not None
    ]
    operation = _Node(name, inputs + params)
    for atom, source in zip(equation.invars, inputs, strict=True):
        if isinstance(atom.aval, jax.ref.AbstractRef):  # a write has no output to depend on
            source.inputs.append(operation)
    return [
        _Node(f"{index}{_describe_type(output.aval)}", [operation])
        for index, output in enumerate(equation.outvars)
    ]


def _is_promotion(conversion: JaxprEqn) -> bool:
    """Whether it only compensates for a number written as 10, 10.0 or `jnp.float32(10)`."""
    source, target = (x[0].aval.dtype for x in (conversion.invars, conversion.outvars))  # type: ignore[attr-defined]
    return source == target or (jnp.issubdtype(source, jnp.integer) and target == jnp.float32)


def _describe_param(value: object) -> Iterator[_Node]:
    if isinstance(value, Jaxpr):
        arguments = [_Node("argument") for _ in value.invars]
        yield _Node("jaxpr", arguments + _build_graph(value, arguments))
    elif isinstance(value, tuple | list):
        yield _Node("tuple", [node for item in value for node in _describe_param(item)])
    elif isinstance(value, str | int | float | np.generic | np.dtype | enum.Enum):
        yield _Node(str(value))
    else:  # such as a host callback, whose repr has its address
        yield _Node("object")


def _create_constant(value: ArrayLike) -> _Node:
    aval = jax.typeof(value)
    label = _describe_type(aval)
    if jnp.issubdtype(aval.dtype, jax.dtypes.prng_key):
        array = np.asarray(jax.random.key_data(value))
    else:
        array = np.asarray(value, aval.dtype)
    floats = None
    if jnp.issubdtype(array.dtype, jnp.floating):
        flat = array.astype(np.float64).ravel()
        floats = _summarize_floats(np.where(np.isfinite(flat), flat, 0))
        array = np.stack([np.isnan(flat), np.isposinf(flat), np.isneginf(flat)])
    return _Node(label + hashlib.sha256(array.tobytes()).hexdigest(), constant=floats)


def _summarize_floats(values: np.ndarray) -> list[float]:
    """Return `values` [n] or, if there are too many, pseudo-random projections of them."""
    if len(values) > MAX_STORED_FLOATS:
        indices = np.arange(len(values))
        # arcsinh keeps huge elements from hiding the rest.
        weighted = np.arcsinh(values) * np.cos(indices * indices % 1_000_003)
        values = np.bincount(indices % MAX_STORED_FLOATS, weighted)
    return [float(f"{value:.8g}") for value in values]


def _describe_type(aval: object) -> str:
    return f"{getattr(aval, 'dtype', '')}{getattr(aval, 'shape', '')}"
