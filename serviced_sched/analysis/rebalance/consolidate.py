"""Searches for moves that empty whole hosts, for `rebalance --consolidate`.

A greedy stage goes through the hosts from the least used to the most used. It tries to move all of
a host's instances, largest first, to hosts that stay in use, and undoes those moves if any instance
does not fit. It does this for three orders of the hosts, and keeps the plan that leaves the fewest
hosts in use. If data may move, it tries each order with the hosts that have the least data first
too, and of two plans that empty as many hosts it keeps the one that copies less.

The packing search then starts from that plan. See `repack.py`.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from serviced_sched.analysis.packing.usage import (
    assignments_using,
    find_used_hosts,
    packed_free,
    packed_size,
)
from serviced_sched.analysis.rebalance.evenness import Numbers
from serviced_sched.analysis.rebalance.repack import repack
from serviced_sched.analysis.rebalance.score import SlotId, slot_of
from serviced_sched.analysis.rebalance.trial_plan import TrialPlan
from serviced_sched.placement import resources
from serviced_sched.placement.table import Mask, Vector

_MAX_HOSTS_TRIED = 6  # The limit for one instance.
_MAX_BACKTRACKS = 24  # The limit for one host.


class _Order(NamedTuple):
    number: int  # which of the three
    least_data_first: bool


def empty_hosts(plan: TrialPlan, max_moves: int, work: int) -> None:
    """Leaves in `plan` the moves that empty the most hosts. `work` limits each stage."""
    _empty_greedily(plan, max_moves, work)
    greedy, greedy_rank = list(plan.steps), _rank(plan)
    repack(plan, max_moves, work)
    if _rank(plan) >= greedy_rank:
        plan.restore(greedy)
    elif not plan.is_cut_short:
        # The new packing may have room for instances that the packing search could not move.
        _empty_greedily(plan, max_moves, work)


def _empty_greedily(plan: TrialPlan, max_moves: int, work: int) -> None:
    """Adds moves to the plan that empty hosts without disturbing the others.

    Starting with the hosts that are cheapest to empty does not always empty the most, so several
    orders are tried.
    """
    best = first = list(plan.steps)
    best_rank = _rank(plan)
    end = plan.scorecard.work + work
    by_data = (True, False) if plan.groups else (False,)
    orders = [_Order(number, each) for each in by_data for number in range(3)]
    for order in orders:
        plan.restore(first)
        # Each order gets half of the remaining work, so the first gets the most. One complete plan
        # is worth more than three that are cut short.
        limit = (plan.scorecard.work + end) // 2
        while _empty_in_order(plan, order, max_moves, limit) or (
            # A second run would try every order, so this run must leave no host that any of them
            # could empty.
            any(
                _empty_in_order(plan, other, max_moves, limit) for other in orders if other != order
            )
        ):
            pass
        is_complete = len(plan.steps) == len(plan.moved) or plan.replay(plan.moved, end)
        if is_complete and (rank := _rank(plan)) < best_rank:
            best, best_rank = list(plan.steps), rank
    plan.restore(best)


def _rank(plan: TrialPlan) -> tuple[int, float, int]:
    """Returns a sort key, which is lowest for the best plan."""
    return (
        int(find_used_hosts(plan.ledger).sum()),
        round(plan.price_of_copies(), 12),
        len(plan.moved),
    )


def _prices_of_leaving(plan: TrialPlan) -> Numbers:
    """Returns, for each host, the price of copying its data."""
    prices = np.zeros(len(plan.table))
    for slot, group in plan.groups.items():
        if slot == group.slots[0]:
            prices[plan.row(slot)] += group.price
    return prices


def _empty_in_order(plan: TrialPlan, order: _Order, max_moves: int, work_limit: int) -> bool:
    """Tries to empty each host once, in one of the orders. Returns whether any was emptied."""
    table, used, progress = plan.table, find_used_hosts(plan.ledger), False
    keys = [
        (table.used_memory, table.instances),
        (table.instances, table.total_cpu, table.total_memory),
        (table.instances, table.used_cpu, table.used_memory),
    ]
    by_data = (_prices_of_leaving(plan),) if order.least_data_first else ()
    rows = np.lexsort((*keys[order.number], *by_data))
    # The hosts that would be emptied last are filled first.
    host_ranks = np.argsort(rows)
    for row in rows[used[rows]].tolist():
        using = map(slot_of, assignments_using(plan.ledger, table.names[row]))
        # A completed instance keeps no host in use, but it moves with those that share its data.
        slots = list(dict.fromkeys(member for slot in using for member in plan.members(slot)))
        if not _may_all_leave(plan, slots, row) or not plan.may_work(work_limit):
            continue
        if len(plan.moved.keys() | slots) > max_moves:
            continue
        began, others = len(plan.steps), used & ~table.only(table.names[row])
        plan.open_targets = others & plan.scorecard.usable
        if _has_room(plan, slots) and _move_all(plan, slots, host_ranks):
            # A new standby goes where the leader will put it, which may be an empty host.
            if all(others[table.row[c.host]] for step in plan.steps[began:] for c in step.added):
                used, progress = others, True
            else:
                plan.undo(began)
    plan.open_targets = plan.scorecard.usable
    return progress


def _may_all_leave(plan: TrialPlan, slots: list[SlotId], row: int) -> bool:
    return all(
        s in plan.assignments and plan.row(s) == row and plan.is_cheap_to_move(s) for s in slots
    )


def _has_room(plan: TrialPlan, slots: list[SlotId]) -> bool:
    wanted = resources.total_size(map(plan.service, slots))
    return resources.totals_fit(plan.table, plan.open_targets, wanted)


def _move_all(plan: TrialPlan, slots: list[SlotId], host_ranks: Vector) -> bool:
    """Moves all of these instances, or none of them. Returns whether they moved.

    The largest goes first. If a later one does not fit, a few earlier choices are tried again.
    """
    slots = [slot for slot in slots if plan.members(slot)[0] == slot]
    slots.sort(key=lambda slot: ((-plan.load(slot)).tolist(), slot))
    choices, retries = list[Iterator[str]](), _MAX_BACKTRACKS
    targets = plan.open_targets
    marks = [len(plan.steps)]  # The number of steps before each choice.
    while (depth := len(marks) - 1) < len(slots):
        plan.open_targets = targets & _fits_when_packed(plan, slots[depth])
        if depth == len(choices):
            choices.append(iter(_find_candidates(plan, slots[depth], host_ranks)))
        if any(plan.move_without_penalty(slots[depth], target) for target in choices[depth]):
            marks.append(len(plan.steps))
            continue
        retries -= 1
        if not depth or not retries:
            plan.undo(marks[0])
            return False
        choices.pop()
        marks.pop()
        plan.undo(marks[-1])
    return True


def _fits_when_packed(plan: TrialPlan, slot: SlotId) -> Mask:
    if not plan.ledger.estimated_services:
        return np.ones(len(plan.table), bool)
    size = np.sum([packed_size(plan.ledger, plan.service(s)) for s in plan.running(slot)], 0)
    fits: Mask = (size[:, None] <= packed_free(plan.table).clip(0)).all(0)
    fits[plan.too_busy_for(slot)] = False
    return fits


def _find_candidates(plan: TrialPlan, slot: SlotId, host_ranks: Vector) -> list[str]:
    """Returns the hosts to try, best first. An empty name lets the service's strategy choose."""
    service = plan.service(slot)
    if not plan.scorecard.checker.traits(service).objective:
        return [""]
    with plan.ledger.trial() as trial:
        plan.take_out(trial, slot)
        rows = np.flatnonzero(plan.find_targets(slot) & (plan.ledger.room(plan.request(slot)) > 0))
    return [plan.table.names[row] for row in rows[np.argsort(-host_ranks[rows])][:_MAX_HOSTS_TRIED]]
