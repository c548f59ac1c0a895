"""On an accelerator, trains a chunk of any length as blocks of a fixed number of updates.

A loop with a traced count would make the host wait for the device after every update. So would
testing whether an evaluation is due, which the host therefore does itself, between blocks.
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from purejaxppo.algorithm.metrics import Metrics
from purejaxppo.algorithm.state import Result, State
from purejaxppo.config.pytree import Config
from purejaxppo.loop.evaluation import list_evaluation_updates
from purejaxppo.loop.training import trains_in_blocks

# A block hides the cost of a dispatch. It cannot be interrupted, and a partial one wastes the rest.
MAX_BLOCK_UPDATES, MIN_BLOCK_COUNT = 32, 64
MAX_SEQUENTIAL_STEPS, MAX_BLOCK_STEPS = 2048, 2**22


def get_block_length(
    config: Config, run_count: int, callback_every: int | None = None
) -> int | None:
    """Return the number of updates in a block, or None if `config` does not train in blocks."""
    if not trains_in_blocks(config):
        return None
    limits = (
        MAX_BLOCK_UPDATES,
        config.num_updates // MIN_BLOCK_COUNT,
        MAX_SEQUENTIAL_STEPS // config.num_steps,
        MAX_BLOCK_STEPS // (run_count * config.rollout_size),
    )
    interval = math.ceil(config.num_updates / max(config.num_evals, 1))
    interval = min(interval, callback_every or interval)
    return math.ceil(interval / math.ceil(interval / max(min(limits), 1)))


def advance_in_blocks(
    advance: Callable[[State, ArrayLike, int], Result],
    evaluate: Callable[[State], State],
    config: Config,
    block_length: int | None,
    state: State,
    count: ArrayLike,
    capacity: int,
) -> Result:
    """Return `advance(state, count, capacity)`, computed in calls with a capacity of a block.

    `advance` and `evaluate` are `advance_up_to` and `evaluate_if_due`, for one run or a batch.
    """
    if block_length is None:
        return advance(state, count, capacity)
    total, done, metrics = int(np.asarray(count)), 0, None
    start = int(np.asarray(state.update.addressable_data(0)).flat[0])
    due_counts = (
        set(map(int, list_evaluation_updates(config) - start)) if config.num_evals else set()
    )
    while done < total or metrics is None:  # a count of 0 compiles, and gives empty metrics
        length = min(block_length, total - done, *(x - done for x in due_counts if x > done))
        result = advance(state, np.int32(length), block_length)
        if metrics is None:
            metrics = _create_rows(result.metrics, capacity)
        metrics = _write_rows(metrics, result.metrics, np.int32(done))
        done += length
        state = evaluate(result.state) if length and done in due_counts else result.state
    return result.replace(state=state, metrics=metrics)


@functools.partial(jax.jit, static_argnums=1)
def _create_rows(block: Metrics, capacity: int) -> Metrics:
    """Return a buffer [..., capacity] that is sharded as `block` is."""
    return jax.tree.map(
        lambda x: jnp.pad(x[..., :1], [*[(0, 0)] * (x.ndim - 1), (0, capacity - 1)]), block
    )


@functools.partial(jax.jit, donate_argnums=0)
def _write_rows(rows: Metrics, block: Metrics, start: jax.Array) -> Metrics:
    def write_block(rows: jax.Array, block: jax.Array) -> jax.Array:
        return rows.at[..., start + jnp.arange(block.shape[-1])].set(block, mode="drop")

    return jax.tree.map(write_block, rows, block)
