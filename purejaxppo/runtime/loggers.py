"""Callbacks that log a run's metrics: to a CSV file, to TensorBoard and to Weights & Biases.

Each starts by logging the whole history that the result holds, so that a resumed run's log has
no gaps and nothing twice, whatever was written between the last checkpoint and the crash.
"""

import abc
import contextlib
import csv
import functools
import hashlib
import importlib
import io
import itertools
import json
import math
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from types import ModuleType
from typing import ClassVar, NamedTuple

import jax
import numpy as np

from purejaxppo.algorithm.state import Result
from purejaxppo.config.pytree import Config
from purejaxppo.distributed import is_writer
from purejaxppo.runtime.files import (
    LocalPath,
    parse_local_path,
    remove_partial_files,
    write_atomically,
)
from purejaxppo.runtime.fingerprints import compute_fingerprint
from purejaxppo.runtime.identity import describe_config
from purejaxppo.runtime.log_history import EVENT_FILE_PATTERN, Scalar, measure_overlap, read_scalars
from purejaxppo.runtime.user_code import trace_user_code

# Updates can come faster than these libraries take points, and neither plots many more.
MAX_POINTS = 1000
FORMULA_PREFIXES = ("=", "+", "-", "@")  # a spreadsheet evaluates a cell that starts with one
RUN_ID_FILE = ".purejaxppo-run-id"

type WritePoint = Callable[[int, dict[str, float]], None]
"""Logs scalars by name at a number of timesteps."""


class RunId(NamedTuple):
    """The run that owns a TensorBoard directory, as stored in its `RUN_ID_FILE`."""

    digest: str
    num_updates: int

    def encode(self) -> bytes:
        return f"{self.digest} {self.num_updates}".encode()


class CSV:
    """One row for each update, and in a batch for each run."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._logged_count: int | None = None

    def __call__(self, result: Result) -> None:
        if not is_writer():
            return
        count = result.metrics.episodes.shape[-1]
        metrics = jax.tree.map(lambda x: np.asarray(x)[..., self._logged_count :], result.metrics)
        shape = metrics.episodes.shape
        columns = {"update": np.broadcast_to(np.arange(count - shape[-1], count) + 1, shape)}
        if result.batch_shape:
            columns = {"seed": np.indices(shape)[0]} | columns
        for name, column in (
            metrics.columns() | _get_evaluation_column(result, metrics.timesteps)
        ).items():
            while name in columns or name.lstrip().startswith(FORMULA_PREFIXES):
                name = f"extras/{name}"
            columns[name] = column
        row_format = (
            ",".join("%.7g" if x.dtype.kind == "f" else "%d" for x in columns.values()) + "\n"
        )
        values = zip(*(column.T.ravel().tolist() for column in columns.values()), strict=True)
        rows = "".join(row_format % row for row in values)
        if self._logged_count is None:
            header = io.StringIO()
            csv.writer(header, lineterminator="\n").writerow(columns)
            remove_partial_files(self.path)
            write_atomically(self.path, (header.getvalue() + rows).encode())
        else:
            try:
                with self.path.open("ab") as file:
                    file.write(rows.encode())
            except OSError as error:
                raise OSError(
                    error.errno, f"could not write {self.path}: {error.strerror}"
                ) from error
        self._logged_count = count


class Dashboard(abc.ABC):
    """Logs at most MAX_POINTS points a run: means over adjacent updates, and over a batch."""

    _result: Result | None = None

    def __call__(self, result: Result) -> None:
        if not is_writer():
            return
        if self._result is None:
            config = (result[0] if result.batch_shape else result).config
            self._stack, self._logged_count = contextlib.ExitStack(), 0
            self._write_point = self._stack.enter_context(self._open(result, config))
        self._result = result
        self._log(result, is_final=False)

    def close(self) -> None:
        """Log the remaining updates and close the writer. `run` calls this as it ends."""
        if (result := self._result) is not None:
            self._result = None
            with self._stack:
                self._log(result, is_final=True)

    def _log(self, result: Result, is_final: bool) -> None:
        metrics, config = jax.device_get(result.metrics), result.config
        count, width = metrics.episodes.shape[-1], math.ceil(config.num_updates / MAX_POINTS)
        while self._logged_count < count:
            window = slice(self._logged_count, (self._logged_count // width + 1) * width)
            if window.stop > count and not is_final:
                break
            rows = jax.tree.map(lambda x, window=window: x[..., window], metrics)
            # Averaging the stored sums and counts weights each episode equally.
            point = jax.tree.map(np.mean, rows).columns()
            for name, column in _get_evaluation_column(result, rows.timesteps).items():
                returns = column[~np.isnan(column)]
                point[name] = returns.mean() if returns.size else np.nan
            del point["timesteps"]
            scalars = {name: float(x) for name, x in point.items() if not np.isnan(x)}
            self._write_point(int(rows.timesteps.max()), scalars)
            self._logged_count = window.stop

    @abc.abstractmethod
    def _open(self, result: Result, config: Config) -> AbstractContextManager[WritePoint]:
        """Open the library's writer. `config` is that of one run, even if `result` is a batch."""


