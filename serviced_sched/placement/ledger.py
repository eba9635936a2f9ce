"""The ledger: which assignments are on which hosts, and how much room that leaves.

It is updated one assignment at a time. A `Trial` makes temporary changes to it.
"""

from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from functools import partial
from itertools import count, groupby
from operator import attrgetter
from types import MappingProxyType

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from serviced_sched.model.assignment import Assignment, primary_claim
from serviced_sched.model.estimates import (
    BUSY_LOAD,
    BUSY_MARGIN,
    NO_ESTIMATE,
    Estimate,
    estimate_of,
)
from serviced_sched.model.host import Host, Size
from serviced_sched.model.names import parent_name
from serviced_sched.model.report import HostReport
from serviced_sched.model.service import BY_HOST, PER_HOST, Service
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.model.storage import VolumeId, VolumeRecord, claimed_disks
from serviced_sched.model.units import to_cores
from serviced_sched.model.volumes_format_1 import volume_records
from serviced_sched.placement.facts import Inventory
from serviced_sched.placement.request import NO_DISKS, Placement, PlacementRequest
from serviced_sched.placement.rules import RULES
from serviced_sched.placement.rules.interface import (
    ClaimingRule,
    FixedRule,
    LoadRule,
    Restriction,
    Rule,
    SomeRule,
)
from serviced_sched.placement.strategies import StrategyTraits, find_traits, strategy_of
from serviced_sched.placement.strategy_api import ServiceConfig, StrategyHost, to_percent
from serviced_sched.placement.table import HostTable, Mask, Vector
from serviced_sched.placement.usage.assignments import AssignmentIndex
from serviced_sched.placement.usage.devices import DeviceUsage
from serviced_sched.placement.usage.disks import DiskUsage
from serviced_sched.placement.usage.mix import Mix
from serviced_sched.placement.usage.named_resources import NamedResourceUsage
from serviced_sched.placement.usage.quotas import QuotaUsage, with_default_size
from serviced_sched.placement.usage.standbys import StandbyUsage
from serviced_sched.placement.usage.subnets import SubnetUsage
from serviced_sched.placement.usage.volumes import VolumeIndex

_HOST = attrgetter("host")
# Stands in for a service whose record is unreadable, so that its size is unknown.
_UNKNOWN_SERVICE = Service("unknown")
# An instance whose load has not been measured yet is expected to use at least this much CPU.
_MIN_EXPECTED_CPU = 100


