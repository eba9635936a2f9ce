"""Every arrangement of one loss, tried through the rules for as long as the allowance lasts."""

from collections import Counter
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import suppress
from itertools import combinations, product
from typing import TypeAlias

import numpy as np

from serviced_sched.model.devices import claimed_devices, device_claim
from serviced_sched.placement.ledger import Ledger
from serviced_sched.placement.request import Placement, PlacementRequest
from serviced_sched.planning.redundancy.greedy import (
    Arrangement,
    accepted_rows,
    arrange_greedily,
    depends_on_order,
    group_by_kind,
    kind_of,
    make_arrangement,
    request_with_room,
    rows_by_fit,
    unplaced_by_totals,
)

WORK = 4000  # questions to the rules, for one loss
_MAX_IMPROVED = 200  # instances; with more, counted work is too dear and seldom enough
_MAX_REMEMBERED = 1_000_000  # entries, over all the states that a search has seen

Allowance = Callable[[int], bool]  # takes some work, and says whether there was that much left
_Branch: TypeAlias = Generator["Arrangement | _Branch", None, None]


class WorkLimit:
    """An allowance that is counted, so that the outcome does not depend on a clock."""

    def __init__(self, amount: int = WORK, shared: "WorkLimit | None" = None) -> None:
        self._left, self._shared = amount, shared

    def __call__(self, amount: int) -> bool:
        self._left -= amount
        return self._left >= 0 and (not self._shared or self._shared(amount))


def arrange(
    ledger: Ledger, requests: Sequence[PlacementRequest], allowance: Allowance
) -> Arrangement:
    return improve(ledger, requests, arrange_greedily(ledger, requests), allowance)


def improve(
    ledger: Ledger, requests: Sequence[PlacementRequest], best: Arrangement, allowance: Allowance
) -> Arrangement:
    """First whether all fit, which prunes far more; then how few need be left out."""
    with suppress(_Spent):
        while not best.is_best and len(requests) <= _MAX_IMPROVED:
            best = _tightened(ledger, requests, best, allowance)
    return best


def decide(
    ledger: Ledger, requests: Sequence[PlacementRequest], best: Arrangement, allowance: Allowance
) -> Arrangement:
    """Only whether all fit, however many they are."""
    with suppress(_Spent):
        return best if best.is_decided else _tightened(ledger, requests, best, allowance)
    return best


def _tightened(
    ledger: Ledger, requests: Sequence[PlacementRequest], best: Arrangement, allowance: Allowance
) -> Arrangement:
    """One that meets the bound, or else the same with a higher bound."""
    found = _Search(ledger, requests, best.min_unplaced, allowance).run()
    return (found or best)._replace(min_unplaced=best.min_unplaced + (not found))


class _Spent(Exception):
    pass


