"""A sweep's directory: a checkpoint for each setting, and a list of the settings and scores."""

import contextlib
import dataclasses
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

import jax
import numpy as np

from purejaxppo.algorithm.state import Result
from purejaxppo.config.pytree import Config
from purejaxppo.distributed import call_on_writer
from purejaxppo.runtime.checkpoint import FORMAT_VERSION, load, to_bytes
from purejaxppo.runtime.directory import SWEEP_INDEX_NAME, RunDirectory
from purejaxppo.runtime.files import (
    LocalPath,
    commit_files,
    locate_file,
    parse_local_path,
    recover_transaction,
)
from purejaxppo.runtime.fingerprints import Fingerprint, list_differences
from purejaxppo.runtime.identity import Identity
from purejaxppo.sweeps.batching import Checkpoint
from purejaxppo.sweeps.labels import label_settings
from purejaxppo.sweeps.lineage import Lineage, Round, truncate_rounds
from purejaxppo.sweeps.result import SweepResult, attach_lineage
from purejaxppo.sweeps.scores import score_runs
from purejaxppo.sweeps.search import ENV, VARIANT, Search, Setting, Variants
from purejaxppo.sweeps.tables import format_value

LINEAGE_NAME = "lineage.json"
MAX_VARIANT_CHARACTERS = 40  # in a file's name
FORMAT_1_IDENTITY = {"variants": "None", "scheduler": "None"}


@dataclasses.dataclass(frozen=True)
class Manifest:
    """The content of sweep.json. Format 1 lacks the fields that have defaults."""

    settings: list[Setting]
    metric: str
    scores: list[list[float | None]] | None  # None until training ends; null for a failed run
    identity: Fingerprint
    variants: Variants | None = None
    rungs: list[int] | None = None
    retrained: str | None = None  # a subdirectory's name


class SweepDirectory(RunDirectory):
    """`fingerprint` describes the arguments of `sweep`, and `identities` each setting's runs."""

    kind = "sweep"

    def __init__(
        self,
        path: LocalPath,
        search: Search,
        metric: str,
        fingerprint: Fingerprint,
        identities: list[Identity],
    ) -> None:
        super().__init__(path)
        settings = label_settings(search.settings)
        self._manifest = Manifest(settings, metric, None, fingerprint, search.variants)
        self._names = _list_file_names(search.settings)
        self._identities = identities
        self._is_marked_unfinished = False

    def resume_settings(self, configs: list[Config]) -> list[Checkpoint]:
        """Return each setting's checkpoint. Raise if the directory is another sweep's."""
        call_on_writer(self._check_same_sweep)
        saved = [
            jax.device_get(self.resume(identity, config, locate_file(self.path, name)))
            for identity, config, name in zip(self._identities, configs, self._names, strict=True)
        ]
        self.take_ownership()
        return saved

    def resume_lineage(self) -> Lineage | None:
        return _parse_lineage(call_on_writer(lambda: _read_lineage(self.path)), self.path)

    def save_settings(self, results: dict[int, Result], lineage: Lineage | None) -> None:
        """Save all or none: settings at different updates would resume in other batches."""

        def generate_files() -> Iterator[tuple[str, bytes]]:
            if lineage is not None:  # readers find it at least as new as the checkpoints
                yield LINEAGE_NAME, json.dumps(lineage, default=float).encode()
            for index, result in results.items():
                yield self._names[index], to_bytes(result, **self._identities[index].to_notes())

        def commit() -> None:
            self.lock.check_held()
            commit_files(self.path, generate_files())

        call_on_writer(commit)

    def mark_unfinished(self) -> None:
        """Write the manifest without scores, before the first checkpoint outdates them."""
        if not self._is_marked_unfinished:
            self._write_manifest(self._manifest)
            self._is_marked_unfinished = True

    def save_scores(self, result: SweepResult, retrained_name: str | None = None) -> None:
        scores = np.ma.masked_invalid(result.scores).tolist()
        self._write_manifest(
            dataclasses.replace(
                self._manifest, scores=scores, rungs=result.rungs, retrained=retrained_name
            )
        )

    def _write_manifest(self, manifest: Manifest) -> None:
        fields = {"format": FORMAT_VERSION} | vars(manifest)
        content = json.dumps(fields, indent=1, default=format_value).encode()
        call_on_writer(lambda: self._write(SWEEP_INDEX_NAME, content))

    def _clean_up(self) -> None:
        super()._clean_up()
        recover_transaction(self.path)

    def _check_same_sweep(self) -> None:
        if not (self.path / SWEEP_INDEX_NAME).exists():
            return
        saved = _read_manifest(self.path)
        changes = list_differences(FORMAT_1_IDENTITY | saved.identity, self._manifest.identity)
        files = (locate_file(self.path, name) for name in _list_file_names(saved.settings))
        if changes and any(file.exists() for file in files):
            raise ValueError(
                f"{self.path} holds a different sweep: {'; '.join(changes)}. Nothing was changed; "
                "undo the difference to resume, or use another directory"
            )


