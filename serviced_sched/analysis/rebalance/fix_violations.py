"""Moves that mend broken rules and unmet preferences, the most useful first."""

import heapq
from collections.abc import Callable, Iterator
from typing import TypeAlias

import numpy as np

from serviced_sched.analysis.rebalance import costs
from serviced_sched.analysis.rebalance.score import WEIGHTS, SlotId, size_of, slot_of
from serviced_sched.analysis.rebalance.trial import Step, TrialPlan
from serviced_sched.placement import resources
from serviced_sched.placement.request import PlacementRequest
from serviced_sched.placement.rules.interface import Rule

_MAX_TRIED = 6  # hosts for one instance
# Of two instances that would mend the same, the one that minds less goes.
_RELUCTANCE = WEIGHTS["preference"] / 2
_STILL_GOOD = 0.5  # of the gain that was expected
_MAX_COMPARED = 128  # suspects whose moves are all tried before one is made
_MAX_CLEARED = 8  # hosts that are looked at for one instance, to make room there

Attempt: TypeAlias = Callable[[SlotId], float | None]  # as `_remedy`


def mend(draft: TrialPlan, budget: int, work_limit: int, *, again: bool = True) -> bool:
    """Returns whether anything moved. With `again`, what has moved already may move on."""
    began = len(draft.steps)

    def may_move(*slots: SlotId) -> bool:
        new = sum(slot not in draft.moved for slot in slots)
        affordable = (again or new == len(slots)) and len(draft.moved) + new <= budget
        return affordable and draft.may_work(work_limit)

    def make(slot: SlotId) -> float | None:
        return _remedy(draft, slot, may_move) if may_move(slot) else None

    while True:
        before, suspects = len(draft.steps), list(_suspects(draft))
        is_cheap = len(suspects) <= _MAX_COMPARED
        (_best_first if is_cheap else _worst_first)(draft, suspects, make)
        if len(draft.steps) == before:
            _clear_room(draft, suspects, may_move)
        if len(draft.steps) == before:
            return before > began


def _alike(draft: TrialPlan, slot: SlotId) -> object:
    assignment = draft.assignments[slot]
    return (
        draft.card.judge.kind(assignment),
        assignment.host,
        slot in draft.moved,
        draft.is_light(slot),
    )


def _best_first(draft: TrialPlan, suspects: list[SlotId], make: Attempt) -> None:
    before, heap, changes = len(draft.steps), [], dict[object, float | None]()
    best: tuple[float, list[Step]] = 0, list(draft.steps)
    for slot in suspects:
        if (alike := _alike(draft, slot)) not in changes:
            changes[alike] = change = make(slot)
            if change is not None and change < best[0]:
                best = change, list(draft.steps)
            draft.undo(before)
        if (change := changes[alike]) is not None:
            heap.append((change, slot))
    heap.sort()
    while heap:
        expected, slot = heapq.heappop(heap)
        made = len(draft.steps)
        # Where other moves have done most of its work, it waits its turn again.
        if (change := make(slot)) is not None and change > _STILL_GOOD * expected:
            draft.undo(made)
            heapq.heappush(heap, (change, slot))
    if len(draft.steps) == before:  # the comparing took all the work
        draft.restore(best[1])


def _worst_first(draft: TrialPlan, suspects: list[SlotId], make: Attempt) -> None:
    """Goes by what is wrong with each, which is known without trying any move."""
    card, stuck = draft.card, set[object]()

    def entry(slot: SlotId) -> tuple[int, bool, float, SlotId]:
        willing = draft.is_light(slot) and draft.seeks_evenness(slot)
        weight = size_of(draft.service(slot)) @ card.evenness.weight[:, draft.row(slot)]
        return -blame(slot), not willing, -float(weight), slot

    def blame(slot: SlotId) -> int:
        minds = card.judge.minds_company(draft.service(slot))
        return card.blame(slot) + (
            int(draft.ledger.staying_counts(slot[0])[draft.row(slot)]) if minds else 0
        )

    heap = sorted(map(entry, suspects))
    card.work += 2 * len(heap)
    while heap:
        expected, unwilling, weight, slot = heapq.heappop(heap)
        card.work += 1
        if (current := -blame(slot)) > expected:
            heapq.heappush(heap, (current, unwilling, weight, slot))
        elif current and (alike := _alike(draft, slot)) not in stuck and make(slot) is None:
            stuck.add(alike)


def _clear_room(draft: TrialPlan, suspects: list[SlotId], may_move: Callable[..., bool]) -> None:
    """For those that break a rule and fit nowhere: one other instance moves first."""
    card, stuck, cornered = draft.card, set[object](), set[SlotId]()
    for slot in filter(card.is_broken, suspects):
        assignment, before, broken = draft.assignments[slot], len(draft.steps), card.broken
        alike = (
            card.judge.kind(assignment),
            assignment.host if card.judge.related(draft.service(slot)) else "",
        )
        if alike in stuck or not may_move(slot):
            continue
        for other in _in_the_way(draft, slot, cornered):
            if not may_move(slot, other):
                continue
            host = draft.assignments[other].host
            targets = _candidates(draft, other, anywhere=True)
            if not any(draft.move_harmlessly(other, target) for target in targets):
                cornered.add(other)
            elif draft.move(slot, host) and card.broken < broken:
                break
            draft.undo(before)
        else:
            stuck.add(alike)


