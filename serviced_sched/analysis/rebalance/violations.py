"""What is wrong with where an instance is. The rules are asked whether they would put it there."""

from collections import Counter
from typing import NamedTuple

import msgspec
import numpy as np
from msgspec.structs import replace

from serviced_sched.analysis.rebalance import costs
from serviced_sched.model.assignment import Assignment
from serviced_sched.model.service import PER_HOST, Service
from serviced_sched.placement.ledger import Ledger
from serviced_sched.placement.rules.interface import Preference, Rule
from serviced_sched.placement.strategies import StrategyTraits
from serviced_sched.placement.table import Mask, Vector

# The names of the score's terms for a strategy's `separation`, whatever the strategy is called.
KEPT_APART = "require-separate"
BEST_APART = "prefer-separate"
_NO_STRATEGY = StrategyTraits()


class Violations(NamedTuple):
    broken: tuple[str, ...] = ()  # the names of rules
    unmet: tuple[tuple[str, int], ...] = ()  # preferences, with how far each is from the best


class ViolationChecker:
    def __init__(self, ledger: Ledger, usable: Mask) -> None:
        self._ledger, self._usable = ledger, usable
        self._rules = [rule for rule in ledger.rules if rule.applies_to_running]
        self._aloof = {KEPT_APART, *(rule.name for rule in self._rules if rule.ignores_neighbours)}
        self._scopes: dict[str, Mask] = {}
        self._related: dict[str, tuple[str, ...]] = {}
        self._kinds: dict[str, object] = {}

    def traits(self, service: Service) -> StrategyTraits:
        return _NO_STRATEGY if service.instances == PER_HOST else self._ledger.traits(service)

    def price(self, service: Service) -> int:
        """The work of one question about it."""
        ties = len(service.spread) + len(self.related(service))
        hard = sum(level.max_skew is not None for level in service.spread)
        extra = costs.HARD_LEVEL * hard + costs.AFFINITY * len(service.affinity)
        return costs.QUESTION + costs.TIE * ties + extra

    def turns_on_neighbours(self, faults: Violations) -> bool:
        return not self._aloof.issuperset(faults.broken)

    def faults(self, assignment: Assignment) -> Violations:
        ledger, row = self._ledger, self._ledger.table.row[assignment.host]
        service = ledger.service(assignment.service)
        request = ledger.request(service, assignment.index)
        with ledger.trial() as trial:
            trial.remove([assignment])
            broken = [
                rule.name
                for rule in self._rules
                if (room := rule.room(request)) is not None and not room[row]
                if rule.can_be_broken(service)
            ]
            if self.traits(service).separation == "require" and ledger.siblings(service)[row]:
                broken.append(KEPT_APART)
            return Violations(tuple(broken), self._unmet(service, row))

    def crowding(self, service: Service) -> Violations:
        """Of a whole service: for each instance, the siblings that it need not be beside."""
        if self.traits(service).separation != "prefer" or not (scope := self._scope(service)).any():
            return Violations()
        counts = self._ledger.staying_counts(service.key)
        excess = int((counts * np.maximum(counts - 1 - counts[scope].min(), 0)).sum())
        return Violations(unmet=((BEST_APART, excess),) * bool(excess))

    def wishes(self, service: Service) -> list[Preference]:
        """The weightiest first. Those that turn on free room only guide a first placement."""
        return [
            Preference(rule.name, cost)
            for rule in self._ledger.rules_with(Rule.preferences)
            for cost in rule.running_costs(service)
            if cost.any()
        ]

    def no_worse(self, service: Service, row: int) -> Mask:
        """The hosts that suit its wishes as well as this one. Ask without the instance."""
        better, equal = np.zeros_like(self._usable), np.ones_like(self._usable)
        for _, cost, _ in self.wishes(service):
            better |= equal & (cost < cost[row])
            equal &= cost == cost[row]
        crowd = self.crowd(service)
        suits: Mask = (better | equal) & (crowd <= crowd[row])
        return suits

    def minds_company(self, service: Service) -> bool:
        return self.traits(service).separation != "none"

    def crowd(self, service: Service) -> Vector:
        """The siblings on each host, for a service that minds them."""
        minds = self.minds_company(service)
        return self._ledger.staying_counts(service.key) if minds else self._ledger.table.zeros()

    def related(self, service: Service) -> tuple[str, ...]:
        """The services whose faults, on any host, may change when this one moves."""
        if service.key not in self._related:
            keys = self._related_by_rules(service)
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
                (msgspec.msgpack.encode(nameless), self._ledger.requirements(service))
                if alone
                else service.key
            )
        return self._kinds[assignment.service]

    def likeness(self, service: Service) -> list[object] | None:
        """Returns for each host all that the rules go by, or None if some rule cannot say."""
        ledger, table = self._ledger, self._ledger.table
        is_related = bool(self._related_by_rules(service))
        ordinary = self._scope(service) & ~table.burst
        columns: list[Vector | Mask] = [np.where(ordinary, -1, np.arange(len(table)))]
        for rule in ledger.complex_rules:
            if (signature := rule.host_signature(service, is_related=is_related)) is None:
                return None
            columns += signature
        if is_related:
            for key in self.related(service):
                columns += ledger.present_counts(key), ledger.staying_counts(key)
        columns.append(self.crowd(service))
        return list(zip(*(column.tolist() for column in columns), strict=True))

    def _related_by_rules(self, service: Service) -> set[str]:
        return {key for rule in self._ledger.complex_rules for key in rule.related(service)}

    def _unmet(self, service: Service, row: int) -> tuple[tuple[str, int], ...]:
        """Each wish is compared only among the hosts that are alike in the weightier ones."""
        if not (wishes := self.wishes(service)):
            return ()
        alike, unmet = self._scope(service).copy(), Counter[str]()
        alike[row] = True
        for name, cost, _ in wishes:
            unmet[name] += int(cost[row] - cost[alike].min())
            alike &= cost == cost[row]
        return tuple((+unmet).items())

    def _scope(self, service: Service) -> Mask:
        if service.key not in self._scopes:
            self._scopes[service.key] = self._ledger.scope(service) & self._usable
        return self._scopes[service.key]
