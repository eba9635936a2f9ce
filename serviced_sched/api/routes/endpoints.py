"""The routes that say where healthy instances can be reached."""

from contextlib import suppress
from typing import Annotated

from fastapi import Depends, Query

from serviced_sched.api.auth import TheToken, ThisAgent, allow
from serviced_sched.api.routing import Names, TheViewer, operator_router
from serviced_sched.model.errors import NotFound
from serviced_sched.operations import endpoints as discovery
from serviced_sched.operations.listings.query import Selection
from serviced_sched.operations.listings.views import Json, Views
from serviced_sched.operations.visibility import own_names

router = operator_router()


def _views(agent: ThisAgent, viewer: TheViewer) -> Views:
    return viewer.of(agent.cache.fresh_snapshot())


_Views = Annotated[Views, Depends(_views)]


def _found(
    agent: ThisAgent,
    token: TheToken,
    views: _Views,
    service: Names,
    app: str | None = None,
    port: Annotated[int | None, Query(ge=1, le=65535, description="In the container")] = None,
    network: Annotated[
        str | None,
        Query(min_length=1, description="For addresses on it: a shared name, or APP.NAME"),
    ] = None,
) -> list[discovery.Reachable]:
    """What does not exist has none. At an error, a proxy would keep its old routes."""
    found = list[discovery.Reachable]()
    for names in [[name] for name in dict.fromkeys(service)] or [[]]:
        with suppress(NotFound):
            wanted = Selection(own_names(token, agent.cache, names, app), app, within=token.apps)
            if network:
                found += discovery.reachable_on(views, wanted, network, port)
            else:
                found += discovery.reachable(views, wanted, port)
    return found


_Found = Annotated[list[discovery.Reachable], Depends(_found)]


@router.get("/endpoints")
@allow("viewer", per_app=True)
def endpoints(found: _Found) -> list[Json]:
    """Each published port of each healthy instance, or with `network` its address there."""
    return discovery.endpoint_rows(found)


@router.get("/endpoints/prometheus")
@allow("viewer", per_app=True)
def prometheus_targets(found: _Found) -> list[Json]:
    """The same, for Prometheus's `http_sd_configs`."""
    return discovery.prometheus_targets(found)


@router.get("/endpoints/traefik")
@allow("viewer", per_app=True)
def traefik_configuration(views: _Views, found: _Found) -> Json:
    """The routes in services' `traefik.` labels, for Traefik's HTTP provider."""
    return discovery.traefik_configuration(views.snapshot, found)
