"""Finds out who is calling.

Users send a token. A host that calls a scheduler shows its certificate. An agent that calls a
worker sends that worker's own secret, and shows its certificate if both have one.
"""

import time
from contextlib import suppress
from functools import partial
from typing import Annotated

from cryptography import x509
from fastapi import Depends, Request
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from starlette.requests import HTTPConnection

from serviced_sched.agent.agent import Agent
from serviced_sched.api.peers import peer_of
from serviced_sched.model.access import ADMINISTRATOR, Token
from serviced_sched.model.errors import Denied, SchedulerError, Unreachable
from serviced_sched.model.identity import Directory
from serviced_sched.operations.operation import Access
from serviced_sched.operations.permissions import check_unexpired
from serviced_sched.operations.token_store import find_token
from serviced_sched.security import tokens
from serviced_sched.security.certificates import Holder, read_holder
from serviced_sched.store import layout, records

read_bearer = HTTPBearer(auto_error=False)
Bearer = Annotated[HTTPAuthorizationCredentials | None, Depends(read_bearer)]


async def _this_agent(request: Request) -> Agent:
    agent: Agent = request.app.state.agent
    return agent


async def _caller_token(request: Request) -> Token:
    token: Token = request.state.token
    return token


ThisAgent = Annotated[Agent, Depends(_this_agent)]
CallerToken = Annotated[Token, Depends(_caller_token)]


def is_agents_own_token(agent: Agent, bearer: HTTPAuthorizationCredentials | None) -> bool:
    """Returns whether this agent was started with this token. The check does not need the store."""
    return bearer is not None and tokens.same_secret(bearer.credentials, agent.config.token)


def authenticate(agent: Agent, bearer: HTTPAuthorizationCredentials | None) -> Token:
    """Returns the caller's token. Raises Denied if it is missing, unknown, revoked or expired."""
    if not bearer:
        raise Denied("a token is needed; set SERVICED_SCHED_TOKEN or pass --token-file")
    find = partial(find_token, agent.store, bearer.credentials)
    token = ADMINISTRATOR if is_agents_own_token(agent, bearer) else agent.patience.retry(find)
    if not token:
        raise Denied(
            "the token was refused, as unknown or revoked; use one from `token create`, "
            "or the one that the schedulers were started with"
        )
    check_unexpired(token, time.time())
    if agent.membership.is_orphaned:  # The caller would mistake empty answers for real ones.
        raise Unreachable("the store no longer holds this agent's cluster; restore the store")
    return token


def presented_certificate(connection: HTTPConnection) -> Holder:
    """Returns what the caller's certificate says. Raises Denied if it has none that is in date."""
    if not (certificate := peer_of(connection).certificate):
        raise Denied("this route is for hosts that have joined, and needs a host's certificate")
    holder = read_holder(x509.load_der_x509_certificate(certificate))
    if time.time() > holder.expires:  # A resumed TLS session does not check this again.
        raise Denied(f"the certificate of {holder.name} has expired")
    return holder


def require_monitor(request: Request, agent: ThisAgent, bearer: Bearer) -> None:
    """Requires a token that may read metrics.

    The agent's own tokens are checked without the store, because metrics matter most while the
    store is down.
    """
    if getattr(request.state, "is_vouched_for", False):  # by a scheduler; see `forwarding.py`
        return
    own_tokens = (agent.config.metrics_token, agent.config.token)
    if not bearer or not any(tokens.same_secret(bearer.credentials, token) for token in own_tokens):
        Access("viewer").check(authenticate(agent, bearer))


def require_agent(request: HTTPConnection, agent: ThisAgent, bearer: Bearer) -> None:
    if not bearer or not tokens.same_secret(bearer.credentials, agent.member.secret):
        raise Denied("this route is for other agents")
    check_caller(agent, request)


def check_caller(agent: Agent, request: HTTPConnection) -> None:
    """Raises Denied for a scheduler that was removed, which may still know this agent's secret."""
    if not (callers := known_callers(agent)):
        return
    certificate = peer_of(request).certificate
    caller = certificate and read_holder(x509.load_der_x509_certificate(certificate)).identity
    if caller not in callers:
        raise Denied("this route is for the cluster's schedulers")


def known_callers(agent: Agent) -> tuple[str, ...]:
    """Returns the schedulers' identities, or nothing if an agent may have no identity."""
    if not (folder := agent.config.identity):
        return ()
    directory = None
    with suppress(SchedulerError):  # The host may be moving to another gateway.
        directory = layout.fetch(agent.store, records.DIRECTORY.path, Directory, "")
    return (directory or folder.enrolment()).callers
