"""What each job claims, and how much two jobs are expected to get in each other's way."""

from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

from serviced_sched.model.job import Job

Level = Literal["cluster", "pool", "host", "service"]
_WEIGHED: tuple[Level, ...] = ("pool", "host", "service")

# Ganeti's figures.
_CLUSTER_WIDE = 16.0
_COLLISION = 3.0


class Lock(NamedTuple):
    level: Level
    name: str = ""
    exclusive: bool = False

    def __str__(self) -> str:
        return "the cluster" if self.level == "cluster" else f"{self.level} {self.name}"


class Locks:
    """A job takes all of its locks at once or none, so no two can wait for each other."""

    def __init__(self, locks: Iterable[Lock]) -> None:
        self.levels: dict[Level, dict[str, bool]] = {"cluster": {"": False}}  # whether exclusive
        for level, name, exclusive in locks:
            names = self.levels.setdefault(level, {})
            names[name] = exclusive or names.get(name, False)

    def __iter__(self) -> Iterator[Lock]:
        for level, names in self.levels.items():
            yield from (Lock(level, *each) for each in sorted(names.items()))


class Holders:
    """The locks of many jobs, so that asking costs the same however many there are."""

    def __init__(self) -> None:
        self._any: dict[tuple[Level, str], Job] = {}
        self._exclusive: dict[tuple[Level, str], Job] = {}

    def add(self, job: Job, locks: Locks) -> None:
        for level, name, exclusive in locks:
            self._any.setdefault((level, name), job)
            if exclusive:
                self._exclusive.setdefault((level, name), job)

    def conflict(self, locks: Iterable[Lock]) -> tuple[Job, Lock] | None:
        for lock in locks if self._any else ():
            if job := (self._any if lock.exclusive else self._exclusive).get(lock[:2]):
                return job, lock
        return None

    def contention(self, locks: Locks) -> float:
        """It never falls as jobs are added. A free lock adds nothing, unlike in Ganeti, so jobs
        that do not collide keep their order."""
        if locks.levels["cluster"][""]:
            return _CLUSTER_WIDE
        levels = (level for level in _WEIGHED if level in locks.levels)
        return 1 + _COLLISION * sum(self._collides(level, locks.levels[level]) for level in levels)

    def _collides(self, level: Level, names: dict[str, bool]) -> bool:
        wanted = (Lock(level, *each) for each in names.items())
        return ("cluster", "") in self._exclusive or self.conflict(wanted) is not None