class Ledger:
    """Counts the assignments on each host, and asks the rules where more can go.

    An assignment reserves the size that its service asks for now, whichever revision it runs.
    `rules` lists the rule classes in order. The default is the registered rules.
    """

    def __init__(self, snapshot: Snapshot, rules: Sequence[type[Rule]] | None = None) -> None:
        self.snapshot = snapshot
        self.table: HostTable = HostTable(snapshot)
        self._rule_classes = RULES if rules is None else rules
        self._services = {
            key: with_default_size(snapshot, each) for key, each in snapshot.services.items()
        }
        # This holds only the services that have an estimate.
        self._estimates: dict[str, Estimate] = {}
        self._runs_of: dict[str, set[str]] = {}  # by the key of their service
        for service in self._services.values():
            self._index_estimate(service)
        self._on_host: list[dict[int, Assignment]] = [{} for _ in self.table.names]
        self._assignment_index = AssignmentIndex(self.table)
        # Marks the host whose instance is being replaced in place. `Trial.stay_on` sets it.
        self.vacated: Mask | None = None
        self._temporary_serials = count(-1, -1)
        self._traits: dict[str, StrategyTraits] = {}  # by the strategy's name
        self.disks: DiskUsage = DiskUsage(self)
        self.volumes: VolumeIndex = VolumeIndex(self, self.disks)
        self.quotas: QuotaUsage = QuotaUsage(self, self.volumes)
        self.subnets: SubnetUsage = SubnetUsage(self)
        self._build_on_table()
        for host, document in sorted(snapshot.host_assignments.items()):
            for record in volume_records(document, snapshot.services, snapshot.reports.get(host)):
                self.volumes.put(host, record)
        self.volumes.take_changes()
        for host in self.table.names:
            if host_report := snapshot.reports.get(host):
                self.volumes.set_report(host, host_report)
        # Assignments that list their claims are counted first, so that none of those claims is
        # given to an assignment that lists none.
        remaining: list[Assignment] = []
        # One host's assignments are counted at a time, as they fit in the CPU's cache.
        for document in snapshot.host_assignments.values():
            with_claims = [
                each
                for each in document.assignments
                if each.claims is not None and each.goal != "standby"
            ]
            self.count(with_claims, 1)
            if len(with_claims) < len(document.assignments):
                remaining += (
                    each
                    for each in document.assignments
                    if each.claims is None or each.goal == "standby"
                )
        for assignment in sorted(
            remaining, key=lambda each: (each.claims is None, each.goal == "standby")
        ):
            if assignment.claims is None:
                request = self.request(self.service(assignment.service), assignment.index)
                claims = self.claims(request, assignment.host)
                assignment = replace(assignment, claims=claims + self._primary_claim(assignment))
            self.add(assignment)

    def _build_on_table(self) -> None:
        """Builds the rules and all else that is stored by row, with no assignment counted."""
        table = self.table
        # A memoryview changes one cell much faster than NumPy does.
        self._used = table.used_cpu.data, table.used_memory.data, table.instances.data
        self._estimated = table.estimated_cpu.data, table.estimated_memory.data
        # These are by row, and then by whether they count estimates.
        self._adapters: dict[int, dict[bool, StrategyHost]] = {}
        self._measured_load: NDArray[np.float64] | None = None
        self._busy_cpu: NDArray[np.float64] | None = None
        self.devices: DeviceUsage = DeviceUsage(table)
        self.standbys: StandbyUsage = StandbyUsage(table)
        self.named_resources: NamedResourceUsage = NamedResourceUsage(table, self.standbys)
        self.mix, self.inventory = Mix(table), Inventory(self.snapshot)
        self._permanent_rules = [rule(self) for rule in self._rule_classes if rule.is_needed(self)]
        # A trial appends its restrictions to this list.
        self.rules: list[Rule] = self._permanent_rules.copy()
        # A search need not ask a `FixedRule` or a `LoadRule`, as its base class describes it.
        self.complex_rules = [r for r in self.rules if not isinstance(r, FixedRule | LoadRule)]
        self._claiming_rules = [rule for rule in self.rules if isinstance(rule, ClaimingRule)]
        self._rules_by_method: dict[Callable[..., object], list[Rule]] = {}
        self._requirements: dict[str, Hashable] = {}
        # These two cache the answers of `scope` and `may_claim` for the latest service.
        self._last_scope: tuple[Service | None, Mask] = None, table.emptying
        self._last_may_claim: tuple[Service | None, bool] = None, False
        self._service_counting_rules = self.rules_with(Rule.count_service)
        for service in self._services.values():
            self._count_service(service, 1)

    def rule(self, kind: type[SomeRule]) -> SomeRule:
        """Returns this ledger's instance of a rule class."""
        return next(rule for rule in self.rules if isinstance(rule, kind))

    def rules_with(self, method: Callable[..., object]) -> list[Rule]:
        """Returns the rules that override this method of `Rule`, so that only they are asked."""
        if (found := self._rules_by_method.get(method)) is None:
            found = self._rules_by_method[method] = [
                rule
                for rule in self._permanent_rules
                if getattr(type(rule), method.__name__) is not method
            ]
        return found

    def service(self, key: str) -> Service:
        """Returns the service, with its pool's default size where it sets no size."""
        return self._services.get(key, _UNKNOWN_SERVICE)

    def estimate(self, service: Service) -> Estimate:
        """Returns what an instance counts as, for the resources that it does not reserve."""
        if self._services.get(service.key) is service:
            return self._estimates.get(service.key, NO_ESTIMATE)
        return estimate_of(service, self.snapshot.estimates.get(service.parent))

    @property
    def estimated_services(self) -> Collection[str]:
        """The keys of the services that have an estimate now."""
        return self._estimates.keys()

    def places_by_estimates(self, service: Service) -> bool:
        """Returns whether the figures that the service's strategy gets include estimates."""
        # With `oversubscribe`, the choices must be serviced's, which knows only reservations.
        if not self._estimates or service.oversubscribe:
            return False
        return self.traits(service).uses_estimates

    def too_busy_for(self, service: Service) -> list[int]:
        """Returns the rows of the busy hosts, if the service's CPU is an estimate."""
        if not self.estimate(service).cpu:
            return []
        if (load := self._measured_load) is None:
            reports = map(self.snapshot.reports.get, self.table.names)
            load = self._measured_load = np.array([r.load if r else 0.0 for r in reports])
        if not len(rows := (load >= BUSY_LOAD).nonzero()[0]):
            return []
        quietest = load[self.table.in_pool(service.pool) & self.table.is_open].min(initial=1)
        busy: list[int] = rows[load[rows] > quietest + BUSY_MARGIN].tolist()
        return busy

    def expected_size(self, service: Service) -> Size:
        """Returns what an instance reserves of each resource, or else its estimate."""
        estimate = self.estimate(service)
        return Size(service.cpu + estimate.cpu, service.memory + estimate.memory)

    def request(
        self,
        service: Service,
        index: int,
        only_host: str | None = None,
        replaces: Assignment | None = None,
    ) -> PlacementRequest:
        """Returns the request for one slot, with the slot's disks and its place in the quota."""
        disks = self.volumes.disks_of_slot(service.key, index) if service.task.volumes else NO_DISKS
        quota_slot = self.quotas.slot_kind(service, index)
        return PlacementRequest(service, disks, quota_slot, only_host, index, replaces)

    def traits(self, service: Service) -> StrategyTraits:
        """Returns what the service's strategy declares about itself."""
        name = service.strategy or self.snapshot.pool(service.pool).strategy
        if (traits := self._traits.get(name)) is None:
            traits = self._traits[name] = find_traits(name)
        return traits

    def is_one_per_host(self, service: Service) -> bool:
        """Returns whether the service's definition forbids two of its instances on one host."""
        names = (parent_name(service.name), service.parent)
        return (
            service.instances == PER_HOST
            or service.max_per_host == 1
            or self.traits(service).separation == "require"
            or any(
                not term.soft and (term.service in names or term.tag in service.tags)
                for term in service.anti_affinity
                if term.per == BY_HOST or term.per in self.table.label_names
            )
        )

    def requirements(self, service: Service) -> Hashable:
        """Returns every rule's `requirement` for a service of this ledger, ignoring its `hosts`."""
        if (found := self._requirements.get(service.key)) is None:
            unpinned = replace(service, hosts=()) if service.hosts else service
            found = tuple([rule.requirement(unpinned) for rule in self._permanent_rules])
            self._requirements[service.key] = found
        return found

    def set_service(self, key: str, service: Service | None) -> None:
        """Adds or updates a service's definition, or removes it if `service` is None."""
        self._requirements.pop(key, None)
        with self.trial() as trial:
            # The trial counts the service's assignments again when it ends, with the new size.
            if self.unordered_assignments(key):
                trial.remove(self.assignments_of(key))
            if key in self._services:
                self.quotas.recount(self._services[key], -1)
                self._count_service(self._services[key], -1)
                self._forget_estimate(self._services[key])
                del self._services[key], self.snapshot.services[key]
            if service:
                self.snapshot.services[key] = service
                self._services[key] = with_default_size(self.snapshot, service)
                self._index_estimate(self._services[key])
                self.quotas.recount(self._services[key], 1)
                self._count_service(self._services[key], 1)

    def set_estimate(self, key: str, measured: Size | None) -> None:
        """Sets or erases a service's measured use, and recounts its instances and its runs'."""
        self.snapshot.estimates.pop(key, None)
        if measured:
            self.snapshot.estimates[key] = measured
        for each in (key, *self._runs_of.get(key, ())):
            if not (service := self._services.get(each)):
                continue
            old = self._estimates.pop(each, NO_ESTIMATE)
            self._index_estimate(service)
            new = self._estimates.get(each, NO_ESTIMATE)
            for assignment in self.unordered_assignments(each):
                if assignment.takes_room:
                    row = self.table.row[assignment.host]
                    self.table.estimated_cpu[row] += new.cpu - old.cpu
                    self.table.estimated_memory[row] += new.memory - old.memory
                    self._adapters.pop(row, None)

    def set_report(self, host: str, report: HostReport) -> None:
        self.snapshot.reports[host] = report
        self._busy_cpu = None
        if host in self.table.row:
            self.volumes.set_report(host, report)
            if self._measured_load is not None:
                self._measured_load[self.table.row[host]] = report.load

    def set_host(self, host: Host) -> None:
        """Updates a host of which only the condition (reachability or faults) has changed."""
        self.snapshot.hosts[host.name] = host
        self.table.set_condition(host)
        for rule in self.rules:
            rule.condition_changed()

    def add_host(self, *hosts: Host) -> None:
        """Adds hosts that have joined. Pass them all at once, as each call renumbers the rows."""
        self.snapshot.hosts.update((host.name, host) for host in hosts)
        self._renumber_hosts()
        for host in hosts:
            if report := self.snapshot.reports.get(host.name):
                self.volumes.set_report(host.name, report)

    def remove_host(self, *names: str) -> None:
        """Removes hosts that have no assignment and no volume record."""
        for name in names:
            if self._on_host[self.table.row[name]] or self.volumes.on_host(name):
                raise ValueError(f"host {name} still has assignments or volumes")
        for name in names:
            del self.snapshot.hosts[name]
            self.volumes.set_report(name, HostReport())
        self._renumber_hosts()

    def resize_host(self, *hosts: Host) -> None:
        """Updates hosts whose size, labels, devices, pool or network have changed."""
        self.snapshot.hosts.update((host.name, host) for host in hosts)
        self._renumber_hosts()

    def add(self, assignment: Assignment) -> None:
        self.count((assignment,), 1)

    def remove(self, assignment: Assignment) -> None:
        self.count((assignment,), -1)

    def count(self, assignments: Collection[Assignment], sign: int) -> None:
        """Adds assignments (`sign` 1) or removes them (-1).

        Every placement passes through here, so this method makes as few calls as it can.
        """
        rows, on_host, services = self.table.row, self._on_host, self._services
        used_cpu, used_memory, instances = self._used
        estimates, (estimated_cpu, estimated_memory) = self._estimates, self._estimated
        has_quotas, busy_cpu = self.quotas.is_needed, self._busy_cpu
        self._assignment_index.count(assignments, sign)
        if self.subnets.is_in_use:
            self.subnets.count(assignments, sign)
        for host, same_host in groupby(assignments, _HOST):
            row = rows[host]
            by_serial, cpu, memory, number = on_host[row], 0, 0, 0
            for assignment in same_host:
                if sign > 0:
                    by_serial[assignment.serial] = assignment
                else:
                    del by_serial[assignment.serial]
                if assignment.claims:
                    for rule in self._claiming_rules:
                        rule.count_claims(assignment, row, sign)
                if has_quotas:
                    self.quotas.count(assignment, sign)
                service = services.get(assignment.service, _UNKNOWN_SERVICE)
                if (assignment.goal == "run" and not assignment.is_freed) or assignment.takes_room:
                    cpu, memory, number = cpu + service.cpu, memory + service.memory, number + 1
                    if estimates and (estimate := estimates.get(assignment.service)):
                        estimated_cpu[row] += sign * estimate.cpu
                        estimated_memory[row] += sign * estimate.memory
                    if service.resources:
                        self.named_resources.count(service, row, sign)
                    if busy_cpu is not None:
                        busy_cpu[row] += sign * self._unmeasured_cpu(assignment)
                elif assignment.goal == "standby":
                    self.standbys.count(assignment, service, row, sign)
            used_cpu[row] += sign * cpu
            used_memory[row] += sign * memory
            instances[row] += sign * number
            if self._adapters:
                self._adapters.pop(row, None)

    def trial(self) -> "Trial":
        """Starts a set of temporary changes. Use it in a `with` statement, which undoes them."""
        return Trial(self)

    def temporary_serial(self) -> int:
        """Returns a new serial for an assignment that is only being tried. It is negative."""
        return next(self._temporary_serials)

    def assignments_on(self, host: str) -> tuple[Assignment, ...]:
        """Returns the host's assignments, in order of serial."""
        assignments = self._on_host[self.table.row[host]]
        return tuple(map(assignments.__getitem__, sorted(assignments)))

    def find_assignment(self, host: str, serial: int) -> Assignment | None:
        return self._on_host[self.table.row[host]].get(serial) if host in self.table.row else None

    def assignments_of(self, service: str) -> list[Assignment]:
        """Returns the service's assignments in order of index, and within a slot oldest first."""
        return self._assignment_index.in_order(service)

    def unordered_assignments(self, service: str) -> Collection[Assignment]:
        """Returns the service's assignments. The result is valid until the ledger next changes."""
        return self._assignment_index.assignments(service)

    def assignments_in_slot(self, service: str, index: int) -> list[Assignment]:
        """Returns the slot's assignments, in no particular order."""
        return [each for each in self.unordered_assignments(service) if each.index == index]

    def assigned_services(self) -> Collection[str]:
        """Returns the keys of the services that have an assignment, even with no record."""
        return self._assignment_index.services()

    def most_instances(self, service: str) -> int:
        """Returns the most hosts that the service can be on, now or once it is fully placed."""
        wanted = self.service(service).instances
        if not isinstance(wanted, int):
            return len(self.table)
        return max(wanted, len(self.unordered_assignments(service)))

    def standbys_of(self, service: Service, index: int) -> list[Assignment]:
        assignments = self.assignments_of(service.key) if service.standby else ()
        return [
            assignment
            for assignment in assignments
            if assignment.index == index and assignment.goal == "standby"
        ]

    def room(
        self,
        request: PlacementRequest,
        rules: Iterable[Rule] | None = None,
        within: Vector | None = None,
    ) -> Vector:
        """Returns how many more instances each host can take.

        It asks the given `rules`, or by default all rules. `within` is an upper limit for each
        host.
        """
        unlimited = self.table.unlimited
        room = (unlimited if within is None else within).copy()
        for rule in self.rules if rules is None else rules:
            if (allowed := rule.room(request)) is not None and allowed is not unlimited:
                np.minimum(room, allowed, out=room)
        return room

    def scope(self, service: Service) -> Mask:
        """Returns the hosts that the service is meant for, whether or not they have room now."""
        # The answer is cached because a hard spread asks for it once for each instance.
        if self._last_scope[0] is not service:
            rules = (rule for rule in self.rules if rule.is_scope(service))
            self._last_scope = service, self.room(PlacementRequest(service), rules) > 0
        return self._last_scope[1].copy()

    def may_claim(self, service: Service) -> bool:
        """Returns whether the service's instances may claim ports, devices or disks."""
        if self._last_may_claim[0] is not service:
            self._last_may_claim = (
                service,
                any(rule.may_claim(service) for rule in self._claiming_rules),
            )
        return self._last_may_claim[1]

    def claims(self, request: PlacementRequest, host: str) -> tuple[str, ...]:
        """Returns what a new instance would claim on this host."""
        if not self.may_claim(request.service):
            return ()
        row = self.table.row[host]
        return tuple(claim for rule in self._claiming_rules for claim in rule.claim(request, row))

    def siblings(self, service: Service) -> Vector:
        """Returns `present_counts` for this service."""
        return self.present_counts(service.key)

    def present_counts(self, service: str) -> Vector:
        """Returns how many of the service's assignments take room on each host.

        Assignments that are stopping count too. Do not change the result.
        """
        return self._assignment_index.present_counts(service)

    def staying_counts(self, service: str) -> Vector:
        """Returns how many of the service's assignments are meant to stay on each host.

        A lost host has none. A slot that is being replaced counts once, on its successor's host.
        """
        return self._assignment_index.staying_counts(service)

    def load(self) -> NDArray[np.float64]:
        """Returns the busy share of each host's CPU: the measured load, plus starting instances."""
        if self._busy_cpu is None:
            reports = map(self.snapshot.reports.get, self.table.names)
            self._busy_cpu = np.array([r.load if r else 0.0 for r in reports]) * self.table.real_cpu
            for row, assignments in enumerate(self._on_host):
                self._busy_cpu[row] += sum(map(self._unmeasured_cpu, assignments.values()))
        return self._busy_cpu / np.maximum(self.table.real_cpu, 1)

    def service_adapter(self, service: Service) -> ServiceConfig:
        """Returns the service in the form that its strategy receives."""
        return self._service_adapter(service, self.places_by_estimates(service))

    def _service_adapter(self, service: Service, with_estimates: bool) -> ServiceConfig:
        policy, options = strategy_of(self.snapshot, service)
        estimate = self.estimate(service) if with_estimates else NO_ESTIMATE
        return ServiceConfig(
            service.key,
            to_percent(service.cpu + estimate.cpu),
            service.memory + estimate.memory,
            policy,
            MappingProxyType(options),
            service.task.devices,
            with_estimates,
            not (service.cpu or service.memory),
        )

    def host_adapter(self, row: int, with_estimates: bool) -> StrategyHost:
        """Returns the host in the form that strategies receive."""
        forms = self._adapters.setdefault(row, {})
        if with_estimates not in forms:
            name = self.table.names[row]
            assignments = [
                assignment for assignment in self.assignments_on(name) if assignment.takes_room
            ]
            forms[with_estimates] = StrategyHost(
                name,
                to_cores(int(self.table.total_cpu[row])),
                int(self.table.total_memory[row]),
                tuple(
                    self._service_adapter(self.service(assignment.service), with_estimates)
                    for assignment in assignments
                ),
                MappingProxyType(self.table.labels[row]),
            )
        return forms[with_estimates]

    def _renumber_hosts(self) -> None:
        """Rebuilds the host table after a change in `snapshot.hosts`.

        Rows stay in name order, which breaks ties. The rules are rebuilt, so that no rule has to
        handle such a change. Only standbys, claims and named resources are counted again. The
        other totals are copied from the old table.
        """
        old, table = self.table, HostTable(self.snapshot)
        table.keep_state_of(old)
        self.table = table
        self._on_host = [self._on_host[old.row[n]] if n in old.row else {} for n in table.names]
        self._assignment_index.set_table(table)
        if self.subnets.is_in_use == any(map(self.subnets.is_networked, table.names)):
            self.subnets.forget_rows()
        else:
            self.subnets = SubnetUsage(self)
            self.subnets.count(
                [each for by_serial in self._on_host for each in by_serial.values()], 1
            )
        self.disks = DiskUsage(self)
        self._build_on_table()
        self.volumes.count_disks_in(self.disks)
        for row, assignments in enumerate(self._on_host):
            for assignment in assignments.values():
                if assignment.claims:
                    for rule in self._claiming_rules:
                        rule.count_claims(assignment, row, 1)
                if assignment.goal == "standby":
                    self.standbys.count(assignment, self.service(assignment.service), row, 1)
        for service in (each for each in self._services.values() if each.resources):
            for assignment in self.unordered_assignments(service.key):
                if assignment.takes_room:
                    self.named_resources.count(service, table.row[assignment.host], 1)

    def _primary_claim(self, assignment: Assignment) -> tuple[str, ...]:
        """Returns the claim that names a standby's primary host, for a standby that lists none.

        The primary must be in the ledger already.
        """
        others = (
            self._assignment_index.assignments(assignment.service)
            if assignment.goal == "standby"
            else ()
        )
        hosts = sorted(
            each.host for each in others if each.index == assignment.index and each.is_active
        )
        return tuple(map(primary_claim, hosts[:1]))

    def _index_estimate(self, service: Service) -> None:
        estimate = estimate_of(service, self.snapshot.estimates.get(service.parent))
        if estimate is not NO_ESTIMATE:
            self._estimates[service.key] = estimate
        if service.run:
            self._runs_of.setdefault(service.parent, set()).add(service.key)

    def _forget_estimate(self, service: Service) -> None:
        self._estimates.pop(service.key, None)
        if service.run:
            self._runs_of[service.parent].remove(service.key)
            if not self._runs_of[service.parent]:
                del self._runs_of[service.parent]

    def _count_service(self, service: Service, sign: int) -> None:
        self.disks.recount(service.key, sign)
        self.mix.count(service, sign)
        for rule in self._service_counting_rules:
            rule.count_service(service, sign)

    def _unmeasured_cpu(self, assignment: Assignment) -> int:
        """Returns the CPU that an instance is expected to use, or 0 unless it is starting."""
        starting = (
            assignment.goal in ("run", "hold", "overlap")
            and not self.snapshot.report(assignment).ready
        )
        return max(self.service(assignment.service).cpu, _MIN_EXPECTED_CPU) if starting else 0


