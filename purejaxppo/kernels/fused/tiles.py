"""Matrices of 64 rows, spread over the 128 threads of a warpgroup in the tensor cores' layout.

A tile is one thread's float32 part [2, columns / 8, 2]: two rows that are 8 apart, and two
adjacent columns out of every 8. Rounded to float16 it is words [2, columns / 8]. The four threads
that share a row are a quad. A half tile [1, ...] has only the first row, so 32 rows in all.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from purejaxppo.kernels.compiler import intrinsics
from purejaxppo.kernels.compiler.intrinsics import Buffer

TILE_ROWS = 64
BLOCK_COLUMNS = 8
BLOCK_WORDS = TILE_ROWS * BLOCK_COLUMNS // 2
WARPS_PER_WARPGROUP = 4
ONES_WORD = 0x3C003C00


class ThreadPosition(NamedTuple):
    warpgroup: jax.Array
    warp: jax.Array  # in the warpgroup
    quad: jax.Array  # in the warp
    quad_lane: jax.Array

    @property
    def lane(self) -> jax.Array:
        return 4 * self.quad + self.quad_lane

    @property
    def first_row(self) -> jax.Array:
        return 16 * self.warp + self.quad

    @property
    def rows(self) -> jax.Array:
        """The row of each element of a tile, [2, 1, 1]."""
        return self.first_row + np.int32([0, 8])[:, None, None]

    def get_columns(self, block_count: int) -> jax.Array:
        """The column of each element of a tile, [1, block_count, 2]."""
        return 2 * self.quad_lane + get_block_starts(block_count)[None, :, None] + np.int32([0, 1])


def get_thread_position() -> ThreadPosition:
    index = intrinsics.get_thread_index()
    # The fields of the index, as (value of the lowest bit, mask).
    fields = ((128, 1), (32, 3), (4, 7), (1, 3))
    unsigned = index.astype(jnp.uint32)
    return ThreadPosition(*((unsigned // unit & mask).astype(jnp.int32) for unit, mask in fields))


def count_blocks(column_count: int) -> int:
    return -(-column_count // BLOCK_COLUMNS)


def get_block_starts(block_count: int) -> np.ndarray:
    return BLOCK_COLUMNS * np.arange(block_count, dtype=np.int32)


def pad_blocks(words: jax.Array) -> jax.Array:
    """Pad words [R, blocks] with zeros to a multiple of 16 columns, the depth of `wgmma`."""
    return jnp.pad(words, ((0, 0), (0, words.shape[1] % 2)))


def scatter_row(position: ThreadPosition, row: jax.Array) -> jax.Array:
    """Return this thread's columns [R, blocks, 2] of rows [R, n] that its whole quad holds."""
    blocks = jnp.pad(row, ((0, 0), (0, -row.shape[1] % BLOCK_COLUMNS))).reshape(len(row), -1, 4, 2)
    return jax.lax.select_n(position.quad_lane, *jnp.unstack(blocks, axis=2))


