"""Defers SIGINT, SIGTERM and SIGHUP until a run is saved."""

import os
import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Self

# SIGHUP, which Windows lacks, is sent when a terminal or an SSH connection closes.
DEFERRED_SIGNALS = [each for each in signal.Signals if each.name in ("SIGINT", "SIGTERM", "SIGHUP")]


class DeferredSignals:
    """Inside the block, these signals are only recorded in `pending`."""

    def __init__(self, enabled: bool) -> None:
        self.pending, self._process_id = 0, os.getpid()
        self._enabled = enabled and threading.current_thread() is threading.main_thread()
        self._handlers: dict[int, Callable[[int, FrameType | None], object] | int | None] = {}

    def __enter__(self) -> Self:
        for number in DEFERRED_SIGNALS if self._enabled else ():
            if signal.getsignal(number) not in (signal.SIG_IGN, None):
                self._handlers[number] = signal.signal(number, self._record)
        return self

    def __exit__(self, exception_type: object, *_: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
        if self.pending and exception_type is None:
            self.deliver(self.pending)

    def deliver(self, number: int) -> None:
        """Call the program's handler for signal `number`, or exit if it has none."""
        self.pending = 0
        handler = self._handlers.get(number)
        if not callable(handler):
            raise SystemExit(128 + number)  # unlike the default action, this lets loggers flush
        handler(number, None)

    def _record(self, number: int, _frame: FrameType | None) -> None:
        # Only a second SIGINT is delivered immediately. Launchers forward SIGTERM, so one shutdown
        # can send it twice. A forked child inherits this handler, but has nothing to save.
        if number == self.pending == signal.SIGINT or os.getpid() != self._process_id:
            self.deliver(number)
        else:
            self.pending = number
