"""Stores operators' changes. It needs no leader."""

from collections.abc import Sequence
from hashlib import sha256

from serviced_sched.model.access import Grant, Token
from serviced_sched.model.action import Proposal
from serviced_sched.model.brake import HostRulings
from serviced_sched.model.cluster import Settings
from serviced_sched.model.definitions import Definition
from serviced_sched.model.errors import BadInput
from serviced_sched.model.events import Event
from serviced_sched.model.host import Cordon, Pool
from serviced_sched.model.job import Filter, Job
from serviced_sched.model.schedule import Schedule
from serviced_sched.model.secret import SealedSecret
from serviced_sched.model.service import Service
from serviced_sched.model.snapshot import version_key
from serviced_sched.model.storage import Datastore, VolumeRequest
from serviced_sched.store import event_log, layout, staging
from serviced_sched.store import records as soundness
from serviced_sched.store.cache import StoreCache
from serviced_sched.store.interface import Check, Operation, folder_of, size_of

Record = (
    Definition
    | Job
    | Cordon
    | Settings
    | Proposal
    | VolumeRequest
    | Filter
    | Grant
    | Schedule
    | SealedSecret
    | Token
    | HostRulings
)

MAX_RECORD_BYTES = 990_000  # so that it fits a chunk of its own
_TIDIED_AT_ONCE = 200  # abandoned chunks
_DROPPED = "what was left of a damaged change is dropped; repeat the last large command"


def commits(
    cache: StoreCache,
    records: Sequence[Record],
    events: Sequence[Event],
    deletions: Sequence[str] = (),
) -> list[list[Operation]]:
    """The commits that store the records, if nothing has changed since the mirror was read.

    Only the last has any effect. Any before it roll an earlier change forward, or stage this one.
    """
    overlay = cache.overlay
    versions = dict(cache.versions) if overlay.is_pending else cache.versions
    if overlay.damaged:
        events = [Event(cache.liveness.now, "corrupt", _DROPPED), *events]
    pages = event_log.append(event_log.last_page(cache.event_pages, "operator"), "operator", events)
    writes: dict[str, bytes | None] = {layout.INTENT_HEAD: layout.EMPTY}
    writes |= _encoded(cache, records)
    for key, page in pages.items():
        writes[key] = data = layout.encode(page)
        cache.expected[key] = data, page
    writes |= dict.fromkeys((*deletions, *overlay.damaged))
    abandoned = overlay.abandoned[:_TIDIED_AT_ONCE]

    steps = list(overlay.rolling_forward(versions))
    at_once = writes | dict.fromkeys(abandoned)
    whole = staging.conditional(at_once, {key: versions[key] for key in at_once if key in versions})
    if _fits(whole):
        return [*steps, whole]

    versions = dict(versions)
    if layout.INTENT_HEAD not in versions:
        steps.append(staging.conditional({layout.INTENT_HEAD: layout.EMPTY}, versions))
    head = Check(layout.INTENT_HEAD, versions[layout.INTENT_HEAD])
    staged = {key: writes.pop(key) for key in list(writes) if folder_of(key) in staging.FOLDERS}
    change, chunks = staging.chunks(staged, head.version)
    puts = staging.conditional(chunks, versions)
    steps += ([head, *batch] for batch in layout.batches(puts, staging.ROOM))
    writes |= {change: layout.EMPTY} | {key: None for key in abandoned if key not in chunks}
    last = [*staging.conditional(writes, versions), *(Check(key, versions[key]) for key in chunks)]
    if not _fits(last):
        raise BadInput(f"{len(records)} changes are too many to store at once; split them up")
    return [*steps, last]


def _encoded(cache: StoreCache, records: Sequence[Record]) -> dict[str, bytes]:
    """With the revisions that they need, and the versions that they replace."""
    encoded: dict[str, bytes] = {}

    def add(key: str, value: object, subject: str) -> None:
        encoded[key] = data = layout.encode(value)
        try:
            soundness.check(key, data, value)
        except layout.CorruptRecord as error:
            raise BadInput(f"{subject} cannot be stored: {error}") from None
        if len(data) > MAX_RECORD_BYTES:
            raise BadInput(
                f"{subject} takes {len(data):,} bytes to store, and the limit is "
                f"{MAX_RECORD_BYTES:,}; make it smaller"
            )

    for record in records:
        key = key_of(record)
        add(key, record, f"the record {key}")
        if isinstance(record, Service):
            key = layout.key(layout.REVISIONS, record.revision)
            if key not in encoded and (record.revision not in cache.tasks or key in cache.corrupt):
                add(key, record.task, f"what {record.key} runs, with its configs and environment,")
            if (old := cache.snapshot.services.get(record.key)) and old.version < record.version:
                key = layout.key(layout.HISTORY, version_key(old.key, old.version))
                encoded[key] = layout.encode(old)
    return encoded


def key_of(record: Record) -> str:
    match record:
        case Service():
            return layout.key(layout.SERVICES, record.key)
        case Pool():
            return layout.key(layout.POOLS, record.name)
        case Datastore():
            return layout.key(layout.DATASTORES, record.name)
        case Job():
            return layout.key(layout.JOBS, record.id)
        case Cordon():
            return layout.key(layout.CORDONS, record.host)
        case Filter():
            return layout.key(layout.FILTERS, record.id)
        case Grant():
            return layout.key(layout.GRANTS, record.app)
        case Schedule():
            return layout.key(layout.SCHEDULES, record.name)
        case SealedSecret():
            return layout.key(layout.SECRETS, record.key)
        case Token():
            return layout.key(layout.TOKENS, record.name)
        case Proposal():
            return layout.key(layout.PROPOSALS, _digest(record))
        case VolumeRequest():
            return layout.key(layout.VOLUME_REQUESTS, _digest(record))
        case Settings():
            return layout.SETTINGS
        case HostRulings():
            return layout.VERDICTS


def _digest(record: Record) -> str:
    return sha256(layout.encode(record)).hexdigest()[:16]


def _fits(operations: Sequence[Operation]) -> bool:
    return sum(map(size_of, operations)) <= staging.ROOM
