"""Every open session of this process, with its owner.

A session is a vector environment since its last full reset. A compiled program refers to it by an
environment state, four uint32 words: its ID, its step count, its owner's ID and its seed.
"""

import atexit
import contextlib
import dataclasses
import itertools
import secrets
import threading
import weakref
from collections.abc import Callable, Collection, Hashable
from typing import Any, Protocol

ID_INDEX, OWNER_INDEX = 0, 2
EVALUATION_OWNER = 0  # each evaluation closes its own sessions, so they need no other owner
MAX_TRACED_GROUPS = 8


class Closeable(Protocol):
    def close(self) -> None: ...


@dataclasses.dataclass
class _Entry[S]:
    session: S
    settings: Hashable  # what it was created from
    owner_id: int | None  # None while it is suspended
    time: int = 0
    group_id: int = 0  # shared by the sessions that were suspended together
    state: weakref.ref | None = None  # the array that can continue it, if that is known


class SessionRegistry[S: Closeable]:
    """A session is used by its owner alone, or is suspended until a state continues it."""

    def __init__(self) -> None:
        self._entries: dict[int, _Entry[S]] = {}
        self._ids = itertools.count(1 + secrets.randbits(30))  # unlike those in a checkpoint
        self._lock = threading.Lock()

    def __contains__(self, session_id: int) -> bool:
        return session_id in self._entries

    def add(self, session: S, settings: Hashable, owner_id: int, time: int) -> int:
        with self._lock:
            self._entries[session_id := next(self._ids)] = _Entry(session, settings, owner_id, time)
        return session_id

    def acquire_step(
        self, session_id: int, time: int, settings: Hashable, owner_id: int
    ) -> S | None:
        """Return the session and count one step, if it is at `time` and has no other owner."""
        with self._lock:
            entry = self._entries.get(session_id)
            if entry is None or (entry.time, entry.settings) != (time, settings):
                return None
            if entry.owner_id not in (None, owner_id):
                return None
            entry.owner_id, entry.time = owner_id, time + 1
            return entry.session

    def suspend(self, session_ids: Collection[int], state: object = None) -> None:
        """Keep sessions open for a later call. `state` is the array that refers to them."""
        with self._lock:
            group_id, reference = next(self._ids), None if state is None else weakref.ref(state)
            for entry in filter(None, map(self._entries.get, session_ids)):
                entry.owner_id, entry.group_id, entry.state = None, group_id, reference

    def close(self, session_ids: Collection[int], owner_id: int | None = None) -> None:
        """Close these sessions; with `owner_id`, only those that it owns."""
        self._close_if(lambda i, entry: i in session_ids and owner_id in (None, entry.owner_id))

    def close_owned(self, owner_id: int, kept_ids: Collection[int] = ()) -> None:
        self._close_if(lambda i, entry: entry.owner_id == owner_id and i not in kept_ids)

    def close_abandoned(self) -> None:
        """Close the suspended sessions whose state has been deleted.

        This is not done at the deletion, after which a copy of the state may still continue them.
        The array of a traced state is not known, so the latest such groups stay open.
        """
        with self._lock:
            entries = self._entries.values()
            traced = {x.group_id for x in entries if x.owner_id is None and x.state is None}
        expired = sorted(traced)[:-MAX_TRACED_GROUPS]

        def is_abandoned(_: int, entry: _Entry[S]) -> bool:
            is_deleted = entry.state is not None and entry.state() is None
            return entry.owner_id is None and (is_deleted or entry.group_id in expired)

        self._close_if(is_abandoned)

    def close_suspended(self) -> None:
        self._close_if(lambda _, entry: entry.owner_id is None)

    def _close_if(self, predicate: Callable[[int, _Entry[S]], bool]) -> None:
        with self._lock:
            session_ids = [i for i, entry in self._entries.items() if predicate(i, entry)]
            sessions = [self._entries.pop(i).session for i in session_ids]
        with contextlib.ExitStack() as stack:  # one that raises must not keep the others open
            for session in sessions:
                stack.callback(session.close)


SESSIONS: SessionRegistry[Any] = SessionRegistry()
atexit.register(SESSIONS.close_suspended)
