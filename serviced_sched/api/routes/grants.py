"""The routes for grants and quotas."""

from typing import Annotated

from pydantic import Field

from serviced_sched.api.auth import ThisAgent, allow
from serviced_sched.api.routing import MAX_NAMES, Body, TheOperations, operator_router
from serviced_sched.operations import grants
from serviced_sched.operations.listings.views import Json

router = operator_router()

_Names = Annotated[list[str], Field(max_length=MAX_NAMES)]


class GrantRequest(Body):
    """A part that is absent stays as it is, and one that is null is lifted."""

    pools: _Names | None = Field(None, description="Names or globs")
    hosts: _Names | None = Field(None, description="Names or globs")
    datastores: _Names | None = Field(None, description="Names or globs")
    networks: _Names | None = Field(None, description="Names or globs of shared networks")
    shared_domains: _Names | None = Field(None, description="Names or globs in Traefik's rules")
    privileges: _Names | None = None
    cpu: str | float | None = Field(None, description="Cores, like 8 or 500m")
    memory: str | int | None = Field(None, description="Like 16G, or bytes")
    instances: int | None = Field(None, ge=0, le=10**9)


@router.get("/grants")
@allow("viewer", per_app=True)
def list_grants(agent: ThisAgent) -> list[Json]:
    """What each app may use, and how much of its quota it has taken."""
    return grants.grants_report(agent.cache.fresh_snapshot())


@router.post("/grants/{app}")
def set_grant(operations: TheOperations, app: str, body: GrantRequest) -> Json:
    """Change parts of an app's grant, or with `*` of that for every app without one."""
    return grants.amend(operations, app, body.model_dump(exclude_unset=True))


@router.post("/grants/{app}/remove")
def remove_grant(operations: TheOperations, app: str) -> Json:
    """Remove an app's grant, after which that of `*` holds for it, if there is one."""
    return grants.remove(operations, app)
