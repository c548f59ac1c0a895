"""Lets XLA divide a vmapped kernel's runs between devices, instead of running all on each."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import Mesh, NamedSharding, PartitionSpec

type VmapAxis = tuple[int, tuple[bool, ...]]
"""The size of a `vmap`, and which operands have its axis."""


def partition_runs(
    launch: Callable[..., Sequence[jax.Array]],
    bind: Callable[..., Sequence[jax.Array]],
    operands: Sequence[jax.Array],
    vmap_axes: Sequence[VmapAxis],
    result_ranks: Sequence[int],
) -> list[jax.Array]:
    """Return `launch(*operands, vmap_axes=...)`, or on each device `bind` with its own sizes.

    XLA calls back for `bind` while it compiles, outside the MLIR context that `launch` needs.
    `result_ranks` do not count the `vmap` axes.
    """
    if not vmap_axes:
        return list(launch(*operands, vmap_axes=vmap_axes))
    all_axes = range(len(vmap_axes))
    own_axes = [[x for x in all_axes if vmap_axes[x][1][i]] for i in range(len(operands))]

    def create_shard_function(mesh: Mesh, _: Any, results: list[jax.ShapeDtypeStruct]) -> Any:
        sharding, shape = results[0].sharding, results[0].shape
        spec = [*sharding.spec, *[None] * len(shape)]
        local_axes = [
            (n, x[1]) for n, x in zip(sharding.shard_shape(shape), vmap_axes, strict=False)
        ]

        def shard_axes(axes: Sequence[int]) -> NamedSharding:
            return NamedSharding(mesh, PartitionSpec(*(spec[axis] for axis in axes)))

        return (
            mesh,
            lambda *shards: list(bind(*shards, vmap_axes=tuple(local_axes))),
            [shard_axes(all_axes)] * len(results),
            tuple(map(shard_axes, own_axes)),
        )

    # In the rule, arrays share the names of the `vmap` axes; every other axis has its own name.
    names = (f"own{index}" for index in itertools.count())

    def name_axes(axes: Sequence[int], own_rank: int) -> str:
        return " ".join([*(f"run{axis}" for axis in axes), *itertools.islice(names, own_rank)])

    inputs = [name_axes(x, y.ndim - len(x)) for x, y in zip(own_axes, operands, strict=True)]
    outputs = [name_axes(all_axes, rank) for rank in result_ranks]
    call = custom_partitioning(lambda *arrays: list(launch(*arrays, vmap_axes=vmap_axes)))
    call.def_partition(
        create_shard_function, sharding_rule=f"{', '.join(inputs)} -> {', '.join(outputs)}"
    )
    return call(*operands)
