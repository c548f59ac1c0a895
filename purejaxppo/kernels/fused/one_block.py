"""All gradient steps of an update as one kernel, in which Adam's state stays on the chip."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from purejaxppo.kernels.compiler import intrinsics
from purejaxppo.kernels.compiler.intrinsics import Buffer
from purejaxppo.kernels.compiler.launch import count_scratch_bytes, launch_kernel
from purejaxppo.kernels.fused import tiles
from purejaxppo.kernels.fused.gradients import (
    THREAD_COUNT,
    GradientThread,
    MinibatchProblem,
    Samples,
)
from purejaxppo.kernels.fused.optimizer import KernelOptimizer, TrainState
from purejaxppo.kernels.fused.parameters import load_tiles, store_tiles
from purejaxppo.kernels.target import Target
from purejaxppo.support.trees import PyTree


def _load_private(buffer: Buffer, like: PyTree) -> PyTree:
    """Read this thread's part of a buffer [vectors, threads, 4] into the structure of `like`."""
    vector, unravel = ravel_pytree(like)
    offsets = 4 * THREAD_COUNT * np.arange(len(buffer))
    loaded = intrinsics.load_vectors(buffer, 4 * intrinsics.get_thread_index(), offsets, 4)
    return unravel(loaded.ravel()[: len(vector)])


def _store_private(buffer: Buffer, tree: PyTree) -> None:
    vector, offsets = ravel_pytree(tree)[0], 4 * THREAD_COUNT * np.arange(len(buffer))
    vectors = jnp.pad(vector, (0, -len(vector) % 4)).reshape(-1, 4)
    intrinsics.store_vectors(buffer, 4 * intrinsics.get_thread_index(), offsets, vectors)


def run_in_one_block(
    problem: MinibatchProblem, optimizer: KernelOptimizer, state: TrainState, target: Target
) -> TrainState:
    def run_all_steps(
        inputs: tuple[Samples, TrainState], outputs: TrainState, scratch: PyTree
    ) -> None:
        gradient_scratch, sums_scratch, moment_buffers = scratch
        thread = GradientThread(problem, inputs[0], gradient_scratch, 0, problem.tile_count)

        def store_moments(state: TrainState) -> TrainState:
            for name, buffer in moment_buffers.items():
                _store_private(buffer, getattr(state, name))
            return state._replace(**dict.fromkeys(moment_buffers))

        def load_moments(state: TrainState) -> TrainState:
            return state._replace(
                **{name: _load_private(x, state.params) for name, x in moment_buffers.items()}
            )

        def run_step(carry: PyTree) -> PyTree:
            step, state, prefetch = carry
            gradients, metrics, prefetch = thread.compute_gradients(state.params, step, prefetch)
            square = sum(jnp.square(tile).sum() for tile in jax.tree.leaves(gradients))
            sums = tiles.reduce_sums(thread.position, sums_scratch, jnp.hstack([square, metrics]))
            state = optimizer.apply_gradients(
                load_moments(state), gradients, sums[:, 0], sums[0, 1:], thread.is_critic
            )
            return step + 1, store_moments(state), prefetch

        initial = [load_tiles(buffer, thread.addresses) for buffer in inputs[1][:3]]
        state = TrainState._make([*initial, jnp.zeros(outputs.totals.shape)])
        _, state, _ = intrinsics.run_while(
            lambda carry: (carry[0] < problem.step_count) & carry[1].is_running,
            run_step,
            (jnp.int32(0), store_moments(state), thread.start_prefetch(jnp.int32(0))),
        )
        for buffer, layers in zip(outputs[:3], load_moments(state)[:3], strict=True):
            store_tiles(buffer, 0, thread.addresses, layers)
        intrinsics.store(outputs.totals, 0, np.arange(len(state.totals)), state.totals)

    scratch = problem.scratch, tiles.get_sums_scratch(1 + problem.metric_count)
    # Each moment that fits is kept in shared memory; in registers it would spill.
    moment = jax.ShapeDtypeStruct(
        (-(-problem.layout.values_per_thread // 4), THREAD_COUNT, 4), jnp.float32
    )
    fitting_count = (
        target.shared_memory_bytes - count_scratch_bytes(scratch)
    ) // count_scratch_bytes(moment)
    moments = dict.fromkeys(TrainState._fields[1:3][:fitting_count], moment)
    inputs = problem.samples, state._replace(totals=None)
    return launch_kernel(
        run_all_steps, inputs, state, (*scratch, moments), thread_count=THREAD_COUNT
    )
