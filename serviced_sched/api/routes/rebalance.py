"""The routes for the cluster score and rebalancing."""

from pydantic import Field

from serviced_sched.api.parameters import QueuedBody
from serviced_sched.api.routing import operator_router, serves
from serviced_sched.operations import rebalance

router = operator_router()


class RebalanceBody(QueuedBody):
    max_moves: int | None = Field(None, ge=0, description="The most instances to move")
    consolidate: bool = Field(False, description="Empty as many hosts as possible instead")
    pool: str | None = Field(None, description="Move only this pool's services")


@router.get("/score")
@serves(rebalance.score)
def score() -> None:
    """Returns the cluster's score and each of its terms. Lower is better."""


@router.post("/rebalance", name="rebalance")
@serves(rebalance.rebalance)
def rebalance_cluster(body: RebalanceBody) -> rebalance.RebalanceRequest:
    """Moves instances to fix broken rules and to even out the load."""
    return rebalance.RebalanceRequest(
        body.max_moves, body.consolidate, body.pool, job=body.job_options()
    )
