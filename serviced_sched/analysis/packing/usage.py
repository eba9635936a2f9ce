"""What keeps a host in use, and how full it may be packed. All searches for fewer hosts agree."""

import numpy as np

from serviced_sched.model.assignment import Assignment
from serviced_sched.model.service import PER_HOST, Service
from serviced_sched.placement import resources
from serviced_sched.placement.ledger import Ledger
from serviced_sched.placement.table import HostTable, Mask, Vector

# Use may be a quarter above an estimate before the estimate rises. A host that was filled exactly
# would thus be short of memory, or run out of it.
_HEADROOM_DIVISOR = 4


def find_used_hosts(ledger: Ledger) -> Mask:
    """Returns the hosts that something keeps in use."""
    return ledger.table.column(lambda host: bool(assignments_using(ledger, host.name))) > 0


def assignments_using(ledger: Ledger, host: str) -> list[Assignment]:
    """Returns what keeps the host in use. A standby does, but not work that has ended."""
    return [
        each
        for each in ledger.assignments_on(host)
        if each.goal != "stop" and not each.is_freed and uses_host(ledger.service(each.service))
    ]


def uses_host(service: Service) -> bool:
    """A per-host service is on a host only because the host is there."""
    return service.instances != PER_HOST


def packed_size(ledger: Ledger, service: Service) -> Vector:
    """Returns the memory and CPU that an instance takes of `packed_free`."""
    estimate = ledger.estimate(service)
    return resources.size(service) + _with_headroom(np.array((estimate.memory, estimate.cpu)))


def packed_free(table: HostTable) -> Vector:
    """Returns the memory and CPU that a packing may add to each host. It may be negative."""
    return resources.free(table) - _with_headroom(resources.estimated(table))


def _with_headroom(estimated: Vector) -> Vector:
    memory, cpu = estimated
    return np.array((memory + memory // _HEADROOM_DIVISOR, cpu), np.int64)
