"""Reads what a dashboard has logged, and finds how much of it a run continues."""

import struct
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from purejaxppo.algorithm.metrics import Metrics

EVENT_FILE_PATTERN = "*tfevents*"
# Together they identify a history: annealing makes the learning rate depend on the run's length.
COMPARED_METRICS = ("value_loss", "learning_rate")
RECORD_HEADER, RECORD_FOOTER_BYTES = struct.Struct("<Q4x"), 4  # the payload's size, and checksums


class Scalar(NamedTuple):
    name: str
    timesteps: int
    value: float


class Overlap(NamedTuple):
    """How much of an earlier log a run's history reproduces."""

    update_count: int
    is_complete: bool  # the log is not empty, and the history reproduces all of it


def measure_overlap(logged: Iterable[Scalar], metrics: Metrics) -> Overlap:
    """Compare `logged` with `metrics` [..., updates], up to their first difference.

    Each scalar is the mean over the runs, and over the updates since the previous one of its name.
    """
    metrics = jax.device_get(metrics)
    timesteps = metrics.timesteps[(0,) * (metrics.episodes.ndim - 1)]
    counts = dict.fromkeys(COMPARED_METRICS, 0)
    for name, step, value in (scalar for scalar in logged if scalar.name in counts):
        stop = int(np.searchsorted(timesteps, step, side="right"))
        is_reproduced = (
            stop > counts[name]
            and timesteps[stop - 1] == step
            and np.isclose(getattr(metrics, name)[..., counts[name] : stop].mean(), value, 1e-6, 0)
        )
        if not is_reproduced:
            return Overlap(min(counts.values()), is_complete=False)
        counts[name] = stop
    return Overlap(min(counts.values()), is_complete=all(counts.values()))


def read_scalars(directory: Path) -> Iterator[Scalar]:
    """Yield the scalars of the newest event file in `directory` that has any."""
    for file in sorted(directory.glob(EVENT_FILE_PATTERN), reverse=True):
        scalars = _read_event_file(file)
        if first := next(scalars, None):
            yield first
            yield from scalars
            return


def _read_event_file(file: Path) -> Iterator[Scalar]:
    """Stop at a truncated or damaged record, such as a killed process leaves."""
    from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
    from tensorboardX.proto.event_pb2 import Event

    with file.open("rb") as stream:
        while len(header := stream.read(RECORD_HEADER.size)) == RECORD_HEADER.size:
            (size,) = RECORD_HEADER.unpack(header)
            if stream.tell() + size + RECORD_FOOTER_BYTES > file.stat().st_size:
                return
            try:
                event = Event.FromString(stream.read(size + RECORD_FOOTER_BYTES)[:size])
            except DecodeError:
                return
            for entry in event.summary.value:
                yield Scalar(entry.tag, event.step, entry.simple_value)
