"""Adopts the workers' own documents after the store has gone back to an earlier state.

What the workers are running is then more up to date than what the store says. A joined worker is
not taken at its word, since an assignment gives its host definitions, secrets and traffic.
"""

from collections.abc import Container, Iterable, Iterator, Mapping

from msgspec.structs import replace

from serviced_sched.model.assignment import (
    NO_REVISIONS,
    UNPROVEN_REVISION,
    Assignment,
    HostAssignments,
)
from serviced_sched.model.network import Subnet
from serviced_sched.model.receipts import Part, proven_parts
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.model.storage import VolumeId, VolumeRecord
from serviced_sched.planning.volumes import before_final_copy


def adopt_offered_documents(
    snapshot: Snapshot, hosts: Iterable[str], receipt_keys: Mapping[str, str]
) -> dict[str, HostAssignments]:
    """Returns the new document of each of these hosts whose worker has offered its own.

    `receipt_keys` has the key of each joined worker.
    """
    documents = {}
    for host in sorted(
        name for name in hosts if name in snapshot.hosts and name in snapshot.reports
    ):
        offered = snapshot.reports[host].ahead
        stored = snapshot.host_assignments.get(host, HostAssignments())
        if offered and offered.fingerprint != stored.adopted:
            fingerprint = offered.fingerprint
            if host in receipt_keys:
                offered = _keep_what_is_proven(offered, stored, receipt_keys[host])
            known = {record.id for record in stored.volumes if not record.review_with}
            documents[host] = replace(
                offered,
                generation=max(offered.generation, stored.generation) + 1,
                next_serial=max(offered.next_serial, stored.next_serial),
                assignments=tuple(
                    _adopt_assignment(assignment, host) for assignment in offered.assignments
                ),
                volumes=tuple(_adopt_record(record, known) for record in offered.volumes),
                lost=False,
                adopted=fingerprint,
                receipts=(),
            )
    return documents


def _keep_what_is_proven(
    offered: HostAssignments, stored: HostAssignments, key: str
) -> HostAssignments:
    """Returns the offer with nothing that gives its host more than the leader once gave it.

    An assignment without proof is not dropped, because that would stop its container.
    """
    proven, held = proven_parts(offered, key), {each.serial: each for each in stored.assignments}
    assignments = []
    for each in offered.assignments:
        own = held.get(each.serial)
        if own and own.is_dormant and not each.is_dormant and each not in proven:
            own = None  # It has started since, so its worker would refuse the stored one for ever.
        # A receipt for an assignment that the store has issued and ended is no sign of a loss.
        if each in proven and (own or each.serial >= stored.next_serial):
            assignments.append(each)
        elif own and (own.service, own.index) == (each.service, each.index):
            assignments.append(own)
        elif not each.is_dormant:
            unproven = Assignment(each.service, each.index, "", each.serial, UNPROVEN_REVISION)
            goal = "run" if each.goal == "overlap" else each.goal
            assignments.append(replace(unproven, goal=goal, lease=each.lease))
    records = {record.id: record for record in stored.volumes}
    volumes = {r.id: r if r in proven else records.get(r.id) for r in offered.volumes}
    subnets = tuple(_proven_subnets(offered, stored, proven, assignments))
    return replace(
        offered,
        assignments=tuple(assignments),
        volumes=tuple(filter(None, volumes.values())),
        subnets=None if offered.subnets is None else subnets,
        homes=stored.homes,
        disks=stored.disks,
        suspicion=stored.suspicion,
    )


def _proven_subnets(
    offered: HostAssignments,
    stored: HostAssignments,
    proven: set[Part],
    assignments: Iterable[Assignment],
) -> Iterator[Subnet]:
    """Yields the subnets that still hold a proven assignment. Others may have a new owner."""
    serials = {each.serial for each in assignments if each.revision != UNPROVEN_REVISION}
    known = proven.union(stored.subnets or ())
    for subnet in offered.subnets or ():
        kept = tuple(serial if serial in serials else 0 for serial in subnet.serials)
        if subnet in known and any(kept):
            yield replace(subnet, serials=kept)


def _adopt_record(record: VolumeRecord, known: Container[VolumeId]) -> VolumeRecord:
    """Allows for a switch of moved data that the store, or this host, does not know of."""
    if record.moved_to and record.id not in known:
        return replace(record, review_with=record.moved_to)
    return before_final_copy(record)


def _adopt_assignment(assignment: Assignment, host: str) -> Assignment:
    """Returns the assignment as it is to be stored.

    A container that was found running is assumed to hold its service's claims, such as ports.
    """
    has_unknown_claims = assignment.revision in NO_REVISIONS and not assignment.claims
    return replace(assignment, host=host, claims=None if has_unknown_claims else assignment.claims)
