"""Finds out who is calling. Operators send a token, and agents send the callee's own secret."""

import time
from collections.abc import Sequence
from typing import Annotated

from fastapi import Depends, Request
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer

from serviced_sched.agent.agent import Agent
from serviced_sched.model.access import ADMINISTRATOR, Token
from serviced_sched.model.errors import Denied, Forbidden, Unreachable
from serviced_sched.operations.operation import Access
from serviced_sched.operations.permissions import check_unexpired
from serviced_sched.operations.token_store import find_token
from serviced_sched.security import tokens
from serviced_sched.store.interface import Operation

bearer_of = HTTPBearer(auto_error=False)
Bearer = Annotated[HTTPAuthorizationCredentials | None, Depends(bearer_of)]


async def _this_agent(request: Request) -> Agent:
    agent: Agent = request.app.state.agent
    return agent


async def _the_token(request: Request) -> Token:
    token: Token = request.state.token
    return token


ThisAgent = Annotated[Agent, Depends(_this_agent)]
TheToken = Annotated[Token, Depends(_the_token)]


def is_own(agent: Agent, bearer: HTTPAuthorizationCredentials | None) -> bool:
    """Whether it is the token that this agent was started with, which needs no store."""
    return bearer is not None and tokens.same_secret(bearer.credentials, agent.settings.token)


def authenticate(agent: Agent, bearer: HTTPAuthorizationCredentials | None) -> Token:
    if not bearer:
        raise Denied("a token is needed; set SERVICED_SCHED_TOKEN or pass --token-file")
    store, secret = agent.store, bearer.credentials
    token = ADMINISTRATOR if is_own(agent, bearer) else find_token(store, secret)
    if not token:
        raise Denied(
            "the token was refused, as unknown or revoked; use one from `token create`, "
            "or the one that the schedulers were started with"
        )
    check_unexpired(token, time.time())
    if agent.membership.is_orphaned:  # an empty list would pass for the truth
        raise Unreachable("the store no longer holds this agent's cluster; restore the store")
    return token


def require_monitor(agent: ThisAgent, bearer: Bearer) -> None:
    """An agent's own tokens need no store, whose absence is most worth a scrape."""
    own = (agent.settings.metrics_token, agent.settings.token)
    if not bearer or not any(tokens.same_secret(bearer.credentials, token) for token in own):
        Access("viewer").check(authenticate(agent, bearer))


def require_agent(agent: ThisAgent, bearer: Bearer) -> None:
    if not bearer or not tokens.same_secret(bearer.credentials, agent.member.secret):
        raise Denied("this route is for other agents")


class ReadOnlyStore:
    """The store, as the API sees it on an agent that has only the workers' password.

    Commands are refused, not forwarded: any worker can forge the address that a token would go to.
    """

    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self.read, self.feed, self.close = agent.store.read, agent.store.feed, agent.store.close

    def commit(self, operations: Sequence[Operation]) -> None:
        with self._agent.cache.current(fresh=False) as cache:
            # The lock is the one record of a scheduler that no worker can write.
            name = cache.leader.name if cache.leader else ""
            leader = cache.agents.get(name)
        example = f", such as {name}: --server {leader.url}" if leader else "; none leads just now"
        raise Forbidden(
            f"{self._agent.settings.name} is a worker, which may not change the cluster, so "
            f"nothing was stored; send this to a scheduler{example}"
        )
