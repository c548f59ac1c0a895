"""A dict of columns that prints as a table."""

import html
from collections.abc import Mapping, Sequence
from typing import Self

import numpy as np
from tabulate import tabulate

from purejaxppo.sweeps.search import VARIANT

MAX_ROWS = 200
EDGE_ROWS = 10  # printed at each end of a longer table


class Table(dict[str, np.ndarray]):
    """Columns of one length, by name. `pandas.DataFrame(table)` converts it."""

    @classmethod
    def from_rows(cls, rows: Sequence[Mapping[str, object]]) -> Self:
        return cls({name: create_column([row[name] for row in rows]) for name in rows[0]})

    def __repr__(self) -> str:
        row_count = len(next(iter(self.values())))
        rows = np.r_[:EDGE_ROWS, -EDGE_ROWS:0] if row_count > MAX_ROWS else np.r_[:row_count]
        cells = {name: map(format_value, column[rows]) for name, column in self.items()}
        lines = tabulate(cells, "keys", "plain", stralign="right", disable_numparse=True).split(
            "\n"
        )
        if row_count > MAX_ROWS:
            lines.insert(1 + EDGE_ROWS, f"... {row_count - len(rows):,} more rows ...")
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(repr(self))}</pre>"


def create_column(values: list[object]) -> np.ndarray:
    """Return an array [len(values)], also where the values are tuples or of mixed types."""
    if {type(value) for value in values} in ({float}, {int}, {bool}):
        return np.array(values)
    return np.fromiter(values, object, len(values))


def format_value(value: object) -> str:
    """Abbreviate a value for a cell or a legend."""
    if isinstance(value, float | np.floating):
        return f"{value:.0f}" if 1e3 <= abs(float(value)) < 1e7 else f"{value:.4g}"
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key}: {format_value(x)}" for key, x in value.items()) + "}"
    return getattr(value, "__name__", None) or " ".join(str(value).split())


def format_setting(setting: Mapping[str, object]) -> str:
    """Label a setting for a legend. A variant's name stands alone."""
    return ", ".join(
        str(value) if name == VARIANT else f"{name}={format_value(value)}"
        for name, value in setting.items()
    )
