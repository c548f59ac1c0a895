"""Gradient steps on minibatches that are spread over blocks: two kernels and a sum for each."""

import jax
import jax.numpy as jnp
import numpy as np

from purejaxppo.algorithm.sharding import Devices
from purejaxppo.kernels.compiler import intrinsics
from purejaxppo.kernels.compiler.intrinsics import Buffer
from purejaxppo.kernels.compiler.launch import launch_kernel
from purejaxppo.kernels.fused import tiles
from purejaxppo.kernels.fused.gradients import (
    THREAD_COUNT,
    GradientThread,
    MinibatchProblem,
    Samples,
    get_gradient_scratch,
)
from purejaxppo.kernels.fused.optimizer import KernelOptimizer, Totals, TrainState
from purejaxppo.kernels.fused.parameters import load_tiles, store_tiles
from purejaxppo.kernels.target import Target
from purejaxppo.support.trees import PyTree, select_tree

UNROLLED_STEPS = 16  # XLA launches each iteration of a loop from the host


def _compute_spread_gradient(
    problem: MinibatchProblem, block_count: int, state: TrainState
) -> jax.Array:
    """Return the next minibatch's flat gradient, followed by its metrics."""
    tiles_per_block = -(-problem.tile_count // block_count)
    shape = (-(-problem.tile_count // tiles_per_block), problem.layout.size + problem.metric_count)

    def compute_partial_gradient(
        inputs: tuple[Samples, Buffer, Buffer], output: Buffer, scratch: PyTree
    ) -> None:
        samples, params, totals = inputs
        block = intrinsics.get_block_index()
        step = Totals.from_vector(
            intrinsics.load(totals, 0, np.arange(len(totals)))
        ).evaluated.astype(jnp.int32)
        thread = GradientThread(
            problem, samples, scratch[0], block * tiles_per_block, tiles_per_block
        )
        prefetch = thread.start_prefetch(step)
        gradients, metrics, _ = thread.compute_gradients(
            load_tiles(params, thread.addresses), step, prefetch
        )
        store_tiles(output, block * shape[1], thread.addresses, gradients)
        metrics = tiles.reduce_sums(thread.position, scratch[1], metrics)[0]
        intrinsics.store(
            output, block * shape[1], problem.layout.size + np.arange(len(metrics)), metrics
        )

    return launch_kernel(
        compute_partial_gradient,
        (problem.samples, state.params, state.totals),
        jax.ShapeDtypeStruct(shape, jnp.float32),
        (get_gradient_scratch(problem.layout), tiles.get_sums_scratch(problem.metric_count)),
        shape[0],
        THREAD_COUNT,
    ).sum(0)


def _apply_spread_gradient(
    problem: MinibatchProblem, optimizer: KernelOptimizer, state: TrainState, gradient: jax.Array
) -> TrainState:
    """Step one parameter in each thread. Every block computes both norms for itself."""
    size, actor_size = problem.layout.size, problem.layout.actor_size

    def step_parameters(
        inputs: tuple[TrainState, Buffer], outputs: TrainState, scratch: PyTree
    ) -> None:
        buffers, gradient = inputs
        thread_index = intrinsics.get_thread_index()
        index = jnp.minimum(intrinsics.get_block_index() * THREAD_COUNT + thread_index, size - 1)
        totals = intrinsics.load(buffers.totals, 0, np.arange(len(buffers.totals)))
        state = TrainState._make([*(intrinsics.load(x, index) for x in buffers[:3]), totals])
        own_gradient = intrinsics.load(gradient, index)
        metrics = intrinsics.load(gradient, size, np.arange(problem.metric_count))
        indices = thread_index + np.arange(0, size, THREAD_COUNT, dtype=np.int32)
        squares = jnp.square(intrinsics.load(gradient, jnp.minimum(indices, size - 1)))
        masks = jnp.stack([indices < actor_size, (indices >= actor_size) & (indices < size)])
        sums = tiles.reduce_sums(
            tiles.get_thread_position(), scratch, jnp.where(masks, squares, 0.0).sum(1)
        )
        stepped = optimizer.apply_gradients(
            state, own_gradient, sums.sum(0), metrics, index >= actor_size
        )
        state = select_tree(state.is_running, stepped, state)
        for buffer, value in zip(outputs[:3], state[:3], strict=True):
            intrinsics.store(buffer, index, 0, value)
        intrinsics.store(outputs.totals, 0, np.arange(len(state.totals)), state.totals, index == 0)

    block_count = -(-size // THREAD_COUNT)
    return launch_kernel(
        step_parameters,
        (state, gradient),
        state,
        tiles.get_sums_scratch(2),
        block_count,
        THREAD_COUNT,
    )


def run_spread(
    problem: MinibatchProblem,
    optimizer: KernelOptimizer,
    state: TrainState,
    target: Target,
    devices: Devices,
) -> TrainState:
    def run_step(state: TrainState, _: None) -> tuple[TrainState, None]:
        gradient = devices.average(
            _compute_spread_gradient(problem, target.multiprocessor_count, state)
        )
        return _apply_spread_gradient(problem, optimizer, state, gradient), None

    return jax.lax.scan(run_step, state, length=problem.step_count, unroll=UNROLLED_STEPS)[0]
