"""Which copies are where, and what room that leaves. Kept up to date one copy at a time."""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from itertools import count, groupby
from operator import attrgetter
from types import MappingProxyType
from typing import TypeVar

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from serviced_sched.model.assignment import Assignment, primary_claim
from serviced_sched.model.host import Host
from serviced_sched.model.report import HostReport
from serviced_sched.model.service import Service
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.model.storage import claimed_disks
from serviced_sched.model.units import to_cores
from serviced_sched.model.volumes_format_1 import volume_records
from serviced_sched.placement.rules import RULES
from serviced_sched.placement.rules.interface import ClaimingRule, Restriction, Rule
from serviced_sched.placement.strategy_api import Mix, ServiceConfig, StrategyHost, to_percent
from serviced_sched.placement.table import HostTable, Mask, Vector
from serviced_sched.placement.usage.assignments import AssignmentIndex, StandbyUsage
from serviced_sched.placement.usage.devices import DeviceUsage
from serviced_sched.placement.usage.disks import DiskUsage
from serviced_sched.placement.usage.quotas import QuotaUsage, sized
from serviced_sched.placement.usage.subnets import SubnetUsage
from serviced_sched.placement.usage.volumes import VolumeIndex

SomeRule = TypeVar("SomeRule", bound=Rule)

_HOST = attrgetter("host")
_UNKNOWN_SERVICE = Service("unknown")  # its record is unreadable, so its size is too
_LEAST_EXPECTED_CPU = 100  # of an instance whose load has not been measured yet


