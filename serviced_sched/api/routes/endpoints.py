"""The routes that say where healthy instances can be reached."""

from typing import Annotated

from fastapi import Depends, Query

from serviced_sched.api.parameters import NamesQuery
from serviced_sched.api.routing import operator_router, serves
from serviced_sched.operations.endpoints import (
    EndpointsRequest,
    list_endpoints,
    list_for_prometheus,
    list_for_traefik,
)

router = operator_router()


async def _request(
    service: NamesQuery,
    app: str | None = None,
    port: Annotated[int | None, Query(ge=1, le=65535, description="In the container")] = None,
    network: Annotated[
        str | None,
        Query(min_length=1, description="List addresses on it: a shared name, or APP.NAME"),
    ] = None,
) -> EndpointsRequest:
    return EndpointsRequest(service, app, port, network)


_Request = Annotated[EndpointsRequest, Depends(_request)]


@router.get("/endpoints")
@serves(list_endpoints)
def endpoints(request: _Request) -> EndpointsRequest:
    """Lists each healthy instance's published ports, or with `network` its address there."""
    return request


@router.get("/endpoints/prometheus")
@serves(list_for_prometheus)
def prometheus_targets(request: _Request) -> EndpointsRequest:
    """Lists the endpoints in the format of Prometheus's `http_sd_configs`."""
    return request


@router.get("/endpoints/traefik")
@serves(list_for_traefik)
def traefik_configuration(request: _Request) -> EndpointsRequest:
    """Returns the routes in services' `traefik.` labels, for Traefik's HTTP provider."""
    return request
