"""One kernel from the first layer's products, through the loss, to every layer's cotangent.

A warp takes 16 samples through all towers in its registers, with no shared memory or barrier. It
reads the weights from the cache.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from purejaxppo.kernels.compiler import intrinsics
from purejaxppo.kernels.compiler.intrinsics import Buffer
from purejaxppo.kernels.compiler.launch import launch_kernel
from purejaxppo.kernels.fused import tiles
from purejaxppo.kernels.fused.loss import SampleLoss
from purejaxppo.kernels.fused.records import load_record
from purejaxppo.kernels.fused.tiles import BLOCK_COLUMNS, TILE_ROWS, WARPS_PER_WARPGROUP
from purejaxppo.kernels.wide.layout import WideLayout


class Inputs(NamedTuple):
    weights: Buffer  # from `WideLayout.gather_weights`
    products: Buffer  # [B, towers * width] of the first layer, without its bias
    records: Buffer  # [samples, words], the fields that the loss reads
    indices: Buffer  # [B], of the minibatch's records


class Outputs(NamedTuple):
    activations: list[Buffer]  # [B, towers * width] of each hidden layer
    cotangents: list[Buffer]  # of each layer's products; the head's is [B, columns]
    sums: Buffer  # [warps, ...]: every layer's bias gradients, and then the metrics


def backpropagate(layout: WideLayout, loss: SampleLoss, activation: str, inputs: Inputs) -> Outputs:
    """Differentiate the mean loss of a minibatch of B samples."""
    size = len(inputs.indices)
    block_count = -(-size // TILE_ROWS)
    widths = [bias.size for bias in layout.indices.biases]
    layers = [jax.ShapeDtypeStruct((size, width), jnp.float32) for width in widths]
    sum_count = sum(widths) + BLOCK_COLUMNS * tiles.count_blocks(loss.metric_count)
    sums = jax.ShapeDtypeStruct((block_count * WARPS_PER_WARPGROUP, sum_count), jnp.float32)

    def backpropagate_samples(inputs: Inputs, outputs: Outputs, _: object) -> None:
        warp = _Warp(layout, inputs, outputs)
        heads, slopes = zip(
            *(warp.run_forward(tower, activation) for tower in range(layout.tower_count)),
            strict=True,
        )
        cotangent = warp.differentiate_loss(loss, jnp.stack(heads).sum(0))
        for tower, tower_slopes in reversed(list(enumerate(slopes))):
            warp.run_backward(tower, tower_slopes, cotangent)

    outputs = Outputs(layers[:-1], layers, sums)  # type: ignore[arg-type]
    return launch_kernel(backpropagate_samples, inputs, outputs, block_count=block_count)


class _Warp:
    """One thread's view of its warp's 16 samples. Arrays are tiles [2, columns / 8, 2]."""

    def __init__(self, layout: WideLayout, inputs: Inputs, outputs: Outputs) -> None:
        self.layout, self.inputs, self.outputs = layout, inputs, outputs
        self.position, block = tiles.get_thread_position(), intrinsics.get_block_index()
        self.size, rows = len(inputs.indices), block * TILE_ROWS + self.position.rows[..., 0]
        # Rows past the end repeat the last sample, with a cotangent of 0, and are not stored.
        self.is_sample, self.rows = rows < self.size, jnp.minimum(rows, self.size - 1)
        self.index = block * WARPS_PER_WARPGROUP + self.position.warp
        self.head_depth = len(layout.widths) - 1

    def run_forward(self, tower: int, activation: str) -> tuple[jax.Array, list[jax.Array]]:
        """Return this tower's term of the head, and the derivative of each activation."""
        products, slopes = self.inputs.products, []
        x = intrinsics.load_vectors(products, *self._locate(products, 0, tower), 2)
        for depth in range(self.head_depth):
            x += self._load_bias(depth, tower)
            with intrinsics.approximate_math():
                x, slope = jax.jvp(getattr(jax.nn, activation), (x,), (jnp.ones_like(x),))
            slopes.append(intrinsics.pack_words(slope))
            self._store_tile(self.outputs.activations[depth], depth, tower, x)
            x = self._multiply(x, "kernel", depth + 1, tower)
        return x, slopes

    def differentiate_loss(self, loss: SampleLoss, head: jax.Array) -> jax.Array:
        """Return the head's cotangent. Each half of a quad evaluates the loss of one row."""
        position, column_count = self.position, loss.heads[0].size + 1
        head = tiles.gather_row(position, head + self._load_bias(self.head_depth, 0), column_count)

        def select_row(pair: jax.Array) -> jax.Array:
            return jnp.where(position.quad_lane >= 2, pair[1], pair[0])

        def to_tile(row: jax.Array, width: int) -> jax.Array:
            pair = [intrinsics.shuffle(row, 4 * position.quad + lane) for lane in (0, 2)]
            rows = jnp.where(self.is_sample, jnp.stack(pair) / self.size, 0.0)
            return tiles.scatter_row(position, jnp.pad(rows, ((0, 0), (0, width - len(row)))))

        index = intrinsics.load(self.inputs.indices, select_row(self.rows[:, 0]))
        fields, head = load_record(self.inputs.records, index, loss.fields), select_row(head)
        with intrinsics.approximate_math():
            cotangents, report = loss.differentiate(fields, (head[None, :-1], head[-1:]))
        metrics = to_tile(jnp.stack(jax.tree.leaves(report)), loss.metric_count)
        self._store_sums(sum(bias.size for bias in self.layout.indices.biases), metrics)
        cotangent = to_tile(jnp.append(*cotangents), self.layout.widths[-1])
        self._store_cotangent(self.head_depth, 0, cotangent)
        return cotangent

    def run_backward(self, tower: int, slopes: list[jax.Array], cotangent: jax.Array) -> None:
        for depth in reversed(range(self.head_depth)):
            cotangent = self._multiply(cotangent, "transposed", depth + 1, tower)
            cotangent *= intrinsics.unpack_words(slopes[depth])
            self._store_cotangent(depth, tower, cotangent)

    def _multiply(self, x: jax.Array, kind: str, depth: int, tower: int) -> jax.Array:
        width = self.layout.widths[depth if kind == "kernel" else depth - 1]
        return intrinsics.multiply_tf32(
            x, self.inputs.weights, self.layout.offsets[kind, depth, tower], width
        )

    def _load_bias(self, depth: int, tower: int) -> jax.Array:
        offsets = self.layout.offsets["bias", depth, tower] + np.arange(
            0, self.layout.widths[depth], BLOCK_COLUMNS
        )
        return intrinsics.load_vectors(
            self.inputs.weights, 2 * self.position.quad_lane, offsets, 2
        )[None]

    def _locate(self, buffer: Buffer, depth: int, tower: int) -> tuple[jax.Array, np.ndarray]:
        width = self.layout.widths[depth]
        index = self.rows * buffer.shape[1] + 2 * self.position.quad_lane
        return index, tower * width + np.arange(0, width, BLOCK_COLUMNS)

    def _store_tile(self, buffer: Buffer, depth: int, tower: int, tile: jax.Array) -> None:
        intrinsics.store_vectors(buffer, *self._locate(buffer, depth, tower), tile, self.is_sample)

    def _store_cotangent(self, depth: int, tower: int, tile: jax.Array) -> None:
        self._store_tile(self.outputs.cotangents[depth], depth, tower, tile)
        earlier_size = sum(bias.size for bias in self.layout.indices.biases[:depth])
        self._store_sums(earlier_size + tower * self.layout.widths[depth], tile)

    def _store_sums(self, first_column: int, tile: jax.Array) -> None:
        """Write the sums over the warp's rows."""
        position, buffer, sums = self.position, self.outputs.sums, tile.sum(0)
        for distance in (16, 8, 4):
            sums += intrinsics.shuffle(sums, position.lane ^ distance)
        index = self.index * buffer.shape[1] + 2 * position.quad_lane
        offsets = first_column + tiles.get_block_starts(len(sums))
        intrinsics.store_vectors(buffer, index, offsets, sums, position.quad == 0)
