"""Stores operators' changes. It needs no leader."""

from collections.abc import Sequence
from hashlib import sha256

from serviced_sched.model.access import Grant, Token
from serviced_sched.model.brake import Verdicts
from serviced_sched.model.definitions import Definition
from serviced_sched.model.errors import BadInput
from serviced_sched.model.events import Event
from serviced_sched.model.host import Cordon, Pool
from serviced_sched.model.job import Filter, Job
from serviced_sched.model.names import service_key
from serviced_sched.model.proposal import Proposal
from serviced_sched.model.schedule import Schedule
from serviced_sched.model.secret import SealedSecret
from serviced_sched.model.service import Service
from serviced_sched.model.settings import Settings
from serviced_sched.model.snapshot import version_key
from serviced_sched.model.storage import Datastore
from serviced_sched.store import journal, layout
from serviced_sched.store.interface import MAX_COMMIT_BYTES, Check, Delete, Operation, Put, size_of
from serviced_sched.store.mirror import Mirror

Record = (
    Definition
    | Job
    | Cordon
    | Settings
    | Proposal
    | Filter
    | Grant
    | Schedule
    | SealedSecret
    | Token
    | Verdicts
)


def commits(
    mirror: Mirror,
    records: Sequence[Record],
    events: Sequence[Event],
    deletions: Sequence[str] = (),
) -> list[list[Operation]]:
    """The commits that store the records, if nothing has changed since the mirror was read.

    Only the last has any effect. Any before it hold what nothing refers to yet.
    """

    def put(key: str, value: object) -> Put:
        return Put(key, layout.encode(value), mirror.versions.get(key))

    visible: list[Operation] = [put(layout.INTENT_HEAD, {})]
    visible += (put(key_of(record), record) for record in records)
    visible += (Delete(key, mirror.versions[key]) for key in deletions if key in mirror.versions)
    unseen: dict[str, Put] = {}
    reused: dict[str, Check] = {}
    for service in (record for record in records if isinstance(record, Service)):
        key = layout.key(layout.REVISIONS, service.revision)
        if service.revision in mirror.tasks:
            reused[key] = Check(key, mirror.versions[key])
        else:
            unseen[key] = put(key, service.task)
        if (old := mirror.snapshot.services.get(service.key)) and old.version < service.version:
            key = layout.key(layout.HISTORY, version_key(old.key, old.version))
            unseen[key] = put(key, old)
    # The leader may sweep away any revision that nothing refers to yet.
    visible += reused.values()
    pages = journal.append(journal.last_page(mirror.event_pages, "operator"), "operator", events)
    visible += (put(key, page) for key, page in pages.items())

    whole = [*visible, *unseen.values()]
    if _fits(whole):
        return [whole]
    visible += (Check(key, version_after(staged)) for key, staged in unseen.items())
    if not _fits(visible):
        raise BadInput(f"{len(records)} changes are too many to store at once; split them up")
    return [*layout.batches(unseen.values()), visible]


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
            return layout.key(layout.SECRETS, service_key(record.app, record.name))
        case Token():
            return layout.key(layout.TOKENS, record.name)
        case Proposal():
            return layout.key(layout.PROPOSALS, sha256(layout.encode(record)).hexdigest()[:16])
        case Settings():
            return layout.SETTINGS
        case Verdicts():
            return layout.VERDICTS


def version_after(put: Put) -> int:
    return 0 if put.version is None else put.version + 1


def _fits(operations: Sequence[Operation]) -> bool:
    return sum(map(size_of, operations)) <= MAX_COMMIT_BYTES
