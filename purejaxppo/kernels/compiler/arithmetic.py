"""MLIR for one element of each elementwise primitive."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn
from jax.extend.mlir import ir
from jaxlib.mlir.dialects import arith, llvm
from jaxlib.mlir.dialects import math as math_dialect

from purejaxppo.kernels.compiler.scalarize import (
    MATH_PRIMITIVES,
    Element,
    UnsupportedError,
    get_aval,
)

_INTEGER_DTYPES = ("int8", "int16", "int32", "uint8", "uint16", "uint32")
DTYPES = set(map(np.dtype, ("bool", "float32", *_INTEGER_DTYPES)))

_FMOD = "__nv_fmodf"  # Mosaic GPU has no lowering for arith.remf
_CONTRACTIBLE = {"add": arith.addf, "sub": arith.subf, "mul": arith.mulf}
_FLOAT_OPERATIONS: dict[str, Callable[..., ir.Value]] = {
    **{name: getattr(math_dialect, name) for name in MATH_PRIMITIVES},
    "div": arith.divf,
    "rem": lambda x, y: llvm.call(x.type, [x, y], [], [], callee=_FMOD),
    "max": arith.maximumf,
    "min": arith.minimumf,
    "neg": arith.negf,
    "abs": math_dialect.absf,
    "pow": math_dialect.powf,
}
# The operation on signed integers, and on unsigned integers and booleans.
_INTEGER_OPERATIONS: dict[str, tuple[Callable[..., ir.Value], ...]] = {
    "add": (arith.addi,) * 2,
    "sub": (arith.subi,) * 2,
    "mul": (arith.muli,) * 2,
    "div": (arith.divsi, arith.divui),
    "rem": (arith.remsi, arith.remui),
    "max": (arith.maxsi, arith.maxui),
    "min": (arith.minsi, arith.minui),
    "and": (arith.andi,) * 2,
    "or": (arith.ori,) * 2,
    "xor": (arith.xori,) * 2,
    "neg": (lambda x: arith.subi(arith.constant(x.type, 0), x),) * 2,
    "abs": (math_dialect.absi,) * 2,
}
_COMPARISONS = {"eq": "OEQ", "ne": "UNE", "lt": "OLT", "le": "OLE", "gt": "OGT", "ge": "OGE"}
_ANY_TYPE = {"select_n", "convert_element_type", "bitcast_convert_type", *_COMPARISONS}


def check_supported(name: str, eqn: JaxprEqn) -> None:
    """Raise `UnsupportedError` unless `emit_operation` can apply `name` to the types of `eqn`."""
    dtypes = [get_aval(var).dtype for var in (*eqn.invars, *eqn.outvars)]
    if unsupported := [dtype for dtype in dtypes if dtype not in DTYPES]:
        raise UnsupportedError(f"it applies the primitive {name} to {unsupported[0]}")
    if name == "bitcast_convert_type" and dtypes[0].itemsize != dtypes[1].itemsize:
        raise UnsupportedError(f"it reinterprets {dtypes[0]} as {dtypes[1]}")
    names = {*_FLOAT_OPERATIONS, *_CONTRACTIBLE, "round"}
    if name not in {*(names if dtypes[0].kind == "f" else _INTEGER_OPERATIONS), *_ANY_TYPE}:
        raise UnsupportedError(f"it applies the primitive {name} to {dtypes[0]}")


def declare_library_functions(module: ir.Module) -> None:
    with ir.InsertionPoint.at_block_begin(module.body):
        llvm.LLVMFuncOp(_FMOD, ir.TypeAttr.get(ir.Type.parse("!llvm.func<f32 (f32, f32)>")))


def get_type(dtype: np.dtype) -> ir.Type:
    if dtype.kind == "f":
        return ir.F32Type.get()
    return ir.IntegerType.get_signless(1 if dtype.kind == "b" else 8 * dtype.itemsize)


def to_value(element: Element, dtype: np.dtype) -> ir.Value:
    if isinstance(element, ir.Value):
        return element
    return arith.constant(get_type(dtype), float(element) if dtype.kind == "f" else int(element))


def emit_ptx(
    code: str, results: Sequence[ir.Type], operands: Sequence[ir.Value], *, is_pure: bool
) -> list[ir.Value]:
    """Emit inline PTX, in which $0, $1 and so on are the results and then the operands."""
    letters = {"f32": "f", "i32": "r"}
    constraints = [f"={letters[str(result)]}" for result in results]
    constraints += [letters[str(operand.type)] for operand in operands]
    constraints += [] if is_pure else ["~{memory}"]
    result_type: ir.Type | None = llvm.StructType.get_literal(list(results)) if results else None
    if len(results) == 1:
        result_type = results[0]
    joined = ",".join(constraints)
    result = llvm.inline_asm(
        result_type, list(operands), code, joined, has_side_effects=not is_pure
    )
    if len(results) == 1:
        return [result]
    return [llvm.extractvalue(kind, result, [index]) for index, kind in enumerate(results)]


def emit_operation(name: str, eqn: JaxprEqn, approximate: bool, *elements: Element) -> ir.Value:
    """Apply the primitive `name`; a reduction's `eqn` has one operand for both `elements`."""
    dtypes = [get_aval(var).dtype for var in eqn.invars]
    operands = list(map(to_value, elements, dtypes * len(elements)))
    dtype, result_dtype = dtypes[0], get_aval(eqn.outvars[0]).dtype
    if name == "select_n":
        return arith.select(operands[0], operands[2], operands[1])
    if name == "convert_element_type":
        return _emit_conversion(operands[0], dtype, result_dtype)
    if name == "bitcast_convert_type":
        return arith.bitcast(get_type(result_dtype), operands[0])
    if name in _COMPARISONS:
        return _emit_comparison(name, dtype, *operands)
    if dtype.kind != "f":
        return _INTEGER_OPERATIONS[name][dtype.kind != "i"](*operands)
    if name in _CONTRACTIBLE:
        return _CONTRACTIBLE[name](*operands, fastmath=arith.FastMathFlags.contract)
    if name == "round":
        to_even = eqn.params["rounding_method"] == lax.RoundingMethod.TO_NEAREST_EVEN
        return (math_dialect.roundeven if to_even else math_dialect.round)(*operands)
    if name == "pow":
        operands[1] = _emit_conversion(operands[1], dtypes[1], dtype)
    if approximate and name in _APPROXIMATIONS:
        return _APPROXIMATIONS[name](*operands)
    return _FLOAT_OPERATIONS[name](*operands)


