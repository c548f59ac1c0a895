"""Splits a function into the part that XLA computes beforehand and the part for a kernel."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from purejaxppo.kernels.compiler.scalarize import (
    CALL_PRIMITIVES,
    UnsupportedError,
    find_live_equations,
    get_called_jaxpr,
)
from purejaxppo.support.trees import PyTree

type EquationRule = Callable[[JaxprEqn, list[Any]], list[Any]]


def bind_equation(eqn: JaxprEqn, operands: list[Any]) -> list[Any]:
    results = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
    return results if eqn.primitive.multiple_results else [results]


def _evaluate(
    eqns: Sequence[JaxprEqn],
    values: dict[Var, Any],
    outputs: Sequence[Any],
    apply: EquationRule = bind_equation,
) -> list[Any]:
    """Compute `outputs` from `values`, inlining calls and skipping dead equations."""

    def read_var(var: Any) -> Any:
        return var.val if isinstance(var, Literal) else values[var]

    for eqn in find_live_equations(eqns, outputs):
        operands = list(map(read_var, eqn.invars))
        if eqn.primitive.name in CALL_PRIMITIVES:
            results = inline_jaxpr(get_called_jaxpr(eqn), operands, apply)
        else:
            results = apply(eqn, operands)
        values.update(zip(eqn.outvars, results, strict=True))
    return list(map(read_var, outputs))


def inline_jaxpr(
    jaxpr: Jaxpr, operands: Sequence[Any], apply: EquationRule = bind_equation
) -> list[Any]:
    """Evaluate `jaxpr` and the calls in it, with `apply` for every other equation."""
    values = dict(zip(jaxpr.all_invars, [*jaxpr.consts, *operands], strict=True))
    return _evaluate(jaxpr.eqns, values, jaxpr.outvars, apply)


def trace_inlined(function: Callable[..., PyTree], *arguments: PyTree) -> tuple[Jaxpr, PyTree]:
    """Return a jaxpr of `function` that has no nested calls, and the shapes of its results."""
    nested, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
    if nested.effects:
        raise UnsupportedError("it has a side effect, such as jax.debug.print")
    return jax.make_jaxpr(lambda *leaves: inline_jaxpr(nested, leaves))(*nested.in_avals), shapes


def split_function[Early, Late, Result](
    function: Callable[[Early, Late], Result], early: Early, late: Late, hoist: bool = True
) -> tuple[Callable[[Early], list[jax.Array]], Callable[[list[jax.Array], Late], Result]]:
    """Return `(prepare, finish)` such that `function(e, l) == finish(prepare(e), l)`.

    `prepare` does all that depends on `early` but not on `late`, such as drawing random numbers,
    and returns only what `finish` reads. Without `hoist` it only selects among `early`'s arrays.
    The arguments give shapes and types.
    """
    jaxpr, shapes = trace_inlined(function, early, late)
    early_count = len(jax.tree.leaves(early))
    early_inputs, late_inputs = jaxpr.invars[:early_count], jaxpr.invars[early_count:]
    early_vars, late_vars = set(early_inputs), set(late_inputs)
    early_eqns, late_eqns = [], []
    for eqn in find_live_equations(jaxpr.eqns, jaxpr.outvars):
        operands = [var for var in eqn.invars if isinstance(var, Var)]
        if not (hoist and late_vars.isdisjoint(operands)):
            late_vars.update(eqn.outvars)
        elif not early_vars.isdisjoint(operands):
            early_vars.update(eqn.outvars)
        if late_vars.isdisjoint(eqn.outvars):
            early_eqns.append(eqn)
        if early_vars.isdisjoint(eqn.outvars):
            late_eqns.append(eqn)
    read = [*(var for eqn in late_eqns for var in eqn.invars), *jaxpr.outvars]
    boundary = list(dict.fromkeys(v for v in read if isinstance(v, Var) and v in early_vars))
    constants = dict(zip(jaxpr.constvars, jaxpr.consts, strict=True))

    def prepare(early: Early) -> list[jax.Array]:
        values = dict(zip(early_inputs, jax.tree.leaves(early), strict=True))
        return _evaluate(early_eqns, constants | values, boundary)

    def finish(prepared: list[jax.Array], late: Late) -> Result:
        values = dict(
            zip([*boundary, *late_inputs], jax.tree.leaves((prepared, late)), strict=True)
        )
        results = _evaluate(late_eqns, constants | values, jaxpr.outvars)
        return jax.tree.unflatten(jax.tree.structure(shapes), map(jax.numpy.asarray, results))

    return prepare, finish
