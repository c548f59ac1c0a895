"""The forward pass of one tower on a warp's 16 samples, with no shared memory or barrier.

The weights are read from the cache. Arrays are tiles [2, columns / 8, 2].
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from purejaxppo.kernels.compiler import intrinsics
from purejaxppo.kernels.compiler.intrinsics import WARP_SIZE, Buffer
from purejaxppo.kernels.fused.tiles import BLOCK_COLUMNS, ThreadPosition
from purejaxppo.kernels.wide.layout import GROUP_COLUMNS, WideLayout


class Tower(NamedTuple):
    layout: WideLayout
    weights: Buffer  # from `WideLayout.gather_weights`
    tower_index: jax.Array | int
    position: ThreadPosition

    def run_forward(
        self, inputs: Buffer, rows: jax.Array, activate: Callable[[int, jax.Array], jax.Array]
    ) -> jax.Array:
        """Return this tower's term of the head, for the `rows` [2, 1] of `inputs`.

        `inputs` is float32 or words. `activate(depth, x)` applies a hidden layer's activation.
        """
        layout = self.layout

        def add_chunk(chunk: jax.Array, sums: jax.Array) -> jax.Array:
            first_column = chunk * layout.chunk_columns
            left = self._load_inputs(inputs, rows, first_column)
            start = layout.offsets["kernel", 0] + first_column * layout.widths[0]
            # All loads come before the products, so that they share one memory latency.
            blocks = range(left.shape[1])
            rights = [self._load_fragments(start, block, layout.widths[0]) for block in blocks]
            for block, right in enumerate(rights):
                sums = intrinsics.mma_tf32(left[:, block], right, sums)
            return sums

        chunk_count = layout.input_width // layout.chunk_columns
        x = intrinsics.run_loop(chunk_count, add_chunk, self._load_bias(0))
        for depth in range(1, len(layout.widths)):
            x = activate(depth - 1, x)
            x = self._multiply(x, layout.offsets["kernel", depth], self._load_bias(depth))
        return x

    def multiply_transposed(self, cotangent: jax.Array, depth: int) -> jax.Array:
        """Return the cotangent of the input of layer `depth`, given that of its output."""
        zeros = jnp.zeros((2, self.layout.widths[depth - 1] // BLOCK_COLUMNS, 2), jnp.float32)
        return self._multiply(cotangent, self.layout.offsets["transposed", depth], zeros)

    def _multiply(self, x: jax.Array, start: int, sums: jax.Array) -> jax.Array:
        intrinsics.end_basic_block()
        for block, left in enumerate(jnp.unstack(x, axis=1)):
            right = self._load_fragments(start, block, BLOCK_COLUMNS * sums.shape[1])
            sums = intrinsics.mma_tf32(intrinsics.round_to_tf32(left), right, sums)
        return sums

    def _load_inputs(self, inputs: Buffer, rows: jax.Array, first_column: jax.Array) -> jax.Array:
        """Return one chunk as TF32 bits. This thread has 8 adjacent columns of each group."""
        column = first_column + BLOCK_COLUMNS * self.position.quad_lane
        groups = np.arange(0, self.layout.chunk_columns, GROUP_COLUMNS)
        if inputs.dtype == jnp.uint32:  # float16 values are exact in TF32
            words = intrinsics.load_vectors(
                inputs, rows * inputs.shape[-1] + column // 2, groups // 2, 4
            )
            return intrinsics.unpack_words(words).view(jnp.uint32).reshape(2, -1, 2)
        offsets = (groups[:, None] + [0, 4]).ravel()
        values = intrinsics.load_vectors(inputs, rows * inputs.shape[-1] + column, offsets, 4)
        return intrinsics.round_to_tf32(values).reshape(2, -1, 2)

    def _load_fragments(self, start: jax.Array | int, block: int, width: int) -> jax.Array:
        """Return [width / 8, 2] TF32 bits, of 8 rows of the kernel at `start`."""
        offsets = np.arange(0, BLOCK_COLUMNS * width, 4 * WARP_SIZE) + block * BLOCK_COLUMNS * width
        index = self.tower_index * self.layout.tower_size + start + 4 * self.position.lane
        return (
            intrinsics.load_vectors(self.weights, index, offsets, 4).view(jnp.uint32).reshape(-1, 2)
        )

    def _load_bias(self, depth: int) -> jax.Array:
        layout = self.layout
        offsets = layout.offsets["bias", depth] + np.arange(0, layout.widths[depth], BLOCK_COLUMNS)
        index = self.tower_index * layout.tower_size + 2 * self.position.quad_lane
        return jnp.stack([intrinsics.load_vectors(self.weights, index, offsets, 2)] * 2)


def select_own_row(position: ThreadPosition, pair: jax.Array) -> jax.Array:
    """Of a quad's two rows [2, ...], two threads take the first and two the second."""
    return jnp.where(position.quad_lane >= 2, pair[1], pair[0])