def _emit_comparison(name: str, dtype: np.dtype, left: ir.Value, right: ir.Value) -> ir.Value:
    if dtype.kind == "f":
        return arith.cmpf(arith.CmpFPredicate[_COMPARISONS[name]], left, right)
    prefix = "" if name in ("eq", "ne") else "s" if dtype.kind == "i" else "u"
    return arith.cmpi(arith.CmpIPredicate[prefix + name], left, right)


def _emit_conversion(value: ir.Value, source: np.dtype, target: np.dtype) -> ir.Value:
    target_type = get_type(target)
    if target.kind == "b":
        return _emit_comparison("ne", source, value, to_value(0, source))
    if value.type == target_type:
        return value
    if target.kind == "f":
        return (arith.sitofp if source.kind == "i" else arith.uitofp)(target_type, value)
    if source.kind == "f":  # saturating, as in XLA
        intrinsic = f"llvm.fpto{'si' if target.kind == 'i' else 'ui'}.sat"
        return llvm.call_intrinsic(target_type, intrinsic, [value], [], [])
    if target.itemsize < source.itemsize:
        return arith.trunci(target_type, value)
    return (arith.extsi if source.kind == "i" else arith.extui)(target_type, value)


def _approximate(instruction: str, x: ir.Value) -> ir.Value:
    return emit_ptx(f"{instruction}.f32 $0, $1;", [x.type], [x], is_pure=True)[0]


def _multiply(x: ir.Value, factor: Element) -> ir.Value:
    factor = to_value(factor, np.dtype("float32"))
    return arith.mulf(x, factor, fastmath=arith.FastMathFlags.contract)


_APPROXIMATIONS: dict[str, Callable[..., ir.Value]] = {
    "tanh": lambda x: _approximate("tanh.approx", x),
    "sqrt": lambda x: _approximate("sqrt.approx.ftz", x),
    "div": lambda x, y: _multiply(x, _approximate("rcp.approx.ftz", y)),
    "exp": lambda x: _approximate("ex2.approx.ftz", _multiply(x, math.log2(math.e))),
    "log": lambda x: _multiply(_approximate("lg2.approx.ftz", x), math.log(2)),
}
