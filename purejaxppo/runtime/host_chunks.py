"""Chunks that call the host, where an exception or a signal can end any update."""

from collections.abc import Callable

import jax
import numpy as np

from purejaxppo.algorithm.host_envs import claim_envs
from purejaxppo.algorithm.metrics import Metrics
from purejaxppo.algorithm.state import Result, State
from purejaxppo.envs.base import Env
from purejaxppo.envs.host.lifetime import Owner, call_program

type Advance = Callable[[State, np.int32, int], Result]
"""`(state, count, capacity)`: `training.advance_up_to` with its config, possibly vmapped."""


class IncompleteChunkError(Exception):
    """`error` ended a chunk after `count` updates. `chunk` holds them, if there are any."""

    def __init__(self, error: BaseException, chunk: Result | None, count: int) -> None:
        self.error, self.chunk, self.count = error, chunk, count


def bind_host_envs(owner: Owner, env: Env, advance: Advance, state: State) -> tuple[Advance, State]:
    """Return an `advance` and a `state` whose environments on the host belong to `owner`."""
    if not env.runs_on_host:
        return advance, state

    def advance_chunk(state: State, count: np.int32, capacity: int) -> Result:
        chunk = call_program(env, advance, state, count, capacity)
        owner.close_unused(chunk.state.workers.episode.state)  # PBT replaces runs
        return chunk

    return advance_chunk, claim_envs(owner, state)


def advance_by_single_updates(
    advance: Advance, state: State, count: np.int32, capacity: int
) -> Result:
    """As `advance`, but an exception becomes an `IncompleteChunkError` with the updates so far."""
    if not count:
        chunk = advance(state, count, 1)
        return _join_rows(chunk, [_get_first_row(chunk)], capacity)
    rows: list[Metrics] = []
    last: Result | None = None
    try:
        for _ in range(count):
            chunk = advance(last.state if last else state, np.int32(1), 1)
            row = _get_first_row(chunk)  # waits for the update, which may fail
            last, rows = chunk, [*rows, row]  # together, in case of a KeyboardInterrupt
    except BaseException as error:
        completed = _join_rows(last, rows, capacity) if last else None
        raise IncompleteChunkError(error, completed, len(rows)) from None
    return _join_rows(chunk, rows, capacity)


def _get_first_row(chunk: Result) -> Metrics:
    return jax.tree.map(lambda x: np.asarray(x)[..., :1].copy(), chunk.metrics)


def _join_rows(chunk: Result, rows: list[Metrics], capacity: int) -> Result:
    """Return `chunk` with the metrics [..., capacity] that start with `rows`, each [..., 1]."""

    def join(*arrays: np.ndarray) -> np.ndarray:
        padding = np.zeros((*arrays[0].shape[:-1], capacity - len(arrays)), arrays[0].dtype)
        return np.concatenate([*arrays, padding], -1)

    return chunk.replace(metrics=jax.device_put(jax.tree.map(join, *rows)))
