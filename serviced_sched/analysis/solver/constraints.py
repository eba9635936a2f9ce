"""The solver's formulation of each rule, and the table that finds it.

The rules judge one instance at a time, and these are conditions on the final counts. Whatever some
order can reach meets them, so a bound on the program is a bound on the rules.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from serviced_sched.analysis.solver.milp import Terms, Values, ones
from serviced_sched.analysis.solver.problem import Problem
from serviced_sched.model.devices import WHOLE, DeviceRequest, device_claim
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
from serviced_sched.placement.rules.network import AddressRule
from serviced_sched.placement.rules.ports import PortRule
from serviced_sched.placement.rules.spread import Level, SpreadRule
from serviced_sched.placement.rules.storage import StorageRule, filter_datastores
from serviced_sched.placement.rules.volumes import VolumeRule
from serviced_sched.placement.table import Vector, per_domain
from serviced_sched.placement.usage.quotas import cost_of


@dataclass
class Constraints:
    """What the objectives and the answer need from the formulations."""

    devices: "CardChoice | None" = None
    unmet: Terms = field(default_factory=list)  # counts the soft terms that are gone against


def constrain(problem: Problem) -> Constraints:
    """Adds the formulation of every rule in the ledger to the program."""
    present, result = set(map(type, problem.ledger.rules)), Constraints()
    for formulate in dict.fromkeys(each for rule, each in _FORMULATIONS.items() if rule in present):
        match formulate and formulate(problem):
            case CardChoice() as devices:
                result.devices = devices
            case _Affinities() as affinities:
                result.unmet = affinities.unmet
    return result


def why_not_formulated(ledger: Ledger, service: Service) -> str:
    """Names a rule that limits the service and that the program lacks; empty if there is none."""
    for rule in ledger.complex_rules:
        if type(rule) not in _FORMULATIONS and rule.locality(service) != "fixed":
            return f"the solver has no formulation of rule {rule.name}"
    return ""


def spread_groups(problem: Problem, service: Service) -> list[Vector]:
    """Returns each host's group at each level of the service's spread."""
    return [level.group for level in problem.ledger.rule(SpreadRule).levels(service)]


def _limit_hosts(problem: Problem) -> None:
    table, program, ports = problem.table, problem.program, problem.ledger.rule(PortRule)
    free = {"cpu": table.free_cpu, "memory": table.free_memory}
    for row, entries in problem.on_host.items():
        for resource, left in free.items():
            sizes = {column: getattr(batch.service, resource) for batch, column in entries}
            over = [column for batch, column in entries if batch.service.oversubscribe]
            room = int(left[row]) - sum(sizes.pop(c) * problem.ordinary[c] for c in over)
            # Oversubscribers overfill a host no further than the ordinary plan lets them.
            usual = sum(size * problem.ordinary[c] for c, size in sizes.items()) if over else 0
            program.capacity(sizes, max(room, usual))
        ceiling = table.pools[table.hosts[row].pool].max_instances_per_host
        program.capacity({column: 1 for _, column in entries}, ceiling - int(table.instances[row]))
        holders: dict[tuple[str, str], dict[int, int]] = defaultdict(dict)  # by port and address
        for batch, column in entries:
            for held in claimed_ports(ports.claim(batch.request, row)):
                holders[held][column] = 1
        for (port, _), columns in holders.items():
            program.capacity(columns | holders.get((port, ALL_ADDRESSES), {}), 1)


def _limit_services(problem: Problem) -> None:
    """Gangs, separation and `max_per_host`, which span a service's batches."""
    ledger, program = problem.ledger, problem.program
    for key, service in problem.services.items():
        if service.gang:
            whole = (program.column(1), -problem.wanted[key])
            program.row([*ones(column for _, column in problem.of(key)), whole], 0, 0)
        separate = ledger.traits(service).separation == "require"
        if most := 1 if separate else service.max_per_host:
            for row, columns in problem.grouped([key], np.arange(len(problem.table))).items():
                left = most - int(ledger.siblings(service)[row])
                program.capacity(dict.fromkeys(columns, 1), left)


