"""`save` and `load`: policies and results as safetensors files. docs/runs.md has the format."""

import dataclasses
import functools
import json
import warnings
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors.numpy

from purejaxppo import __version__, envs
from purejaxppo.algorithm.state import Result, State
from purejaxppo.config.pytree import FLOAT_FIELDS, Config, replace_unchecked
from purejaxppo.distributed import to_local
from purejaxppo.divergence import describe_failed_runs
from purejaxppo.loop.initialization import create_state
from purejaxppo.maths.value_heads import HLGauss
from purejaxppo.networks.architecture import Architecture
from purejaxppo.policy import Policy
from purejaxppo.runtime.encoding import (
    Arrays,
    Description,
    MissingObject,
    decode,
    encode,
    restore_pytree,
)
from purejaxppo.runtime.files import (
    LocalPath,
    parse_local_path,
    parse_output_file,
    write_atomically,
)
from purejaxppo.runtime.migrations import add_format_1_defaults, migrate_format_1, migrate_format_2
from purejaxppo.support.trees import PyTree, flatten_with_names, is_traced

FORMAT_VERSION = 3
CHECKPOINT_NAME = "checkpoint.safetensors"
_HEAD_FIELDS = ("distribution", "value_head")
_STATE_PARTS = {
    "workers": "the environment's state",
    "optimizer_state": "the optimiser's state",
    "reward_state": "the reward model's state",
    "policy": "the network",
    "opponents": "the pool of opponents",
    "pool_history": "the retired opponent",
}

type Notes = dict[str, Description]


def save(path: LocalPath, value: Policy | Result) -> None:
    """Write a policy, a result or a batch of either. A failure leaves any earlier file unchanged.

    Args:
        path: File to write, in safetensors format.
        value: What to save. Diverged runs are saved too, and named in a `RuntimeWarning`.

    Raises:
        FileExistsError: If `path` is the checkpoint of a run or a sweep.
    """
    if isinstance(path, Policy | Result):
        raise TypeError("the path comes first: save(path, policy_or_result)")
    if not isinstance(value, Policy | Result):
        raise TypeError(f"save takes a Policy or a Result, not {type(value).__name__}")
    if is_traced(value):
        raise TypeError("save cannot run inside jit or vmap; return the value and save it outside")
    file = parse_output_file(path, "run.safetensors")
    if _is_run_checkpoint(file):
        raise FileExistsError(f"{file} is what a run or a sweep resumes from; name another file")
    value = to_local(value)
    write_atomically(file, to_bytes(value))
    policy = value if isinstance(value, Policy) else value.policy
    if failure := describe_failed_runs(policy.divergence):
        warnings.warn(f"saved {file}, but {failure}", RuntimeWarning, stacklevel=2)


def load(path: LocalPath, config: Config | None = None) -> Any:
    """Read a saved policy or result. No code from the file runs.

    Args:
        path: A file from `save`, or a run's directory.
        config: Supplies what a file cannot hold: the user's environment, modules and hooks.

    Returns:
        The `Policy` or `Result` that was saved; of a directory, its last checkpoint.

    Raises:
        ValueError: If the file is damaged or has a newer format, or `config` does not match it.
    """
    if not isinstance(config, Config | None):
        raise TypeError(f"config must be the run's Config, not {type(config).__name__}")
    file = parse_local_path(path)
    if file.is_dir():
        if (file / "sweep.json").exists():
            raise ValueError(f"{path} holds a sweep; use load_sweep, or name one setting's file")
        file = file / CHECKPOINT_NAME
        if not file.exists():
            raise FileNotFoundError(
                f"{path} holds no {CHECKPOINT_NAME}; name a file or a run's directory"
            )
    value, notes = from_bytes(file.read_bytes(), file)
    if isinstance(value, Policy):
        return value if config is None else _restore_modules(value, config)
    return _restore_result(value, config, notes)


def to_bytes(value: Policy | Result, **notes: Description) -> bytes:
    """The content of a file. `notes` are stored as JSON."""
    if isinstance(value, Result):
        notes["env_params_like_default"] = _has_default_params_type(value.config)
    arrays: Arrays = {}
    contents = json.dumps({"value": encode(value, arrays), "notes": notes})
    metadata = {
        "purejaxppo_format": str(FORMAT_VERSION),
        "written_by": f"purejaxppo {__version__}, jax {jax.__version__}",
        "contents": contents,
        "crc32": _compute_checksum(contents, arrays),
    }
    return safetensors.numpy.save(arrays, metadata)


def from_bytes(content: bytes, source: Path) -> tuple[PyTree, Notes]:
    """Return the value, with a `MissingObject` for each object, and the notes."""
    damaged = f"{source} is damaged, or is not a file that purejaxppo saved"
    try:
        header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
        metadata = header["__metadata__"]
        version = int(metadata["purejaxppo_format"])
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{damaged}: it has no valid header") from error
    if version > FORMAT_VERSION:
        raise ValueError(
            f"{source} has format {version}, from {metadata.get('written_by')}; this release "
            f"reads up to format {FORMAT_VERSION}, so upgrade purejaxppo"
        )
    try:
        arrays = safetensors.numpy.load(content)
    except (safetensors.SafetensorError, KeyError) as error:
        raise ValueError(f"{damaged}: {error}") from error
    if _compute_checksum(metadata.get("contents", ""), arrays) != metadata.get("crc32"):
        raise ValueError(f"{damaged}: its checksum does not match")
    contents = json.loads(metadata["contents"])
    if version == 1:
        migrate_format_1(contents["value"], arrays)
        add_format_1_defaults(contents["notes"])
    value = decode(contents["value"], arrays)
    return migrate_format_2(value) if version <= 2 else value, contents["notes"]


