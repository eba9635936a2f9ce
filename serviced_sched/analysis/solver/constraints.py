"""Turns each placement rule into constraints of the integer program.

A rule checks one instance at a time, but its formulation here is a condition on the final counts.
Every result that the rules allow, in any order of placing, meets these conditions. So a bound that
the solver proves is also true for the rules.

The table at the end of this file gives the formulation of each rule.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import numpy as np

from serviced_sched.analysis.solver.devices import DeviceChoice
from serviced_sched.analysis.solver.integer_program import Terms, sum_of
from serviced_sched.analysis.solver.problem import Problem
from serviced_sched.model.network import SUBNET_SLOTS, Group
from serviced_sched.model.ports import ALL_ADDRESSES, claimed_ports
from serviced_sched.model.service import Service
from serviced_sched.placement.ledger import Ledger
from serviced_sched.placement.rules.affinity import AffinityRule, AffinityTerm, AntiAffinityRule
from serviced_sched.placement.rules.capacity import (
    CpuRule,
    InstanceCeilingRule,
    MaxPerHostRule,
    MemoryRule,
)
from serviced_sched.placement.rules.devices import DeviceRule
from serviced_sched.placement.rules.grants import QuotaRule
from serviced_sched.placement.rules.interface import Rule
from serviced_sched.placement.rules.named_resources import NamedResourceRule
from serviced_sched.placement.rules.network import AddressRule
from serviced_sched.placement.rules.ports import PortRule
from serviced_sched.placement.rules.spread import Level, SpreadRule
from serviced_sched.placement.rules.storage import StorageRule, filter_datastores
from serviced_sched.placement.rules.volumes import VolumeRule
from serviced_sched.placement.table import Vector, per_domain
from serviced_sched.placement.usage.quotas import cost_of


@dataclass
class Constraints:
    """The parts of the formulations that the objectives and the final answer need."""

    devices: DeviceChoice | None = None
    unmet: Terms = field(default_factory=list)  # Counts the soft affinities that are not met.


def add_constraints(problem: Problem) -> Constraints:
    """Adds the formulation of every rule in the ledger to the program."""
    present, result = set(map(type, problem.ledger.rules)), Constraints()
    for formulate in dict.fromkeys(each for rule, each in _FORMULATIONS.items() if rule in present):
        match formulate and formulate(problem):
            case DeviceChoice() as devices:
                result.devices = devices
            case _Affinities() as affinities:
                result.unmet = affinities.unmet
    return result


def why_not_formulated(ledger: Ledger, service: Service) -> str:
    """Names a rule that limits the service but has no formulation. Empty if there is none."""
    for rule in ledger.complex_rules:
        if type(rule) not in _FORMULATIONS and rule.locality(service) != "fixed":
            return f"the solver has no formulation of rule {rule.name}"
    return ""


def find_spread_groups(problem: Problem, service: Service) -> list[Vector]:
    """Returns each host's group at each level of the service's spread."""
    return [level.group for level in problem.ledger.rule(SpreadRule).levels(service)]


def _limit_hosts(problem: Problem) -> None:
    """Limits the CPU, the memory, the number of instances and the ports on each host."""
    table, program, ports = problem.table, problem.program, problem.ledger.rule(PortRule)
    free = {"cpu": table.free_cpu, "memory": table.free_memory}
    for row, entries in problem.on_host.items():
        for resource, left in free.items():
            sizes = {column: getattr(batch.service, resource) for batch, column in entries}
            oversubscribing = [column for batch, column in entries if batch.service.oversubscribe]
            room = int(left[row]) - sum(sizes.pop(c) * problem.ordinary[c] for c in oversubscribing)
            # Services that oversubscribe may overfill a host only as far as in the ordinary plan.
            ordinary = (
                sum(size * problem.ordinary[c] for c, size in sizes.items())
                if oversubscribing
                else 0
            )
            program.add_capacity(sizes, max(room, ordinary))
        ceiling = table.pools[table.hosts[row].pool].max_instances_per_host
        program.add_capacity(
            {column: 1 for _, column in entries}, ceiling - int(table.instances[row])
        )
        # The keys are (port, address).
        holders: dict[tuple[str, str], dict[int, int]] = defaultdict(dict)
        for batch, column in entries:
            for held in claimed_ports(ports.claim(batch.request, row)):
                holders[held][column] = 1
        for (port, _), columns in holders.items():
            program.add_capacity(columns | holders.get((port, ALL_ADDRESSES), {}), 1)


def _limit_named_resources(problem: Problem) -> None:
    # The keys are the resource's name, and then the host's row.
    amounts: dict[str, dict[int, dict[int, int]]] = defaultdict(lambda: defaultdict(dict))
    for key, service in problem.services.items():
        for name, amount in service.resources.items():
            for row, column in problem.columns_of(key):
                amounts[name][row][column] = amount
    for name, by_row in amounts.items():
        free = problem.ledger.named_resources.free(name).tolist()
        for row, wanted in by_row.items():
            problem.program.add_capacity(wanted, free[row])


def _limit_services(problem: Problem) -> None:
    """Enforces gangs, separation and `max_per_host`, which cover all of a service's batches."""
    ledger, program = problem.ledger, problem.program
    for key, service in problem.services.items():
        if service.gang:
            all_or_none = (program.add_column(1), -problem.wanted[key])
            program.add_row(
                [*sum_of(column for _, column in problem.columns_of(key)), all_or_none], 0, 0
            )
        separate = ledger.traits(service).separation == "require"
        if most := 1 if separate else service.max_per_host:
            for row, columns in problem.group_columns([key], np.arange(len(problem.table))).items():
                left = most - int(ledger.siblings(service)[row])
                program.add_capacity(dict.fromkeys(columns, 1), left)


