"""One kernel for the gradients of all layers: their inputs, transposed, times their cotangents.

A warp computes one patch of a gradient, 32 inputs by 64 outputs, over a span of the samples. The
patch has a 33rd row, the sum of the cotangents, which holds the biases' gradients and the metrics.
"""

import functools
import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from purejaxppo.kernels.compiler import intrinsics
from purejaxppo.kernels.compiler.intrinsics import Buffer
from purejaxppo.kernels.compiler.launch import launch_kernel
from purejaxppo.kernels.fused import tiles
from purejaxppo.kernels.fused.tiles import WARPS_PER_WARPGROUP
from purejaxppo.kernels.wide.backpropagation import Factors, Minibatch
from purejaxppo.kernels.wide.layout import WideLayout, gather_elements
from purejaxppo.support.trees import PyTree

PATCH_ROWS, PATCH_COLUMNS = 32, 64
PATCH_SHAPE = (PATCH_ROWS + 1, PATCH_COLUMNS)
SAMPLES_PER_ITERATION = 32  # loaded together, so that they share one memory latency


class Patches:
    """Covers every layer's gradient with patches; those of the first layer come first."""

    def __init__(self, layout: WideLayout, metric_count: int) -> None:
        indices, head_column = layout.indices, layout.get_first_column(layout.head_depth)
        metrics = layout.size + 1 + np.arange(metric_count)
        head_sums = np.hstack([indices.biases[-1].sum(0), metrics])
        # (kernel, its column sums, first column of its inputs, and of its cotangents)
        layers: list[tuple] = [(indices.first_kernel, indices.biases[0].ravel(), 0, 0)]
        for depth, tower in itertools.product(
            range(1, layout.head_depth), range(layout.tower_count)
        ):
            columns = (layout.get_first_column(x, tower) for x in (depth - 1, depth))
            layers.append(
                (indices.kernels[depth - 1][tower], indices.biases[depth][tower], *columns)
            )
        head = np.pad(np.vstack(list(indices.kernels[-1])), ((0, 0), (0, metric_count)))
        layers.append(
            (head, head_sums, layout.get_first_column(layout.head_depth - 1), head_column)
        )

        origins, contents = [], []
        for kernel, sums, left, right in layers:
            for column in range(0, kernel.shape[1], PATCH_COLUMNS):
                for row in range(0, len(kernel), PATCH_ROWS):
                    part = kernel[row : row + PATCH_ROWS, column : column + PATCH_COLUMNS]
                    content = np.zeros(PATCH_SHAPE, int)
                    content[: len(part), : part.shape[1]] = part
                    content[-1, : part.shape[1]] = sums[column : column + PATCH_COLUMNS]
                    origins.append((left + row, right + column))
                    contents.append(content)
            if kernel is indices.first_kernel:
                self.first_layer_count = len(origins)
        self.origins = np.int32(origins)  # [patches, 2]
        # Where each parameter's gradient, and then each metric, is among all patches' elements.
        self.positions = np.unique(contents, return_index=True)[1][1:]


