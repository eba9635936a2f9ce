"""The locks that jobs hold, and an estimate of how much a job will conflict with others."""

from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

from serviced_sched.model.job import Job

Level = Literal["cluster", "pool", "host", "service"]
_WEIGHTED_LEVELS: tuple[Level, ...] = ("pool", "host", "service")

# These weights come from Ganeti's job queue.
_CLUSTER_LOCK_WEIGHT = 16.0
_CONFLICT_WEIGHT = 3.0


class Lock(NamedTuple):
    level: Level
    name: str = ""
    exclusive: bool = False

    def __str__(self) -> str:
        return "the cluster" if self.level == "cluster" else f"{self.level} {self.name}"


class Locks:
    """The locks of one job.

    A job takes all of its locks at once or none, so two jobs can never wait for each other.
    """

    def __init__(self, locks: Iterable[Lock], *, in_cluster: bool = True) -> None:
        """With `in_cluster`, the job also shares the lock on the whole cluster."""
        # For each level and name, this says whether the lock is exclusive.
        self.levels: dict[Level, dict[str, bool]] = {"cluster": {"": False} if in_cluster else {}}
        for level, name, exclusive in locks:
            names = self.levels.setdefault(level, {})
            names[name] = exclusive or names.get(name, False)

    def __iter__(self) -> Iterator[Lock]:
        for level, names in self.levels.items():
            yield from (Lock(level, *each) for each in sorted(names.items()))


class LockHolders:
    """An index of the locks of many jobs. A lookup takes the same time however many there are."""

    def __init__(self) -> None:
        self._any: dict[tuple[Level, str], Job] = {}
        self._exclusive: dict[tuple[Level, str], Job] = {}

    def add(self, job: Job, locks: Locks) -> None:
        for level, name, exclusive in locks:
            self._any.setdefault((level, name), job)
            if exclusive:
                self._exclusive.setdefault((level, name), job)

    def conflict(self, locks: Iterable[Lock]) -> tuple[Job, Lock] | None:
        """Returns the first of these locks that cannot be taken, with a job that holds it."""
        if not self._any:
            return None
        for lock in locks:
            if job := (self._any if lock.exclusive else self._exclusive).get(lock[:2]):
                return job, lock
        return None

    def contention(self, locks: Locks) -> float:
        """Returns a weight for how much these locks conflict with those that are held.

        The weight never falls as jobs are added. Unlike in Ganeti, a free lock adds nothing, so
        jobs that do not conflict keep their order.
        """
        if locks.levels["cluster"].get(""):
            return _CLUSTER_LOCK_WEIGHT
        levels = (level for level in _WEIGHTED_LEVELS if level in locks.levels)
        return 1 + _CONFLICT_WEIGHT * sum(
            self._has_conflict(level, locks.levels[level]) for level in levels
        )

    def _has_conflict(self, level: Level, names: dict[str, bool]) -> bool:
        wanted = (Lock(level, *each) for each in names.items())
        return ("cluster", "") in self._exclusive or self.conflict(wanted) is not None
