"""Checks a service's `imports`, which need an exporting service and the cluster network."""

from collections.abc import Iterable, Iterator, Mapping

from serviced_sched.model.errors import did_you_mean
from serviced_sched.model.service import Service
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.model.units import format_list


def find_import_problems(service: Service, app_services: Mapping[str, Service]) -> Iterator[str]:
    """Yields a message for each import of a service that is missing or on another network.

    `app_services` holds the services of the same app by name, including the removed ones.
    """
    for name in dict.fromkeys(entry.service for entry in service.task.imports):
        if name not in app_services:
            live = (other.name for other in app_services.values() if other.state != "removed")
            hint = did_you_mean(name, live) or "; define it, or drop the import"
            yield f"imports: app {service.app} has no service {name}{hint}"
        elif app_services[name].state == "removed":
            yield f"it imports from {name}; remove both, or drop the import"
        elif not _network_ids(service) & _network_ids(app_services[name]):
            yield f"imports: it shares no network with {name}; put both on one, or drop the import"


def local_host_import_warnings(snapshot: Snapshot, services: Iterable[Service]) -> Iterator[str]:
    """Yields one warning if importers may run on hosts that have no cluster network."""
    if not (importers := [service for service in services if service.task.imports]):
        return
    pools = {service.pool for service in importers}
    hosts = [
        host
        for host in snapshot.hosts.values()
        if host.network is None and host.pool in pools and "docker" in host.runtimes
    ]
    local_pools = {host.pool for host in hosts}
    affected = (service for service in importers if service.pool in local_pools)
    yield from ineffective_import_warnings(affected, [host.name for host in hosts])


def ineffective_import_warnings(services: Iterable[Service], hosts: list[str]) -> Iterator[str]:
    if keys := [service.key for service in services if service.task.imports]:
        yield (
            f"the imports of {format_list(sorted(keys))} have no effect on "
            f"{format_list(sorted(hosts))}: "
            "they need the cluster network, which is off under `up` and with `--network local`"
        )


def _network_ids(service: Service) -> set[str]:
    return {use.id(service.app) for use in service.task.network_uses}
