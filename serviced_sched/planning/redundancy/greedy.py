"""Hosts for the instances of one loss, found greedily. Every seat is one that the rules allow."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from serviced_sched.model.service import Service
from serviced_sched.placement.feasibility import is_known, most_room, offered, why_kept
from serviced_sched.placement.ledger import Ledger
from serviced_sched.placement.rules.affinity import AffinityRule
from serviced_sched.placement.select import choose
from serviced_sched.placement.table import Mask, Vector
from serviced_sched.planning.redundancy.losses import Need

_TRIES = 4
_MANY = 500  # kinds, of which one pass is enough to show that the totals fall short


class Seat(NamedTuple):
    need: Need
    asking: Service
    host: str
    claims: tuple[str, ...]


class Arrangement(NamedTuple):
    seats: list[Seat]  # in an order that the rules allow
    left: list[Need]
    least: int = 0  # no arrangement leaves fewer

    @property
    def is_decided(self) -> bool:
        """Whether it is known if all of them fit."""
        return not self.left or self.least > 0

    @property
    def is_best(self) -> bool:
        return len(self.left) <= self.least


def arrangement(needs: Sequence[Need], seats: Iterable[Seat], least: int = 0) -> Arrangement:
    """A gang that falls short gives its seats up."""
    seats = list(seats)
    taken = {seat.need.assignment for seat in seats}
    short = {n.assignment.service for n in needs if n.service.gang and n.assignment not in taken}
    left = [
        need for need in needs if need.assignment not in taken or need.assignment.service in short
    ]
    return Arrangement([s for s in seats if s.need.assignment.service not in short], left, least)


@contextmanager
def seated(ledger: Ledger, seats: Iterable[Seat]) -> Iterator[None]:
    with ledger.trial() as place:
        for seat in seats:
            place(seat.asking, seat.host, seat.claims)
        yield


def kinds_of(needs: Iterable[Need]) -> list[list[Need]]:
    """Those that are interchangeable."""
    kinds: dict[object, list[Need]] = defaultdict(list)
    for need in needs:
        kinds[need.assignment if need.service.disks else need.assignment.service].append(need)
    return list(kinds.values())


def options(ledger: Ledger, need: Need) -> tuple[Service, Vector]:
    """How it asks now, and each host's room. Disposable data is given up only if it must be."""
    for asking in need.asks:
        room = offered(ledger, asking)
        if not is_known(ledger, asking):
            room = np.minimum(room, 1)
        if room.any():
            break
    return asking, room


def accepted(ledger: Ledger, asking: Service, rows: Iterable[int]) -> Iterator[int]:
    """A third party's strategy has to be asked about each host."""
    if is_known(ledger, asking):
        return iter(rows)
    return (row for row in rows if choose(ledger, asking, 1, ledger.table.names[row]).hosts)


def depends_on_order(ledger: Ledger, need: Need) -> bool:
    """Whether placing another first could give it a host that it does not have now."""
    service, affinity = need.asks[-1], ledger.rule(AffinityRule)
    bonds = affinity.declared(service) + affinity.named_by(service)
    return bool(
        why_kept(ledger, service)
        or any(not bond.term.soft for bond in bonds)
        or service.has_hard_spread
        or (service.burst and ledger.table.burst.any())
        or (service.sized_volumes and not service.disks)
    )


def by_fit(ledger: Ledger, service: Service, room: Vector, *, tightest: bool) -> Vector:
    """The rows that have room."""
    table, rows = ledger.table, np.flatnonzero(room)
    spare = np.zeros(len(rows))
    for free, asked in ((table.free_cpu, service.cpu), (table.free_memory, service.memory)):
        if asked and len(rows):
            spare += free[rows] / max(free[rows].max(), 1)
    ordered: Vector = rows[np.argsort(spare if tightest else -spare, kind="stable")]
    return ordered


