"""The routes for the cluster score and rebalancing."""

from pydantic import Field

from serviced_sched.api.auth import allow
from serviced_sched.api.routing import Queued, TheOperations, operator_router
from serviced_sched.operations.listings.views import Json
from serviced_sched.operations.rebalance import Rebalancing, score_report

router = operator_router()


class RebalanceRequest(Queued):
    max_moves: int | None = Field(None, ge=0, description="The most instances to move")
    consolidate: bool = Field(False, description="Empty as many hosts as possible instead")
    pool: str | None = Field(None, description="Move only this pool's services")
    dry_run: bool = Field(False, description="Only say what it would do")


@router.get("/score")
@allow("viewer")
def score(operations: TheOperations) -> Json:
    """The cluster score, term by term. Lower is better."""
    return score_report(operations.now()[0])


@router.post("/rebalance")
@allow("operator", dry_runs=True)
def rebalance(operations: TheOperations, body: RebalanceRequest) -> Json:
    """Move instances so as to mend broken rules and even out the load."""
    wanted = Rebalancing(body.max_moves, body.consolidate, body.pool)
    return (
        wanted.rehearse(*operations.now())
        if body.dry_run
        else wanted.submit(body.through(operations))
    )
