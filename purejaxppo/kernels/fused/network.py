"""The forward and backward pass of one MLP on one tile of samples, in one warpgroup."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from purejaxppo.kernels.compiler import intrinsics
from purejaxppo.kernels.compiler.intrinsics import Buffer
from purejaxppo.kernels.fused import tiles
from purejaxppo.kernels.fused.parameters import Layer, Layers, ParameterLayout
from purejaxppo.kernels.fused.scaling import ACTIVATION_LIMIT, compute_unit, invert_unit
from purejaxppo.kernels.fused.tiles import BLOCK_WORDS, TILE_ROWS, SharedMatrix, ThreadPosition
from purejaxppo.support.trees import PyTree

HIDDEN_BLOCKS = TILE_ROWS // tiles.BLOCK_COLUMNS


class StagedLayer(NamedTuple):
    """A layer as the tensor cores read it."""

    matrix: tiles.Operand  # the kernel over `unit`, [inputs, outputs]
    unit: jax.Array
    bias: jax.Array | tuple[Buffer, jax.Array]  # [1, blocks, 2], or where it is in shared memory
    bias_bound: jax.Array


class Activation(NamedTuple):
    """A layer's input."""

    words: jax.Array  # over `unit`
    unit: jax.Array
    slopes: jax.Array  # words: the derivative of the activation function; empty for observations


