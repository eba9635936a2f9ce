"""Adopts the workers' own documents after the store has gone back to an earlier state.

What the workers are running is then more up to date than what the store says.
"""

from collections.abc import Iterable

from msgspec.structs import replace

from serviced_sched.model.assignment import UNKNOWN_REVISION, Assignment, HostAssignments
from serviced_sched.model.snapshot import Snapshot


def adopt_offered_documents(snapshot: Snapshot, hosts: Iterable[str]) -> dict[str, HostAssignments]:
    """Returns the new document of each of these hosts whose worker has offered its own."""
    documents = {}
    for host in sorted(
        name for name in hosts if name in snapshot.hosts and name in snapshot.reports
    ):
        offered = snapshot.reports[host].ahead
        stored = snapshot.host_assignments.get(host, HostAssignments())
        if offered and offered.fingerprint != stored.adopted:
            documents[host] = replace(
                offered,
                generation=max(offered.generation, stored.generation) + 1,
                next_serial=max(offered.next_serial, stored.next_serial),
                assignments=tuple(
                    _adopt_assignment(assignment, host) for assignment in offered.assignments
                ),
                lost=False,
                adopted=offered.fingerprint,
            )
    return documents


def _adopt_assignment(assignment: Assignment, host: str) -> Assignment:
    """Returns the assignment as it is to be stored.

    A container that was found running is assumed to hold its service's claims, such as ports.
    """
    has_unknown_claims = assignment.revision == UNKNOWN_REVISION and not assignment.claims
    return replace(assignment, host=host, claims=None if has_unknown_claims else assignment.claims)
