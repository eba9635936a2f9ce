"""Checks ingress ports, which answer on every host and so can belong to only one service."""

from collections.abc import Iterable, Iterator

from serviced_sched.model.errors import Problem
from serviced_sched.model.names import split_key
from serviced_sched.model.ports import fixed_ports
from serviced_sched.model.service import Service
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.model.units import format_list

_MAX_PORTS_LISTED = 5


def find_port_conflicts(
    before: Snapshot, after: Snapshot, services: Iterable[Service]
) -> Iterator[Problem]:
    """Yields a problem for each added port that conflicts with an ingress port or a cluster port.

    Only added ports are checked, so that an existing conflict does not block other commands.
    """
    added = [
        (service, port, is_ingress)
        for service in services
        for port, is_ingress in _fixed_ports_of(service).items()
        if _fixed_ports_of(before.services.get(service.key)).get(port) != is_ingress
    ]
    if not added:
        return
    yield from _find_reserved_ports(
        after, [(service, port) for service, port, is_ingress in added if is_ingress]
    )
    usage = after.usage()
    contested = [each for each in added if usage.is_contested(each[1])]
    if not (contested and _has_cluster_network(after)):
        return
    holders: dict[str, dict[str, bool]] = {port: {} for _, port, _ in contested}
    for other in after.services.values():
        for port, is_ingress in _fixed_ports_of(other).items():
            if port in holders:
                holders[port][other.key] = is_ingress
    reported: set[tuple[str, str]] = set()
    for service, port, is_ingress in contested:
        other_keys = (
            key for key, is_other_ingress in holders[port].items() if is_other_ingress or is_ingress
        )
        other_key = next(key for key in other_keys if key != service.key)
        if (other_key, service.key) not in reported:
            reported |= {(service.key, other_key)}
            yield _conflict_problem(service, port, other_key, holders[port][other_key])


def port_change_warnings(
    after: Snapshot, changes: Iterable[tuple[Service | None, Service]]
) -> list[str]:
    """Says which ports start or stop answering on every host."""
    warnings = [line for old, new in changes for line in _describe_port_changes(after, old, new)]
    return warnings if warnings and _has_cluster_network(after) else []


def _find_reserved_ports(after: Snapshot, opened: list[tuple[Service, str]]) -> Iterator[Problem]:
    if not opened:
        return
    reports = (
        (host, report.network) for host, report in after.reports.items() if host in after.hosts
    )
    host_by_port = {
        port: host for host, network in reports if network for port in network.reserved_ports
    }
    for service, port in opened:
        if port in host_by_port:
            yield Problem(
                f"service {service.name}: port {port} cannot answer on every host, as the cluster "
                f"itself uses it on {host_by_port[port]}; publish another port",
                service=service.key,
            )


def _conflict_problem(
    service: Service, port: str, other_key: str, is_other_ingress: bool
) -> Problem:
    fault = (
        f"port {port} already answers on every host for {other_key}"
        if is_other_ingress
        else f"port {port} cannot answer on every host, as {other_key} publishes it too"
    )
    fix = "publish another port, or give both `mode: host` so that they run on different hosts"
    if split_key(other_key)[0] == service.app:
        fix += "; if one replaces the other, apply with --prune"
    return Problem(f"service {service.name}: {fault}; {fix}", service=service.key)


def _describe_port_changes(after: Snapshot, old: Service | None, new: Service) -> Iterator[str]:
    old_ports, new_ports = _fixed_ports_of(old), _fixed_ports_of(new)
    if opened := [port for port in new_ports if new_ports[port] and not old_ports.get(port)]:
        grant = after.grant(new.app)
        is_confined = grant and (grant.pools is not None or grant.hosts is not None)
        where = f"every host that app {new.app} is granted" if is_confined else "every host"
        yield (
            f"{new.key}: {_format_ports(opened)} will begin to answer on {where}; "
            "with `mode: host`, a port answers only on the hosts that run the service"
        )
    if closed := [port for port in old_ports if old_ports[port] and not new_ports.get(port)]:
        warning = f"{new.key}: {_format_ports(closed)} will stop answering on every host"
        if all(port in new_ports for port in closed):
            warning += ", and answer only on those that run the service"
        yield warning


def _fixed_ports_of(service: Service | None) -> dict[str, bool]:
    """Maps each fixed port of the service, like `80/tcp`, to whether it is an ingress port."""
    return fixed_ports(service.task.ports) if service and service.state != "removed" else {}


def _has_cluster_network(snapshot: Snapshot) -> bool:
    """Without the cluster network, an ingress port is published and claimed like any other port."""
    return any(host.network for host in snapshot.hosts.values())


def _format_ports(ports: list[str]) -> str:
    noun = "ports" if len(ports) > 1 else "port"
    return f"{noun} {format_list(ports, _MAX_PORTS_LISTED)}"
