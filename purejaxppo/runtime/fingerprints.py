"""Describes any value by short strings, one for each of its parts."""

import contextlib
import dataclasses
import functools
import hashlib
import inspect
import logging
from collections.abc import Iterator, Mapping
from types import FunctionType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from purejaxppo.policy import Policy

type Fingerprint = dict[str, str]
"""By the path of each part, such as "env_params.gravity"."""

MAX_DEPTH = 12  # attributes can lead to the whole program


def compute_fingerprint(value: object, path: str = "", depth: int = MAX_DEPTH) -> Fingerprint:
    """Describe data by its content, and objects by their names and attributes."""
    return dict(_traverse(value, path, {}, depth))


def list_differences(saved: Fingerprint, given: Fingerprint) -> list[str]:
    """Describe the outermost parts that differ.

    A path that only one side has is no difference, since containers list their keys: it is an
    attribute cached on first use, or one that only another release records.
    """
    changed = [path for path in saved if given.get(path, saved[path]) != saved[path]]
    outermost = [p for p in changed if not any(p.startswith(f"{other}.") for other in changed)]
    return [f"{path} was {saved[path]} and is now {given[path]}" for path in outermost]


def get_name(value: object) -> str:
    """The name of a function or class, or of another object's class."""
    is_named = inspect.isroutine(value) or inspect.isclass(value)
    # From Python 3.14 on, a partial counts as a routine, though it has no name.
    return getattr(value if is_named else type(value), "__name__", type(value).__name__)


def _traverse(
    value: object, path: str, visited: dict[int, object], depth: int
) -> Iterator[tuple[str, str]]:
    if isinstance(value, jax.core.Tracer):
        return
    summary, parts = _split_value(value)
    yield path, summary
    if parts and depth and id(value) not in visited:
        visited[id(value)] = value
        for key, part in parts.items():
            yield from _traverse(part, f"{path}.{key}", visited, depth - 1)


def _split_value(value: object) -> tuple[str, Mapping[Any, object]]:
    """Return a summary of `value`, and the parts to describe in turn."""
    if isinstance(value, str | int | None):
        return repr(value), {}
    if isinstance(value, jax.Array | np.ndarray | np.generic | float):
        return _summarize_array(value), {}
    if isinstance(value, Mapping):
        parts = {key: part for key, part in value.items() if isinstance(key, str | int)}
        return f"{{{', '.join(sorted(map(str, parts)))}}}", parts
    if isinstance(value, tuple | list):
        if all(isinstance(part, str | int) for part in value):
            text = repr(tuple(value))
            return text if len(text) <= 60 else _compute_digest(text.encode()), {}
        names = getattr(value, "_fields", range(len(value)))
        return f"{len(value)} items", dict(zip(names, value, strict=True))
    if isinstance(value, Policy):  # a format migration may rewrite its other fields
        return get_name(value), {"params": value.params}
    if isinstance(value, functools.partial):
        return "partial", {"func": value.func, "args": value.args, "keywords": value.keywords}
    if inspect.ismethod(value):
        return get_name(value), {"self": value.__self__}
    if inspect.isclass(value) or isinstance(value, logging.Logger):
        return get_name(value), {}
    if inspect.ismodule(value):
        return value.__name__.partition(".")[0], {}
    attributes = getattr(value, "__dict__", {})
    if "__wrapped__" in attributes:  # by jit, say
        return _split_value(attributes["__wrapped__"])
    if inspect.isfunction(value):
        return get_name(value), _get_captured_numbers(value)
    if dataclasses.is_dataclass(value):
        attributes = {f.name: getattr(value, f.name, None) for f in dataclasses.fields(value)}
    return get_name(value), attributes


def _get_captured_numbers(function: FunctionType) -> dict[str, float]:
    numbers = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # not assigned yet
            if isinstance(cell.cell_contents, int | float):
                numbers[name] = cell.cell_contents
    return numbers


def _summarize_array(value: jax.Array | np.ndarray | np.generic | float) -> str:
    if isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
        value = jax.random.key_data(value)
    array = np.asarray(value)
    if array.dtype == object:
        return f"{list(array.shape)} objects"
    # A number is float32 once it has been through jit, and is then still the same number.
    array = array.astype(jax.dtypes.canonicalize_dtype(array.dtype))
    if array.ndim:
        return f"{list(array.shape)} {_compute_digest(array.tobytes())}"
    if array.dtype.kind == "f":
        return f"{float(np.format_float_scientific(array.flat[0])):.9g}"
    return str(array)


def _compute_digest(content: bytes) -> str:
    return "#" + hashlib.sha256(content).hexdigest()[:12]
