"""How a service is reached: its DNS names, its backends and its Traefik routes.

Routes come from a task's Traefik labels. Traefik refuses a provider's whole answer if it has one
unknown key, so only known labels are passed on.
"""

import re
from collections import defaultdict
from collections.abc import Callable
from ipaddress import ip_address
from typing import Any, NamedTuple

from serviced_sched.model.names import check_name, is_name
from serviced_sched.model.task import Protocol, Task
from serviced_sched.model.traefik_rules import RuleHosts, hosts_of
from serviced_sched.model.value import Value

ZONE = "serviced.internal"  # a service's DNS name is NAME.APP in this zone
OWN_RECORD = "@"  # DNS lookups never read a record that has this prefix
_MAX_ALIAS_LENGTH = 200  # leaves room in a DNS name for a prefix and a search domain


class Backend(Value, frozen=True):
    """One published port of a healthy instance."""

    index: int
    host: str
    address: str  # an IP address, or a host's name
    port: int
    target: int
    protocol: Protocol = "tcp"
    # The next two are set only in the leader's records, whose names are in lower case.
    service: str = ""  # the service's key
    # Another app, whose name differs only in case, has the same record name.
    ambiguous: bool = False

    @property
    def authority(self) -> str:
        """The address and the port, as a URL writes them."""
        address = f"[{self.address}]" if ":" in self.address else self.address
        return f"{address}:{self.port}"


def own_record(key: str) -> str:
    """Returns the name for a service's backends record when another service has the usual name."""
    return f"{OWN_RECORD}{key}"


def is_loopback(address: str) -> bool:
    try:
        return ip_address(address).is_loopback
    except ValueError:
        return address == "localhost"


def is_alias(text: str) -> bool:
    """Returns whether the text is a valid alias.

    A name in the cluster's own zone is not valid, since it could be mistaken for another app's
    service.
    """
    is_reserved = f".{text.lower()}".endswith(f".{ZONE}") or text == "localhost"
    return len(text) <= _MAX_ALIAS_LENGTH and all(map(is_name, text.split("."))) and not is_reserved


def check_alias(name: str) -> str:
    if "." not in name:
        return check_name(name)
    if not is_alias(name):
        raise ValueError(
            f"{name!r} is not a valid alias; join names with dots, like chat.internal, in up to "
            f"{_MAX_ALIAS_LENGTH} characters and outside {ZONE}"
        )
    return name


ROUTED_STOP_DELAY = 10.0  # by default Traefik polls every 5 s, and applies changes every 2 s
BALANCED_STOP_DELAY = 2.0  # time for every host to stop sending connections to the instance

_MAX_PORT = 65535
_PREFIX = "traefik."
_LABEL = re.compile(r"traefik\.http\.(routers|services)\.([a-z0-9_-]{1,63})\.(.+)")
_DOCKER_PROVIDER_LABELS = ("traefik.enable", "traefik.docker.", "traefik.swarm.")


def _check_printable(text: str) -> str:
    if not text.isprintable():
        raise ValueError
    return text


def _parse_names(text: str) -> list[str]:
    if not (names := [name.strip() for name in text.split(",") if name.strip()]):
        raise ValueError
    return names


def _parse_flag(text: str) -> bool:
    return bool(("false", "true").index(text.lower()))


def _parse_scheme(text: str) -> str:
    if text not in ("http", "https", "h2c"):
        raise ValueError
    return text


def _parse_number(text: str) -> int:
    if not 0 <= (number := int(text)) < 2**31:
        raise ValueError
    return number


_OPTIONS: dict[str, dict[str, Callable[[str], object]]] = {
    "routers": {
        "rule": str,
        "entrypoints": _parse_names,
        "middlewares": _parse_names,
        "priority": _parse_number,
        "service": str.lower,
        "tls": _parse_flag,
        "tls.certresolver": str,
        "tls.options": str,
    },
    "services": {
        "loadbalancer.server.port": _parse_number,
        "loadbalancer.server.scheme": _parse_scheme,
        "loadbalancer.passhostheader": _parse_flag,
    },
}


