"""Warns about data that keeps an instance on its host, or that an instance leaves behind."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence

from msgspec.structs import replace

from serviced_sched.model.job import Job
from serviced_sched.model.mounts import (
    mounted_paths,
)
from serviced_sched.model.names import service_key, split_key
from serviced_sched.model.service import Service
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.model.storage import Instance, VolumeRecord
from serviced_sched.model.task import Volume
from serviced_sched.model.units import format_list
from serviced_sched.operations.checks.data_changes import ServiceChange, changes_mounts
from serviced_sched.operations.checks.stored_data import (
    build_data_state,
    find_stored_data,
    is_mount_of,
)
from serviced_sched.placement.usage.shared_mounts import common_mounts
from serviced_sched.placement.usage.volumes import StoredVolume
from serviced_sched.planning.data_moves.groups import idle_groups, why_group_stays, why_record_stays

_MAX_SERVICES = 10
_HOW_TO_MOVE_DATA = (
    "to move data by hand, stop its service, copy the files and run `volume adopt --host`. A path "
    "needs no move if it is mounted read-only, or marked `shared: true` because every host has it. "
    "`disposable_data: true` lets an instance move, but it leaves its data behind and starts empty"
)


def pinned_by_data_notes(
    snapshot: Snapshot, instances: Collection[Instance], job: Job | None = None
) -> list[str]:
    """Says which mounts keep these instances from moving, and what an operator can do about it.

    If the `job` moves data, only the mounts that it cannot carry are named.
    """
    if not instances:
        return []
    state = build_data_state(snapshot, {split_key(key)[0] for key, _ in instances})
    volumes, mounts = state.ledger.volumes, defaultdict[str, set[str]](set)
    for key, index in instances:
        service = state.snapshot.services.get(key)
        if service and not service.disposable_data:
            for host, record in volumes.mounted_by(service, index):
                is_carried = job and job.move_data and not why_record_stays(state, host, record)
                if volumes.is_local(record) and not is_carried:
                    mounts[key].add(_describe_volume(record))
    notes = [
        f"{key} keeps its data in {format_list(sorted(mounts[key]))}"
        for key in sorted(mounts)[:_MAX_SERVICES]
    ]
    return [*notes, _HOW_TO_MOVE_DATA] if notes else []


def idle_data_notes(after: Snapshot, host: str) -> list[str]:
    """Names the data of stopped and scheduled services that a drain leaves on the host."""
    state, notes = build_data_state(after), []
    for group in idle_groups(state, host):
        why = why_group_stays(state, group, user := group.users[0])
        if why and why.kind == "tied":
            notes.append(f"{user[0]} does not run now, and keeps {group} on {host}: {why}")
    return notes[:_MAX_SERVICES]


def disposable_data_notes(snapshot: Snapshot) -> list[str]:
    """Names the services that would restart without their data if a host were lost.

    Such a loss counts as repaired, so the user would not hear about it otherwise.
    """
    services = snapshot.services.values()
    keys = {s.key for s in services if s.disposable_data and s.state == "running"}
    if not keys:
        return []
    volumes = build_data_state(snapshot, {split_key(key)[0] for key in keys}).ledger.volumes
    local_records = (record for _, record in volumes.all() if volumes.is_local(record))
    if not (affected := keys & {key for record in local_records for key in record.services}):
        return []
    return [
        f"a host's loss leaves the data of {format_list(sorted(affected))} behind, "
        "as `disposable_data` lets such an instance start empty elsewhere"
    ]


def removed_host_warnings(snapshot: Snapshot, host: str) -> list[str]:
    volumes = build_data_state(snapshot).ledger.volumes
    by_app = defaultdict[str, set[str]](set)
    for record in volumes.on_host(host):
        if record.exists and volumes.is_local(record) and not record.id.move:
            by_app[record.id.app].add(str(record.id))
    return [
        f"app {app} leaves the data of {format_list(sorted(names))} behind on {host}; "
        "its instances start without it"
        for app, names in sorted(by_app.items())
    ]


def orphaned_data_warnings(after: Snapshot, created: Sequence[Service]) -> Iterator[str]:
    """Warns when a removed service's data does not go to a new service of the same app.

    Disks, anonymous volumes and image volumes move to a new name only if the rename is recognised.
    """
    created_by_app = defaultdict[str, list[Service]](list)
    for service in created:
        created_by_app[service.app].append(service)
    if not created_by_app:
        return
    live = {key for key, service in after.services.items() if service.state != "removed"}
    keys_with_data, hosts_by_orphan = set[str](), defaultdict[str, set[str]](set)
    for host, document in after.host_assignments.items():
        for record in (r for r in document.volumes if r.id.app in created_by_app):
            users = record.services
            keys_with_data |= users
            if (record.target or record.datastore) and record.exists and not users & live:
                for key in users:
                    hosts_by_orphan[key].add(host)
    for key, hosts in sorted(hosts_by_orphan.items()):
        app, name = split_key(key)
        new = [
            s.key for s in created_by_app[app] if not s.renamed_from and s.key not in keys_with_data
        ]
        if new and not any(service.renamed_from == name for service in created_by_app[app]):
            yield (
                f"the data of the removed service {key} is left behind on "
                f"{format_list(sorted(hosts))}, and does not go to {format_list(new)}; to rename a "
                "service with its data, keep its image and apply the new name with --prune while "
                "the old one is still defined"
            )


def single_host_warnings(after: Snapshot, services: Iterable[Service]) -> Iterator[str]:
    """Warns when a writable host path forces all instances of a service onto one host.

    Otherwise a service that mounts its settings without `:ro` would lose its redundancy, and nobody
    would notice.
    """
    unpinned = (s for s in services if not (s.host or s.disposable_data) and len(after.hosts) > 1)
    replicated = (s for s in unpinned if isinstance(s.instances, int) and s.instances > 1)
    if not (writers := [service for service in replicated if _writable_host_paths(service)]):
        return
    ledger = build_data_state(after, {service.app for service in writers}).ledger
    for service in (service for service in writers if not ledger.is_one_per_host(service)):
        yield (
            f"{service.key}: all its instances run on one host, since they can write to "
            f"{format_list(_writable_host_paths(service))}; to spread them, mount that read-only, "
            "or mark it `shared: true` if every host has the same files"
        )


def data_change_warnings(after: Snapshot, changes: Sequence[ServiceChange]) -> Iterator[str]:
    for before, service in changes:
        if before is None and service.renamed_from and _former_name_has_data(after, service):
            yield f"{service.key} takes over the data of {service.renamed_from}, which is removed"
        for volume in service.task.volumes:
            is_new = before is None or volume not in before.task.volumes
            if is_new and volume.shared and volume.type == "volume" and _is_ordinary_volume(volume):
                yield (
                    f"{service.key}: volume {volume.source} is marked shared, but is a different "
                    "volume on each host; an instance that moves leaves its data behind"
                )
    changed = [change for change in changes if change.before and changes_mounts(change)]
    stored = find_stored_data(after, {change.after.app for change in changed}) if changed else []
    for _, service in changed:
        yield from dict.fromkeys(_unmounted_data_warnings(service, stored))


def _former_name_has_data(snapshot: Snapshot, renamed: Service) -> bool:
    former = service_key(renamed.app, renamed.renamed_from)
    records = (record for _, record in find_stored_data(snapshot, {renamed.app}))
    return any(former in record.services for record in records)


def _is_ordinary_volume(volume: Volume) -> bool:
    return not (volume.external or volume.driver or volume.driver_opts)


def _unmounted_data_warnings(service: Service, stored: list[StoredVolume]) -> Iterator[str]:
    paths = mounted_paths(service.task)
    for host, record in stored:
        if service.key not in record.services:
            continue
        mounts = (replace(volume, shared=False) for volume in service.task.volumes)
        if any(is_mount_of(service, volume, record) for volume in mounts):
            continue
        if not record.from_image or record.target in paths:
            yield (
                f"{service.key} will no longer mount {record.id}; its data is left behind on "
                f"{host}, where `volume list` shows it"
            )


def _writable_host_paths(service: Service) -> list[str]:
    mounts = common_mounts(service)
    return [data.name for mount, data in mounts if data.kind == "bind" and not mount.read_only]


def _describe_volume(record: VolumeRecord) -> str:
    if record.from_image:
        return f"the volume that its image declares at {record.target}"
    return f"the anonymous volume at {record.target}" if record.target else str(record.id)
