"""The routes that say where healthy instances can be reached."""

from typing import Annotated

from fastapi import Depends, Query

from serviced_sched.api.routing import (
    Names,
    operator_router,
    serves,
)
from serviced_sched.operations.endpoints import (
    EndpointsRequest,
    list_endpoints,
    list_for_prometheus,
    list_for_traefik,
)

router = operator_router()


async def _request(
    service: Names,
    app: str | None = None,
    port: Annotated[int | None, Query(ge=1, le=65535, description="In the container")] = None,
    network: Annotated[
        str | None,
        Query(min_length=1, description="For addresses on it: a shared name, or APP.NAME"),
    ] = None,
) -> EndpointsRequest:
    return EndpointsRequest(service, app, port, network)


_Request = Annotated[EndpointsRequest, Depends(_request)]


@router.get("/endpoints")
@serves(list_endpoints)
def endpoints(request: _Request) -> EndpointsRequest:
    """Each published port of each healthy instance, or with `network` its address there."""
    return request


@router.get("/endpoints/prometheus")
@serves(list_for_prometheus)
def prometheus_targets(request: _Request) -> EndpointsRequest:
    """The same, for Prometheus's `http_sd_configs`."""
    return request


@router.get("/endpoints/traefik")
@serves(list_for_traefik)
def traefik_configuration(request: _Request) -> EndpointsRequest:
    """The routes in services' `traefik.` labels, for Traefik's HTTP provider."""
    return request
