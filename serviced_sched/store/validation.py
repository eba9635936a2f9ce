"""What every store refuses, so that nothing works on one and fails on another."""

import re
from collections.abc import Collection, Iterable, Sequence

from serviced_sched.model.errors import BadInput
from serviced_sched.store.interface import MAX_COMMIT_BYTES, Operation, TooLarge, size_of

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
