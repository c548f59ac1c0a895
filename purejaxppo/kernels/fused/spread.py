"""Gradient steps on minibatches that are spread over blocks, with a few launches for each."""

from collections.abc import Callable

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
)
from purejaxppo.kernels.fused.optimizer import KernelOptimizer, TrainState, load_step_index
from purejaxppo.kernels.fused.parameters import load_tiles, store_tiles
from purejaxppo.support.trees import PyTree, select_tree

UNROLLED_STEPS = 16  # XLA launches each iteration of a loop from the host
MAX_NORM_TERMS, NORM_GROUP_SIZE = 16_384, 1024


def compute_spread_gradient(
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
        step = load_step_index(totals)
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
        (problem.scratch, tiles.get_sums_scratch(problem.metric_count)),
        shape[0],
        THREAD_COUNT,
    ).sum(0)


def _get_norm_terms(gradient: jax.Array, actor_size: int, size: int) -> tuple[jax.Array, int]:
    """Return a short vector whose first n and other values have both networks' norms, and n."""
    if size <= MAX_NORM_TERMS:
        return gradient, actor_size
    parts = (gradient[:actor_size], gradient[actor_size:size])
    actor, critic = (
        jnp.pad(x, (0, -len(x) % NORM_GROUP_SIZE)).reshape(-1, NORM_GROUP_SIZE) for x in parts
    )
    return jnp.linalg.norm(jnp.concatenate([actor, critic]), axis=1), len(actor)


def _apply_spread_gradient(
    optimizer: KernelOptimizer, state: TrainState, gradient: jax.Array
) -> TrainState:
    """Step one parameter in each thread. Every block computes both norms for itself."""
    size, actor_size = len(state.params), optimizer.actor_size
    norm_terms, actor_term_count = _get_norm_terms(gradient, actor_size, size)
    term_count = min(len(norm_terms), size)

    def step_parameters(
        inputs: tuple[TrainState, Buffer, Buffer], outputs: TrainState, scratch: PyTree
    ) -> None:
        buffers, gradient, norm_terms = inputs
        thread_index = intrinsics.get_thread_index()
        index = jnp.minimum(intrinsics.get_block_index() * THREAD_COUNT + thread_index, size - 1)
        totals = intrinsics.load(buffers.totals, 0, np.arange(len(buffers.totals)))
        state = TrainState._make([*(intrinsics.load(x, index) for x in buffers[:3]), totals])
        own_gradient = intrinsics.load(gradient, index)
        metrics = intrinsics.load(gradient, size, np.arange(len(gradient) - size))
        indices = thread_index + np.arange(0, term_count, THREAD_COUNT, dtype=np.int32)
        squares = jnp.square(intrinsics.load(norm_terms, jnp.minimum(indices, term_count - 1)))
        is_actor = indices < actor_term_count
        masks = jnp.stack([is_actor, ~is_actor & (indices < term_count)])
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

    inputs, block_count = (state, gradient, norm_terms), -(-size // THREAD_COUNT)
    return launch_kernel(
        step_parameters, inputs, state, tiles.get_sums_scratch(2), block_count, THREAD_COUNT
    )


def run_spread(
    compute_gradient: Callable[[TrainState], jax.Array],
    step_count: int,
    devices: Devices,
    optimizer: KernelOptimizer,
    state: TrainState,
) -> TrainState:
    """`compute_gradient` gives the next minibatch's flat gradient, followed by its metrics."""

    def run_step(state: TrainState, _: None) -> tuple[TrainState, None]:
        gradient = devices.average(compute_gradient(state))
        return _apply_spread_gradient(optimizer, state, gradient), None

    return jax.lax.scan(run_step, state, length=step_count, unroll=UNROLLED_STEPS)[0]
