"""Stores the measured use of the services that leave CPU or memory unreserved."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from statistics import fmean

from serviced_sched.agent.leader.controller import Controller, LeaderContext
from serviced_sched.agent.leader.rounds import Rounds, read_samples
from serviced_sched.model.assignment import Assignment
from serviced_sched.model.cluster import FORMAT_VERSION
from serviced_sched.model.host import NO_SIZE, Size
from serviced_sched.model.names import is_run_key
from serviced_sched.model.samples import READING_INTERVAL, Sample
from serviced_sched.model.service import Service
from serviced_sched.model.units import MAX_BYTES, MAX_CORES, MILLICORES
from serviced_sched.planning.steady_use import CPU_SCALE, MEMORY_SCALE, SteadyUse
from serviced_sched.store import records

_READ_PER_STEP, _SERVICES_PER_STEP = 5000, 500  # Each service may need a write.


class UseEstimator(Controller):
    """Reads the services' use in rounds, and stores each rounded value that has changed.

    A service that has no samples keeps its value. A new leader starts from the stored values.
    """

    def __init__(self, leader: LeaderContext) -> None:
        super().__init__(leader)
        self._rounds = Rounds(READING_INTERVAL, self._begin_round)
        # The round's services, each with the keys under which its instances run.
        self._parts: dict[str, list[str]] = {}
        self._steady: dict[str, tuple[SteadyUse, SteadyUse]] = {}  # CPU and memory, by service

    def step(self, now: float) -> None:
        view = self.leader.view
        if view.snapshot.format < FORMAT_VERSION:  # An earlier release may take over again.
            return
        if not (changed := dict(self._revise_some(now))):
            return
        self.leader.writer.queue_records({records.ESTIMATES.key(k): v for k, v in changed.items()})
        self.leader.writer.commit()
        for key, size in changed.items():
            view.planner.set_estimate(key, size)

    def _begin_round(self) -> Iterable[str]:
        ledger = self.leader.view.state.ledger
        # The stored values are all looked at, so that those which are not needed are deleted.
        self._parts = defaultdict(list, {key: [] for key in ledger.snapshot.estimates})
        for service in map(ledger.service, ledger.snapshot.services):
            # A one-off container runs another command, so it says nothing about its service.
            is_typical = not service.run or ledger.service(service.parent).batch
            if is_typical and _is_unreserved(service):
                self._parts[service.parent].append(service.key)
        self._steady = {key: each for key, each in self._steady.items() if key in self._parts}
        return self._parts

    def _revise_some(self, now: float) -> Iterator[tuple[str, Size | None]]:
        """Yields the next services' values, where they have changed. None deletes one."""
        due, latest = self._rounds.due(now), self.leader.background.samples
        stored = self.leader.view.snapshot.estimates
        read = read_samples(due, self._find_at_work, latest, _READ_PER_STEP, _SERVICES_PER_STEP)
        for key, found in read.items():
            size = self._revise(key, [sample for _, sample in found])
            if size != stored.get(key):
                yield key, size

    def _find_at_work(self, key: str) -> Iterator[Assignment]:
        ledger = self.leader.view.state.ledger
        for part in self._parts[key]:
            yield from filter(self._is_at_work, ledger.unordered_assignments(part))

    def _is_at_work(self, assignment: Assignment) -> bool:
        """The use of an instance that is starting is not typical. A task is never ready."""
        is_ready = self.leader.view.snapshot.report(assignment).ready
        return assignment.goal == "run" and (is_ready or is_run_key(assignment.service))

    def _revise(self, key: str, samples: list[Sample]) -> Size | None:
        snapshot, service = self.leader.view.snapshot, self.leader.view.state.ledger.service(key)
        if key not in snapshot.services:
            return None
        old = snapshot.estimates.get(key, NO_SIZE)
        cpu, memory = (0 if service.cpu else old.cpu), (0 if service.memory else old.memory)
        if samples:
            if key not in self._steady:
                self._steady[key] = SteadyUse(CPU_SCALE), SteadyUse(MEMORY_SCALE)
            steady_cpu, steady_memory = self._steady[key]
            cores = [each.cpu for each in samples if each.cpu is not None]
            sizes = [each.memory for each in samples if each.memory is not None]
            if cores and not service.cpu:
                cpu = steady_cpu.revised(cpu, fmean(cores) * MILLICORES)
            if sizes and not service.memory:
                memory = steady_memory.revised(memory, fmean(sizes))
        size = Size(min(cpu, MAX_CORES * MILLICORES), min(memory, MAX_BYTES))
        return None if size == NO_SIZE else size


def _is_unreserved(service: Service) -> bool:
    return not (service.cpu and service.memory)