def compute_weight_gradients(
    patches: Patches, warp_count: int, minibatch: Minibatch, factors: Factors
) -> jax.Array:
    """Return the flat gradient, followed by the metrics, using about `warp_count` warps."""
    patch_count, all_iterations = len(patches.origins), -(-minibatch.size // SAMPLES_PER_ITERATION)
    iteration_count = -(-all_iterations // max(warp_count // patch_count, 1))
    span_count = -(-all_iterations // iteration_count)

    def multiply_patch(buffers: PyTree, output: Buffer, _: object) -> None:
        origins, minibatch, factors = buffers
        position = tiles.get_thread_position()
        # Warps past the end repeat the last job, and write the same values.
        job = intrinsics.get_block_index() * WARPS_PER_WARPGROUP + position.warp
        job = jnp.minimum(job, span_count * patch_count - 1)
        span, patch = jax.lax.div(job, patch_count), jax.lax.rem(job, patch_count)
        left_column, right_column = (
            intrinsics.load_vectors(origins, 2 * patch, 0, 2) + 4 * position.quad
        )

        def load_inputs(rows: jax.Array) -> jax.Array:
            index = minibatch.load_indices(rows) * minibatch.inputs.shape[1] + left_column // 2
            words = intrinsics.load_vectors(minibatch.inputs, index, 0, 2)
            return intrinsics.unpack_words(words).view(jnp.uint32).reshape(*rows.shape, 4)

        def load_activations(rows: jax.Array) -> jax.Array:
            return intrinsics.round_to_tf32(_load_columns(factors.activations, rows, left_column))

        def add_samples(
            load_left: Callable[[jax.Array], jax.Array], iteration: jax.Array, carry: PyTree
        ) -> PyTree:
            first_row = (span * iteration_count + iteration) * SAMPLES_PER_ITERATION
            offsets = np.int32(range(0, SAMPLES_PER_ITERATION, 8))[:, None] + np.int32([0, 4])
            rows = first_row + position.quad_lane + offsets  # [steps, 2]
            is_sample, rows = rows < minibatch.size, jnp.minimum(rows, minibatch.size - 1)
            halves = [_load_columns(factors.cotangents, rows, right_column + x) for x in (0, 32)]
            right = jnp.where(is_sample[..., None], jnp.concatenate(halves, 2), 0.0)
            return _add_products(load_left(rows), right, *carry)

        carry = [jnp.zeros((2, 8, 2), jnp.float32)] * 2, jnp.zeros(8, jnp.float32)
        is_first_layer = patch < patches.first_layer_count
        for is_own, load_left in (
            (is_first_layer, load_inputs),
            (~is_first_layer, load_activations),
        ):
            body = functools.partial(add_samples, load_left)
            carry = intrinsics.run_loop(jnp.where(is_own, iteration_count, 0), body, carry)
        _store_patch(output, job, position, *carry)

    partial_sums = launch_kernel(
        multiply_patch,
        (patches.origins, minibatch, factors),
        jax.ShapeDtypeStruct((span_count, patch_count * np.prod(PATCH_SHAPE)), jnp.float32),
        block_count=-(-span_count * patch_count // WARPS_PER_WARPGROUP),
    )
    return gather_elements(partial_sums, patches.positions).sum(0)


def _load_columns(buffer: Buffer, rows: jax.Array, column: jax.Array) -> jax.Array:
    """Return [..., 4] adjacent columns. Those past the end give elements that nothing reads."""
    width = buffer.shape[1]
    return intrinsics.load_vectors(buffer, rows * width + jnp.minimum(column, width - 4), 0, 4)


def _add_products(
    left: jax.Array, right: jax.Array, products: list[jax.Array], sums: jax.Array
) -> tuple[list[jax.Array], jax.Array]:
    """Add TF32 `left` [steps, 2 samples, 4] times `right` [steps, 2 samples, 8] to two tiles."""
    for inputs, cotangents in zip(left, intrinsics.round_to_tf32(right), strict=True):
        pairs = zip(inputs.T.reshape(2, 2, 2), products, strict=True)
        products = [intrinsics.mma_tf32(rows, cotangents.T, tile) for rows, tile in pairs]
    return products, sums + right.sum((0, 1))


def _store_patch(
    output: Buffer,
    job: jax.Array,
    position: tiles.ThreadPosition,
    products: list[jax.Array],
    sums: jax.Array,
) -> None:
    """Undo the order of the loads, in which quad g took the columns from 4 * g and 32 + 4 * g."""
    start, halves = job * int(np.prod(PATCH_SHAPE)), np.array([0, 32])
    vectors = jnp.concatenate(products).reshape(4, 2, 4, 2).swapaxes(2, 3)
    offsets = PATCH_COLUMNS * np.arange(4)[:, None, None] + halves[:, None] + [0, 4]
    index = start + 4 * position.quad * PATCH_COLUMNS + 8 * position.quad_lane
    intrinsics.store_vectors(output, index, offsets, vectors)
    for distance in (1, 2):
        sums += intrinsics.shuffle(sums, position.lane ^ distance)
    index = start + PATCH_ROWS * PATCH_COLUMNS + 4 * position.quad
    intrinsics.store_vectors(output, index, halves, sums.reshape(2, 4))
