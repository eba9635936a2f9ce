"""A list of moves that lowers the cluster score, or that empties hosts."""

from collections.abc import Collection
from typing import NamedTuple

from serviced_sched.model.errors import Blocked, NotFound, did_you_mean
from serviced_sched.model.job import MAX_MOVES, Job, Move
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.planning.balancing import consolidating
from serviced_sched.planning.balancing.annealing import anneal
from serviced_sched.planning.balancing.draft import Draft
from serviced_sched.planning.balancing.levelling import Leveller
from serviced_sched.planning.balancing.mending import mend
from serviced_sched.planning.balancing.score import SlotId, Term, total

_WORK = 200_000  # questions to the rules, beyond which no further move is looked for
_ROUNDING = 1e-7
_MAX_REPLAYS = 3
_SECOND_TRY = 0.05  # is made only while less than this share of the work is spent


class Rebalance(NamedTuple):
    moves: tuple[Move, ...]  # in an order in which each fits
    before: list[Term]
    after: list[Term]
    emptied: list[str]
    warnings: list[str]

    @property
    def gain(self) -> float:
        return total(self.before) - total(self.after)


def moving_job(snapshot: Snapshot) -> Job | None:
    return next((job for job in snapshot.open_jobs() if not job.is_update), None)


def require_no_moving_job(snapshot: Snapshot) -> None:
    """A plan would start from placements that are about to change."""
    if job := moving_job(snapshot):
        raise Blocked(
            f"job {job.id} ({job.kind}) is still moving instances; wait for it to end, "
            "or cancel it, and then rebalance"
        )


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
    draft = Draft(snapshot, now, pool, left_out)
    budget = MAX_MOVES if max_moves is None else min(max_moves, MAX_MOVES)
    before, used = draft.card.terms(), consolidating.in_use(draft)
    if budget and draft.copies:
        (consolidating.consolidate if consolidate else _improve)(draft, budget, _WORK)
    moves = (Move.of(step.gone[0], step.come[0].host) for step in draft.steps)
    unused = used & ~consolidating.in_use(draft)
    emptied = [name for name, is_empty in zip(draft.table.names, unused, strict=True) if is_empty]
    warnings = [
        f"{s.gone[0].service}/{s.gone[0].index} {s.warning}" for s in draft.steps if s.warning
    ]
    if draft.is_cut_short or len(draft.steps) == MAX_MOVES:
        warnings.append("the search reached its limit, so another run may find more")
    return Rebalance(tuple(moves), before, draft.card.terms(), emptied, warnings)


def _improve(draft: Draft, budget: int, work: int) -> None:
    """The wide search runs only where a plain step is worth making, and a plan ends only where
    none is. That is why a second run moves nothing."""
    limit, start = draft.card.work + work, draft.card.value
    mend(draft, budget, limit)
    mended = dict(draft.moved)
    leveller = Leveller(draft, budget, limit)
    board = leveller.board
    if not mended and not any(True for _ in leveller.steps()):
        return
    best: dict[SlotId, str] = {}
    least = True, start  # a finished plan beats any that a second run would add to
    plans = [mended]
    if len(board):
        anneal(board, budget - len(draft.moved))
        order = board.evenness.weight[:, board.home] * board.sizes
        found = {
            board.slots[n]: draft.table.names[board.at[n]]
            for n in (-order.sum(0)).argsort(kind="stable")  # the weightiest first
        }
        wanted = mended | found
        plans.insert(0, {s: host for s, host in wanted.items() if host != draft.original[s].host})
    for wanted in plans:
        is_whole = draft.replay(wanted)
        is_finished = _finish(draft, budget, limit)
        outcome = not is_finished, draft.card.value
        if draft.card.value < start - _ROUNDING and outcome < least:
            best, least = dict(draft.moved), outcome
        # Where the rules spoilt the annealed plan, the plain one may be better, but seldom by much.
        is_dear = limit - draft.card.work < work * (1 - _SECOND_TRY)
        if best and (is_dear or (is_whole and is_finished)):
            break
    if draft.moved != best:
        draft.replay(best)


def _finish(draft: Draft, budget: int, limit: int) -> bool:
    """Leaves each instance moved at most once. Returns whether nothing more is worth doing."""
    for _ in range(_MAX_REPLAYS):
        _descend(draft, budget, limit, again=True)
        if len(draft.steps) == len(draft.moved) or draft.replay(draft.moved):
            return True
    _descend(draft, budget, limit, again=False)
    return False


def _descend(draft: Draft, budget: int, limit: int, *, again: bool) -> None:
    while draft.may_work(limit):
        mended = mend(draft, budget, limit, again=again)
        if not sum(1 for _ in Leveller(draft, budget, limit, again=again).steps()) + mended:
            return