def _limit_datastores(problem: Problem) -> None:
    book, program = problem.ledger.disks, problem.program
    sizes: dict[tuple[str, int], dict[int, int]] = defaultdict(dict)  # by datastore and row
    for batch, columns in zip(problem.batches, problem.columns, strict=True):
        for volume in batch.service.sized_volumes:
            if volume.source in batch.request.disks:
                continue
            granted = [s for s in book.datastores.values() if book.is_granted(s, batch.service.app)]
            stores = filter_datastores(granted, volume)
            for row, column in columns.items():
                disks = []
                for store in (store for store in stores if book.hosts_with(store)[row]):
                    disks.append(program.column(program.upper[column]))
                    sizes[store.name, 0 if store.shared else row][disks[-1]] = volume.size
                program.row([*ones(disks), (column, -1)], 0, 0)
    for (name, row), wanted in sizes.items():
        program.capacity(wanted, int(book.free(book.datastores[name])[row]))


def _limit_quotas(problem: Problem) -> None:
    """A batch is charged for what it places beyond the slots that are counted already."""
    book, program = problem.ledger.quotas, problem.program
    costs: dict[tuple[str, str], dict[int, int]] = defaultdict(dict)  # by app and resource
    for batch, columns in zip(problem.batches, problem.columns, strict=True):
        service = batch.service
        if columns and (limits := book.limits(service.app)):
            owed = sum(book.has_slot(service.key, index) for index in batch.slots)
            new = program.column(len(batch.slots) - owed)
            program.row([*ones(columns.values()), (new, -1)], owed)
            for resource in limits:
                costs[service.app, resource][new] = cost_of(service)[resource]
    for (app, resource), wanted in costs.items():
        program.capacity(wanted, max(book.limits(app)[resource] - book.used[app][resource], 0))


