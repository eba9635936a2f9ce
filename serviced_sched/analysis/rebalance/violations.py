"""What is wrong with where an instance is. The rules are asked whether they would put it there."""

from collections import Counter
from typing import NamedTuple

import msgspec
import numpy as np
from msgspec.structs import replace

from serviced_sched.analysis.rebalance import costs as work
from serviced_sched.model.assignment import Assignment
from serviced_sched.model.service import BY_HOST, PER_HOST, Service
from serviced_sched.placement.feasibility import strategy_of
from serviced_sched.placement.ledger import Ledger
from serviced_sched.placement.rules.affinity import AffinityRule, AffinityTerm, AntiAffinityRule
from serviced_sched.placement.rules.capacity import MaxPerHostRule
from serviced_sched.placement.rules.eligibility import (
    BurstRule,
    CordonRule,
    ReachableRule,
    RequiresRule,
    RuntimeUpRule,
)
from serviced_sched.placement.rules.interface import Preference
from serviced_sched.placement.rules.network import NetworkUpRule
from serviced_sched.placement.rules.spread import SpreadRule
from serviced_sched.placement.table import Mask, Vector

KEPT_APART = "require-separate"
BEST_APART = "prefer-separate"
_FOR_NEW_WORK = (ReachableRule, CordonRule, RuntimeUpRule, NetworkUpRule)  # they evict nothing


class Violations(NamedTuple):
    broken: tuple[str, ...] = ()  # the names of rules
    unmet: tuple[tuple[str, int], ...] = ()  # preferences, with how far each is from the best


