"""Parses a command line, and its config file, into a command's options."""

import contextlib
import dataclasses
import io
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import cast

import tyro
from tyro.constructors import ConstructorRegistry, PrimitiveConstructorSpec, PrimitiveTypeInfo

from purejaxppo import __version__
from purejaxppo.cli.schema import COMMAND_OPTIONS, ConfigFlags, Experiment, Sweep
from purejaxppo.cli.values import (
    UsageError,
    Value,
    normalize_names,
    parse_pairs,
    parse_value,
    parse_variants,
    read_toml,
    to_flag,
)
from purejaxppo.config.checks import TYPE_DESCRIPTIONS, FieldType, FieldValue
from purejaxppo.config.hints import describe_unknown_field
from purejaxppo.support.names import describe_unknown_name

DESCRIPTION = "PPO in JAX. Add --help to a command for its options, --traceback to trace an error."
FLAG_FIELDS = [field.name for field in dataclasses.fields(ConfigFlags)]
BOOLEAN_OPTIONS = [field.name for field in dataclasses.fields(Sweep) if field.type is bool]
SWEEP_TABLES = ("grid", "variants", "scheduler_options")
TABLES = ("env_params", "log_info", *SWEEP_TABLES)


def parse_arguments(args: list[str]) -> tuple[str, object]:
    """Return the command's name and its options, or print the help and raise `SystemExit`."""
    command, *flags = args or ["--help"]
    if command == "--version":
        print("purejaxppo", __version__)
        raise SystemExit(0)
    if command in ("-h", "--help"):
        tyro.extras.subcommand_cli_from_dict(
            COMMAND_OPTIONS, prog="purejaxppo", description=DESCRIPTION, args=[command]
        )
    if command not in COMMAND_OPTIONS:
        raise UsageError(describe_unknown_name("command", command, COMMAND_OPTIONS))
    options = _parse_flags(command, flags)
    if not isinstance(options, Experiment):
        return command, options
    overrides = _get_overrides(options, flags)
    if (path := options.config) is not None:
        file_overrides, file_flags = _read_config_file(type(options), path)
        overrides = merge_overrides(file_overrides, overrides)
        try:  # the last occurrence of a flag counts
            options = cast(Experiment, _parse_flags(command, file_flags + flags))
        except UsageError as error:
            raise UsageError(f"{path}: {error}") from None
    options.overrides = overrides
    return command, options


def merge_overrides(
    base: Mapping[str, FieldValue], overrides: Mapping[str, FieldValue]
) -> dict[str, FieldValue]:
    """Update a copy of `base` with `overrides`; the `TABLES` are merged key by key."""
    tables = [name for name in TABLES if name in base and name in overrides]
    return {**base, **overrides} | {name: base[name] | overrides[name] for name in tables}


def _parse_flags(command: str, args: list[str]) -> object:
    registry = ConstructorRegistry()
    registry.primitive_rule(_create_scalar_spec)
    # tyro accepts only Python's spelling of None. A variant's name keeps its own.
    args = [
        arg
        if previous in ("--variant", "--variants")
        else re.sub(r"(?i)(?<![^=])none$", "None", arg)
        for previous, arg in zip(["", *args], args, strict=False)
    ]
    stderr, see_help = io.StringIO(), f"see purejaxppo {command} --help"
    try:
        with contextlib.redirect_stderr(stderr):
            options, unparsed = tyro.cli(
                COMMAND_OPTIONS[command],
                prog=f"purejaxppo {command}",
                args=args,
                registry=registry,
                return_unknown_args=True,
            )
    except SystemExit as exit:
        if not exit.code:
            raise
        # tyro prints a box: a title line, the message, and usage text below a horizontal rule.
        body = re.sub(r"\x1b\[[\d;]*m|[│╰]", "", stderr.getvalue().partition("\n")[2])
        message = next(filter(None, map(str.strip, re.split(r"[─-]{4,}", body)))).rstrip(".")
        raise UsageError(f"{message}; {see_help}") from None
    if not unparsed:
        return options
    if unparsed[0].startswith("-"):
        positional = "env" if isinstance(options, Experiment) else "source"
        flags = [to_flag(name) for name in _list_options(type(options)) if name != positional]
        raise UsageError(describe_unknown_field("flag", unparsed[0].partition("=")[0], flags))
    is_boolean = isinstance(parse_value(unparsed[0]), bool)
    hint = "a boolean flag is --NAME or --no-NAME, with no value; " if is_boolean else ""
    raise UsageError(f"{unparsed[0]!r} was not expected; {hint}{see_help}")


