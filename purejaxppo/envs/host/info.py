"""Reads the entries of `log_info` from the `info` of a vector environment."""

import warnings
from collections.abc import Iterator, Mapping

import numpy as np

from purejaxppo.support.names import describe_unknown_name
from purejaxppo.support.trees import PyTree

type Info = Mapping[str, PyTree]
"""Arrays [N], or further dicts; `info["_key"]` says which environments have `info["key"]`."""

FINAL_INFO_KEY = "final_info"


class InfoReader:
    """A name is a key, or a path of keys such as "episode/r"."""

    def __init__(self, reset_info: Info, num_envs: int) -> None:
        self._count = num_envs
        # A sub-environment's entries have masks, unlike most that a vector wrapper adds.
        self._reset_keys = {key for key in reset_info if f"_{key}" in reset_info}
        self._seen_names: set[str] = set()
        self._found_names: set[str] = set()

    def read(self, name: str, info: Info, done: np.ndarray) -> np.ndarray:
        """Return the entry [N] of the step just taken; 0 where an environment has none."""
        values, is_present = self._look_up(name, info)
        if FINAL_INFO_KEY in info:
            # Where an episode has ended, the top level is the reset's, and what wrappers added.
            if not self._reset_keys.isdisjoint((name, name.partition("/")[0])):
                values = np.where(done, 0, values)
            final_values, is_final = self._look_up(name, info[FINAL_INFO_KEY])
            values = np.where(done & is_final, final_values, values)
            is_present = is_present | is_final
        if is_present.any():
            self._found_names.add(name)
        elif name not in self._found_names:
            self._warn_if_missing(name, info, done)
        return values

    def _look_up(self, name: str, info: PyTree) -> tuple[np.ndarray, np.ndarray]:
        """Return the values [N] and their mask [N]. `info` may also be one dict for each row."""
        is_present = np.ones(self._count, bool)
        entry = _find_entry(name, info, is_present)
        if not is_present.any():
            return np.zeros(self._count), is_present
        try:
            array = np.asarray(entry)
            rows = np.broadcast_to(array, (self._count, *array.shape[1:]))[is_present]
            values = np.zeros(self._count)
            values[is_present] = (
                [np.asarray(0 if x is None else x, float).item() for x in rows]
                if rows.dtype == object
                else rows.reshape(len(rows))
            )
        except (TypeError, ValueError) as error:
            paths = [f"{name}/{x}" for x in _list_names(entry) if isinstance(entry, Mapping)]
            hint = f"; name one of {paths}" if paths else ""
            raise TypeError(
                f"log_info needs one number for each environment, but {name!r} is {entry!r}{hint}"
            ) from error
        return values, is_present

    def _warn_if_missing(self, name: str, info: Info, done: np.ndarray) -> None:
        self._seen_names.update(_list_names(info), _list_names(info.get(FINAL_INFO_KEY)))
        if done.any():
            message = describe_unknown_name("log_info key", name, sorted(self._seen_names))
            warnings.warn(f"{message} (it counts as 0 until it appears)", stacklevel=1)
            self._found_names.add(name)


def _find_entry(name: str, info: PyTree, is_present: np.ndarray) -> PyTree:
    """Return the entry at the path `name`, and clear `is_present` [N] where it is missing."""
    if isinstance(info, list | tuple | np.ndarray) and np.shape(info)[:1] == is_present.shape:
        entries = np.empty(len(info), object)
        for index, row in enumerate(info):
            row = row if isinstance(row, Mapping) else None
            entries[index] = _find_entry(name, row, is_present[index : index + 1])
        return entries
    key, _, rest = name.partition("/")
    if isinstance(info, Mapping) and name in info:
        key, rest = name, ""
    if not isinstance(info, Mapping) or key not in info:
        is_present[:] = False
        return None
    is_present &= np.asarray(info.get(f"_{key}", True), bool)
    return _find_entry(rest, info[key], is_present) if rest else info[key]


def _list_names(info: PyTree) -> Iterator[str]:
    for key, value in info.items() if isinstance(info, Mapping) else ():
        if not str(key).startswith(("_", "final_")):
            is_nested = isinstance(value, Mapping)
            yield from (f"{key}/{x}" for x in _list_names(value)) if is_nested else [str(key)]
