"""Builds a `Snapshot` from a document's hosts, placements, volumes and other records."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import count

from msgspec.structs import replace

from serviced_sched.formats.native.addresses import build_subnets, find_address_conflicts
from serviced_sched.formats.native.inventory import PlacementEntry, resolve_claims
from serviced_sched.formats.native.records import resolve_service_key
from serviced_sched.formats.native.schema import Document
from serviced_sched.formats.native.source import MAX_PROBLEMS, Fault, KeyPath, Source
from serviced_sched.formats.native.volume_records import DataEntry, DiskEntry, merge_volume_records
from serviced_sched.model.assignment import Assignment, HostAssignments
from serviced_sched.model.definitions import Definitions
from serviced_sched.model.errors import did_you_mean
from serviced_sched.model.job import QUEUED, job_number
from serviced_sched.model.names import service_key, split_key
from serviced_sched.model.report import NOT_REPORTED, SETTLED, AssignmentReport, HostReport
from serviced_sched.model.service import Service
from serviced_sched.model.snapshot import Snapshot, version_key
from serviced_sched.model.storage import Datastore, MeasuredVolume, VolumeId, VolumeRecord


def snapshot_without_hosts(definitions: Definitions) -> Snapshot:
    """Returns a cluster that has only these services, pools and datastores."""
    return Snapshot(
        pools={pool.name: pool for pool in definitions.pools},
        datastores={store.name: store for store in definitions.datastores},
        services={s.key: replace(s, order=n) for n, s in enumerate(definitions.services)},
    )


def find_snapshot_faults(
    document: Document, definitions: Definitions, source: Source, is_snapshot: bool
) -> list[Fault]:
    """Finds references to unknown hosts or services, and placements that conflict."""
    services = {service.key: service for service in definitions.services}
    runs = {entry.key(document.app) for entry in document.runs if entry.definition}
    hosts = {host.name for host in document.hosts}
    faults: list[Fault] = []

    def add(path: KeyPath, message: Callable[[], str]) -> None:
        # Hints are slow to find, and one mistake can repeat in every placement.
        faults.append((path, message() if len(faults) < MAX_PROBLEMS else ""))

    for section in ("placements", "data", "disks", "jobs"):
        for n, entry in enumerate(getattr(document, section)):
            is_past = section == "jobs" and not entry.progress.is_open
            if entry.host and entry.host not in hosts and not is_past:
                add((section, n, "host"), partial(_explain_unknown_host, entry.host, hosts))
    for path, key in _list_service_references(document):
        if key not in services and key not in runs:
            add(path, partial(_explain_unknown_service, *split_key(key), definitions.services))
    for n, entry in enumerate(document.history):
        present = services.get(service_key(entry.app or document.app, entry.name))
        # Outside a snapshot a service's version is dropped, which leaves nothing to compare with.
        if present and is_snapshot and entry.version >= present.version:
            add(("history", n, "version"), partial(_explain_version_too_high, present))
    for n, first, message in _find_placement_conflicts(document):
        add(("placements", n), partial(_explain_conflict, message, source, first))
    return faults


def _list_service_references(document: Document) -> Iterator[tuple[KeyPath, str]]:
    for n, entry in enumerate(document.placements):
        yield ("placements", n, "service"), service_key(entry.app or document.app, entry.service)
    for n, earlier in enumerate(document.history):
        yield ("history", n, "name"), service_key(earlier.app or document.app, earlier.name)
    for n, estimate in enumerate(document.estimates):
        yield ("estimates", n, "service"), estimate.key(document.app)
    for n, job in enumerate(document.jobs):
        if job.service and job.progress.is_open:
            yield ("jobs", n, "service"), resolve_service_key(job.service, document.app)


def _explain_version_too_high(service: Service) -> str:
    return f"{service.name} is at version {service.version}; give it a `version` above this one"


def _explain_unknown_host(name: str, hosts: Iterable[str]) -> str:
    return f"there is no host {name}{did_you_mean(name, hosts) or '; add it to `hosts`'}"


def _explain_unknown_service(app: str, name: str, services: Sequence[Service]) -> str:
    elsewhere = (f"; did you mean `app: {s.app}`?" for s in services if s.name == name)
    hint = next(elsewhere, "") or did_you_mean(name, (s.name for s in services if s.app == app))
    return f"app {app} has no service {name}{hint or '; add it to `services`'}"


def _explain_conflict(message: str, source: Source, first: int) -> str:
    return message.format(source.origin(("placements", first)))


def _find_placement_conflicts(document: Document) -> Iterator[tuple[int, int, str]]:
    """Finds the placements that repeat the serial, slot or address of an earlier one.

    Yields both positions, and a message with `{}` for the location of the earlier one.
    """
    serials: dict[tuple[str, int], int] = {}
    slots: dict[tuple[str, str, int], int] = {}
    for n, entry in enumerate(document.placements):
        if entry.serial is not None:
            first = serials.setdefault((entry.host, entry.serial), n)
            if first != n:
                yield n, first, "its host has this serial at {} too; change one"
        if entry.goal in ("run", "pause"):
            first = slots.setdefault((entry.app or document.app, entry.service, entry.index), n)
            if first != n and None in (entry.serial, document.placements[first].serial):
                slot = f"{entry.service}/{entry.index}"
                yield n, first, slot + " is placed at {} too; give it another index"
    yield from find_address_conflicts((entry.host, entry.address) for entry in document.placements)


def build_snapshot(document: Document, definitions: Definitions, source: Source) -> Snapshot:
    """Builds the snapshot. The document must have passed `find_snapshot_faults`."""
    snapshot = snapshot_without_hosts(definitions)
    _add_records(document, snapshot)
    _add_runs(document, snapshot)
    draining = find_draining_hosts(snapshot)
    snapshot.hosts = {e.name: e.to_host(document.time, e.name in draining) for e in document.hosts}
    volumes: dict[str, list[VolumeRecord]] = defaultdict(list)
    sizes: dict[str, dict[VolumeId, MeasuredVolume]] = defaultdict(dict)
    with_volume: list[DataEntry | DiskEntry] = [*document.disks, *document.data]
    for stored in (each for each in with_volume if each.volume):
        volumes[stored.host].append(record := stored.to_record(document.app))
        if measured := stored.measured(record.id):
            sizes[stored.host].setdefault(record.id, measured)
    placed: dict[str, list[PlacementEntry]] = defaultdict(list)
    for placement in _resolve_device_claims(document, snapshot, source):
        placed[placement.host].append(placement)
    homes: dict[str, set[tuple[str, int]]] = defaultdict(set)
    for home in document.data:
        if home.service and not home.volume:
            homes[home.host].add((service_key(home.app or document.app, home.service), home.index))

    for entry in document.hosts:
        name = entry.name
        assignments: list[Assignment] = []
        addressed: list[tuple[Assignment, str]] = []
        reports: dict[int, AssignmentReport] = {}
        for serial, placement in _assign_serials(placed[name]):
            key = service_key(placement.app or document.app, placement.service)
            assignments.append(
                _build_assignment(placement, serial, snapshot.services[key], snapshot)
            )
            if placement.address:
                addressed.append((assignments[-1], placement.address))
            status, goal = placement.status, placement.goal
            if (report := status.to_report(goal) if status else SETTLED[goal]) != NOT_REPORTED:
                reports[serial] = report
        host_assignments = HostAssignments(
            next_serial=assignments[-1].serial + 1 if assignments else 1,
            assignments=tuple(assignments),
            homes=tuple(sorted(homes[name])),
            volumes=merge_volume_records(volumes[name]),
            lost=entry.state == "lost",
            suspicion=entry.suspicion.to_backoff() if entry.suspicion else None,
            subnets=build_subnets(snapshot, addressed),
        )
        if host_assignments != HostAssignments():
            snapshot.host_assignments[name] = host_assignments
        storage = entry.to_storage_report(sizes[name])
        if reports or entry.load or storage is not None:
            snapshot.reports[name] = HostReport(reports, entry.load, storage=storage)
    return snapshot


def _add_runs(document: Document, snapshot: Snapshot) -> None:
    for entry in document.runs:
        key = entry.key(document.app)
        if status := entry.to_status():
            snapshot.runs[key] = status
        if service := entry.to_service(document.app, document.networks):
            parent = snapshot.services.get(service.parent)
            snapshot.services[key] = replace(service, order=parent.order if parent else 0)


def find_draining_hosts(snapshot: Snapshot) -> set[str]:
    """Returns the hosts that an open job drains. In a file, they are cordoned by default."""
    return {
        job.host for job in snapshot.open_jobs() if job.traits.empties_host and not job.cancelled
    }


def _add_records(document: Document, snapshot: Snapshot) -> None:
    snapshot.restored = document.restored
    if document.settings:
        snapshot.settings = document.settings.to_struct()
    snapshot.grants = {entry.app: entry.to_struct() for entry in document.grants}
    snapshot.estimates = {entry.key(document.app): entry.to_size() for entry in document.estimates}
    snapshot.filters = {entry.id: entry.to_struct() for entry in document.filters}
    snapshot.schedules = {entry.name: entry.to_struct() for entry in document.schedules}
    for earlier in (
        entry.to_service(document.app, document.networks) for entry in document.history
    ):
        snapshot.history[version_key(earlier.key, earlier.version)] = earlier
    free = count(max((job_number(job.id) for job in document.jobs if job.id), default=0) + 1)
    for entry in document.jobs:
        job = entry.to_job(
            entry.id or str(next(free)), document.app, snapshot.services, document.time
        )
        snapshot.jobs[job.id] = job
        if (status := entry.progress) != QUEUED:
            snapshot.progress[job.id] = status


def _resolve_device_claims(
    document: Document, snapshot: Snapshot, source: Source
) -> list[PlacementEntry]:
    """Returns the placements, with the claims that their `devices` keys stand for."""
    stores: dict[tuple[str, int], dict[str, Datastore]] = defaultdict(dict)
    for disk in document.disks:
        if store := snapshot.datastores.get(disk.datastore):
            key = service_key(disk.app or document.app, disk.service)
            stores[key, disk.index][disk.volume] = store
    entries = list(document.placements)
    faults: list[Fault] = []
    for n, entry in enumerate(entries):
        if entry.devices and len(faults) < MAX_PROBLEMS:
            key = service_key(entry.app or document.app, entry.service)
            host = snapshot.hosts[entry.host]
            try:
                claims = resolve_claims(
                    entry, snapshot.services[key], host, stores[key, entry.index]
                )
                entries[n] = entry.model_copy(update={"claims": claims})
            except ValueError as error:
                faults.append((("placements", n, "devices"), str(error)))
    if faults:
        raise source.error(faults)
    return entries


def _assign_serials(entries: list[PlacementEntry]) -> list[tuple[int, PlacementEntry]]:
    """Sorts one host's placements by serial. Those without one are numbered after the rest."""
    by_serial = {entry.serial: entry for entry in entries if entry.serial is not None}
    others = (entry for entry in entries if entry.serial is None)
    return [*sorted(by_serial.items()), *enumerate(others, max(by_serial, default=0) + 1)]


def _build_assignment(
    entry: PlacementEntry, serial: int, service: Service, snapshot: Snapshot
) -> Assignment:
    return Assignment(
        service=service.key,
        index=entry.index,
        host=entry.host,
        serial=serial,
        revision=service.revision if entry.revision is None else entry.revision,
        # This is below the service's count, so that no later restart makes the two equal.
        restarts=service.restarts - 1 if entry.restart_due else service.restarts,
        goal=entry.goal,
        since=entry.since,
        claims=entry.claims,
        marks=entry.marks,
        why=entry.why,
        lease=snapshot.lease(service, entry.host) if entry.lease is None else entry.lease,
        tried=entry.tried,
        supervision=service.supervision,
        permit=entry.permit.to_permit() if entry.permit else None,
        completed=entry.completed,
        is_freed=entry.freed,
    )
