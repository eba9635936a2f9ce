"""After the store has gone back in time, what the workers run outranks what it remembers."""

from collections.abc import Iterable

from msgspec.structs import replace

from serviced_sched.model.assignment import UNKNOWN_REVISION, Assignments, Copy
from serviced_sched.model.snapshot import Snapshot


def adoptions(snapshot: Snapshot, hosts: Iterable[str]) -> dict[str, Assignments]:
    """The new document of each of these hosts whose worker has offered its own."""
    documents = {}
    for host in sorted(
        name for name in hosts if name in snapshot.hosts and name in snapshot.reports
    ):
        offered, stored = (
            snapshot.reports[host].ahead,
            snapshot.assignments.get(host, Assignments()),
        )
        if offered and offered.fingerprint != stored.adopted:
            documents[host] = replace(
                offered,
                generation=max(offered.generation, stored.generation) + 1,
                next_serial=max(offered.next_serial, stored.next_serial),
                copies=tuple(_adopted(copy, host) for copy in offered.copies),
                lost=False,
                adopted=offered.fingerprint,
            )
    return documents


def _adopted(copy: Copy, host: str) -> Copy:
    """One that was found running is taken to hold what its service would claim, such as ports."""
    is_unaccounted = copy.revision == UNKNOWN_REVISION and not copy.claims
    return replace(copy, host=host, claims=None if is_unaccounted else copy.claims)
