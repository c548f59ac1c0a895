"""A `shard_map` that accepts empty arrays, and a way to give each device its own job."""

import functools
from collections.abc import Callable, Sequence

import jax
import numpy as np

from purejaxppo.support.trees import PyTree, create_zeros
from purejaxppo.xla.packing import pack_tree


def shard_map(function: Callable[..., PyTree], mesh: jax.sharding.Mesh, specs: PyTree) -> PyTree:
    """Shard a function whose arguments and results both have the partition `specs`."""

    def call_without_empty_inputs(*arguments: PyTree) -> PyTree:
        # An input or a closed-over array of size 0 can crash the partitioner of jaxlib 0.11.
        traced, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
        inputs = (traced.consts, jax.tree.leaves(arguments))
        constants, leaves = jax.tree.map(lambda x: x if np.size(x) else create_zeros(x), inputs)
        outputs = jax.core.eval_jaxpr(traced.jaxpr, constants, *leaves)
        return jax.tree.unflatten(jax.tree.structure(shapes), outputs)

    # With check_vma, differentiation would sum gradients in one collective for each parameter.
    return jax.shard_map(
        call_without_empty_inputs, mesh=mesh, in_specs=specs, out_specs=specs, check_vma=False
    )


def dispatch_jobs[T](jobs: Sequence[Callable[[], T]], axis: str) -> list[T]:
    """Run one job on each device along `axis`, and return all results to every device."""
    jitted = [jax.jit(job) for job in jobs]  # so that `eval_shape` and the call share one trace
    zeros = [create_zeros(job.eval_shape()) for job in jitted]

    def run_job(index: int) -> PyTree:
        return pack_tree([*zeros[:index], jitted[index](), *zeros[index + 1 :]])[0]

    branches = [functools.partial(run_job, index) for index in range(len(jobs))]
    words = jax.lax.psum(jax.lax.switch(jax.lax.axis_index(axis), branches), axis)
    # Behind a barrier, the code that reads the results compiles once for all jobs.
    return jax.lax.optimization_barrier(pack_tree(zeros)[1](words))
