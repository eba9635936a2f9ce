"""Facts that pass from one host's document to another's, and that must be in one at all times.

A large plan is stored in several commits, and a leader may fail between two of them. So a document
that gives up such a fact is stored twice: first with the fact, and without it after all the others.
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
    """By host: the first of its two documents. The ledger already holds what `after` does."""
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
            interim[host] = replace(
                new,
                assignments=tuple(
                    sorted(
                        (*new.assignments, *assignments), key=lambda assignment: assignment.serial
                    )
                ),
                volumes=(*new.volumes, *records),
            )
    return interim


def _moved_records(
    ledger: Ledger,
    old: HostAssignments,
    new: HostAssignments,
    shared: Mapping[_Place, VolumeRecord],
) -> list[VolumeRecord]:
    """Without its record, a disk on shared storage that is missing would be created empty."""
    kept = {record.place for record in new.volumes}
    gone = (r.place for r in old.volumes if r.place not in kept and not ledger.volumes.is_local(r))
    return [shared[place] for place in gone if place in shared]


def _moved_completions(
    ledger: Ledger, old: HostAssignments, new: HostAssignments
) -> list[Assignment]:
    """Without a completed copy, its slot would pass for vacant and its work would be repeated."""
    kept = {assignment.serial for assignment in new.assignments}
    gone = [
        assignment
        for assignment in old.assignments
        if assignment.is_active and assignment.serial not in kept
    ]
    heirs = (
        c for key in {assignment.service for assignment in gone} for c in ledger.unordered(key)
    )
    done = {(assignment.service, assignment.index) for assignment in heirs if assignment.completed}
    return [
        replace(assignment, completed=True)
        for assignment in gone
        if (assignment.service, assignment.index) in done
    ]
