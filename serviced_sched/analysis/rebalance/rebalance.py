"""Searches for a list of moves that lowers the cluster score, or that empties hosts.

To lower the score, the search first fixes violations. It then evens out the load by simulated
annealing, and finishes with greedy moves and swaps. If that plan fails, it tries the greedy search
alone, and keeps the best plan. `consolidate.py` has the search that empties hosts.
"""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from serviced_sched.analysis.packing.usage import find_used_hosts
from serviced_sched.analysis.rebalance import work_units
from serviced_sched.analysis.rebalance.annealing import anneal
from serviced_sched.analysis.rebalance.carried_data import (
    MAX_BYTES_TO_EMPTY_HOST,
    find_hosts_too_costly_to_empty,
)
from serviced_sched.analysis.rebalance.consolidate import empty_hosts
from serviced_sched.analysis.rebalance.fix_violations import fix_violations
from serviced_sched.analysis.rebalance.greedy import GreedySearch
from serviced_sched.analysis.rebalance.move_matrix import MoveMatrix
from serviced_sched.analysis.rebalance.score import SlotId, Term, total_score
from serviced_sched.analysis.rebalance.trial_plan import Step, TrialPlan
from serviced_sched.model.action import Action
from serviced_sched.model.errors import NotFound, Stale, did_you_mean
from serviced_sched.model.job import MAX_MOVES, Job, Move
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.model.units import format_list, format_size
from serviced_sched.placement.table import Mask

_ROUNDING = 1e-7
_MAX_REPLAYS = 3
_RETRY_SHARE = 0.25  # Once this share of the work is used, the search starts no other plan.


class Rebalance(NamedTuple):
    moves: tuple[Move, ...]  # The order is one in which each move fits.
    before: list[Term]
    after: list[Term]
    emptied: list[str]
    warnings: list[str]
    copies: tuple[Action, ...] = ()  # The moves of data, in the same order.
    data_size: int = 0  # The bytes that they are known to copy.

    @property
    def gain(self) -> float:
        return total_score(self.before) - total_score(self.after)


class WantedMove(NamedTuple):
    """A move as a dry run shows it."""

    service: str  # The service's key.
    slot: int
    source: str
    target: str


class _Candidate(NamedTuple):
    """One list of moves that the search has found, with what is needed to compare it."""

    broken: int
    is_unfinished: bool
    value: float
    steps: list[Step]

    def rank(self) -> tuple[int, bool, float]:
        """Returns a sort key, which is lowest for the best candidate.

        Broken rules count first. After that, a finished plan beats one that a second run would add
        to.
        """
        return self.broken, self.is_unfinished, self.value


def find_moving_job(snapshot: Snapshot) -> Job | None:
    """Returns the first open job that moves instances, which is any job but an update."""
    return next((job for job in snapshot.open_jobs() if not job.is_update), None)


def rebalance(
    snapshot: Snapshot,
    now: float,
    max_moves: int | None = None,
    *,
    consolidate: bool = False,
    pool: str | None = None,
    left_out: Collection[str] = (),
    move_data: bool = False,
) -> Rebalance:
    """Returns the moves that lower the score or, with `consolidate`, that empty hosts.

    With `pool`, only that pool's services move. The hosts in `left_out` are ignored. With
    `move_data`, instances that have data may move too, where the gain is worth the copy.
    """
    pools = {*snapshot.pools, *(host.pool for host in snapshot.hosts.values())}
    if pool is not None and pool not in pools:
        raise NotFound(f"no pool named {pool!r}{did_you_mean(pool, pools)}")
    plan = TrialPlan(snapshot, now, pool, left_out, move_data=move_data)
    move_limit = MAX_MOVES if max_moves is None else min(max_moves, MAX_MOVES)
    before, used = plan.scorecard.terms(), find_used_hosts(plan.ledger)
    too_costly = find_hosts_too_costly_to_empty(plan.groups) if consolidate else []
    plan.keep_data_on(too_costly)
    if move_limit and plan.assignments:
        search = empty_hosts if consolidate else _lower_score
        search(plan, move_limit, work_units.work_limit_for(len(plan.assignments)))
    result = _result_of(plan, before, used)
    if too_costly:
        result.warnings.append(
            f"the data on {format_list(too_costly)} stays, since emptying a host is worth a copy "
            f"of at most {format_size(MAX_BYTES_TO_EMPTY_HOST)}; `drain` moves data of any size"
        )
    return result


def check_moves(
    snapshot: Snapshot, now: float, moves: Iterable[WantedMove], *, move_data: bool = False
) -> Rebalance:
    """Returns the rebalance that makes exactly these moves. Raises Stale if one is not allowed."""
    plan = TrialPlan(snapshot, now, None, (), move_data=move_data)
    before, used, listed = plan.scorecard.terms(), find_used_hosts(plan.ledger), set[SlotId]()
    for service, index, source, target in moves:
        slot = service, index
        is_there = slot in plan.original and plan.original[slot].host == source
        can_try = is_there and slot not in listed and target in plan.table.row
        # It has moved already if it shares data with an earlier one.
        if can_try and slot not in plan.moved:
            plan.move(slot, target)
        if not (can_try and plan.moved.get(slot) == target):
            raise Stale(f"{service}/{index} cannot move from {source} to {target} now")
        listed.add(slot)
    for service, index in plan.moved:
        if (service, index) not in listed:
            raise Stale(f"{service}/{index} shares data with one of these, and would move too")
    return _result_of(plan, before, used)


