"""The routes that propose reservations from measured use."""

from typing import Annotated

from fastapi import Depends, Query

from serviced_sched.analysis.recommender import ENOUGH_HISTORY
from serviced_sched.api.parameters import NamesQuery
from serviced_sched.api.routing import operator_router, serves
from serviced_sched.model.use_history import LONGEST_HISTORY
from serviced_sched.operations import recommendations
from serviced_sched.operations.listings.query import Selection
from serviced_sched.operations.recommendations import RecommendRequest

router = operator_router()

_MinHistory = Annotated[
    float,
    Query(ge=0, le=LONGEST_HISTORY, description="With fewer seconds, a proposal is provisional"),
]


async def _request(
    service: NamesQuery, app: str | None = None, min_history: _MinHistory = ENOUGH_HISTORY
) -> RecommendRequest:
    return RecommendRequest(Selection(service, app), min_history)


_Request = Annotated[RecommendRequest, Depends(_request)]


@router.get("/recommendations")
@serves(recommendations.recommendations)
def list_recommendations(asked: _Request) -> RecommendRequest:
    """Proposes each service's reservations, from its history of use."""
    return asked


@router.get("/recommendations/hosts")
@serves(recommendations.hosts)
def recommended_hosts(asked: _Request) -> RecommendRequest:
    """Counts the hosts that the cluster would use with the proposals, and without them."""
    return asked
