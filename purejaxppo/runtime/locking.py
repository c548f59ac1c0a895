"""Mutual exclusion on a directory, also on network mounts that lack `flock`."""

import errno
import socket
from pathlib import Path

import filelock

LOCK_NAME = ".lock"
_FLOCK_UNSUPPORTED = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP)


class DirectoryLock:
    """A lock that a killed process does not keep.

    Without `flock`, each host locks a marker file of its own, because only that host can tell
    whether the holder is alive. A process on another host therefore takes the directory over, and
    the previous holder finds its marker deleted before it writes again.
    """

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._lock: filelock.BaseFileLock = filelock.FileLock(
            directory / LOCK_NAME, timeout=0, fallback_to_soft=False
        )
        self._marker: Path | None = None

    def acquire(self) -> None:
        try:
            self._lock.acquire()
        except filelock.Timeout:
            raise OSError(
                f"another run is using {self._directory} right now; stop it, or use another "
                "directory"
            ) from None
        except OSError as error:
            if error.errno not in _FLOCK_UNSUPPORTED or self._marker:
                raise
            self._marker = self._directory / f"{LOCK_NAME}-{_get_host_id()}"
            self._lock = filelock.SoftFileLock(self._marker, timeout=0)
            self.acquire()

    def release(self) -> None:
        self._lock.release()

    def evict_other_hosts(self) -> None:
        self.check_held()
        for marker in self._directory.glob(f"{LOCK_NAME}-*"):
            if marker != self._marker:
                marker.unlink(missing_ok=True)

    def check_held(self) -> None:
        if self._marker and not self._marker.exists():
            raise OSError(
                f"a run on another host has taken over {self._directory}, whose file system has "
                "no flock; this run stops without writing"
            )


def _get_host_id() -> str:
    """Name the scope of this process's PID: containers can share a hostname."""
    namespace = Path("/proc/self/ns/pid")
    return f"{socket.gethostname()}-{namespace.stat().st_ino if namespace.exists() else 0}"