class TensorBoard(Dashboard):
    """A callback for `run` that writes TensorBoard event files.

    Args:
        directory: Where to write. A resumed or extended run continues its curves. If it holds
            another run, this one gets a subdirectory.

    Raises:
        ModuleNotFoundError: If the `tensorboard` extra is not installed.
    """

    def __init__(self, directory: LocalPath) -> None:
        self._library = _import_extra("tensorboardX", "tensorboard")
        self.directory = parse_local_path(directory)

    @contextlib.contextmanager
    def _open(self, result: Result, config: Config) -> Iterator[WritePoint]:
        def write_point(timesteps: int, scalars: dict[str, float]) -> None:
            for name, value in scalars.items():
                writer.add_scalar(name, value, timesteps)

        directory = self._claim_directory(result, config)
        # The suffix keeps a restart within the same second from overwriting the earlier file.
        suffix = f".{len(list(directory.glob(EVENT_FILE_PATTERN))):04d}"
        with self._library.SummaryWriter(
            str(directory), purge_step=0, flush_secs=5, filename_suffix=suffix
        ) as writer:
            yield write_point

    def _claim_directory(self, result: Result, config: Config) -> Path:
        """Return a directory with no other run's events, since `purge_step` would hide them."""
        run_id = RunId(_compute_run_digest(result, config), config.num_updates)
        for directory in (self.directory, *sorted(self.directory.glob("run-*/"))):
            if _is_continued(directory, run_id, result):
                write_atomically(directory / RUN_ID_FILE, run_id.encode())
                return directory
        for index in itertools.count():
            suffix = f"-{index}" if index > 1 else ""
            directory = self.directory / f"run-{run_id.digest}{suffix}" if index else self.directory
            if not any(directory.glob(EVENT_FILE_PATTERN)):
                directory.mkdir(parents=True, exist_ok=True)
                # Exclusive creation, so that only one of several concurrent runs succeeds.
                with contextlib.suppress(FileExistsError):
                    with (directory / RUN_ID_FILE).open("xb") as file:
                        file.write(run_id.encode())
                    break
        return directory


