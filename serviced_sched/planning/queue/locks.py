"""What each job claims, and how much two jobs are expected to get in each other's way."""

from collections.abc import Collection, Iterable, Iterator
from typing import Literal, NamedTuple

from serviced_sched.model.job import Job
from serviced_sched.model.snapshot import Snapshot

Level = Literal["cluster", "pool", "host", "service"]
WEIGHED: tuple[Level, ...] = ("pool", "host", "service")

# Ganeti's figures.
CLUSTER_WIDE = 16.0
_COLLISION, _EXCLUSIVE, _SHARED = 3.0, 0.5, 0.3


class Lock(NamedTuple):
    level: Level
    name: str = ""
    exclusive: bool = False

    def __str__(self) -> str:
        return "the cluster" if self.level == "cluster" else f"{self.level} {self.name}"


class Locks:
    """A job takes all of its locks at once or none, so no two can wait for each other."""

    def __init__(self, locks: Iterable[Lock]) -> None:
        self._names: dict[Level, set[str]] = {"cluster": {""}}
        self._exclusive: dict[Level, set[str]] = {}
        for level, name, exclusive in locks:
            self._names.setdefault(level, set()).add(name)
            if exclusive:
                self._exclusive.setdefault(level, set()).add(name)

    def __iter__(self) -> Iterator[Lock]:
        for level, names in self._names.items():
            exclusive = self._exclusive.get(level, ())
            yield from (Lock(level, name, name in exclusive) for name in sorted(names))

    @property
    def is_cluster_wide(self) -> bool:
        return "cluster" in self._exclusive

    def conflict(self, other: "Locks") -> Lock | None:
        return next(filter(None, (self._conflict(other, level) for level in self._names)), None)

    def contention(self, running: "Locks", level: Level) -> float:
        if level not in self._names:
            return 0.0
        if running.is_cluster_wide or self._conflict(running, level):
            return _COLLISION
        if level in self._exclusive:
            return _EXCLUSIVE
        return _SHARED if level in running._exclusive or level not in running._names else 0.0

    def _conflict(self, other: "Locks", level: Level) -> Lock | None:
        for one, two in ((self, other), (other, self)):
            if level in one._exclusive and (
                both := one._exclusive[level] & two._names.get(level, set())
            ):
                return Lock(level, min(both))
        return None


def locks_of(snapshot: Snapshot, job: Job, updating: Collection[str]) -> Locks:
    """Moves share a service, as they share its budget. An update has it alone."""
    if job.kind == "rebalance":
        return Locks([Lock("pool", job.pool, True) if job.pool else Lock("cluster", "", True)])
    hosts = {name for move in job.moves for name in (move.source, move.target) if name}
    services = {move.service for move in job.moves}
    alone = [Lock("host", job.host, True) if job.host else Lock("service", job.service, True)]
    if job.kind == "drain":
        hosts, status = set(), snapshot.status(job)
        document = snapshot.assignments.get(job.host)
        services |= {copy.service for copy in document.copies} if document else set()
        # One that is wholly blocked gives its services up, since an update may be the remedy.
        if status.state == "running":
            services = set() if status.idle else services.difference(updating)
    pools = {snapshot.hosts[name].pool for name in {*hosts, job.host} if name in snapshot.hosts}
    pools |= {service.pool for service in [snapshot.services.get(job.service)] if service}
    return Locks(
        [
            *(Lock("pool", name) for name in pools),
            *(Lock("host", name) for name in hosts),
            *(Lock("service", key) for key in services),
            *alone,
        ]
    )
