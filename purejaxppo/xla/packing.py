"""Packs a tree's small arrays into one buffer.

XLA gives every array that a loop carries or stacks a kernel of its own, and often a copy. With
small environments those kernels cost more than the arithmetic, on a GPU most of all.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from purejaxppo.support.trees import PyTree

WORD_TYPES = (jnp.float32, jnp.int32, jnp.uint32, jnp.bool_)

type Packed = tuple[jax.Array, list[jax.Array | None]]
"""A uint32 vector of the small leaves, and the other leaves."""


def scan_packed[Carry, Output](
    step: Callable[[Carry, PyTree], tuple[Carry, Output]],
    carry: Carry,
    xs: PyTree,
    max_size: int,
    unroll: int = 1,
) -> tuple[Carry, Output]:
    """Do as `lax.scan` does, packing the arrays that have at most `max_size` elements."""
    initial, unpack_carry = pack_tree(carry, max_size)
    unpack_outputs: PyTree = None

    def run_step(packed: Packed, x: PyTree) -> tuple[Packed, Packed]:
        nonlocal unpack_outputs
        carry, outputs = step(unpack_carry(packed), x)
        packed_outputs, unpack_outputs = pack_tree(outputs, max_size)
        return pack_tree(carry, max_size)[0], packed_outputs

    final, outputs = jax.lax.scan(run_step, initial, xs, unroll=unroll)
    return unpack_carry(final), jax.vmap(unpack_outputs)(outputs)


def pack_tree[T](tree: T, max_size: float = np.inf) -> tuple[Packed, Callable[[Packed], T]]:
    """Pack the leaves of at most `max_size` elements; also return the inverse function."""
    leaves, structure = jax.tree.flatten(tree)
    types = [jax.typeof(leaf) for leaf in leaves]
    small = [i for i, x in enumerate(types) if x.size <= max_size and x.dtype in WORD_TYPES]
    parts = [jnp.zeros(0, jnp.uint32), *(_to_words(leaves[i]).ravel() for i in small)]

    def unpack_tree(packed: Packed) -> T:
        words, leaves = packed[0], list(packed[1])
        parts = jnp.split(words, np.cumsum([types[i].size for i in small], dtype=int))
        for i, part in zip(small, parts, strict=False):
            leaves[i] = _from_words(part, types[i].dtype).reshape(types[i].shape)
        return jax.tree.unflatten(structure, leaves)

    others = [None if i in small else leaf for i, leaf in enumerate(leaves)]
    return (jnp.concatenate(parts), others), unpack_tree


def _to_words(x: jax.Array) -> jax.Array:
    return x.astype(jnp.uint32) if x.dtype == bool else jax.lax.bitcast_convert_type(x, jnp.uint32)


def _from_words(words: jax.Array, dtype: DTypeLike) -> jax.Array:
    return words != 0 if dtype == jnp.bool_ else jax.lax.bitcast_convert_type(words, dtype)
