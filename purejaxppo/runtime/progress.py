"""Shows training progress: a bar in a terminal or a notebook, plain lines anywhere else."""

import contextlib
import sys
import time
from collections.abc import Iterator

import numpy as np
from tqdm import tqdm

from purejaxppo.algorithm.metrics import Metrics
from purejaxppo.distributed import is_writer

SECONDS_BETWEEN_LINES = 10.0
# The return shown is the mean over the last updates that hold this many episodes of each run.
RECENT_EPISODES = 20


class Progress:
    """Counts environment steps and times them, separately from compilation.

    Pass one as `run`'s `progress` to read `steps_per_second` and `compile_seconds` afterwards.

    Args:
        show: Whether to write to standard error.
    """

    _is_compiling: bool
    _return: float | None

    def __init__(self, show: bool = True) -> None:
        self.show = show
        self._bar: tqdm | None = None
        self._reset(0)

    @classmethod
    def from_argument(cls, progress: "bool | Progress") -> "Progress":
        return progress if isinstance(progress, Progress) else cls(bool(progress))

    @property
    def steps_per_second(self) -> float | None:
        """Logging and saving included; None until a step has been trained."""
        return self._timed_steps / self._seconds if self._timed_steps else None

    @contextlib.contextmanager
    def track(self, total_steps: int) -> Iterator[None]:
        """Show the progress towards `total_steps`, of all runs together."""
        self._reset(total_steps)
        if self._is_visible and (sys.stderr.isatty() or "ipykernel" in sys.modules):
            from tqdm import auto

            bar_format = "{percentage:3.0f}%|{bar}| {desc}"
            self._bar = auto.tqdm(total=total_steps, bar_format=bar_format, dynamic_ncols=True)
        try:
            yield
        finally:
            self._draw(is_final=True)
            if self._bar is not None:
                self._bar.close()
                self._bar = None

    @contextlib.contextmanager
    def time_compilation(self) -> Iterator[None]:
        if self._bar is not None:
            self._bar.set_description_str("compiling")
        elif not self._is_compiling:
            self.write("compiling")
        self._is_compiling = True
        start = time.perf_counter()
        yield
        self.compile_seconds += time.perf_counter() - start

    def skip(self, steps: int) -> None:
        """Count steps that an earlier call trained."""
        self._steps += steps

    def advance(self, steps: int, seconds: float, metrics: Metrics) -> None:
        """Count `steps` more; `metrics` [..., updates] end with theirs."""
        self._steps += steps
        self._timed_steps += steps
        self._seconds += seconds
        self._is_compiling = False
        if self._is_visible:
            self._return = _compute_recent_return(metrics)
            self._draw(is_final=False)

    def write(self, message: str) -> None:
        if self._bar is not None:
            self._bar.write(message, file=sys.stderr)
        elif self._is_visible:
            with contextlib.suppress(OSError):  # a closed pipe must not lose the unsaved updates
                print(message, file=sys.stderr, flush=True)

    @property
    def _is_visible(self) -> bool:
        return self.show and is_writer()

    def _reset(self, total_steps: int) -> None:
        self.compile_seconds = self._seconds = self._seconds_at_line = 0.0
        self._steps = self._timed_steps = self._steps_at_line = 0
        self._total_steps, self._is_compiling = total_steps, False
        self._return = None

    def _draw(self, is_final: bool) -> None:
        parts = [f"{self._steps:,}/{self._total_steps:,} steps"]
        if self._return is not None:
            parts.append(f"return {self._return:.4g}")
        if speed := self.steps_per_second:
            remaining = tqdm.format_interval((self._total_steps - self._steps) / speed)
            parts += [f"{tqdm.format_sizeof(speed)} steps/s", f"{remaining} left"]
        is_due = is_final or self._seconds - self._seconds_at_line >= SECONDS_BETWEEN_LINES
        if self._bar is not None:
            self._bar.n = self._steps
            self._bar.set_description_str(", ".join(parts))
        elif is_due and self._steps != self._steps_at_line:
            self.write(f"{100 * self._steps // self._total_steps:3d}%  {', '.join(parts)}")
            self._seconds_at_line, self._steps_at_line = self._seconds, self._steps


def _compute_recent_return(metrics: Metrics) -> float | None:
    episodes, returns = (
        np.nan_to_num(x[..., :-257:-1]).mean(tuple(range(x.ndim - 1))).cumsum()
        for x in (metrics.episodes, metrics.return_sum)
    )
    last = min(int(np.searchsorted(episodes, RECENT_EPISODES)), len(episodes) - 1)
    return float(returns[last] / episodes[last]) if episodes[last] else None
