"""MAPPO's default world state: for each agent, the observations of the other agents.

A copy for each of A agents takes memory quadratic in A. With many agents, an observation therefore
holds only its row index, and the critic gathers the world states of one chunk of rows at a time.
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from purejaxppo.support.trees import (
    PyTree,
    Struct,
    find_largest_divisor,
    merge_axes,
    split_axis,
    static_field,
)

WORLD_STATE_KEY = "world_state"
# Up to this many agents, the copies are stored: that is faster, and the fused kernels need them.
MAX_STORED_AGENTS = 4
# The world states of one chunk take about this fraction of the memory of all observations.
CHUNK_FRACTION = 0.25


class DeferredWorldState(Struct):
    """Replaces the world state in an observation, which can still be reshaped and indexed."""

    row_index: jax.Array
    gather: Callable[[jax.Array], PyTree] = static_field()  # valid in the trace that created it
    max_chunk_size: int = static_field()


def defer_world_state(
    obs: dict[str, PyTree], agent_count: int, batch_rank: int = 1
) -> dict[str, PyTree]:
    """Add a `DeferredWorldState` to `obs`, whose last batch axis is N * `agent_count`."""
    obs = {key: value for key, value in obs.items() if key != WORLD_STATE_KEY}
    shape = jax.tree.leaves(obs)[0].shape[:batch_rank]
    row_count = math.prod(shape)
    return obs | {
        WORLD_STATE_KEY: DeferredWorldState(
            jnp.arange(row_count, dtype=jnp.int32).reshape(shape),
            functools.partial(_gather_other_agents, merge_axes(obs, batch_rank), agent_count),
            math.ceil(CHUNK_FRACTION * row_count / agent_count),
        )
    }


def is_deferred(obs: PyTree) -> bool:
    return isinstance(obs, dict) and isinstance(obs.get(WORLD_STATE_KEY), DeferredWorldState)


def gather_world_state(obs: PyTree) -> PyTree:
    """Replace a `DeferredWorldState` by its arrays. XLA eliminates those that nothing reads."""
    if not is_deferred(obs):
        return obs
    deferred = obs[WORLD_STATE_KEY]
    return obs | {WORLD_STATE_KEY: deferred.gather(deferred.row_index)}


def map_chunks[T](function: Callable[[PyTree], T], obs: PyTree) -> T:
    """Apply a row-wise `function` to `obs` [B, ...], gathering its world state chunk by chunk.

    An output without a batch axis, such as a sown scalar, is averaged over the chunks.
    """
    deferred = obs[WORLD_STATE_KEY]
    row_count = len(deferred.row_index)
    size = find_largest_divisor(row_count, at_most=deferred.max_chunk_size)
    # Otherwise the backward pass would store the world states of all chunks.
    apply = jax.checkpoint(lambda chunk: function(gather_world_state(chunk)), prevent_cse=False)
    outputs = jax.lax.map(apply, split_axis(obs, (row_count // size, size)))
    return jax.tree.map(lambda x: merge_axes(x) if x.shape[1:2] == (size,) else x.mean(0), outputs)


def _gather_other_agents(rows: PyTree, agent_count: int, row_index: jax.Array) -> PyTree:
    """Flatten each array of the other agents to [*row_index.shape, F], from the next agent on."""
    env_index, agent = jnp.divmod(row_index[..., None], agent_count)
    offsets = np.arange(1, agent_count, dtype=np.int32)
    indices = env_index * agent_count + (agent + offsets) % agent_count
    return jax.tree.map(
        lambda x: jax.lax.collapse(jnp.take(x, indices, 0, mode="clip"), row_index.ndim), rows
    )
