"""The cluster score and rebalancing, as JSON and as requests."""

from typing import NamedTuple

from serviced_sched.analysis.preview import preview
from serviced_sched.analysis.rebalance.rebalance import Rebalance, moving_job, rebalance
from serviced_sched.analysis.rebalance.score import Scorecard, Term, total
from serviced_sched.model.job import Job
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.operations.listings.views import Json, move_row
from serviced_sched.operations.services import Operations
from serviced_sched.placement.ledger import Ledger


def score_report(snapshot: Snapshot) -> Json:
    terms = Scorecard(Ledger(snapshot)).terms()
    pools = sorted({term.pool for term in terms})
    return {
        "score": total(terms),
        "pools": [{"name": p, "score": total(t for t in terms if t.pool == p)} for p in pools],
        "terms": _terms(terms),
    }


class Rebalancing(NamedTuple):
    max_moves: int | None = None
    consolidate: bool = False
    pool: str | None = None

    def rehearse(self, snapshot: Snapshot, now: float) -> Json:
        return self._report(snapshot, self._plan(snapshot, now))

    def submit(self, operations: Operations) -> Json:
        """A plan with no moves is not stored, unless an earlier job may call for some."""
        snapshot, now = operations.now()
        plan = self._plan(snapshot, now)
        report = self._report(snapshot, plan)
        if not (plan.moves or snapshot.open_jobs() or operations.options.after):
            return report
        job = Job(
            "rebalance",
            reason="to empty hosts" if self.consolidate else "to lower the score",
            moves=plan.moves,
            pool=self.pool or "",
            max_moves=self.max_moves,
            consolidate=self.consolidate,
            planned=None if snapshot.open_jobs() else operations.clock(),
        )
        return operations.submit(job, report)

    def _plan(self, snapshot: Snapshot, now: float) -> Rebalance:
        """On the cluster as the moves that are under way will leave it."""
        settled = preview(snapshot, now).outcome if moving_job(snapshot) else snapshot
        return rebalance(settled, now, self.max_moves, consolidate=self.consolidate, pool=self.pool)

    def _report(self, snapshot: Snapshot, plan: Rebalance) -> Json:
        undone = self.consolidate and plan.moves and snapshot.settings.auto_rebalance
        refill = "auto-rebalance is on and will fill the emptied hosts again; cordon them"
        busy = moving_job(snapshot)
        forecast = [f"these moves are a forecast, as job {busy.id} comes first"] if busy else []
        return {
            "job": None,
            "moves": list(map(move_row, plan.moves)),
            "score_before": total(plan.before),
            "score_after": total(plan.after),
            "terms_before": _terms(plan.before),
            "terms_after": _terms(plan.after),
            "emptied": plan.emptied,
            "warnings": plan.warnings + [refill] * bool(undone) + forecast,
        }


def _terms(terms: list[Term]) -> list[Json]:
    return [term._asdict() | {"score": term.score} for term in terms]
