"""Stores operators' changes. It needs no leader."""

from collections.abc import Sequence
from hashlib import sha256

from serviced_sched.model.definitions import Definition
from serviced_sched.model.errors import BadInput
from serviced_sched.model.events import Event
from serviced_sched.model.host import Pool
from serviced_sched.model.proposal import Proposal
from serviced_sched.model.service import Service
from serviced_sched.store import journal, layout
from serviced_sched.store.interface import MAX_COMMIT_BYTES, Check, Operation, Put, size_of
from serviced_sched.store.mirror import Mirror


def commits(
    mirror: Mirror,
    records: Sequence[Definition],
    events: Sequence[Event],
    proposal: Proposal | None = None,
) -> list[list[Operation]]:
    """The commits that store the records, if nothing has changed since the mirror was read.

    Only the last has any effect. Any before it hold revisions that nothing refers to yet.
    """

    def put(key: str, value: object) -> Put:
        return Put(key, layout.encode(value), mirror.versions.get(key))

    visible: list[Operation] = [put(layout.INTENT_HEAD, {})]
    if proposal:
        name = sha256(layout.encode(proposal)).hexdigest()[:16]
        visible.append(put(layout.key(layout.PROPOSALS, name), proposal))
    new_revisions: dict[str, Put] = {}
    reused: dict[str, Check] = {}
    for record in records:
        if not isinstance(record, Service):
            folder = layout.POOLS if isinstance(record, Pool) else layout.DATASTORES
            visible.append(put(layout.key(folder, record.name), record))
            continue
        visible.append(put(layout.key(layout.SERVICES, record.key), record))
        key = layout.key(layout.REVISIONS, record.revision)
        if record.revision in mirror.tasks:
            reused[key] = Check(key, mirror.versions[key])
        else:
            new_revisions[key] = put(key, record.task)
    # The leader may sweep away any revision that nothing refers to yet.
    visible += reused.values()
    pages = journal.append(journal.last_page(mirror.event_pages, "operator"), "operator", events)
    visible += (put(key, page) for key, page in pages.items())

    whole = [*visible, *new_revisions.values()]
    if _fits(whole):
        return [whole]
    visible += (Check(key, version_after(staged)) for key, staged in new_revisions.items())
    if not _fits(visible):
        raise BadInput(f"{len(records)} changes are too many to store at once; split them up")
    return [*layout.batches(new_revisions.values()), visible]


def version_after(put: Put) -> int:
    return 0 if put.version is None else put.version + 1


def _fits(operations: Sequence[Operation]) -> bool:
    return sum(map(size_of, operations)) <= MAX_COMMIT_BYTES
