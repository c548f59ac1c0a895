"""MLIR and PTX for the intrinsics. Each method implements the function of its name."""

import contextlib
import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jax.extend.core import JaxprEqn
from jax.extend.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, nvvm, scf, vector

from purejaxppo.kernels.compiler.arithmetic import emit_operation, emit_ptx, get_type, to_value
from purejaxppo.kernels.compiler.intrinsics import WARP_SIZE, WARPGROUP_SIZE, loop_p
from purejaxppo.kernels.compiler.scalarize import (
    Element,
    Elements,
    evaluate_jaxpr,
    get_aval,
    to_elements,
)

BOOL, INT8, INT32, FLOAT32 = map(np.dtype, ("bool", "int8", "int32", "float32"))
# The distance in bytes between 8 x 8 blocks of a matrix in shared memory.
ROW_BLOCK_STRIDE, COLUMN_BLOCK_STRIDE = 128, 1024
UNREACHED_TRAP = (
    "{ .reg .pred p; .reg .b32 n; mov.u32 n, %nctaid.y; setp.gt.u32 p, n, 1; @p trap; }"
)


class Pointer(NamedTuple):
    """A buffer, while a kernel is being emitted."""

    address: ir.Value
    dtype: np.dtype

    @property
    def element_type(self) -> ir.Type:
        return get_type(INT8 if self.dtype == BOOL else self.dtype)

    def advance(self, index: Element) -> "Pointer":
        dynamic_index = [np.iinfo(np.int32).min]
        address = llvm.getelementptr(
            self.address.type,
            self.address,
            [index if isinstance(index, ir.Value) else to_value(index, INT32)],
            dynamic_index,
            self.element_type,
            llvm.GEPNoWrapFlags.none,
        )
        return self._replace(address=address)

    def to_shared_address(self) -> ir.Value:
        return llvm.ptrtoint(get_type(INT32), self.address)

    def read(self, size: int = 1) -> list[ir.Value]:
        kind = ir.VectorType.get([size], self.element_type)
        loaded = llvm.load(kind, self.address, alignment=size * self.dtype.itemsize)
        values = [vector.extract(loaded, [], [index]) for index in range(size)]
        return [arith.trunci(get_type(BOOL), x) for x in values] if self.dtype == BOOL else values

    def write(self, elements: Elements) -> None:
        values = _to_values(elements, self.dtype)
        if self.dtype == BOOL:
            values = [arith.extui(self.element_type, value) for value in values]
        packed = vector.from_elements(ir.VectorType.get([len(values)], self.element_type), values)
        llvm.store(packed, self.address, alignment=len(values) * self.dtype.itemsize)


def _to_values(elements: Elements | Sequence[Element], dtype: np.dtype = INT32) -> list[ir.Value]:
    flat = elements.ravel() if isinstance(elements, np.ndarray) else elements
    return [to_value(element, dtype) for element in flat]


def _list_registers(first: int, count: int) -> str:
    return "{" + ", ".join(f"${index}" for index in range(first, first + count)) + "}"


def _locate(
    eqn: JaxprEqn, buffer: Pointer, index: Elements, shape: tuple[int, ...]
) -> list[Pointer]:
    bases = np.broadcast_to(to_elements(list(map(buffer.advance, index.flat)), index.shape), shape)
    return list(map(Pointer.advance, bases.flat, eqn.params["offsets"]))


@contextlib.contextmanager
def _branch_on(condition: Element) -> Iterator[None]:
    if condition is True:
        yield
        return
    with ir.InsertionPoint(scf.IfOp(to_value(condition, BOOL)).then_block):
        yield
        scf.yield_([])


