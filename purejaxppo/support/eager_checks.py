"""Host-side checks of array values that also work under `jax.vmap`, with no host callback."""

from collections.abc import Callable

from jax.custom_batching import custom_vmap

from purejaxppo.support.trees import is_traced


def check_if_concrete[T](check: Callable[[T], None], tree: T) -> None:
    """Call `check(tree)`, with a leading axis for each enclosing `vmap`, outermost first.

    Under `jit` or `scan` the values are unknown, and `check` is not called.
    """
    if not is_traced(tree):
        check(tree)
        return

    # A batching rule receives the arrays that the innermost `vmap` maps over.
    def check_batch(size: int, batched: object, batch: T) -> tuple[None, None]:
        check_if_concrete(check, batch)
        return None, None

    no_op = custom_vmap(lambda _: None)
    no_op.def_vmap(check_batch)
    no_op(tree)
