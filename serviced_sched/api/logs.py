"""Serves logs. Only a host's own worker can read them, so other agents relay the request to it."""

from collections.abc import Generator
from typing import Annotated

import anyio
from fastapi import APIRouter, Depends, Path, Query, Request
from fastapi.responses import StreamingResponse

from serviced_sched.agent.agent import Agent
from serviced_sched.api.auth import Bearer, CallerToken, ThisAgent, require_agent
from serviced_sched.api.openapi import text_answer
from serviced_sched.api.routing import allow, operator_router
from serviced_sched.api.streaming import (
    caller_check,
    find_agent,
    read_in_thread,
    start_stream,
    token_check,
)
from serviced_sched.model.errors import NotFound, Unreachable
from serviced_sched.operations.operation import Access
from serviced_sched.operations.visibility import check_instance_visible
from serviced_sched.runtime.interface import RuntimeFailure

router = APIRouter()
_for_operators = operator_router()

_Tail = Annotated[int | None, Query(ge=0, le=10**9, description="Only the last N lines")]
_AssignmentId = Annotated[str, Path(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,62}-[0-9]{1,18}$")]


@_for_operators.get(
    "/instances/{id}/logs",
    response_class=StreamingResponse,
    responses={200: text_answer("application/octet-stream", "The output, as it was written")},
)
@allow(Access("viewer", per_app=True))
async def logs(
    request: Request,
    agent: ThisAgent,
    token: CallerToken,
    bearer: Bearer,
    id: _AssignmentId,
    tail: _Tail = None,
    follow: bool = False,
) -> StreamingResponse:
    """Returns the output of the container or process with this `id`."""
    host, _, serial = id.rpartition("-")
    if token.apps:
        cluster = request.app.state.operations.view(token)
        await anyio.to_thread.run_sync(check_instance_visible, cluster, id)
    if host == agent.config.name:
        chunks = read_in_thread(_read_local_log(agent, int(serial), tail, follow))
    else:
        worker = await find_agent(agent, host)
        chunks = worker.relay(f"/internal/logs/{serial}", query={"follow": follow, "tail": tail})
    return await start_stream(chunks, token_check(agent, token, bearer))


router.include_router(_for_operators)


@router.get(
    "/internal/logs/{serial}", dependencies=[Depends(require_agent)], include_in_schema=False
)
async def own_logs(
    request: Request, agent: ThisAgent, serial: int, tail: _Tail = None, follow: bool = False
) -> StreamingResponse:
    chunks = read_in_thread(_read_local_log(agent, serial, tail, follow))
    return await start_stream(chunks, caller_check(agent, request))


def _read_local_log(
    agent: Agent, serial: int, tail: int | None, follow: bool
) -> Generator[bytes, None, None]:
    try:
        if not (found := agent.find_assignment(serial)):
            raise NotFound(
                f"{agent.config.name}-{serial} has no logs: it has not started, or is gone"
            )
        runtime, ref = found
        yield from runtime.logs(ref, tail, follow)
    except RuntimeFailure as error:
        raise Unreachable(f"{agent.config.name}: {error}") from error
