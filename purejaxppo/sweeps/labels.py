"""Compares the values of settings, and labels those that a file or a table would confuse."""

import json
from collections.abc import Hashable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from purejaxppo.support.trees import ByValueOrIdentity
from purejaxppo.sweeps.search import Setting
from purejaxppo.sweeps.tables import format_value


def create_value_key(value: object) -> Hashable:
    """Return a key that is equal for equal values. Unequal objects can share a name or a repr."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, str | int | float | None):
        return repr(value)
    if isinstance(value, Mapping):
        return frozenset((name, create_value_key(item)) for name, item in value.items())
    if type(value) in (tuple, list):
        return tuple(map(create_value_key, value))  # type: ignore[call-overload]
    if isinstance(value, np.ndarray | jax.Array) and jnp.issubdtype(value.dtype, jnp.number):
        return value.dtype, value.shape, value.tobytes()
    return ByValueOrIdentity(value)


def label_settings(settings: Sequence[Setting]) -> list[Setting]:
    """Replace unequal values that have the same JSON text by "NAME #1", "NAME #2" and so on.

    The settings that are read back from that text then group as the original ones do.
    """
    labelled = [dict(setting) for setting in settings]
    for name in settings[0]:
        keys = [create_value_key(setting[name]) for setting in settings]
        values = {key: setting[name] for key, setting in zip(keys, settings, strict=True)}
        keys_by_text: dict[str, list[Hashable]] = {}
        for key, value in values.items():
            keys_by_text.setdefault(json.dumps(value, default=format_value), []).append(key)
        for group in keys_by_text.values():
            for number, key in enumerate(group if len(group) > 1 else (), start=1):
                values[key] = f"{format_value(values[key])} #{number}"
        for setting, key in zip(labelled, keys, strict=True):
            setting[name] = values[key]
    return labelled
