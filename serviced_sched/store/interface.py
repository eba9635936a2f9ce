"""Defines the contract that every store keeps, and the checks that all stores share.

A key is "folder/name", in visible ASCII. Any other key raises BadInput. Every write is conditional,
so a write that arrives late or twice fails. The exception is a key that was deleted in between,
because its version starts again at 0.

All methods are safe to call from any thread, and none blocks for long. Without a connection they
raise StoreUnavailable at once, and the store reconnects by itself.

Every store refuses the same input, so that nothing works on one store and fails on another.
"""

import re
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple, Protocol

from serviced_sched.model.errors import BadInput, Unreachable

MAX_COMMIT_BYTES = 1_000_000  # under ZooKeeper's limit on one request
_OPERATION_OVERHEAD = 200  # bytes for the framing, the ACL and the root's path

# This matches one part of a znode's path: visible ASCII without "/", and neither "." nor "..".
STEP = r"(?!\.\.?(?:/|\Z))[!-.0-~]+"
_FOLDER = re.compile(STEP)
_KEY = re.compile(f"{STEP}/{STEP}")


class StoreUnavailable(Unreachable):
    """The store did not answer. A commit that raises this may have applied, or may still apply."""


class Conflict(Exception):
    """A condition did not hold, and nothing was written. `key` is the first that failed."""

    def __init__(self, key: str) -> None:
        super().__init__(f"{key} has changed")
        self.key = key


class TooLarge(BadInput):
    """The commit is over MAX_COMMIT_BYTES, and was not sent."""


class Record(NamedTuple):
    data: bytes
    version: int  # 0 when created, one more after each Put


class Put(NamedTuple):
    key: str
    data: bytes
    version: int | None  # the version to replace; None if the key must be absent
    ephemeral: bool = False  # A record that is created with this ends with the session.


class Delete(NamedTuple):
    key: str
    version: int


class Check(NamedTuple):
    key: str
    version: int


Operation = Put | Delete | Check


def version_after(put: Put) -> int:
    return 0 if put.version is None else put.version + 1


def size_of(operation: Operation) -> int:
    data = operation.data if isinstance(operation, Put) else b""
    return len(operation.key) + len(data) + _OPERATION_OVERHEAD


class Feed(Protocol):
    """Follows some folders and keys. Only one thread may use it at a time."""

    def poll(self, *, fresh: bool = False) -> dict[str, Record | None]:
        """Returns the records that changed since the last poll, with None for each deleted one.

        The first poll returns all records. A poll that raises loses no change. A record may be
        repeated unchanged. Within the feed's `atomic` folders, a poll shows all of a commit or none
        of it. With `fresh`, it includes every commit acknowledged to anyone before the call.

        If the atomic folders never stop changing, their changes wait for a later poll. A poll that
        must be complete (a fresh one, or the first on a connection) then raises StoreUnavailable.
        In both cases `wake` is called.
        """

    def mute(self, folders: Collection[str]) -> None:
        """Stops changes in these folders from calling `wake`. Polls still return them."""

    def close(self) -> None: ...


class Store(Protocol):
    """One session with the store."""

    def read(self, keys: Iterable[str]) -> dict[str, Record]:
        """Returns the records that exist. They include every commit acknowledged before the call.

        The result is not a snapshot. Keys are read in order, so a later one may show a later
        commit.
        """

    def commit(self, operations: Sequence[Operation]) -> None:
        """Applies all the operations durably, or none of them. No key may appear twice."""

    def feed(
        self,
        wake: Callable[[], None],
        *,
        folders: Collection[str] = (),
        keys: Collection[str] = (),
        atomic: Collection[str] = (),
    ) -> Feed:
        """Starts to follow the folders and keys. A folder in `atomic` need not be in `folders`.

        `wake` is called, from any thread, when a poll may find changes. That can happen during this
        call, and when the connection comes or goes. `wake` must not block.
        """

    def close(self) -> None:
        """Ends the session, which removes its ephemeral records at once."""


def folder_of(key: str) -> str:
    return key.partition("/")[0]


def checked_keys(keys: Iterable[str]) -> list[str]:
    """Returns the keys in their order, each once. Raises BadInput if one is malformed."""
    distinct = list(dict.fromkeys(keys))
    for key in distinct:
        if not _KEY.fullmatch(key):
            raise BadInput(f"{key!r} is not a valid key; use folder/name, in visible ASCII")
    return distinct


def check_commit(operations: Sequence[Operation]) -> None:
    if len(checked_keys(operation.key for operation in operations)) < len(operations):
        raise ValueError("a key appears twice in one commit")
    # ZooKeeper would take -1 to mean "any version".
    if any((operation.version or 0) < 0 for operation in operations):
        raise ValueError("a version cannot be negative")
    size = sum(map(size_of, operations))
    if size > MAX_COMMIT_BYTES:
        raise TooLarge(
            f"a write of {size:,} bytes is over the store's limit of {MAX_COMMIT_BYTES:,}"
        )


class Scope:
    """The folders and keys that a feed follows. `keys` holds only those outside `folders`."""

    def __init__(
        self, folders: Collection[str], keys: Collection[str], atomic: Collection[str]
    ) -> None:
        self.atomic = frozenset(atomic)
        self.folders = self.atomic.union(folders)
        self.muted: Collection[str] = ()
        for folder in self.folders:
            if not _FOLDER.fullmatch(folder):
                raise BadInput(f"{folder!r} is not a valid folder; use visible ASCII without /")
        self._prefixes = tuple(f"{folder}/" for folder in self.folders)
        self.keys = frozenset(
            key for key in checked_keys(keys) if folder_of(key) not in self.folders
        )

    def __contains__(self, key: str) -> bool:
        return key in self.keys or folder_of(key) in self.folders

    def select(self, keys: Collection[str]) -> list[str]:
        """Returns those of the keys that the feed follows."""
        found = [key for key in keys if key.startswith(self._prefixes)] if self.folders else []
        return found + [key for key in self.keys if key in keys]

    def is_urgent(self, keys: Iterable[str]) -> bool:
        """Returns whether a change to these followed keys should call `wake`."""
        return any(folder_of(key) not in self.muted for key in keys)
