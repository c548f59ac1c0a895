"""`launch_kernel`: runs a thread's program on a grid, as a JAX primitive that `vmap` supports."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax._src import dispatch
from jax.experimental.mosaic import gpu as mgpu
from jax.extend.core import Jaxpr, JaxprEqn, Primitive
from jax.extend.mlir import ir
from jax.interpreters import batching, mlir
from jaxlib.mlir.dialects import arith, llvm, nvvm

from purejaxppo.kernels.compiler.arithmetic import (
    DTYPES,
    check_supported,
    declare_library_functions,
    get_type,
    to_value,
)
from purejaxppo.kernels.compiler.codegen import INT32, KernelEmitter, Pointer
from purejaxppo.kernels.compiler.intrinsics import WARPGROUP_SIZE
from purejaxppo.kernels.compiler.partitioning import VmapAxis, partition_runs
from purejaxppo.kernels.compiler.scalarize import (
    Element,
    Elements,
    UnsupportedError,
    evaluate_jaxpr,
    get_aval,
    to_elements,
)
from purejaxppo.support.trees import PyTree

MAX_OPERATION_COUNT = 4000
GLOBAL_ADDRESS_SPACE = 1


@dataclasses.dataclass(frozen=True, eq=False)
class Kernel:
    """`program` takes its constants, then the input, output and scratch buffers."""

    name: str
    program: Jaxpr
    constants: tuple[np.ndarray | None, ...]  # None for one that is an operand
    outputs: tuple[jax.ShapeDtypeStruct, ...]
    scratch: tuple[jax.ShapeDtypeStruct, ...]
    block_count: int
    thread_count: int


kernel_p = Primitive("fused_kernel")
kernel_p.multiple_results = True


def launch_kernel(
    body: Callable[[PyTree, PyTree, PyTree], None],
    inputs: PyTree,
    outputs: PyTree,
    scratch: PyTree = (),
    block_count: int = 1,
    thread_count: int = WARPGROUP_SIZE,
) -> PyTree:
    """Run `body(inputs, outputs, scratch)` in every thread, with each array as a buffer.

    Args:
        body: The program of one thread. Small arrays that it closes over are ordinary values.
        inputs: Arrays in device memory.
        outputs: Shapes of the results; `body` must write every element.
        scratch: Shapes of the block's buffers in shared memory.
        block_count: Blocks in the grid. They cannot wait for each other.
        thread_count: Threads in a block, a multiple of 128.

    Returns:
        Arrays with the structure of `outputs`.
    """
    shapes = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), (inputs, outputs, scratch)
    )
    traced = jax.make_jaxpr(body)(*shapes)
    is_operand = [isinstance(x, jax.core.Tracer) for x in traced.consts]
    kernel = Kernel(
        body.__name__,
        traced.with_consts([]),
        tuple(None if is_operand[i] else np.asarray(x) for i, x in enumerate(traced.consts)),
        tuple(jax.tree.leaves(shapes[1])),
        tuple(jax.tree.leaves(shapes[2])),
        block_count,
        thread_count,
    )
    operands = [x for i, x in enumerate(traced.consts) if is_operand[i]] + jax.tree.leaves(inputs)
    results = kernel_p.bind(*operands, kernel=kernel, vmap_axes=())
    return jax.tree.unflatten(jax.tree.structure(outputs), results)


class _OperationCounter:
    def __init__(self) -> None:
        self.count = 0

    def emit_scalar(
        self, name: str, eqn: JaxprEqn, approximate: bool, *operands: Element
    ) -> Element:
        check_supported(name, eqn)
        self.add_operations(1)
        return 0

    def add_operations(self, count: int) -> None:
        self.count += count
        if self.count > MAX_OPERATION_COUNT:
            raise UnsupportedError(f"it takes more than {MAX_OPERATION_COUNT} scalar operations")

    def emit_intrinsic(self, eqn: JaxprEqn, operands: list[Elements]) -> list[Elements]:
        raise UnsupportedError("it uses a kernel intrinsic")


def check_compilable(function: Callable[..., PyTree], *arguments: PyTree) -> None:
    """Raise `UnsupportedError` unless a thread can evaluate `function(*arguments)` in registers."""
    traced = jax.make_jaxpr(function)(*arguments).with_consts([])
    counter, avals = _OperationCounter(), traced.in_avals
    for aval in (*avals, *traced.out_avals):
        if aval.dtype not in DTYPES:
            raise UnsupportedError(f"it reads or returns an array of type {aval.dtype}")
        counter.add_operations(aval.size)
    evaluate_jaxpr(counter, traced, [np.zeros(aval.shape, object) for aval in avals])


@kernel_p.def_abstract_eval
def _get_result_types(*_: Any, kernel: Kernel, vmap_axes: Sequence[VmapAxis]) -> list[Any]:
    batch_shape = [size for size, _ in vmap_axes]
    return [jax.core.ShapedArray((*batch_shape, *x.shape), x.dtype) for x in kernel.outputs]


@kernel_p.def_impl
def _launch_eagerly(*operands: jax.Array, **params: Any) -> list[jax.Array]:
    with jax.disable_jit(False):
        return jax.jit(lambda: kernel_p.bind(*operands, **params))()


def _add_vmap_axis(
    operands: Sequence[jax.Array],
    axes: Sequence[int | None],
    kernel: Kernel,
    vmap_axes: Sequence[VmapAxis],
) -> tuple[list[jax.Array], list[int]]:
    pairs = list(zip(operands, axes, strict=True))
    size = next(x.shape[axis] for x, axis in pairs if axis is not None)
    operands = [x if axis is None else jax.numpy.moveaxis(x, axis, 0) for x, axis in pairs]
    vmap_axes = ((size, tuple(axis is not None for axis in axes)), *vmap_axes)
    results = kernel_p.bind(*operands, kernel=kernel, vmap_axes=vmap_axes)
    return results, [0] * len(results)


def _emit_kernel(
    kernel: Kernel,
    vmap_axes: Sequence[VmapAxis],
    shapes: Sequence[Any],
    refs: Sequence[ir.Value],
    scratch: ir.Value,
) -> None:
    """Emit the program; `shapes` and `refs` are the operands' and then the results'."""
    remaining = nvvm.BlockIdXOp(results=[get_type(INT32)]).result
    indices = []
    for size in (kernel.block_count, *(size for size, _ in reversed(vmap_axes))):
        indices.append(arith.remui(remaining, to_value(size, INT32)))
        remaining = arith.divui(remaining, to_value(size, INT32))
    block_index, *run_indices = indices
    int64 = np.dtype("int64")
    pointers = []
    for position, (ref, shape) in enumerate(zip(refs, shapes, strict=True)):
        address = mgpu.utils.memref_ptr(ref)
        pointer = Pointer(
            llvm.addrspacecast(llvm.PointerType.get(GLOBAL_ADDRESS_SPACE), address), shape.dtype
        )
        stride = shape.size
        for index, (size, is_batched) in zip(reversed(run_indices), vmap_axes, strict=True):
            if position >= len(is_batched) or is_batched[position]:
                stride //= size
                pointer = pointer.advance(
                    arith.muli(arith.extui(get_type(int64), index), to_value(stride, int64))
                )
        pointers.append(pointer)
    arguments: list[Any] = []
    for constant, var in zip(kernel.constants, kernel.program.invars, strict=False):
        if constant is None:
            pointer = pointers.pop(0)
            values = [pointer.advance(index).read()[0] for index in range(get_aval(var).size)]
            arguments.append(to_elements(values, get_aval(var).shape))
        else:
            arguments.append(constant.astype(object))
    shared = Pointer(mgpu.utils.memref_ptr(scratch), INT32)
    for shape, offset in zip(kernel.scratch, _get_scratch_offsets(kernel.scratch), strict=False):
        pointers.append(shared.advance(offset)._replace(dtype=shape.dtype))
    evaluate_jaxpr(
        KernelEmitter(block_index, get_capability()), kernel.program, arguments + pointers
    )


def get_capability() -> str:
    """Return the compute capability for which Mosaic GPU is building the current module."""
    architecture = mgpu.utils.get_arch()
    return f"{architecture.major}.{architecture.minor}"


def _get_scratch_offsets(scratch: Sequence[jax.ShapeDtypeStruct]) -> list[int]:
    """Each buffer's start in 32-bit words, aligned to 128 bytes, and then the total size."""
    return np.cumsum([0, *(32 * math.ceil(x.size / 32) for x in scratch)]).tolist()