def _in_the_way(draft: TrialPlan, slot: SlotId, cornered: set[SlotId]) -> Iterator[SlotId]:
    """Those whose place the instance could take. The smallest come first."""
    ledger, table, card, service = draft.ledger, draft.table, draft.card, draft.service(slot)
    asking = _request(draft, slot)
    hosts = draft.takers & ledger.scope(service)
    hosts[draft.row(slot)] = False
    size = resources.size(service)
    lack = resources.shortfall(table, size)
    rows = np.argsort((lack / np.maximum(size, 1)[:, None]).sum(0), kind="stable")
    card.work += costs.QUESTION
    looked = 0
    for row in rows[hosts[rows]].tolist():
        others = [slot_of(assignment) for assignment in ledger.assignments_on(table.names[row])]
        card.work += len(others)
        sizes = {
            s: size_of(draft.service(s))
            for s in others
            if s in draft.assignments and s not in cornered
        }
        enough = [s for s in sizes if draft.row(s) == row and (sizes[s] >= lack[:, row]).all()]
        loose = list(filter(draft.is_light, enough))
        for other in sorted(loose, key=lambda s: (*sizes[s], s)):
            card.work += card.judge.price(service)
            with ledger.trial() as trial:
                trial.remove([draft.assignments[slot], draft.assignments[other]])
                fits = ledger.room(asking)[row] > 0
            if fits:
                yield other
        if (looked := looked + bool(loose)) == _MAX_CLEARED:
            return


def _request(draft: TrialPlan, slot: SlotId) -> PlacementRequest:
    """An instance with disposable data may leave its disks behind."""
    service = draft.service(slot)
    if service.disposable_data:
        return PlacementRequest(service)
    return draft.ledger.request(service, slot[1])


def _suspects(draft: TrialPlan) -> Iterator[SlotId]:
    """Those with a fault of their own, or of their service's as a whole."""
    faults = draft.card.faults
    services = {key for key, index in faults if index < 0}
    return (slot for slot in draft.assignments if slot in faults or slot[0] in services)


def _remedy(draft: TrialPlan, slot: SlotId, may_move: Callable[..., bool]) -> float | None:
    """Makes a move that mends something, if there is one. Returns the change in the score."""
    card = draft.card
    willing = draft.is_light(slot) and draft.seeks_evenness(slot)
    if not card.is_broken(slot) and not (willing and card.usable[draft.row(slot)]):
        return None
    value, broken, penalty = card.value, card.broken, card.penalty
    made, was_broken = len(draft.steps), card.is_broken(slot)
    for target in _candidates(draft, slot):
        if not draft.move(slot, target):
            continue
        if was_broken and card.broken >= broken:
            _bring_followers(draft, may_move)
        if card.penalty < penalty and card.broken < broken + willing and card.value < value:
            return min(card.value - value + _RELUCTANCE * (not willing), 0)
        draft.undo(made)
    return None


def _bring_followers(draft: TrialPlan, may_move: Callable[..., bool]) -> None:
    """Move the instances whose affinity the last move broke, and then those that follow them."""
    position = len(draft.steps) - 1
    joining = {rule.name for rule in draft.ledger.rules_with(Rule.services_to_join)}
    while position < len(draft.steps):
        for slot, faults in draft.steps[position].outcome.items():
            is_left = not joining.isdisjoint(faults.broken) and slot in draft.assignments
            if is_left and slot not in draft.moved and may_move(slot):
                any(draft.move(slot, target) for target in _candidates(draft, slot))
        position += 1


def _candidates(draft: TrialPlan, slot: SlotId, *, anywhere: bool = False) -> list[str]:
    """The best first. A strategy with aims of its own chooses for itself."""
    if not draft.seeks_evenness(slot):
        return [""]
    ledger, card, service, row = draft.ledger, draft.card, draft.service(slot), draft.row(slot)
    card.work += 2 * card.judge.price(service)
    with ledger.trial() as trial:
        trial.remove([draft.assignments[slot]])
        asking = _request(draft, slot)
        allowed = draft.targets(slot) & (ledger.room(asking) > 0)
        ranks = [*(wish.cost for wish in card.judge.wishes(service)), card.judge.crowd(service)]
    if not anywhere and not card.is_broken(slot):
        allowed &= np.logical_or.reduce([cost < cost[row] for cost in ranks])
    if not allowed.any():
        return []
    changes = card.evenness.after_moves(size_of(service)[:, None], np.array([row]))[0]
    rows = np.lexsort([changes.round(9), *reversed(ranks)])
    return [draft.table.names[each] for each in rows[allowed[rows]][:_MAX_TRIED]]
