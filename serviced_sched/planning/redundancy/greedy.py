"""Searches greedily for hosts for all the instances of one loss.

A pass places the largest instances first, each on the host with the least room to spare. If some
stay unplaced, further passes put those first, and alternate between the fullest and the emptiest
hosts. The rules check every placement. A lower bound tells when no search could do better.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from serviced_sched.model.service import Service
from serviced_sched.placement import resources
from serviced_sched.placement.feasibility import (
    can_gain_room,
    most_room,
    offered_room,
    why_unpredictable,
)
from serviced_sched.placement.ledger import Ledger
from serviced_sched.placement.request import Placement, PlacementRequest
from serviced_sched.placement.select import choose
from serviced_sched.placement.table import Mask, Vector

_MAX_PASSES = 4
# With more kinds than this, one pass is enough once it is known that not all fit.
_MANY_KINDS = 500


class Arrangement(NamedTuple):
    """The result of a search for hosts."""

    placements: list[Placement]  # They are in an order that the rules allow.
    unplaced: list[PlacementRequest]
    min_unplaced: int = 0  # No arrangement leaves fewer instances unplaced.

    @property
    def is_decided(self) -> bool:
        """Returns whether it is known if all the instances fit."""
        return not self.unplaced or self.min_unplaced > 0

    @property
    def is_best(self) -> bool:
        return len(self.unplaced) <= self.min_unplaced


def make_arrangement(
    requests: Sequence[PlacementRequest], placements: Iterable[Placement], min_unplaced: int = 0
) -> Arrangement:
    """Returns the arrangement with these placements, without those of incomplete gangs."""
    placements = list(placements)
    taken = {placement.request.replaces for placement in placements}
    short = {
        each.service.key for each in requests if each.service.gang and each.replaces not in taken
    }
    unplaced = [
        request
        for request in requests
        if request.replaces not in taken or request.service.key in short
    ]
    return Arrangement(
        [each for each in placements if each.request.service.key not in short],
        unplaced,
        min_unplaced,
    )


def kind_of(request: PlacementRequest) -> object:
    """Returns a key that is equal for requests that are interchangeable."""
    return request.replaces if request.disks else request.service.key


def group_by_kind(requests: Iterable[PlacementRequest]) -> list[list[PlacementRequest]]:
    kinds: dict[object, list[PlacementRequest]] = defaultdict(list)
    for request in requests:
        kinds[kind_of(request)].append(request)
    return list(kinds.values())


def alternatives(request: PlacementRequest) -> tuple[PlacementRequest, ...]:
    """Returns the request, and then the same without its disks if they are disposable."""
    if request.disks and request.service.disposable_data:
        return request, request.without_disks()
    return (request,)


def request_with_room(ledger: Ledger, request: PlacementRequest) -> tuple[PlacementRequest, Vector]:
    """Returns the first of a request's alternatives that has room now, and each host's room."""
    for variant in alternatives(request):
        room = offered_room(ledger, variant)
        if not ledger.traits(variant.service).accepts_any_host:
            room = np.minimum(room, 1)
        if room.any():
            break
    return variant, room


def accepted_rows(ledger: Ledger, request: PlacementRequest, rows: Iterable[int]) -> Iterator[int]:
    """Yields the rows that the strategy accepts. A strategy that may refuse is asked about each."""
    if ledger.traits(request.service).accepts_any_host:
        return iter(rows)
    names = ledger.table.names
    return (row for row in rows if choose(ledger, request.on_host(names[row]), 1).hosts)


def depends_on_order(ledger: Ledger, request: PlacementRequest) -> bool:
    """Returns whether placing another instance first could open a host for this request."""
    service = request.service
    return bool(
        why_unpredictable(ledger, service)
        or can_gain_room(ledger, service)
        or (service.burst and ledger.table.burst.any())
        or (service.sized_volumes and not alternatives(request)[-1].disks)
    )


def rows_by_fit(ledger: Ledger, service: Service, room: Vector, *, tightest: bool) -> Vector:
    """Returns the rows that have room: the fullest first if `tightest`, else the emptiest."""
    table, rows = ledger.table, np.flatnonzero(room)
    spare = np.zeros(len(rows))
    needs = [(table.free_cpu, service.cpu), (table.free_memory, service.memory)]
    needs += ((ledger.named_resources.free(n), asked) for n, asked in service.resources.items())
    for free, asked in needs:
        if asked and len(rows):
            spare += free[rows] / max(free[rows].max(), 1)
    ordered: Vector = rows[np.argsort(spare if tightest else -spare, kind="stable")]
    return ordered


def arrange_greedily(ledger: Ledger, requests: Sequence[PlacementRequest]) -> Arrangement:
    """Places the largest first, then tries again with the unplaced ones first."""
    table = ledger.table
    memory, cpu = np.maximum(resources.total_free(table, table.is_open), 1).tolist()
    kinds = group_by_kind(requests)
    named = {
        name: max(int(ledger.named_resources.free(name)[table.is_open].clip(0).sum()), 1)
        for name in {name for kind in kinds for name in kind[0].service.resources}
    }

    def share_of_free_room(service: Service) -> float:
        others = sum(amount / named[name] for name, amount in service.resources.items())
        return float(service.cpu / cpu + service.memory / memory + others)

    kinds.sort(key=lambda kind: -share_of_free_room(kind[0].service))
    best = last = make_arrangement(requests, _one_pass(ledger, kinds, tightest=True))
    if best.unplaced:
        best = best._replace(min_unplaced=_lower_bound(ledger, kinds, best.unplaced))
    for number in range(1, _MAX_PASSES):
        if best.is_best or (best.is_decided and len(kinds) > _MANY_KINDS):
            break
        unplaced = {request.replaces for request in last.unplaced}
        kinds.sort(key=lambda kind: kind[-1].replaces not in unplaced)
        last = make_arrangement(
            requests, _one_pass(ledger, kinds, tightest=number % 2 == 0), best.min_unplaced
        )
        best = min(best, last, key=lambda each: len(each.unplaced))
    return best


def _lower_bound(
    ledger: Ledger, kinds: list[list[PlacementRequest]], unplaced: Sequence[PlacementRequest]
) -> int:
    """Returns how many instances must stay unplaced.

    They must if the total room is too small, or if they would not fit even without the other kinds.
    """
    alone = 0
    for kind in group_by_kind(unplaced):
        if not why_unpredictable(ledger, kind[0].service):
            key = kind[0].service.key
            whole = kind if kind[0].disks else _diskless_kind(kinds, key)
            room = sum(int(most_room(ledger, variant).sum()) for variant in alternatives(kind[0]))
            alone += max(len(whole) - room, 0)
            if len(kinds) > _MANY_KINDS:
                break
    return max(alone, unplaced_by_totals(ledger, kinds, ledger.table.is_open))


def _diskless_kind(kinds: list[list[PlacementRequest]], key: str) -> list[PlacementRequest]:
    return next(k for k in kinds if k[0].service.key == key and not k[0].disks)


def unplaced_by_totals(ledger: Ledger, kinds: list[list[PlacementRequest]], hosts: Mask) -> int:
    """Returns how many instances remain once the smallest have used up these hosts' free room."""
    table, short = ledger.table, 0
    services = [request.service for kind in kinds for request in kind]
    limited = [service for service in services if not service.oversubscribe]
    needs = [
        (table.free_memory, [service.memory for service in limited]),
        (table.free_cpu, [service.cpu for service in limited]),
    ]
    for name in {name for kind in kinds if kind for name in kind[0].service.resources}:
        amounts = [service.resources.get(name, 0) for service in services]
        needs.append((ledger.named_resources.free(name), amounts))
    for free, amounts in needs:
        if sizes := sorted(filter(None, amounts)):
            total = sum(free[hosts & (free >= sizes[0])].tolist())
            over, count = sum(sizes) - total, 0
            while over > 0:
                over, count = over - sizes.pop(), count + 1
            short = max(short, count)
    return short


