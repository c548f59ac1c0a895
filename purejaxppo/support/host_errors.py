"""Passes an exception out of a host callback, where JAX would turn it into text.

The context managers are classes, since a generator cannot pass on a `StopIteration`.
"""

import contextlib
import itertools
import re
from typing import Self

MAX_RECORDED_ERRORS = 64  # those under the user's own `jit` are never restored

# By an ID in the text, since a callback may run in any thread, and several programs at once.
_errors: dict[int, BaseException] = {}
_error_ids = itertools.count()


class record_host_errors(contextlib.ContextDecorator):
    """Enter this inside a callback."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        if error is not None:
            _errors[error_id := next(_error_ids)] = error
            _errors.pop(error_id - MAX_RECORDED_ERRORS, None)
            raise RuntimeError(
                f"{type(error).__name__}: {error} [host error {error_id}]"
            ) from error


class restore_host_errors(contextlib.ContextDecorator):
    """Enter this around a program, to raise what its callback raised in place of JAX's error."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        if isinstance(error, RuntimeError | ValueError):
            match = re.search(r"\[host error (\d+)\]", str(error))
            if match and (original := _errors.pop(int(match[1]), None)) is not None:
                raise original from original.__cause__