class _Search:
    """For an arrangement that leaves no more than `spare` out."""

    def __init__(
        self, ledger: Ledger, requests: Sequence[PlacementRequest], spare: int, allowance: Allowance
    ) -> None:
        self._ledger, self._requests, self._spare, self._allowance = (
            ledger,
            requests,
            spare,
            allowance,
        )
        self._ordered = {
            request.replaces for request in requests if depends_on_order(ledger, request)
        }
        self._placements: list[Placement] = []
        self._path: list[object] = []
        self._seen: set[object] = set()
        self._remembered = 0

    def run(self) -> Arrangement | None:
        """Depth first, on a stack of its own, since it goes one deeper for each instance."""
        stack = [self._extend(group_by_kind(self._requests), 0)]
        try:
            while stack:
                step = next(stack[-1], None)
                if isinstance(step, Arrangement):
                    return step
                if step is None:
                    stack.pop()
                else:
                    stack.append(step)
            return None
        finally:
            for branch in reversed(stack):
                branch.close()  # which takes its placement out of the ledger

    def _extend(self, kinds: list[list[PlacementRequest]], skipped: int) -> _Branch:
        ledger, kinds = self._ledger, [kind for kind in kinds if kind]
        if skipped + sum(map(len, kinds)) <= self._spare:
            found = make_arrangement(self._requests, self._placements)
            if len(found.unplaced) <= self._spare:
                yield found
        if not kinds or skipped > self._spare:
            return
        if not self._allowance(len(kinds) + 2):
            raise _Spent
        turns = self._turns(kinds, skipped)
        # Where order does not matter, it is enough to branch on the one with the fewest hosts.
        for number in turns if self._ordered else turns[:1]:
            request, *others = kinds[number]
            asking, room = request_with_room(ledger, request)
            rest = [*kinds[:number], others, *kinds[number + 1 :]]
            rows = rows_by_fit(ledger, asking.service, room, tightest=True)
            for row in accepted_rows(ledger, asking, rows):
                for claims in _claims(ledger, asking, row):
                    placement = Placement(asking, ledger.table.names[row], claims)
                    yield from self._after(kind_of(request), placement, rest, skipped)
        if turns and not self._ordered:
            yield self._extend([kinds[n] for n in turns[1:]], skipped + len(kinds[turns[0]]))

    def _turns(self, kinds: list[list[PlacementRequest]], skipped: int) -> list[int]:
        """The kinds, those with the fewest hosts first; none if too many must be left out."""
        ledger = self._ledger
        rooms = [request_with_room(ledger, kind[0])[1] for kind in kinds]
        hosts = ledger.table.is_open if self._ordered else np.logical_or.reduce(rooms)
        short = sum(
            max(len(kind) - int(room.sum()), 0)
            for kind, room in zip(kinds, rooms, strict=True)
            if kind[0].replaces not in self._ordered
        )
        if skipped + max(short, unplaced_by_totals(ledger, kinds, hosts)) > self._spare:
            return []
        return sorted(range(len(kinds)), key=lambda n: (np.count_nonzero(rooms[n]), rooms[n].sum()))

    def _after(
        self, kind: object, placement: Placement, rest: list[list[PlacementRequest]], skipped: int
    ) -> _Branch:
        self._placements.append(placement)
        self._path.append((kind, placement.host, placement.claims))
        if self._is_new(rest):
            with self._ledger.trial() as trial:
                trial.place_all([placement])
                yield self._extend(rest, skipped)
        del self._placements[-1], self._path[-1]

    def _is_new(self, rest: list[list[PlacementRequest]]) -> bool:
        state = (
            frozenset(Counter(self._path).items()),
            frozenset(k[0].replaces for k in rest if k),
        )
        if state in self._seen:
            return False
        if self._remembered > _MAX_REMEMBERED:
            self._seen, self._remembered = set(), 0
        self._seen.add(state)
        self._remembered += sum(map(len, state))
        return True


def _claims(ledger: Ledger, asking: PlacementRequest, row: int) -> Iterator[tuple[str, ...]]:
    """With each choice of cards that differs in more than their names."""
    others = [c for c in ledger.claims(asking, ledger.table.names[row]) if not claimed_devices([c])]
    choices = []
    for request in asking.service.task.devices:
        cards = ledger.devices.of_kind(request.kind)
        alike: dict[tuple[int, str], list[str]] = {}
        for card in np.flatnonzero(cards.usable(request)[row]).tolist():
            device = cards.devices[row][card]
            claim = device_claim(device.id, request.share)
            alike.setdefault((int(cards.free[row, card]), device.model), []).append(claim)
        needed = cards.needed(request, row)
        lots = [(lot, claim) for lot in sorted(alike) for claim in alike[lot][:needed]]
        distinct: dict[object, list[str]] = {}
        for chosen in combinations(lots, needed):
            distinct.setdefault(tuple(lot for lot, _ in chosen), [claim for _, claim in chosen])
        choices.append(distinct.values())
    for cards_chosen in product(*choices):
        yield *others, *(claim for claims in cards_chosen for claim in claims)
