"""Healthy endpoints, as rows and in the forms that Prometheus and Traefik ask for."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from serviced_sched.api.listings.selection import Selection
from serviced_sched.api.views import Json, Views, slot
from serviced_sched.model.discovery import Backend
from serviced_sched.model.names import split_key
from serviced_sched.model.routing import Route, routing_of
from serviced_sched.model.service import Service
from serviced_sched.planning.discovery import backends

_META = "__meta_serviced_sched_"
_NOT_IN_A_LABEL = re.compile(r"[^A-Za-z0-9_]")


class Reachable(NamedTuple):
    service: Service
    backends: list[Backend]


def reachable(views: Views, wanted: Selection, port: int | None = None) -> Iterator[Reachable]:
    snapshot = views.snapshot
    for key in sorted(wanted.service_keys(snapshot), key=split_key):
        if (service := snapshot.services[key]).task.ports:
            found = backends(snapshot, views.survey.roster.of(key).copies)
            yield Reachable(service, [each for each in found if port in (None, each.target)])


def endpoint_rows(found: Iterable[Reachable]) -> list[Json]:
    return [
        slot(service.key, each.index)
        | {"host": each.host, "address": each.address, "port": each.port}
        | {"target": each.target, "protocol": each.protocol}
        for service, own in found
        for each in own
    ]


def prometheus_targets(found: Iterable[Reachable]) -> list[Json]:
    groups = []
    for service, own in found:
        labels = {f"label_{_NOT_IN_A_LABEL.sub('_', k)}": v for k, v in service.task.labels.items()}
        for each in (each for each in own if each.protocol == "tcp"):
            facts = slot(service.key, each.index) | {"host": each.host, "port": each.target}
            told = {f"{_META}{name}": str(value) for name, value in (facts | labels).items()}
            groups.append({"targets": [each.authority], "labels": told})
    return groups


def traefik_configuration(found: Iterable[Reachable]) -> Json:
    routers, balancers = {}, {}
    for service, own in found:
        for route in routing_of(service.task).routes if service.state != "removed" else ():
            name = f"{service.key}.{route.name}"
            routers[name], balancers[name] = _router(route, name), _balancer(route, own)
    return {"http": {"routers": routers, "services": balancers}} if routers else {}


def _router(route: Route, name: str) -> Json:
    options = route.options
    names = {"rule": "rule", "entrypoints": "entryPoints", "middlewares": "middlewares"}
    names |= {"priority": "priority"}
    router = {spelt: options[key] for key, spelt in names.items() if key in options}
    names = {"tls.certresolver": "certResolver", "tls.options": "options"}
    tls = {spelt: options[key] for key, spelt in names.items() if key in options}
    return router | {"service": name} | ({"tls": tls} if options.get("tls", bool(tls)) else {})


def _balancer(route: Route, own: Iterable[Backend]) -> Json:
    scheme = route.options.get("loadbalancer.server.scheme", "http")
    serving = (each for each in own if (each.target, each.protocol) == (route.port, "tcp"))
    servers = [{"url": f"{scheme}://{each.authority}"} for each in serving]
    passes = route.options.get("loadbalancer.passhostheader", True)
    return {"loadBalancer": {"passHostHeader": passes} | ({"servers": servers} if servers else {})}