class KernelEmitter:
    """Emits a thread's program at the current MLIR insertion point."""

    emit_scalar = staticmethod(emit_operation)

    def __init__(self, block_index: ir.Value, capability: str) -> None:
        self.block_index = block_index
        # The T4 has no `redux`, no packed conversion to float16, and no `mma.sync` of depth 16.
        self.is_turing = capability == "7.5"

    def emit_intrinsic(self, eqn: JaxprEqn, operands: list[Elements]) -> list[Elements]:
        if eqn.primitive is loop_p:
            return self.run_while(eqn, *operands)
        values = getattr(self, eqn.params["name"])(eqn, *operands)
        return [to_elements(values, get_aval(var).shape) for var in eqn.outvars]

    def run_while(self, eqn: JaxprEqn, condition: Elements, *operands: Elements) -> list[Elements]:
        avals = [get_aval(eqn.invars[0]), *(get_aval(var) for var in eqn.outvars)]
        constant_count = len(operands) - len(eqn.outvars)

        def flatten(arrays: Sequence[Elements]) -> list[ir.Value]:
            pairs = zip(arrays, avals, strict=True)
            return [value for array, aval in pairs for value in _to_values(array, aval.dtype)]

        def unflatten(values: Sequence[ir.Value]) -> list[Elements]:
            remaining = iter(values)
            return [to_elements([next(remaining) for _ in range(x.size)], x.shape) for x in avals]

        initial = flatten([condition, *operands[constant_count:]])
        types = [value.type for value in initial]
        loop = scf.WhileOp(types, initial)
        with ir.InsertionPoint(header := loop.before.blocks.append(*types)):
            scf.condition(header.arguments[0], list(header.arguments))
        with ir.InsertionPoint(body := loop.after.blocks.append(*types)):
            inputs = [*operands[:constant_count], *unflatten(body.arguments)[1:]]
            scf.yield_(flatten(evaluate_jaxpr(self, eqn.params["body"], inputs)))
        return unflatten(loop.results)[1:]

    def get_thread_index(self, _: JaxprEqn | None = None) -> list[ir.Value]:
        return [nvvm.ThreadIdXOp(results=[get_type(INT32)]).result]

    def get_block_index(self, _: JaxprEqn) -> list[ir.Value]:
        return [self.block_index]

    def load(self, eqn: JaxprEqn, buffer: Pointer, index: Elements) -> list[ir.Value]:
        *shape, size = get_aval(eqn.outvars[0]).shape
        return [
            x for source in _locate(eqn, buffer, index, tuple(shape)) for x in source.read(size)
        ]

    def store(
        self, eqn: JaxprEqn, buffer: Pointer, index: Elements, values: Elements, mask: Elements
    ) -> None:
        shape = values.shape[:-1]
        vectors, masks = values.reshape(-1, values.shape[-1]), np.broadcast_to(mask, shape).flat
        writes = zip(_locate(eqn, buffer, index, shape), vectors, masks, strict=True)
        # Consecutive writes with one mask share a branch.
        for is_written, group in itertools.groupby(writes, key=operator.itemgetter(2)):
            with _branch_on(is_written):
                for target, elements, _ in group:
                    target.write(elements)

    def synchronize(self, eqn: JaxprEqn) -> None:
        fence = "fence.proxy.async.shared::cta; " if eqn.params["for_wgmma"] else ""
        if eqn.params["whole_block"]:
            emit_ptx(f"{fence}bar.sync 0;", [], [], is_pure=False)
            return
        warpgroup = arith.divui(self.get_thread_index()[0], to_value(WARPGROUP_SIZE, INT32))
        barrier = arith.addi(warpgroup, to_value(1, INT32))
        emit_ptx(f"{fence}bar.sync $0, {WARPGROUP_SIZE};", [], [barrier], is_pure=False)

    def shuffle(self, _: JaxprEqn, values: Elements, lane: Elements) -> list[ir.Value]:
        code = "shfl.sync.idx.b32 $0, $1, $2, 31, -1;"
        return [
            emit_ptx(code, [value.type], [value, *_to_values(lane)], is_pure=False)[0]
            for value in _to_values(values, FLOAT32)
        ]

    def reduce_warp_max(self, _: JaxprEqn, values: Elements) -> list[ir.Value]:
        code = "redux.sync.max.u32 $0, $1, -1;"
        if self.is_turing:
            steps = (
                f"shfl.sync.bfly.b32 other, $0, {distance}, 31, -1; max.u32 $0, $0, other;"
                for distance in (16, 8, 4, 2, 1)
            )
            code = f"{{ .reg .b32 other; mov.b32 $0, $1; {' '.join(steps)} }}"
        return [emit_ptx(code, [x.type], [x], is_pure=False)[0] for x in _to_values(values)]

    def pack_words(self, _: JaxprEqn, values: Elements) -> list[ir.Value]:
        code, word = "cvt.rn.f16x2.f32 $0, $2, $1;", [get_type(INT32)]
        if self.is_turing:
            halves = "cvt.rn.f16.f32 a, $1; cvt.rn.f16.f32 b, $2;"
            code = f"{{ .reg .b16 a, b; {halves} mov.b32 $0, {{a, b}}; }}"
        pairs = (_to_values(pair, FLOAT32) for pair in values.reshape(-1, 2))
        return [emit_ptx(code, word, pair, is_pure=True)[0] for pair in pairs]

    def unpack_words(self, _: JaxprEqn, words: Elements) -> list[ir.Value]:
        code = "{ .reg .b16 a, b; mov.b32 {a, b}, $2; cvt.f32.f16 $0, a; cvt.f32.f16 $1, b; }"
        types = [get_type(FLOAT32)] * 2
        return [
            x for word in _to_values(words) for x in emit_ptx(code, types, [word], is_pure=True)
        ]

    def multiply_words(self, _: JaxprEqn, left: Elements, right: Elements) -> list[ir.Value]:
        pairs = zip(_to_values(left), _to_values(right), strict=True)
        return [emit_ptx("mul.f16x2 $0, $1, $2;", [x[0].type], x, is_pure=True)[0] for x in pairs]

    def load_matrices(self, eqn: JaxprEqn, buffer: Pointer, index: Elements) -> list[ir.Value]:
        lane = arith.remui(self.get_thread_index()[0], to_value(WARP_SIZE, INT32))
        row = buffer.advance(index.item()).advance(arith.muli(lane, to_value(4, INT32)))
        variant = ".trans" if eqn.params["transpose"] else ""
        words = []
        for first in range(0, get_aval(eqn.outvars[0]).size, 4):
            source = f"[$4 + {first * ROW_BLOCK_STRIDE}]"
            code = (
                f"ldmatrix.sync.aligned.m8n8.x4{variant}.shared.b16 {{$0, $1, $2, $3}}, {source};"
            )
            words += emit_ptx(code, [lane.type] * 4, [row.to_shared_address()], is_pure=False)
        return words

    def mma(self, _: JaxprEqn, left: Elements, right: Elements) -> list[ir.Value]:
        rows = np.concatenate([left, np.zeros((2 - len(left), left.shape[1]), object)])
        sums = [_to_values([0.0] * 4, FLOAT32) for _ in range(right.shape[1])]
        block_count = 1 if self.is_turing else 2
        for first in range(0, len(right), block_count):
            blocks = slice(first, first + block_count)
            sums = [
                _emit_mma("f16", rows[:, blocks], right[blocks, column], total)
                for column, total in enumerate(sums)
            ]
        return [x for half in range(len(left)) for total in sums for x in total[2 * half :][:2]]

    def round_to_tf32(self, _: JaxprEqn, values: Elements) -> list[ir.Value]:
        code, word = "cvt.rna.tf32.f32 $0, $1;", [get_type(INT32)]
        return [emit_ptx(code, word, [x], is_pure=True)[0] for x in _to_values(values, FLOAT32)]

    def mma_tf32(
        self, _: JaxprEqn, left: Elements, right: Elements, sums: Elements
    ) -> list[ir.Value]:
        totals = [
            _emit_mma("tf32", left, pair, _to_values(sums[:, column], FLOAT32))
            for column, pair in enumerate(right)
        ]
        return [x for half in range(2) for total in totals for x in total[2 * half :][:2]]

    def end_basic_block(self, _: JaxprEqn) -> None:
        emit_ptx(UNREACHED_TRAP, [], [], is_pure=False)

    def wgmma(
        self, eqn: JaxprEqn, buffer: Pointer, index: Elements, *left: Pointer | Elements
    ) -> list[ir.Value]:
        count, transpose = get_aval(eqn.outvars[0]).size, eqn.params["transpose"]
        operands = [buffer.advance(index.item()).to_shared_address()]
        match left:
            case Pointer() as left_buffer, np.ndarray() as left_index:
                operands.append(left_buffer.advance(left_index.item()).to_shared_address())
            case (np.ndarray() as words,):
                operands += _to_values(words.T)
        lines = ["{ .reg .pred p; .reg .b32 low; .reg .b64 a, b;", "wgmma.fence.sync.aligned;"]
        for step in range(eqn.params["depth"] // 16):
            lines.append(_describe_matrix("b", f"${count}", step, contracts_rows=not transpose))
            if len(left) == 2:
                lines.append(_describe_matrix("a", f"${count + 1}", step, contracts_rows=True))
                factors = "a, b, p, 1, 1, 1"
            else:
                factors = f"{_list_registers(count + 1 + 4 * step, 4)}, b, p, 1, 1"
            lines += [
                f"setp.ne.b32 p, {step}, 0;",  # the first step overwrites the sums
                f"wgmma.mma_async.sync.aligned.m64n{2 * count}k16.f32.f16.f16",
                f"{_list_registers(0, count)}, {factors}, {int(not transpose)};",
            ]
        lines.append("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0; }")
        sums = emit_ptx("\n".join(lines), [get_type(FLOAT32)] * count, operands, is_pure=False)
        return list(to_elements(sums, (count // 4, 2, 2)).swapaxes(0, 1).flat)


def _emit_mma(dtype: str, left: Elements, right: Elements, sums: list[ir.Value]) -> list[ir.Value]:
    """One `mma.sync`, on the registers `left` [2 rows, n], `right` [n] and `sums` [4]."""
    counts = [4, left.size, right.size, 4]
    registers = ", ".join(map(_list_registers, np.cumsum([0, *counts]), counts))
    depth = 8 * len(right) if dtype == "f16" else 8
    code = f"mma.sync.aligned.m16n8k{depth}.row.col.f32.{dtype}.{dtype}.f32 {registers};"
    operands = _to_values(left.T) + _to_values(right) + sums
    return emit_ptx(code, [get_type(FLOAT32)] * 4, operands, is_pure=False)


def _describe_matrix(register: str, address: str, step: int, contracts_rows: bool) -> str:
    """PTX that sets `register` to the unswizzled descriptor of a matrix's 16-deep slice `step`."""
    strides = (ROW_BLOCK_STRIDE, COLUMN_BLOCK_STRIDE)
    depth_stride, outer_stride = (x >> 4 for x in (strides if contracts_rows else strides[::-1]))
    constant = (depth_stride << 16) + 2 * step * depth_stride
    return (
        f"bfe.u32 low, {address}, 4, 14; add.u32 low, low, {constant}; "
        f"mov.b64 {register}, {{low, {outer_stride}}};"
    )