def _one_pass(
    ledger: Ledger, kinds: list[list[PlacementRequest]], *, tightest: bool
) -> list[Placement]:
    """Places the kinds in rounds, as spread and affinity may allow later what they refuse now."""
    placements: list[Placement] = []
    queues = [kind[::-1] for kind in kinds]
    last = queues.pop() if queues and _last_kind_can_skip_ledger(ledger, kinds) else []
    with ledger.trial() as trial:

        def place_some(queue: list[PlacementRequest], *, add_to_ledger: bool = True) -> bool:
            variant, room = request_with_room(ledger, queue[-1])
            steady = len(queue) > 1 and _is_steady(ledger, variant.service)
            fills, before = steady and (tightest or not add_to_ledger), len(queue)
            rows = rows_by_fit(ledger, variant.service, room, tightest=tightest)
            for row in accepted_rows(ledger, variant, rows):
                host = ledger.table.names[row]
                for number in range(min(room[row], len(queue)) if fills else 1):
                    if add_to_ledger or not number:
                        claims = ledger.claims(variant, host)
                    if add_to_ledger:
                        trial.place(variant, host, claims)
                    # A request with disks is a kind by itself, so `variant` is for its own slot.
                    request = queue.pop()
                    placements.append(
                        Placement(variant if request.disks else request, host, claims)
                    )
                if not (steady and queue):
                    break
            return len(queue) < before

        before = -1
        while before < len(placements):
            before = len(placements)
            for queue in queues:
                while queue and place_some(queue):
                    pass
            queues = [queue for queue in queues if queue and depends_on_order(ledger, queue[-1])]
        if last:
            place_some(last, add_to_ledger=False)
    return placements


def _is_steady(ledger: Ledger, service: Service) -> bool:
    return all(rule.is_steady(service) for rule in ledger.rules)


def _last_kind_can_skip_ledger(ledger: Ledger, kinds: list[list[PlacementRequest]]) -> bool:
    """Returns whether the last kind can be placed without adding it to the ledger.

    Adding to the ledger is most of the cost of a pass.
    """
    service = kinds[-1][0].service
    if len(kinds[-1]) < 2 or service.task.devices or not _is_steady(ledger, service):
        return False
    return not any(depends_on_order(ledger, kind[0]) for kind in kinds)
