"""Moves that mend broken rules and unmet preferences, the most useful first."""

import heapq
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from serviced_sched.planning.balancing.draft import Draft
from serviced_sched.planning.balancing.evenness import size_of
from serviced_sched.planning.balancing.score import WEIGHTS, SlotId

_MAX_TRIED = 6  # hosts for one instance
# Of two instances that would mend the same, the one that minds less goes.
_RELUCTANCE = WEIGHTS["preference"] / 2


class Remedy(NamedTuple):
    change: float  # in the score
    slot: SlotId
    target: str


def mend(draft: Draft, budget: int, work_limit: int, *, again: bool = True) -> bool:
    """Returns whether anything moved. With `again`, what has moved already may move on."""
    card, began = draft.card, len(draft.steps)

    def remedy(slot: SlotId) -> Remedy | None:
        affordable = again if slot in draft.moved else len(draft.moved) < budget
        return _remedy(draft, slot) if affordable and card.work < work_limit else None

    while True:
        before = len(draft.steps)
        heap = sorted(filter(None, map(remedy, _suspects(draft))))
        while heap:
            stale = heapq.heappop(heap)
            if not (fresh := remedy(stale.slot)):
                continue
            if fresh.change > stale.change + _RELUCTANCE:  # another move has done part of its work
                heapq.heappush(heap, fresh)
            else:
                draft.move(fresh.slot, fresh.target)
        if len(draft.steps) == before:
            return before > began


def _suspects(draft: Draft) -> Iterator[SlotId]:
    """Those with a fault of their own, or of their service's as a whole."""
    faults = draft.card.faults
    services = {key for key, index in faults if index < 0}
    return (slot for slot in draft.copies if slot in faults or slot[0] in services)


def _remedy(draft: Draft, slot: SlotId) -> Remedy | None:
    card = draft.card
    willing = draft.is_light(slot) and draft.seeks_evenness(slot)
    if not card.is_broken(slot) and not (willing and card.usable[draft.row(slot)]):
        return None
    value, broken, penalty = card.value, card.broken, card.penalty
    for target in _candidates(draft, slot):
        if not draft.move(slot, target):
            continue
        mends = card.penalty < penalty and card.broken < broken + willing and card.value < value
        found = Remedy(
            card.value - value + _RELUCTANCE * (not willing), slot, draft.copies[slot].host
        )
        draft.undo(len(draft.steps) - 1)
        if mends:
            return found
    return None


def _candidates(draft: Draft, slot: SlotId) -> list[str]:
    """The best first. A strategy with aims of its own chooses for itself."""
    if not draft.seeks_evenness(slot):
        return [""]
    ledger, card, service, row = draft.ledger, draft.card, draft.service(slot), draft.row(slot)
    card.work += 1
    with ledger.without([draft.copies[slot]]):
        asking = service if service.disposable_data else ledger.for_slot(service, slot[1])
        allowed = draft.targets(slot) & (ledger.room(asking) > 0)
        costs = [*(cost for _, cost in card.judge.wishes(service)), card.judge.crowd(service)]
    if not card.is_broken(slot):
        allowed &= np.logical_or.reduce([cost < cost[row] for cost in costs])
    if not allowed.any():
        return []
    changes = card.evenness.after_moves(size_of(service)[:, None], np.array([row]))[0]
    rows = np.lexsort([changes.round(9), *reversed(costs)])
    return [draft.table.names[each] for each in rows[allowed[rows]][:_MAX_TRIED]]
