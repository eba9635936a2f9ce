"""After the store has gone back in time, what the workers run outranks what it remembers."""

from collections.abc import Iterable

from msgspec.structs import replace

from serviced_sched.model.assignment import UNKNOWN_REVISION, Assignment, HostAssignments
from serviced_sched.model.snapshot import Snapshot


def adoptions(snapshot: Snapshot, hosts: Iterable[str]) -> dict[str, HostAssignments]:
    """The new document of each of these hosts whose worker has offered its own."""
    documents = {}
    for host in sorted(
        name for name in hosts if name in snapshot.hosts and name in snapshot.reports
    ):
        offered, stored = (
            snapshot.reports[host].ahead,
            snapshot.host_assignments.get(host, HostAssignments()),
        )
        if offered and offered.fingerprint != stored.adopted:
            documents[host] = replace(
                offered,
                generation=max(offered.generation, stored.generation) + 1,
                next_serial=max(offered.next_serial, stored.next_serial),
                assignments=tuple(_adopted(assignment, host) for assignment in offered.assignments),
                lost=False,
                adopted=offered.fingerprint,
            )
    return documents


def _adopted(assignment: Assignment, host: str) -> Assignment:
    """One that was found running is taken to hold what its service would claim, such as ports."""
    is_unaccounted = assignment.revision == UNKNOWN_REVISION and not assignment.claims
    return replace(assignment, host=host, claims=None if is_unaccounted else assignment.claims)
