"""The operations that list healthy endpoints: as rows, for Prometheus, and for Traefik."""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from msgspec import Struct

from serviced_sched.model import api
from serviced_sched.model.endpoints import Backend, Route, routing_of
from serviced_sched.model.errors import NotFound
from serviced_sched.model.names import split_key
from serviced_sched.model.network import NETWORK_FORMAT, NetworkUse
from serviced_sched.model.service import Service
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.model.task import Protocol
from serviced_sched.model.traefik_rules import without_hosts
from serviced_sched.operations.checks.domains import DomainOwners
from serviced_sched.operations.listings.query import Selection
from serviced_sched.operations.listings.rows import slot_row
from serviced_sched.operations.listings.views import Views
from serviced_sched.operations.operation import ClusterView, query
from serviced_sched.operations.visibility import restrict_selection
from serviced_sched.planning.network.backends import network_backends, published_backends

_META = "__meta_serviced_sched_"
_NOT_IN_A_LABEL = re.compile(r"[^A-Za-z0-9_]")


class ServiceEndpoints(NamedTuple):
    """One service, with the addresses at which it can be reached and its HTTP routes."""

    service: Service
    published_backends: list[Backend]  # the port is 0 for an instance that has no known port
    routes: list[Route]


class EndpointsRequest(Struct, frozen=True):
    services: Sequence[str] = ()
    app: str | None = None
    port: int | None = None  # the port inside the container
    network: str | None = None  # asks for addresses on this network, not for published ports


@query("viewer", per_app=True)
def list_endpoints(cluster: ClusterView, request: EndpointsRequest) -> list[api.EndpointRow]:
    return endpoint_rows(_find_endpoints(cluster, request))


@query("viewer", per_app=True)
def list_for_prometheus(
    cluster: ClusterView, request: EndpointsRequest
) -> list[api.PrometheusTargetGroup]:
    return prometheus_targets(_find_endpoints(cluster, request))


@query("viewer", per_app=True)
def list_for_traefik(cluster: ClusterView, request: EndpointsRequest) -> api.TraefikConfiguration:
    return traefik_configuration(cluster.snapshot, _find_endpoints(cluster, request))


def find_published(
    views: Views, selection: Selection, port: int | None = None
) -> Iterator[ServiceEndpoints]:
    """Yields the selected services that publish ports, with those ports as their endpoints."""
    for service in _select_services(views.snapshot, selection):
        if ports := service.task.ports:
            found = published_backends(
                views.snapshot, views.index.by_service.of(service.key).assignments
            )
            targets = {each.target for each in ports if each.protocol == "tcp"}
            routes = [route for route in _routes_of(service) if route.port in targets]
            yield ServiceEndpoints(service, [b for b in found if port in (None, b.target)], routes)


def find_on_network(
    views: Views, selection: Selection, network: str, port: int | None = None
) -> Iterator[ServiceEndpoints]:
    """Yields the selected services on a network, with their instances' addresses on it.

    `network` is APP.NAME, or the name of a shared network.
    """
    snapshot = views.snapshot
    if not any(_is_on_network(service, network) for service in snapshot.services.values()):
        network = NetworkUse(network, shared=True).id("")
    for service in _select_services(snapshot, selection):
        routes, assignments = (
            _routes_of(service),
            views.index.by_service.of(service.key).assignments,
        )
        found = network_backends(
            snapshot, assignments, network, _ports_to_list(service, routes, port)
        )
        if found or _is_on_network(service, network):
            yield ServiceEndpoints(service, found, routes)


def endpoint_rows(found: Iterable[ServiceEndpoints]) -> list[api.EndpointRow]:
    return [
        {
            **slot_row(service.key, each.index),
            "host": each.host,
            "address": each.address,
            "port": each.port or None,
            "target": each.target or None,
            "protocol": each.protocol if each.port else None,
        }
        for service, service_backends, _ in found
        for each in service_backends
    ]


def prometheus_targets(found: Iterable[ServiceEndpoints]) -> list[api.PrometheusTargetGroup]:
    groups: list[api.PrometheusTargetGroup] = []
    for service, service_backends, _ in found:
        labels = {f"label_{_NOT_IN_A_LABEL.sub('_', k)}": v for k, v in service.task.labels.items()}
        for each in (each for each in service_backends if each.port and each.protocol == "tcp"):
            facts = {**slot_row(service.key, each.index), "host": each.host, "port": each.target}
            meta_labels = {f"{_META}{name}": str(value) for name, value in (facts | labels).items()}
            groups.append({"targets": [each.authority], "labels": meta_labels})
    return groups


