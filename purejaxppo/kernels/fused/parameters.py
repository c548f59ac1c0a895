"""Moves a network's parameters between the flat vector of both networks and its tiles."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from purejaxppo.kernels.compiler import intrinsics
from purejaxppo.kernels.compiler.intrinsics import Buffer
from purejaxppo.kernels.fused.tiles import ThreadPosition, count_blocks
from purejaxppo.networks.dense import Params
from purejaxppo.support.trees import flatten_with_names


class Layer[T](NamedTuple):
    """A hidden layer is [64 outputs, inputs] and [64, 1]; the head [64 inputs, H] and [1, H].

    After the actor's means, the head has a column for each `log_std`: a bias with no weights.
    """

    kernel: T
    bias: T


type Layers[T] = list[Layer[T]]


class TileAddress(NamedTuple):
    indices: jax.Array  # of each element in the flat vector
    mask: jax.Array  # false for padding


class ParameterLayout:
    """Where each array of the built-in MLPs is in `ravel_pytree(params)`."""

    def __init__(self, params: Params) -> None:
        leaves = flatten_with_names(params)
        *starts, self.size = np.cumsum([0, *(leaf.size for leaf in leaves.values())]).tolist()
        self._starts = dict(zip(leaves, starts, strict=True))
        self._shapes = {name: leaf.shape for name, leaf in leaves.items()}
        self.hidden_layer_count = len(params["actor"]["torso"]["mlp"])
        self.action_size = params["actor"]["head"]["bias"].size
        self.log_std_size = np.size(params["actor"].get("log_std", ()))
        self.input_sizes = [self._shapes[f"{r}/torso/mlp/dense_0/kernel"][0] for r in params]
        self.input_blocks = count_blocks(max(self.input_sizes))
        self.head_blocks = count_blocks(self.action_size + self.log_std_size)

    @property
    def values_per_thread(self) -> int:
        """The size of all of a thread's tiles of one network."""
        kernel_blocks = self.input_blocks + 8 * (self.hidden_layer_count - 1) + self.head_blocks
        return 4 * kernel_blocks + 2 * (self.hidden_layer_count + self.head_blocks)

    def locate_tiles(
        self, position: ThreadPosition, is_critic: jax.Array | bool
    ) -> Layers[TileAddress]:
        def select(table: dict, name: str) -> jax.Array:
            actor, critic = (np.int32(table[f"{role}/{name}"]) for role in ("actor", "critic"))
            return jnp.where(is_critic, critic, actor)

        def locate_layer(name: str, inputs: jax.Array, outputs: jax.Array) -> TileAddress:
            input_count, output_count = select(self._shapes, f"{name}/kernel")
            index = select(self._starts, f"{name}/kernel") + inputs * output_count + outputs
            return TileAddress(index, (inputs < input_count) & (outputs < output_count))

        def locate_bias(name: str, zero: jax.Array, outputs: jax.Array) -> TileAddress:
            index = select(self._starts, f"{name}/bias") + outputs
            return TileAddress(
                index, (zero == 0) & (outputs < select(self._shapes, f"{name}/bias")[0])
            )

        layers = []
        for depth in range(self.hidden_layer_count):
            name, columns = (
                f"torso/mlp/dense_{depth}",
                position.get_columns(8 if depth else self.input_blocks),
            )
            kernel = locate_layer(name, columns, position.rows)
            layers.append(Layer(kernel, locate_bias(name, position.quad_lane, position.rows)))
        columns = position.get_columns(self.head_blocks)
        bias = locate_bias("head", position.first_row, columns)
        if self.log_std_size:
            dimension = columns - self.action_size
            is_log_std = (
                jnp.logical_not(is_critic) & (dimension >= 0) & (dimension < self.log_std_size)
            )
            index = jnp.where(is_log_std, self._starts["actor/log_std"] + dimension, bias.indices)
            bias = TileAddress(index, bias.mask | (is_log_std & (position.first_row == 0)))
        return [*layers, Layer(locate_layer("head", position.rows, columns), bias)]


def load_tiles(buffer: Buffer, addresses: Layers[TileAddress]) -> Layers[jax.Array]:
    def load_tile(address: TileAddress) -> jax.Array:
        values = intrinsics.load(buffer, jnp.where(address.mask, address.indices, 0))
        return jnp.where(address.mask, values, 0.0)

    return [Layer(*map(load_tile, layer)) for layer in addresses]


def store_tiles(
    buffer: Buffer, start: jax.Array | int, addresses: Layers[TileAddress], tiles: Layers[jax.Array]
) -> None:
    for layer_addresses, layer in zip(addresses, tiles, strict=True):
        for address, tile in zip(layer_addresses, layer, strict=True):
            intrinsics.store(buffer, start + address.indices, 0, tile, address.mask)


def zero_padding(addresses: Layers[TileAddress], tiles: Layers[jax.Array]) -> Layers[jax.Array]:
    return [
        Layer(*(jnp.where(address.mask, tile, 0.0) for address, tile in zip(*pair, strict=True)))
        for pair in zip(addresses, tiles, strict=True)
    ]
