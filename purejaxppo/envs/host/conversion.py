"""Converts between the arrays of a Gymnasium space and the 32-bit arrays of a program."""

import jax
import numpy as np
from gymnasium.spaces import Box, Dict, Space, Tuple

from purejaxppo.envs import spaces
from purejaxppo.support.trees import PyTree


def get_obs_shapes(space: Space) -> PyTree:
    """Return an observation's shapes, with at most 32 bits for each number."""
    if isinstance(space, Dict):
        return {name: get_obs_shapes(part) for name, part in space.items()}
    if isinstance(space, Tuple):
        return tuple(map(get_obs_shapes, space))
    if space.shape is None or space.dtype is None:
        raise TypeError(f"observations must be arrays of fixed shapes, not {space}")
    dtype = f"{space.dtype.kind}{min(space.dtype.itemsize, 4)}"
    return jax.ShapeDtypeStruct(space.shape, np.dtype(dtype))


def convert_obs(
    obs: PyTree, shapes: PyTree, batch_shape: tuple[int, ...], label: str = "observation"
) -> PyTree:
    """Return `obs` with the containers and dtypes of `shapes`; raise if a value would change."""
    if isinstance(shapes, dict | tuple):
        keys = shapes if isinstance(shapes, dict) else range(len(shapes))
        parts = {k: convert_obs(obs[k], shapes[k], batch_shape, f"{label}[{k!r}]") for k in keys}
        return parts if isinstance(shapes, dict) else tuple(parts.values())
    array, shape = np.asarray(obs), (*batch_shape, *shapes.shape)
    if array.shape != shape:
        if array.squeeze().shape != tuple(size for size in shape if size != 1):
            raise ValueError(f"the {label} has shape {array.shape}, but its space gives {shape}")
        array = array.reshape(shape)
    return array if array.dtype == shapes.dtype else _cast_obs(array, shapes.dtype, label)


def _cast_obs(array: np.ndarray, dtype: np.dtype, label: str) -> np.ndarray:
    with np.errstate(over="ignore", invalid="ignore"):
        converted = array.astype(dtype)
    is_changed = np.isinf(converted) != np.isinf(array) if dtype.kind == "f" else converted != array
    if is_changed.any():
        raise ValueError(
            f"the {label} holds {array[is_changed][0]}, which does not fit {dtype}, the dtype of "
            "its space in at most 32 bits; rescale it, or declare it as a float32 Box"
        )
    return converted


def are_equal(obs: PyTree, other: PyTree) -> bool:
    return jax.tree.all(jax.tree.map(lambda x, y: np.array_equal(x, y, equal_nan=True), obs, other))


def check_action_range(space: Space) -> None:
    """Raise if `space` has integers that a program's int32 actions cannot hold."""
    if not spaces.has_bounds(space) or space.dtype.kind not in "iu":  # type: ignore[union-attr]
        return
    low, high = spaces.get_bounds(space, float)
    limits = np.iinfo(np.int32)
    if np.any(low < limits.min) or np.any(high > limits.max):
        raise ValueError(
            f"the action space {space} has values that do not fit int32; shift them with an "
            "action wrapper, or use a float32 Box and round the action in step"
        )


def convert_action(action: np.ndarray, space: Space) -> np.ndarray:
    """Return a copy of `action` [N, ...] that `space` contains, with 0 in place of a NaN."""
    if action.dtype.kind != "f":
        return action.astype(space.dtype)
    assert isinstance(space, Box)
    # The program clips to bounds that are rounded to float32, and so may lie outside these.
    action = np.where(np.isnan(action), 0, action)
    return np.minimum(np.maximum(action, space.low), space.high).astype(space.dtype, copy=False)
