"""Error messages for names that are not known."""

import difflib
from collections.abc import Iterable


def describe_unknown_name(kind: str, name: object, known: Iterable[str]) -> str:
    """Say that `name` is no known `kind`, with the nearest match or else the choices."""
    by_lower_case = {choice.lower(): choice for choice in known}
    nearest = difflib.get_close_matches(str(name).lower(), by_lower_case, n=1)
    if nearest:
        return f"unknown {kind} {name!r}; did you mean {by_lower_case[nearest[0]]!r}?"
    return f"unknown {kind} {name!r}; choose from: {', '.join(by_lower_case.values()) or 'none'}"