def _result_of(plan: TrialPlan, before: list[Term], used: Mask) -> Rebalance:
    moves = (Move.of(step.removed[0], step.added[0].host) for step in plan.steps)
    unused = used & ~find_used_hosts(plan.ledger)
    emptied = [name for name, is_empty in zip(plan.table.names, unused, strict=True) if is_empty]
    warnings = [
        f"{s.removed[0].service}/{s.removed[0].index} {s.warning}" for s in plan.steps if s.warning
    ]
    if plan.is_cut_short or len(plan.steps) == MAX_MOVES:
        warnings.append("the search reached its limit, so another run may find more")
    groups = plan.moved_groups()
    if unmeasured := [str(group.data) for group in groups if not group.is_measured]:
        warnings.append(
            f"the size of {format_list(unmeasured)} is not known yet, so its copy may not be worth "
            "the gain, or may not fit"
        )
    copies = tuple(group.copy_to(plan.moved[group.slots[0]]) for group in groups)
    after, size = plan.scorecard.terms(), sum(group.size for group in groups)
    return Rebalance(tuple(moves), before, after, emptied, warnings, copies, size)


def _lower_score(plan: TrialPlan, max_moves: int, allowed_work: int) -> None:
    """Leaves in `plan` the best moves that the searches find.

    A second run must move nothing. So annealing runs only if a fix or a greedy move is worth
    making, and a plan is finished only when no such move is left.
    """
    scorecard = plan.scorecard
    limit = scorecard.work + allowed_work
    retry_limit = scorecard.work + _RETRY_SHARE * allowed_work
    start = scorecard.value
    candidates = [_Candidate(scorecard.broken, True, start, [])]

    def keep_candidate(is_finished: bool = False) -> None:
        if (value := scorecard.value + plan.price_of_copies()) < start - _ROUNDING:
            candidates.append(
                _Candidate(scorecard.broken, not is_finished, value, list(plan.steps))
            )

    fix_violations(plan, max_moves, limit, may_move_again=False)
    keep_candidate()
    fixes = list(plan.steps)
    if scorecard.work < retry_limit:
        greedy = GreedySearch(plan, max_moves, limit)
        if not fixes and not any(True for _ in greedy.steps()):
            return
        is_complete = plan.replay(_find_annealed_hosts(plan, greedy.matrix, max_moves), limit)
        keep_candidate()
        keep_candidate(is_finished := _finish(plan, max_moves, limit))
        # If the rules refused part of the annealed plan, the greedy plan may be better, but seldom
        # by much.
        is_enough = (is_complete and is_finished) or scorecard.work >= retry_limit
        if is_enough and min(candidates, key=_Candidate.rank).steps:
            plan.restore(min(candidates, key=_Candidate.rank).steps)
            return
        plan.restore(fixes)
    _improve_greedily(plan, max_moves, limit, may_move_again=False)
    keep_candidate()
    keep_candidate(_finish(plan, max_moves, limit))
    plan.restore(min(candidates, key=_Candidate.rank).steps)


def _find_annealed_hosts(plan: TrialPlan, matrix: MoveMatrix, max_moves: int) -> dict[SlotId, str]:
    """Runs the annealing, and returns the new host of each instance that should move."""
    wanted = dict(plan.moved)
    if len(matrix):
        plan.scorecard.work += anneal(matrix, max_moves - len(plan.moved))
        if plan.groups:
            matrix.prefer_low_prices()
        weights = (matrix.evenness.weight[:, matrix.original] * matrix.sizes).sum(0)
        for n in (-weights).argsort(kind="stable"):
            for slot in plan.members(matrix.slots[n]):
                wanted[slot] = plan.table.names[matrix.current[n]]
    return {slot: host for slot, host in wanted.items() if host != plan.original[slot].host}


def _finish(plan: TrialPlan, max_moves: int, limit: int) -> bool:
    """Makes the remaining greedy moves, and leaves each instance moved at most once.

    Returns whether nothing more is worth doing.
    """
    for _ in range(_MAX_REPLAYS):
        _improve_greedily(plan, max_moves, limit, may_move_again=True)
        if len(plan.steps) == len(plan.moved) or plan.replay(plan.moved, limit):
            return plan.scorecard.work < limit
    _improve_greedily(plan, max_moves, limit, may_move_again=False)
    return False


def _improve_greedily(plan: TrialPlan, max_moves: int, limit: int, *, may_move_again: bool) -> None:
    """Fixes violations and evens out the load in turn, until neither finds a move."""
    while plan.may_work(limit):
        has_fixed = fix_violations(plan, max_moves, limit, may_move_again=may_move_again)
        if not plan.may_work(limit):
            return
        greedy = GreedySearch(plan, max_moves, limit, may_move_again=may_move_again)
        step_count = sum(1 for _ in greedy.steps())
        if not (step_count or has_fixed):
            return
