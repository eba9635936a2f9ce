"""Stores the measured use of the services that leave CPU or memory unreserved."""

from collections import defaultdict
from collections.abc import Iterator
from math import inf
from statistics import fmean

from serviced_sched.agent.leader.controller import Controller, LeaderContext
from serviced_sched.model.assignment import Assignment
from serviced_sched.model.cluster import FORMAT_VERSION
from serviced_sched.model.host import NO_SIZE, Size
from serviced_sched.model.names import is_run_key
from serviced_sched.model.samples import Sample
from serviced_sched.model.service import Service
from serviced_sched.model.units import MAX_BYTES, MAX_CORES, MILLICORES
from serviced_sched.planning.steady_use import CPU_SCALE, MEMORY_SCALE, READING_INTERVAL, SteadyUse
from serviced_sched.store import records

# A round of readings is spread over several cycles, so that a large cluster delays no plan.
_SERVICES_PER_STEP, _INSTANCES_PER_STEP = 500, 5000


class UseEstimator(Controller):
    """Reads the services' use in rounds, and stores each rounded value that has changed.

    A service that has no samples keeps its value. A new leader starts from the stored values.
    """

    def __init__(self, leader: LeaderContext) -> None:
        super().__init__(leader)
        self._round_began = -inf
        # What is left of the round: services, each with the keys under which its instances run.
        self._due: dict[str, list[str]] = {}
        self._steady: dict[str, tuple[SteadyUse, SteadyUse]] = {}  # CPU and memory, by service

    def step(self, now: float) -> None:
        view = self.leader.view
        if view.snapshot.format < FORMAT_VERSION:  # An earlier release may take over again.
            return
        if not self._due and not 0 <= now - self._round_began < READING_INTERVAL:
            self._round_began = now
            self._begin_round()
        if not (changed := dict(self._revise_some())):
            return
        self.leader.writer.queue_records({records.ESTIMATES.key(k): v for k, v in changed.items()})
        self.leader.writer.commit()
        for key, size in changed.items():
            view.planner.set_estimate(key, size)

    def _begin_round(self) -> None:
        ledger = self.leader.view.state.ledger
        # The stored values are all looked at, so that those which are not needed are deleted.
        self._due = defaultdict(list, {key: [] for key in ledger.snapshot.estimates})
        for service in map(ledger.service, ledger.snapshot.services):
            # A one-off container runs another command, so it says nothing about its service.
            is_typical = not service.run or ledger.service(service.parent).batch
            if is_typical and _is_unreserved(service):
                self._due[service.parent].append(service.key)
        self._steady = {key: each for key, each in self._steady.items() if key in self._due}

    def _revise_some(self) -> Iterator[tuple[str, Size | None]]:
        """Yields the next services' values, where they have changed. None deletes one."""
        if not (running := self._take_due()):
            return
        hosts = {assignment.host for own in running.values() for assignment in own}
        by_host = self.leader.background.samples(hosts) if hosts else {}
        stored = self.leader.view.snapshot.estimates
        for key, own in running.items():
            samples = (by_host[each.host].samples.get(each.serial) for each in own)
            size = self._revise(key, [each for each in samples if each])
            if size != stored.get(key):
                yield key, size

    def _take_due(self) -> dict[str, list[Assignment]]:
        """Returns the instances to read of the next few services."""
        ledger = self.leader.view.state.ledger
        running: dict[str, list[Assignment]] = {}
        left = _INSTANCES_PER_STEP
        while self._due and left > 0 and len(running) < _SERVICES_PER_STEP:
            key, parts = self._due.popitem()
            own = [each for part in parts for each in ledger.unordered_assignments(part)]
            running[key] = [each for each in own if self._is_at_work(each)]
            left -= len(own)
        return running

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
