"""Searches for moves that fix broken rules and unmet preferences.

If few instances have violations, the search tries a move for each, and makes the most useful moves
first. If many have, it starts with the worst violations. When no single move helps, it tries to
move another instance out of the way first. It repeats until nothing moves.
"""

import heapq
from collections.abc import Callable, Iterator
from typing import TypeAlias

import numpy as np

from serviced_sched.analysis.rebalance import work_units
from serviced_sched.analysis.rebalance.score import WEIGHTS, SlotId, slot_of
from serviced_sched.analysis.rebalance.trial_plan import Step, TrialPlan
from serviced_sched.placement import resources
from serviced_sched.placement.request import PlacementRequest
from serviced_sched.placement.rules.interface import Rule

_MAX_HOSTS_TRIED = 6  # The limit for one instance.
# If two moves would fix the same violation, this favours the instance that loses less by moving.
_RELUCTANCE_PENALTY = WEIGHTS["preference"] / 2
# A move is postponed if it now gains less than this share of what was expected.
_MIN_SHARE_OF_GAIN = 0.5
# With up to this many violators, a move is tried for each before any move is made.
_MAX_COMPARED = 128
_MAX_HOSTS_TO_CLEAR = 8  # The most hosts on which the search tries to make room for one instance.

_Attempt: TypeAlias = Callable[[SlotId], float | None]  # See `_try_fix`.


def fix_violations(
    plan: TrialPlan, max_moves: int, work_limit: int, *, may_move_again: bool = True
) -> bool:
    """Adds moves to `plan` that fix violations, and returns whether anything moved.

    With `may_move_again`, an instance that has already moved in this plan may move once more.
    """
    began = len(plan.steps)

    def may_move(*slots: SlotId) -> bool:
        if plan.groups:
            slots = tuple(member for slot in slots for member in plan.members(slot))
        new = sum(slot not in plan.moved for slot in slots)
        affordable = (may_move_again or new == len(slots)) and len(plan.moved) + new <= max_moves
        return affordable and plan.may_work(work_limit)

    def try_fix(slot: SlotId) -> float | None:
        return _try_fix(plan, slot, may_move) if may_move(slot) else None

    while True:
        before, violators = len(plan.steps), list(_find_violators(plan))
        are_few = len(violators) <= _MAX_COMPARED
        (_fix_by_gain if are_few else _fix_by_penalty)(plan, violators, try_fix)
        if len(plan.steps) == before:
            _make_room(plan, violators, may_move)
        if len(plan.steps) == before:
            return before > began


def _equivalence_key(plan: TrialPlan, slot: SlotId) -> object:
    """Returns a key that is equal for instances whose moves would have the same result."""
    assignment = plan.assignments[slot]
    return (
        plan.scorecard.checker.kind(assignment),
        assignment.host,
        slot in plan.moved,
        plan.is_cheap_to_move(slot),
    )


def _reluctance(plan: TrialPlan, slot: SlotId) -> float:
    """Returns what the instance loses by moving, in the units of the score."""
    moves_freely = plan.is_cheap_to_move(slot) and plan.wants_even_load(slot)
    if moves_freely and not plan.keeps_data(slot):
        return 0
    return _RELUCTANCE_PENALTY + plan.copy_price(slot)


def _fix_by_gain(plan: TrialPlan, violators: list[SlotId], try_fix: _Attempt) -> None:
    """Tries a move for each instance, and then makes the moves in the order of their gain."""
    before, heap, changes = len(plan.steps), [], dict[object, float | None]()
    best: tuple[float, list[Step]] = 0, list(plan.steps)
    for slot in violators:
        if (key := _equivalence_key(plan, slot)) not in changes:
            changes[key] = change = try_fix(slot)
            if change is not None and change < best[0]:
                best = change, list(plan.steps)
            plan.undo(before)
        if (change := changes[key]) is not None:
            heap.append((change, slot))
    heap.sort()
    while heap:
        expected, slot = heapq.heappop(heap)
        made = len(plan.steps)
        # If other moves have already brought most of its gain, this move goes back in the queue.
        if (change := try_fix(slot)) is not None and change > _MIN_SHARE_OF_GAIN * expected:
            plan.undo(made)
            heapq.heappush(heap, (change, slot))
    # Comparing the moves used up all the work, so keep the best one that was seen.
    if len(plan.steps) == before:
        plan.restore(best[1])


