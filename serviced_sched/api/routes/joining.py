"""The routes by which hosts join, and renew their certificates. None takes an API token."""

import time
from collections.abc import Callable
from typing import Any, TypeVar

import anyio
import msgspec
from fastapi import APIRouter, Request, Response
from msgspec.structs import replace

from serviced_sched.agent.agent import Agent
from serviced_sched.api.auth import ThisAgent, presented_certificate
from serviced_sched.api.json_body import read_limited_body
from serviced_sched.api.openapi import json_answer
from serviced_sched.api.peers import peer_of
from serviced_sched.model import api, limits
from serviced_sched.model.errors import BadInput, NotFound, Problem, Unreachable
from serviced_sched.model.identity import DIRECTORY_ROUTE, JoinToken
from serviced_sched.model.joining import (
    JOIN_ROUTE,
    RENEWAL_ROUTE,
    JoinAnswer,
    JoinRequest,
    RenewalRequest,
)
from serviced_sched.operations.commit import Committer
from serviced_sched.operations.identity import admission
from serviced_sched.operations.operation import Change
from serviced_sched.store import layout, records

T = TypeVar("T")

router = APIRouter()


@router.get(DIRECTORY_ROUTE, responses={200: json_answer(api.PublicDirectory)})
def directory(agent: ThisAgent) -> Any:
    """Returns the cluster's CAs and schedulers. It needs no token, since neither is a secret."""
    if not (folder := agent.config.identity):
        raise NotFound(f"{agent.config.name} was not set up with `bootstrap` or `join`")
    return {"cas": folder.cas(), "schedulers": list(folder.enrolment().schedulers)}


@router.post(JOIN_ROUTE, include_in_schema=False)
async def join(request: Request, agent: ThisAgent) -> Response:
    _check_can_issue(agent)
    body, address = await _read_body(request, JoinRequest), peer_of(request).local_address
    state = request.app.state
    answer = await anyio.to_thread.run_sync(
        _admit, agent, state.admissions, body, address, limiter=state.join_threads
    )
    return Response(msgspec.json.encode(answer), media_type="application/json")


@router.post(RENEWAL_ROUTE, include_in_schema=False)
async def renew(request: Request, agent: ThisAgent) -> Response:
    holder, address = presented_certificate(request), peer_of(request).local_address
    _check_can_issue(agent)
    body, state = await _read_body(request, RenewalRequest), request.app.state
    answer = await anyio.to_thread.run_sync(
        _commit,
        agent,
        state.admissions,
        lambda now: admission.renew(agent.cache, agent.keyring, holder, body, address, now),
        limiter=state.renewal_threads,
    )
    return Response(msgspec.json.encode(answer), media_type="application/json")


def _admit(agent: Agent, committer: Committer, request: JoinRequest, address: str) -> JoinAnswer:
    # The token is checked on its own first, so that a stranger cannot hold up the cache.
    key = records.JOIN_TOKENS.key(request.token_id)
    stored = layout.fetch(agent.store, key, JoinToken, "make another join token")
    token = admission.check_join_token(stored, request.secret, time.time())
    zookeeper = agent.zookeeper_access() if token.role == "scheduler" else None
    answer = _commit(
        agent,
        committer,
        lambda now: admission.admit(agent.cache, agent.keyring, request, address, now),
    )
    if answer.role == "worker":
        return answer
    return replace(answer, secret_keys=agent.config.secret_keys, zookeeper=zookeeper)


def _commit(agent: Agent, committer: Committer, decide: Callable[[float], Change[T]]) -> T:
    def check_and_decide(_: object, now: float) -> Change[T]:
        agent.rewind_guard.check_ca()
        return decide(now)

    return committer.commit(check_and_decide).answer


def _check_can_issue(agent: Agent) -> None:
    name = agent.config.name
    if not agent.config.identity or "scheduler" not in agent.config.roles:
        raise NotFound(f"{name} issues no certificates; ask a scheduler that has an identity")
    if not agent.membership.joined or agent.refusal:
        raise Unreachable(f"{name} is not in its cluster at the moment; see its log")


async def _read_body(request: Request, kind: type[T]) -> T:
    body = await read_limited_body(request, limits.JOIN_REQUEST_SIZE)
    try:
        return msgspec.json.decode(body, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise BadInput(Problem(str(error), "body")) from None
