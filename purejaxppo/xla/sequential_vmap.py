"""Turns a `vmap` over runs into a loop on a CPU."""

from collections.abc import Callable

import jax
from jax.custom_batching import custom_vmap

from purejaxppo.support.trees import PyTree
from purejaxppo.xla.platform import is_cpu


def map_runs_sequentially[T](function: Callable[[], T]) -> T:
    """Return `function()`. Under `vmap` on a CPU, the runs execute one after another."""
    # Tracing turns all that the function reads, also through a user's hook, into arguments.
    traced, shapes = jax.make_jaxpr(function, return_shape=True)()

    @custom_vmap
    def evaluate(arrays: list[jax.Array]) -> list[jax.Array]:
        return jax.core.eval_jaxpr(traced.jaxpr, arrays)

    @evaluate.def_vmap
    def evaluate_batch(size: int, is_batched: list[list[bool]], arrays: list[jax.Array]) -> PyTree:
        batched = {index: array for index, array in enumerate(arrays) if is_batched[0][index]}

        def merge_arrays(run: dict[int, jax.Array]) -> list[jax.Array]:
            return [run.get(index, array) for index, array in enumerate(arrays)]

        def run_loop() -> list[jax.Array]:
            return jax.lax.map(lambda run: evaluate(merge_arrays(run)), batched)

        def run_batch() -> list[jax.Array]:
            return jax.vmap(lambda run: evaluate.fun(merge_arrays(run)))(batched)

        # Even with another default device, committed arguments may move the program to a CPU.
        outputs = (
            run_loop() if is_cpu() else jax.lax.platform_dependent(cpu=run_loop, default=run_batch)
        )
        return outputs, [True] * len(outputs)

    return jax.tree.unflatten(jax.tree.structure(shapes), evaluate(list(traced.consts)))