class ViolationChecker:
    def __init__(self, ledger: Ledger, usable: Mask) -> None:
        self._ledger, self._usable = ledger, usable
        self._rules = [rule for rule in ledger.rules if not isinstance(rule, _FOR_NEW_WORK)]
        self._bonds = ledger.rule(AffinityRule), ledger.rule(AntiAffinityRule)
        self._spread, self._requires = ledger.rule(SpreadRule), ledger.rule(RequiresRule)
        # What these say of an instance is the same whatever unrelated services do beside it.
        aloof = *self._bonds, self._spread, self._requires, ledger.rule(MaxPerHostRule)
        self._aloof = {KEPT_APART, *(r.name for r in self._rules if r.defines_scope or r in aloof)}
        self._scopes: dict[str, Mask] = {}
        self._related: dict[str, tuple[str, ...]] = {}
        self._kinds: dict[str, object] = {}

    def strategy(self, service: Service) -> str:
        return "" if service.instances == PER_HOST else strategy_of(self._ledger, service)

    def price(self, service: Service) -> int:
        """The work of one question about it."""
        ties = len(service.spread) + len(self.related(service))
        hard = sum(level.max_skew is not None for level in service.spread)
        extra = work.HARD_LEVEL * hard + work.AFFINITY * len(service.affinity)
        return work.QUESTION + work.TIE * ties + extra

    def turns_on_neighbours(self, faults: Violations) -> bool:
        return not self._aloof.issuperset(faults.broken)

    def faults(self, assignment: Assignment) -> Violations:
        ledger, row = self._ledger, self._ledger.table.row[assignment.host]
        service = ledger.for_slot(ledger.service(assignment.service), assignment.index)
        with ledger.without([assignment]):
            broken = [
                rule.name
                for rule in self._rules
                if (room := rule.room(service)) is not None and not room[row]
                # A condition on usage is for the moment of placing: the instance itself changes it.
                if rule is not self._requires or rule.is_steady(service)
            ]
            if self.strategy(service) == KEPT_APART and ledger.siblings(service)[row]:
                broken.append(KEPT_APART)
            return Violations(tuple(broken), self._unmet(service, row))

    def crowding(self, service: Service) -> Violations:
        """Of a whole service: for each instance, the siblings that it need not be beside."""
        if self.strategy(service) != BEST_APART or not (scope := self._scope(service)).any():
            return Violations()
        counts = self._ledger.standing(service.key)
        excess = int((counts * np.maximum(counts - 1 - counts[scope].min(), 0)).sum())
        return Violations(unmet=((BEST_APART, excess),) * bool(excess))

    def wishes(self, service: Service) -> list[Preference]:
        """The weightiest first. Those that turn on free room only guide a first placement."""
        found = []
        for rule in self._ledger.preferring:
            if isinstance(rule, BurstRule):
                costs = [self._ledger.table.burst * 1 for _ in rule.preferences(service)]
            elif isinstance(rule, AffinityRule):
                costs = [rule.unmet(service)] if self.related(service) else []
            else:
                costs = [cost for _, cost in rule.preferences(service)]
            found += [Preference(rule.name, cost) for cost in costs if cost.any()]
        return found

    def no_worse(self, service: Service, row: int) -> Mask:
        """The hosts that suit its wishes as well as this one. Ask without the instance."""
        better, equal = np.zeros_like(self._usable), np.ones_like(self._usable)
        for _, cost in self.wishes(service):
            better |= equal & (cost < cost[row])
            equal &= cost == cost[row]
        crowd = self.crowd(service)
        suits: Mask = (better | equal) & (crowd <= crowd[row])
        return suits

    def minds_company(self, service: Service) -> bool:
        return self.strategy(service) in (BEST_APART, KEPT_APART)

    def crowd(self, service: Service) -> Vector:
        """The siblings on each host, for a service that minds them."""
        minds = self.minds_company(service)
        return self._ledger.standing(service.key) if minds else self._ledger.table.zeros()

    def related(self, service: Service) -> tuple[str, ...]:
        """The services whose faults, on any host, may change when this one moves."""
        if service.key not in self._related:
            bonds = self._bonds_of(service)
            keys = {key for bond in bonds for key in (bond.owner, *bond.targets)}
            if keys or not all(rule.is_steady(service) for rule in self._rules):
                keys.add(service.key)
            self._related[service.key] = tuple(sorted(keys))
        return self._related[service.key]

    def kind(self, assignment: Assignment) -> object:
        """Copies of one kind on one host get the same answers, so only one need be asked about."""
        service = self._ledger.service(assignment.service)
        if self._ledger.volumes.may_have_data(service) or service.task.devices:
            return assignment
        if assignment.service not in self._kinds:
            alone = len(self._ledger.assignments_of(service.key)) == 1 and not self.related(service)
            nameless = replace(service, name="", order=0)
            self._kinds[assignment.service] = (
                msgspec.msgpack.encode(nameless) if alone else service.key
            )
        return self._kinds[assignment.service]

    def likeness(self, service: Service) -> list[object] | None:
        """For each host, all that the service's spread and affinities go by, if nothing else ties
        it to other hosts."""
        ledger, table, known = self._ledger, self._ledger.table, (*self._bonds, self._spread)
        if not all(rule in known or rule.is_steady(service) for rule in self._rules):
            return None
        ordinary = self._scope(service) & ~table.burst
        columns: list[Vector | Mask] = [np.where(ordinary, -1, np.arange(len(table)))]
        if bonds := self._bonds_of(service):
            columns += (table.domains(b.term.per).codes for b in bonds if b.term.per != BY_HOST)
            for key in self.related(service):
                columns += ledger.present(key), ledger.standing(key)
        if service.spread:
            level = self._spread.levels(service)[-1]
            counts = self._spread.preferences(service)[-1].cost
            columns += level.group if bonds else level.parent, level.labelled, counts
        columns.append(self.crowd(service))
        return list(zip(*(column.tolist() for column in columns), strict=True))

    def _bonds_of(self, service: Service) -> list[AffinityTerm]:
        return [
            b for rule in self._bonds for b in (*rule.declared(service), *rule.named_by(service))
        ]

    def _unmet(self, service: Service, row: int) -> tuple[tuple[str, int], ...]:
        """Each wish is compared only among the hosts that are alike in the weightier ones."""
        if not (wishes := self.wishes(service)):
            return ()
        alike, unmet = self._scope(service).copy(), Counter[str]()
        alike[row] = True
        for name, cost in wishes:
            unmet[name] += int(cost[row] - cost[alike].min())
            alike &= cost == cost[row]
        return tuple((+unmet).items())

    def _scope(self, service: Service) -> Mask:
        if service.key not in self._scopes:
            self._scopes[service.key] = self._ledger.scope(service) & self._usable
        return self._scopes[service.key]
