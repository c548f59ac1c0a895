"""Packs the small arrays of each sample into one row of 32-bit words, for wide loads."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from purejaxppo.kernels.compiler import intrinsics
from purejaxppo.kernels.compiler.intrinsics import Buffer
from purejaxppo.support.trees import PyTree

VECTOR_SIZE = 4


def pack_records(arrays: Sequence[jax.Array], batch_rank: int) -> jax.Array:
    """Join arrays [*batch, ...] into uint32 [*batch, a multiple of 4]."""
    batch_shape = arrays[0].shape[:batch_rank]
    parts = [_to_words(x).reshape(*batch_shape, math.prod(x.shape[batch_rank:])) for x in arrays]
    padding = -sum(part.shape[-1] for part in parts) % VECTOR_SIZE
    return jnp.concatenate([*parts, jnp.zeros((*batch_shape, padding), jnp.uint32)], -1)


def load_record(
    records: Buffer, index: jax.Array, fields: Sequence[jax.ShapeDtypeStruct], first_word: int = 0
) -> list[jax.Array]:
    """Return `fields` of row `index`, which start at `first_word`."""
    width = records.shape[-1]
    offsets = np.arange(0, width, VECTOR_SIZE)
    words = intrinsics.load_vectors(records, index * width, offsets, VECTOR_SIZE).ravel()
    starts = np.cumsum([first_word, *(field.size for field in fields)])
    return [
        _from_words(words[start : start + field.size], field.dtype).reshape(field.shape)
        for start, field in zip(starts, fields, strict=False)
    ]


def _to_words(x: jax.Array) -> jax.Array:
    return x.view(jnp.uint32) if x.dtype == jnp.float32 else x.astype(jnp.uint32)


def _from_words(words: jax.Array, dtype: np.dtype) -> jax.Array:
    return words.view(dtype) if dtype == jnp.float32 else words.astype(dtype)


def get_row_shapes(tree: PyTree, batch_rank: int, row_count: PyTree = 1) -> PyTree:
    """The shapes [row_count, ...] of entries of arrays [*batch, ...]."""
    return jax.tree.map(
        lambda x: jax.ShapeDtypeStruct((row_count, *x.shape[batch_rank:]), x.dtype), tree
    )


def load_row(buffer: Buffer, index: jax.Array, batch_rank: int) -> jax.Array:
    """Return entry `index` of a buffer [*batch, ...] as [1, ...]."""
    shape = buffer.shape[batch_rank:]
    offsets = np.arange(math.prod(shape)).reshape(1, *shape)
    return intrinsics.load(buffer, index * offsets.size, offsets)


def store_row(
    buffer: Buffer, index: jax.Array, row: jax.Array, mask: jax.Array | bool = True
) -> None:
    """Write `row` [1, ...] as entry `index` of a buffer [*batch, ...]."""
    size = math.gcd(row.size, VECTOR_SIZE)
    offsets = np.arange(0, row.size, size)
    intrinsics.store_vectors(buffer, index * row.size, offsets, row.reshape(-1, size), mask)
