"""Packs vacant slots on the fewest hosts, for `--optimize --fewest-hosts`.

The search starts from the ordinary plan, and keeps every slot filled that the ordinary plan fills.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np

from serviced_sched.analysis.packing.budget import Budget
from serviced_sched.analysis.packing.from_ledger import Item, packing_of
from serviced_sched.analysis.packing.preferences import meet_preferences
from serviced_sched.analysis.packing.problem import NO_HOST
from serviced_sched.analysis.packing.search import Search
from serviced_sched.analysis.packing.usage import find_used_hosts
from serviced_sched.model.action import Suggestion
from serviced_sched.model.devices import claimed_devices
from serviced_sched.placement.ledger import Ledger
from serviced_sched.placement.rules.interface import Rule
from serviced_sched.placement.table import Mask

_PREFERENCES_SHARE = 0.2  # of the time
_PENDING_SHARE = 0.5  # This much is left to the solver if some slots stay vacant.


class Packed(NamedTuple):
    suggestions: list[Suggestion]
    # No plan fills these slots on fewer hosts, unless it uses burst hosts or moves a kept service.
    hosts_bound: int
    has_preferences: bool
    is_finished: bool


def pack_vacancies(
    ledger: Ledger, slots: Sequence[Item], kept: Collection[str], budget: Budget
) -> Packed:
    """Each slot starts on its host in the ordinary plan. Those of `kept` services stay there.

    Burst hosts are left out. The planner puts there whatever gets no suggestion.
    """
    table, suggestions = ledger.table, list[Suggestion]()
    items = [
        slot._replace(start=NO_HOST) if table.burst[slot.start] else slot
        for slot in slots
        if slot.request.service.key not in kept
    ]
    items = _avoid_busy_hosts(ledger, items)
    with ledger.trial() as trial:
        for request, start, *_ in slots:
            if request.service.key in kept and start != NO_HOST:
                trial.place(request, table.names[start])
                suggestions.append(
                    Suggestion(request.service.key, request.index, table.names[start])
                )
        if not items:
            return Packed([], 0, False, True)
        to_add = list(_find_groups_to_add(ledger, items))
        in_use = find_used_hosts(ledger) & ~table.lost
        with packing_of(ledger, items, budget, targets=~table.burst, in_use=in_use) as found:
            packing, checker = found
            search, first = Search(packing, budget), packing.placed.tolist()
            search.pack_afresh(first)
            for groups in to_add:
                search.add(groups)
            if len(packing.placed) > len(first) and not budget.is_spent:
                search.pack_afresh(packing.placed.tolist())
            if len(packing.placed) < len(items):
                budget.hold_back(_PENDING_SHARE)
            deadline = budget.hold_back(_PREFERENCES_SHARE if checker.with_preferences else 0)
            search.empty_hosts()
            bound = search.bound
            is_finished = packing.hosts_used <= bound or not budget.is_spent
            budget.deadline = deadline
            meet_preferences(packing, checker, budget)
            for number in packing.placed.tolist():
                request, host = items[number].request, table.names[packing.host_of[number]]
                claims = made.claims or () if (made := packing.assignments.get(number)) else ()
                devices = tuple(claim for claim in claims if claimed_devices([claim]))
                suggestions.append(Suggestion(request.service.key, request.index, host, devices))
            return Packed(suggestions, bound, bool(checker.with_preferences), is_finished)


def _avoid_busy_hosts(ledger: Ledger, items: Sequence[Item]) -> list[Item]:
    """Keeps a service off hosts that are too busy for it, unless the ordinary plan uses them."""
    services = {item.request.service.key: item.request.service for item in items}
    masks: dict[str, Mask] = {}
    for key, service in services.items():
        if busy := ledger.too_busy_for(service):
            masks[key] = np.ones(len(ledger.table), bool)
            masks[key][busy] = False
    for request, start, *_ in items:
        if request.service.key in masks and start != NO_HOST:
            masks[request.service.key][start] = True
    return [item._replace(hosts=masks.get(item.request.service.key)) for item in items]


def _find_groups_to_add(ledger: Ledger, items: Sequence[Item]) -> Iterator[list[list[int]]]:
    """Yields, for each priority from the highest down, the items that have no host yet.

    A gang is one group, and any other item is a group of its own. A new instance is left out if its
    pool requires redundancy, which only the planner can judge.
    """
    groups: dict[object, list[int]] = defaultdict(list)
    for number, item in enumerate(items):
        service = item.request.service
        is_guarded = ledger.snapshot.pool(service.pool).redundancy and not item.request.replaces
        if item.start == NO_HOST and not is_guarded:
            groups[service.key if service.gang else number].append(number)
    if not groups:
        return

    def priority(group: list[int]) -> int:
        return items[group[0]].request.service.priority

    within_totals, rules = [], ledger.rules_with(Rule.total)
    with ledger.trial() as trial:
        for request, start, *_ in items:
            if start != NO_HOST:
                trial.place(request, ledger.table.names[start], ())
        for group in sorted(groups.values(), key=priority, reverse=True):
            if all(rule.total(items[group[0]].request) >= len(group) for rule in rules):
                within_totals.append(group)
                for number in group:  # A total is the same on any host.
                    trial.place(items[number].request, ledger.table.names[0], ())
    yield from (list(same) for _, same in groupby(within_totals, priority))