def _fix_by_penalty(plan: TrialPlan, violators: list[SlotId], try_fix: _Attempt) -> None:
    """Moves the instances with the highest penalty first, which needs no trial moves to rank."""
    scorecard, unfixable = plan.scorecard, set[object]()

    def entry(slot: SlotId) -> tuple[int, float, float, SlotId]:
        weight = plan.load(slot) @ scorecard.evenness.weight[:, plan.row(slot)]
        return -badness(slot), _reluctance(plan, slot), -float(weight), slot

    def badness(slot: SlotId) -> int:
        wants_separation = scorecard.checker.wants_separation(plan.service(slot))
        return scorecard.penalty_of(slot) + (
            int(plan.ledger.staying_counts(slot[0])[plan.row(slot)]) if wants_separation else 0
        )

    heap = sorted(map(entry, violators))
    scorecard.work += 2 * len(heap)
    while heap:
        expected, reluctance, weight, slot = heapq.heappop(heap)
        scorecard.work += 1
        if (current := -badness(slot)) > expected:
            heapq.heappush(heap, (current, reluctance, weight, slot))
        elif (
            current
            and (key := _equivalence_key(plan, slot)) not in unfixable
            and try_fix(slot) is None
        ):
            unfixable.add(key)


def _make_room(plan: TrialPlan, violators: list[SlotId], may_move: Callable[..., bool]) -> None:
    """Moves one other instance away, for each instance that breaks a rule and fits nowhere."""
    scorecard, unfixable, unmovable = plan.scorecard, set[object](), set[SlotId]()
    for slot in filter(scorecard.is_broken, violators):
        assignment, before, broken = plan.assignments[slot], len(plan.steps), scorecard.broken
        key = (
            scorecard.checker.kind(assignment),
            assignment.host if scorecard.checker.related(plan.service(slot)) else "",
        )
        if key in unfixable or not may_move(slot):
            continue
        for other in _find_in_the_way(plan, slot, unmovable):
            if not may_move(slot, other):
                continue
            host = plan.assignments[other].host
            targets = _find_candidates(plan, other, anywhere=True)
            if not any(plan.move_without_penalty(other, target) for target in targets):
                unmovable.add(other)
            elif plan.move(slot, host) and scorecard.broken < broken:
                break
            plan.undo(before)
        else:
            unfixable.add(key)


def _find_in_the_way(plan: TrialPlan, slot: SlotId, unmovable: set[SlotId]) -> Iterator[SlotId]:
    """Yields the instances whose place this one could take, the smallest on each host first."""
    ledger, table, scorecard, service = plan.ledger, plan.table, plan.scorecard, plan.service(slot)
    hosts = plan.open_targets & ledger.scope(service)
    hosts[plan.row(slot)] = False
    size = plan.reserved(slot)
    shortfall = resources.shortfall(table, size)
    rows = np.argsort((shortfall / np.maximum(size, 1)[:, None]).sum(0), kind="stable")
    scorecard.work += work_units.RULE_QUERY
    hosts_tried = 0
    for row in rows[hosts[rows]].tolist():
        others = [slot_of(assignment) for assignment in ledger.assignments_on(table.names[row])]
        scorecard.work += len(others)
        candidates = (s for s in others if s in plan.assignments and s not in unmovable)
        sizes = {s: plan.reserved(s) for s in candidates}
        enough = [s for s in sizes if plan.row(s) == row and (sizes[s] >= shortfall[:, row]).all()]
        movable = list(filter(plan.is_cheap_to_move, enough))
        for other in sorted(
            movable, key=lambda s: (plan.keeps_data(s), plan.copy_price(s), *sizes[s], s)
        ):
            scorecard.work += scorecard.checker.query_cost(service)
            with ledger.trial() as trial:
                plan.take_out(trial, slot)
                trial.remove([plan.assignments[each] for each in plan.members(other)])
                fits = ledger.room(_make_request(plan, slot))[row] > 0
            if fits:
                yield other
        if (hosts_tried := hosts_tried + bool(movable)) == _MAX_HOSTS_TO_CLEAR:
            return


