"""Runs the packing search on a trial plan, which may also move instances between hosts that stay.

The search knows the room on each host at every move, but the other rules only for the end result.
So the trial plan may refuse a move. The search then runs again, with less freedom.
"""

from collections.abc import Collection, Iterator, Sequence
from enum import IntEnum

import numpy as np

from serviced_sched.analysis.packing.budget import Budget
from serviced_sched.analysis.packing.from_ledger import Item, packing_of
from serviced_sched.analysis.packing.moves import Moves
from serviced_sched.analysis.packing.problem import Packing
from serviced_sched.analysis.packing.search import Search
from serviced_sched.analysis.packing.usage import find_used_hosts
from serviced_sched.analysis.rebalance import work_units
from serviced_sched.analysis.rebalance.score import SlotId
from serviced_sched.analysis.rebalance.trial_plan import Step, TrialPlan
from serviced_sched.placement.feasibility import room_under
from serviced_sched.placement.table import Mask

_MAX_PATIENCE = 12_000  # At most this many steps in a row empty no host.
_FIRST_SHARE = 0.25  # of the work, for the search that starts from the present placement


class _Caution(IntEnum):
    NONE = 0
    # An instance goes only to a host that every rule but those for amounts allows before any move.
    ALLOWED_NOW = 1
    # Also, only the instances of emptied hosts move.
    EMPTIED_ONLY = 2


def repack(plan: TrialPlan, max_moves: int, replay_work: int) -> None:
    """Replaces the plan's moves by those of a better packing, if it finds one.

    The plan must move only instances of the hosts that it empties, and each at most once.
    """
    steps, work = list(plan.steps), work_units.PACKING
    slots = [slot for slot in plan.assignments if _may_choose_host(plan, slot)]
    for caution in _Caution:
        if not slots or (wanted := _search(plan, steps, slots, caution, max_moves, work)) is None:
            break
        if plan.replay(wanted, plan.scorecard.work + replay_work):
            return
        if caution is _Caution.ALLOWED_NOW:
            slots = [slot for slot in slots if slot in plan.moved or slot not in wanted]
        work //= 2
    plan.restore(steps)


def _may_choose_host(plan: TrialPlan, slot: SlotId) -> bool:
    """The leader chooses a standby's host, and a strategy with no objective chooses for itself."""
    service = plan.service(slot)
    return (
        plan.members(slot)[0] == slot
        and plan.is_cheap_to_move(slot)
        and not service.standby
        and bool(plan.scorecard.checker.traits(service).objective)
    )


def _search(
    plan: TrialPlan,
    steps: Sequence[Step],
    slots: Sequence[SlotId],
    caution: _Caution,
    max_moves: int,
    work: int,
) -> dict[SlotId, str] | None:
    """Returns the moves in order, or None if they are the same as the `steps`."""
    plan.undo()
    targets = find_used_hosts(plan.ledger) & plan.scorecard.usable
    items = list(_make_items(plan, slots, caution))
    plan.restore(steps)
    items = [item._replace(start=plan.row(slot)) for item, slot in zip(items, slots, strict=True)]
    members = {member for slot in slots for member in plan.members(slot)}
    wanted = {slot: host for slot, host in plan.moved.items() if slot not in members}
    counts, budget = np.array([len(plan.members(slot)) for slot in slots]), Budget(work)
    with plan.ledger.trial() as trial:
        trial.remove([plan.assignments[slot] for slot in sorted(members)])
        with packing_of(
            plan.ledger,
            items,
            budget,
            targets=targets,
            in_use=find_used_hosts(plan.ledger),
            no_worse_hosts=plan.scorecard.checker.find_no_worse_hosts,
        ) as (packing, _):
            moves = Moves(packing, counts, max_moves - len(wanted), budget)
            _empty_hosts(packing, moves, budget)
            plan.is_cut_short |= budget.is_spent
            budget.work = work_units.SAVING_MOVES
            moves.save_moves()
            for item in moves.in_order():
                host = plan.table.names[packing.host_of[item]]
                wanted |= dict.fromkeys(plan.members(slots[item]), host)
    return None if wanted == plan.moved else wanted


def _empty_hosts(packing: Packing, moves: Moves, budget: Budget) -> None:
    """A new packing moves most instances, so it is kept only if it needs fewer hosts."""
    search = Search(packing, budget, min(packing.problem.item_count**3 // 6, _MAX_PATIENCE))
    enough, rest = max(moves.fewest_hosts(), search.bound), budget.work * (1 - _FIRST_SHARE)
    budget.work -= rest
    search.empty_hosts(moves.review, enough)
    is_finished, hosts = not budget.is_spent, packing.hosts_used
    budget.work += rest
    if hosts > enough:
        search.pack_afresh(range(packing.problem.item_count), moves.review)
        if packing.hosts_used < hosts or not is_finished:
            search.empty_hosts(moves.review, enough)


def _make_items(plan: TrialPlan, slots: Collection[SlotId], caution: _Caution) -> Iterator[Item]:
    """Describes the instances. Call it before any move."""
    known: dict[object, Mask | None] = {}
    # The smallest copy costs more than any number of moves without one.
    cheapest = min((group.price for group in plan.groups.values()), default=1)
    for slot in slots:
        request, home, group = plan.request(slot), plan.row(slot), plan.groups.get(slot)
        if (key := slot if plan.keeps_data(slot) else (slot[0], home)) not in known:
            known[key] = _find_hosts(plan, slot, caution)
        yield Item(
            request,
            home=home,
            hosts=known[key],
            members=[plan.service(member) for member in group.running] if group else (),
            move_cost=len(plan.members(slot)) + plan.copy_price(slot) / cheapest * len(slots),
            is_sticky=plan.keeps_data(slot) or caution is _Caution.EMPTIED_ONLY,
        )


def _find_hosts(plan: TrialPlan, slot: SlotId, caution: _Caution) -> Mask | None:
    """Returns the hosts that the instance could move to by itself, or None for all of them."""
    ledger, checker, service = plan.ledger, plan.scorecard.checker, plan.service(slot)
    has_preferences = (
        checker.related(service)
        or checker.wants_separation(service)
        or checker.list_preferences(service)
    )
    busy = plan.too_busy_for(slot)
    if not (caution or has_preferences or busy or slot in plan.groups):
        return None
    with ledger.trial() as trial:
        plan.take_out(trial, slot)
        if group := plan.groups.get(slot):
            hosts = plan.find_hosts_for_group(group)
        else:
            hosts = checker.find_no_worse_hosts(service, plan.row(slot))
        if caution and not group:
            rules = (rule for rule in ledger.rules if not rule.is_only_amounts)
            hosts &= room_under(ledger, plan.request(slot), rules) > 0
    hosts[busy] = False
    return hosts
