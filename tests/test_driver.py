"""The order of the driver's events, with an `advance` that blocks its thread, as on a GPU."""

import collections
import signal
import threading

import jax
import numpy as np
import pytest
from runs import CONFIG, count_updates

import purejaxppo as ppo
from purejaxppo.runtime import driver

TIMEOUT_SECONDS = 60  # reached only if the host's work and a chunk do not overlap


@pytest.fixture(scope="module")
def shapes():
    return jax.eval_shape(ppo.train, jax.random.key(0), CONFIG)


class FakeDevice:
    """Counts updates in `state.update`. `events` holds ("start" | "end", the first update)."""

    def __init__(self, shapes):
        self.shapes, self.events, self.counts = shapes, [], []
        self.started = collections.defaultdict(threading.Event)
        self.before_end = lambda start: None

    def advance(self, state, count, capacity):
        start = int(state.update)
        if count:
            self.counts.append(int(count))
            self.events.append(("start", start))
            self.started[start].set()
            self.before_end(start)
            self.events.append(("end", start))
        metrics = jax.tree.map(
            lambda x: jax.device_put(np.arange(start, start + capacity).astype(x.dtype)),
            self.shapes.metrics,
        )
        return ppo.Result(state.replace(update=state.update + count), metrics, CONFIG)

    def train(self, num_updates, **options):
        state = self.shapes.state.replace(update=np.int32(0))
        options.setdefault("progress", ppo.Progress(show=False))
        return driver.train_in_chunks(self.advance, state, None, num_updates, **options)

    def create_recorder(self, name):
        return lambda result: self.events.append((name, count_updates(result)))


@pytest.fixture
def device(shapes, monkeypatch):
    monkeypatch.setattr(driver, "CHUNK_SECONDS", 0)  # one update in each chunk
    return FakeDevice(shapes)


def test_a_chunk_is_logged_and_saved_while_the_next_one_runs(device):
    handled = [threading.Event() for _ in range(4)]
    handled[0].set()
    device.before_end = lambda start: handled[start].wait(TIMEOUT_SECONDS)

    def log(result):
        if (count := count_updates(result)) in (1, 2):
            assert device.started[count].wait(TIMEOUT_SECONDS)
        device.events.append(("log", count))

    class RecordingProgress(ppo.Progress):
        def advance(self, steps, seconds, metrics):
            device.events.append(("progress", len(metrics.episodes)))
            handled[len(metrics.episodes)].set()

    result = device.train(
        3,
        monitors=[log],
        callbacks=[device.create_recorder("callback")],
        save=device.create_recorder("save"),
        checkpoint_seconds=0,
        progress=RecordingProgress(show=False),
    )
    host_work = ["log", "callback", "save", "progress"]
    assert device.events == [
        *((name, 0) for name in ["save", "log", "start", "end"]),
        *((name, count) for count in (1, 2) for name in ["start", *host_work, "end"]),
        *((name, 3) for name in host_work),
    ]
    assert result.metrics.episodes.tolist() == [0, 1, 2]


def test_a_callback_stops_at_the_result_that_it_saw_and_leaves_no_chunk_running(device):
    def stop_at_two(result):
        return count_updates(result) == 2 and device.started[2].wait(TIMEOUT_SECONDS)

    result = device.train(9, callbacks=[stop_at_two], save=device.create_recorder("save"))
    assert result.state.update == count_updates(result) == 2
    assert [count for name, count in device.events if name == "save"] == [0, 2]
    assert [start for name, start in device.events if name == "end"] == [0, 1, 2]


def test_an_error_in_a_chunk_is_raised_after_the_previous_chunk_is_handled(device):
    device.before_end = lambda start: 1 / (2 - start)
    with pytest.raises(ZeroDivisionError):
        device.train(9, save=device.create_recorder("save"), checkpoint_seconds=0)
    assert [count for name, count in device.events if name == "save"] == [0, 1, 2]


def test_no_chunk_starts_after_a_signal(device):
    device.before_end = lambda _: signal.raise_signal(signal.SIGTERM)
    with pytest.raises(SystemExit):
        device.train(9, save=device.create_recorder("save"))
    assert device.events == [("save", 0), ("start", 0), ("end", 0), ("save", 1)]


def record_threads(device):
    """Return a list that says of each chunk whether it ran in the calling thread."""
    is_caller, caller = [], threading.current_thread()
    device.before_end = lambda _: is_caller.append(threading.current_thread() is caller)
    return is_caller


def test_without_callbacks_no_chunk_overlaps_a_multiple_of_callback_every(device):
    is_caller = record_threads(device)
    device.train(5, callback_every=2)
    assert is_caller == [True, False, True, False, True]


def test_chunks_keep_the_jax_context_of_the_caller(device):
    is_caller = record_threads(device)
    with jax.default_matmul_precision("bfloat16"):
        device.train(3)
    assert is_caller == [True] * 3


def test_a_chunk_holds_a_second_of_100_microsecond_updates_and_the_last_is_short(
    device, monkeypatch
):
    monkeypatch.setattr(driver, "CHUNK_SECONDS", 1e9)
    result = device.train(30_000)
    assert max(device.counts) >= 10_000 and device.counts[-1] <= 1024
    np.testing.assert_array_equal(result.metrics.episodes, np.arange(30_000))
