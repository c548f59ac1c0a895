"""Local paths, and writes of one or several files that survive a crash or a full disk."""

import contextlib
import os
import re
import shutil
import uuid
from collections.abc import Iterable
from pathlib import Path

type LocalPath = str | os.PathLike[str]

PARTIAL_SUFFIX = ".partial"
STAGING_NAME = ".staging"
COMMIT_MARKER_NAME = "committed"
# What pathlib leaves of "gs://" or "simplecache::s3://". One letter is a Windows drive.
_URL_SCHEME = re.compile(r"(\w+::)*[A-Za-z][A-Za-z0-9+.-]+:")


def parse_local_path(path: LocalPath) -> Path:
    """Convert a user's `path` to a `Path`, with `~` expanded.

    Raises:
        ValueError: If `path` is a URL, also after pathlib has collapsed its "//" or made it
            absolute. A local directory named like a scheme is reached by its absolute path.
    """
    local_path = Path(path).expanduser()
    for prefix in (local_path, *local_path.parents):
        if _URL_SCHEME.fullmatch(prefix.name) and not (prefix.is_absolute() and prefix.exists()):
            url = "/".join([f"{prefix.name}/", *local_path.relative_to(prefix).parts])
            raise ValueError(
                f"{url} is a URL, but only local paths are supported; mount the storage (for "
                "example with gcsfuse) and pass the mounted path, or copy the files yourself"
            )
    return local_path


def parse_output_file(path: LocalPath, example_name: str) -> Path:
    file = parse_local_path(path)
    if file.is_dir():
        raise IsADirectoryError(f"{file} is a directory; name a file, like {file / example_name}")
    return file


def write_atomically(path: Path, content: bytes) -> None:
    path = parse_local_path(path)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}{PARTIAL_SUFFIX}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise OSError(
            error.errno, f"could not write {path}: {error.strerror}; any earlier file is unchanged"
        ) from error
    _sync_directory(path.parent)


def _sync_directory(directory: Path) -> None:
    """Make the renames in `directory` survive a power failure, where the file system allows."""
    with contextlib.suppress(OSError):
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def remove_partial_files(path: Path) -> None:
    """Delete what killed writers of `path` left. No other process may be writing it."""
    for partial in path.parent.glob(f".{path.name}.*{PARTIAL_SUFFIX}"):
        partial.unlink()


def commit_files(directory: Path, files: Iterable[tuple[str, bytes]]) -> None:
    """Write `files`, pairs of a name and its content, to a locked `directory`: all or none.

    They are written to a staging directory, committed by a marker file, and then moved out. After
    a crash, readers use `locate_file`, and the next writer calls `recover_transaction`.
    """
    staging = directory / STAGING_NAME
    try:
        for name, content in files:
            write_atomically(staging / name, content)
        write_atomically(staging / COMMIT_MARKER_NAME, b"")
    finally:
        recover_transaction(directory)


def recover_transaction(directory: Path) -> None:
    """Complete a committed transaction, or roll back an uncommitted one."""
    staging = directory / STAGING_NAME
    if (staging / COMMIT_MARKER_NAME).exists():
        for file in sorted(staging.iterdir()):
            if file.name != COMMIT_MARKER_NAME:
                file.replace(directory / file.name)
        _sync_directory(directory)
        (staging / COMMIT_MARKER_NAME).unlink()
    if staging.exists():
        shutil.rmtree(staging)


def locate_file(directory: Path, name: str) -> Path:
    """The path of the last committed version of `name`."""
    staged = directory / STAGING_NAME / name
    is_committed = staged.with_name(COMMIT_MARKER_NAME).exists() and staged.exists()
    return staged if is_committed else directory / name
