"""A scan over time as one kernel, with a thread for each environment."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from purejaxppo.kernels.compiler import intrinsics
from purejaxppo.kernels.compiler.intrinsics import WARPGROUP_SIZE, Buffer
from purejaxppo.kernels.compiler.launch import launch_kernel
from purejaxppo.support.trees import PyTree, select_tree

CHUNK_STEPS = 16  # loaded together, so that they share one memory latency


def scan_environments(
    step: Callable[[jax.Array, PyTree], tuple[jax.Array, jax.Array]],
    initial: jax.Array,
    inputs: PyTree,
    reverse: bool = False,
) -> tuple[jax.Array, jax.Array]:
    """`lax.scan` of an elementwise `step` with a float32 carry [N] and output, over [T, N]."""
    num_steps, num_envs = shape = jax.tree.leaves(inputs)[0].shape

    def scan_time(
        buffers: tuple[Buffer, PyTree], outputs: tuple[Buffer, Buffer], _: object
    ) -> None:
        env = intrinsics.get_block_index() * WARPGROUP_SIZE + intrinsics.get_thread_index()

        def scan_chunk(chunk: jax.Array, carry: jax.Array) -> jax.Array:
            counts = chunk * CHUNK_STEPS + np.arange(CHUNK_STEPS, dtype=np.int32)
            times = jnp.minimum(counts, num_steps - 1)
            indices = (num_steps - 1 - times if reverse else times) * num_envs + env
            is_valid = counts < num_steps if num_steps % CHUNK_STEPS else np.ones(CHUNK_STEPS, bool)

            def step_if_valid(carry: jax.Array, now: PyTree) -> tuple[jax.Array, jax.Array]:
                stepped, output = step(carry, now[1])
                return select_tree(now[0], stepped, carry), output

            values = jax.tree.map(lambda buffer: intrinsics.load(buffer, indices), buffers[1])
            carry, results = jax.lax.scan(step_if_valid, carry, (is_valid, values))
            intrinsics.store(outputs[1], indices, 0, results, is_valid)
            return carry

        chunk_count = jnp.where(env < num_envs, -(-num_steps // CHUNK_STEPS), 0)
        carry = intrinsics.load(buffers[0], jnp.minimum(env, num_envs - 1))
        carry = intrinsics.run_loop(chunk_count, scan_chunk, carry)
        intrinsics.store(outputs[0], env, 0, carry, env < num_envs)

    outputs = tuple(jax.ShapeDtypeStruct(size, jnp.float32) for size in (shape[1:], shape))
    block_count = -(-num_envs // WARPGROUP_SIZE)
    return launch_kernel(scan_time, (initial, inputs), outputs, block_count=block_count)
