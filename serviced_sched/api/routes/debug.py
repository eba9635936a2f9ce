"""The WebSockets of debugging and of volumes' archives: one for users, and one for schedulers."""

import secrets
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any

import anyio
import msgspec
from cryptography import x509
from fastapi import APIRouter, WebSocket

from serviced_sched.agent.agent import Agent
from serviced_sched.agent.calls import AgentVerifier, RemoteAgent
from serviced_sched.api.auth import presented_certificate, read_bearer, require_agent, require_token
from serviced_sched.api.debug_runs import AttachedRun
from serviced_sched.api.debug_worker import carry_out
from serviced_sched.api.peers import peer_of
from serviced_sched.api.streaming import run_while_allowed
from serviced_sched.api.volume_archives import with_outcome_recorded
from serviced_sched.api.web_sockets import AcceptedSocket, DebugLimits, refuse, relay
from serviced_sched.client.debug_link import (
    DialledSocket,
    Link,
    first_of,
    in_thread,
    receive_in_time,
)
from serviced_sched.model import debug
from serviced_sched.model.access import Token
from serviced_sched.model.errors import BadInput, Blocked, SchedulerError, Unreachable
from serviced_sched.model.identity import SCHEDULER_NAME
from serviced_sched.operations.debug import Admission, Entry, enter_instance, is_order_stored
from serviced_sched.operations.runner import Operations
from serviced_sched.operations.volume_archives import ArchiveEntry, open_volume

router = APIRouter()


@router.websocket(debug.ROUTE)
async def serve_user(socket: WebSocket) -> None:
    agent: Agent = socket.app.state.agent
    bearer = await read_bearer(socket)
    try:
        token = await anyio.to_thread.run_sync(require_token, socket, agent, bearer)
        enter_instance.access.check(token)
        with socket.app.state.debug_limits.session_of(token.name):
            session = partial(_serve_request, socket.app.state, token)
            await _accept(socket, session)
    except SchedulerError as error:
        await refuse(socket, error)


@router.websocket(debug.WORKER_ROUTE)
async def serve_scheduler(socket: WebSocket) -> None:
    agent: Agent = socket.app.state.agent
    bearer = await read_bearer(socket)
    try:
        await anyio.to_thread.run_sync(require_agent, socket, agent, bearer)
        _check_is_scheduler(agent, socket)
    except SchedulerError as error:
        return await refuse(socket, error)
    session = partial(_serve_order, agent, socket.app.state.debug_limits)
    return await _accept(socket, session)


async def _accept(
    socket: WebSocket, session: Callable[[Link], Coroutine[Any, Any, debug.Exited]]
) -> None:
    await socket.accept()
    accepted = AcceptedSocket(socket)
    await accepted.finish(run_while_allowed(socket, partial(session, Link(accepted))))


async def _serve_request(state: Any, token: Token, link: Link) -> debug.Exited:
    request = await _first_message(link, debug.Request)
    if isinstance(request, debug.Export | debug.Import):
        return await _open_volume(state, token, link, request)
    entry = Entry(request=request, key=secrets.token_hex(16), dry_run=request.dry_run)
    enter = partial(_enter, state, token, link)
    if isinstance(request, debug.Run):
        return await AttachedRun(state.operations, token, link, entry).serve(request.timeout, enter)
    return await enter(entry)


async def _enter(state: Any, token: Token, link: Link, entry: Entry) -> debug.Exited:
    operations: Operations = state.operations
    admit = partial(operations.run_unfiltered, enter_instance, entry, token)
    admission = await anyio.to_thread.run_sync(admit)
    if entry.dry_run:
        await link.send(admission.order.answer)
        return debug.Exited(0)
    return await _pass_to_worker(state.agent, state.debug_limits, link, admission)


async def _open_volume(
    state: Any, token: Token, link: Link, request: debug.Export | debug.Import
) -> debug.Exited:
    operations: Operations = state.operations
    entry = ArchiveEntry(request=request, key=secrets.token_hex(16), dry_run=request.dry_run)
    admitting = in_thread(operations.run_unfiltered, open_volume, entry, token)
    admission: Admission = await first_of(admitting, link.keep_alive())
    order = admission.order
    assert isinstance(order, debug.VolumeOrder)
    if entry.dry_run:
        await link.send(order.answer)
        return debug.Exited(0)
    session = partial(_pass_to_worker, state.agent, state.debug_limits, admission=admission)
    return await with_outcome_recorded(operations, token, link, order, session)


async def _pass_to_worker(
    agent: Agent, limits: DebugLimits, link: Link, admission: Admission
) -> debug.Exited:
    order, host = admission.order, admission.order.answer.host
    if host == agent.config.name:
        return await carry_out(agent, limits, link, order)
    worker = RemoteAgent(host, admission.worker, AgentVerifier.of_agent(agent.config, agent.store))
    async with worker.websocket(debug.WORKER_ROUTE) as connection:
        other = DialledSocket(connection, f"the connection to host {host} broke")
        await Link(other).send(order)
        return await relay(link.socket, other)


async def _serve_order(agent: Agent, limits: DebugLimits, link: Link) -> debug.Exited:
    order = await _first_message(link, debug.Order | debug.VolumeOrder)
    if not agent.config.identity:
        check = partial(
            is_order_stored, agent.store, order.key, agent.config.name, agent.member.url
        )
        if not await anyio.to_thread.run_sync(agent.patience.retry, check):
            raise Unreachable(f"{agent.config.name} finds no event that admits this session")
    return await carry_out(agent, limits, link, order)


async def _first_message(link: Link, kind: Any) -> Any:
    frame = await receive_in_time(link.socket)
    try:
        return msgspec.json.decode(frame, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise BadInput(f"the request is not valid: {error}") from None


def _check_is_scheduler(agent: Agent, socket: WebSocket) -> None:
    """With an external ensemble, the other routes also serve callers that have no certificate."""
    if not agent.config.identity:
        return
    names = presented_certificate(socket).names if peer_of(socket).certificate else frozenset()
    if x509.DNSName(SCHEDULER_NAME) not in names:
        raise Blocked(
            f"{agent.config.name} has joined, so it takes sessions only from a scheduler that has "
            "joined too; name one with --server"
        )