def traefik_configuration(
    snapshot: Snapshot, found: Iterable[ServiceEndpoints]
) -> api.TraefikConfiguration:
    """Returns Traefik's routers and services for these endpoints.

    A rule that could match any host name is narrowed, so that it does not match the names that
    other apps have in this answer.
    """
    domains = DomainOwners(snapshot)

    def is_served(service: Service, domain: str) -> bool:
        """Returns whether the service may use the domain.

        During an upgrade every app may, since a grant to share a domain cannot be stored yet.
        """
        return snapshot.format < NETWORK_FORMAT or domains.is_served(service.app, domain)

    served = [
        (service, service_backends, route)
        for service, service_backends, routes in found
        for route in routes
        if all(is_served(service, domain) for domain in route.hosts.named)
    ]
    named = {domain for _, _, route in served for domain in route.hosts.named}
    routers, balancers = {}, {}
    for service, service_backends, route in served:
        name = f"{service.key}.{route.name}"
        excluded = []
        if route.hosts.is_open:
            excluded = [domain for domain in named if not is_served(service, domain)]
        routers[name] = _make_router(route, name, excluded)
        balancers[name] = _make_load_balancer(route, service_backends)
    return {"http": {"routers": routers, "services": balancers}} if routers else {}


def _find_endpoints(cluster: ClusterView, request: EndpointsRequest) -> list[ServiceEndpoints]:
    """Returns the endpoints that the request asks for.

    An unknown service has no endpoints and causes no error, because after an error a proxy would
    keep its old routes.
    """
    found: list[ServiceEndpoints] = []
    for names in [[name] for name in dict.fromkeys(request.services)] or [[]]:
        with suppress(NotFound):
            selection = restrict_selection(cluster, Selection(names, request.app))
            if request.network:
                found += find_on_network(cluster.views, selection, request.network, request.port)
            else:
                found += find_published(cluster.views, selection, request.port)
    return found


def _make_router(route: Route, name: str, excluded: Collection[str]) -> api.TraefikRouter:
    options = route.options
    router: api.TraefikRouter = {"rule": options["rule"], "service": name}
    if "entrypoints" in options:
        router["entryPoints"] = options["entrypoints"]
    if "middlewares" in options:
        router["middlewares"] = options["middlewares"]
    if "priority" in options:
        router["priority"] = options["priority"]
    tls: api.TraefikTls = {}
    if "tls.certresolver" in options:
        tls["certResolver"] = options["tls.certresolver"]
    if "tls.options" in options:
        tls["options"] = options["tls.options"]
    if options.get("tls", bool(tls)):
        router["tls"] = tls
    if excluded:
        # Traefik's default priority is a rule's length, and the exclusions must not raise it.
        router["priority"] = options.get("priority") or len(options["rule"].encode())
        router["rule"] = without_hosts(options["rule"], excluded)
    return router


def _make_load_balancer(route: Route, service_backends: Iterable[Backend]) -> api.TraefikService:
    scheme = route.options.get("loadbalancer.server.scheme", "http")
    passes_host = route.options.get("loadbalancer.passhostheader", True)
    balancer: api.TraefikLoadBalancer = {"passHostHeader": passes_host}
    if serving := [
        each for each in service_backends if (each.target, each.protocol) == (route.port, "tcp")
    ]:
        balancer["servers"] = [{"url": f"{scheme}://{each.authority}"} for each in serving]
    return {"loadBalancer": balancer}


def _select_services(snapshot: Snapshot, selection: Selection) -> list[Service]:
    return [
        snapshot.services[key] for key in sorted(selection.service_keys(snapshot), key=split_key)
    ]


def _routes_of(service: Service) -> list[Route]:
    return [] if service.state == "removed" else routing_of(service.task).routes


def _is_on_network(service: Service, network: str) -> bool:
    task = service.task
    return task.needs_address and any(use.id(service.app) == network for use in task.network_uses)


def _ports_to_list(
    service: Service, routes: list[Route], port: int | None
) -> list[tuple[int, Protocol]]:
    """Returns the ports to list. A requested port need not be in the service's definition."""
    known = {(each.target, each.protocol) for each in service.task.ports}
    known.update((route.port, "tcp") for route in routes)
    return sorted(each for each in known if port in (None, each[0])) or [(port or 0, "tcp")]
