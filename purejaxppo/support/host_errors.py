"""Passes an exception out of a host callback, where JAX would turn it into text."""

import contextlib
from collections import deque
from collections.abc import Iterator

_errors: deque[BaseException] = deque(maxlen=1)


@contextlib.contextmanager
def record_host_errors() -> Iterator[None]:
    """Enter this inside a callback."""
    try:
        yield
    except BaseException as error:
        _errors.append(error)
        raise


@contextlib.contextmanager
def restore_host_errors() -> Iterator[None]:
    """Enter this around a program, to raise what its callback raised in place of JAX's error."""
    _errors.clear()
    try:
        yield
    except (RuntimeError, ValueError):
        if not _errors:
            raise
        raise _errors.pop() from None
