"""A list of moves that lowers the cluster score, or that empties hosts."""

from collections.abc import Collection
from typing import NamedTuple

from serviced_sched.analysis.rebalance import costs
from serviced_sched.analysis.rebalance.consolidate import empty_hosts, in_use
from serviced_sched.analysis.rebalance.fix_violations import mend
from serviced_sched.analysis.rebalance.local_search import Leveller, MoveMatrix, anneal
from serviced_sched.analysis.rebalance.score import SlotId, Term, total
from serviced_sched.analysis.rebalance.trial import Step, TrialPlan
from serviced_sched.model.errors import NotFound, did_you_mean
from serviced_sched.model.job import MAX_MOVES, Job, Move
from serviced_sched.model.snapshot import Snapshot

_ROUNDING = 1e-7
_MAX_REPLAYS = 3
_CHEAP = 0.25  # of the work; once more is spent, no other plan is begun


class Rebalance(NamedTuple):
    moves: tuple[Move, ...]  # in an order in which each fits
    before: list[Term]
    after: list[Term]
    emptied: list[str]
    warnings: list[str]

    @property
    def gain(self) -> float:
        return total(self.before) - total(self.after)


class _Plan(NamedTuple):
    broken: int
    is_unfinished: bool
    value: float
    steps: list[Step]

    def rank(self) -> tuple[int, bool, float]:
        """Rules aside, a finished plan beats any that a second run would add to."""
        return self.broken, self.is_unfinished, self.value


def moving_job(snapshot: Snapshot) -> Job | None:
    return next((job for job in snapshot.open_jobs() if not job.is_update), None)


def rebalance(
    snapshot: Snapshot,
    now: float,
    max_moves: int | None = None,
    *,
    consolidate: bool = False,
    pool: str | None = None,
    left_out: Collection[str] = (),
) -> Rebalance:
    """`pool` limits it to that pool's services. Hosts that are `left_out` take no part."""
    pools = {*snapshot.pools, *(host.pool for host in snapshot.hosts.values())}
    if pool is not None and pool not in pools:
        raise NotFound(f"no pool named {pool!r}{did_you_mean(pool, pools)}")
    draft = TrialPlan(snapshot, now, pool, left_out)
    budget = MAX_MOVES if max_moves is None else min(max_moves, MAX_MOVES)
    before, used = draft.card.terms(), in_use(draft)
    if budget and draft.assignments:
        search = empty_hosts if consolidate else _improve
        search(draft, budget, costs.allowance(len(draft.assignments)))
    moves = (Move.of(step.gone[0], step.come[0].host) for step in draft.steps)
    unused = used & ~in_use(draft)
    emptied = [name for name, is_empty in zip(draft.table.names, unused, strict=True) if is_empty]
    warnings = [
        f"{s.gone[0].service}/{s.gone[0].index} {s.warning}" for s in draft.steps if s.warning
    ]
    if draft.is_cut_short or len(draft.steps) == MAX_MOVES:
        warnings.append("the search reached its limit, so another run may find more")
    return Rebalance(tuple(moves), before, draft.card.terms(), emptied, warnings)


def _improve(draft: TrialPlan, budget: int, allowance: int) -> None:
    """The wide search runs only where a plain step is worth making, and a plan ends only where
    none is. That is why a second run moves nothing."""
    card = draft.card
    limit, cheap, start = card.work + allowance, card.work + _CHEAP * allowance, card.value
    plans = [_Plan(card.broken, True, start, [])]

    def keep(is_finished: bool = False) -> None:
        if card.value < start - _ROUNDING:
            plans.append(_Plan(card.broken, not is_finished, card.value, list(draft.steps)))

    mend(draft, budget, limit, again=False)
    keep()
    mended = list(draft.steps)
    if card.work < cheap:
        leveller = Leveller(draft, budget, limit)
        if not mended and not any(True for _ in leveller.steps()):
            return
        is_whole = draft.replay(_annealed(draft, leveller.board, budget), limit)
        keep()
        keep(is_finished := _finish(draft, budget, limit))
        # Where the rules spoilt the annealed plan, the plain one may be better, but seldom by much.
        is_enough = (is_whole and is_finished) or card.work >= cheap
        if is_enough and min(plans, key=_Plan.rank).steps:
            draft.restore(min(plans, key=_Plan.rank).steps)
            return
        draft.restore(mended)
    _descend(draft, budget, limit, again=False)
    keep()
    keep(_finish(draft, budget, limit))
    draft.restore(min(plans, key=_Plan.rank).steps)


def _annealed(draft: TrialPlan, board: MoveMatrix, budget: int) -> dict[SlotId, str]:
    wanted = dict(draft.moved)
    if len(board):
        draft.card.work += anneal(board, budget - len(draft.moved))
        weights = (board.evenness.weight[:, board.home] * board.sizes).sum(0)
        for n in (-weights).argsort(kind="stable"):
            wanted[board.slots[n]] = draft.table.names[board.at[n]]
    return {slot: host for slot, host in wanted.items() if host != draft.original[slot].host}


def _finish(draft: TrialPlan, budget: int, limit: int) -> bool:
    """Leaves each instance moved at most once. Returns whether nothing more is worth doing."""
    for _ in range(_MAX_REPLAYS):
        _descend(draft, budget, limit, again=True)
        if len(draft.steps) == len(draft.moved) or draft.replay(draft.moved, limit):
            return draft.card.work < limit
    _descend(draft, budget, limit, again=False)
    return False


def _descend(draft: TrialPlan, budget: int, limit: int, *, again: bool) -> None:
    while draft.may_work(limit):
        mended = mend(draft, budget, limit, again=again)
        if not draft.may_work(limit):
            return
        if not sum(1 for _ in Leveller(draft, budget, limit, again=again).steps()) + mended:
            return