class Trial:
    """Temporary changes to a ledger, with a log that undoes them when the `with` block ends.

    Trials may be nested. Change a trial only while no later one is open.
    """

    __slots__ = ("_ledger", "_placed", "_undo_log")

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._undo_log: list[Callable[[], object]] = []
        # Holds the assignments that the log's last entry removes, if `place` made that entry.
        self._placed: list[Assignment] | None = None

    def __enter__(self) -> "Trial":
        return self

    def __exit__(self, *_: object) -> None:
        while self._undo_log:
            self._undo_log.pop()()
        self._placed = None

    def place(
        self, request: PlacementRequest, host: str, claims: tuple[str, ...] | None = None
    ) -> Assignment:
        """Adds a new instance. Without `claims`, the rules choose them."""
        ledger, service = self._ledger, request.service
        # The serial is also used as the index, so the instance gets new disks.
        serial = ledger.temporary_serial()
        claims = ledger.claims(request, host) if claims is None else claims
        if request.disks:
            claims = tuple(c for c in claims if not claimed_disks([c]).keys() & request.disks)
        new = Assignment(service.key, serial, host, serial, service.revision, claims=claims)
        if ledger.quotas.is_needed:
            ledger.quotas.begin_trial(new, request)
        ledger.count((new,), 1)
        # One log entry covers many placements, as removing them in one call is much faster.
        if self._placed is None:
            self._placed = []
            self._undo_log.append(partial(_remove_placed, ledger, self._placed))
        self._placed.append(new)
        return new

    def place_all(self, placements: Iterable[Placement]) -> list[Assignment]:
        return [self.place(each.request, each.host, each.claims) for each in placements]

    def add(self, assignments: Collection[Assignment]) -> None:
        """Adds these assignments as they are."""
        self._ledger.count(assignments, 1)
        self._log(self._ledger.count, assignments, -1)

    def remove(self, assignments: Collection[Assignment]) -> None:
        """Removes these assignments. Quotas still count them, so evicting them frees no quota."""
        ledger = self._ledger
        if ledger.quotas.is_needed:
            ledger.quotas.set_aside(assignments, 1)
            self._log(ledger.quotas.set_aside, assignments, -1)
        ledger.count(assignments, -1)
        self._log(ledger.count, assignments, 1)

    def restrict(self, allowed: Mask, why: str = "") -> None:
        """Leaves room only on the allowed hosts.

        The refusal for any other host is its name and then `why`. If `why` is empty, a pending
        reason does not mention those hosts.
        """
        rules = self._ledger.rules
        rules.append(Restriction(self._ledger, allowed, why))
        self._log(rules.pop)

    def stay_on(self, host: str) -> None:
        """Lets a successor use its predecessor's host, since that makes no imbalance worse."""
        self._set(self._ledger, "vacated", self._ledger.table.only(host))

    def lift_restrictions(self) -> None:
        """Suspends `restrict`, `stay_on` and quotas, none of which will limit a later repair."""
        ledger = self._ledger
        self._set(ledger, "rules", [r for r in ledger.rules if not isinstance(r, Restriction)])
        self._set(ledger, "vacated", None)
        self.ignore_quotas()

    def ignore_where_data_is(self) -> None:
        """Suspends the rules that keep instances with their data, for data that is to move."""
        self._set(self._ledger, "rules", [r for r in self._ledger.rules if not r.follows_data])

    def put_volume(self, host: str, volume: VolumeId, record: VolumeRecord | None) -> None:
        """Sets a volume's record on a host, or erases it if `record` is None."""
        volumes = self._ledger.volumes
        self._log(volumes.set_quietly, host, volume, volumes.locations(volume).get(host))
        volumes.set_quietly(host, volume, record)

    def ignore_quotas(self) -> None:
        """Suspends quotas. Use it for questions about slots that the quotas count already."""
        self._set(self._ledger.quotas, "is_ignored", True)

    def empty_hosts(self, hosts: Mask) -> None:
        """Makes spread and affinity ignore the instances on these hosts, as they will leave."""
        self._set(self._ledger.table, "emptying", hosts)

    def lose_hosts(self, hosts: Mask) -> None:
        """Marks these hosts as lost. Quotas are ignored too, since they never limit a repair."""
        table = self._ledger.table
        self._set(table, "lost", table.lost | hosts)
        self.empty_hosts(table.emptying | hosts)
        self.restrict(~hosts)
        self.ignore_quotas()

    def hold_standby_room_for(self, primary: str) -> None:
        """Holds room only for the standbys whose primaries are on this host.

        If that host is lost, its instances may use the room that is held for other standbys.
        """
        standbys = self._ledger.standbys
        self._log(standbys.hold_only_for, standbys.lost_primary)
        standbys.hold_only_for(primary)

    def _set(self, owner: object, attribute: str, value: object) -> None:
        self._log(setattr, owner, attribute, getattr(owner, attribute))
        setattr(owner, attribute, value)

    def _log(self, undo: Callable[..., object], *arguments: object) -> None:
        self._undo_log.append(partial(undo, *arguments))
        self._placed = None


def _remove_placed(ledger: Ledger, placed: list[Assignment]) -> None:
    ledger.count(placed, -1)
    if ledger.quotas.is_needed:
        for assignment in placed:
            ledger.quotas.end_trial(assignment)