def _make_request(plan: TrialPlan, slot: SlotId) -> PlacementRequest:
    """Returns the request for a move. An instance with disposable data may leave its disks."""
    service = plan.service(slot)
    if service.disposable_data and slot not in plan.groups:
        return PlacementRequest(service)
    return plan.ledger.request(service, slot[1])


def _find_violators(plan: TrialPlan) -> Iterator[SlotId]:
    """Yields the slots that have a violation, or whose service as a whole has one."""
    violations = plan.scorecard.violations
    services = {key for key, index in violations if index < 0}
    return (slot for slot in plan.assignments if slot in violations or slot[0] in services)


def _try_fix(plan: TrialPlan, slot: SlotId, may_move: Callable[..., bool]) -> float | None:
    """Makes a move that fixes a violation, and returns the change in the score.

    Returns None, and changes nothing, if there is no such move.
    """
    scorecard = plan.scorecard
    moves_freely = plan.is_cheap_to_move(slot) and plan.wants_even_load(slot)
    if not scorecard.is_broken(slot) and not (moves_freely and scorecard.usable[plan.row(slot)]):
        return None
    value, broken, penalty = scorecard.value, scorecard.broken, scorecard.penalty
    made, was_broken = len(plan.steps), scorecard.is_broken(slot)
    for target in _find_candidates(plan, slot):
        if not plan.move(slot, target):
            continue
        if was_broken and scorecard.broken >= broken:
            _move_followers(plan, made, may_move)
        # An instance that does not move freely has to fix a broken rule.
        max_broken = broken if moves_freely else broken - 1
        if (
            scorecard.penalty < penalty
            and scorecard.broken <= max_broken
            and scorecard.value + plan.copy_price(slot) < value
        ):
            return min(scorecard.value - value + _reluctance(plan, slot), 0)
        plan.undo(made)
    return None


def _move_followers(plan: TrialPlan, position: int, may_move: Callable[..., bool]) -> None:
    """Moves the instances whose affinity the steps from this position on have broken."""
    joining = {rule.name for rule in plan.ledger.rules_with(Rule.services_to_join)}
    while position < len(plan.steps):
        for slot, violations in plan.steps[position].violations_after.items():
            is_left_behind = not joining.isdisjoint(violations.broken) and slot in plan.assignments
            if is_left_behind and slot not in plan.moved and may_move(slot):
                any(plan.move(slot, target) for target in _find_candidates(plan, slot))
        position += 1


def _find_candidates(plan: TrialPlan, slot: SlotId, *, anywhere: bool = False) -> list[str]:
    """Returns the hosts to try, best first.

    If the service's strategy does not aim for an even load, this returns one empty name, which lets
    the strategy choose.
    """
    if not plan.wants_even_load(slot):
        return [""]
    ledger = plan.ledger
    scorecard = plan.scorecard
    service = plan.service(slot)
    row = plan.row(slot)
    scorecard.work += 2 * scorecard.checker.query_cost(service)
    with ledger.trial() as trial:
        plan.take_out(trial, slot)
        request = _make_request(plan, slot)
        allowed = plan.find_targets(slot) & (ledger.room(request) > 0)
        ranks = [
            *(preference.cost for preference in scorecard.checker.list_preferences(service)),
            scorecard.checker.count_siblings(service),
        ]
    if not anywhere and not scorecard.is_broken(slot):
        allowed &= np.logical_or.reduce([cost < cost[row] for cost in ranks])
    if not allowed.any():
        return []
    changes = scorecard.evenness.change_from_moves(plan.load(slot)[:, None], np.array([row]))[0]
    rows = np.lexsort([changes.round(9), ~plan.fits_by_estimates(slot), *reversed(ranks)])
    return [plan.table.names[each] for each in rows[allowed[rows]][:_MAX_HOSTS_TRIED]]
