"""The routes for redundancy."""

import time
from typing import Annotated

from fastapi import Query

from serviced_sched.api.auth import TheToken, ThisAgent, allow
from serviced_sched.api.routing import operator_router
from serviced_sched.api.schedulers import live_schedulers
from serviced_sched.model.action import DEFAULT_TIME_LIMIT, parse_time_limit
from serviced_sched.model.errors import parsed_field
from serviced_sched.model.service import BY_HOST
from serviced_sched.operations.listings.views import Json
from serviced_sched.operations.redundancy import capacity_report, check_report
from serviced_sched.operations.visibility import own_names

router = operator_router()


@router.get("/check")
@allow("viewer")
def check(
    agent: ThisAgent,
    lose: Annotated[str, Query(description="`host`, or a label")] = BY_HOST,
    time_limit: Annotated[str, Query(description="Seconds, or like 2m")] = str(DEFAULT_TIME_LIMIT),
) -> Json:
    """Whether the cluster would repair the loss of any one host, or any one value of a label."""
    seconds = parsed_field("time_limit", parse_time_limit, time_limit)
    snapshot = agent.cache.fresh_snapshot()
    return check_report(snapshot, time.time(), lose, seconds, live_schedulers(agent))


@router.get("/capacity")
@allow("viewer", per_app=True)
def capacity(
    agent: ThisAgent,
    token: TheToken,
    service: str | None = None,
    cpu: str | None = None,
    memory: str | None = None,
    pool: str | None = None,
    lose: str | None = None,
) -> Json:
    """How many more instances of a service or of a size fit, with and without N+1."""
    if service is not None:
        [service] = own_names(token, agent.cache, [service])
    snapshot, now = agent.cache.fresh_snapshot(), time.time()
    return capacity_report(
        snapshot,
        now,
        service,
        cpu=cpu,
        memory=memory,
        pool=pool,
        lose=lose,
        schedulers=live_schedulers(agent),
    )