def load_sweep(directory: LocalPath) -> SweepResult:
    """Open a sweep's directory, without training or evaluating.

    Args:
        directory: The `directory` of a call to `sweep`.

    Returns:
        The sweep; if unfinished, the settings that have started, scored by their last episodes.

    Raises:
        FileNotFoundError: If `directory` holds no sweep.
        ValueError: If it is damaged, has a newer format or holds no training yet.
    """
    path = parse_local_path(directory)
    manifest = _read_manifest(path)
    is_finished, metric = manifest.scores is not None, manifest.metric
    started = {}
    for index, name in enumerate(_list_file_names(manifest.settings)):
        if is_finished or locate_file(path, name).exists():
            result = jax.device_get(_load_setting(path, name))
            if result.metrics.episodes.size:
                started[index] = result
    if not (results := list(started.values())):
        raise ValueError(f"the sweep in {path} has not saved any training yet")
    scores = manifest.scores if is_finished else [score_runs(result, metric) for result in results]
    is_pbt = manifest.identity.get("scheduler") == "PBT"  # an earlier sweep may have left the file
    if lineage := _parse_lineage(_read_lineage(path), path) if is_pbt else None:
        counts = [result.metrics.episodes.shape[-1] for result in results]
        lineage = [truncate_rounds(lineage[i], n) for i, n in zip(started, counts, strict=True)]
    loaded = SweepResult(
        [_restore_tuples(manifest.settings[index]) for index in started],
        [result[0].config for result in results],
        results,
        np.array(scores, float),
        metric,
        planned_setting_count=None if is_finished else len(manifest.settings),
        variants=manifest.variants
        and {n: _restore_tuples(x) for n, x in manifest.variants.items()},
        rungs=manifest.rungs,
        retrained=load_sweep(path / manifest.retrained) if manifest.retrained else None,
    )
    return attach_lineage(loaded, lineage)


def has_sampled_envs(directory: LocalPath) -> bool:
    """Whether `directory` began in format 1, whose `samples` drew one environment for each."""
    path = parse_local_path(directory)

    def check_manifest() -> bytes:
        if not (path / SWEEP_INDEX_NAME).is_file():
            return b""
        manifest = _read_manifest(path)
        setting = manifest.settings[0]
        is_uncrossed = manifest.identity.get("samples") == str(len(manifest.settings))
        return b"1" if is_uncrossed and ENV in setting and VARIANT not in setting else b""

    return bool(call_on_writer(check_manifest))


def _list_file_names(settings: list[Setting]) -> list[str]:
    names = []
    for index, setting in enumerate(settings):
        variant = re.sub(r"[^\w.-]+", "_", str(setting.get(VARIANT, "")))[:MAX_VARIANT_CHARACTERS]
        names.append(f"setting-{index}{variant and '-'}{variant}.safetensors")
    return names


def _restore_tuples(setting: Mapping[str, object]) -> Setting:
    return {name: tuple(x) if isinstance(x, list) else x for name, x in setting.items()}


def _load_setting(directory: Path, name: str) -> Result:
    with contextlib.suppress(FileNotFoundError):  # a running sweep has just moved it
        return load(locate_file(directory, name))
    return load(directory / name)


def _read_lineage(directory: Path) -> bytes:
    for file in (locate_file(directory, LINEAGE_NAME), directory / LINEAGE_NAME):
        with contextlib.suppress(FileNotFoundError):
            return file.read_bytes()
    return b"null"


def _parse_lineage(content: bytes, directory: Path) -> Lineage | None:
    try:
        rows = json.loads(content)
        return rows and [[Round(*fields) for fields in rounds] for rounds in rows]
    except (ValueError, TypeError) as error:
        raise ValueError(f"{directory / LINEAGE_NAME} is damaged: {error}") from error


def _read_manifest(directory: Path) -> Manifest:
    file = directory / SWEEP_INDEX_NAME
    if not file.exists():
        raise FileNotFoundError(f"{directory} holds no {SWEEP_INDEX_NAME}, so it is not a sweep's")
    try:
        fields = json.loads(file.read_bytes())
        if (version := fields.get("format", 1)) <= FORMAT_VERSION:
            names = (field.name for field in dataclasses.fields(Manifest))
            return Manifest(**{name: fields[name] for name in names if name in fields})
    except (ValueError, TypeError, AttributeError) as error:
        raise ValueError(
            f"{file} is damaged, or is not from purejaxppo; move it away and call sweep again, "
            "which resumes from the settings' own files"
        ) from error
    raise ValueError(
        f"{file} has format {version}; this release reads up to format {FORMAT_VERSION}, so "
        "upgrade purejaxppo"
    )
