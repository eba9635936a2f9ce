"""The routes for tokens."""

from pydantic import Field

from serviced_sched.api.parameters import MAX_NAMES, DryRunBody
from serviced_sched.api.routing import operator_router, serves
from serviced_sched.model.access import TokenRole
from serviced_sched.operations import tokens

router = operator_router()


class TokenBody(DryRunBody):
    role: TokenRole
    apps: list[str] = Field([], max_length=MAX_NAMES, description="Its only apps; by default, all")
    expires: str | None = Field(None, description="Like 30d, or an ISO 8601 time; UTC by default")


@router.get("/whoami")
@serves(tokens.whoami)
def whoami() -> None:
    """Describes the caller's own token."""


@router.get("/tokens")
@serves(tokens.list_tokens)
def list_tokens() -> None:
    """Lists every token, without its secret."""


@router.post("/tokens/{name}")
@serves(tokens.create_token)
def create_token(name: str, body: TokenBody) -> tokens.CreateTokenRequest:
    """Creates a token. Its secret appears only in this answer."""
    return tokens.CreateTokenRequest(name, body.role, body.apps, body.expires)


@router.post("/tokens/{name}/revoke")
@serves(tokens.revoke_token)
def revoke_token(name: str) -> tokens.RevokeTokenRequest:
    """Revokes a token, on every agent at once."""
    return tokens.RevokeTokenRequest(name)
