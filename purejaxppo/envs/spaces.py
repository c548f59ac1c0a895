"""Space classes for adapters, and functions that read the spaces of any library."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from purejaxppo.support.eager_checks import check_if_concrete
from purejaxppo.support.trees import is_traced

type Space = Any
"""Libraries share no base class or attribute; `n`, `nvec`, `low` or `spaces` marks the kind."""
type Array = np.ndarray | jax.Array
type Bounds = tuple[jax.Array, jax.Array]
"""The lowest and highest continuous action, each shaped like an action."""

# Each value of an integer Box action has a logit.
MAX_INTEGER_BOX_VALUES = 4096


class MultiDiscrete:
    """A space of integer arrays.

    Args:
        nvec: The number of values of each element; a list of any shape.
        start: The lowest value; one integer, or one for each element.

    Raises:
        ValueError: If `nvec` is not positive integers, or `start` does not match it.
    """

    def __init__(self, nvec: Sequence | Array, *, start: int | Sequence | Array = 0) -> None:
        counts, starts = np.asarray(nvec), np.asarray(start)
        if not counts.ndim or counts.dtype.kind not in "iu" or not (counts > 0).all():
            raise ValueError(f"MultiDiscrete needs a list of positive integers, not {nvec!r}")
        if starts.dtype.kind not in "iu" or starts.shape not in ((), counts.shape):
            raise ValueError(
                f"start must be an integer, or integers of nvec's shape {counts.shape}, "
                f"not {start!r}"
            )
        self.nvec = tuple(counts.tolist())
        self.start = np.broadcast_to(starts, counts.shape).astype(np.int32)
        self.shape = counts.shape
        self.dtype = jnp.int32

    def sample(self, key: jax.Array) -> jax.Array:
        return jax.random.randint(key, self.shape, 0, np.array(self.nvec), self.dtype) + self.start

    def contains(self, x: jax.Array) -> jax.Array:
        return jnp.all((x >= self.start) & (x < self.start + np.array(self.nvec)))

    def __repr__(self) -> str:
        start = f", start={self.start.tolist()}" if self.start.any() else ""
        return f"MultiDiscrete({list(self.nvec)}{start})"


@dataclass(frozen=True)
class Discrete:
    """The integers from 0 to `n - 1`."""

    n: int


@dataclass(frozen=True)
class Box:
    """Float arrays of `shape`, between bounds that broadcast to it."""

    low: ArrayLike
    high: ArrayLike
    shape: tuple[int, ...]


def get_array_module(*values: object) -> ModuleType:
    """Return NumPy unless a value is traced, so that concrete values stay concrete inside `jit`."""
    return jnp if is_traced(values) else np


def is_multi_binary(space: Space) -> bool:
    """Gymnasium's MultiBinary has an `n`, as Discrete does, but it is the space's shape."""
    shape = getattr(space, "shape", ())
    return bool(shape) and hasattr(space, "n") and np.array_equal(np.ravel(space.n), shape)


def is_categorical(space: Space) -> bool:
    """Whether `space` is a Discrete or a MultiDiscrete."""
    return hasattr(space, "nvec") or (hasattr(space, "n") and not is_multi_binary(space))


def has_bounds(space: Space) -> bool:
    return any(hasattr(space, attribute) for attribute in ("n", "nvec", "low"))


def get_shape(space: Space) -> tuple[int, ...]:
    """A Box's shape may be written as an integer, or as None to follow the bounds."""
    if is_categorical(space):
        return np.shape(getattr(space, "nvec", 0))
    if getattr(space, "shape", None) is None:
        return np.broadcast_shapes(_to_array(space.low).shape, _to_array(space.high).shape)
    return tuple(map(int, np.ravel(space.shape)))


def get_bounds(space: Space, dtype: DTypeLike = np.float32) -> tuple[Array, Array]:
    """Return the lowest and highest value of each element, as arrays of the space's shape."""
    if is_categorical(space):
        low = _to_array(getattr(space, "start", 0), dtype)
        high = low + _to_array(space.nvec if hasattr(space, "nvec") else space.n, dtype) - 1
    else:
        bounds = (0, 1) if is_multi_binary(space) else (space.low, space.high)
        low, high = (_to_array(bound, dtype) for bound in bounds)
    return _broadcast("low", low, get_shape(space)), _broadcast("high", high, get_shape(space))


