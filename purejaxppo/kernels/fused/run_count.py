"""Chooses between two implementations by the number of runs in the enclosing `vmap`s."""

import functools
from collections.abc import Callable

import jax
from jax.custom_batching import custom_vmap

type Constants = list[list[jax.Array]]
type Variant = Callable[[Constants], list[jax.Array]]


def select_by_run_count[T](few: Callable[[], T], many: Callable[[], T], threshold: int) -> T:
    """Return `many()` if `vmap` runs this at least `threshold` times, and otherwise `few()`."""
    # Tracing turns all that the functions read, also through a user's hook, into arguments.
    jaxprs, shapes = zip(
        *(jax.make_jaxpr(f, return_shape=True)() for f in (few, many)), strict=True
    )

    def evaluate(index: int, constants: Constants) -> list[jax.Array]:
        return jax.core.eval_jaxpr(jaxprs[index], constants[index])

    def select(variants: list[Variant], run_count: int) -> Variant:
        selected = custom_vmap(variants[run_count >= threshold])

        @selected.def_vmap
        def add_axis(size: int, is_batched: list, constants: Constants) -> tuple[list, list[bool]]:
            axes = jax.tree.map(lambda batched: 0 if batched else None, tuple(is_batched))
            outputs = select([jax.vmap(x, axes) for x in variants], run_count * size)(constants)
            return outputs, [True] * len(outputs)

        return selected

    variants: list[Variant] = [functools.partial(evaluate, index) for index in (0, 1)]
    outputs = select(variants, 1)([list(jaxpr.consts) for jaxpr in jaxprs])
    return jax.tree.unflatten(jax.tree.structure(shapes[0]), outputs)
