"""Pytree building blocks: frozen records, batches of them, and helpers over their leaves."""

import dataclasses
import operator
from collections.abc import Callable, Iterator
from typing import Any, Self, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np

type PyTree = Any


def static_field(**options: PyTree) -> PyTree:
    """Mark a `Struct` field as part of the compiled program, not an array."""
    return dataclasses.field(metadata={"static": True}, **options)


@dataclass_transform(frozen_default=True, field_specifiers=(static_field, dataclasses.field))
class Struct:
    """Subclasses are frozen dataclasses and pytrees."""

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True, eq=False)(cls))

    def replace(self, **changes: PyTree) -> Self:
        return dataclasses.replace(self, **changes)  # type: ignore[type-var]


class Batchable:
    """Lets a pytree that came out of `vmap` act as a sequence of its runs."""

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """The leading axes that `vmap` added; empty for a single run."""
        raise NotImplementedError

    def __len__(self) -> int:
        if not self.batch_shape:
            raise TypeError(f"this {type(self).__name__} is a single run, not a batch")
        return self.batch_shape[0]

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Self]:
        return (self[run] for run in range(len(self)))

    def __getitem__(self, index: PyTree) -> Self:
        """Select runs as NumPy would from an array of `batch_shape`."""
        name, parts = type(self).__name__, index if isinstance(index, tuple) else (index,)
        if not self.batch_shape:
            raise IndexError(f"this {name} is a single run, not a batch, so it has no [{index!r}]")
        if any(isinstance(part, jax.core.Tracer) for part in parts):
            return jax.tree.map(operator.itemgetter(index), self)
        try:  # NumPy reads the index, since JAX would clamp one that is out of range.
            indices = tuple(axis[index] for axis in np.indices(self.batch_shape))
        except IndexError as error:
            raise IndexError(f"in this {name} of {self.batch_shape} runs, {error}") from None
        return jax.tree.map(operator.itemgetter(indices), self)


class ByValueOrIdentity:
    """Makes any object hashable: by its value if it has a hash, otherwise by identity."""

    def __init__(self, value: PyTree) -> None:
        self.value = value
        try:
            hash(value)
            # Named tuples of two classes can be equal.
            self._key = (type(value), value) if isinstance(value, tuple) else value
        except TypeError:
            self._key = (ByValueOrIdentity, id(value))

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ByValueOrIdentity) and self._key == other._key

    def __repr__(self) -> str:
        return repr(self.value)


def format_leaf_path(path: jax.tree_util.KeyPath) -> str:
    """Name a leaf by its path, as in "arm/joints/0"; a bare array's name is empty."""
    return jax.tree_util.keystr(path, simple=True, separator="/")


def flatten_with_names(tree: PyTree) -> dict[str, PyTree]:
    return {format_leaf_path(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def select_tree[T](condition: jax.Array, on_true: T, on_false: T) -> T:
    """Choose between two trees. The axes of `condition` are the leading axes of every leaf."""

    def select_leaf(a: jax.Array, b: jax.Array) -> jax.Array:
        mask = jax.lax.broadcast_in_dim(condition, jnp.shape(b), range(jnp.ndim(condition)))
        return jnp.where(mask, a, b)

    return jax.tree.map(select_leaf, on_true, on_false)


def merge_axes[T](tree: T, count: int = 2) -> T:
    """Merge the first `count` axes of every leaf: [T, N, ...] to [T * N, ...]."""
    return jax.tree.map(lambda x: jax.lax.collapse(x, 0, count), tree)


def split_axis[T](tree: T, shape: tuple[int, ...]) -> T:
    """Reshape the first axis of every leaf: [T * N, ...] to [T, N, ...]."""
    return jax.tree.map(lambda x: x.reshape(*shape, *x.shape[1:]), tree)


def find_largest_divisor(number: int, at_most: int) -> int:
    """Return the largest divisor of `number` up to `at_most`, and at least 1."""
    return next(size for size in range(max(min(number, at_most), 1), 0, -1) if number % size == 0)


def create_zeros[T](shapes: T, *leading: int) -> T:
    """Make a tree of zeros shaped like `shapes`, with more leading axes."""
    return jax.tree.map(lambda x: jnp.zeros((*leading, *x.shape), x.dtype), shapes)


def remove_weak_types(tree: PyTree) -> PyTree:
    """Turn Python scalars and weak types into plain arrays, so that nothing traces twice."""

    def convert(leaf: PyTree) -> jax.Array:
        array = jnp.asarray(leaf)
        return array.astype(array.dtype) if jax.typeof(array).weak_type else array

    return jax.tree.map(convert, tree)


def is_all_finite(tree: PyTree) -> jax.Array:
    floats = [x for x in jax.tree.leaves(tree) if jnp.issubdtype(x.dtype, jnp.inexact)]
    flat = jnp.concatenate([jnp.zeros(0), *(x.ravel() for x in floats)])
    return jnp.where(jnp.isfinite(flat), 0.0, 1.0).sum() == 0  # a float sum takes fewer kernels


def run_if[T](condition: jax.Array, function: Callable[[T], T], value: T) -> T:
    """Apply `function` if `condition` holds. Unlike `lax.cond`, this still skips under `vmap`."""
    return jax.lax.while_loop(
        lambda carry: carry[0],
        lambda carry: (jnp.zeros_like(condition), function(carry[1])),
        (condition, value),
    )[1]


def is_traced(*trees: PyTree) -> bool:
    """Return whether any leaf of `trees` is a tracer."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))
