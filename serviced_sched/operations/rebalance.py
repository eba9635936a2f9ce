"""The operations that show the cluster score, and that move instances to lower it."""

from collections.abc import Sequence
from functools import partial

from serviced_sched.analysis.preview import preview
from serviced_sched.analysis.rebalance import rebalance as search
from serviced_sched.analysis.rebalance.rebalance import Rebalance, WantedMove, find_moving_job
from serviced_sched.analysis.rebalance.score import Scorecard, Term, total_score
from serviced_sched.model import api
from serviced_sched.model.errors import BadInput, Blocked, Stale
from serviced_sched.model.job import Job
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.model.storage import VolumeRecord
from serviced_sched.operations.data_moves import (
    can_move_data,
    data_move_row,
    has_movable_data,
    with_measured_data,
)
from serviced_sched.operations.jobs import submit_job
from serviced_sched.operations.listings.rows import move_row
from serviced_sched.operations.operation import Change, ClusterView, QueuedRequest, command, query
from serviced_sched.placement.ledger import Ledger

_NOT_PLANNED = Rebalance((), [], [], [], [])


class RebalanceRequest(QueuedRequest, frozen=True):
    max_moves: int | None = None
    consolidate: bool = False
    pool: str | None = None
    # Only queues the job, and leaves the search to the leader's background thread.
    plan_later: bool = False
    moves: Sequence[WantedMove] | None = None  # taken from a dry run, in place of a search
    move_data: bool = False
    bandwidth: int = 0


@query("viewer")
def score(cluster: ClusterView, _request: None) -> api.Score:
    return score_report(cluster.snapshot)


@command("operator", viewer_dry_run=True, slow=True)
def rebalance(cluster: ClusterView, request: RebalanceRequest) -> Change[api.RebalanceResult]:
    """Finds moves that lower the score or empty hosts, and queues a job that makes them.

    If it finds no moves it stores no job, unless an earlier job may make some necessary.
    """
    if request.bandwidth and not request.move_data:
        raise BadInput("a bandwidth limits only moves of data; add --move-data, or leave it out")
    snapshot = _measure(cluster, request.pool) if request.move_data else cluster.snapshot
    has_fixed_moves = request.moves is not None
    plan = _NOT_PLANNED if request.plan_later else _find_moves(snapshot, cluster.now, request)
    report = _rebalance_report(snapshot, plan, request)
    needs_planning = request.plan_later or bool(snapshot.open_jobs())
    may_move_later = not has_fixed_moves and (needs_planning or request.job.after)
    if not (plan.moves or may_move_later):
        return Change(report)

    def store(latest: ClusterView) -> Change[api.RebalanceResult]:
        job = Job(
            "rebalance",
            reason="to empty hosts" if request.consolidate else "to lower the score",
            moves=plan.moves,
            pool=request.pool or "",
            max_moves=request.max_moves,
            consolidate=request.consolidate,
            planned=None if needs_planning else latest.now,
            has_fixed_moves=has_fixed_moves,
            move_data=request.move_data,
            bandwidth=request.bandwidth,
            data_size=plan.data_size,
        )
        return submit_job(latest, job, request.job, report)

    return Change(report, next_step=store)


def score_report(snapshot: Snapshot) -> api.Score:
    terms = Scorecard(Ledger(snapshot)).terms()
    pools = sorted({term.pool for term in terms})
    return {
        "score": total_score(terms),
        "pools": [
            {"name": p, "score": total_score(t for t in terms if t.pool == p)} for p in pools
        ],
        "terms": _term_rows(terms),
    }


def _measure(cluster: ClusterView, pool: str | None) -> Snapshot:
    """Returns the snapshot with fresh sizes of the data that a rebalance might move."""
    if not can_move_data(cluster.snapshot):
        raise Blocked("data cannot move until every agent is upgraded; leave out --move-data")
    may_move = partial(_may_move, cluster.snapshot, pool)
    return with_measured_data(cluster, cluster.snapshot.hosts, may_move)


def _may_move(snapshot: Snapshot, pool: str | None, record: VolumeRecord) -> bool:
    users = (snapshot.services[key] for key, _ in record.users if key in snapshot.services)
    return all(user.movable and pool in (None, user.pool) for user in users)


def _might_gain_by_data(snapshot: Snapshot, plan: Rebalance, request: RebalanceRequest) -> bool:
    """Whether a search found nothing, and had to leave running instances with their data."""
    if plan.moves or request.move_data or request.plan_later or request.moves is not None:
        return False
    running = {
        s.key for s in snapshot.services.values() if s.state == "running" and not s.disposable_data
    }

    def is_held(record: VolumeRecord) -> bool:
        is_used = not (record.id.move or running.isdisjoint(record.services))
        return is_used and _may_move(snapshot, request.pool, record)

    has_aim = len(snapshot.hosts) > 1 and (request.consolidate or total_score(plan.before) > 0)
    return has_aim and can_move_data(snapshot) and has_movable_data(snapshot, is_held)


def _find_moves(snapshot: Snapshot, now: float, request: RebalanceRequest) -> Rebalance:
    """Searches the cluster as it will be once the moves in progress have finished."""
    if request.moves is not None:
        if request.max_moves is not None or request.consolidate or request.pool is not None:
            raise BadInput("with `moves` nothing is searched, so leave out the search's options")
        if earlier := find_moving_job(snapshot):
            raise Stale(f"job {earlier.id} is still open, so these moves are only a forecast")
        return search.check_moves(snapshot, now, request.moves, move_data=request.move_data)
    settled = preview(snapshot, now).outcome if find_moving_job(snapshot) else snapshot
    return search.rebalance(
        settled,
        now,
        request.max_moves,
        consolidate=request.consolidate,
        pool=request.pool,
        move_data=request.move_data,
    )


def _rebalance_report(
    snapshot: Snapshot, plan: Rebalance, request: RebalanceRequest
) -> api.RebalanceResult:
    warnings = list(plan.warnings)
    if request.consolidate and plan.moves and snapshot.settings.auto_rebalance:
        warnings.append("auto-rebalance is on and will fill the emptied hosts again; cordon them")
    if _might_gain_by_data(snapshot, plan, request):
        warnings.append("instances with local data stay in place; --move-data may move them")
    if earlier := find_moving_job(snapshot):
        warnings.append(f"these moves are a forecast, as job {earlier.id} comes first")
    return {
        "job": None,
        "moves": list(map(move_row, plan.moves)),
        "data": [data_move_row(snapshot, copy, request.bandwidth) for copy in plan.copies],
        "score_before": total_score(plan.before),
        "score_after": total_score(plan.after),
        "terms_before": _term_rows(plan.before),
        "terms_after": _term_rows(plan.after),
        "emptied": plan.emptied,
        "warnings": warnings,
    }


def _term_rows(terms: list[Term]) -> list[api.ScoreTerm]:
    return [
        {"pool": t.pool, "kind": t.kind, "name": t.name, "amount": t.amount, "score": t.score}
        for t in terms
    ]
