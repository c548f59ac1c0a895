"""Parses values from the command line and from a TOML file."""

import contextlib
import itertools
import re
import tomllib
from collections.abc import Iterable
from pathlib import Path

type Value = bool | int | float | str | list[Value] | dict[str, Value] | None

CONSTANTS = {"none": None, "true": True, "false": False}


class UsageError(Exception):
    """The arguments or the config file cannot be parsed."""


def parse_value(text: str) -> Value:
    """Parse a number, true, false, none or a [list, of, them]; other text stays a string."""
    text = text.strip().strip("'\"")
    if text[:1] + text[-1:] in ("[]", "()"):
        return parse_list(text[1:-1])
    for number_type in (int, float):
        with contextlib.suppress(ValueError):
            return number_type(text)
    return CONSTANTS.get(text.lower(), text)


def parse_list(text: str) -> list[Value]:
    """Parse comma-separated values; a comma inside brackets or quotes does not separate them."""
    items, depth = [""], 0
    for token in re.findall(r"""'[^']*'|"[^"]*"|.""", text, re.DOTALL):
        depth += (token in ("[", "(")) - (token in ("]", ")"))
        if token == "," and not depth:
            items.append("")
        else:
            items[-1] += token
    for before, after in itertools.pairwise(items):
        if before[-1:].isdigit() and re.match(r"0\d", after):
            raise UsageError(
                f"{before},{after} is ambiguous, because a comma separates values; write one "
                "number as in 0.05 or 1000, and two without a leading zero"
            )
    return [parse_value(item) for item in items if item.strip()]


def parse_pairs(table: str, occurrences: Iterable[Iterable[str]]) -> dict[str, Value]:
    """Parse the NAME=VALUE tokens of each occurrence of a flag. A grid's values stay text."""
    flag, is_grid = to_flag(table), table == "grid"
    texts: dict[str, str] = {}
    for token in (token for tokens in occurrences for token in tokens):
        name, _, text = token.partition("=")
        if not (name and text):
            raise UsageError(f"{flag} takes NAME=VALUE without spaces, after ENV; not {token!r}")
        name = name if table in ("env_params", "log_info") else name.replace("-", "_")
        if name in texts:
            example = f", as in {name}={texts[name]},{text}" if is_grid else ""
            raise UsageError(
                f"{flag} gives {name} twice, as {texts[name]} and {text}; give it once{example}"
            )
        texts[name] = text
    return {name: text if is_grid else parse_value(text) for name, text in texts.items()}


def parse_variants(occurrences: Iterable[list[str]]) -> dict[str, Value]:
    """Parse the tokens of each --variant: a name, and then FIELD=VALUE pairs."""
    variants: dict[str, Value] = {}
    for name, *pairs in (tokens or [""] for tokens in occurrences):
        if not name or "=" in name:
            raise UsageError("--variant starts with a name, as in --variant short gamma=0.9")
        if name in variants:
            raise UsageError(f"--variant {name} is given twice")
        variants[name] = parse_pairs("variant", [pairs])
    return variants


def to_flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def read_toml(path: Path) -> dict[str, Value]:
    """Read a config file. TOML has no null, so the string "none" is read as None."""
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UsageError(
            f"{path} is not valid UTF-8 (byte {error.object[error.start]:#04x} in line {line}); "
            "save it as UTF-8, which TOML requires"
        ) from error
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"{path} is not valid TOML: {error}") from error
    return normalize_names(((key, _convert_none(value)) for key, value in table.items()), path)


def normalize_names(items: Iterable[tuple[str, Value]], source: object) -> dict[str, Value]:
    """Replace - by _ in each name, and raise if `source` then sets a name twice."""
    settings = {}
    for key, value in items:
        if (name := key.replace("-", "_")) in settings:
            raise UsageError(f"{source} sets {name} twice, with two spellings of its name")
        settings[name] = value
    return settings


def _convert_none(value: Value) -> Value:
    if isinstance(value, dict):
        return {name: _convert_none(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_convert_none(item) for item in value]
    return None if isinstance(value, str) and value.lower() == "none" else value
