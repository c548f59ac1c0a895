"""Shards a run's environments over devices. With one device, every operation is the identity."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from jax.flatten_util import ravel_pytree
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from purejaxppo.algorithm.state import State
from purejaxppo.config.pytree import Config
from purejaxppo.support.trees import PyTree
from purejaxppo.xla.prng import fold_in
from purejaxppo.xla.sharding import shard_map

AXIS = "envs"


class Devices(NamedTuple):
    """The devices of one run. The collectives work inside `shard_function`."""

    device_count: int
    shard_count: int  # of the environments; with split="networks", every device has them all

    @classmethod
    def from_config(cls, config: Config) -> "Devices":
        return cls(config.num_devices, config.env_shares)

    def create_mesh(self) -> Mesh:
        """Use the first devices; under `jax.distributed`, equally many of each process."""
        available, process_count = jax.devices(), jax.process_count()
        if self.device_count > len(available):
            raise ValueError(
                f"num_devices={self.device_count}, but JAX has only {len(available)}: {available}. "
                "Lower it or, on a CPU, call tune_cpu(num_devices=...) first or set "
                "JAX_NUM_CPU_DEVICES"
            )
        local_count, remainder = divmod(self.device_count, process_count)
        groups = [[d for d in available if d.process_index == i] for i in range(process_count)]
        sizes = list(map(len, groups))
        if remainder or local_count > min(sizes):
            raise ValueError(
                f"num_devices={self.device_count} does not divide equally over {process_count} "
                f"processes with {sizes} devices; use {process_count * min(sizes)}"
            )
        return Mesh(np.ravel([group[:local_count] for group in groups]), (AXIS,))

    def shard_function[F: Callable[..., tuple[State, PyTree]]](self, function: F) -> F:
        """Run `function(state, arguments)` on every device, with its shard of the environments."""
        if self.device_count == 1:
            return function
        return shard_map(function, self.create_mesh(), (self._get_specs(), PartitionSpec()))

    def shard_state(self, state: State) -> State:
        """Shard a state or a batch of them as `shard_function` does, so that it compiles once."""
        if self.device_count == 1:
            return jax.device_put(state)
        mesh = self.create_mesh()

        def shard_array(spec: PartitionSpec, array: jax.Array) -> jax.Array:
            sharding = NamedSharding(mesh, spec)
            if jax.process_count() == 1 or not getattr(array, "is_fully_addressable", True):
                return jax.device_put(array, sharding)
            # device_put would send every process's whole copy to all others, to compare them.
            return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)

        specs = jax.tree.broadcast(self._get_specs(len(state.batch_shape)), state)
        return jax.tree.map(shard_array, specs, state)

    def get_local_key(self, key: jax.Array) -> jax.Array:
        return key if self.shard_count == 1 else fold_in(key, jax.lax.axis_index(AXIS))

    def sum[T](self, tree: T) -> T:
        return tree if self.shard_count == 1 else jax.lax.psum(tree, AXIS)

    def average[T](self, tree: T) -> T:
        """Average a tree of floats, in one collective."""
        if self.shard_count == 1:
            return tree
        vector, unravel = ravel_pytree(tree)
        return unravel(jax.lax.pmean(vector, AXIS))

    def gather[T](self, tree: T) -> T:
        """Concatenate every device's [T, n, ...] into [T, N, ...]."""
        return tree if self.shard_count == 1 else jax.lax.all_gather(tree, AXIS, axis=1, tiled=True)

    def get_local_shard(self, array: jax.Array) -> jax.Array:
        """Take this device's [T, n] out of [T, N]."""
        if self.shard_count == 1:
            return array
        return array.reshape(len(array), self.shard_count, -1)[:, jax.lax.axis_index(AXIS)]

    def _get_specs(self, batch_rank: int = 0) -> State:
        specs: dict[str, PyTree] = dict.fromkeys(State.__annotations__, PartitionSpec())
        if self.shard_count > 1:
            specs["workers"] = PartitionSpec(*[None] * batch_rank, AXIS)
        return State(**specs)
