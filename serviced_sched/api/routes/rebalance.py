"""The routes for the cluster score and rebalancing."""

from pydantic import Field

from serviced_sched.api.routing import DryRunBody, QueuedBody, operator_router, serves
from serviced_sched.operations import rebalance as rebalancing

router = operator_router()


class RebalanceBody(DryRunBody, QueuedBody):
    max_moves: int | None = Field(None, ge=0, description="The most instances to move")
    consolidate: bool = Field(False, description="Empty as many hosts as possible instead")
    pool: str | None = Field(None, description="Move only this pool's services")


@router.get("/score")
@serves(rebalancing.score)
def score() -> None:
    """The cluster score, term by term. Lower is better."""


@router.post("/rebalance")
@serves(rebalancing.rebalance)
def rebalance(body: RebalanceBody) -> rebalancing.RebalanceRequest:
    """Move instances so as to fix broken rules and even out the load."""
    return rebalancing.RebalanceRequest(
        body.max_moves, body.consolidate, body.pool, dry_run=body.dry_run, job=body.job_options()
    )