def gather_row(position: ThreadPosition, tile: jax.Array, column_count: int) -> jax.Array:
    """Return the first columns [R, column_count] of a tile's rows to every thread of their quad."""
    columns = [
        intrinsics.shuffle(tile[:, index // 8, index % 2], 4 * position.quad + index % 8 // 2)
        for index in range(column_count)
    ]
    return jnp.stack(columns, axis=1)


class SharedMatrix(NamedTuple):
    """A float16 matrix [64, 8 * block_count] in shared memory, as words [blocks, 64 rows, 4]."""

    buffer: Buffer
    start: jax.Array
    block_count: int
    is_transposed: bool = False

    @property
    def T(self) -> "SharedMatrix":
        return self._replace(is_transposed=not self.is_transposed)

    def store(self, position: ThreadPosition, words: jax.Array, first_block: int = 0) -> None:
        index, offsets = self._locate(position, words.shape[1])
        intrinsics.store(self.buffer, index, offsets + first_block * BLOCK_WORDS, words)

    def load(self, position: ThreadPosition) -> jax.Array:
        return intrinsics.load(self.buffer, *self._locate(position, self.block_count))

    def load_right_operand(self) -> jax.Array:
        """Return the words [depth / 8, width / 8] that `mma` takes as its right operand."""
        count = 8 * self.block_count
        words = intrinsics.load_matrices(self.buffer, self.start, count, not self.is_transposed)
        return words.reshape(-1, 8) if self.is_transposed else words.reshape(-1, 8).T

    def _locate(self, position: ThreadPosition, block_count: int) -> tuple[jax.Array, np.ndarray]:
        offsets = np.array([[0], [32]]) + BLOCK_WORDS * np.arange(block_count)
        return self.start + 64 * position.warp + position.lane, offsets


type Operand = jax.Array | SharedMatrix


def multiply(position: ThreadPosition, use_wgmma: bool, left: Operand, right: Operand) -> jax.Array:
    """Return the tile `left @ right`.

    `left` is words, or a transposed matrix of 64 columns. `right` is a matrix, or the result of
    its `load_right_operand`. For `wgmma`, a transposed `right` must be padded with zeros.
    """
    if isinstance(right, SharedMatrix) and use_wgmma:
        columns = BLOCK_COLUMNS * right.block_count
        depth, width = (columns, TILE_ROWS) if right.is_transposed else (TILE_ROWS, columns)
        source = left[:2] if isinstance(left, SharedMatrix) else pad_blocks(left)
        return intrinsics.wgmma(source, right[:2], right.is_transposed, depth, width)
    if isinstance(left, SharedMatrix):
        start = left.start + 2 * BLOCK_WORDS * position.warp
        left = intrinsics.load_matrices(left.buffer, start, 16, transpose=True).reshape(2, 8)
    return intrinsics.mma(
        left, right.load_right_operand() if isinstance(right, SharedMatrix) else right
    )


def reduce_max_magnitudes(
    position: ThreadPosition, buffer: Buffer, arrays: list[jax.Array]
) -> jax.Array:
    """Return each array's largest magnitude over this warpgroup; synchronises the whole block.

    `buffer` is float32 [warpgroups, len(arrays), 4].
    """
    own = jnp.stack([jnp.abs(array).max() for array in arrays])
    # Magnitudes have the order of their bits, and the warp instruction takes only integers.
    maxima = intrinsics.reduce_warp_max(own.view(jnp.uint32)).view(jnp.float32)
    start, offsets = _share_with_block(position, buffer, maxima)
    return intrinsics.load_vectors(buffer, start, offsets, WARPS_PER_WARPGROUP).max(1)


def get_sums_scratch(count: int) -> jax.ShapeDtypeStruct:
    """The buffer of `reduce_sums`, for `count` values."""
    return jax.ShapeDtypeStruct((2, count, WARPS_PER_WARPGROUP), jnp.float32)


def reduce_sums(position: ThreadPosition, buffer: Buffer, values: jax.Array) -> jax.Array:
    """Return the sums [2, n] of `values` [n] over both warpgroups; synchronises the block."""
    for distance in (16, 8, 4, 2, 1):
        values += intrinsics.shuffle(values, position.lane ^ distance)
    _share_with_block(position, buffer, values)
    offsets = WARPS_PER_WARPGROUP * np.arange(2 * len(values)).reshape(2, -1)
    return intrinsics.load_vectors(buffer, 0, offsets, WARPS_PER_WARPGROUP).sum(2)


def _share_with_block(
    position: ThreadPosition, buffer: Buffer, values: jax.Array
) -> tuple[jax.Array, np.ndarray]:
    start = position.warpgroup * (WARPS_PER_WARPGROUP * len(values))
    offsets = WARPS_PER_WARPGROUP * np.arange(len(values))
    intrinsics.store(buffer, start + position.warp, offsets, values)
    intrinsics.synchronize(whole_block=True)
    return start, offsets
