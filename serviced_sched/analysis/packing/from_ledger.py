"""Turns instances and a ledger into a packing problem, using only the rules' interface.

The rules' `amounts` become the sizes, and the rules whose answers cannot change become the masks.
Any other rule is asked about each placement, as the search makes it.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from serviced_sched.analysis.packing.budget import Budget
from serviced_sched.analysis.packing.problem import NO_HOST, Numbers, Packing, Problem
from serviced_sched.analysis.packing.usage import packed_free, packed_size
from serviced_sched.model.assignment import Assignment
from serviced_sched.model.service import Service
from serviced_sched.placement.feasibility import room_under
from serviced_sched.placement.ledger import Ledger
from serviced_sched.placement.request import PlacementRequest
from serviced_sched.placement.rules.interface import UNLIMITED, Rule
from serviced_sched.placement.table import Mask, Vector

_QUERY_WORK = 4  # for each rule that is asked
_COUNT_WORK = 2
_EXPECTED = "expected memory", "expected cpu"  # in the order of `packed_free`


class Item(NamedTuple):
    request: PlacementRequest
    start: int = NO_HOST  # its host in the first packing
    home: int = NO_HOST  # the host where it runs now
    hosts: Mask | None = None  # If set, it may go to no other.
    # If set, the item is an instance of each of these. It must have `hosts`, as no rule is asked.
    members: Sequence[Service] = ()
    move_cost: float = 1
    is_sticky: bool = False


class _Traits(NamedTuple):
    """What the search needs to know about all the items that make the same request."""

    amounts: dict[Hashable, int]
    mask: int
    most_per_host: int
    rules: Sequence[Rule]  # those to ask about each placement
    is_checked: bool
    has_preferences: bool


class LedgerChecker:
    """The `Checker` of a packing."""

    def __init__(
        self,
        ledger: Ledger,
        items: Sequence[Item],
        traits: Sequence[_Traits],
        budget: Budget,
        no_worse_hosts: Callable[[Service, int], Mask] | None,
    ) -> None:
        self._ledger, self._items, self._traits, self._budget = ledger, items, traits, budget
        self._no_worse_hosts = no_worse_hosts
        self.with_preferences = [n for n, each in enumerate(traits) if each.has_preferences]

    def allowed(self, item: int) -> Mask:
        request, traits = self._items[item].request, self._traits[item]
        self._budget.spend(1 + _QUERY_WORK * len(traits.rules))
        allowed: Mask = room_under(self._ledger, request, traits.rules) > 0
        if self._no_worse_hosts and traits.has_preferences:
            self._budget.spend(2 * _QUERY_WORK)
            allowed &= self._no_worse_hosts(request.service, self._items[item].home)
        return allowed

    def place(self, item: int, host: int) -> Assignment | None:
        if not self.allowed(item)[host]:
            return None
        self.count([assignment := self.new_assignment(item, host)], 1)
        return assignment

    def count(self, assignments: Sequence[Assignment], sign: int) -> None:
        self._budget.spend(_COUNT_WORK * len(assignments))
        self._ledger.count(assignments, sign)

    def new_assignment(self, item: int, host: int) -> Assignment:
        with self._ledger.trial() as trial:
            return trial.place(self._items[item].request, self._ledger.table.names[host])

    def costs(self, item: int) -> list[Vector]:
        """Returns each host's cost by each preference, the most important first.

        Take the item off its host before the call.
        """
        if not self._traits[item].has_preferences:
            return []
        self._budget.spend(2 * _QUERY_WORK)
        return _preference_costs(self._ledger, self._items[item].request.service)


@contextmanager
def packing_of(
    ledger: Ledger,
    items: Sequence[Item],
    budget: Budget,
    *,
    targets: Mask,
    in_use: Mask,
    no_worse_hosts: Callable[[Service, int], Mask] | None = None,
) -> Iterator[tuple[Packing, LedgerChecker]]:
    """Yields a packing with each item at its start, and leaves the ledger as it was.

    The ledger must not hold the items. They may go to the `targets`. Quotas are ignored, since they
    do not depend on the host. `no_worse_hosts` limits the items that have preferences and a home.
    """
    with ledger.trial() as trial:
        trial.ignore_quotas()
        reader = _Reader(ledger, targets)
        traits = [reader.describe(item) for item in items]
        budget.spend(reader.work)
        checker = LedgerChecker(ledger, items, traits, budget, no_worse_hosts)
        packing = Packing(reader.build(items, traits, in_use), checker)
        try:
            for number, item in enumerate(items):
                if item.start != NO_HOST:
                    is_checked = traits[number].is_checked
                    assignment = checker.new_assignment(number, item.start) if is_checked else None
                    packing.put_unchecked(number, item.start, assignment)
            packing.commit()
            yield packing, checker
        finally:
            ledger.count(list(packing.assignments.values()), -1)


class _Reader:
    def __init__(self, ledger: Ledger, targets: Mask) -> None:
        self._ledger, self._targets = ledger, targets
        self._masks: list[Mask] = []
        self._mask_numbers: dict[bytes, int] = {}
        self._known: dict[Hashable, _Traits] = {}
        self._with_amounts = ledger.rules_with(Rule.amounts)
        self._others = [rule for rule in ledger.rules if not rule.is_only_amounts]
        self._complex = [rule for rule in ledger.complex_rules if not rule.is_only_amounts]
        self.work = 0

    def describe(self, item: Item) -> _Traits:
        request = item.request
        if item.members and item.hosts is not None:
            amounts: dict[Hashable, int] = {}
            for member in item.members:
                for name, amount in self._amounts(member).items():
                    amounts[name] = amounts.get(name, 0) + amount
            return _Traits(amounts, self._number(item.hosts), UNLIMITED, (), False, False)
        key = request.service.key, request.only_host, *sorted(request.disks.items())
        if key not in self._known:
            self._known[key] = self._read_rules(request)
        traits = self._known[key]
        if item.hosts is None:
            return traits
        mask = self._number(self._masks[traits.mask] & item.hosts)
        return self._known.setdefault((key, mask), traits._replace(mask=mask))

    def build(self, items: Sequence[Item], traits: Sequence[_Traits], in_use: Mask) -> Problem:
        kinds: dict[Hashable, int] = {}
        kind_of = {
            id(each): kinds.setdefault(
                id(each) if each.is_checked else (each.mask, *each.amounts.items()), len(kinds)
            )
            for each in {id(each): each for each in traits}.values()
        }
        masks = np.array(self._masks)
        home = np.array([item.home for item in items])
        names = list(dict.fromkeys(name for each in traits for name in each.amounts))
        sizes = np.array([[each.amounts.get(name, 0) for each in traits] for name in names], float)
        capacity = np.array([self._free(name) for name in names], float).clip(0)
        # A host that has too much already may keep it. It takes no instance that runs elsewhere.
        at_home = _loads(sizes, home, len(in_use))
        masks &= (at_home <= capacity).all(0)
        at_start = _loads(sizes, np.array([item.start for item in items]), len(in_use))
        capacity = np.maximum(capacity, np.maximum(at_home, at_start))
        binding = _find_binding(sizes, capacity)
        return Problem(
            sizes=sizes[binding],
            capacity=capacity[binding],
            in_use=in_use,
            masks=masks,
            mask_of=np.array([each.mask for each in traits]),
            kind=np.array([kind_of[id(each)] for each in traits]),
            most_per_host=np.array([each.most_per_host for each in traits]),
            is_checked=np.array([each.is_checked for each in traits]),
            home=home,
            move_cost=np.array([item.move_cost for item in items], float),
            is_sticky=np.array([item.is_sticky for item in items]),
        )

    def _read_rules(self, request: PlacementRequest) -> _Traits:
        ledger, service = self._ledger, request.service
        self.work += 4 * _QUERY_WORK
        asked = [rule for rule in self._complex if _may_change(rule, service)]
        gaining = [rule for rule in asked if rule.can_gain_room(service)]
        room = room_under(ledger, request, (rule for rule in self._others if rule not in gaining))
        if request.only_host is not None:
            room *= ledger.table.only(request.only_host)
        separation = ledger.traits(service).separation
        has_preferences = (
            separation == "prefer"
            or any(rule.related(service) for rule in self._complex)
            or not all(
                rule.has_steady_preferences(service)
                and not any(cost.any() for cost in rule.running_costs(service))
                for rule in ledger.rules_with(Rule.preferences)
            )
        )
        is_checked = bool(asked) or separation == "require" or has_preferences
        most = UNLIMITED
        if is_checked:  # Only a steady rule's room is an exact number.
            steady = (rule for rule in asked if rule.is_steady(service) and rule not in gaining)
            most = int(room_under(ledger, request, steady).max(initial=1))
        mask = self._number(room > 0)
        return _Traits(self._amounts(service), mask, most, asked, is_checked, has_preferences)

    def _amounts(self, service: Service) -> dict[Hashable, int]:
        """Returns what an instance takes. With the estimates, nothing unreserved counts as free."""
        expected = packed_size(self._ledger, service).tolist()
        amounts: dict[Hashable, int] = dict(zip(_EXPECTED, expected, strict=True))
        for rule in self._with_amounts:
            amounts.update(((rule, name), amount) for name, amount in rule.amounts(service).items())
        return amounts

    def _free(self, name: Hashable) -> Vector:
        if isinstance(name, tuple):
            rule: Rule = name[0]
            return rule.free_amount(name[1])
        free: Vector = packed_free(self._ledger.table)[_EXPECTED.index(name)]
        return free

    def _number(self, hosts: Mask) -> int:
        hosts = hosts & self._targets
        number = self._mask_numbers.setdefault(hosts.tobytes(), len(self._masks))
        if number == len(self._masks):
            self._masks.append(hosts)
        return number


def _may_change(rule: Rule, service: Service) -> bool:
    """Whether the rule's answer depends on which hosts the items get."""
    locality = rule.locality(service)
    return locality != "fixed" and not (locality == "cluster" and rule.is_steady(service))


def _preference_costs(ledger: Ledger, service: Service) -> list[Vector]:
    rules = ledger.rules_with(Rule.preferences)
    costs = [cost for rule in rules for cost in rule.running_costs(service)]
    if ledger.traits(service).separation == "prefer":
        costs.append(ledger.staying_counts(service.key).copy())
    return costs


def _loads(sizes: Numbers, host_of: Vector, hosts: int) -> Numbers:
    placed = host_of != NO_HOST
    return np.array([np.bincount(host_of[placed], each[placed], hosts) for each in sizes])


def _find_binding(sizes: Numbers, capacity: Numbers) -> list[int]:
    """Returns the resources that matter, without those that cannot run out before another does."""

    def implies(other: int, resource: int) -> bool:
        takes = sizes[resource] > 0
        if not sizes[other, takes].all():
            return False
        ratio = (sizes[resource, takes] / sizes[other, takes]).max(initial=0)
        return bool((ratio * capacity[other] <= capacity[resource]).all())

    # Only the expected sizes are tried, which every item has. All pairs could be very many.
    return [
        resource
        for resource in range(len(sizes))
        if not any(implies(other, resource) for other in range(min(resource, len(_EXPECTED))))
    ]