def get_scratch_shapes(
    layout: ParameterLayout, network_count: int, backward: bool, use_wgmma: bool = False
) -> dict[str, PyTree]:
    """The shared memory of `Network`, with a leading axis for the warpgroups."""

    def create_matrix_shape(block_count: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((network_count, block_count * BLOCK_WORDS), jnp.uint32)

    def create_float32_shape(*shape: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((network_count, *shape), jnp.float32)

    depth = layout.hidden_layer_count
    inputs = [layout.input_blocks, *[HIDDEN_BLOCKS] * (depth - 1)]  # of the hidden layers
    kernels = [*inputs, layout.head_blocks]
    if use_wgmma:  # it reads its padding, and the ones of `_multiply_with_ones`, from memory
        kernels, inputs = [x + x % 2 for x in kernels], [x + 1 for x in inputs]
    shapes = {
        "kernels": list(map(create_matrix_shape, kernels)),
        "biases": [create_float32_shape(TILE_ROWS)] * (depth + 1),
        "weight_maxima": create_float32_shape(2 * (depth + 1), 4),
    }
    if not backward:
        return shapes
    return shapes | {
        "inputs": list(map(create_matrix_shape, [*inputs, HIDDEN_BLOCKS])),
        "head_cotangent": create_matrix_shape(layout.head_blocks),
        "cotangent_maxima": create_float32_shape(1, 4),
    }


@dataclasses.dataclass(frozen=True)
class Network:
    layout: ParameterLayout
    activation: str
    scratch: dict[str, PyTree]
    position: ThreadPosition
    use_wgmma: bool = False

    def stage_weights(self, params: Layers[jax.Array]) -> list[StagedLayer]:
        """Write float16 weights to shared memory; synchronises the block before overwriting any."""
        position = self.position
        maxima = tiles.reduce_max_magnitudes(
            position, self.scratch["weight_maxima"], jax.tree.leaves(params)
        )
        staged = []
        for depth, layer in enumerate(params):
            unit = compute_unit(maxima[2 * depth])
            words = intrinsics.pack_words(layer.kernel * invert_unit(unit))
            matrix = self._get_matrix(self.scratch["kernels"][depth])
            matrix.store(position, tiles.pad_blocks(words) if self.use_wgmma else words)
            biases, start = self.scratch["biases"][depth], TILE_ROWS * position.warpgroup
            if depth < self.layout.hidden_layer_count:
                matrix, index, mask = matrix.T, position.rows, position.quad_lane == 0
            else:
                matrix = matrix._replace(block_count=self.layout.head_blocks)
                index, mask = position.get_columns(matrix.block_count), position.first_row == 0
            intrinsics.store(biases, start + index, 0, layer.bias, mask)
            staged.append(StagedLayer(matrix, unit, (biases, start), maxima[2 * depth + 1]))
        self._synchronize()
        return staged

    def load_into_registers(self, weights: list[StagedLayer]) -> list[StagedLayer]:
        """Let each warp run the forward pass without shared memory or barriers."""
        return [
            layer._replace(matrix=layer.matrix.load_right_operand(), bias=self._load_bias(layer))
            for layer in weights
            if isinstance(layer.matrix, SharedMatrix)
        ]

    def run_forward(
        self, weights: list[StagedLayer], inputs: jax.Array, bound: jax.Array
    ) -> tuple[jax.Array, list[Activation]]:
        """Return the head's tile, and each layer's input, for `inputs` of magnitude up to `bound`.

        `bound` is a scalar, or [R, 1, 1] where no backward pass follows.
        """
        activate = getattr(jax.nn, self.activation)
        activations, slopes = [], jnp.zeros(0, jnp.uint32)
        for layer in weights:
            unit = compute_unit(bound) / ACTIVATION_LIMIT
            words = intrinsics.pack_words(inputs * invert_unit(unit))
            activations.append(Activation(words, unit, slopes))
            outputs = self._multiply(words, layer.matrix) * (unit * layer.unit) + self._load_bias(
                layer
            )
            if layer is not weights[-1]:
                with intrinsics.approximate_math():
                    # Every built-in activation has |f(x)| <= f(bound) for |x| <= bound.
                    fan_in = tiles.BLOCK_COLUMNS * words.shape[1]
                    bound = activate(fan_in * layer.unit * bound + layer.bias_bound)
                    inputs, derivative = jax.jvp(activate, (outputs,), (jnp.ones_like(outputs),))
                slopes = intrinsics.pack_words(derivative)
        return outputs, activations

    def store_ones(self) -> None:
        """Call once before `run_backward`."""
        for buffer in self.scratch["inputs"][:-1] if self.use_wgmma else ():
            matrix = self._get_matrix(buffer)
            matrix.store(
                self.position, jnp.full((2, 1), tiles.ONES_WORD, jnp.uint32), matrix.block_count - 1
            )

    def store_activations(self, activations: list[Activation]) -> None:
        for buffer, activation in zip(self.scratch["inputs"], activations, strict=True):
            self._get_matrix(buffer).store(self.position, activation.words)

    def run_backward(
        self,
        weights: list[StagedLayer],
        activations: list[Activation],
        row: jax.Array,
        cotangent: jax.Array,
    ) -> Layers[jax.Array]:
        """Return the gradient sums, after `store_activations`; synchronises the whole block.

        This thread gives the head's `cotangent` [8 * head_blocks] for the tile's row `row`.
        """
        position, scratch, depth = self.position, self.scratch, self.layout.hidden_layer_count
        [bound] = tiles.reduce_max_magnitudes(position, scratch["cotangent_maxima"], [cotangent])
        # Staged weights are below 1, so a layer multiplies the bound by at most its width.
        growth = len(cotangent) * TILE_ROWS ** (depth - 1)
        unit = compute_unit(bound * (growth / ACTIVATION_LIMIT))
        head = self._get_matrix(scratch["head_cotangent"])
        words = intrinsics.pack_words((cotangent * invert_unit(unit)).reshape(-1, 4, 2))
        offsets = tiles.get_block_starts(head.block_count) * (BLOCK_WORDS // tiles.BLOCK_COLUMNS)
        intrinsics.store_vectors(head.buffer, head.start + 4 * row, offsets, words)
        self._synchronize()

        inputs = list(map(self._get_matrix, scratch["inputs"]))
        kernel = self._multiply(inputs[-1].T, head) * (unit * activations[-1].unit)
        bias = self._multiply(jnp.full((2, HIDDEN_BLOCKS), tiles.ONES_WORD, jnp.uint32), head)
        gradients = [Layer(kernel, bias[:1] * unit)]
        # Each layer's cotangent overwrites the head's input, which saves a T4 the memory it lacks.
        words, target = head.load(position), inputs[-1]
        for index in reversed(range(depth)):
            matrix = self._get_matrix(scratch["kernels"][index + 1])
            product = self._multiply(words, matrix.T if index + 1 == depth else matrix)
            words = intrinsics.multiply_words(
                intrinsics.pack_words(product), activations[index + 1].slopes
            )
            unit *= weights[index + 1].unit
            intrinsics.synchronize()
            target.store(position, words)
            self._synchronize()
            sums = self._multiply_with_ones(target.T, inputs[index])
            kernel, bias = sums[:, :-1] * (unit * activations[index].unit), sums[:, -1:, :1] * unit
            gradients.append(Layer(kernel, bias))
        intrinsics.synchronize()  # before the next tile overwrites the operands
        return gradients[::-1]

    def _get_matrix(self, buffer: Buffer) -> SharedMatrix:
        size = buffer.shape[1]
        return SharedMatrix(buffer, self.position.warpgroup * size, size // BLOCK_WORDS)

    def _load_bias(self, layer: StagedLayer) -> jax.Array:
        if not isinstance(layer.bias, tuple):
            return layer.bias
        assert isinstance(layer.matrix, SharedMatrix)
        buffer, start = layer.bias
        offsets = tiles.get_block_starts(
            HIDDEN_BLOCKS if layer.matrix.is_transposed else layer.matrix.block_count
        )
        return intrinsics.load_vectors(buffer, start + 2 * self.position.quad_lane, offsets, 2)[
            None
        ]

    def _multiply(self, left: tiles.Operand, right: tiles.Operand) -> jax.Array:
        return tiles.multiply(self.position, self.use_wgmma, left, right)

    def _multiply_with_ones(self, left: SharedMatrix, right: SharedMatrix) -> jax.Array:
        """Append a block of ones to `right`, so that one product has both gradients of a layer."""
        if self.use_wgmma:
            return self._multiply(left, right)
        ones = jnp.full((HIDDEN_BLOCKS, 1), tiles.ONES_WORD, jnp.uint32)
        return self._multiply(left, jnp.hstack([right.load_right_operand(), ones]))

    def _synchronize(self) -> None:
        intrinsics.synchronize(for_wgmma=self.use_wgmma)