class Route(NamedTuple):
    """One Traefik router and its load balancer."""

    name: str
    port: int  # in the container; it need not be published
    options: dict[str, Any]  # the labels' values, by the last parts of their names
    hosts: RuleHosts


class Routing(NamedTuple):
    routes: list[Route]
    problems: list[str]


def routing_of(task: Task) -> Routing:
    """Returns the routes in a task's Traefik labels, and the problems with those labels."""
    normalized = ((key.lower(), text.strip()) for key, text in task.labels.items())
    labels = {key: text for key, text in normalized if key.startswith(_PREFIX)}
    if not labels or labels.get("traefik.enable", "true").lower() not in ("true", "t", "1"):
        return Routing([], [])
    found: dict[str, dict[str, dict[str, Any]]] = {kind: defaultdict(dict) for kind in _OPTIONS}
    routes, problems = [], []
    for label, text in labels.items():
        parts = _LABEL.fullmatch(label)
        if parts and (parse := _OPTIONS[parts[1]].get(parts[3])):
            try:
                found[parts[1]][parts[2]][parts[3]] = parse(_check_printable(text))
            except ValueError:
                return Routing([], [f"Traefik is given no route, as label {label} is {text!r}"])
        # The label might restrict access to the route.
        elif label.startswith("traefik.http.router"):
            return Routing([], [f"Traefik is given no route, as label {label} is not supported"])
        elif not label.startswith(_DOCKER_PROVIDER_LABELS):
            problems.append(f"label {label} is not passed on; put it in Traefik's own files")
    balancers, targets = found["services"], [p.target for p in task.ports if p.protocol == "tcp"]
    for name, router in sorted(found["routers"].items()):
        wanted = router.get("service") or next(iter(balancers), "")
        balancer = balancers.get(wanted, {})
        port = balancer.get("loadbalancer.server.port") or next(iter(targets), 0)
        if not router.get("rule"):
            return Routing([], [f"Traefik is given no route, as router {name} has no rule"])
        try:
            hosts = hosts_of(router["rule"])
        except ValueError as error:
            problems.append(f"Traefik is not given router {name}; correct its rule, as {error}")
            continue
        if wanted not in balancers if "service" in router else len(balancers) > 1:
            problems.append(f"Traefik router {name} must name one of these labels' services")
            continue
        if problem := _explain_unreachable(task, name, port, is_published=port in targets):
            problems.append(problem)
        if 0 < port <= _MAX_PORT:
            routes.append(Route(name, port, router | balancer, hosts))
    if not found["routers"] and not problems:
        problems.append("Traefik is given no route; add a label traefik.http.routers.NAME.rule")
    return Routing(routes, problems)


def _explain_unreachable(task: Task, router: str, port: int, *, is_published: bool) -> str:
    """Returns why Traefik cannot reach the router's port, or an empty string if it can."""
    if not 0 < port <= _MAX_PORT:
        return (
            f"Traefik router {router} has no port; add one to `ports`, or name it in a label "
            "traefik.http.services.NAME.loadbalancer.server.port"
        )
    if is_published or any(use.shared_name for use in task.networks):
        return ""
    return (
        f"Traefik cannot reach router {router} from outside the app's networks; add {port} to "
        "`ports`, or put the service on a network that it shares with Traefik"
    )


def stop_delay_of(task: Task, *, is_balanced: bool = False) -> float:
    """Returns how long an instance keeps running after it is removed from discovery.

    `is_balanced` says that other hosts forward connections to it.
    """
    if task.stop_delay is not None:
        return task.stop_delay
    if routing_of(task).routes:
        return ROUTED_STOP_DELAY
    return BALANCED_STOP_DELAY if is_balanced else 0.0
