"""The routes for the cluster score and rebalancing."""

from pydantic import Field

from serviced_sched.analysis.rebalance.rebalance import WantedMove
from serviced_sched.api.parameters import Bandwidth, Body, QueuedBody
from serviced_sched.api.routing import operator_router, serves
from serviced_sched.model.job import MAX_MOVES
from serviced_sched.model.names import service_key
from serviced_sched.operations import rebalance

router = operator_router()


class MoveBody(Body):
    app: str
    service: str
    index: int
    source: str = Field(alias="from")
    to: str

    def wanted(self) -> WantedMove:
        return WantedMove(service_key(self.app, self.service), self.index, self.source, self.to)


class RebalanceBody(QueuedBody):
    max_moves: int | None = Field(None, ge=0, description="The most instances to move")
    consolidate: bool = Field(False, description="Empty as many hosts as possible instead")
    pool: str | None = Field(None, description="Move only this pool's services")
    moves: list[MoveBody] | None = Field(
        None, max_length=MAX_MOVES, description="Make exactly these moves, from a dry run"
    )
    move_data: bool = Field(False, description="Instances that have data may move too, with it")
    bandwidth: Bandwidth = 0


@router.get("/score")
@serves(rebalance.score)
def score() -> None:
    """Returns the cluster's score and each of its terms. Lower is better."""


@router.post("/rebalance", name="rebalance")
@serves(rebalance.rebalance)
def rebalance_cluster(body: RebalanceBody) -> rebalance.RebalanceRequest:
    """Moves instances to fix broken rules and to even out the load."""
    moves = None if body.moves is None else [move.wanted() for move in body.moves]
    return rebalance.RebalanceRequest(
        body.max_moves,
        body.consolidate,
        body.pool,
        moves=moves,
        move_data=body.move_data,
        bandwidth=body.bandwidth,
        job=body.job_options(),
    )
