"""Emptying whole hosts into those that stay in use."""

from collections.abc import Iterator

import numpy as np

from serviced_sched.analysis.rebalance.score import SlotId, slot_of
from serviced_sched.analysis.rebalance.trial import Step, TrialPlan
from serviced_sched.model.service import PER_HOST
from serviced_sched.placement import resources
from serviced_sched.placement.request import PlacementRequest
from serviced_sched.placement.table import Mask, Vector

_MAX_TRIED = 6  # hosts for one instance
_SECOND_THOUGHTS = 24  # for one host


def visitors(draft: TrialPlan, host: str) -> list[SlotId]:
    """Per-host instances do not keep a host in use. A standby does."""
    assignments = (
        assignment for assignment in draft.ledger.assignments_on(host) if assignment.goal != "stop"
    )
    return [
        slot_of(c) for c in assignments if draft.ledger.service(c.service).instances != PER_HOST
    ]


def in_use(draft: TrialPlan) -> Mask:
    return draft.table.column(lambda host: bool(visitors(draft, host.name))) > 0


def empty_hosts(draft: TrialPlan, budget: int, work: int) -> None:
    """The hosts that are cheapest to empty are not always the most, so a few orders are tried."""
    best: list[Step] = []
    least = int(in_use(draft).sum()), 0
    end = draft.card.work + work
    for order in range(3):
        draft.undo()
        # The first has the most, as a whole plan is worth more than three that are cut short.
        limit = (draft.card.work + end) // 2
        while _sweep(draft, order, budget, limit) or (
            # A later run would try every order, so this one must leave nothing for any of them.
            any(_sweep(draft, other, budget, limit) for other in range(3) if other != order)
        ):
            pass
        is_whole = len(draft.steps) == len(draft.moved) or draft.replay(draft.moved, end)
        if is_whole and (outcome := (int(in_use(draft).sum()), len(draft.moved))) < least:
            best, least = list(draft.steps), outcome
    draft.restore(best)


def _sweep(draft: TrialPlan, order: int, budget: int, work_limit: int) -> bool:
    table, used, progress = draft.table, in_use(draft), False
    keys = [
        (table.used_memory, table.instances),
        (table.instances, table.total_cpu, table.total_memory),
        (table.instances, table.used_cpu, table.used_memory),
    ]
    rows = np.lexsort(keys[order])
    # Those that are to be emptied last are filled first.
    standing = np.argsort(rows)
    for row in rows[used[rows]].tolist():
        slots = visitors(draft, table.names[row])
        if not _may_leave(draft, slots, row) or not draft.may_work(work_limit):
            continue
        if len(draft.moved.keys() | slots) > budget:
            continue
        began, others = len(draft.steps), used & ~table.only(table.names[row])
        draft.takers = others & draft.card.usable
        if _has_room(draft, slots) and _empty(draft, slots, standing):
            # A new standby goes where the leader will put it, which may be an empty host.
            if all(others[table.row[c.host]] for step in draft.steps[began:] for c in step.come):
                used, progress = others, True
            else:
                draft.undo(began)
    draft.takers = draft.card.usable
    return progress


def _may_leave(draft: TrialPlan, slots: list[SlotId], row: int) -> bool:
    return all(s in draft.assignments and draft.row(s) == row and draft.is_light(s) for s in slots)


def _has_room(draft: TrialPlan, slots: list[SlotId]) -> bool:
    wanted = resources.total_size(map(draft.service, slots))
    return resources.totals_fit(draft.table, draft.takers, wanted)


def _empty(draft: TrialPlan, slots: list[SlotId], standing: Vector) -> bool:
    """The largest first, going back on a few choices if the rest then do not fit. All or none."""
    slots = sorted(slots, key=lambda s: (-draft.service(s).memory, -draft.service(s).cpu, s))
    began, choices, retries = len(draft.steps), list[Iterator[str]](), _SECOND_THOUGHTS
    while (depth := len(draft.steps) - began) < len(slots):
        if depth == len(choices):
            choices.append(iter(_candidates(draft, slots[depth], standing)))
        if any(draft.move_harmlessly(slots[depth], target) for target in choices[depth]):
            continue
        retries -= 1
        if not depth or not retries:
            draft.undo(began)
            return False
        choices.pop()
        draft.undo(began + depth - 1)
    return True


def _candidates(draft: TrialPlan, slot: SlotId, standing: Vector) -> list[str]:
    service = draft.service(slot)
    if not draft.card.judge.traits(service).objective:
        return [""]
    with draft.ledger.trial() as trial:
        trial.remove([draft.assignments[slot]])
        rows = np.flatnonzero(
            draft.targets(slot) & (draft.ledger.room(PlacementRequest(service)) > 0)
        )
    return [draft.table.names[row] for row in rows[np.argsort(-standing[rows])][:_MAX_TRIED]]
