"""The embedded store, which keeps its records in a SQLite file.

One process holds the file, and all the agents in that process share it.
"""

import logging
import os
import sqlite3
import tempfile
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from serviced_sched.model.errors import BadInput
from serviced_sched.store.interface import (
    Conflict,
    Delete,
    Feed,
    Operation,
    Put,
    Record,
    Scope,
    Store,
    StoreUnavailable,
    check_commit,
    checked_keys,
)

log = logging.getLogger(__name__)

SCHEMA_VERSION = 1

_PROBE_BYTES = 1024**2  # A test write of this size shows that the largest commit has room.
_PROBE_INTERVAL = 0.5

_CREATE_SCHEMA = f"""
    BEGIN;
    CREATE TABLE records (key TEXT PRIMARY KEY, data BLOB NOT NULL, version INTEGER NOT NULL);
    PRAGMA user_version = {SCHEMA_VERSION};
    COMMIT;
"""


class SqliteDatabase:
    """Locks the file against every other process, until it is closed."""

    def __init__(self, path: Path) -> None:
        self._shared = _Shared(_RecordFile(path))

    def connect(self) -> Store:
        """Opens a new session, with ephemeral records of its own."""
        session = _Session(self._shared)
        with self._shared.lock:
            if self._shared.closed:
                raise StoreUnavailable("the store is closed")
            self._shared.sessions.add(session)
        return session

    def close(self) -> None:
        """Ends every session."""
        with self._shared.lock:
            self._shared.closed = True
            self._shared.sessions.clear()
            self._shared.file.close()


