"""The directory of a run or a sweep: one process at a time, and only ever the same run."""

from pathlib import Path
from typing import Self

import jax
import numpy as np

from purejaxppo.algorithm.metrics import Metrics
from purejaxppo.algorithm.state import Result, State
from purejaxppo.config.pytree import Config
from purejaxppo.distributed import call_on_writer
from purejaxppo.loop.evaluation import list_evaluation_updates
from purejaxppo.runtime import checkpoint
from purejaxppo.runtime.checkpoint import CHECKPOINT_NAME
from purejaxppo.runtime.files import (
    LocalPath,
    parse_local_path,
    remove_partial_files,
    write_atomically,
)
from purejaxppo.runtime.identity import Identity, compare_identities
from purejaxppo.runtime.locking import DirectoryLock

MAX_DIFFERENCES_SHOWN = 12
DIVERGED_NAME = "diverged.safetensors"
SWEEP_INDEX_NAME = "sweep.json"
_FILE_PATTERNS = {
    "run": (CHECKPOINT_NAME, DIVERGED_NAME),
    "sweep": (SWEEP_INDEX_NAME, "setting-[0-9]*.safetensors"),
}


class RunDirectory:
    """Locked inside a `with` block. Every process makes the same calls; the writer runs them."""

    kind = "run"

    def __init__(self, path: LocalPath) -> None:
        # Absolute, in case a callback changes the working directory.
        self.path = parse_local_path(path).absolute()
        self.lock = DirectoryLock(self.path)
        self._unverified: set[str] = set()

    def __enter__(self) -> Self:
        call_on_writer(self._acquire)
        return self

    def __exit__(self, *_: object) -> None:
        self.lock.release()

    def has_file(self, name: str) -> bool:
        return bool(call_on_writer(lambda: b"1" if (self.path / name).exists() else b""))

    def resume(
        self, identity: Identity, config: Config, name: str | Path = CHECKPOINT_NAME
    ) -> tuple[State, Metrics] | None:
        """Return what `save` left under `name`, if anything; raise if it is another run's.

        `config` is that of one run, even where the state is a batch.
        """
        file = self.path / name

        def read_file() -> bytes:
            # An empty file is a damaged checkpoint, not a missing one.
            return (file.read_bytes() or b" ") if file.exists() else b""

        if not (content := call_on_writer(read_file)):
            return None
        saved, notes = checkpoint.from_bytes(content, file)
        if "identity" not in notes:
            raise ValueError(f"{file} was written by save, not by a run; use another directory")
        changes, unverified = compare_identities(Identity.from_notes(notes), identity)
        self._unverified.update(unverified)
        if config.num_updates < saved.config.num_updates and not changes:
            changes.append(
                f"total_timesteps was {saved.config.total_timesteps} and is now "
                f"{config.total_timesteps}, but can only grow"
            )
        if changes:
            raise ValueError(
                f"{self.path} holds a different run: {'; '.join(changes[:MAX_DIFFERENCES_SHOWN])}"
                ". Nothing was changed; undo the difference to resume, or use another directory"
            )
        try:
            state = checkpoint.restore_state(saved.state, config)
        except ValueError as error:
            raise ValueError(
                f"cannot resume from {file}: {error}. Its policy still loads, and can be the "
                "initial_policy of a run in another directory"
            ) from error
        if config.num_updates > saved.config.num_updates:
            state = _extend_evaluations(state, config)
        return state, saved.metrics

    def describe_unverified(self) -> str:
        """A suffix for the message that a run resumes; empty if all code was compared."""
        if not (paths := ", ".join(sorted(self._unverified))):
            return ""
        return (
            f". Other library versions saved it, so the code of {paths} could not be compared, "
            "and is assumed to be unchanged"
        )

    def take_ownership(self) -> None:
        """Clean up after earlier processes. Call it once nothing can refuse the directory."""
        call_on_writer(self._clean_up)

    def save(self, result: Result, identity: Identity) -> None:
        # A diverged run cannot resume, so it must not replace the checkpoint of one that can.
        name = (
            DIVERGED_NAME if np.asarray(result.state.divergence.update).any() else CHECKPOINT_NAME
        )
        call_on_writer(
            lambda: self._write(name, checkpoint.to_bytes(result, **identity.to_notes()))
        )

    def _write(self, name: str | Path, content: bytes) -> None:
        self.lock.check_held()
        write_atomically(self.path / name, content)

    def _clean_up(self) -> None:
        self.lock.evict_other_hosts()
        for pattern in _FILE_PATTERNS[self.kind]:
            remove_partial_files(self.path / pattern)

    def _acquire(self) -> None:
        if self.path.is_file():
            raise NotADirectoryError(f"{self.path} is a file, but a {self.kind} needs a directory")
        kinds = [
            kind
            for kind, patterns in _FILE_PATTERNS.items()
            if any(any(self.path.glob(pattern)) for pattern in patterns)
        ]
        if kinds and self.kind not in kinds:
            raise ValueError(
                f"{self.path} holds a {kinds[0]}, not a {self.kind}; use another directory"
            )
        self.path.mkdir(parents=True, exist_ok=True)
        self.lock.acquire()


def _extend_evaluations(state: State, config: Config) -> State:
    """Keep the completed evaluations, and add an empty row for each that a longer run adds."""
    if (curve := state.evaluations) is None:
        return state
    axis = len(state.batch_shape)
    done_count = int(np.count_nonzero(curve.timesteps[(0,) * axis]))
    pending_count = int(np.count_nonzero(list_evaluation_updates(config) > np.max(state.update)))

    def resize(rows: jax.Array) -> jax.Array:
        padding = [(0, pending_count if i == axis else 0) for i in range(rows.ndim)]
        return jax.device_put(np.pad(np.take(np.asarray(rows), range(done_count), axis), padding))

    return state.replace(evaluations=jax.tree.map(resize, curve))
