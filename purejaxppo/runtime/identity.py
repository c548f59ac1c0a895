"""What must stay the same when a run resumes: its key, its settings and its traced code."""

import dataclasses
import functools
import importlib.metadata
import json
import zlib
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import NamedTuple, Self

import jax

from purejaxppo import __version__, envs
from purejaxppo.config.pytree import Config
from purejaxppo.distributed import all_gather, call_on_writer
from purejaxppo.envs.base import Probe
from purejaxppo.runtime.encoding import Description
from purejaxppo.runtime.fingerprints import Fingerprint, compute_fingerprint, list_differences
from purejaxppo.runtime.host_tasks import (
    HostTask,
    describe_host_task,
    have_same_simulators,
    list_task_changes,
)
from purejaxppo.runtime.programs import find_changed_constant
from purejaxppo.runtime.user_code import RESUMABLE_FIELDS, Programs, trace_user_code
from purejaxppo.support.trees import flatten_with_names

_HOOK_FIELDS = ("loss", "optimizer", "randomize", "reward_model")


@dataclasses.dataclass(frozen=True)
class Identity:
    values: Fingerprint
    programs: Programs = dataclasses.field(default_factory=dict)
    versions: str = ""  # of the libraries that shape the programs
    host_task: HostTask | None = None  # of an environment that runs on the host
    probe: Callable[[], Probe] | None = None  # samples that environment again; not saved

    @classmethod
    def from_notes(cls, notes: dict[str, Description]) -> Self:
        """Read a checkpoint's notes. Format 1 has no programs, and format 2 no host task."""
        programs, versions = notes.get("programs", {}), notes.get("versions", "")
        return cls(notes["identity"], programs, versions, notes.get("host_task"))

    def to_notes(self) -> dict[str, Description]:
        notes = {"identity": self.values, "programs": self.programs, "versions": self.versions}
        return notes | ({"host_task": self.host_task} if self.host_task else {})


class Comparison(NamedTuple):
    changes: list[str]
    unverified: list[str]  # the paths of code that was compared by its attributes alone


def identify_runs(rng: jax.Array, configs: Sequence[Config]) -> list[Identity]:
    """One identity for each config. Configs that differ only in leaf values share one trace."""
    programs: dict[Hashable, Programs] = {}
    identities, versions, describe_task = [], get_versions(), functools.cache(describe_host_task)
    for config in configs:
        leaves, structure = jax.tree.flatten(config)
        signature = (structure, *map(jax.typeof, leaves))
        values = describe_key(rng) | describe_config(config)
        if signature not in programs:
            programs[signature] = _trace_current_code(signature, config, values)
        env = envs.resolve(config.env)
        task, probe = (describe_task(env), env.probe) if env.runs_on_host else (None, None)
        identities.append(Identity(values, programs[signature], versions, task, probe))
    return identities


def describe_key(rng: jax.Array) -> Fingerprint:
    seed = jax.random.key_data(rng)
    return {"seed": str(seed.tolist())} if seed.ndim == 1 else compute_fingerprint(seed, "seed")


def get_versions() -> str:
    libraries = (f"{name} {importlib.metadata.version(name)}" for name in ("flax", "optax"))
    own = f"purejaxppo {__version__} ({_checksum_source():08x})"
    return ", ".join([own, f"jax {jax.__version__}", *libraries])


def compare_identities(saved: Identity, given: Identity) -> Comparison:
    """Compare code by its traced program where possible, and all else by its fingerprint.

    An upgrade can change the structure of a program, but rarely its constants alone.
    """
    changes, unverified, values = [], [], saved.values
    for path, program in given.programs.items():
        previous = saved.programs.get(path)
        if previous and previous["structure"] == program["structure"]:
            change = find_changed_constant(previous, program)
        elif previous and saved.versions == given.versions:
            change = "its operations, shapes or integer constants differ"
        else:
            # A built-in environment with the same name is the same task.
            if not given.values.get(path, "").startswith("'"):
                unverified.append(path)
            continue
        if change:
            changes.append(f"the traced program of {path} has changed ({change})")
        else:
            values = {p: x for p, x in values.items() if not f"{p}.".startswith(f"{path}.")}
    changes = list_differences(values, given.values) + changes
    if given.host_task and given.probe:
        if saved.host_task and not changes:
            changes = list_task_changes(saved.host_task, given.host_task, given.probe)
        if not (saved.host_task and have_same_simulators(saved.host_task, given.host_task)):
            unverified.append("env")
    return Comparison(changes, unverified)


def check_processes_agree(identity: Identity, **arguments: object) -> None:
    """Raise in every process unless all have the same `identity` and `arguments`."""
    if jax.process_count() == 1:
        return
    values = identity.values | {name: repr(value) for name, value in arguments.items()}
    identity = dataclasses.replace(identity, values=values)
    first = json.loads(call_on_writer(lambda: json.dumps(identity.to_notes()).encode()))
    changes = compare_identities(Identity.from_notes(first), identity).changes
    if all_gather(len(changes)).any():
        detail = f" (from process 0 to this one, {'; '.join(changes)})" if changes else ""
        raise ValueError(f"every process must be given the same key and settings{detail}")


@functools.cache
def _checksum_source() -> int:
    """Tell apart commits of this package that have the same version number."""
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return zlib.crc32(b"".join(file.read_bytes() for file in files))


def describe_config(config: Config) -> Fingerprint:
    values: Fingerprint = {}
    for name, value in vars(config).items():
        if name not in RESUMABLE_FIELDS:
            values |= compute_fingerprint(value, name)
    # A hook's leaves are arguments of its program, so equal programs do not imply equal leaves.
    for path, leaf in flatten_with_names(config).items():
        if path.partition("/")[0] in _HOOK_FIELDS:
            values |= compute_fingerprint(leaf, f"leaf {path}")
    return values


def _trace_current_code(signature: Hashable, config: Config, values: Fingerprint) -> Programs:
    """Trace the user's code, and discard what JAX compiled before the code was mutated.

    JAX caches by object identity, so it would go on training an environment's old behaviour.
    """
    programs, previous = trace_user_code(config), _get_previous_trace(signature)
    # A method under the user's own `jit` traces as before, so only its attributes show a mutation.
    traced_fields = {path.partition("/")[0] for path in flatten_with_names(config)}
    static_fields = {path.partition(".")[0] for path in programs} - traced_fields
    attributes = {path: x for path, x in values.items() if path.partition(".")[0] in static_fields}
    if previous and (
        previous["programs"] != programs or list_differences(previous["attributes"], attributes)
    ):
        jax.clear_caches()
        programs = trace_user_code(config)
    previous.update(programs=programs, attributes=attributes)
    return programs


@functools.lru_cache(maxsize=128)
def _get_previous_trace(signature: Hashable) -> dict[str, Description]:
    return {}
