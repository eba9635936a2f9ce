"""Moves that mend broken rules and unmet preferences, the most useful first."""

import heapq
from collections.abc import Iterator

import numpy as np

from serviced_sched.planning.balancing.draft import Draft
from serviced_sched.planning.balancing.evenness import size_of
from serviced_sched.planning.balancing.score import WEIGHTS, SlotId

_MAX_TRIED = 6  # hosts for one instance
# Of two instances that would mend the same, the one that minds less goes.
_RELUCTANCE = WEIGHTS["preference"] / 2
_STILL_GOOD = 0.5  # of the gain that was expected


def mend(draft: Draft, budget: int, work_limit: int, *, again: bool = True) -> bool:
    """Returns whether anything moved. With `again`, what has moved already may move on."""
    card, began = draft.card, len(draft.steps)

    def make(slot: SlotId) -> float | None:
        affordable = again if slot in draft.moved else len(draft.moved) < budget
        return _remedy(draft, slot) if affordable and draft.may_work(work_limit) else None

    while True:
        before, heap = len(draft.steps), []
        changes: dict[object, float | None] = {}
        for slot in list(_suspects(draft)):
            copy = draft.copies[slot]
            alike = card.judge.kind(copy), copy.host, slot in draft.moved, draft.is_light(slot)
            if alike not in changes:
                changes[alike] = make(slot)
                draft.undo(before)
            if (change := changes[alike]) is not None:
                heap.append((change, slot))
        heap.sort()
        while heap:
            expected, slot = heapq.heappop(heap)
            # Where other moves have done most of its work, it waits its turn again.
            if (change := make(slot)) is not None and change > _STILL_GOOD * expected:
                draft.undo(len(draft.steps) - 1)
                heapq.heappush(heap, (change, slot))
        if len(draft.steps) == before:
            return before > began


def _suspects(draft: Draft) -> Iterator[SlotId]:
    """Those with a fault of their own, or of their service's as a whole."""
    faults = draft.card.faults
    services = {key for key, index in faults if index < 0}
    return (slot for slot in draft.copies if slot in faults or slot[0] in services)


def _remedy(draft: Draft, slot: SlotId) -> float | None:
    """Makes a move that mends something, if there is one. Returns the change in the score."""
    card = draft.card
    willing = draft.is_light(slot) and draft.seeks_evenness(slot)
    if not card.is_broken(slot) and not (willing and card.usable[draft.row(slot)]):
        return None
    value, broken, penalty = card.value, card.broken, card.penalty
    for target in _candidates(draft, slot):
        if not draft.move(slot, target):
            continue
        if card.penalty < penalty and card.broken < broken + willing and card.value < value:
            return min(card.value - value + _RELUCTANCE * (not willing), 0)
        draft.undo(len(draft.steps) - 1)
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
