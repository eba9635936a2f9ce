"""What an instance counts as, for each resource that it does not reserve.

An estimate only steers instances among the hosts that the rules allow. No rule or quota reads it.
"""

from typing import Literal, NamedTuple

from serviced_sched.model.host import NO_SIZE, Size
from serviced_sched.model.service import Service

# An instance that reserves one resource has a weight already, so it gets no default for the other.
DEFAULT_ESTIMATE = Size(cpu=100, memory=128 * 1024**2)
# A host is busy if its measured load is at least this, and above its pool's lowest by more than the
# margin. It then has no room for an instance whose CPU is an estimate. Smaller differences are
# ignored, since their noise would send all of a service's replicas to one host.
BUSY_LOAD, BUSY_MARGIN = 0.8, 0.25

EstimateSource = Literal["measured", "limit", "default"]


class Estimate(NamedTuple):
    """The estimate for one instance. A resource that has no estimate has 0, and no source."""

    cpu: int = 0
    memory: int = 0
    cpu_source: EstimateSource | None = None
    memory_source: EstimateSource | None = None


NO_ESTIMATE = Estimate()


def estimate_of(service: Service, measured: Size | None) -> Estimate:
    """Returns the estimate for a service, given its entry in `Snapshot.estimates`.

    The service must have its pool's default size already, because that is a reservation.
    """
    if service.cpu and service.memory:
        return NO_ESTIMATE
    use, limits = measured or NO_SIZE, service.task.limits or NO_SIZE
    default = NO_SIZE if service.cpu or service.memory else DEFAULT_ESTIMATE
    cpu, cpu_source = _choose(service.cpu, use.cpu, limits.cpu, default.cpu)
    memory, memory_source = _choose(service.memory, use.memory, limits.memory, default.memory)
    return Estimate(cpu, memory, cpu_source, memory_source) if cpu or memory else NO_ESTIMATE


def _choose(
    reserved: int, measured: int, limit: int, default: int
) -> tuple[int, EstimateSource | None]:
    if reserved or not (measured or limit or default):
        return 0, None
    if measured:
        # It is above the limit if it was rounded up, or if the limit was lowered since.
        return min(measured, limit or measured), "measured"
    return (limit, "limit") if limit else (default, "default")