class Ledger:
    """A copy reserves what its service asks for now, whichever revision it runs."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self.table: HostTable = HostTable(snapshot)
        self._services = {key: sized(snapshot, each) for key, each in snapshot.services.items()}
        self._on_host: list[dict[int, Assignment]] = [{} for _ in self.table.names]
        self._assignment_index = AssignmentIndex(self.table)
        # One cell is far quicker to change through a view than through NumPy.
        self._used = (
            self.table.used_cpu.data,
            self.table.used_memory.data,
            self.table.instances.data,
        )
        self._adapters: dict[int, StrategyHost] = {}
        self.vacated: Mask | None = None  # set within `staying_on`
        self._busy_cpu: NDArray[np.float64] | None = None
        self._trial_serials = count(-1, -1)
        self.cards: DeviceUsage = DeviceUsage(self.table)
        self.disks: DiskUsage = DiskUsage(self)
        self.volumes: VolumeIndex = VolumeIndex(self)
        self.standbys: StandbyUsage = StandbyUsage(self.table)
        self.quotas: QuotaUsage = QuotaUsage(self)
        self.subnets: SubnetUsage = SubnetUsage(self)
        self.mix = Mix(self.table)
        self.rules = [rule(self) for rule in RULES if rule.is_needed(self)]
        self._claiming = [rule for rule in self.rules if isinstance(rule, ClaimingRule)]
        self.preferring = [r for r in self.rules if type(r).preferences is not Rule.preferences]
        self._listening = [r for r in self.rules if type(r).defined is not Rule.defined]
        # Each for the last service that was asked about.
        self._scope: tuple[Service | None, Mask] = None, self.table.emptying
        self._claimant: tuple[Service | None, bool] = None, False
        for service in self._services.values():
            self._announce(service, 1)
        for host, document in sorted(snapshot.host_assignments.items()):
            for record in volume_records(document, snapshot.services, snapshot.reports.get(host)):
                self.volumes.put(host, record)
        self.volumes.take_changes()
        for host in self.table.names:
            if host_report := snapshot.reports.get(host):
                self.volumes.set_report(host, host_report)
        # Stated claims come first, so that none is handed to a copy that states none.
        later: list[Assignment] = []
        for document in snapshot.host_assignments.values():  # few enough to stay in the CPU's cache
            stated = [
                c for c in document.assignments if c.claims is not None and c.goal != "standby"
            ]
            self.count(stated, 1)
            if len(stated) < len(document.assignments):
                later += (
                    c for c in document.assignments if c.claims is None or c.goal == "standby"
                )
        for assignment in sorted(later, key=lambda c: (c.claims is None, c.goal == "standby")):
            if assignment.claims is None:
                claims = self.claims(
                    self.for_slot(self.service(assignment.service), assignment.index),
                    assignment.host,
                )
                assignment = replace(assignment, claims=claims + self._primary_claim(assignment))
            self.add(assignment)

    def rule(self, kind: type[SomeRule]) -> SomeRule:
        return next(rule for rule in self.rules if isinstance(rule, kind))

    def service(self, key: str) -> Service:
        """As it is placed: with its pool's default size where it gives none."""
        return self._services.get(key, _UNKNOWN_SERVICE)

    def for_slot(self, service: Service, index: int) -> Service:
        """The service as it asks for one slot, which may have disks and a share of a quota."""
        service = self.quotas.asking(service, index)
        disks = self.disks.of_slot(service.key, index) if service.task.volumes else None
        return replace(service, disks=dict(disks)) if disks else service

    def set_service(self, key: str, service: Service | None) -> None:
        with self.without(self.assignments_of(key)) if self.unordered(key) else nullcontext():
            if key in self._services:
                self._announce(self._services[key], -1)
                del self._services[key], self.snapshot.services[key]
            if service:
                self.snapshot.services[key] = service
                self._services[key] = sized(self.snapshot, service)
                self._announce(self._services[key], 1)

    def set_report(self, host: str, report: HostReport) -> None:
        self.snapshot.reports[host] = report
        self._busy_cpu = None
        if host in self.table.row:
            self.volumes.set_report(host, report)

    def set_host(self, host: Host) -> None:
        """One that differs from its predecessor in nothing but its condition."""
        self.snapshot.hosts[host.name] = host
        self.table.set_condition(host)
        for rule in self.rules:
            rule.condition_changed()

    def add(self, assignment: Assignment) -> None:
        self.count((assignment,), 1)

    def remove(self, assignment: Assignment) -> None:
        self.count((assignment,), -1)

    def count(self, assignments: Collection[Assignment], sign: int) -> None:
        """Add them (1) or remove them (-1). Every placement passes here, so it makes few calls."""
        rows, on_host, services = self.table.row, self._on_host, self._services
        used_cpu, used_memory, instances = self._used
        has_quotas, busy_cpu = self.quotas.is_needed, self._busy_cpu
        self._assignment_index.count(assignments, sign)
        if self.subnets.is_in_use:
            self.subnets.count(assignments, sign)
        for host, own in groupby(assignments, _HOST):
            row = rows[host]
            here, cpu, memory, number = on_host[row], 0, 0, 0
            for assignment in own:
                if sign > 0:
                    here[assignment.serial] = assignment
                else:
                    del here[assignment.serial]
                if assignment.claims:
                    for rule in self._claiming:
                        rule.counted(assignment, row, sign)
                if has_quotas:
                    self.quotas.count(assignment, sign)
                service = services.get(assignment.service, _UNKNOWN_SERVICE)
                if assignment.goal == "run" or assignment.takes_room:
                    cpu, memory, number = cpu + service.cpu, memory + service.memory, number + 1
                    if busy_cpu is not None:
                        busy_cpu[row] += sign * self._unmeasured_cpu(assignment)
                elif assignment.goal == "standby":
                    self.standbys.count(assignment, service, row, sign)
            used_cpu[row] += sign * cpu
            used_memory[row] += sign * memory
            instances[row] += sign * number
            if self._adapters:
                self._adapters.pop(row, None)

    @contextmanager
    def without(self, assignments: Collection[Assignment]) -> Iterator[None]:
        """Look at the cluster as if these copies were gone. Quotas still count them."""
        self.quotas.set_aside(assignments, 1)
        self.count(assignments, -1)
        try:
            yield
        finally:
            self.count(assignments, 1)
            self.quotas.set_aside(assignments, -1)

    @contextmanager
    def including(self, assignments: Collection[Assignment]) -> Iterator[None]:
        """Look at the cluster as if it had these copies too."""
        self.count(assignments, 1)
        try:
            yield
        finally:
            self.count(assignments, -1)

    @contextmanager
    def staying_on(self, host: str) -> Iterator[None]:
        """For a successor in its predecessor's place, where it makes no imbalance worse."""
        self.vacated = self.table.only(host)
        try:
            yield
        finally:
            self.vacated = None

    @contextmanager
    def within(self, allowed: Mask, why: str = "") -> Iterator[None]:
        """Only these hosts have room. `why` follows any other's name; with none it is not named."""
        self.rules.append(Restriction(self, allowed, why))
        try:
            yield
        finally:
            self.rules.pop()

    @contextmanager
    def emptying(self, hosts: Mask) -> Iterator[None]:
        """What is on these hosts no longer counts for spread and affinity, as it is to leave."""
        before, self.table.emptying = self.table.emptying, hosts
        try:
            yield
        finally:
            self.table.emptying = before

    @contextmanager
    def trial(self) -> Iterator[Callable[..., Assignment]]:
        """Gives `place(service, host, claims=None)`, whose copies are gone again afterwards."""
        placed: list[Assignment] = []

        def place(service: Service, host: str, claims: tuple[str, ...] | None = None) -> Assignment:
            serial = next(self._trial_serials)  # as its index too, which gives it new disks
            claims = self.claims(service, host) if claims is None else claims
            if own := service.disks.keys():
                claims = tuple(c for c in claims if not claimed_disks([c]).keys() & own)
            placed.append(
                Assignment(service.key, serial, host, serial, service.revision, claims=claims)
            )
            self.quotas.begin_trial(placed[-1], service)
            self.add(placed[-1])
            return placed[-1]

        try:
            yield place
        finally:
            if placed:
                self.count(placed, -1)
            for assignment in placed:
                self.quotas.end_trial(assignment)

    def assignments_on(self, host: str) -> tuple[Assignment, ...]:
        assignments = self._on_host[self.table.row[host]]
        return tuple(map(assignments.__getitem__, sorted(assignments)))

    def copy(self, host: str, serial: int) -> Assignment | None:
        return self._on_host[self.table.row[host]].get(serial) if host in self.table.row else None

    def assignments_of(self, service: str) -> list[Assignment]:
        """By index, and the oldest first."""
        return self._assignment_index.in_order(service)

    def unordered(self, service: str) -> Collection[Assignment]:
        """Its copies, until the next change."""
        return self._assignment_index.assignments(service)

    def standbys_of(self, service: Service, index: int) -> list[Assignment]:
        assignments = self.assignments_of(service.key) if service.standby else ()
        return [
            assignment
            for assignment in assignments
            if assignment.index == index and assignment.goal == "standby"
        ]

    def room(
        self, service: Service, rules: Iterable[Rule] | None = None, within: Vector | None = None
    ) -> Vector:
        """How many more instances each host can take, by all rules or by some."""
        unlimited = self.table.unlimited
        room = (unlimited if within is None else within).copy()
        for rule in self.rules if rules is None else rules:
            if (allowed := rule.room(service)) is not None and allowed is not unlimited:
                np.minimum(room, allowed, out=room)
        return room

    def scope(self, service: Service) -> Mask:
        """The hosts that it is meant for, whether or not they can take it now."""
        if self._scope[0] is not service:  # a hard spread asks for each instance
            rules = (rule for rule in self.rules if rule.is_scope(service))
            self._scope = service, self.room(service, rules) > 0
        return self._scope[1].copy()

    def may_claim(self, service: Service) -> bool:
        if self._claimant[0] is not service:
            self._claimant = service, any(rule.applies(service) for rule in self._claiming)
        return self._claimant[1]

    def claims(self, service: Service, host: str) -> tuple[str, ...]:
        if not self.may_claim(service):
            return ()
        row = self.table.row[host]
        return tuple(claim for rule in self._claiming for claim in rule.claim(service, row))

    def siblings(self, service: Service) -> Vector:
        return self.present(service.key)

    def present(self, service: str) -> Vector:
        """Its copies on each host that take room there, the stopping ones too. Do not change it."""
        return self._assignment_index.present(service)

    def standing(self, service: str) -> Vector:
        """Its copies on each host that are meant to stay. A lost host has none."""
        return self._assignment_index.standing(service)

    def load(self) -> NDArray[np.float64]:
        """The busy share of each host's CPU: as measured, plus what has yet to start there."""
        if self._busy_cpu is None:
            reports = map(self.snapshot.reports.get, self.table.names)
            self._busy_cpu = np.array([r.load if r else 0.0 for r in reports]) * self.table.real_cpu
            for row, assignments in enumerate(self._on_host):
                self._busy_cpu[row] += sum(map(self._unmeasured_cpu, assignments.values()))
        return self._busy_cpu / np.maximum(self.table.real_cpu, 1)

    def service_adapter(self, service: Service) -> ServiceConfig:
        policy, options = service.strategy, service.strategy_options
        if not policy:
            pool = self.snapshot.pool(service.pool)
            policy, options = pool.strategy, options or pool.strategy_options
        size = to_percent(service.cpu), service.memory
        return ServiceConfig(
            service.key, *size, policy, MappingProxyType(options), service.task.devices
        )

    def host_adapter(self, row: int) -> StrategyHost:
        if row not in self._adapters:
            name = self.table.names[row]
            assignments = [
                assignment for assignment in self.assignments_on(name) if assignment.takes_room
            ]
            self._adapters[row] = StrategyHost(
                name,
                to_cores(int(self.table.total_cpu[row])),
                int(self.table.total_memory[row]),
                tuple(
                    self.service_adapter(self.service(assignment.service))
                    for assignment in assignments
                ),
                MappingProxyType(self.table.labels[row]),
            )
        return self._adapters[row]

    def _primary_claim(self, assignment: Assignment) -> tuple[str, ...]:
        """For a standby that states none. Its primary has been entered before it."""
        others = (
            self._assignment_index.assignments(assignment.service)
            if assignment.goal == "standby"
            else ()
        )
        hosts = sorted(c.host for c in others if c.index == assignment.index and c.is_active)
        return tuple(map(primary_claim, hosts[:1]))

    def _announce(self, service: Service, sign: int) -> None:
        self.disks.recount(service.key, sign)
        self.mix.count(service, sign)
        for rule in self._listening:
            rule.defined(service, sign)

    def _unmeasured_cpu(self, assignment: Assignment) -> int:
        starting = (
            assignment.goal in ("run", "hold", "overlap")
            and not self.snapshot.report(assignment).ready
        )
        return starting * max(self.service(assignment.service).cpu, _LEAST_EXPECTED_CPU)