def _create_scalar_spec(info: PrimitiveTypeInfo) -> PrimitiveConstructorSpec[Value] | None:
    """Parse numbers and choices, with 1e6 as an integer. tyro parses the other types."""
    constants, value_type, _ = FieldType.from_annotation(info.type)
    if not (any(constants) or value_type in (int, float)) or value_type is Path:
        return None
    choices = [str(constant) for constant in constants]
    description = TYPE_DESCRIPTIONS.get(value_type)
    accepted_types = (int, float) if value_type is float else (value_type,)

    def parse(tokens: list[str]) -> Value:
        value = parse_value(tokens[0])
        if value_type is int and isinstance(value, float) and value.is_integer():
            return int(value)
        if value in constants or type(value) in accepted_types:
            return value
        expected = " or ".join(filter(None, [description, *choices]))
        raise ValueError(f"expected {expected}, not {tokens[0]!r}")

    type_names = [getattr(value_type, "__name__", "").upper()] if description else []
    return PrimitiveConstructorSpec(
        nargs=1,
        metavar="|".join(type_names + choices),
        instance_from_str=parse,
        is_instance=lambda _: True,
        str_from_instance=lambda value: [str(value)],
    )


def _list_options(options_type: type) -> list[str]:
    names = [field.name for field in dataclasses.fields(options_type) if field.init]
    return [name for name in names + FLAG_FIELDS if name != "flags"] if "flags" in names else names


def _get_overrides(options: Experiment, args: list[str]) -> dict[str, FieldValue]:
    """Return the fields and tables that `args` set, even to their defaults."""
    names = {arg[2:].partition("=")[0].replace("-", "_") for arg in args if arg.startswith("--")}
    values = vars(options.flags).items()
    overrides = {name: value for name, value in values if names & {name, f"no_{name}"}}
    overrides |= {name: tokens for name in SWEEP_TABLES if (tokens := getattr(options, name, []))}
    for table in overrides.keys() & TABLES:
        tokens = overrides[table]
        overrides[table] = (
            parse_variants(tokens) if table == "variants" else parse_pairs(table, tokens)
        )
    return overrides | ({"env": options.env} if options.env else {})


def _read_config_file(options_type: type, path: Path) -> tuple[dict[str, Value], list[str]]:
    """Return a file's fields and tables, and its other settings as flags."""
    overrides: dict[str, Value] = {}
    flags, known = [], _list_options(options_type)
    for name, value in read_toml(path).items():
        if name == "config":
            raise UsageError(f"{path} names another config file, but only one is read")
        if name not in known:
            if name in _list_options(Sweep):
                raise UsageError(f"{path} has {name}, which is for purejaxppo sweep")
            raise UsageError(f"{path}: {describe_unknown_field('setting', name, known)}")
        if isinstance(value, dict) != (name in TABLES):
            syntax = f"{name} = VALUE" if isinstance(value, dict) else f"a table, [{name}]"
            raise UsageError(f"{path}: write {name} as {syntax}")
        if name == "grid":
            overrides[name] = normalize_names(_list_grid_entries(value), f"{path}: [grid]")
        elif name == "variants" and isinstance(value, dict):
            overrides[name] = {
                key: _flatten_env_params(item, f"{path}: [variants.{key}]")
                for key, item in value.items()
            }
        elif name in ("env", *FLAG_FIELDS, *TABLES):
            overrides[name] = value
        elif isinstance(value, list):
            raise UsageError(f"{path}: {name} takes one value, not the list {value}")
        elif isinstance(value, bool):
            if name not in BOOLEAN_OPTIONS:
                raise UsageError(f"{path}: {name} takes a value, not {str(value).lower()}")
            flags.append(to_flag(name if value else f"no_{name}"))
        else:
            flags.append(f"{to_flag(name)}={value}")
    return overrides, flags


def _flatten_env_params(variant: Value, source: str) -> Value:
    """TOML reads `env_params.g = 12` as a table, which would replace the config's `env_params`."""
    if not isinstance(variant, dict):
        return variant
    fields = normalize_names(variant.items(), source)
    if not isinstance(params := fields.get("env_params"), dict):
        return fields
    del fields["env_params"]
    dotted = ((f"env_params.{name}", value) for name, value in params.items())
    return normalize_names([*fields.items(), *dotted], source)


def _list_grid_entries(value: Value, path: tuple[str, ...] = ()) -> Iterator[tuple[str, Value]]:
    """Yield each dotted name of a nested table, with the text of its range or its values."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _list_grid_entries(item, (*path, key))
    elif isinstance(value, str) and ":" in value:
        yield ".".join(path), value
    else:
        items = value if isinstance(value, list) else [value]
        yield ".".join(path), [parse_value(x) if isinstance(x, str) else x for x in items]