def restore_state(state: State, config: Config) -> State:
    """Rebuild a state from `from_bytes` for one run's `config`; raise if their shapes differ."""
    create = functools.partial(create_state, trained_inputs=state.policy.architecture.inputs)
    template = jax.eval_shape(create, jax.random.key(0), config)
    parts = {
        name: restore_pytree(
            label, getattr(state, name), getattr(template, name), state.batch_shape
        )
        for name, label in _STATE_PARTS.items()
    }
    return state.replace(**parts)


def _is_run_checkpoint(file: Path) -> bool:
    try:
        with safetensors.safe_open(file, "numpy") as opened:
            return "identity" in json.loads(opened.metadata()["contents"])["notes"]
    except (OSError, safetensors.SafetensorError, KeyError, TypeError, ValueError):
        return False


def _compute_checksum(contents: str, arrays: Arrays) -> str:
    checksum = zlib.crc32(contents.encode())
    for name, array in sorted(arrays.items()):
        checksum = zlib.crc32(f"{name}{array.dtype}{array.shape}".encode(), checksum)
        checksum = zlib.crc32(array.tobytes(), checksum)
    return f"{checksum:08x}"


def _has_default_params_type(config: Config) -> bool:
    """Whether a named environment's own params object has the same class and static fields."""
    if not isinstance(config.env, str) or isinstance(
        config.env_params, Mapping | MissingObject | None
    ):
        return False
    default = envs.resolve(config.env).default_params
    return jax.tree.structure(config.env_params) == jax.tree.structure(default)  # type: ignore[operator]


def _restore_result(result: Result, given: Config | None, notes: Notes) -> Result:
    """Replace each `MissingObject` for which `given` or the named environment has an object."""
    config, state = result.config, result.state
    if given is not None:
        config = replace_unchecked(config, **_restore_fields(vars(config), vars(given)))
        state = state.replace(policy=_restore_modules(state.policy, given))
    try:
        if given is None and notes["env_params_like_default"]:
            default = envs.resolve(config.env).default_params
            params = _restore_field("env_params", config.env_params, default)
            config = replace_unchecked(config, env_params=params)
        first = (0,) * len(state.batch_shape)
        state = restore_state(state, jax.tree.map(lambda x: x[first] if first else x, config))
    except Exception as error:  # whatever the environment does, the policy and metrics still load
        reason = f"this state cannot train on: {error}"
        state = state.replace(
            workers=MissingObject("EnvBatchState", flatten_with_names(state.workers), reason)
        )
    return Result(state, result.metrics, config if state.batch_shape else _convert_scalars(config))


def _restore_modules(policy: Policy, given: Config | Architecture) -> Policy:
    names = ("actor", "critic", "memory", *_HEAD_FIELDS)
    saved = {name: getattr(policy.architecture, name) for name in names}
    modules = _restore_fields(saved, vars(given))
    return policy.replace(architecture=dataclasses.replace(policy.architecture, **modules))


def _restore_fields(saved: Mapping[str, PyTree], given: Mapping[str, PyTree]) -> dict[str, PyTree]:
    return {name: _restore_field(name, saved[name], given[name]) for name in saved}


def _restore_field(name: str, saved: PyTree, given: PyTree) -> PyTree:
    """Return `saved`, with the objects of `given` in place of its missing ones."""
    if isinstance(saved, Policy) and isinstance(given, Policy):
        return _restore_modules(saved, given.architecture)
    tree = dict(saved) if isinstance(saved, Mapping) else saved
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, MissingObject))
    if not any(isinstance(node, MissingObject) for node in nodes):
        return saved
    if isinstance(saved, Mapping) and isinstance(given, Mapping) and saved.keys() == given.keys():
        return type(saved)(_restore_fields(saved, given))  # type: ignore[call-arg]
    arrays, expected = flatten_with_names(tree), flatten_with_names(given)
    is_built_in = isinstance(given, str | Mapping | HLGauss | None)
    if is_built_in or (arrays and arrays.keys() != expected.keys()):
        raise ValueError(f"the run used {name}={saved!r}, but the config given has {given!r}")
    if name in _HEAD_FIELDS:  # static, so a copy of it would not be equal
        if changed := [x for x in arrays if not np.array_equal(arrays[x], expected[x])]:
            raise ValueError(
                f"the run's {name} had {changed[0]}={arrays[changed[0]]}, but the config given "
                f"has {expected[changed[0]]}"
            )
        return given
    if not arrays:
        return given
    return jax.tree.unflatten(jax.tree.structure(given), [arrays[path] for path in expected])


def _convert_scalars(config: Config) -> Config:
    """Turn the scalars that jit made of the config's numbers back into Python numbers."""

    def convert(leaf: object) -> object:
        if not isinstance(leaf, jax.Array) or leaf.ndim or leaf.dtype not in ("float32", "int32"):
            return leaf
        return float(str(np.float32(leaf))) if leaf.dtype == "float32" else int(leaf)

    fields = {name: getattr(config, name) for name in (*FLOAT_FIELDS, "env_params")}
    return replace_unchecked(config, **jax.tree.map(convert, fields))
