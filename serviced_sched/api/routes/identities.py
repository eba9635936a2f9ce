"""The routes for join tokens and the cluster's CA."""

from pydantic import Field

from serviced_sched.api.parameters import DryRunBody
from serviced_sched.api.routing import operator_router, serves
from serviced_sched.model.cluster import Role
from serviced_sched.operations.identity import join_tokens, rotation

router = operator_router()


class JoinTokenBody(DryRunBody):
    role: Role = "worker"
    expires: str | None = Field(None, description="Like 2h, or an ISO 8601 time; 24h by default")
    host: str | None = Field(None, description="The only name that it admits, even if in use")
    pool: str | None = Field(None, description="The only pool that it admits hosts to")


class RotateBody(DryRunBody):
    force: bool = Field(False, description="Go on without the hosts that are away")


@router.get("/join-tokens")
@serves(join_tokens.list_join_tokens)
def list_join_tokens() -> None:
    """Lists the join tokens that are still valid, without their secrets."""


@router.post("/join-tokens")
@serves(join_tokens.create_join_token)
def create_join_token(body: JoinTokenBody) -> join_tokens.CreateJoinTokenRequest:
    """Creates a join token. Its text appears only in this answer."""
    return join_tokens.CreateJoinTokenRequest(body.role, body.expires, body.host, body.pool)


@router.post("/join-tokens/{token_id}/revoke")
@serves(join_tokens.revoke_join_token)
def revoke_join_token(token_id: str) -> join_tokens.RevokeJoinTokenRequest:
    """Revokes a join token. The hosts that have joined with it stay."""
    return join_tokens.RevokeJoinTokenRequest(token_id)


@router.get("/ca")
@serves(rotation.ca_status)
def ca_status() -> None:
    """Describes the cluster's CAs, any rotation, and each host's certificate."""


@router.post("/ca/rotate")
@serves(rotation.rotate_ca)
def rotate_ca(body: RotateBody) -> rotation.RotateRequest:
    """Starts to replace the cluster's CAs, unless that is already under way."""
    return rotation.RotateRequest(body.force)
