"""The listing of hosts, with what is reserved on each."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, get_args

from serviced_sched.model import api
from serviced_sched.model.assignment import Assignment
from serviced_sched.model.brake import brakes
from serviced_sched.model.devices import WHOLE
from serviced_sched.model.host import Host
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.model.units import to_cores
from serviced_sched.operations.listings.index import ListingIndex
from serviced_sched.operations.listings.query import Page, Paging, Selection
from serviced_sched.placement.ledger import Ledger
from serviced_sched.placement.usage.quotas import with_default_size

HOST_STATES: tuple[api.HostState, ...] = get_args(api.HostState)


class Usage(NamedTuple):
    """What the instances on one host reserve, and how many they are."""

    cpu: int
    memory: int
    instances: int


def list_hosts(
    listing_index: ListingIndex, selection: Selection, paging: Paging
) -> Page[api.HostRow]:
    snapshot, start = listing_index.snapshot, paging.start(str)
    selection.check(snapshot, HOST_STATES)
    names = sorted(snapshot.hosts) if selection.host is None else [selection.host]
    later = (snapshot.hosts[name] for name in names if start is None or name > start)
    page, cursor = paging.take(
        (host.name, (host, state))
        for host, state in host_states(snapshot, later)
        if selection.has_state(state) and selection.pool in (None, host.pool)
    )
    hosts = [host for host, _ in page]
    ledger = _make_claims_ledger(listing_index, hosts)
    braked = {name for brake in brakes(snapshot).values() for name in brake.hosts}
    rows = (
        _host_row(listing_index, ledger, host, state, usage, host.name in braked)
        for (host, state), usage in zip(page, sum_usage(snapshot, hosts), strict=True)
    )
    return Page(rows, cursor)


def host_states(snapshot: Snapshot, hosts: Iterable[Host]) -> Iterator[tuple[Host, api.HostState]]:
    draining = {job.host for job in snapshot.open_jobs() if job.traits.empties_host}
    for host in hosts:
        state: api.HostState = host.state
        if state == "ready" and snapshot.avoided_until(host.name):
            state = "avoided"
        yield host, "draining" if state == "cordoned" and host.name in draining else state


def short_hosts(snapshot: Snapshot) -> dict[str, list[str]]:
    """Returns what each host is short of. What an unreachable host last said is out of date."""
    short = (host for host in snapshot.hosts.values() if host.pressure and host.reachable)
    return dict(sorted((host.name, list(host.pressure)) for host in short))


def sum_usage(snapshot: Snapshot, hosts: Iterable[Host]) -> Iterator[Usage]:
    cpu: dict[str, int] = {}
    memory: dict[str, int] = {}
    for host in hosts:
        keys = [
            assignment.service
            for assignment in _assignments_on(snapshot, host)
            if assignment.takes_room
        ]
        for key in set(keys).difference(cpu):
            service = (
                with_default_size(snapshot, snapshot.services[key])
                if key in snapshot.services
                else None
            )
            cpu[key], memory[key] = (service.cpu, service.memory) if service else (0, 0)
        yield Usage(sum(map(cpu.__getitem__, keys)), sum(map(memory.__getitem__, keys)), len(keys))


def _assignments_on(snapshot: Snapshot, host: Host) -> tuple[Assignment, ...]:
    document = snapshot.host_assignments.get(host.name)
    return document.assignments if document else ()


def _make_claims_ledger(listing_index: ListingIndex, hosts: list[Host]) -> Ledger:
    """Returns a small ledger that knows these hosts' devices, resources, standbys and datastores.

    It includes every service that has disks, since a disk may be recorded on any host.
    """
    snapshot = listing_index.snapshot
    services = snapshot.services.values() if snapshot.datastores else ()
    with_disks = {service.key for service in services if service.sized_volumes}
    with_resources = {key for key, service in snapshot.services.items() if service.resources}
    claiming = {
        host.name: [
            assignment
            for assignment in _assignments_on(snapshot, host)
            if (
                assignment.goal == "standby"
                or (assignment.claims and host.devices)
                or assignment.service in with_resources
            )
            and assignment.service not in with_disks
        ]
        for host in hosts
    }
    return listing_index.make_partial_state(with_disks, claiming).ledger


def _host_row(
    listing_index: ListingIndex,
    ledger: Ledger,
    host: Host,
    state: api.HostState,
    usage: Usage,
    braked: bool,
) -> api.HostRow:
    table, report = ledger.table, listing_index.snapshot.reports.get(host.name)
    row = table.row[host.name]
    return {
        "name": host.name,
        "state": state,
        "cordoned": host.cordon is not None,
        "lost": host.name in listing_index.lost,
        "unreachable_since": host.unreachable_since,
        "braked": braked,
        "declared_dead": host.ruling == "dead",
        "avoided_until": listing_index.snapshot.avoided_until(host.name),
        "pool": host.pool,
        "labels": table.labels[row],
        "burst": host.burst,
        "load": report.load if report else 0.0,
        "devices": _device_rows(ledger, host, row),
        "resources": _resource_rows(ledger, host, row),
        "datastores": _datastore_rows(ledger, row),
        "address": host.address,
        "network": listing_index.snapshot.network_kind(host),
        "taken_ports": list(report.network.taken_ports) if report and report.network else [],
        "runtimes": list(host.runtimes),
        "architecture": host.architecture,
        "faults": host.faults,
        "pressure": host.pressure if host.reachable else {},
        "cores": to_cores(host.cpu),
        "memory": host.memory,
        "capacity": _resources(table.total_cpu[row], table.total_memory[row]),
        "reserved": _resources(usage.cpu, usage.memory),
        "held_for_standbys": _resources(table.held_cpu[row], table.held_memory[row]),
        "instances": usage.instances,
    }


def _device_rows(ledger: Ledger, host: Host, row: int) -> list[api.HostDeviceRow]:
    found: list[api.HostDeviceRow] = []
    for kind in dict.fromkeys(device.kind for device in host.devices):
        usage = ledger.devices.of_kind(kind)
        found += [
            {"id": device.id, "kind": kind, "model": device.model, "free": max(0, free) / WHOLE}
            for device, free in zip(usage.devices[row], usage.free[row].tolist(), strict=False)
        ]
    return found


def _resource_rows(ledger: Ledger, host: Host, row: int) -> dict[str, api.HostResourceRow]:
    """Includes a resource that the host no longer offers, while its instances still reserve it."""
    usage, names = ledger.named_resources, set(host.resources)
    for assignment in ledger.assignments_on(host.name):
        names.update(ledger.service(assignment.service).resources)
    return {
        name: {
            "total": host.resources.get(name, 0),
            "reserved": int(usage.used(name)[row]),
            "held_for_standbys": int(usage.held(name)[row]),
        }
        for name in sorted(names)
    }


def _datastore_rows(ledger: Ledger, row: int) -> list[api.HostDatastoreRow]:
    disks = ledger.disks
    return [
        {"name": s.name, "shared": s.shared, "size": s.size, "free": int(disks.free(s)[row])}
        for s in disks.datastores.values()
        if disks.hosts_with(s)[row]
    ]


def _resources(millicores: Any, memory: Any) -> api.Resources:
    return {"cpu": to_cores(int(millicores)), "memory": int(memory)}
