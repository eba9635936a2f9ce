"""A snapshot's hosts, and what is on them, as the keys of a native document."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import count, groupby

from serviced_sched.formats.native.claims import claims_something
from serviced_sched.formats.native.cluster import drained_hosts
from serviced_sched.formats.native.data import entries_of
from serviced_sched.formats.native.defaults import default_network, default_ready
from serviced_sched.formats.native.write_keys import Keys, changed, duration, without
from serviced_sched.model.assignment import Copy
from serviced_sched.model.devices import Device
from serviced_sched.model.host import Host
from serviced_sched.model.names import split_key
from serviced_sched.model.report import SETTLED, CopyReport
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.model.storage import Disk
from serviced_sched.model.units import to_cores


def inventory_document(snapshot: Snapshot, now: float) -> Keys:
    draining = drained_hosts(snapshot)
    names = sorted(snapshot.hosts)
    assigned = [
        (name, snapshot.assignments[name]) for name in names if name in snapshot.assignments
    ]
    # A record whose host or service is gone is left out, since no reader would accept it.
    copies = [c for _, held in assigned for c in held.copies if c.service in snapshot.services]
    copies.sort(key=lambda copy: (split_key(copy.service), copy.index, copy.host, copy.serial))
    homes = [(split_key(key), index, name) for name, held in assigned for key, index in held.homes]
    addresses = {name: held.addresses() for name, held in assigned}
    document: Keys = {
        "hosts": [_host(snapshot.hosts[name], snapshot, now, name in draining) for name in names],
        "placements": [_placement(c, snapshot, addresses[c.host].get(c.serial)) for c in copies],
    }
    data: list[Keys] = [
        {"app": app, "service": service, "index": index, "host": host}
        for (app, service), index, host in sorted(homes)
    ]
    disks = [_disk(disk, name) for name, held in assigned for disk in held.disks]
    for name, held in assigned:
        for record in held.volumes:
            (disks if record.id.kind == "disk" else data).extend(entries_of(record, name))
    document |= {key: entries for key, entries in (("data", data), ("disks", disks)) if entries}
    return document


def _host(host: Host, snapshot: Snapshot, now: float, draining: bool) -> Keys:
    keys: Keys = {"name": host.name, "cores": to_cores(host.cpu), "memory": host.memory}
    reserve = {"cpu": to_cores(host.reserve_cpu), "memory": host.reserve_memory}
    if any(reserve.values()):
        keys["reserve"] = {resource: amount for resource, amount in reserve.items() if amount}
    rest = changed(host, devices=_devices)
    keys |= without(rest, "cpu", "reserve_cpu", "reserve_memory", "unreachable_since", "cordon")
    keys.pop("network", None)
    if (network := snapshot.network_kind(host)) != default_network(host.runtimes):
        keys["network"] = network
    if (report := snapshot.reports.get(host.name)) and report.load:
        keys["load"] = report.load
    if report and report.storage:
        keys["volumes"] = [
            changed(each) if each.app or each.cluster else each.name
            for each in report.storage.found
        ]
    if (document := snapshot.assignments.get(host.name)) and document.suspicion:
        keys["suspicion"] = changed(document.suspicion)
    if host.state not in ("ready", "cordoned"):
        keys["state"] = "lost" if snapshot.is_lost(host.name) else host.state
    if host.unreachable_since not in (None, now):
        keys["unreachable_since"] = host.unreachable_since
    if cordon := host.cordon:
        keys["cordoned"] = True
        if cordon.since != now:
            keys["cordoned_since"] = cordon.since
        if cordon.removed:
            keys["removed"] = True
    elif draining:
        keys["cordoned"] = False
    return keys


def _devices(devices: tuple[Device, ...]) -> list[Keys]:
    """Runs of like cards are counted, if all have the ids that they would get by default."""
    numbers: dict[str, Iterator[int]] = defaultdict(count)
    if any(d.path or d.cdi or d.id != f"{d.kind}{next(numbers[d.kind])}" for d in devices):
        return [changed(device) for device in devices]
    runs = groupby(without(changed(device), "id") for device in devices)
    return [keys | {"count": len(list(run))} for keys, run in runs]


def _disk(disk: Disk, host: str) -> Keys:
    app, service = split_key(disk.service)
    slot = {"app": app, "service": service, "index": disk.index}
    return slot | {"volume": disk.volume, "datastore": disk.datastore, "host": host}


def _placement(copy: Copy, snapshot: Snapshot, address: str | None) -> Keys:
    service = snapshot.services[copy.service]
    keys: Keys = {
        "app": service.app,
        "service": service.name,
        "index": copy.index,
        "host": copy.host,
        "serial": copy.serial,
    }
    if copy.revision != service.revision:
        keys["revision"] = copy.revision
    if copy.restarts != service.restarts:
        keys["restart_due"] = True
    if copy.goal != "run":
        keys["goal"] = copy.goal
    if copy.since:
        keys["since"] = copy.since
    if copy.marks:
        keys["marks"] = list(copy.marks)
    # Absent claims read back as "what it would claim".
    if copy.claims is not None and (copy.claims or claims_something(service)):
        keys["claims"] = list(copy.claims)
    if copy.why:
        keys["why"] = copy.why
    if copy.lease != snapshot.lease(service, copy.host):
        keys["lease"] = duration(copy.lease)
    if copy.tried:
        keys["tried"] = list(copy.tried)
    if copy.permit:
        keys["permit"] = changed(copy.permit)
    if snapshot.is_completed(copy) and (
        copy.completed or snapshot.report(copy).phase != "completed"
    ):
        keys["completed"] = True
    if address:
        keys["address"] = address
    if (report := snapshot.report(copy)) != SETTLED[copy.goal]:
        keys["status"] = _status(report)
    return keys


def _status(report: CopyReport) -> Keys:
    keys = {"phase": report.phase} | changed(report, lease=duration)
    if default_ready(report.phase, report.health):
        keys["ready"] = report.ready
    return keys