def _limit_addresses(problem: Problem) -> None:
    """Each group fills the free slots that it has on a host, and then needs new subnets."""
    book, program = problem.ledger.subnets, problem.program
    if book.has_spare(problem.wanted.total()):
        return
    members: dict[Group, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    for batch, columns in zip(problem.batches, problem.columns, strict=True):
        service = batch.service
        for row, column in columns.items() if service.task.needs_address else ():
            if book.networked[row]:
                members[service.task.group(service.app, service.name)][row].append(column)
    opened, kept = [], 0
    for group, by_row in members.items():
        slots = book.demand.free_slots(group).tolist()
        for row, own in by_row.items():
            opened.append(program.column(-(-int(program.most(own)) // SUBNET_SLOTS)))
            program.row([*ones(own), (opened[-1], -SUBNET_SLOTS)], slots[row])
            usual = sum(problem.ordinary[column] for column in own)
            kept += max(-((slots[row] - usual) // SUBNET_SLOTS), 0)
    # The ordinary plan takes several steps, and may use a subnet that an earlier one freed.
    program.capacity(dict.fromkeys(opened, 1), max(book.demand.free_subnets, kept))


class _Affinities:
    """Affinity and anti-affinity."""

    def __init__(self, problem: Problem) -> None:
        self.unmet: Terms = []  # counts the soft terms that are gone against
        self._problem, self._program = problem, problem.program
        self._affinity = problem.ledger.rule(AffinityRule)
        self._foundings: dict[tuple[str, frozenset[str]], dict[int, int]] = {}
        anti = problem.ledger.rule(AntiAffinityRule)
        for key, service in problem.services.items():
            for cost in anti.unmet_counts(service):
                self.unmet += ((c, int(cost[row])) for row, c in problem.of(key) if cost[row])
            for bond in anti.declared_terms(service):
                self._keep_apart(bond)
            for bond in self._affinity.declared_terms(service):
                self._join(service, bond)
            for bond in self._affinity.terms_naming(service):
                self._return_to(service, bond)

    def _demand(self, bond: AffinityTerm, terms: Terms, allowed: float) -> None:
        if bond.term.soft:
            self.unmet.append((self._program.excess(terms, allowed), 1))
        else:
            self._program.row(terms, allowed)

    def _columns(self, bond: AffinityTerm, keys: Iterable[str]) -> dict[int, list[int]]:
        return self._problem.grouped(keys, self._problem.table.domains(bond.term.per).codes)

    def _standing(self, bond: AffinityTerm, keys: Iterable[str]) -> Vector:
        table = self._problem.table
        counts = sum(map(self._problem.ledger.staying_counts, keys), table.zeros())
        return per_domain(table.domains(bond.term.per), counts)

    def _keep_apart(self, bond: AffinityTerm) -> None:
        rivals = self._columns(bond, (key for key in bond.targets if key != bond.owner))
        for code, own in self._columns(bond, [bond.owner]).items():
            if code and bond.owner in bond.targets:
                self._demand(bond, ones(own), 1)
            if code and code in rivals:
                most = self._program.most(rivals[code])
                self._demand(bond, [*ones(rivals[code]), (self._program.switch(own), most)], most)

    def _join(self, service: Service, bond: AffinityTerm) -> None:
        members = frozenset((service.key, *bond.targets))
        founds = service.key in bond.targets or any(
            other.owner in bond.targets for other in self._affinity.terms_naming(service)
        )
        standing = self._standing(bond, members if founds else bond.targets)
        leaders = (k for k in bond.targets if k != service.key and not self._follows(k, bond))
        company = self._columns(bond, leaders)
        founding = self._founding(bond, members) if founds and not standing.any() else {}
        for code, own in self._columns(bond, [service.key]).items():
            if not code:
                self._demand(bond, ones(own), 0)
            elif not standing[code]:
                reasons = [*company.get(code, ()), *([founding[code]] if founding else ())]
                self._demand(bond, ones(own) + ones(reasons, -self._program.most(own)), 0)

    def _follows(self, key: str, bond: AffinityTerm) -> bool:
        """Members of a circle cannot be each other's reason to be somewhere new."""
        return any(
            (back.term.per, back.term.soft) == (bond.term.per, bond.term.soft)
            and bond.owner in back.targets
            and {key, *back.targets} == {bond.owner, *bond.targets}
            for back in self._affinity.declared_terms(self._problem.ledger.service(key))
        )

    def _founding(self, bond: AffinityTerm, members: frozenset[str]) -> dict[int, int]:
        """The one domain in which a circle begins."""
        key = bond.term.per, members
        if key not in self._foundings:
            codes = self._columns(bond, sorted(members))
            self._foundings[key] = {code: self._program.column(1) for code in codes}
            self._program.row(ones(self._foundings[key].values()), 1)
        return self._foundings[key]

    def _has_unplaced_partners(self, service: Service) -> bool:
        """Whether its own hard terms name another service that is being placed too."""
        rivals = self._problem.ledger.rule(AntiAffinityRule).avoided_services(service)
        named = {key for each in rivals if each.is_hard for key in each.keys}
        named.update(self._affinity.services_to_join(service, only_hard=True))
        return not (named - {service.key}).isdisjoint(self._problem.services)

    def _return_to(self, service: Service, bond: AffinityTerm) -> None:
        """It goes elsewhere only once every instance that was left alone has company."""
        alone = (self._standing(bond, [bond.owner]) > 0) & (self._standing(bond, bond.targets) == 0)
        alone[0] = False
        domains = self._problem.table.domains(bond.term.per)
        alone &= per_domain(domains, 1 * self._affinity.allowed_hosts(service)) > 0
        if self._has_unplaced_partners(service):
            return  # they decide which followers it can still reach, so only the rules can tell
        own = self._columns(bond, [service.key])
        elsewhere = [column for code in own if not alone[code] for column in own[code]]
        if alone.any() and elsewhere:
            strays, company = self._program.switch(elsewhere), self._columns(bond, bond.targets)
            for code in np.flatnonzero(alone).tolist():
                self._demand(bond, [(strays, 1), *ones(company.get(code, ()), -1)], 0)


def _limit_skew(problem: Problem) -> None:
    rule = problem.ledger.rule(SpreadRule)
    for service in problem.services.values():
        for level in rule.levels(service):
            if level.spread.max_skew is not None:
                _limit_level(problem, service, level, level.spread.max_skew)


def _limit_level(problem: Problem, service: Service, level: Level, skew: int) -> None:
    """A group that gains an instance ends within the skew of the emptiest beside it."""
    program, columns = problem.program, problem.grouped([service.key], level.group)
    program.row(ones(c for row, c in problem.of(service.key) if not level.labelled[row]), 0)
    standing = np.bincount(level.group, problem.ledger.staying_counts(service.key)).tolist()
    parents = dict(zip(level.group.tolist(), level.parent.tolist(), strict=True))
    least = {parent: program.column() for parent in sorted(set(parents.values()))}
    counted = problem.ledger.rule(SpreadRule).eligible_hosts(service) & level.labelled
    for group in np.unique(level.group[counted]).tolist():
        own = ones(columns.get(group, ()), -1)
        program.row([(least[parents[group]], 1), *own], standing[group])
    for group, gained in columns.items():
        terms = [*ones(gained), (least[parents[group]], -1)]
        if standing[group] > skew:  # it may be too full already, which is no fault of the plan
            program.row([*terms, (program.switch(gained), standing[group] - skew)], 0)
        else:
            program.row(terms, skew - standing[group])


class _Take(NamedTuple):
    column: int  # how many shares are taken
    cards: tuple[str, ...]  # of which: one card, or whole ones that are alike
    share: int
    shared: bool


class CardChoice:
    """Which device each instance takes. What is left of different devices does not add up."""

    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self._takes: dict[int, list[_Take]] = defaultdict(list)  # by the instances' column
        self._rows: dict[int, int] = {}
        for row, entries in problem.on_host.items():
            asked: dict[str, list[tuple[int, DeviceRequest]]] = defaultdict(list)
            for batch, column in entries:
                for request in batch.service.task.devices:
                    asked[request.kind].append((column, request))
                    self._rows[column] = row
            for kind, requests in asked.items():
                self._limit(row, kind, requests)

    def claims(self, values: Values) -> dict[int, list[tuple[str, ...]]]:
        """For each column, the device claims of each of its instances."""
        found, handed_out = {}, defaultdict[tuple[int, tuple[str, ...]], int](int)
        for column, takes in self._takes.items():
            claims: list[str] = []
            for take in takes:
                number, key = int(values[take.column]), (self._rows[column], take.cards)
                cards = take.cards * number if take.shared else take.cards[handed_out[key] :]
                handed_out[key] += number
                claims += (device_claim(card, take.share) for card in cards[:number])
            # Dealt in turn, so no instance gets one card twice.
            count = int(values[column])
            found[column] = [tuple(claims[turn::count]) for turn in range(count)]
        return found

    def _limit(self, row: int, kind: str, requests: list[tuple[int, DeviceRequest]]) -> None:
        program, cards = self._problem.program, self._problem.ledger.devices.of_kind(kind)
        devices, free = cards.devices[row], cards.free[row].tolist()
        shared = any(request.share < WHOLE for _, request in requests)
        # Telling whole cards of one model apart would only multiply equal solutions.
        lots: dict[str, list[int]] = defaultdict(list)
        for card, device in enumerate(devices):
            if shared or free[card] == WHOLE:
                lots[device.id if shared else device.model].append(card)
        sizes: dict[str, dict[int, int]] = defaultdict(dict)
        for column, request in requests:
            suits, taken = np.flatnonzero(cards.of_models(request.models)[row]), []
            needed = cards.needed(request, row)
            for name, lot in lots.items():
                if lot[0] in suits and free[lot[0]] >= request.share:
                    taken.append(program.column(len(lot) * free[lot[0]] // request.share))
                    sizes[name][taken[-1]] = request.share
                    ids = tuple(devices[card].id for card in lot)
                    self._takes[column].append(_Take(taken[-1], ids, request.share, shared))
                    if shared and needed > 1:
                        program.row([(taken[-1], 1), (column, -1)], 0)
            program.row([*ones(taken), (column, -needed)], 0, 0)
        for name, wanted in sizes.items():
            program.capacity(wanted, sum(free[card] for card in lots[name]))


# They are added in this order. A rule whose locality is fixed needs no entry, because `Problem`
# gives a batch no column on a host without room. Any other rule without an entry leaves its
# services as the ordinary plan has them.
_FORMULATIONS: dict[type[Rule], Callable[[Problem], object] | None] = {
    MemoryRule: _limit_hosts,
    CpuRule: _limit_hosts,
    InstanceCeilingRule: _limit_hosts,
    PortRule: _limit_hosts,
    MaxPerHostRule: _limit_services,
    StorageRule: _limit_datastores,
    QuotaRule: _limit_quotas,
    AddressRule: _limit_addresses,
    SpreadRule: _limit_skew,
    DeviceRule: CardChoice,
    AffinityRule: _Affinities,
    AntiAffinityRule: _Affinities,
    VolumeRule: None,  # data that is not shared only rules hosts out, which the columns do
}