def _limit_datastores(problem: Problem) -> None:
    usage, program = problem.ledger.disks, problem.program
    # The keys are (datastore, host row).
    sizes: dict[tuple[str, int], dict[int, int]] = defaultdict(dict)
    for batch, columns in zip(problem.batches, problem.columns, strict=True):
        for volume in batch.service.sized_volumes:
            if volume.source in batch.request.disks:
                continue
            granted = [
                s for s in usage.datastores.values() if usage.is_granted(s, batch.service.app)
            ]
            stores = filter_datastores(granted, volume)
            for row, column in columns.items():
                disks = []
                for store in (store for store in stores if usage.hosts_with(store)[row]):
                    disks.append(program.add_column(program.upper[column]))
                    sizes[store.name, 0 if store.shared else row][disks[-1]] = volume.size
                program.add_row([*sum_of(disks), (column, -1)], 0, 0)
    for (name, row), wanted in sizes.items():
        program.add_capacity(wanted, int(usage.free(usage.datastores[name])[row]))


def _limit_quotas(problem: Problem) -> None:
    """Enforces quotas. A batch is charged only for slots that its quota does not count yet."""
    usage, program = problem.ledger.quotas, problem.program
    # The keys are (app, resource).
    costs: dict[tuple[str, str], dict[int, int]] = defaultdict(dict)
    for batch, columns in zip(problem.batches, problem.columns, strict=True):
        service = batch.service
        if columns and (limits := usage.limits(service.app)):
            already_counted = sum(usage.has_slot(service.key, index) for index in batch.slots)
            new = program.add_column(len(batch.slots) - already_counted)
            program.add_row([*sum_of(columns.values()), (new, -1)], already_counted)
            for resource in limits:
                costs[service.app, resource][new] = cost_of(service)[resource]
    for (app, resource), wanted in costs.items():
        program.add_capacity(
            wanted, max(usage.limits(app)[resource] - usage.used[app][resource], 0)
        )


