"""The routes for redundancy."""

from typing import Annotated

from fastapi import Query

from serviced_sched.api.routing import (
    operator_router,
    serves,
)
from serviced_sched.model.action import DEFAULT_TIME_LIMIT, parse_time_limit
from serviced_sched.model.errors import parsed_field
from serviced_sched.model.service import BY_HOST
from serviced_sched.operations import redundancy

router = operator_router()


@router.get("/check")
@serves(redundancy.check)
def check(
    lose: Annotated[str, Query(description="`host`, or a label")] = BY_HOST,
    time_limit: Annotated[str, Query(description="Seconds, or like 2m")] = str(DEFAULT_TIME_LIMIT),
) -> redundancy.CheckRequest:
    """Checks that the cluster would recover from losing any one host, or one value of a label."""
    return redundancy.CheckRequest(lose, parsed_field("time_limit", parse_time_limit, time_limit))


@router.get("/capacity")
@serves(redundancy.capacity)
def capacity(
    service: str | None = None,
    cpu: str | None = None,
    memory: str | None = None,
    pool: str | None = None,
    lose: str | None = None,
    resource: Annotated[list[str] | None, Query(description="Like licences=1")] = None,
) -> redundancy.CapacityRequest:
    """Returns how many more instances of a service or of a size fit, with and without N+1."""
    return redundancy.CapacityRequest(service, cpu, memory, pool, lose, tuple(resource or ()))
