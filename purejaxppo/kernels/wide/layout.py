"""Arranges the parameters of the actor and the critic as the padded arrays of one network.

A tower is the hidden layers of one network; a shared trunk is a single tower. The towers share one
head, whose columns are the actor's outputs, any `log_std`, and the value. Padding is zero.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from purejaxppo.kernels.compiler.intrinsics import WARP_SIZE
from purejaxppo.networks.architecture import ROLES, Architecture, Role
from purejaxppo.networks.dense import Params

WIDTH_MULTIPLE = 16
TF32_BITS = {"exponent_bits": 8, "mantissa_bits": 10}


class Weights[T](NamedTuple):
    first_kernel: T  # [inputs, towers * width]
    kernels: list[T]  # [towers, inputs, outputs] of each later layer; the last is the head
    biases: list[T]  # [towers, width] of each hidden layer, and [1, columns] of the head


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
        self.widths = [bias.shape[1] for bias in self.indices.biases]
        # By (kind, depth, tower); the backward pass reads the transposed kernels.
        streams: dict[tuple[str, int, int], np.ndarray] = {}
        for depth, bias in enumerate(self.indices.biases):
            streams |= {("bias", depth, tower): row for tower, row in enumerate(bias)}
        for depth, kernel in enumerate(self.indices.kernels, start=1):
            for tower, matrix in enumerate(kernel):
                streams["kernel", depth, tower] = _to_fragments(matrix)
                streams["transposed", depth, tower] = _to_fragments(matrix.T)
        self.offsets = dict(
            zip(streams, np.cumsum([0, *map(np.size, streams.values())]).tolist(), strict=False)
        )
        self._stream_indices = np.concatenate(list(streams.values()))
        self._is_bias = np.concatenate(
            [np.full(x.size, key[0] == "bias") for key, x in streams.items()]
        )

    def gather_weights(self, params: Params) -> tuple[jax.Array, jax.Array]:
        """Return the first kernel, and all other weights as the vector that the kernel reads."""
        vector = jnp.pad(ravel_pytree(params)[0], (1, 0))
        stream = _gather(vector, self._stream_indices)
        # The tensor cores would truncate to TF32, which is biased.
        stream = jnp.where(self._is_bias, stream, jax.lax.reduce_precision(stream, **TF32_BITS))
        return _gather(vector, self.indices.first_kernel), stream

    def to_params(self, gradients: Weights[jax.Array], params: Params) -> Params:
        """Return the entries of padded `gradients` that belong to `params`, in its structure."""
        indices = np.concatenate([x.ravel() for x in jax.tree.leaves(self.indices)])
        positions = np.argsort(indices)[np.count_nonzero(indices == 0) :]
        return ravel_pytree(params)[1](_gather(ravel_pytree(gradients)[0], positions))


def _gather(vector: jax.Array, indices: np.ndarray) -> jax.Array:
    return vector.at[indices.astype(np.int32)].get(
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
    return Weights(np.hstack(first), kernels, [*biases, _pad(bias[None], pads_rows=False)])


def _to_fragments(matrix: np.ndarray) -> np.ndarray:
    """Order [K, N] as `intrinsics.multiply_tf32` reads it."""
    blocks = matrix.reshape(-1, 4, 2, matrix.shape[1] // WIDTH_MULTIPLE, 2, WARP_SIZE // 4)
    return blocks.transpose(0, 3, 5, 1, 4, 2).ravel()