def count_scratch_bytes(scratch: PyTree) -> int:
    return 4 * _get_scratch_offsets(jax.tree.leaves(scratch))[-1]


def _call_mosaic(*operands: jax.Array, kernel: Kernel, vmap_axes: Sequence[VmapAxis]) -> Any:
    inputs = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in operands]
    results = _get_result_types(kernel=kernel, vmap_axes=vmap_axes)
    outputs = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in results]

    def emit_body(context: mgpu.LaunchContext, *refs: ir.Value) -> None:
        declare_library_functions(context.module)
        _emit_kernel(kernel, vmap_axes, inputs + outputs, refs[:-1], refs[-1])

    return mgpu.as_gpu_kernel(
        emit_body,
        grid=(kernel.block_count * math.prod(size for size, _ in vmap_axes), 1, 1),
        block=(kernel.thread_count, 1, 1),
        in_shape=inputs,
        out_shape=outputs,
        smem_scratch_shape=jax.ShapeDtypeStruct((count_scratch_bytes(kernel.scratch) // 4,), INT32),
        kernel_name=kernel.name,
    )(*operands)


def register_lowering(launch: Callable[..., Sequence[jax.Array]], platform: str) -> None:
    """Have `launch(*operands, kernel=, vmap_axes=)` run each device's share of a kernel."""

    def lower(*operands: jax.Array, kernel: Kernel, vmap_axes: Sequence[VmapAxis]) -> Any:
        ranks = [x.ndim for x in kernel.outputs]
        whole, bind = (functools.partial(x, kernel=kernel) for x in (launch, kernel_p.bind))
        return partition_runs(whole, bind, operands, vmap_axes, ranks)

    mlir.register_lowering(kernel_p, mlir.lower_fun(lower, multiple_results=True), platform)


batching.primitive_batchers[kernel_p] = _add_vmap_axis
register_lowering(_call_mosaic, "cuda")
# `custom_partitioning` needs this of a primitive that lowers to it, and JAX has no public name.
dispatch.prim_requires_devices_during_lowering.add(kernel_p)
