"""Who may call. Operators bear the administrator's token; agents bear the callee's own secret."""

from typing import Annotated

from fastapi import Depends, Request
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer

from serviced_sched.agent import tokens
from serviced_sched.agent.agent import Agent
from serviced_sched.model.errors import Denied, Unreachable

bearer_of = HTTPBearer(auto_error=False)
_Bearer = Annotated[HTTPAuthorizationCredentials | None, Depends(bearer_of)]


async def _this_agent(request: Request) -> Agent:
    agent: Agent = request.app.state.agent
    return agent


ThisAgent = Annotated[Agent, Depends(_this_agent)]


def require_operator(agent: ThisAgent, bearer: _Bearer) -> None:
    if not bearer:
        raise Denied("a token is needed; set SERVICED_SCHED_TOKEN or pass --token-file")
    presented = bearer.credentials
    if not tokens.same_secret(presented, agent.settings.token) and not tokens.is_published_token(
        agent.store, presented
    ):
        raise Denied("the token was refused; use the one that the schedulers were started with")
    if agent.membership.is_orphaned:  # an empty list would pass for the truth
        raise Unreachable("the store no longer holds this agent's cluster; restore the store")


def require_monitor(agent: ThisAgent, bearer: _Bearer) -> None:
    """An agent's own tokens need no store, whose absence is most worth a scrape."""
    own = (agent.settings.metrics_token, agent.settings.token)
    if not bearer or not any(tokens.same_secret(bearer.credentials, token) for token in own):
        require_operator(agent, bearer)


def require_agent(agent: ThisAgent, bearer: _Bearer) -> None:
    if not bearer or not tokens.same_secret(bearer.credentials, agent.presence.secret):
        raise Denied("this route is for other agents")
