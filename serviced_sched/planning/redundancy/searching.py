"""Every arrangement of one loss, tried through the rules for as long as the allowance lasts."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import combinations, product

import numpy as np

from serviced_sched.model.devices import claimed_devices, device_claim
from serviced_sched.model.service import Service
from serviced_sched.placement.ledger import Ledger
from serviced_sched.planning.redundancy.losses import Need
from serviced_sched.planning.redundancy.seating import (
    Arrangement,
    Seat,
    accepted,
    arrangement,
    by_fit,
    by_totals,
    depends_on_order,
    greedily,
    kinds_of,
    options,
    seated,
)

WORK = 4000  # questions to the rules, for one loss
_MAX_DEPTH = 200

Allowance = Callable[[int], bool]  # takes some work, and says whether there was that much left


class Work:
    """An allowance that is counted, so that the outcome does not depend on a clock."""

    def __init__(self, amount: int = WORK, shared: "Work | None" = None) -> None:
        self._left, self._shared = amount, shared

    def __call__(self, amount: int) -> bool:
        self._left -= amount
        return self._left >= 0 and (not self._shared or self._shared(amount))


def arrange(ledger: Ledger, needs: Sequence[Need], allowance: Allowance) -> Arrangement:
    return improve(ledger, needs, greedily(ledger, needs), allowance)


def improve(
    ledger: Ledger, needs: Sequence[Need], best: Arrangement, allowance: Allowance
) -> Arrangement:
    """First whether all fit, which prunes far more; then how few need be left out."""
    while not best.is_best and len(needs) <= _MAX_DEPTH:
        try:
            found = _Search(ledger, needs, best.least, allowance).extend(kinds_of(needs), 0)
        except _Spent:
            break
        best = (found or best)._replace(least=best.least + (not found))
    return best


class _Spent(Exception):
    pass


class _Search:
    """For an arrangement that leaves no more than `spare` out."""

    def __init__(
        self, ledger: Ledger, needs: Sequence[Need], spare: int, allowance: Allowance
    ) -> None:
        self._ledger, self._needs, self._spare, self._allowance = ledger, needs, spare, allowance
        self._ordered = {need.copy for need in needs if depends_on_order(ledger, need)}
        self._seats: list[Seat] = []
        self._path: list[object] = []
        self._seen: set[object] = set()

    def extend(self, kinds: list[list[Need]], skipped: int) -> Arrangement | None:
        ledger, kinds = self._ledger, [kind for kind in kinds if kind]
        if skipped + sum(map(len, kinds)) <= self._spare:
            found = arrangement(self._needs, self._seats)
            if len(found.left) <= self._spare:
                return found
        if not kinds or skipped > self._spare:
            return None
        if not self._allowance(len(kinds) + 2):
            raise _Spent
        asked = [options(ledger, kind[0]) for kind in kinds]
        rooms = [room for _, room in asked]
        hosts = ledger.table.is_open if self._ordered else np.logical_or.reduce(rooms)
        short = sum(
            max(len(kind) - int(room.sum()), 0)
            for kind, room in zip(kinds, rooms, strict=True)
            if kind[0].copy not in self._ordered
        )
        if skipped + max(short, by_totals(ledger, kinds, hosts)) > self._spare:
            return None
        # Where order does not matter, it is enough to branch on the one with the fewest hosts.
        turns = sorted(
            range(len(kinds)), key=lambda n: (np.count_nonzero(rooms[n]), rooms[n].sum())
        )
        for number in turns if self._ordered else turns[:1]:
            (need, *others), (asking, room) = kinds[number], asked[number]
            rest = [*kinds[:number], others, *kinds[number + 1 :]]
            for row in accepted(ledger, asking, by_fit(ledger, asking, room, tightest=True)):
                for claims in _claims(ledger, asking, row):
                    seat = Seat(need, asking, ledger.table.names[row], claims)
                    if better := self._after(seat, rest, skipped):
                        return better
        if self._ordered:
            return None
        return self.extend([kinds[n] for n in turns[1:]], skipped + len(kinds[turns[0]]))

    def _after(self, seat: Seat, rest: list[list[Need]], skipped: int) -> Arrangement | None:
        kind = seat.need.copy if seat.need.service.disks else seat.need.copy.service
        self._seats.append(seat)
        self._path.append((kind, seat.host, seat.claims))
        state = frozenset(Counter(self._path).items()), frozenset(k[0].copy for k in rest if k)
        found = None
        if state not in self._seen:
            self._seen.add(state)
            with seated(self._ledger, [seat]):
                found = self.extend(rest, skipped)
        del self._seats[-1], self._path[-1]
        return found


def _claims(ledger: Ledger, service: Service, row: int) -> Iterator[tuple[str, ...]]:
    """With each choice of cards that differs in more than their names."""
    others = [
        c for c in ledger.claims(service, ledger.table.names[row]) if not claimed_devices([c])
    ]
    choices = []
    for request in service.task.devices:
        cards = ledger.cards.of_kind(request.kind)
        alike: dict[tuple[int, str], list[str]] = {}
        for card in np.flatnonzero(cards.usable(request)[row]).tolist():
            device = cards.devices[row][card]
            claim = device_claim(device.id, request.share)
            alike.setdefault((int(cards.free[row, card]), device.model), []).append(claim)
        lots = [(lot, claim) for lot in sorted(alike) for claim in alike[lot][: request.count]]
        distinct: dict[object, list[str]] = {}
        for chosen in combinations(lots, request.count):
            distinct.setdefault(tuple(lot for lot, _ in chosen), [claim for _, claim in chosen])
        choices.append(distinct.values())
    for cards_chosen in product(*choices):
        yield *others, *(claim for claims in cards_chosen for claim in claims)
