"""Calls NumPy code from inside a compiled program."""

from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from purejaxppo.support.host_errors import record_host_errors
from purejaxppo.support.trees import PyTree


def call_host(
    fill: Callable[[list[np.ndarray], list[np.ndarray]], None],
    shapes: Sequence[jax.ShapeDtypeStruct],
    *arrays: jax.Array,
) -> list[jax.Array]:
    """Return arrays of `shapes`, which `fill(outputs, inputs)` writes.

    Under `vmap` it is called once, and all its arrays have the mapped axes first.
    """
    rank = arrays[0].ndim

    @record_host_errors()
    def fill_buffers(_: object, outputs: PyTree, *inputs: PyTree) -> None:
        fill(list(map(np.asarray, outputs)), list(map(np.asarray, inputs)))

    def fill_copies(*inputs: jax.Array) -> list[np.ndarray]:
        batch = inputs[0].shape[: inputs[0].ndim - rank]
        outputs = [np.empty((*batch, *x.shape), x.dtype) for x in shapes]
        fill_buffers(None, outputs, *inputs)
        return outputs

    # A CPU's buffers need no copy, which saves most of the cost of a call.
    return jax.lax.platform_dependent(
        *arrays,
        cpu=buffer_callback(fill_buffers, list(shapes), vmap_method="broadcast_all"),
        default=lambda *xs: jax.pure_callback(
            fill_copies, list(shapes), *xs, vmap_method="broadcast_all"
        ),
    )
