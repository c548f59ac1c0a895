"""Passes an exception out of a host callback, where JAX would turn it into text."""

import contextlib
import itertools
import re
from collections.abc import Iterator

MAX_RECORDED_ERRORS = 64  # those under the user's own `jit` are never restored

# By an ID in the text, since a callback may run in any thread, and several programs at once.
_errors: dict[int, BaseException] = {}
_error_ids = itertools.count()


@contextlib.contextmanager
def record_host_errors() -> Iterator[None]:
    """Enter this inside a callback."""
    try:
        yield
    except BaseException as error:
        _errors[error_id := next(_error_ids)] = error
        _errors.pop(error_id - MAX_RECORDED_ERRORS, None)
        raise RuntimeError(f"{type(error).__name__}: {error} [host error {error_id}]") from error


@contextlib.contextmanager
def restore_host_errors() -> Iterator[None]:
    """Enter this around a program, to raise what its callback raised in place of JAX's error."""
    try:
        yield
    except (RuntimeError, ValueError) as error:
        match = re.search(r"\[host error (\d+)\]", str(error))
        if not match or (original := _errors.pop(int(match[1]), None)) is None:
            raise
        raise original from original.__cause__
