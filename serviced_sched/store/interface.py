"""The contract that every store keeps.

A key is "folder/name", in visible ASCII; anything else is BadInput. Every write is conditional, so
one that arrives late or twice fails, unless its key was deleted in between: versions restart.
All methods are safe to call from any thread, and none blocks for long: without a connection they
raise StoreUnavailable at once, and the store reconnects by itself.

What every store refuses, so that nothing works on one and fails on another.
"""

import re
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple, Protocol

from serviced_sched.model.errors import BadInput, Unreachable

MAX_COMMIT_BYTES = 1_000_000  # under ZooKeeper's limit on one request
_OPERATION_OVERHEAD = 200  # framing, ACL and the root's share of the path


class StoreUnavailable(Unreachable):
    """No answer. A commit that raises this may have applied, or may still apply."""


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
    ephemeral: bool = False  # on creation: the record ends with this connection's session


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
    """Follows some folders and keys. Used by one thread at a time."""

    def poll(self, *, fresh: bool = False) -> dict[str, Record | None]:
        """The records that changed since the last poll, and None for each that went.

        The first poll gives them all. One that raises loses nothing. A record may be repeated
        unchanged. A commit is seen whole or not at all within the feed's `atomic` folders.
        With `fresh`, every commit acknowledged to anyone before the call is included.

        While writers leave the atomic folders no quiet moment, their news waits for a later poll.
        A poll that must be complete (fresh, or the first on a connection) then raises
        StoreUnavailable. Either way `wake` is called.
        """

    def hush(self, folders: Collection[str]) -> None:
        """From now on, news of these folders alone wakes nobody. Polls still give it."""

    def close(self) -> None: ...


class Store(Protocol):
    def read(self, keys: Iterable[str]) -> dict[str, Record]:
        """Those of the keys that exist, no older than any commit acknowledged before the call.

        Not a snapshot: keys are read in order, and a later one may show a later commit.
        """

    def commit(self, operations: Sequence[Operation]) -> None:
        """Apply all durably, or none. No key appears twice."""

    def feed(
        self,
        wake: Callable[[], None],
        *,
        folders: Collection[str] = (),
        keys: Collection[str] = (),
        atomic: Collection[str] = (),
    ) -> Feed:
        """`wake` is called, from any thread, when a poll may have news. It must not block.

        That includes during this call, and when the connection comes or goes. A folder in
        `atomic` is followed whether or not it is also in `folders`.
        """

    def close(self) -> None:
        """End the session, which removes its ephemeral records at once."""


# One step of a znode's path: visible ASCII without "/", and neither "." nor "..".
STEP = r"(?!\.\.?(?:/|\Z))[!-.0-~]+"
_FOLDER = re.compile(STEP)
_KEY = re.compile(f"{STEP}/{STEP}")


def folder_of(key: str) -> str:
    return key.partition("/")[0]


def checked_keys(keys: Iterable[str]) -> list[str]:
    """The keys in their order, each once."""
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
    """What a feed follows. `keys` holds only those that none of the `folders` covers."""

    def __init__(
        self, folders: Collection[str], keys: Collection[str], atomic: Collection[str]
    ) -> None:
        self.atomic = frozenset(atomic)
        self.folders = self.atomic.union(folders)
        self.hushed: Collection[str] = ()
        for folder in self.folders:
            if not _FOLDER.fullmatch(folder):
                raise BadInput(f"{folder!r} is not a valid folder; use visible ASCII without /")
        self._prefixes = tuple(f"{folder}/" for folder in self.folders)
        self.keys = frozenset(
            key for key in checked_keys(keys) if folder_of(key) not in self.folders
        )

    def __contains__(self, key: str) -> bool:
        return key in self.keys or folder_of(key) in self.folders

    def among(self, keys: Collection[str]) -> list[str]:
        found = [key for key in keys if key.startswith(self._prefixes)] if self.folders else []
        return found + [key for key in self.keys if key in keys]

    def is_urgent(self, keys: Iterable[str]) -> bool:
        """Whether a change of these, which it follows, calls for a wake."""
        return any(folder_of(key) not in self.hushed for key in keys)
