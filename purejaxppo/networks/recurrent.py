"""The recurrent part of a network: a built-in cell, or a user's Flax cell."""

import jax
import jax.numpy as jnp

from purejaxppo.networks import cells
from purejaxppo.networks.architecture import Module
from purejaxppo.networks.dense import Params
from purejaxppo.networks.inputs import concatenate_features
from purejaxppo.support.trees import PyTree, merge_axes, remove_weak_types, split_axis
from purejaxppo.xla.matmul import Matmul


def init_recurrent_cell(
    rng: jax.Array, cell: str | Module, size: int, x: jax.Array
) -> tuple[Params, PyTree]:
    """Return the cell's weights and one sequence's initial carry, given features [B, F]."""
    if isinstance(cell, str):
        return cells.init_cell(rng, cell, x.shape[1], size)

    from purejaxppo.networks import flax_modules

    carry = remove_weak_types(flax_modules.initial_carry(cell, x.shape))
    if any(leaf.shape[:1] != x.shape[:1] for leaf in jax.tree.leaves(carry)):
        raise ValueError(
            f"every array in the memory's carry must have the batch axis first, but inputs of "
            f"shape {x.shape} gave {jax.tree.map(jnp.shape, carry)}"
        )
    return flax_modules.init(cell, rng, carry, x), jax.tree.map(lambda leaf: leaf[0], carry)


def apply_recurrent_cell(
    cell: str | Module,
    matmul: Matmul,
    params: Params,
    initial: PyTree,
    carry: PyTree,
    x: jax.Array,
    episode_start: jax.Array,
) -> tuple[jax.Array, PyTree]:
    """Map features [L * S, F] to outputs [L * S, H], and the carry after each step [L, S, ...].

    `carry` [S, ...] is reset to `initial` [...] where `episode_start` [L, S] is true.
    """
    if isinstance(cell, str):
        return cells.run_cell(cell, params, carry, x, episode_start, matmul)

    from purejaxppo.networks import flax_modules

    def step(carry: PyTree, x: jax.Array) -> tuple[PyTree, jax.Array]:
        (carry, output), _ = flax_modules.apply(cell, params, carry, x)
        return carry, concatenate_features(output).astype(jnp.float32)

    sequences = split_axis(x, episode_start.shape)
    outputs, carries = cells.unroll(step, initial, carry, sequences, episode_start)
    return merge_axes(outputs), carries