def get_choices(space: Space) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Return each integer's number of values, and their lowest values (empty if all are 0)."""
    low, high = get_bounds(space, float)  # float64 is exact for every int32
    if is_traced(low, high):  # the range sets the size of a network's layer
        raise TypeError(
            f"the range of the integer space {type(space).__name__} depends on a traced "
            "env_params field; declare that field with struct.field(pytree_node=False)"
        )
    if not is_categorical(space):
        validate_bounds("the action space", low, high)
    starts = np.ceil(low).ravel()
    counts = np.floor(high).ravel() - starts + 1
    if not counts.size or counts.min() < 1:
        raise ValueError(f"{space} has no values; each of its sizes must be at least 1")
    if not is_categorical(space) and counts.max() > MAX_INTEGER_BOX_VALUES:
        raise ValueError(
            f"each element of the integer action space {space} must have 1 to "
            f"{MAX_INTEGER_BOX_VALUES} values; use a float32 Box and round the action in step"
        )
    return tuple(map(int, counts)), tuple(map(int, starts)) if starts.any() else ()


def validate_bounds(label: str, low: Array, high: Array) -> None:
    """Raise if bounds are inverted or NaN, or enclose no finite value, unless `jit` hides them."""

    def validate(stacked: Array) -> None:
        low, high = np.moveaxis(np.asarray(stacked), -1, 0)
        if (is_valid := _is_valid_range(low, high)).all():
            return
        index = tuple(np.argwhere(~is_valid)[0].tolist())
        location = f" at index {list(index)}" if low.size > 1 else ""
        has_nan = np.isnan([low[index], high[index]]).any()
        cause = "a bound is NaN" if has_nan else "low is not below high"
        raise ValueError(
            f"{label} has invalid bounds low={low[index]:g}, high={high[index]:g}{location}: "
            f"{cause}. Check the space and env_params"
        )

    # As one array, so that both bounds have the leading axes of any enclosing vmap.
    check_if_concrete(validate, get_array_module(low, high).stack([low, high], -1))


def to_action_bounds(low: Array, high: Array) -> Bounds:
    """Convert to JAX arrays. Traced bounds cannot raise, so invalid ones give NaN actions."""
    if not is_traced(low, high):
        return jnp.asarray(low), jnp.asarray(high)
    is_valid = _is_valid_range(low, high)
    return jnp.where(is_valid, low, np.nan), jnp.where(is_valid, high, np.nan)


def flatten_space(space: Space, name: str = "") -> dict[str, Space]:
    """Flatten Dict and Tuple spaces, with the names that `flatten_with_names` gives to arrays."""
    parts = getattr(space, "spaces", space)
    if not isinstance(parts, Mapping | Sequence):
        return {} if space is None else {name: space}
    flattened: dict[str, Space] = {}
    for key, part in parts.items() if isinstance(parts, Mapping) else enumerate(parts):
        flattened |= flatten_space(part, f"{name}/{key}" if name else str(key))
    return flattened


def _is_valid_range(low: Array, high: Array) -> Array:
    return (low <= high) & (low < np.inf) & (high > -np.inf)


def _to_array(bound: ArrayLike, dtype: DTypeLike = np.float32) -> Array:
    with np.errstate(over="ignore"):  # the largest float64, for "no bound", becomes infinity
        return get_array_module(bound).asarray(bound, dtype)


def _broadcast(name: str, bound: Array, shape: tuple[int, ...]) -> Array:
    bound = bound.reshape(()) if bound.size == 1 else bound
    try:
        return get_array_module(bound).broadcast_to(bound, shape)
    except ValueError:
        raise ValueError(
            f"a Box's {name} has shape {bound.shape}, which does not broadcast to the "
            f"Box's shape {shape}"
        ) from None
