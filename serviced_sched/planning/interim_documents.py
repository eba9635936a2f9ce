"""Builds the interim documents that keep a fact in the store while it moves between hosts.

Two facts must be in some host's document at all times: the record of a volume on shared storage,
and the completion of a slot's work. A large plan is stored in several commits, and a leader may
fail between two of them. So a document that loses such a fact is stored twice: first with the fact,
and then, after all the other documents, without it.
"""

from collections.abc import Mapping

from msgspec.structs import replace

from serviced_sched.model.assignment import Assignment, HostAssignments
from serviced_sched.model.storage import VolumeKind, VolumeRecord
from serviced_sched.placement.ledger import Ledger

_Place = tuple[str, VolumeKind, str]


def interim_documents(
    ledger: Ledger, before: Mapping[str, HostAssignments], after: Mapping[str, HostAssignments]
) -> dict[str, HostAssignments]:
    """Returns the interim document of each host that needs one.

    The ledger must already match `after`.
    """
    shared = {
        record.place: record
        for document in after.values()
        for record in document.volumes
        if not ledger.volumes.is_local(record)
    }
    interim = {}
    for host, new in after.items():
        if not (old := before.get(host)):
            continue
        records = _moved_records(ledger, old, new, shared) if shared else []
        assignments = _moved_completions(ledger, old, new) if new.lost else []
        if records or assignments:
            merged = sorted((*new.assignments, *assignments), key=lambda each: each.serial)
            volumes = (*new.volumes, *records)
            interim[host] = replace(new, assignments=tuple(merged), volumes=volumes)
    return interim


def _moved_records(
    ledger: Ledger,
    old: HostAssignments,
    new: HostAssignments,
    shared: Mapping[_Place, VolumeRecord],
) -> list[VolumeRecord]:
    """Returns the records of shared volumes that have moved from this host's document to another.

    Without its record, a missing disk on shared storage would be created again, empty.
    """
    kept = {record.place for record in new.volumes}
    gone = (r.place for r in old.volumes if r.place not in kept and not ledger.volumes.is_local(r))
    return [shared[place] for place in gone if place in shared]


def _moved_completions(
    ledger: Ledger, old: HostAssignments, new: HostAssignments
) -> list[Assignment]:
    """Returns the completed assignments that have moved from this host's document to another.

    Without a completed assignment, the slot would look vacant and its work would be repeated.
    """
    kept = {assignment.serial for assignment in new.assignments}
    gone = [each for each in old.assignments if each.is_active and each.serial not in kept]
    remaining = (
        each
        for key in {assignment.service for assignment in gone}
        for each in ledger.unordered_assignments(key)
    )
    done = {
        (assignment.service, assignment.index) for assignment in remaining if assignment.completed
    }
    return [replace(each, completed=True) for each in gone if (each.service, each.index) in done]
