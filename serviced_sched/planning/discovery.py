"""Which instances are to be sent traffic, and which services could not be reached."""

from collections.abc import Iterable, Iterator

from serviced_sched.model.assignment import Copy
from serviced_sched.model.discovery import Backend, is_loopback
from serviced_sched.model.names import service_key
from serviced_sched.model.service import BY_HOST, PER_HOST, Service
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.placement.rules.affinity import target_of
from serviced_sched.placement.sharing import common_mounts


def backends(snapshot: Snapshot, copies: Iterable[Copy]) -> list[Backend]:
    """Of one service's copies. Those out of contact count only when there are no others.

    They may be dead, or the trouble may be the control plane's alone.
    """
    present, absent = list[Backend](), list[Backend]()
    for copy in copies:
        report, host = snapshot.report(copy), snapshot.hosts.get(copy.host)
        was_ready = report.ready or (report.phase == "unknown" and report.ready_at is not None)
        if not (was_ready and report.endpoints and host and copy.goal in ("run", "overlap")):
            continue
        if host.is_dead or snapshot.is_lost(host.name):
            continue
        for port in report.endpoints:
            address = host.address if port.host_ip in ("", "::") else port.host_ip
            if address and (not is_loopback(address) or is_loopback(host.address)):
                (present if host.reachable and report.ready else absent).append(
                    Backend(
                        copy.index, host.name, address, port.published, port.target, port.protocol
                    )
                )
    return sorted(present or absent, key=lambda each: (each.index, each.host))


def out_of_reach(snapshot: Snapshot, services: Iterable[Service]) -> Iterator[str]:
    """Warnings of dependencies that these services would find only on their own host."""
    needed: dict[str, list[str]] = {}
    for service in services if len(snapshot.hosts) > 1 else ():
        for name in service.depends_on:
            other = snapshot.services.get(service_key(service.app, name))
            if not (other and other.task.image) or other.task.one_shot:  # it serves nothing
                continue
            if not (_publishes(other) or _together(service, other)):
                needed.setdefault(other.key, []).append(service.name)
    for key, names in needed.items():
        ports = snapshot.services[key].task.ports
        example = f'"{ports[0].target}:{ports[0].target}"' if ports else '"5432:5432"'
        yield (
            f"{key} cannot be reached from another host, where {', '.join(names)} may land; "
            f"publish its port under the same number, like {example}, or add an `affinity` to it"
        )


def _publishes(service: Service) -> bool:
    task = service.task
    return task.network_mode == "host" or any(
        port.published == port.target and not is_loopback(port.host_ip) for port in task.ports
    )


def _share_a_volume(service: Service, other: Service) -> bool:
    """Paths are left out, since services on different hosts may each have their own."""
    own = {wanted: volume for volume, wanted in common_mounts(service) if wanted.kind != "bind"}
    return any(
        wanted in own and not (volume.read_only and own[wanted].read_only)
        for volume, wanted in common_mounts(other)
    )


def _together(service: Service, other: Service) -> bool:
    if other.instances == PER_HOST or (service.host and service.host == other.host):
        return True
    if _share_a_volume(service, other):
        return True
    names = {other.key, *(f"#{tag}" for tag in other.tags)}
    return any(
        term.per == BY_HOST and not term.soft and target_of(service, term) in names
        for term in service.affinity
    )
