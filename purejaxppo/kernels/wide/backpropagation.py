"""One kernel from a minibatch's inputs, through the loss, to every layer's cotangent.

A warp takes 16 samples through all towers in its registers.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from purejaxppo.kernels.compiler import intrinsics
from purejaxppo.kernels.compiler.intrinsics import Buffer
from purejaxppo.kernels.compiler.launch import launch_kernel
from purejaxppo.kernels.fused import tiles
from purejaxppo.kernels.fused.loss import SampleLoss
from purejaxppo.kernels.fused.optimizer import load_step_index
from purejaxppo.kernels.fused.records import load_record
from purejaxppo.kernels.fused.tiles import BLOCK_COLUMNS, TILE_ROWS
from purejaxppo.kernels.wide.layout import WideLayout
from purejaxppo.kernels.wide.network import Tower, select_own_row


class Minibatch(NamedTuple):
    """A rollout as the kernels read it, and which of its samples to take."""

    inputs: Buffer  # words [samples, input_width / 2], over their units
    records: Buffer  # [samples, words], the fields that the loss reads
    all_indices: Buffer  # [steps, B]
    totals: Buffer  # they give the step

    @property
    def size(self) -> int:
        return self.all_indices.shape[1]

    def load_indices(self, rows: jax.Array) -> jax.Array:
        return intrinsics.load(self.all_indices, load_step_index(self.totals) * self.size + rows)


class Factors(NamedTuple):
    """The factors of the weights' gradients, with the columns of `WideLayout.get_first_column`."""

    activations: Buffer  # [B, columns] of the hidden layers
    cotangents: Buffer  # [B, columns] of every layer's output, and then each sample's metrics


def backpropagate(
    layout: WideLayout, loss: SampleLoss, activation: str, weights: jax.Array, minibatch: Minibatch
) -> Factors:
    """Differentiate the mean loss of a minibatch of B samples."""

    def backpropagate_samples(
        inputs: tuple[Buffer, Minibatch], outputs: Factors, _: object
    ) -> None:
        warp = _Warp(layout, activation, *inputs, outputs)
        heads = [warp.run_forward(tower) for tower in warp.towers]
        cotangent = warp.differentiate_loss(loss, jnp.stack(heads).sum(0))
        for tower in reversed(warp.towers):
            warp.run_backward(tower, cotangent)

    metric_columns = BLOCK_COLUMNS * tiles.count_blocks(loss.metric_count)
    widths = layout.get_first_column(layout.head_depth), layout.metrics_column + metric_columns
    outputs = Factors._make(jax.ShapeDtypeStruct((minibatch.size, x), jnp.float32) for x in widths)
    block_count = -(-minibatch.size // TILE_ROWS)
    return launch_kernel(
        backpropagate_samples, (weights, minibatch), outputs, block_count=block_count
    )


class _Warp:
    """One thread's view of its warp's 16 samples. Arrays are tiles [2, columns / 8, 2]."""

    def __init__(
        self,
        layout: WideLayout,
        activation: str,
        weights: Buffer,
        minibatch: Minibatch,
        outputs: Factors,
    ) -> None:
        self.layout, self.minibatch, self.outputs = layout, minibatch, outputs
        self.activate, self.position = getattr(jax.nn, activation), tiles.get_thread_position()
        self.towers = [Tower(layout, weights, x, self.position) for x in range(layout.tower_count)]
        rows = intrinsics.get_block_index() * TILE_ROWS + self.position.rows[..., 0]
        # Rows past the end repeat the last sample, and write the same values.
        self.rows = jnp.minimum(rows, minibatch.size - 1)
        self.indices = minibatch.load_indices(self.rows)
        self.slopes: dict[int, jax.Array] = {}  # words, by first column

    def run_forward(self, tower: Tower) -> jax.Array:
        """Return this tower's term of the head."""
        activate = functools.partial(self._record_activation, tower)
        return tower.run_forward(self.minibatch.inputs, self.indices, activate)

    def differentiate_loss(self, loss: SampleLoss, head: jax.Array) -> jax.Array:
        """Return the head's cotangent. Each half of a quad evaluates the loss of one row."""
        position, layout = self.position, self.layout

        def to_tile(row: jax.Array, width: int) -> jax.Array:
            pair = [intrinsics.shuffle(row, 4 * position.quad + lane) for lane in (0, 2)]
            rows = jnp.stack(pair) * (1 / self.minibatch.size)
            return tiles.scatter_row(position, jnp.pad(rows, ((0, 0), (0, width - len(row)))))

        index = select_own_row(position, self.indices[:, 0])
        fields = load_record(self.minibatch.records, index, loss.fields)
        head = select_own_row(position, tiles.gather_row(position, head, loss.heads[0].size + 1))
        with intrinsics.approximate_math():
            cotangents, report = loss.differentiate(fields, (head[None, :-1], head[-1:]))
        metrics = to_tile(jnp.stack(jax.tree.leaves(report)), loss.metric_count)
        self._store_tile(self.outputs.cotangents, layout.metrics_column, metrics)
        cotangent = to_tile(jnp.append(*cotangents), layout.widths[-1])
        self._store_tile(
            self.outputs.cotangents, layout.get_first_column(layout.head_depth), cotangent
        )
        return cotangent

    def run_backward(self, tower: Tower, cotangent: jax.Array) -> None:
        for depth in reversed(range(self.layout.head_depth)):
            column = self.layout.get_first_column(depth, int(tower.tower_index))
            cotangent = tower.multiply_transposed(cotangent, depth + 1)
            cotangent *= intrinsics.unpack_words(self.slopes[column])
            self._store_tile(self.outputs.cotangents, column, cotangent)

    def _record_activation(self, tower: Tower, depth: int, x: jax.Array) -> jax.Array:
        column = self.layout.get_first_column(depth, int(tower.tower_index))
        with intrinsics.approximate_math():
            x, slope = jax.jvp(self.activate, (x,), (jnp.ones_like(x),))
        self.slopes[column] = intrinsics.pack_words(slope)
        self._store_tile(self.outputs.activations, column, x)
        return x

    def _store_tile(self, buffer: Buffer, first_column: int, tile: jax.Array) -> None:
        index = self.rows * buffer.shape[1] + 2 * self.position.quad_lane
        offsets = first_column + BLOCK_COLUMNS * np.arange(tile.shape[1])
        intrinsics.store_vectors(buffer, index, offsets, tile)
