"""A base for jitted entry points that do work outside their compiled program."""

import functools
from collections.abc import Callable

import jax

from purejaxppo.support.trees import PyTree


class JitWrapper[**P, R]:
    """Has the `lower`, `trace` and so on of `jax.jit(function)`. A subclass adds `__call__`."""

    def __init__(self, function: Callable[P, R]) -> None:
        functools.update_wrapper(self, function)  # type: ignore[arg-type]
        self._function = function
        self._jitted: Callable[P, R] = jax.jit(function)

    def __getattr__(self, name: str) -> PyTree:
        # As instance attributes, `jax.vmap` would copy these, and they would ignore its mapping.
        if name not in ("lower", "trace", "eval_shape", "clear_cache"):
            raise AttributeError(name)
        return getattr(self._jitted, name)
