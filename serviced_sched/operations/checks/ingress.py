"""Ports that answer on every host: each has one service, and opening one is announced."""

from collections.abc import Iterable, Iterator

from serviced_sched.model.errors import Problem
from serviced_sched.model.names import split_key
from serviced_sched.model.ports import fixed_ports
from serviced_sched.model.service import Service
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.model.units import format_list

_MOST_NAMED = 5


def find_port_conflicts(
    before: Snapshot, after: Snapshot, services: Iterable[Service]
) -> Iterator[Problem]:
    """Only a port that a service gains is checked, so an old clash blocks no other command."""
    gained = [
        (service, port, is_ingress)
        for service in services
        for port, is_ingress in _ports(service).items()
        if _ports(before.services.get(service.key)).get(port) != is_ingress
    ]
    if not gained:
        return
    yield from _reserved(after, [(service, port) for service, port, wide in gained if wide])
    usage = after.usage()
    contested = [each for each in gained if usage.is_contested(each[1])]
    if not (contested and _has_network(after)):
        return
    holders: dict[str, dict[str, bool]] = {port: {} for _, port, _ in contested}
    for other in after.services.values():
        for port, is_ingress in _ports(other).items():
            if port in holders:
                holders[port][other.key] = is_ingress
    told: set[tuple[str, str]] = set()
    for service, port, is_ingress in contested:
        rivals = (k for k, wide in holders[port].items() if wide or is_ingress)
        rival = next(key for key in rivals if key != service.key)
        if (rival, service.key) not in told:
            told |= {(service.key, rival)}
            yield _clash(service, port, rival, holders[port][rival])


def _reserved(after: Snapshot, opened: list[tuple[Service, str]]) -> Iterator[Problem]:
    if not opened:
        return
    reports = (
        (host, report.network) for host, report in after.reports.items() if host in after.hosts
    )
    users = {port: host for host, own in reports if own for port in own.reserved_ports}
    for service, port in opened:
        if port in users:
            yield Problem(
                f"service {service.name}: port {port} cannot answer on every host, as the cluster "
                f"itself uses it on {users[port]}; publish another port",
                service=service.key,
            )


def _clash(service: Service, port: str, rival: str, is_rivals_ingress: bool) -> Problem:
    fault = (
        f"port {port} already answers on every host for {rival}"
        if is_rivals_ingress
        else f"port {port} cannot answer on every host, as {rival} publishes it too"
    )
    fix = "publish another port, or give both `mode: host` so that they run on different hosts"
    if split_key(rival)[0] == service.app:
        fix += "; if one replaces the other, apply with --prune"
    return Problem(f"service {service.name}: {fault}; {fix}", service=service.key)


def port_change_warnings(
    after: Snapshot, changes: Iterable[tuple[Service | None, Service]]
) -> list[str]:
    """Says which ports begin or cease to answer on every host."""
    news = [line for old, new in changes for line in _news(after, old, new)]
    return news if news and _has_network(after) else []


def _news(after: Snapshot, old: Service | None, new: Service) -> Iterator[str]:
    had, has = _ports(old), _ports(new)
    if opened := [port for port in has if has[port] and not had.get(port)]:
        grant = after.grant(new.app)
        is_confined = grant and (grant.pools is not None or grant.hosts is not None)
        where = f"every host that app {new.app} is granted" if is_confined else "every host"
        yield (
            f"{new.key}: {_listed(opened)} will begin to answer on {where}; "
            "with `mode: host`, a port answers only on the hosts that run the service"
        )
    if closed := [port for port in had if had[port] and not has.get(port)]:
        yield f"{new.key}: {_listed(closed)} will stop answering on every host" + (
            ", and answer only on those that run the service" * all(p in has for p in closed)
        )


def _ports(service: Service | None) -> dict[str, bool]:
    return fixed_ports(service.task.ports) if service and service.state != "removed" else {}


def _has_network(snapshot: Snapshot) -> bool:
    """Without it, an ingress port is published and claimed like any other."""
    return any(host.network for host in snapshot.hosts.values())


def _listed(ports: list[str]) -> str:
    noun = "ports" if len(ports) > 1 else "port"
    return f"{noun} {format_list(ports, _MOST_NAMED)}"
