"""The routes that show measured use, and the one on which a worker sends its samples."""

from math import inf
from threading import Event
from typing import Annotated

import anyio
import msgspec
from fastapi import APIRouter, Depends, Query, Request
from fastapi.responses import StreamingResponse

from serviced_sched.agent.stats.collector import ROUTE
from serviced_sched.agent.stats.sampler import Sampler
from serviced_sched.api.auth import ThisAgent, require_agent
from serviced_sched.api.parameters import NamesQuery
from serviced_sched.api.routing import operator_router, serves
from serviced_sched.api.streaming import Chunks, start_stream
from serviced_sched.model.samples import SAMPLE_INTERVAL
from serviced_sched.operations import stats
from serviced_sched.operations.listings.query import Selection

router = APIRouter()
_for_operators = operator_router()

_STREAM_SECONDS = 600.0  # The caller then connects again, and verifies this worker again.
_POLL_SECONDS = 0.5


async def _selection(
    service: NamesQuery, app: str | None = None, host: str | None = None, pool: str | None = None
) -> Selection:
    return Selection(service, app, host, pool)


_Selection = Annotated[Selection, Depends(_selection)]


@_for_operators.get("/stats")
@serves(stats.by_instance)
def instance_stats(selection: _Selection) -> Selection:
    """Lists each instance's measured CPU and memory, beside its reservation and its limits."""
    return selection


@_for_operators.get("/stats/services")
@serves(stats.by_service)
def service_stats(selection: _Selection) -> Selection:
    """Lists the same figures, summed by service."""
    return selection


@_for_operators.get("/stats/hosts")
@serves(stats.by_host)
def host_stats(selection: _Selection) -> Selection:
    """Lists the same figures, summed by host."""
    return selection


router.include_router(_for_operators)


@router.get(ROUTE, dependencies=[Depends(require_agent)], include_in_schema=False)
async def own_samples(
    request: Request, agent: ThisAgent, spacing: Annotated[float, Query(ge=0, le=3600)] = 1.0
) -> StreamingResponse:
    reports = _reports(agent.sampler, spacing, request.app.state.stopping)
    return await start_stream(request, reports, "application/x-ndjson")


async def _reports(sampler: Sampler, spacing: float, stopping: Event) -> Chunks:
    """Yields each new round of samples. It repeats the last one rather than fall silent."""
    began, sent_at, sent_round = anyio.current_time(), -inf, None
    while not stopping.is_set() and (now := anyio.current_time()) < began + _STREAM_SECONDS:
        is_new = sampler.last_round_time != sent_round
        if now - sent_at >= (spacing if is_new else max(spacing, 1.5 * SAMPLE_INTERVAL)):
            sent_at, sent_round = now, sampler.last_round_time
            yield msgspec.json.encode(sampler.report()) + b"\n"
        await anyio.sleep(_POLL_SECONDS)