def _limit_addresses(problem: Problem) -> None:
    """Limits new subnets, which a group needs once it has used its free addresses on a host."""
    usage, program = problem.ledger.subnets, problem.program
    if usage.has_spare(problem.wanted.total()):
        return
    members: dict[Group, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    for batch, columns in zip(problem.batches, problem.columns, strict=True):
        service = batch.service
        if not service.task.needs_address:
            continue
        for row, column in columns.items():
            if usage.networked[row]:
                members[service.task.group(service.app, service.name)][row].append(column)
    new_subnets, ordinary_subnets = [], 0
    for group, by_row in members.items():
        slots = usage.demand.free_slots(group).tolist()
        for row, host_columns in by_row.items():
            new_subnets.append(
                program.add_column(-(-int(program.max_sum(host_columns)) // SUBNET_SLOTS))
            )
            program.add_row([*sum_of(host_columns), (new_subnets[-1], -SUBNET_SLOTS)], slots[row])
            ordinary = sum(problem.ordinary[column] for column in host_columns)
            ordinary_subnets += max(-((slots[row] - ordinary) // SUBNET_SLOTS), 0)
    # The ordinary plan takes several steps, and may use a subnet that an earlier one freed.
    program.add_capacity(
        dict.fromkeys(new_subnets, 1), max(usage.demand.free_subnets, ordinary_subnets)
    )


class _Affinities:
    """Adds the constraints for affinity and anti-affinity.

    A domain is a host, or all the hosts that share the value of a term's label. Code 0 stands for
    the hosts that lack the label.
    """

    def __init__(self, problem: Problem) -> None:
        self.unmet: Terms = []  # Counts the soft affinities that are not met.
        self._problem, self._program = problem, problem.program
        self._affinity = problem.ledger.rule(AffinityRule)
        self._first_domains: dict[tuple[str, frozenset[str]], dict[int, int]] = {}
        anti = problem.ledger.rule(AntiAffinityRule)
        for key, service in problem.services.items():
            for cost in anti.unmet_counts(service):
                self.unmet += (
                    (c, int(cost[row])) for row, c in problem.columns_of(key) if cost[row]
                )
            for affinity in anti.declared_terms(service):
                self._keep_apart(affinity)
            for affinity in self._affinity.declared_terms(service):
                self._join(service, affinity)
            for affinity in self._affinity.terms_naming(service):
                self._return_to_followers(service, affinity)

    def _require(self, affinity: AffinityTerm, terms: Terms, allowed: float) -> None:
        """Limits the sum of the terms to `allowed`. A soft affinity only counts the excess."""
        if affinity.term.soft:
            self.unmet.append((self._program.add_excess(terms, allowed), 1))
        else:
            self._program.add_row(terms, allowed)

    def _columns_by_domain(
        self, affinity: AffinityTerm, keys: Iterable[str]
    ) -> dict[int, list[int]]:
        return self._problem.group_columns(
            keys, self._problem.table.domains(affinity.term.per).codes
        )

    def _count_by_domain(self, affinity: AffinityTerm, keys: Iterable[str]) -> Vector:
        table = self._problem.table
        counts = sum(map(self._problem.ledger.staying_counts, keys), table.zeros())
        return per_domain(table.domains(affinity.term.per), counts)

    def _keep_apart(self, affinity: AffinityTerm) -> None:
        rivals = self._columns_by_domain(
            affinity, (key for key in affinity.targets if key != affinity.owner)
        )
        for code, own_columns in self._columns_by_domain(affinity, [affinity.owner]).items():
            if code and affinity.owner in affinity.targets:
                self._require(affinity, sum_of(own_columns), 1)
            if code and code in rivals:
                most = self._program.max_sum(rivals[code])
                self._require(
                    affinity,
                    [*sum_of(rivals[code]), (self._program.add_indicator(own_columns), most)],
                    most,
                )

    def _join(self, service: Service, affinity: AffinityTerm) -> None:
        """Allows the service only in domains that have, or will get, a service that it names."""
        members = frozenset((service.key, *affinity.targets))
        may_go_first = service.key in affinity.targets or any(
            other.owner in affinity.targets for other in self._affinity.terms_naming(service)
        )
        existing = self._count_by_domain(affinity, members if may_go_first else affinity.targets)
        leaders = (
            k for k in affinity.targets if k != service.key and not self._is_in_cycle(k, affinity)
        )
        target_columns = self._columns_by_domain(affinity, leaders)
        first_domain = (
            self._choose_first_domain(affinity, members)
            if may_go_first and not existing.any()
            else {}
        )
        for code, own_columns in self._columns_by_domain(affinity, [service.key]).items():
            if not code:
                self._require(affinity, sum_of(own_columns), 0)
            elif not existing[code]:
                reasons = [
                    *target_columns.get(code, ()),
                    *([first_domain[code]] if first_domain else ()),
                ]
                self._require(
                    affinity,
                    sum_of(own_columns) + sum_of(reasons, -self._program.max_sum(own_columns)),
                    0,
                )

    def _is_in_cycle(self, key: str, affinity: AffinityTerm) -> bool:
        """Whether service `key` has a matching affinity back to the owner of this term.

        Services in such a cycle cannot be each other's reason to enter a new domain.
        """
        return any(
            (back.term.per, back.term.soft) == (affinity.term.per, affinity.term.soft)
            and affinity.owner in back.targets
            and {key, *back.targets} == {affinity.owner, *affinity.targets}
            for back in self._affinity.declared_terms(self._problem.ledger.service(key))
        )

    def _choose_first_domain(
        self, affinity: AffinityTerm, members: frozenset[str]
    ) -> dict[int, int]:
        """Returns a column for each domain, to choose where a cycle of affinities starts."""
        key = affinity.term.per, members
        if key not in self._first_domains:
            codes = self._columns_by_domain(affinity, sorted(members))
            self._first_domains[key] = {code: self._program.add_column(1) for code in codes}
            self._program.add_row(sum_of(self._first_domains[key].values()), 1)
        return self._first_domains[key]

    def _has_unplaced_partners(self, service: Service) -> bool:
        """Whether the service's hard terms name another service that is also being placed."""
        rivals = self._problem.ledger.rule(AntiAffinityRule).avoided_services(service)
        named = {key for each in rivals if each.is_hard for key in each.keys}
        named.update(self._affinity.services_to_join(service, only_hard=True))
        return not (named - {service.key}).isdisjoint(self._problem.services)

    def _return_to_followers(self, service: Service, affinity: AffinityTerm) -> None:
        """Sends the service first to the followers that were left without it.

        It may go elsewhere only if each such follower gets a service that this term names.
        """
        alone = (self._count_by_domain(affinity, [affinity.owner]) > 0) & (
            self._count_by_domain(affinity, affinity.targets) == 0
        )
        alone[0] = False
        domains = self._problem.table.domains(affinity.term.per)
        alone &= per_domain(domains, 1 * self._affinity.allowed_hosts(service)) > 0
        if self._has_unplaced_partners(service):
            # Those partners decide which followers it can still reach, so only the rules can tell.
            return
        own_columns = self._columns_by_domain(affinity, [service.key])
        elsewhere = [
            column for code in own_columns if not alone[code] for column in own_columns[code]
        ]
        if alone.any() and elsewhere:
            goes_elsewhere = self._program.add_indicator(elsewhere)
            target_columns = self._columns_by_domain(affinity, affinity.targets)
            for code in np.flatnonzero(alone).tolist():
                self._require(
                    affinity, [(goes_elsewhere, 1), *sum_of(target_columns.get(code, ()), -1)], 0
                )


def _limit_skew(problem: Problem) -> None:
    rule = problem.ledger.rule(SpreadRule)
    for service in problem.services.values():
        for level in rule.levels(service):
            if level.spread.max_skew is not None:
                _limit_level(problem, service, level, level.spread.max_skew)


def _limit_level(problem: Problem, service: Service, level: Level, skew: int) -> None:
    """Enforces `max_skew` at one level of a service's spread.

    A group that gains an instance must end within `skew` of the emptiest group of the same parent.
    """
    program, columns = problem.program, problem.group_columns([service.key], level.group)
    program.add_row(
        sum_of(c for row, c in problem.columns_of(service.key) if not level.labelled[row]), 0
    )
    existing = np.bincount(level.group, problem.ledger.staying_counts(service.key)).tolist()
    parents = dict(zip(level.group.tolist(), level.parent.tolist(), strict=True))
    least = {parent: program.add_column() for parent in sorted(set(parents.values()))}
    counted = problem.ledger.rule(SpreadRule).eligible_hosts(service) & level.labelled
    for group in np.unique(level.group[counted]).tolist():
        minus_gained = sum_of(columns.get(group, ()), -1)
        program.add_row([(least[parents[group]], 1), *minus_gained], existing[group])
    for group, gained in columns.items():
        terms = [*sum_of(gained), (least[parents[group]], -1)]
        # The group is already too full, which is allowed if the plan adds nothing to it.
        if existing[group] > skew:
            program.add_row([*terms, (program.add_indicator(gained), existing[group] - skew)], 0)
        else:
            program.add_row(terms, skew - existing[group])


# The formulations are added in this order. A rule whose locality is "fixed" needs no entry, because
# `Problem` gives a batch no column on a host without room. If any other rule has no entry, the
# services that it limits stay as in the ordinary plan.
_FORMULATIONS: dict[type[Rule], Callable[[Problem], object] | None] = {
    MemoryRule: _limit_hosts,
    CpuRule: _limit_hosts,
    InstanceCeilingRule: _limit_hosts,
    PortRule: _limit_hosts,
    NamedResourceRule: _limit_named_resources,
    MaxPerHostRule: _limit_services,
    StorageRule: _limit_datastores,
    QuotaRule: _limit_quotas,
    AddressRule: _limit_addresses,
    SpreadRule: _limit_skew,
    DeviceRule: DeviceChoice,
    AffinityRule: _Affinities,
    AntiAffinityRule: _Affinities,
    VolumeRule: None,  # Data that is not shared only excludes hosts, and those hosts get no column.
}
