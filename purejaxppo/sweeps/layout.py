"""Distributes independent runs over the devices."""

import math
from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import numpy as np
from jax.extend.core import Jaxpr, subjaxprs
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from purejaxppo.support.trees import PyTree, find_largest_divisor


class Layout(NamedTuple):
    """Each of `device_count` devices has `per_device` runs, and vmaps `width` at a time."""

    device_count: int
    per_device: int
    width: int

    @classmethod
    def plan(cls, run_count: int, device_count: int, max_width: int) -> Self:
        per_device = math.ceil(run_count / device_count)
        if jax.process_count() == 1:  # otherwise every process must take part
            device_count = math.ceil(run_count / per_device)
        if get_device_memory() is None:  # on a CPU, padding costs as much as a run
            return cls(device_count, per_device, find_largest_divisor(per_device, max_width))
        iterations = math.ceil(per_device / max_width)
        width = math.ceil(per_device / iterations)
        return cls(device_count, iterations * width, width)

    @property
    def size(self) -> int:
        """The number of runs with padding, which repeats the last run."""
        return self.device_count * self.per_device

    @property
    def sharding(self) -> NamedSharding:
        mesh = Mesh(np.array(jax.devices()[: self.device_count]), ("runs",))
        return NamedSharding(mesh, PartitionSpec("runs"))

    def shard[T](self, tree: T) -> T:
        """Pad a tree [runs, ...] on the host to [size, ...], and copy it to the devices."""

        def shard_array(array: np.ndarray) -> jax.Array:
            array = array[np.minimum(np.arange(self.size), len(array) - 1)]
            if self.device_count == 1:
                return jax.device_put(array)
            return jax.make_array_from_callback(array.shape, self.sharding, array.__getitem__)

        return jax.tree.map(shard_array, tree)

    def constrain[T](self, tree: T) -> T:
        """Under `jit`, give a tree [size, ...] the sharding that `shard` does."""
        if self.device_count == 1:
            return tree
        return jax.lax.with_sharding_constraint(tree, self.sharding)

    def map(self, function: Callable[..., PyTree], batched: PyTree, shared: PyTree) -> PyTree:
        """Stack `function(batched[i], shared)` over the runs. The devices do not communicate."""

        def map_shard(batched: PyTree, shared: PyTree) -> PyTree:
            batch_size = self.width if self.width > 1 else None
            return jax.lax.map(lambda run: function(run, shared), batched, batch_size=batch_size)

        if self.device_count == 1:
            return map_shard(batched, shared)
        mesh, spec = self.sharding.mesh, self.sharding.spec
        return jax.shard_map(
            map_shard, mesh=mesh, in_specs=(spec, PartitionSpec()), out_specs=spec, check_vma=False
        )(batched, shared)


def get_device_memory() -> int | None:
    """Return the bytes that JAX may use on an accelerator; None on a CPU."""
    return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")


def count_bytes(arrays: PyTree) -> int:
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(arrays) if hasattr(x, "dtype"))


def estimate_memory(program: Jaxpr) -> int:
    """Return the bytes that `program` needs if no buffer is fused, or reused outside loops."""
    outputs = [value.aval for equation in program.eqns for value in equation.outvars]
    return count_bytes(outputs) + max(map(estimate_memory, subjaxprs(program)), default=0)
