"""Stores a change that is too large for one commit, so that readers see all of it or none.

The change is written as chunks, named `staged/ID.NUMBER.HASH`. They mean nothing until the commit
record `staged/ID` exists. From then on they override the ordinary records. To roll the change
forward, one commit turns a chunk into ordinary records and deletes it, so no reader sees any
difference.

A chunk holds no versions, so it means the same in a restored store.
"""

from collections.abc import Collection, Iterator, Mapping, MutableMapping

import msgspec

from serviced_sched.store import layout, records
from serviced_sched.store.interface import (
    MAX_COMMIT_BYTES,
    Check,
    Delete,
    Operation,
    Put,
    Record,
    folder_of,
)
from serviced_sched.store.record_checks import is_staged_intact, short_hash

Writes = Mapping[str, bytes | None]  # by key; None deletes the record

# The bytes that one commit may use. The rest is for the leader's fence and a chunk's conditions.
ROOM = MAX_COMMIT_BYTES - 2000
CHUNK_BYTES = 2 * layout.BATCH_BYTES

_DELETED = b"null"
_STAGED_PREFIX = records.STAGED.key("")


def staged_folders() -> tuple[str, ...]:
    """Returns the folders that a chunk may hold, in the order in which they are rolled forward."""
    return records.folders_where(lambda kind: kind.consistency == "staged")


def chunks(writes: Writes, head_version: int) -> tuple[str, dict[str, bytes]]:
    """Returns the commit record's key, and the chunks. `head_version` is that of `INTENT_HEAD`."""
    folders = staged_folders()
    ordered = sorted(writes, key=lambda key: folders.index(folder_of(key)))
    puts = (Put(key, writes[key] or _DELETED, None) for key in ordered)
    contents = [
        layout.encode({put.key: msgspec.Raw(writes[put.key] or _DELETED) for put in batch})
        for batch in layout.batches(puts, CHUNK_BYTES)
    ]
    hashes = [short_hash(data) for data in contents]
    key = records.STAGED.key(short_hash(layout.encode([head_version, hashes])))
    return key, {f"{key}.{n:05}.{hashes[n]}": data for n, data in enumerate(contents)}


def to_operations(writes: Writes, versions: MutableMapping[str, int]) -> list[Operation]:
    """Returns the operations that make the writes. It updates `versions` to what they leave."""
    operations: list[Operation] = []
    for key, data in writes.items():
        if data is not None:
            operations.append(Put(key, data, versions.get(key)))
            versions[key] = versions.get(key, -1) + 1
        elif key in versions:
            operations.append(Delete(key, versions.pop(key)))
    return operations


class Overlay:
    """Shows a reader the ordinary records with the committed chunks applied on top of them."""

    def __init__(self) -> None:
        self.damaged: list[str] = []  # commit records with a chunk that was never seen intact
        self.is_pending = False  # whether a change waits to roll forward; any thread may read it
        self._prefixes = tuple(f"{folder}/" for folder in staged_folders())
        self._ordinary: dict[str, bytes] = {}
        self._staged_keys: set[str] = set()
        self._intact: dict[str, bytes] = {}  # the content of each chunk that was seen intact
        self._committed: dict[str, dict[str, Writes]] = {}  # each change's chunks, in order
        self._overrides: dict[str, bytes | None] = {}  # the writes of all committed chunks

    @property
    def abandoned(self) -> list[str]:
        """The chunks with no commit record. They are useless once `INTENT_HEAD` is rewritten."""
        chunks = (key for key in self._staged_keys if key != _commit_record_of(key))
        return sorted(key for key in chunks if _commit_record_of(key) not in self._committed)

    def update(self, polled: Mapping[str, Record | None]) -> dict[str, bytes | None]:
        """Takes records from whole commits, and returns the records that now read differently."""
        changed = {key: record.data if record else None for key, record in polled.items()}
        before = {key: self._read(key) for key in changed if key.startswith(self._prefixes)}
        if staged := {key: data for key, data in changed.items() if key.startswith(_STAGED_PREFIX)}:
            overrides = self._update_chunks(staged)
            before |= {key: self._read(key) for key in (*self._overrides, *overrides)}
            self._overrides = overrides
        for key, old in before.items():
            if key in changed and (data := changed.pop(key)) is not None:
                self._ordinary[key] = data
            elif key in polled:
                self._ordinary.pop(key, None)
            if (new := self._read(key)) != old:
                changed[key] = new
        return changed

    def roll_forward_commits(
        self, versions: MutableMapping[str, int], *, only_revisions: bool = False
    ) -> Iterator[list[Operation]]:
        """Yields commits to make in order. Each applies only once, even if others make it too."""
        for commit_record, chunks in self._committed.items():
            for key, writes in chunks.items():
                if only_revisions and layout.REVISIONS not in map(folder_of, writes):
                    return
                yield [
                    Check(commit_record, versions[commit_record]),
                    *to_operations({key: None, **writes}, versions),
                ]
            yield to_operations({commit_record: None}, versions)

    def _read(self, key: str) -> bytes | None:
        return self._overrides[key] if key in self._overrides else self._ordinary.get(key)

    def _update_chunks(self, changed: Writes) -> dict[str, bytes | None]:
        """Takes changes to the folder `staged`. Returns the writes of all committed chunks."""
        for key, data in changed.items():
            if data is None:
                self._staged_keys.discard(key)
                self._intact.pop(key, None)
            else:
                self._staged_keys.add(key)
                if is_staged_intact(key, data):
                    self._intact[key] = data
        decoded = {key: writes for each in self._committed.values() for key, writes in each.items()}
        self._committed, self.damaged = {}, []
        for commit_record in sorted(k for k in self._staged_keys if k == _commit_record_of(k)):
            try:
                self._committed[commit_record] = {
                    key: decoded.get(key) or self._decode_chunk(self._intact[key])
                    for key in _chunks_of(commit_record, self._staged_keys)
                }
            except (KeyError, layout.CorruptRecord):
                self.damaged.append(commit_record)
        self.is_pending = bool(self._committed)
        return {
            key: data
            for chunks in self._committed.values()
            for writes in chunks.values()
            for key, data in writes.items()
        }

    def _decode_chunk(self, chunk: bytes) -> Writes:
        raw = layout.decode(chunk, dict[str, msgspec.Raw])
        writes = {key: bytes(data) for key, data in raw.items()}
        if not all(key.startswith(self._prefixes) for key in writes):
            raise layout.CorruptRecord("it holds a record that is never staged")
        return {key: None if data == _DELETED else data for key, data in writes.items()}


def _commit_record_of(key: str) -> str:
    return key.partition(".")[0]


def _chunks_of(commit_record: str, keys: Collection[str]) -> list[str]:
    return sorted(key for key in keys if key.startswith(f"{commit_record}."))
