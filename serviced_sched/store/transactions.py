"""Turns the records of a command into commits. Any scheduler can make them, without a leader."""

from collections.abc import Sequence
from typing import Any

from serviced_sched.model.errors import BadInput
from serviced_sched.model.events import Event
from serviced_sched.model.service import Service
from serviced_sched.model.snapshot import version_key
from serviced_sched.model.value import Value
from serviced_sched.store import event_log, layout, staging
from serviced_sched.store.cache import StoreCache
from serviced_sched.store.interface import Check, Operation, folder_of, size_of
from serviced_sched.store.record_checks import short_hash
from serviced_sched.store.records import COMMAND_KINDS, HISTORY, REVISIONS, RecordKind

Record = Value  # of a kind that `records.py` declares with the writer "command"

MAX_RECORD_BYTES = 990_000  # A record must fit in a chunk of its own.
_MAX_ABANDONED_CHUNKS = 200  # how many one command deletes
_DROPPED = "what was left of a damaged change is dropped; repeat the last large command"


def commits(
    cache: StoreCache,
    records: Sequence[Record],
    events: Sequence[Event],
    deletions: Sequence[str] = (),
) -> list[list[Operation]]:
    """Returns the commits that store the records, if nothing has changed since the cache was read.

    Only the last commit changes what readers see. Any before it roll an earlier change forward, or
    stage this one.
    """
    overlay = cache.overlay
    versions = dict(cache.versions) if overlay.is_pending else cache.versions
    if overlay.damaged:
        events = [Event(cache.liveness.now, "corrupt", _DROPPED), *events]
    pages = event_log.append(event_log.last_page(cache.event_pages, "operator"), "operator", events)
    writes: dict[str, bytes | None] = {layout.INTENT_HEAD: layout.EMPTY}
    writes |= _encode_records(cache, records)
    for key, page in pages.items():
        writes[key] = data = layout.encode(page)
        cache.expected[key] = data, page
    writes |= dict.fromkeys((*deletions, *overlay.damaged))
    abandoned = overlay.abandoned[:_MAX_ABANDONED_CHUNKS]

    earlier = list(overlay.roll_forward_commits(versions))
    all_writes = writes | dict.fromkeys(abandoned)
    known_versions = {key: versions[key] for key in all_writes if key in versions}
    single_commit = staging.to_operations(all_writes, known_versions)
    if _fits_one_commit(single_commit):
        return [*earlier, single_commit]
    staged = _staged_commits(writes, dict(versions), abandoned)
    if not _fits_one_commit(staged[-1]):
        raise BadInput(f"{len(records)} changes are too many to store at once; split them up")
    return [*earlier, *staged]


def key_of(record: Record) -> str:
    """Returns the key that a command stores the record under."""
    kind = COMMAND_KINDS[type(record)]
    return kind.key(_name_of(record, kind))


def _name_of(record: Record, kind: RecordKind[Any]) -> str:
    if kind.name_of:
        return kind.name_of(record)
    return short_hash(layout.encode(record)) if kind.named_by_hash else kind.only_name


def _staged_commits(
    writes: staging.Writes, versions: dict[str, int], abandoned: Sequence[str]
) -> list[list[Operation]]:
    """Returns commits that store the writes as chunks, and then one that makes them take effect."""
    steps = []
    if layout.INTENT_HEAD not in versions:
        steps.append(staging.to_operations({layout.INTENT_HEAD: layout.EMPTY}, versions))
    head = Check(layout.INTENT_HEAD, versions[layout.INTENT_HEAD])
    folders = staging.staged_folders()
    staged = {key: data for key, data in writes.items() if folder_of(key) in folders}
    commit_record, chunks = staging.chunks(staged, head.version)
    puts = staging.to_operations(chunks, versions)
    steps += ([head, *batch] for batch in layout.batches(puts, staging.ROOM))
    last = {key: data for key, data in writes.items() if key not in staged}
    last |= {commit_record: layout.EMPTY} | {key: None for key in abandoned if key not in chunks}
    operations = staging.to_operations(last, versions)
    return [*steps, [*operations, *(Check(key, versions[key]) for key in chunks)]]


def _encode_records(cache: StoreCache, records: Sequence[Record]) -> dict[str, bytes]:
    """Returns the bytes by key, with the revisions that services need and their old versions."""
    encoded: dict[str, bytes] = {}

    def add(kind: RecordKind[Any], name: str, value: object, description: str = "") -> None:
        key = kind.key(name)
        subject = description or f"the record {key}"
        encoded[key] = data = layout.encode(value)
        try:
            layout.check(name, data, value, kind)
        except layout.CorruptRecord as error:
            raise BadInput(f"{subject} cannot be stored: {error}") from None
        if len(data) > MAX_RECORD_BYTES:
            raise BadInput(
                f"{subject} takes {len(data):,} bytes to store, and the limit is "
                f"{MAX_RECORD_BYTES:,}; make it smaller"
            )

    for record in records:
        kind = COMMAND_KINDS[type(record)]
        add(kind, _name_of(record, kind), record)
        if isinstance(record, Service):
            key = REVISIONS.key(record.revision)
            if key not in encoded and (record.revision not in cache.tasks or key in cache.corrupt):
                description = f"what {record.key} runs, with its configs and environment,"
                add(REVISIONS, record.revision, record.task, description)
            if (old := cache.snapshot.services.get(record.key)) and old.version < record.version:
                encoded[HISTORY.key(version_key(old.key, old.version))] = layout.encode(old)
    return encoded


def _fits_one_commit(operations: Sequence[Operation]) -> bool:
    return sum(map(size_of, operations)) <= staging.ROOM