class WandB(Dashboard):
    """A callback for `run` that logs to Weights & Biases.

    Args:
        **options: Arguments of `wandb.init`. If the program has already called it, that run is
            used and left open.

    Raises:
        ModuleNotFoundError: If the `wandb` extra is not installed.
    """

    # For each open W&B run, the history that the last call of `run` left in it.
    _histories: ClassVar[weakref.WeakKeyDictionary[object, list[Scalar]]] = (
        weakref.WeakKeyDictionary()
    )

    def __init__(self, **options: object) -> None:
        self._library = _import_extra("wandb", "wandb")
        self.options = {"resume": "allow", **options} if "id" in options else options

    @contextlib.contextmanager
    def _open(self, result: Result, config: Config) -> Iterator[WritePoint]:
        outer_exception = sys.exception()  # set if `run` was called in an except block
        is_owner = self._library.run is None
        run = self._library.run or self._library.init(**self.options)
        if (previous := self._histories.get(run)) is None:
            is_resuming = run.resumed
            resumed_timesteps = run.summary.get("timesteps", run.step - 1) if is_resuming else 0
        else:
            is_resuming = measure_overlap(previous, result.metrics).is_complete
            resumed_timesteps = previous[-1].timesteps if is_resuming else 0
        history = self._histories[run] = []
        # W&B drops a step below `run.step`, so steps continue from there, and the charts use
        # `timesteps` as their x-axis.
        step_offset = max(run.step - 1 - resumed_timesteps, 0)
        fields = _to_json(vars(config))
        run.config.setdefaults(fields)
        if is_resuming:
            run.config.update({"total_timesteps": config.total_timesteps}, allow_val_change=True)
        elif step_offset:
            run.config.setdefaults({f"config_from_step_{run.step}": fields})

        @functools.cache
        def define_metric(name: str) -> None:
            if "*" not in name:  # which W&B reads as a glob
                run.define_metric(name, step_metric="timesteps")

        def write_point(timesteps: int, scalars: dict[str, float]) -> None:
            history.extend(Scalar(name, timesteps, value) for name, value in scalars.items())
            if timesteps > resumed_timesteps:
                for name in scalars:
                    define_metric(name)
                point = scalars | {"timesteps": timesteps}
                run.log(point, step=step_offset + timesteps, commit=True)

        yield write_point
        if is_owner:
            # `run` closes its callbacks while its exception, if any, is propagating.
            run.finish(exit_code=int(sys.exception() not in (None, outer_exception)))


def _is_continued(directory: Path, run_id: RunId, result: Result) -> bool:
    """Whether `directory` holds the events of the run that `result` resumes or extends."""
    id_file = directory / RUN_ID_FILE
    owner = id_file.read_bytes() if id_file.exists() else b""
    if owner == run_id.encode():
        return True
    overlap = measure_overlap(read_scalars(directory), result.metrics)
    # A killed run has logged updates after its checkpoint, which its extension does not reproduce.
    # One equal update proves nothing: a new run of another length has it too.
    digest, _, num_updates = owner.partition(b" ")
    is_longer = digest == run_id.digest.encode() and int(num_updates or 0) < run_id.num_updates
    return overlap.is_complete or (is_longer and overlap.update_count > 1)


def _compute_run_digest(result: Result, config: Config) -> str:
    """Hash the seeds, the config and its traced code, which a resumed or extended run shares."""
    seeds = np.asarray(result.state.seed).tolist()
    parts = [seeds, describe_config(config), trace_user_code(config)]
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:8]


def _get_evaluation_column(result: Result, timesteps: np.ndarray) -> dict[str, np.ndarray]:
    """The mean evaluation return at each of `timesteps` [..., rows]; NaN where there was none."""
    if (curve := result.evaluations) is None:
        return {}
    column, returns = np.full(timesteps.shape, np.nan), curve.returns.mean(-1)
    first = (0,) * len(result.batch_shape)
    _, rows, indices = np.intersect1d(timesteps[first], curve.timesteps[first], return_indices=True)
    column[..., rows] = returns[..., indices]
    return {"evaluation_return": column}


def _to_json(value: object) -> object:
    """A config's value as JSON, for a dashboard to show and filter by."""
    if isinstance(value, str | int | float | tuple | None):
        return value
    if isinstance(value, Mapping):
        return {key: _to_json(item) for key, item in value.items()}
    summary = compute_fingerprint(value)[""]
    is_number = isinstance(value, jax.Array) and not value.ndim and value.dtype.kind in "fi"
    return float(summary) if is_number else summary


def _import_extra(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"this logger needs {module}, from purejaxppo's {extra} extra: pip install {module}"
        ) from error
