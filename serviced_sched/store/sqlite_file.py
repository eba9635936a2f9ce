"""The durable records of the embedded store, in a file that one process holds."""

import logging
import os
import sqlite3
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from serviced_sched.model.errors import BadInput
from serviced_sched.store.interface import Record, StoreUnavailable

log = logging.getLogger(__name__)

SCHEMA_VERSION = 1

_PROBE_BYTES = 1024**2  # room for the largest commit
_PROBE_INTERVAL = 0.5

_CREATE_SCHEMA = f"""
    BEGIN;
    CREATE TABLE records (key TEXT PRIMARY KEY, data BLOB NOT NULL, version INTEGER NOT NULL);
    PRAGMA user_version = {SCHEMA_VERSION};
    COMMIT;
"""


class RecordFile:
    """Used by one thread at a time."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._fault = ""  # why the last write failed
        self._next_probe = 0.0
        _create_private(path)
        with self._translating_errors(), ExitStack() as on_failure:
            self._connection = sqlite3.connect(path, timeout=0, check_same_thread=False)
            on_failure.callback(self._connection.close)
            self._prepare()
            on_failure.pop_all()

    def get(self, key: str) -> Record | None:
        with self._translating_errors():
            query = "SELECT data, version FROM records WHERE key = ?"
            row = self._connection.execute(query, (key,)).fetchone()
        return Record(*row) if row else None

    def keys_in(self, folder: str) -> list[str]:
        with self._translating_errors():
            query = "SELECT key FROM records WHERE key > ? AND key < ?"
            rows = self._connection.execute(query, (f"{folder}/", f"{folder}0"))  # 0 follows /
            return [key for (key,) in rows]

    def write(self, changes: Mapping[str, Record | None]) -> None:
        if not changes:
            return
        try:
            self._write(changes)
        except StoreUnavailable as error:
            fault = f"{error}; nothing is recorded until its disk has room and can be written"
            if not self._fault:
                log.error("%s", fault)
            self._fault, self._next_probe = fault, time.monotonic() + _PROBE_INTERVAL
            raise StoreUnavailable(fault) from error
        self._fault = ""

    def check_writable(self) -> None:
        """Raises StoreUnavailable from a failed write until the disk takes data again.

        The records fall behind what really runs meanwhile, so they must not be read as current.
        """
        if self._fault and time.monotonic() >= self._next_probe:
            self._next_probe = time.monotonic() + _PROBE_INTERVAL
            with suppress(OSError), tempfile.TemporaryFile(dir=self._path.parent) as probe:
                probe.write(bytes(_PROBE_BYTES))
                probe.flush()
                os.fsync(probe.fileno())
                self._fault = ""
                log.warning("%s can be written again", self._path)
        if self._fault:
            raise StoreUnavailable(self._fault)

    def _write(self, changes: Mapping[str, Record | None]) -> None:
        with self._translating_errors(), self._connection:
            for key, record in changes.items():
                if record is None:
                    self._connection.execute("DELETE FROM records WHERE key = ?", (key,))
                else:
                    self._connection.execute("REPLACE INTO records VALUES (?,?,?)", (key, *record))

    def close(self) -> None:
        with self._translating_errors():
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
    def _translating_errors(self) -> Iterator[None]:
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


def _create_private(path: Path) -> None:
    """SQLite gives its log the mode of this file.

    An existing file is not opened: closing it would drop any lock that this process has on it.
    """
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with suppress(FileExistsError):
            path.touch(mode=0o600, exist_ok=False)
    except OSError as error:
        raise BadInput(f"cannot create {path}: {error.strerror}") from error