class _RecordFile:
    """Reads and writes the durable records. Only one thread may use it at a time."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._write_error = ""  # why the last write failed
        self._next_probe = 0.0
        _create_private_file(path)
        with self._translate_errors(), ExitStack() as on_failure:
            self._connection = sqlite3.connect(path, timeout=0, check_same_thread=False)
            on_failure.callback(self._connection.close)
            self._prepare()
            on_failure.pop_all()

    def get(self, key: str) -> Record | None:
        with self._translate_errors():
            query = "SELECT data, version FROM records WHERE key = ?"
            row = self._connection.execute(query, (key,)).fetchone()
        return Record(*row) if row else None

    def keys_in(self, folder: str) -> list[str]:
        with self._translate_errors():
            query = "SELECT key FROM records WHERE key > ? AND key < ?"
            rows = self._connection.execute(
                query, (f"{folder}/", f"{folder}0")
            )  # "0" sorts just after "/"
            return [key for (key,) in rows]

    def write(self, changes: Mapping[str, Record | None]) -> None:
        if not changes:
            return
        try:
            self._write(changes)
        except StoreUnavailable as error:
            message = f"{error}; nothing is recorded until its disk has room and can be written"
            if not self._write_error:
                log.error("%s", message)
            self._write_error, self._next_probe = message, time.monotonic() + _PROBE_INTERVAL
            raise StoreUnavailable(message) from error
        self._write_error = ""

    def check_writable(self) -> None:
        """After a failed write, raises StoreUnavailable until the disk takes data again.

        In that time the records fall behind what really runs, so nobody may read them as current.
        """
        if self._write_error and time.monotonic() >= self._next_probe:
            self._next_probe = time.monotonic() + _PROBE_INTERVAL
            with suppress(OSError), tempfile.TemporaryFile(dir=self._path.parent) as probe:
                probe.write(bytes(_PROBE_BYTES))
                probe.flush()
                os.fsync(probe.fileno())
                self._write_error = ""
                log.warning("%s can be written again", self._path)
        if self._write_error:
            raise StoreUnavailable(self._write_error)

    def _write(self, changes: Mapping[str, Record | None]) -> None:
        with self._translate_errors(), self._connection:
            for key, record in changes.items():
                if record is None:
                    self._connection.execute("DELETE FROM records WHERE key = ?", (key,))
                else:
                    self._connection.execute("REPLACE INTO records VALUES (?,?,?)", (key, *record))

    def close(self) -> None:
        with self._translate_errors():
            self._connection.close()

    def _prepare(self) -> None:
        execute = self._connection.execute
        # The lock is kept until the connection closes, or the process dies.
        execute("PRAGMA locking_mode = EXCLUSIVE")
        (version,) = execute("PRAGMA user_version").fetchone()
        if version > SCHEMA_VERSION:
            raise BadInput(
                f"{self._path} has schema version {version}, and this release knows only "
                f"{SCHEMA_VERSION}; upgrade serviced-sched"
            )
        if version == 0 and execute("SELECT 1 FROM sqlite_master").fetchone():
            raise BadInput(f"{self._path} is another program's database; choose another path")
        execute("PRAGMA journal_mode = WAL")
        execute("PRAGMA synchronous = FULL")
        if version == 0:
            self._connection.executescript(_CREATE_SCHEMA)

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            code = getattr(error, "sqlite_errorcode", None)  # absent unless SQLite itself raised
            if code == sqlite3.SQLITE_BUSY:
                raise BadInput(
                    f"{self._path} is in use by another process; stop it, or choose another path"
                ) from error
            if code == sqlite3.SQLITE_NOTADB:
                raise BadInput(f"{self._path} is not a database; choose another path") from error
            raise StoreUnavailable(f"cannot use {self._path}: {error}") from error


class _Shared:
    """The state that all sessions share. One lock guards it, so nobody sees part of a commit."""

    def __init__(self, file: _RecordFile) -> None:
        self.lock = threading.Lock()
        self.file = file
        self.closed = False
        self.sessions: set[_Session] = set()
        self.feeds: set[_Feed] = set()
        # These are never written to the file, so none survives a crash.
        self.ephemerals: dict[str, Record] = {}
        self.owners: dict[str, _Session] = {}

    @contextmanager
    def locked_for(self, session: "_Session") -> Iterator[None]:
        with self.lock:
            if session not in self.sessions:
                raise StoreUnavailable("the store is closed")
            yield

    def get(self, key: str) -> Record | None:
        return self.ephemerals.get(key) or self.file.get(key)

    def keys_in(self, scope: Scope) -> set[str]:
        durable = (key for folder in scope.folders for key in self.file.keys_in(folder))
        return {*scope.keys, *durable, *(key for key in self.ephemerals if key in scope)}

    def apply(self, operations: Sequence[Operation], session: "_Session") -> list["_Feed"]:
        """Applies one commit, and returns the feeds to wake once the lock is released."""
        durable: dict[str, Record | None] = {}
        ephemeral: dict[str, Record | None] = {}
        for operation in operations:
            key = operation.key
            current = self.get(key)
            if operation.version != (current.version if current else None):
                raise Conflict(key)
            changes = ephemeral if key in self.ephemerals else durable
            if isinstance(operation, Delete):
                changes[key] = None
            elif isinstance(operation, Put) and current:
                changes[key] = Record(operation.data, current.version + 1)
            elif isinstance(operation, Put):
                (ephemeral if operation.ephemeral else durable)[key] = Record(operation.data, 0)

        self.file.write(durable)  # This comes first, because only this can fail.
        for key, record in ephemeral.items():
            if record is None:
                del self.ephemerals[key], self.owners[key]
            else:
                self.ephemerals[key] = record
                self.owners.setdefault(key, session)
        changed = [*durable, *ephemeral]
        return [feed for feed in self.feeds if feed.notice(changed)]


class _Session:
    def __init__(self, shared: _Shared) -> None:
        self._shared = shared

    def read(self, keys: Iterable[str]) -> dict[str, Record]:
        wanted = checked_keys(keys)
        with self._shared.locked_for(self):
            self._shared.file.check_writable()
            return {key: record for key in wanted if (record := self._shared.get(key))}

    def commit(self, operations: Sequence[Operation]) -> None:
        check_commit(operations)
        with self._shared.locked_for(self):
            to_wake = self._shared.apply(operations, self)
        for feed in to_wake:
            feed.wake()

    def feed(
        self,
        wake: Callable[[], None],
        *,
        folders: Collection[str] = (),
        keys: Collection[str] = (),
        atomic: Collection[str] = (),
    ) -> Feed:
        feed = _Feed(self._shared, self, Scope(folders, keys, atomic), wake)
        with self._shared.lock:
            self._shared.feeds.add(feed)
        wake()
        return feed

    def close(self) -> None:
        shared = self._shared
        with shared.lock:
            if self not in shared.sessions:
                return
            shared.sessions.remove(self)
            shared.feeds = {feed for feed in shared.feeds if feed.session is not self}
            owned = [key for key, owner in shared.owners.items() if owner is self]
            deletions = [Delete(key, shared.ephemerals[key].version) for key in owned]
            to_wake = shared.apply(deletions, self)
        for feed in to_wake:
            feed.wake()


class _Feed:
    """Every poll is both fresh and atomic, since it reads under the lock that commits take."""

    def __init__(
        self, shared: _Shared, session: _Session, scope: Scope, wake: Callable[[], None]
    ) -> None:
        self.session = session
        self.wake = wake
        self._shared = shared
        self._scope = scope
        self._loaded = False
        self._changed_keys: set[str] = set()
        self._reported_keys: set[str] = set()  # the keys that the caller believes to exist

    def notice(self, changed: Iterable[str]) -> bool:
        followed = [key for key in changed if key in self._scope]
        self._changed_keys.update(followed)
        return self._scope.is_urgent(followed)

    def mute(self, folders: Collection[str]) -> None:
        self._scope.muted = folders

    def poll(self, *, fresh: bool = False) -> dict[str, Record | None]:
        with self._shared.locked_for(self.session):
            if self not in self._shared.feeds:
                raise StoreUnavailable("the feed is closed")
            self._shared.file.check_writable()
            keys = self._changed_keys if self._loaded else self._shared.keys_in(self._scope)
            records = {key: self._shared.get(key) for key in keys}
            self._loaded = True
            self._changed_keys = set()
        changes = {
            key: record for key, record in records.items() if record or key in self._reported_keys
        }
        self._reported_keys.difference_update(changes)
        self._reported_keys.update(key for key, record in changes.items() if record)
        return changes

    def close(self) -> None:
        with self._shared.lock:
            self._shared.feeds.discard(self)


def _create_private_file(path: Path) -> None:
    """Creates the file so that only its owner can read it. SQLite gives its log the same mode.

    It does not open an existing file, because closing that would drop this process's lock on it.
    """
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with suppress(FileExistsError):
            path.touch(mode=0o600, exist_ok=False)
    except OSError as error:
        raise BadInput(f"cannot create {path}: {error.strerror}") from error
