"""The routes for grants and quotas."""

from typing import Annotated

from pydantic import Field

from serviced_sched.api.parameters import MAX_NAMES, DryRunBody
from serviced_sched.api.routing import operator_router, serves
from serviced_sched.operations import grants

router = operator_router()


_Names = Annotated[list[str], Field(max_length=MAX_NAMES)]


class GrantBody(DryRunBody):
    """An absent field stays as it is. A field that is null is removed from the grant."""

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
@serves(grants.list_grants)
def list_grants() -> None:
    """Lists what each app may use, and how much of its quota it has taken."""


@router.post("/grants/{app}")
@serves(grants.set_grant)
def set_grant(app: str, body: GrantBody) -> grants.SetGrantRequest:
    """Changes parts of an app's grant. The grant of `*` applies to every app without its own."""
    return grants.SetGrantRequest(app, body.model_dump(exclude={"dry_run"}, exclude_unset=True))


@router.post("/grants/{app}/remove")
@serves(grants.remove_grant)
def remove_grant(app: str) -> grants.GrantRequest:
    """Removes an app's grant. The grant of `*` then applies to the app, if there is one."""
    return grants.GrantRequest(app)