def greedily(ledger: Ledger, needs: Sequence[Need]) -> Arrangement:
    """The largest go first; then again, with those that were left out ahead of them."""
    table = ledger.table
    cpu, memory = (
        max(np.maximum(free, 0)[table.is_open].sum(dtype=float), 1)
        for free in (table.free_cpu, table.free_memory)
    )
    kinds = kinds_of(needs)
    kinds.sort(key=lambda kind: -kind[0].service.cpu / cpu - kind[0].service.memory / memory)
    best = last = arrangement(needs, _one_pass(ledger, kinds, tightest=True))
    if best.left:
        best = best._replace(least=lower_bound(ledger, kinds, best.left))
    for number in range(1, _TRIES):
        if best.is_best or (best.is_decided and len(kinds) > _MANY):
            break
        left = {need.assignment for need in last.left}
        kinds.sort(key=lambda kind: kind[-1].assignment not in left)
        last = arrangement(needs, _one_pass(ledger, kinds, tightest=number % 2 == 0), best.least)
        best = min(best, last, key=lambda each: len(each.left))
    return best


def lower_bound(ledger: Ledger, kinds: list[list[Need]], suspects: Sequence[Need]) -> int:
    """How many must be left out: by the totals, or as they would not fit even if alone."""
    alone = 0
    for kind in kinds_of(suspects):
        if not why_kept(ledger, kind[0].service):
            key = kind[0].assignment.service
            whole = kind if kind[0].service.disks else _kind_of(kinds, key)
            room = sum(int(most_room(ledger, asking).sum()) for asking in kind[0].asks)
            alone += max(len(whole) - room, 0)
            if len(kinds) > _MANY:
                break
    return max(alone, by_totals(ledger, kinds, ledger.table.is_open))


def _kind_of(kinds: list[list[Need]], key: str) -> list[Need]:
    return next(k for k in kinds if k[0].assignment.service == key and not k[0].service.disks)


def by_totals(ledger: Ledger, kinds: list[list[Need]], hosts: Mask) -> int:
    """How many are left when the smallest have used up what is free on these hosts."""
    table, short = ledger.table, 0
    services = [need.service for kind in kinds for need in kind if not need.service.oversubscribe]
    for resource, free in (("cpu", table.free_cpu), ("memory", table.free_memory)):
        if sizes := sorted(filter(None, (getattr(service, resource) for service in services))):
            total = sum(free[hosts & (free >= sizes[0])].tolist())
            over, count = sum(sizes) - total, 0
            while over > 0:
                over, count = over - sizes.pop(), count + 1
            short = max(short, count)
    return short


def _one_pass(ledger: Ledger, kinds: list[list[Need]], *, tightest: bool) -> list[Seat]:
    """In rounds, as spread and affinity may allow later what they refuse now."""
    seats: list[Seat] = []
    queues = [kind[::-1] for kind in kinds]
    last = queues.pop() if queues and _can_be_counted(ledger, kinds) else []
    with ledger.trial() as place:

        def seat_some(queue: list[Need], *, enter: bool = True) -> bool:
            asking, room = options(ledger, queue[-1])
            steady = len(queue) > 1 and _is_steady(ledger, asking)
            fills, before = steady and (tightest or not enter), len(queue)
            for row in accepted(ledger, asking, by_fit(ledger, asking, room, tightest=tightest)):
                host = ledger.table.names[row]
                for number in range(min(room[row], len(queue)) if fills else 1):
                    if enter or not number:
                        claims = ledger.claims(asking, host)
                    if enter:
                        place(asking, host, claims)
                    seats.append(Seat(queue.pop(), asking, host, claims))
                if not (steady and queue):
                    break
            return len(queue) < before

        before = -1
        while before < len(seats):
            before = len(seats)
            for queue in queues:
                while queue and seat_some(queue):
                    pass
            queues = [queue for queue in queues if queue and depends_on_order(ledger, queue[-1])]
        if last:
            seat_some(last, enter=False)
    return seats


def _is_steady(ledger: Ledger, service: Service) -> bool:
    return all(rule.is_steady(service) for rule in ledger.rules)


def _can_be_counted(ledger: Ledger, kinds: list[list[Need]]) -> bool:
    """Whether the last kind can do without entries in the ledger, which are most of the cost."""
    service = kinds[-1][0].service
    if len(kinds[-1]) < 2 or service.task.devices or not _is_steady(ledger, service):
        return False
    return not any(depends_on_order(ledger, kind[0]) for kind in kinds)
