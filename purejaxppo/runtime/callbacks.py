"""Interprets the value that a callback of `run` returns."""

import inspect
from collections.abc import Mapping

import numpy as np

from purejaxppo.algorithm.state import Result, State
from purejaxppo.config.pytree import CHECKS, Config
from purejaxppo.policy import Policy


def is_stop_request(value: object, result: Result) -> bool:
    """Whether a callback that was given `result` stops the run by returning `value`.

    Raises:
        TypeError: If `value` is meant to change the run, or shows that the callback did not run.
    """
    if inspect.iscoroutine(value) or inspect.isgenerator(value):
        value.close()
        raise TypeError(
            f"the callback {value.__name__} returned a {type(value).__name__}, so its body did "
            "not run; define it without async and yield"
        )
    for item in value if isinstance(value, tuple) else [value]:
        if description := _describe_replacement(item, result):
            raise TypeError(
                f"a callback returned {description}, but a callback cannot change the run; it "
                "can only stop it, by returning True. To vary a float field, set "
                "config.schedules; to change the config or the state between updates, call "
                "advance in a loop"
            )
    # Only a boolean counts, so that `lambda result: file.write(...)` does not end the run.
    is_boolean = isinstance(value, bool) or getattr(value, "dtype", "") == "bool"
    return is_boolean and bool(np.asarray(value).all())


def _describe_replacement(value: object, result: Result) -> str | None:
    if any(value is unchanged for unchanged in (result, result.state, result.policy)):
        return None
    if isinstance(value, Config | Result | State | Policy):
        return f"a {type(value).__name__}"
    if isinstance(value, Mapping) and value and value.keys() <= CHECKS.keys():
        return f"values for the Config fields {', '.join(value)}"
    return None
