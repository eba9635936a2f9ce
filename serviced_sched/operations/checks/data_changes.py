"""Rejects changes of volumes and datastores that would separate a service from its data."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from msgspec.structs import replace

from serviced_sched.model.errors import BadInput, Problem
from serviced_sched.model.mounts import (
    is_per_instance,
    kind_of_mount,
)
from serviced_sched.model.names import service_key
from serviced_sched.model.service import Service
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.model.storage import Datastore, VolumeRecord
from serviced_sched.model.task import Volume
from serviced_sched.model.units import format_list
from serviced_sched.operations.checks.stored_data import find_stored_data, is_mount_of
from serviced_sched.placement.usage.volumes import StoredVolume


class ServiceChange(NamedTuple):
    before: Service | None  # None for a new service
    after: Service


def check_storage_changes(
    snapshot: Snapshot, changes: Iterable[ServiceChange], datastores: Iterable[Datastore]
) -> None:
    """Raises BadInput if a service would keep a volume's name, but start on empty storage."""
    changed = [change for change in changes if changes_mounts(change)]
    moved = [
        store
        for store in datastores
        if (old := snapshot.datastores.get(store.name))
        and (old.path, old.shared) != (store.path, store.shared)
    ]
    if not (changed or moved):
        return
    stored = find_stored_data(snapshot, None if moved else {change.after.app for change in changed})
    problems = [
        problem for change in changed for problem in _find_emptied_volumes(snapshot, change, stored)
    ]
    problems += (
        problem for store in moved for problem in _find_lost_disks(snapshot, store, stored)
    )
    if problems:
        raise BadInput(*problems)


def changes_mounts(change: ServiceChange) -> bool:
    before, after = change
    if after.state == "removed":
        return False
    if before is None:  # Most mounts are plain, and scanning the records for each would be slow.
        return any(
            is_per_instance(v) or v.name or v.driver or v.driver_opts for v in after.task.volumes
        )
    return before.task.volumes != after.task.volumes or before.task.tmpfs != after.task.tmpfs


def _find_emptied_volumes(
    snapshot: Snapshot, change: ServiceChange, stored: list[StoredVolume]
) -> Iterator[Problem]:
    """Yields a problem for each volume whose new settings point away from its existing data."""
    before, after = change
    old_volumes = {volume.source: volume for volume in before.task.volumes} if before else {}
    relevant = [each for each in stored if _is_own_or_unused(snapshot, after, each.record)]
    for volume in (volume for volume in after.task.volumes if volume.type == "volume"):
        old = old_volumes.get(volume.source)
        if volume.shared or (
            old
            and (_storage_settings(old) == _storage_settings(volume) or (old.name and volume.name))
        ):
            continue
        has_same_driver = not old or _storage_settings(old)[2:] == _storage_settings(volume)[2:]
        if has_same_driver and any(is_mount_of(after, volume, each.record) for each in stored):
            continue
        for host, record in relevant:
            was_mounted = before and old and is_mount_of(before, old, record)
            if was_mounted or (record.id.name == volume.source and record.id.kind != "docker"):
                message = (
                    f"service {after.name}: volume {volume.source} has data on {host}, and with "
                    "this change of its size, per_instance, name or driver it would start empty. "
                    "Keep its old settings; or give the new volume another name and copy the data; "
                    f"or delete the data with `volume remove {after.app}.{record.id.name}`"
                )
                yield Problem(message, service=after.key)
                break


def _storage_settings(volume: Volume) -> tuple[object, ...]:
    """Returns the settings that decide where the volume's files are.

    The driver and its options are left out for network storage and external volumes, where they may
    change.
    """
    kind = kind_of_mount(replace(volume, shared=False))
    if kind == "remote" or volume.external:
        return kind, is_per_instance(volume)
    return kind, is_per_instance(volume), volume.driver, volume.driver_opts


def _is_own_or_unused(snapshot: Snapshot, service: Service, record: VolumeRecord) -> bool:
    if record.id.app != service.app:
        return False
    users = record.services
    live = (snapshot.services[key].state != "removed" for key in users & snapshot.services.keys())
    former = service_key(service.app, service.renamed_from)
    return service.key in users or former in users or not any(live)


def _find_lost_disks(
    snapshot: Snapshot, datastore: Datastore, stored: list[StoredVolume]
) -> Iterator[Problem]:
    """Yields a problem if running services have disks on a datastore that is being moved.

    A stopped service is safe, because its next start fails if its disk is not at the new path.
    """
    users = {key for _, r in stored if r.datastore == datastore.name for key, _ in r.users}
    running = sorted(users & {assignment.service for assignment in snapshot.assignments()})
    if running:
        yield Problem(
            f"datastore {datastore.name}: {format_list(running)} would lose its disks there if the "
            "path or `shared` changed. Stop those services and move the files first, or define a "
            "new datastore under another name",
            datastore=datastore.name,
        )
