"""Facts that pass from one host's document to another's, and that must be in one at all times.

A large plan is stored in several commits, and a leader may fail between two of them. So a document
that gives up such a fact is stored twice: first with the fact, and without it after all the others.
"""

from collections.abc import Mapping

from msgspec.structs import replace

from serviced_sched.model.assignment import Assignments, Copy
from serviced_sched.model.storage import VolumeKind, VolumeRecord
from serviced_sched.placement.ledger import Ledger

_Place = tuple[str, VolumeKind, str]


def interim_documents(
    ledger: Ledger, before: Mapping[str, Assignments], after: Mapping[str, Assignments]
) -> dict[str, Assignments]:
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
        copies = _moved_completions(ledger, old, new) if new.lost else []
        if records or copies:
            interim[host] = replace(
                new,
                copies=tuple(sorted((*new.copies, *copies), key=lambda copy: copy.serial)),
                volumes=(*new.volumes, *records),
            )
    return interim


def _moved_records(
    ledger: Ledger, old: Assignments, new: Assignments, shared: Mapping[_Place, VolumeRecord]
) -> list[VolumeRecord]:
    """Without its record, a disk on shared storage that is missing would be created empty."""
    kept = {record.place for record in new.volumes}
    gone = (r.place for r in old.volumes if r.place not in kept and not ledger.volumes.is_local(r))
    return [shared[place] for place in gone if place in shared]


def _moved_completions(ledger: Ledger, old: Assignments, new: Assignments) -> list[Copy]:
    """Without a completed copy, its slot would pass for vacant and its work would be repeated."""
    kept = {copy.serial for copy in new.copies}
    gone = [copy for copy in old.copies if copy.is_active and copy.serial not in kept]
    heirs = (c for key in {copy.service for copy in gone} for c in ledger.unordered(key))
    done = {(copy.service, copy.index) for copy in heirs if copy.completed}
    return [replace(copy, completed=True) for copy in gone if (copy.service, copy.index) in done]
