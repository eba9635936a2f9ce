"""Changes that are too large for one commit.

Such a change is written as chunks, `staged/ID.NUMBER.DIGEST`, which mean nothing until the record
`staged/ID` exists. From then on they override the ordinary records. Rolling forward turns one
chunk into ordinary records and deletes it, in one commit, so that no reader sees any difference.

A chunk holds no versions, and so means the same in any copy of the store.
"""

from collections.abc import Iterator, Mapping, MutableMapping
from hashlib import sha256

import msgspec

from serviced_sched.store import layout
from serviced_sched.store.interface import (
    MAX_COMMIT_BYTES,
    Check,
    Delete,
    Operation,
    Put,
    Record,
    folder_of,
)

Writes = Mapping[str, bytes | None]  # by key; None deletes

# What a chunk may hold, in the order of rolling forward. Only mirrors read these, except that
# workers read the revisions that they are assigned, which the leader therefore rolls forward first.
FOLDERS = (
    layout.REVISIONS,
    layout.HISTORY,
    layout.POOLS,
    layout.DATASTORES,
    layout.GRANTS,
    layout.FILTERS,
    layout.CORDONS,
    layout.SERVICES,
    layout.JOBS,
    layout.PROPOSALS,
    layout.VOLUME_REQUESTS,
    layout.SCHEDULES,
)
ROOM = MAX_COMMIT_BYTES - 2000  # in one commit, beside a leader's fence and a chunk's conditions
CHUNK_BYTES = 2 * layout.BATCH_BYTES

_DELETED = b"null"


def chunks(writes: Writes, after: int) -> tuple[str, dict[str, bytes]]:
    """The commit record's key, and the chunks. `after` is the version of the intents' head."""
    ordered = sorted(writes, key=lambda key: FOLDERS.index(folder_of(key)))
    puts = (Put(key, writes[key] or _DELETED, None) for key in ordered)
    texts = [
        layout.encode({put.key: msgspec.Raw(writes[put.key] or _DELETED) for put in batch})
        for batch in layout.batches(puts, CHUNK_BYTES)
    ]
    digests = [_digest(text) for text in texts]
    name = layout.key(layout.STAGED, _digest(layout.encode([after, digests])))
    return name, {f"{name}.{n:05}.{digests[n]}": text for n, text in enumerate(texts)}


def conditional(writes: Writes, versions: MutableMapping[str, int]) -> list[Operation]:
    """The operations that make the writes. `versions` becomes what they will leave."""
    operations: list[Operation] = []
    for key, data in writes.items():
        if data is not None:
            operations.append(Put(key, data, versions.get(key)))
            versions[key] = versions.get(key, -1) + 1
        elif key in versions:
            operations.append(Delete(key, versions.pop(key)))
    return operations


class Overlay:
    """Lays committed chunks over the ordinary records, for a mirror."""

    def __init__(self) -> None:
        self._ordinary: dict[str, bytes] = {}
        self._staged: set[str] = set()
        self._texts: dict[str, bytes] = {}  # of each chunk that has been seen intact
        self._committed: dict[str, dict[str, Writes]] = {}  # each change's chunks, in order
        self._shown: dict[str, bytes | None] = {}
        self.damaged: list[str] = []  # commit records with a chunk that was never seen intact
        self.is_pending = False  # any thread may read it

    @property
    def abandoned(self) -> list[str]:
        """Chunks that are of no use once the intents' head is written again."""
        chunks = (key for key in self._staged if key != _change_of(key))
        return sorted(key for key in chunks if _change_of(key) not in self._committed)

    def take_in(self, records: Mapping[str, Record | None]) -> dict[str, bytes | None]:
        """The records that now read differently. Give it whole commits only."""
        news = {key: record.data if record else None for key, record in records.items()}
        before = {key: self._data(key) for key in news if folder_of(key) in FOLDERS}
        if staged := {key: data for key, data in news.items() if folder_of(key) == layout.STAGED}:
            shown = self._restage(staged)
            before |= {key: self._data(key) for key in (*self._shown, *shown)}
            self._shown = shown
        for key, old in before.items():
            if key in news and (data := news.pop(key)) is not None:
                self._ordinary[key] = data
            elif key in records:
                self._ordinary.pop(key, None)
            if (new := self._data(key)) != old:
                news[key] = new
        return news

    def rolling_forward(
        self, versions: MutableMapping[str, int], *, only_revisions: bool = False
    ) -> Iterator[list[Operation]]:
        """Commits, to be made in order. Each can apply only once, whoever else is making them."""
        for change, own in self._committed.items():
            for key, writes in own.items():
                if only_revisions and layout.REVISIONS not in map(folder_of, writes):
                    return
                yield [
                    Check(change, versions[change]),
                    *conditional({key: None, **writes}, versions),
                ]
            yield conditional({change: None}, versions)

    def _data(self, key: str) -> bytes | None:
        return self._shown[key] if key in self._shown else self._ordinary.get(key)

    def _restage(self, news: Writes) -> dict[str, bytes | None]:
        for key, data in news.items():
            if data is None:
                self._staged.discard(key)
                self._texts.pop(key, None)
            else:
                self._staged.add(key)
                if is_intact(key, data):
                    self._texts[key] = data
        known = {key: writes for own in self._committed.values() for key, writes in own.items()}
        self._committed, self.damaged = {}, []
        for change in sorted(key for key in self._staged if key == _change_of(key)):
            keys = sorted(key for key in self._staged - {change} if _change_of(key) == change)
            try:
                own = {key: known.get(key) or _decoded(self._texts[key]) for key in keys}
            except (KeyError, layout.CorruptRecord):
                self.damaged.append(change)
            else:
                self._committed[change] = own
        self.is_pending = bool(self._committed)
        return {
            key: data
            for own in self._committed.values()
            for writes in own.values()
            for key, data in writes.items()
        }


def is_intact(key: str, data: bytes) -> bool:
    """A commit record says all by existing."""
    return key == _change_of(key) or key.endswith(f".{_digest(data)}")


def _decoded(text: bytes) -> Writes:
    records = {key: bytes(raw) for key, raw in layout.decode(text, dict[str, msgspec.Raw]).items()}
    if any(folder_of(key) not in FOLDERS for key in records):
        raise layout.CorruptRecord("it holds a record that is never staged")
    return {key: None if data == _DELETED else data for key, data in records.items()}


def _change_of(key: str) -> str:
    return key.partition(".")[0]


def _digest(data: bytes) -> str:
    return sha256(data).hexdigest()[:16]
