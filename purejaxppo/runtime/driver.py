"""Trains in chunks of about a second, and does the host's work on one while the next trains.

A worker thread dispatches that next chunk. On a GPU, XLA launches each iteration of a loop from the
calling thread, so JAX's asynchronous dispatch would not return until most of the chunk is complete.
"""

import contextlib
import functools
import math
import numbers
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import jax
import numpy as np

from purejaxppo.algorithm.metrics import Metrics
from purejaxppo.algorithm.state import Result, State
from purejaxppo.distributed import all_gather, to_local
from purejaxppo.runtime.callbacks import is_stop_request
from purejaxppo.runtime.host_chunks import Advance, IncompleteChunkError, advance_by_single_updates
from purejaxppo.runtime.progress import Progress
from purejaxppo.runtime.signals import DeferredSignals

CHUNK_SECONDS = 1.0
MAX_CHUNK_UPDATES = 1024  # of a large batch, whose metrics are [runs, capacity] in every chunk
MAX_CHUNK_ROWS = 16_384  # of fewer runs together: more than a second of 100 µs updates
_REMOTE_FAILURE = "logging or a callback failed in another process"

type Callback = Callable[[Result], object]


def train_in_chunks(
    advance: Advance,
    state: State,
    metrics: Metrics | None,
    num_updates: int,
    *,
    progress: Progress,
    save: Callable[[Result], None] | None = None,
    checkpoint_seconds: float = 300,
    monitors: Sequence[Callback] = (),
    callbacks: Sequence[Callback] = (),
    callback_every: int | None = None,
    run_count: int | None = None,
    overlap: bool = True,
    block_length: int | None = None,
) -> Result:
    """Train `state`, a run or a batch, until `num_updates` are done or a callback returns True.

    `metrics` [..., updates] are those of earlier calls. Every process calls `save` with the whole
    result: at a new start, every `checkpoint_seconds`, and however training ends. `monitors` are
    callbacks that see the start and every chunk, whatever `callback_every` is. `run_count` is the
    number of runs in a padded batch that count as progress. Chunks are whole blocks of
    `block_length` updates where possible.

    With `overlap`, `advance` may run in another thread before the previous chunk is handled, and
    its result is discarded if training stops. Without `callbacks`, no call overlaps a multiple of
    `callback_every`, so there `advance` may change what `save` reads. Without `overlap`, `advance`
    calls the host, which may fail, so `save` then gets every update that was completed.
    """
    # Saving is a collective, which a process that has failed alone cannot start.
    saves_on_error = save is not None and jax.process_count() == 1
    if saves_on_error and not overlap:
        advance = functools.partial(advance_by_single_updates, advance)
    capacity = get_chunk_capacity(state, num_updates)
    with progress.time_compilation():
        chunk = jax.block_until_ready(advance(state, np.int32(0), capacity))
    history = _History(chunk.metrics, num_updates)
    steps_per_update = chunk.config.rollout_size * (run_count or math.prod(state.batch_shape))
    if metrics is not None:
        history.append(metrics, metrics.episodes.shape[-1])
        progress.skip(history.length * steps_per_update)
    result = history.attach_to(chunk)
    if save and metrics is None:
        save(to_local(result))
    _, error = _run_callbacks(monitors, result)
    if all_gather(error is not None).any():
        raise error or RuntimeError(_REMOTE_FAILURE)

    max_count = chunk.metrics.episodes.shape[-1]

    def train_chunk(state: State, start: int, size: int) -> tuple[Result, int, int]:
        """Return the completed chunk, its number of updates, and the size of the next."""
        if overlap:  # the host's work on the last chunk overlaps nothing, so chunks halve to it
            size = min(size, max((num_updates - start) // 2, size // 16, 1))
        if block_length:
            size = min(size + -size % block_length, max_count)
        if callback_every:
            size = min(size, callback_every - start % callback_every)
        count, started_at = min(size, num_updates - start), time.perf_counter()
        chunk = advance(state, np.int32(count), capacity)
        chunk.metrics.episodes.block_until_ready()  # one program computes all of its arrays
        seconds_per_update = (time.perf_counter() - started_at) / count
        return chunk, count, int(np.clip(CHUNK_SECONDS / seconds_per_update, 1, max_count))

    saved_length = history.length

    def save_if_new(latest: Result) -> None:
        nonlocal saved_length
        if save and history.length != saved_length:
            saved_length = history.length  # first, so that a failed write is not repeated
            save(to_local(latest))

    def deliver_signal(number: int) -> None:
        progress.write(f"saved after update {history.length}; the same call resumes")
        signals.deliver(number)

    @contextlib.contextmanager
    def save_on_error() -> Iterator[None]:
        try:
            yield
        except IncompleteChunkError as failure:
            latest, error = result, failure.error
            if failure.chunk:
                history.append(failure.chunk.metrics, failure.count)
                _run_callbacks(monitors, latest := history.attach_to(failure.chunk))
            save_if_new(latest)
        except BaseException:
            if saves_on_error:
                save_if_new(result)
            raise
        else:
            return
        if signals.pending:  # one that is sent to the process group also ends its workers
            deliver_signal(signals.pending)
        raise error

    update_count, chunk_size, should_stop = history.length, 1, False
    next_chunk: Future[tuple[Result, int, int]] | None = None
    saved_at = counted_at = time.perf_counter()
    signals = DeferredSignals(enabled=save is not None)
    with signals, ThreadPoolExecutor(1) as worker, save_on_error():
        overlap = overlap and _can_dispatch_from(worker)
        while update_count < num_updates and not should_stop:
            if next_chunk:
                chunk, count, chunk_size = next_chunk.result()
            else:
                chunk, count, chunk_size = train_chunk(chunk.state, update_count, chunk_size)
            update_count += count
            is_last, next_chunk = update_count == num_updates, None
            is_due = is_last or update_count % (callback_every or 1) == 0
            is_barrier = is_last or (callback_every and is_due and not callbacks)
            if overlap and not is_barrier and not signals.pending:
                next_chunk = worker.submit(train_chunk, chunk.state, update_count, chunk_size)

            # The chunk is complete, so copies of its arrays do not wait for the running one.
            history.append(chunk.metrics, count)
            result = history.attach_to(chunk)
            due = callbacks if is_due else ()
            should_stop, error = _run_callbacks([*monitors, *due], result)
            should_save = is_last or time.perf_counter() - saved_at >= checkpoint_seconds
            # Clocks, signals and callbacks differ between processes, which must all act alike.
            local = (chunk_size, should_stop, should_save, error is not None, signals.pending)
            chunk_size, should_stop, should_save, has_failed, signal_number = (
                all_gather(*local).max(0).tolist()
            )
            if save and (should_save or should_stop or has_failed or signal_number):
                save_if_new(result)
                saved_at = time.perf_counter()
            now = time.perf_counter()
            progress.advance(count * steps_per_update, now - counted_at, result.metrics)
            counted_at = now
            if has_failed:
                raise error or RuntimeError(_REMOTE_FAILURE)
            if signal_number:
                deliver_signal(signal_number)
        return to_local(result).replace(metrics=jax.device_put(result.metrics))


def get_chunk_capacity(state: State, num_updates: int) -> int:
    """Return the `capacity` with which `train_in_chunks` calls `advance`."""
    return min(num_updates, max(MAX_CHUNK_UPDATES, MAX_CHUNK_ROWS // math.prod(state.batch_shape)))


def check_checkpoint_seconds(checkpoint_seconds: object) -> None:
    if not isinstance(checkpoint_seconds, numbers.Real) or not float(checkpoint_seconds) >= 0:
        raise ValueError(f"checkpoint_seconds must be 0 or more, not {checkpoint_seconds!r}")


def _can_dispatch_from(worker: ThreadPoolExecutor) -> bool:
    def get_context() -> object:
        """Contexts such as `jax.default_matmul_precision` apply to their own thread only."""
        return jax.config.values, jax.sharding.get_abstract_mesh()

    # Processes must launch their collectives in one order, which two threads would not keep.
    return jax.process_count() == 1 and worker.submit(get_context).result() == get_context()


def _run_callbacks(
    callbacks: Sequence[Callback], result: Result
) -> tuple[bool, BaseException | None]:
    """Return whether to stop, and any error, which must not be raised until the run is saved."""
    try:
        requests = [is_stop_request(callback(result), result) for callback in callbacks]
    except (Exception, SystemExit) as error:
        return False, error
    return any(requests), None


class _History:
    """The metrics so far, on the host, in buffers [..., num_updates] that are filled in place."""

    def __init__(self, like: Metrics, num_updates: int) -> None:
        self.length = 0
        self._buffers = jax.tree.map(
            lambda x: np.zeros((*x.shape[:-1], num_updates), x.dtype), like
        )

    def append(self, metrics: Metrics, count: int) -> None:
        def write_rows(buffer: np.ndarray, rows: np.ndarray) -> None:
            buffer[..., self.length : self.length + count] = rows[..., :count]

        jax.tree.map(write_rows, self._buffers, jax.device_get(to_local(metrics)))
        self.length += count

    def attach_to(self, chunk: Result) -> Result:
        metrics = jax.tree.map(lambda buffer: buffer[..., : self.length], self._buffers)
        return to_local(chunk.replace(metrics=metrics), gather_shards=False)
