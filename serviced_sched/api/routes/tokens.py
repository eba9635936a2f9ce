"""The routes for tokens."""

import time

from pydantic import Field

from serviced_sched.api.auth import TheToken, ThisAgent, allow
from serviced_sched.api.routing import MAX_NAMES, Body, TheOperations, operator_router
from serviced_sched.model.access import TokenRole
from serviced_sched.operations import tokens
from serviced_sched.operations.listings.views import Json

router = operator_router()


class TokenRequest(Body):
    role: TokenRole
    apps: list[str] = Field([], max_length=MAX_NAMES, description="Its only apps; by default, all")
    expires: str | None = Field(None, description="Like 30d, or an ISO 8601 time; UTC by default")


@router.get("/whoami")
@allow("viewer", per_app=True)
def whoami(token: TheToken) -> Json:
    """The token that asks."""
    return tokens.token_row(token, time.time())


@router.get("/tokens")
def list_tokens(agent: ThisAgent) -> list[Json]:
    """Every token, without its secret."""
    with agent.cache.current() as cache:
        return tokens.tokens_report(cache.tokens.values(), time.time())


@router.post("/tokens/{name}")
def create_token(
    agent: ThisAgent, operations: TheOperations, name: str, body: TokenRequest
) -> Json:
    """Make a token. Only this answer holds it."""
    return tokens.create(operations, agent.cache, name, body.role, body.apps, body.expires)


@router.post("/tokens/{name}/revoke")
def revoke_token(agent: ThisAgent, operations: TheOperations, name: str) -> Json:
    """End a token, on every agent at once."""
    return tokens.revoke(operations, agent.cache, name)
