"""Finds the rules that a running instance breaks, and the preferences that it does not meet.

The checker takes the instance out of the ledger, and asks the rules whether they would put it back
on the same host.
"""

from collections import Counter
from typing import NamedTuple

import msgspec
import numpy as np
from msgspec.structs import replace

from serviced_sched.analysis.rebalance import work_units
from serviced_sched.model.assignment import Assignment
from serviced_sched.model.service import PER_HOST, Service
from serviced_sched.placement.ledger import Ledger
from serviced_sched.placement.rules.interface import Preference, Rule
from serviced_sched.placement.strategies import StrategyTraits
from serviced_sched.placement.table import Mask, Vector

# The names of the score's terms for a strategy's `separation`, whatever the strategy is called.
_REQUIRE_SEPARATE = "require-separate"
_PREFER_SEPARATE = "prefer-separate"
_NO_STRATEGY = StrategyTraits()


class Violations(NamedTuple):
    broken: tuple[str, ...] = ()  # The names of the broken rules.
    # Each unmet preference, with how far its cost is above the best host's.
    unmet: tuple[tuple[str, int], ...] = ()


class ViolationChecker:
    def __init__(self, ledger: Ledger, usable: Mask) -> None:
        self._ledger, self._usable = ledger, usable
        self._rules = [rule for rule in ledger.rules if rule.applies_to_running]
        self._ignoring_neighbours = {
            _REQUIRE_SEPARATE,
            *(rule.name for rule in self._rules if rule.ignores_neighbours),
        }
        self._scopes: dict[str, Mask] = {}
        self._related: dict[str, tuple[str, ...]] = {}
        self._kinds: dict[str, object] = {}

    def traits(self, service: Service) -> StrategyTraits:
        return _NO_STRATEGY if service.instances == PER_HOST else self._ledger.traits(service)

    def query_cost(self, service: Service) -> int:
        """Returns the units of work that one query to the rules about this service takes."""
        links = len(service.spread) + len(self.related(service))
        hard = sum(level.max_skew is not None for level in service.spread)
        extra = work_units.PER_SKEW_LIMIT * hard + work_units.PER_AFFINITY * len(service.affinity)
        return work_units.RULE_QUERY + work_units.PER_LINK * links + extra

    def depends_on_neighbours(self, violations: Violations) -> bool:
        """Whether unrelated instances on the same host can affect any of these broken rules."""
        return not self._ignoring_neighbours.issuperset(violations.broken)

    def find_violations(self, assignment: Assignment) -> Violations:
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
                broken.append(_REQUIRE_SEPARATE)
            return Violations(tuple(broken), self._find_unmet(service, row))

    def find_service_violations(self, service: Service) -> Violations:
        """Returns the violation of a service that prefers its instances on separate hosts.

        It counts, for each instance, the siblings on its host that it could avoid on another host.
        """
        if self.traits(service).separation != "prefer" or not (scope := self._scope(service)).any():
            return Violations()
        counts = self._ledger.staying_counts(service.key)
        excess = int((counts * np.maximum(counts - 1 - counts[scope].min(), 0)).sum())
        return Violations(unmet=((_PREFER_SEPARATE, excess),) if excess else ())

    def list_preferences(self, service: Service) -> list[Preference]:
        """Returns the service's preferences, the most important first.

        Preferences that depend on free room are left out, because they guide only a first
        placement.
        """
        return [
            Preference(rule.name, cost)
            for rule in self._ledger.rules_with(Rule.preferences)
            for cost in rule.running_costs(service)
            if cost.any()
        ]

    def find_no_worse_hosts(self, service: Service, row: int) -> Mask:
        """Returns the hosts that meet the service's preferences at least as well as this host.

        Remove the instance from the ledger before the call.
        """
        better, equal = np.zeros_like(self._usable), np.ones_like(self._usable)
        for _, cost, _ in self.list_preferences(service):
            better |= equal & (cost < cost[row])
            equal &= cost == cost[row]
        siblings = self.count_siblings(service)
        suits: Mask = (better | equal) & (siblings <= siblings[row])
        return suits

    def wants_separation(self, service: Service) -> bool:
        return self.traits(service).separation != "none"

    def count_siblings(self, service: Service) -> Vector:
        """Counts the instances on each host, or returns zeros if they need no separation."""
        is_wanted = self.wants_separation(service)
        return self._ledger.staying_counts(service.key) if is_wanted else self._ledger.table.zeros()

    def related(self, service: Service) -> tuple[str, ...]:
        """Returns the services whose violations on any host may change when this one moves."""
        if service.key not in self._related:
            keys = self._related_by_rules(service)
            if keys or not all(rule.is_steady(service) for rule in self._rules):
                keys.add(service.key)
            self._related[service.key] = tuple(sorted(keys))
        return self._related[service.key]

    def kind(self, assignment: Assignment) -> object:
        """Returns a key that is equal for assignments that get the same answers on the same host.

        The rules then need to be asked about only one of them.
        """
        service = self._ledger.service(assignment.service)
        if self._ledger.volumes.may_have_data(service) or service.task.devices:
            return assignment
        if assignment.service not in self._kinds:
            alone = len(self._ledger.assignments_of(service.key)) == 1 and not self.related(service)
            nameless = replace(service, name="", order=0)
            self._kinds[assignment.service] = (
                (
                    msgspec.msgpack.encode(nameless),
                    self._ledger.requirements(service),
                    self._ledger.estimate(service),
                )
                if alone
                else service.key
            )
        return self._kinds[assignment.service]

    def host_signatures(self, service: Service) -> list[object] | None:
        """Returns, for each host, everything that the rules look at for this service.

        Returns None if some rule cannot say what it looks at.
        """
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
        columns.append(self.count_siblings(service))
        return list(zip(*(column.tolist() for column in columns), strict=True))

    def _related_by_rules(self, service: Service) -> set[str]:
        return {key for rule in self._ledger.complex_rules for key in rule.related(service)}

    def _find_unmet(self, service: Service, row: int) -> tuple[tuple[str, int], ...]:
        """Returns each preference that this host does not meet, with its distance from the best.

        A preference is compared only among hosts that are equal in all more important preferences.
        """
        if not (preferences := self.list_preferences(service)):
            return ()
        comparable, unmet = self._scope(service).copy(), Counter[str]()
        comparable[row] = True
        for name, cost, _ in preferences:
            unmet[name] += int(cost[row] - cost[comparable].min())
            comparable &= cost == cost[row]
        return tuple((+unmet).items())

    def _scope(self, service: Service) -> Mask:
        if service.key not in self._scopes:
            self._scopes[service.key] = self._ledger.scope(service) & self._usable
        return self._scopes[service.key]
