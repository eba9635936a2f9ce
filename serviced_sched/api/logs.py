"""Serves logs. Only a host's own worker can read them, so other agents relay the request to it."""

import logging
import math
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import closing
from functools import partial
from typing import Annotated

import anyio
import httpx
from fastapi import APIRouter, Depends, Path, Query, Request
from fastapi.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from serviced_sched.agent.agent import Agent
from serviced_sched.agent.calls import AgentVerifier, explain_refusal
from serviced_sched.api.auth import (
    Bearer,
    CallerToken,
    ThisAgent,
    authenticate,
    check_caller,
    require_agent,
)
from serviced_sched.api.openapi import text_answer
from serviced_sched.api.routing import allow, operator_router
from serviced_sched.model.access import ADMIN, Token
from serviced_sched.model.cluster import Member
from serviced_sched.model.errors import Denied, NotFound, SchedulerError, Unreachable
from serviced_sched.operations.operation import Access
from serviced_sched.operations.visibility import check_instance_visible
from serviced_sched.runtime.interface import RuntimeFailure
from serviced_sched.security.tls import tls_error_behind
from serviced_sched.store import layout

log = logging.getLogger(__name__)

router = APIRouter()
_for_operators = operator_router()

_CONNECT_TIMEOUT = 5.0
_TOKEN_CHECK_INTERVAL = 2.0
_Chunks = AsyncGenerator[bytes, None]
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
    is_token_valid = partial(_is_token_valid, agent, token, bearer)
    if host == agent.config.name:
        return await _start_response(
            _read_local_log(agent, int(serial), tail, follow), is_token_valid
        )
    worker = await anyio.to_thread.run_sync(
        agent.patience.retry, partial(_fetch_member, agent, host)
    )
    query = {"follow": follow} | ({} if tail is None else {"tail": tail})
    verifier = AgentVerifier.of_agent(agent.config, agent.store)
    relayed = _relay(host, worker, f"/internal/logs/{serial}", query, verifier)
    return await _start_response(relayed, is_token_valid)


router.include_router(_for_operators)


@router.get(
    "/internal/logs/{serial}", dependencies=[Depends(require_agent)], include_in_schema=False
)
async def own_logs(
    request: Request, agent: ThisAgent, serial: int, tail: _Tail = None, follow: bool = False
) -> StreamingResponse:
    chunks = _read_local_log(agent, serial, tail, follow)
    return await _start_response(chunks, partial(_is_caller_allowed, agent, request))


class _LogResponse(StreamingResponse):
    def __init__(self, first: bytes, rest: _Chunks, is_token_valid: Callable[[], bool]) -> None:
        self._first, self._rest, self._is_token_valid = first, rest, is_token_valid
        super().__init__(self._all_chunks(), media_type="application/octet-stream")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await super().__call__(scope, receive, send)
        finally:
            # Otherwise the log would stay open until garbage collection when a reader disconnects.
            await self._rest.aclose()

    async def stream_response(self, send: Send) -> None:
        """Sends the chunks. After an error, it leaves the response unfinished.

        The status has already been sent, so that is the only way to tell the reader.
        """
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._watch_token, tasks.cancel_scope)
            try:
                await super().stream_response(send)
            except SchedulerError as error:
                log.warning("a log was cut short: %s", error)
            tasks.cancel_scope.cancel()

    async def _watch_token(self, streaming: anyio.CancelScope) -> None:
        thread = anyio.CapacityLimiter(1)
        while True:
            await anyio.sleep(_TOKEN_CHECK_INTERVAL)
            if not await anyio.to_thread.run_sync(
                self._is_token_valid, abandon_on_cancel=True, limiter=thread
            ):
                log.warning(
                    "a log was cut short: its token is no longer valid, or cannot be checked"
                )
                streaming.cancel()
                return

    async def _all_chunks(self) -> AsyncIterator[bytes]:
        yield self._first
        async for chunk in self._rest:
            yield chunk


async def _start_response(
    chunks: _Chunks, is_token_valid: Callable[[], bool] = lambda: True
) -> StreamingResponse:
    """Reads the first chunk before responding, while an error can still set the status."""
    return _LogResponse(await anext(chunks, b""), chunks, is_token_valid)


def _is_token_valid(agent: Agent, token: Token, bearer: Bearer) -> bool:
    try:
        authenticate(agent, bearer)
    except Denied:
        return False
    except SchedulerError:  # Any token except the schedulers' own may have been revoked by now.
        return token.name == ADMIN
    return True


def _is_caller_allowed(agent: Agent, request: Request) -> bool:
    try:
        check_caller(agent, request)
    except SchedulerError:
        return False
    return True


async def _read_local_log(agent: Agent, serial: int, tail: int | None, follow: bool) -> _Chunks:
    # Many readers may follow logs for a long time, so they must not use other requests' threads.
    threads = anyio.CapacityLimiter(math.inf)
    try:
        found = await anyio.to_thread.run_sync(agent.find_assignment, serial, limiter=threads)
        if not found:
            raise NotFound(
                f"{agent.config.name}-{serial} has no logs: it has not started, or is gone"
            )
        runtime, ref = found
        with closing(runtime.logs(ref, tail, follow)) as chunks:
            while (
                chunk := await anyio.to_thread.run_sync(next, chunks, None, limiter=threads)
            ) is not None:
                yield chunk
    except RuntimeFailure as error:
        raise Unreachable(f"{agent.config.name}: {error}") from error


def _fetch_member(agent: Agent, host: str) -> Member:
    key = layout.key(layout.AGENTS, host)
    if member := layout.fetch(agent.store, key, Member, "delete it, and restart that agent"):
        return member
    if not agent.store.read([layout.key(layout.HOSTS, host)]):
        raise NotFound(f"no host named {host!r}; `ps -o json` gives each instance's id")
    raise Unreachable(f"host {host} is unreachable")


async def _relay(
    host: str,
    worker: Member,
    path: str,
    query: dict[str, bool | int],
    verifier: AgentVerifier,
) -> _Chunks:
    hint = "start it with a --listen and --advertise that other agents can reach"
    headers = {"Authorization": f"Bearer {worker.secret}"}
    timeout = httpx.Timeout(_CONNECT_TIMEOUT, read=None)
    try:
        # Loading the certificates is slow, and would hold up every other request.
        verify = await anyio.to_thread.run_sync(verifier.context, host, worker)
        async with (
            httpx.AsyncClient(
                headers=headers, timeout=timeout, verify=verify, trust_env=False
            ) as client,
            client.stream("GET", worker.url + path, params=query) as response,
        ):
            if response.status_code in (httpx.codes.NOT_FOUND, httpx.codes.SERVICE_UNAVAILABLE):
                await response.aread()
                error_type = NotFound if response.is_client_error else Unreachable
                raise error_type(response.json()["error"])
            if response.is_error:
                raise Unreachable(f"what answers at {worker.url} is not agent {host}; {hint}")
            yield b""
            async for chunk in response.aiter_raw():
                yield chunk
    except (httpx.HTTPError, ValueError, KeyError) as error:
        if tls_error := tls_error_behind(error):
            ca_setting = "the ca-file of the agent that was asked"
            problem = explain_refusal(tls_error, host, worker, ca_setting)
            raise Unreachable(f"agent {host} at {worker.url} {problem}") from error
        raise Unreachable(f"agent {host} does not answer at {worker.url}; {hint}") from error
