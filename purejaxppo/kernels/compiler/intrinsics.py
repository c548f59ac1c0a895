"""The operations that a thread has beyond `jax.numpy`: memory, barriers and tensor cores.

A buffer is an input, output or scratch array of `launch_kernel`. It is addressed by flat element
index, and only through these functions. Shapes are those of one thread. A word is a uint32 that
holds two float16 values, the first in its low half.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.typing import ArrayLike, DTypeLike

WARP_SIZE = 32
WARPGROUP_SIZE = 128
APPROXIMATE_SCOPE = "approximate_math"

type Buffer = jax.Array
type StaticOffsets = int | np.ndarray

intrinsic_p = Primitive("kernel_intrinsic")
intrinsic_p.multiple_results = True
intrinsic_p.def_abstract_eval(lambda *_, result_types, **__: list(result_types))

loop_p = Primitive("kernel_loop")
loop_p.multiple_results = True
loop_p.def_abstract_eval(lambda *_, body, **__: [var.aval for var in body.outvars[1:]])

approximate_math = functools.partial(jax.named_scope, APPROXIMATE_SCOPE)
"""Within this context, tanh has 11 exact bits and exp, log, sqrt and division about 22."""


def _bind(
    name: str,
    operands: tuple[ArrayLike, ...],
    shape: tuple[int, ...],
    dtype: DTypeLike,
    **options: Any,
) -> jax.Array:
    result_types = (jax.core.ShapedArray(shape, np.dtype(dtype)),)
    return intrinsic_p.bind(*operands, name=name, result_types=result_types, **options)[0]


def get_thread_index() -> jax.Array:
    return _bind("get_thread_index", (), (), jnp.int32)


def get_block_index() -> jax.Array:
    return _bind("get_block_index", (), (), jnp.int32)


def load(buffer: Buffer, index: ArrayLike, offsets: StaticOffsets = 0) -> jax.Array:
    """Return the elements at `index + offsets`; static offsets cost no instruction."""
    return load_vectors(buffer, index, offsets, 1)[..., 0]


def load_vectors(buffer: Buffer, index: ArrayLike, offsets: StaticOffsets, size: int) -> jax.Array:
    """Return [..., size] elements that start at `index + offsets` [...], a multiple of `size`."""
    index = jnp.asarray(index, jnp.int32)
    shape = np.broadcast_shapes(index.shape, np.shape(offsets))
    offset_list = tuple(np.broadcast_to(offsets, shape).ravel().tolist())
    return _bind("load", (buffer, index), (*shape, size), buffer.dtype, offsets=offset_list)


def store(
    buffer: Buffer,
    index: ArrayLike,
    offsets: StaticOffsets,
    values: jax.Array,
    mask: ArrayLike = True,
) -> None:
    """Write `values` [...] at `index + offsets` where `mask` is true."""
    store_vectors(buffer, index, offsets, values[..., None], mask)


def store_vectors(
    buffer: Buffer,
    index: ArrayLike,
    offsets: StaticOffsets,
    values: jax.Array,
    mask: ArrayLike = True,
) -> None:
    """Write `values` [..., size] from `index + offsets` [...], a multiple of `size`."""
    offset_list = tuple(np.broadcast_to(offsets, values.shape[:-1]).ravel().tolist())
    operands = (buffer, jnp.asarray(index, jnp.int32), values.astype(buffer.dtype), mask)
    intrinsic_p.bind(*operands, name="store", result_types=(), offsets=offset_list)


def synchronize(*, whole_block: bool = False, for_wgmma: bool = False) -> None:
    """Wait for the warpgroup or the block. `for_wgmma` makes earlier stores visible to `wgmma`."""
    intrinsic_p.bind(
        name="synchronize", result_types=(), whole_block=whole_block, for_wgmma=for_wgmma
    )


def shuffle(values: jax.Array, lane: jax.Array) -> jax.Array:
    """Return the float32 `values` of another lane of this warp."""
    return _bind("shuffle", (values, lane), values.shape, jnp.float32)


def reduce_warp_max(values: jax.Array) -> jax.Array:
    """Return the maximum of each of the uint32 `values` over this warp."""
    return _bind("reduce_warp_max", (values,), values.shape, jnp.uint32)


def pack_words(values: jax.Array) -> jax.Array:
    """Round float32 [..., 2] to words [...]."""
    return _bind("pack_words", (values,), values.shape[:-1], jnp.uint32)


def unpack_words(words: jax.Array) -> jax.Array:
    """Widen words [...] to float32 [..., 2]."""
    return _bind("unpack_words", (words,), (*words.shape, 2), jnp.float32)


def multiply_words(left: jax.Array, right: jax.Array) -> jax.Array:
    return _bind("multiply_words", (left, right), left.shape, jnp.uint32)


def load_matrices(buffer: Buffer, index: jax.Array, count: int, transpose: bool) -> jax.Array:
    """PTX `ldmatrix`: words [count] of consecutive 8 x 8 matrices; `count` is a multiple of 4."""
    return _bind("load_matrices", (buffer, index), (count,), jnp.uint32, transpose=transpose)


def mma(left: jax.Array, right: jax.Array) -> jax.Array:
    """PTX `mma.sync`: words [R, K / 8] times words [K / 8, N / 8] gives float32 [R, N / 8, 2].

    A warp multiplies 8 * R rows, where R is 1 or 2.
    """
    return _bind("mma", (left, right), (len(left), right.shape[1], 2), jnp.float32)


def round_to_tf32(values: jax.Array) -> jax.Array:
    """Return the bits of the nearest TF32 values. The tensor cores would truncate, with a bias."""
    return _bind("round_to_tf32", (values,), values.shape, jnp.uint32)


def mma_tf32(left: jax.Array, right: jax.Array, sums: jax.Array) -> jax.Array:
    """PTX `mma.sync`: add a warp's [16, 8] times [8, N] to the float32 `sums` [2, N / 8, 2].

    The factors are TF32 bits. Lane 4 * g + t has two of the 8 terms of each sum: `left` [2, 2]
    for the rows g and g + 8, and `right` [N / 8, 2] for column g of every 8.
    """
    return _bind("mma_tf32", (left, right, sums), sums.shape, jnp.float32)


def end_basic_block() -> None:
    """Keep `ptxas` from scheduling across this point; it needs minutes for a whole wide network."""
    intrinsic_p.bind(name="end_basic_block", result_types=())


def wgmma(
    left: jax.Array | tuple[Buffer, jax.Array],
    right: tuple[Buffer, jax.Array],
    transpose_right: bool,
    depth: int,
    width: int,
) -> jax.Array:
    """PTX `wgmma`: a warpgroup's [64, depth] times [depth, width], as float32 [2, width / 8, 2].

    A pair is a buffer and the index of a matrix in it, stored as [columns / 8, 64 rows, 4 words].
    `left` is words [2, depth / 8], or a matrix that is read transposed.
    """
    operands = (*right, *left) if isinstance(left, tuple) else (*right, left)
    shape = (2, width // 8, 2)
    return _bind("wgmma", operands, shape, jnp.float32, transpose=transpose_right, depth=depth)


def run_while[T](condition: Callable[[T], jax.Array], body: Callable[[T], T], carry: T) -> T:
    """`lax.while_loop` for bodies that use intrinsics.

    All threads that share a barrier, a shuffle or a product must agree on `condition`.
    """

    def run_iteration(carry: T) -> tuple[jax.Array, T]:
        carry = body(carry)
        return condition(carry), carry

    carry = jax.tree.map(jnp.asarray, carry)
    leaves, structure = jax.tree.flatten(carry)
    traced = jax.make_jaxpr(run_iteration)(carry)
    results = loop_p.bind(condition(carry), *traced.consts, *leaves, body=traced.with_consts([]))
    return jax.tree.unflatten(structure, results)


def run_loop[T](count: ArrayLike, body: Callable[[jax.Array, T], T], carry: T) -> T:
    """`lax.fori_loop` from 0 to `count`, for bodies that use intrinsics."""
    return run_while(
        lambda state: state[0] < count,
        lambda state: (state[0] + 1, body(*state)),
        (jnp.int32(0), carry),
    )[1]
