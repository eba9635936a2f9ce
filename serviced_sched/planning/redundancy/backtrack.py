"""Searches all the arrangements of one loss, until a work limit is reached.

The search starts from the greedy result. It goes depth first: it picks a kind of instance, tries
each host and each choice of devices that the rules allow, and undoes the placement if the rest do
not fit. It skips states that it has seen, and branches in which too many instances must stay
unplaced.
"""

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

WORK = 4000  # The search for one loss may ask the rules this many questions.
# With more instances than this, a search is expensive and seldom ends within its limit.
_MAX_INSTANCES = 200
_MAX_REMEMBERED = 1_000_000  # This limits the total size of the states that a search remembers.

# An allowance takes an amount of work, and returns whether that much was left.
Allowance = Callable[[int], bool]
_Branch: TypeAlias = Generator["Arrangement | _Branch", None, None]


class WorkLimit:
    """An allowance that counts work, so that the result does not depend on a clock."""

    def __init__(self, amount: int = WORK, shared: "WorkLimit | None" = None) -> None:
        self._left, self._shared = amount, shared

    def __call__(self, amount: int) -> bool:
        self._left -= amount
        return self._left >= 0 and (not self._shared or self._shared(amount))


def arrange(
    ledger: Ledger, requests: Sequence[PlacementRequest], allowance: Allowance
) -> Arrangement:
    """Returns the best arrangement that the greedy passes and then the search can find."""
    return improve(ledger, requests, arrange_greedily(ledger, requests), allowance)


def improve(
    ledger: Ledger, requests: Sequence[PlacementRequest], best: Arrangement, allowance: Allowance
) -> Arrangement:
    """Searches for an arrangement that leaves fewer instances unplaced than `best` does.

    It first asks whether all fit, which prunes far more branches, and then allows one more unplaced
    instance at a time.
    """
    with suppress(_OutOfWork):
        while not best.is_best and len(requests) <= _MAX_INSTANCES:
            best = _search_at_bound(ledger, requests, best, allowance)
    return best


def decide(
    ledger: Ledger, requests: Sequence[PlacementRequest], best: Arrangement, allowance: Allowance
) -> Arrangement:
    """Searches only for whether all the instances fit, however many there are."""
    with suppress(_OutOfWork):
        return best if best.is_decided else _search_at_bound(ledger, requests, best, allowance)
    return best


def _search_at_bound(
    ledger: Ledger, requests: Sequence[PlacementRequest], best: Arrangement, allowance: Allowance
) -> Arrangement:
    """Returns an arrangement that meets the lower bound, or else `best` with a higher bound."""
    found = _Search(ledger, requests, best.min_unplaced, allowance).run()
    return (found or best)._replace(min_unplaced=best.min_unplaced + (not found))


class _OutOfWork(Exception):
    """The allowance is used up."""


class _Search:
    """Searches for an arrangement that leaves at most `max_unplaced` instances unplaced."""

    def __init__(
        self,
        ledger: Ledger,
        requests: Sequence[PlacementRequest],
        max_unplaced: int,
        allowance: Allowance,
    ) -> None:
        self._ledger, self._requests = ledger, requests
        self._max_unplaced, self._allowance = max_unplaced, allowance
        self._order_dependent = {
            request.replaces for request in requests if depends_on_order(ledger, request)
        }
        self._placements: list[Placement] = []
        self._path: list[object] = []
        self._seen: set[object] = set()
        self._remembered = 0

    def run(self) -> Arrangement | None:
        """Searches depth first. It keeps its own stack, as each instance adds a level."""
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
                branch.close()  # This removes the branch's placement from the ledger.

    def _extend(self, kinds: list[list[PlacementRequest]], skipped: int) -> _Branch:
        ledger, kinds = self._ledger, [kind for kind in kinds if kind]
        if skipped + sum(map(len, kinds)) <= self._max_unplaced:
            found = make_arrangement(self._requests, self._placements)
            if len(found.unplaced) <= self._max_unplaced:
                yield found
        if not kinds or skipped > self._max_unplaced:
            return
        if not self._allowance(len(kinds) + 2):
            raise _OutOfWork
        to_try = self._kinds_to_try(kinds, skipped)
        # If the order does not matter, it is enough to branch on the kind with the fewest hosts.
        for number in to_try if self._order_dependent else to_try[:1]:
            request, *others = kinds[number]
            variant, room = request_with_room(ledger, request)
            rest = [*kinds[:number], others, *kinds[number + 1 :]]
            rows = rows_by_fit(ledger, variant.service, room, tightest=True)
            for row in accepted_rows(ledger, variant, rows):
                for claims in _claim_choices(ledger, variant, row):
                    placement = Placement(variant, ledger.table.names[row], claims)
                    yield from self._try_placement(kind_of(request), placement, rest, skipped)
        if to_try and not self._order_dependent:
            yield self._extend([kinds[n] for n in to_try[1:]], skipped + len(kinds[to_try[0]]))

    def _kinds_to_try(self, kinds: list[list[PlacementRequest]], skipped: int) -> list[int]:
        """Returns the positions of the kinds, those with the fewest hosts first.

        Returns an empty list if too many instances must stay unplaced.
        """
        ledger = self._ledger
        rooms = [request_with_room(ledger, kind[0])[1] for kind in kinds]
        hosts = ledger.table.is_open if self._order_dependent else np.logical_or.reduce(rooms)
        short = sum(
            max(len(kind) - int(room.sum()), 0)
            for kind, room in zip(kinds, rooms, strict=True)
            if kind[0].replaces not in self._order_dependent
        )
        if skipped + max(short, unplaced_by_totals(ledger, kinds, hosts)) > self._max_unplaced:
            return []
        return sorted(range(len(kinds)), key=lambda n: (np.count_nonzero(rooms[n]), rooms[n].sum()))

    def _try_placement(
        self, kind: object, placement: Placement, rest: list[list[PlacementRequest]], skipped: int
    ) -> _Branch:
        """Makes a placement, yields the branch that follows from it, and then undoes it."""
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


def _claim_choices(
    ledger: Ledger, variant: PlacementRequest, row: int
) -> Iterator[tuple[str, ...]]:
    """Yields the claims for each choice of devices that differs in more than their ids."""
    others = [
        claim
        for claim in ledger.claims(variant, ledger.table.names[row])
        if not claimed_devices([claim])
    ]
    choices = []
    for request in variant.service.task.devices:
        devices = ledger.devices.of_kind(request.kind)
        alike: dict[tuple[int, str], list[str]] = {}
        for column in np.flatnonzero(devices.usable(request)[row]).tolist():
            device = devices.devices[row][column]
            claim = device_claim(device.id, request.share)
            alike.setdefault((int(devices.free[row, column]), device.model), []).append(claim)
        needed = devices.needed(request, row)
        options = [(group, claim) for group in sorted(alike) for claim in alike[group][:needed]]
        distinct: dict[object, list[str]] = {}
        for chosen in combinations(options, needed):
            distinct.setdefault(tuple(group for group, _ in chosen), [claim for _, claim in chosen])
        choices.append(distinct.values())
    for devices_chosen in product(*choices):
        yield *others, *(claim for claims in devices_chosen for claim in claims)
