"""Arranges the parameters of the actor and the critic as the padded arrays of one network.

A tower is the hidden layers of one network; a shared trunk is a single tower. The towers share one
head, whose columns are the actor's outputs, any `log_std`, and the value. Padding is zero.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from purejaxppo.kernels.compiler.intrinsics import WARP_SIZE
from purejaxppo.networks.architecture import ROLES, Architecture, Role
from purejaxppo.networks.dense import Params
from purejaxppo.policy import Policy
from purejaxppo.support.trees import PyTree

WIDTH_MULTIPLE = 16
GROUP_COLUMNS = 32  # of the inputs; each thread of a quad loads 8 adjacent ones
TF32_BITS = {"exponent_bits": 8, "mantissa_bits": 10}


class Weights[T](NamedTuple):
    first_kernel: T  # [inputs, towers * width]; each tower's inputs, if they differ
    kernels: list[T]  # [towers, inputs, outputs] of each later layer; the last is the head
    biases: list[T]  # [towers, width] of each layer


class WideLayout:
    """Tables of indices into `[0, *ravel_pytree(params)]`, so that each move is one gather."""

    def __init__(self, params: Params, architecture: Architecture) -> None:
        has_own_inputs = architecture.get_keys("actor") != architecture.get_keys("critic")
        self.input_roles: tuple[Role, ...] = ROLES if has_own_inputs else ROLES[:1]
        self.tower_count = len(architecture.networks)
        leaves, structure = jax.tree.flatten(params)
        starts = np.cumsum([1, *(leaf.size for leaf in leaves)])
        indices = [np.arange(x.size).reshape(x.shape) + starts[i] for i, x in enumerate(leaves)]
        self.indices = _arrange(
            jax.tree.unflatten(structure, indices), architecture, has_own_inputs
        )
        self.size, self.widths = int(starts[-1]) - 1, [x.shape[1] for x in self.indices.biases]
        self.head_depth = len(self.widths) - 1
        self.metrics_column = self.get_first_column(self.head_depth) + self.widths[-1]
        # The inputs are multiplied in chunks, whose weights a thread loads together.
        input_count = len(self.indices.first_kernel)
        is_narrow = input_count > GROUP_COLUMNS and self.widths[0] <= 64
        self.chunk_columns = GROUP_COLUMNS * (2 if is_narrow else 1)
        self.input_width = input_count + -input_count % self.chunk_columns

        towers = [self._list_stream_parts(tower) for tower in range(self.tower_count)]
        *offsets, self.tower_size = np.cumsum([0, *map(np.size, towers[0].values())]).tolist()
        self.offsets = dict(zip(towers[0], offsets, strict=True))
        parts = [part for tower in towers for part in tower.items()]
        self._stream_indices = np.concatenate([x for _, x in parts])
        self._is_bias = np.concatenate([np.full(x.size, key[0] == "bias") for key, x in parts])

    def _list_stream_parts(self, tower: int) -> dict[tuple[str, int], np.ndarray]:
        """A tower's arrays by (kind, depth). The backward pass reads the transposed kernels."""
        parts = {("bias", depth): x[tower] for depth, x in enumerate(self.indices.biases)}
        first = np.hsplit(self.indices.first_kernel, self.tower_count)[tower]
        first = np.pad(first, ((0, self.input_width - len(first)), (0, 0)))
        by_thread = first.reshape(-1, 4, 4, 2, first.shape[1])
        parts["kernel", 0] = _to_fragments(by_thread.swapaxes(1, 2).reshape(first.shape))
        for depth, kernel in enumerate(self.indices.kernels, start=1):
            parts["kernel", depth] = _to_fragments(kernel[tower])
            parts["transposed", depth] = _to_fragments(kernel[tower].T)
        return parts

    def get_first_column(self, depth: int, tower: int = 0) -> int:
        """Where a layer starts, if all layers' outputs are side by side."""
        return self.tower_count * sum(self.widths[:depth]) + tower * self.widths[depth]

    def encode_inputs(self, policy: Policy, obs: PyTree) -> jax.Array:
        """Return the float32 inputs [B, input_width] of all towers."""
        inputs = jnp.hstack([policy.encode_flat(role, obs) for role in self.input_roles])
        return jnp.pad(inputs, ((0, 0), (0, self.input_width - inputs.shape[1])))

    def gather_weights(self, params: jax.Array) -> jax.Array:
        """Arrange the flat `params` as the vector that the kernels read, tower after tower."""
        stream = gather_elements(jnp.pad(params, (1, 0)), self._stream_indices)
        # The tensor cores would truncate to TF32, which is biased.
        return jnp.where(self._is_bias, stream, jax.lax.reduce_precision(stream, **TF32_BITS))

    def broadcast_input_units(self, units: jax.Array) -> jax.Array:
        """Return for each parameter the entry of `units` [input_width] that it multiplies, or 1."""
        first_kernel, sources = self.indices.first_kernel, np.zeros(1 + self.size, int)
        sources[first_kernel] = 1 + np.arange(len(first_kernel))[:, None]
        return gather_elements(jnp.pad(units, (1, 0), constant_values=1), sources[1:])


def gather_elements(vector: jax.Array, indices: np.ndarray) -> jax.Array:
    return vector.at[..., indices.astype(np.int32)].get(
        mode="promise_in_bounds", wrap_negative_indices=False
    )


def _pad(matrix: np.ndarray, pads_rows: bool = True) -> np.ndarray:
    rows, columns = (-size % WIDTH_MULTIPLE for size in matrix.shape)
    return np.pad(matrix, ((0, rows if pads_rows else 0), (0, columns)))


def _arrange(
    indices: Params, architecture: Architecture, has_own_inputs: bool
) -> Weights[np.ndarray]:
    towers = [indices[role]["torso"]["mlp"] for role in architecture.networks]
    layers = [[tower[f"dense_{depth}"] for tower in towers] for depth in range(len(towers[0]))]
    first = [_pad(layer["kernel"], pads_rows=False) for layer in layers[0]]
    if has_own_inputs:  # each tower reads its own rows
        actor, critic = first
        first = [
            np.pad(actor, ((0, len(critic)), (0, 0))),
            np.pad(critic, ((len(actor), 0), (0, 0))),
        ]
    kernels = [np.stack([_pad(x["kernel"]) for x in layer]) for layer in layers[1:]]
    biases = [_pad(np.stack([x["bias"] for x in layer]), pads_rows=False) for layer in layers]

    actor, critic = (indices[role]["head"] for role in ROLES)
    bias = np.hstack(
        [actor["bias"], indices["actor"].get("log_std", actor["bias"][:0]), critic["bias"]]
    )
    heads = np.zeros((len(towers), len(actor["kernel"]), len(bias)), int)
    heads[0, :, : len(actor["bias"])], heads[-1, :, -1:] = actor["kernel"], critic["kernel"]
    kernels.append(np.stack(list(map(_pad, heads))))
    head_biases = np.zeros((len(towers), len(bias)), int)
    head_biases[0, :-1], head_biases[-1, -1] = bias[:-1], bias[-1]
    return Weights(np.hstack(first), kernels, [*biases, _pad(head_biases, pads_rows=False)])


def _to_fragments(matrix: np.ndarray) -> np.ndarray:
    """Order [K, N] as [K / 8, N / 16, 32 lanes, 2 column blocks, 2 rows], for `mma_tf32`."""
    blocks = matrix.reshape(-1, 4, 2, matrix.shape[1] // WIDTH_MULTIPLE, 2, WARP_SIZE // 4)
    return blocks.transpose(0, 3, 5, 1, 4, 2).ravel()
