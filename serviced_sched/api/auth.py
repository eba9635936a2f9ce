"""Finds out who is calling.

Users send a token. A host that calls a scheduler shows its certificate. An agent that calls a
worker sends that worker's own secret, and shows its certificate if both have one.

Each check that admits a caller also leaves an `AccessCheck` in the connection's `state.has_access`,
which `streaming.py` repeats for as long as a stream is open.
"""

import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Annotated

from cryptography import x509
from fastapi import Depends, Request
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from starlette.requests import HTTPConnection

from serviced_sched.agent.agent import Agent
from serviced_sched.api.peers import peer_of
from serviced_sched.model.access import ADMIN, ADMINISTRATOR, Token
from serviced_sched.model.errors import Denied, SchedulerError, Unreachable
from serviced_sched.model.identity import Directory
from serviced_sched.operations.operation import Access
from serviced_sched.operations.permissions import check_unexpired
from serviced_sched.operations.token_store import find_token
from serviced_sched.security import tokens
from serviced_sched.security.certificates import Holder, read_holder
from serviced_sched.store import layout, records

AccessCheck = Callable[[], bool]  # says whether the caller still has access; it may block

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


def require_token(connection: HTTPConnection, agent: Agent, bearer: Bearer) -> Token:
    """Admits a user, whose token may later be revoked or expire."""
    token = authenticate(agent, bearer)

    def is_still_valid() -> bool:
        try:
            authenticate(agent, bearer)
        except Denied:
            return False
        except SchedulerError:  # Any token except the schedulers' own may have been revoked by now.
            return token.name == ADMIN
        return True

    connection.state.has_access = is_still_valid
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
    """Admits another agent, but no scheduler that was removed, which may still know the secret."""
    if not bearer or not tokens.same_secret(bearer.credentials, agent.member.secret):
        raise Denied("this route is for other agents")
    certificate = peer_of(request).certificate
    if not _may_call(agent, certificate):
        raise Denied("this route is for the cluster's schedulers")
    request.state.has_access = partial(_may_still_call, agent, certificate)


def known_callers(agent: Agent) -> tuple[str, ...]:
    """Returns the schedulers' identities, or nothing if an agent may have no identity."""
    if not (folder := agent.config.identity):
        return ()
    directory = None
    with suppress(SchedulerError):  # The host may be moving to another gateway.
        directory = layout.fetch(agent.store, records.DIRECTORY.path, Directory, "")
    return (directory or folder.enrolment()).callers


def _may_call(agent: Agent, certificate: bytes | None) -> bool:
    return _is_among(known_callers(agent), certificate)


def _may_still_call(agent: Agent, certificate: bytes | None) -> bool:
    """Reads the store only before it says no, since every worker keeps a stream of samples open."""
    directory = agent.last_seen_directory()
    if directory and _is_among(directory.callers, certificate):
        return True
    try:
        return _may_call(agent, certificate)
    except SchedulerError:
        return False


def _is_among(callers: tuple[str, ...], certificate: bytes | None) -> bool:
    caller = certificate and read_holder(x509.load_der_x509_certificate(certificate)).identity
    return not callers or caller in callers
