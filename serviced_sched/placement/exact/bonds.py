"""Affinity, anti-affinity and hard spread, as conditions on the final counts.

The rules judge one instance at a time. Whatever some order can reach meets these conditions, so
a bound on the program is a bound on the rules.
"""

from collections.abc import Iterable

import numpy as np

from serviced_sched.model.service import Service
from serviced_sched.placement.exact.problem import Problem
from serviced_sched.placement.exact.program import Terms, ones
from serviced_sched.placement.rules.affinity import AffinityRule, AntiAffinityRule, Bond
from serviced_sched.placement.rules.spread import Level, SpreadRule
from serviced_sched.placement.table import Vector, per_domain


class Bonds:
    def __init__(self, problem: Problem) -> None:
        self.unmet: Terms = []  # counts the soft terms that are gone against
        self._problem, self._program = problem, problem.program
        self._affinity = problem.ledger.rule(AffinityRule)
        self._foundings: dict[tuple[str, frozenset[str]], dict[int, int]] = {}
        anti = problem.ledger.rule(AntiAffinityRule)
        for key, service in problem.services.items():
            for cost in anti.unmet(service):
                self.unmet += ((c, int(cost[row])) for row, c in problem.of(key) if cost[row])
            for bond in anti.declared(service):
                self._keep_apart(bond)
            for bond in self._affinity.declared(service):
                self._join(service, bond)
            for bond in self._affinity.named_by(service):
                self._return_to(service, bond)

    def _demand(self, bond: Bond, terms: Terms, allowed: float) -> None:
        if bond.term.soft:
            self.unmet.append((self._program.excess(terms, allowed), 1))
        else:
            self._program.row(terms, allowed)

    def _columns(self, bond: Bond, keys: Iterable[str]) -> dict[int, list[int]]:
        return self._problem.grouped(keys, self._problem.table.domains(bond.term.per).codes)

    def _standing(self, bond: Bond, keys: Iterable[str]) -> Vector:
        table = self._problem.table
        counts = sum(map(self._problem.ledger.standing, keys), table.zeros())
        return per_domain(table.domains(bond.term.per), counts)

    def _keep_apart(self, bond: Bond) -> None:
        rivals = self._columns(bond, (key for key in bond.targets if key != bond.owner))
        for code, own in self._columns(bond, [bond.owner]).items():
            if code and bond.owner in bond.targets:
                self._demand(bond, ones(own), 1)
            if code and code in rivals:
                most = self._program.most(rivals[code])
                self._demand(bond, [*ones(rivals[code]), (self._program.switch(own), most)], most)

    def _join(self, service: Service, bond: Bond) -> None:
        members = frozenset((service.key, *bond.targets))
        founds = service.key in bond.targets or any(
            other.owner in bond.targets for other in self._affinity.named_by(service)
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

    def _follows(self, key: str, bond: Bond) -> bool:
        """Members of a circle cannot be each other's reason to be somewhere new."""
        return any(
            (back.term.per, back.term.soft) == (bond.term.per, bond.term.soft)
            and bond.owner in back.targets
            and {key, *back.targets} == {bond.owner, *bond.targets}
            for back in self._affinity.declared(self._problem.ledger.service(key))
        )

    def _founding(self, bond: Bond, members: frozenset[str]) -> dict[int, int]:
        """The one domain in which a circle begins."""
        key = bond.term.per, members
        if key not in self._foundings:
            codes = self._columns(bond, sorted(members))
            self._foundings[key] = {code: self._program.column(1) for code in codes}
            self._program.row(ones(self._foundings[key].values()), 1)
        return self._foundings[key]

    def _has_unplaced_partners(self, service: Service) -> bool:
        """Whether its own hard terms name another service that is being placed too."""
        anti = self._problem.ledger.rule(AntiAffinityRule).rivals(service)
        terms = [*anti, *((bond, bond.targets) for bond in self._affinity.declared(service))]
        named = {key for bond, keys in terms if not bond.term.soft for key in keys}
        return not (named - {service.key}).isdisjoint(self._problem.services)

    def _return_to(self, service: Service, bond: Bond) -> None:
        """It goes elsewhere only once every instance that was left alone has company."""
        alone = (self._standing(bond, [bond.owner]) > 0) & (self._standing(bond, bond.targets) == 0)
        alone[0] = False
        domains = self._problem.table.domains(bond.term.per)
        alone &= per_domain(domains, 1 * self._affinity.open_to(service)) > 0
        if self._has_unplaced_partners(service):
            return  # they decide which followers it can still reach, so only the rules can tell
        own = self._columns(bond, [service.key])
        elsewhere = [column for code in own if not alone[code] for column in own[code]]
        if alone.any() and elsewhere:
            strays, company = self._program.switch(elsewhere), self._columns(bond, bond.targets)
            for code in np.flatnonzero(alone).tolist():
                self._demand(bond, [(strays, 1), *ones(company.get(code, ()), -1)], 0)


def limit_skew(problem: Problem) -> None:
    rule = problem.ledger.rule(SpreadRule)
    for service in problem.services.values():
        for level in rule.levels(service):
            if level.spread.max_skew is not None:
                _limit_level(problem, service, level, level.spread.max_skew)


def _limit_level(problem: Problem, service: Service, level: Level, skew: int) -> None:
    """A group that gains an instance ends within the skew of the emptiest beside it."""
    program, columns = problem.program, problem.grouped([service.key], level.group)
    program.row(ones(c for row, c in problem.of(service.key) if not level.labelled[row]), 0)
    standing = np.bincount(level.group, problem.ledger.standing(service.key)).tolist()
    parents = dict(zip(level.group.tolist(), level.parent.tolist(), strict=True))
    least = {parent: program.column() for parent in sorted(set(parents.values()))}
    counted = problem.ledger.rule(SpreadRule).eligible(service) & level.labelled
    for group in np.unique(level.group[counted]).tolist():
        own = ones(columns.get(group, ()), -1)
        program.row([(least[parents[group]], 1), *own], standing[group])
    for group, gained in columns.items():
        terms = [*ones(gained), (least[parents[group]], -1)]
        if standing[group] > skew:  # it may be too full already, which is no fault of the plan
            program.row([*terms, (program.switch(gained), standing[group] - skew)], 0)
        else:
            program.row(terms, skew - standing[group])
