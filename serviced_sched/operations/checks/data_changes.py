"""What a change of definitions means for data: renames, refusals and warnings."""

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
from serviced_sched.placement.usage.volumes import Stored


class ServiceChange(NamedTuple):
    before: Service | None  # None for a new service
    after: Service


def check_storage_changes(
    snapshot: Snapshot, changes: Iterable[ServiceChange], datastores: Iterable[Datastore]
) -> None:
    """Raise BadInput if a service would keep a volume's name, but start on empty storage."""
    changed = [c for c in changes if changes_mounts(c)]
    moved = [
        store
        for store in datastores
        if (old := snapshot.datastores.get(store.name))
        and (old.path, old.shared) != (store.path, store.shared)
    ]
    if not (changed or moved):
        return
    stored = find_stored_data(snapshot, None if moved else {c.after.app for c in changed})
    problems = [problem for c in changed for problem in _changed_forms(snapshot, c, stored)]
    problems += (problem for store in moved for problem in _moved_disks(snapshot, store, stored))
    if problems:
        raise BadInput(*problems)


def changes_mounts(change: ServiceChange) -> bool:
    before, after = change
    if after.state == "removed":
        return False
    if before is None:  # most are plain, and a scan of the records for each would be slow
        return any(
            is_per_instance(v) or v.name or v.driver or v.driver_opts for v in after.task.volumes
        )
    return before.task.volumes != after.task.volumes or before.task.tmpfs != after.task.tmpfs


def _changed_forms(
    snapshot: Snapshot, change: ServiceChange, stored: list[Stored]
) -> Iterator[Problem]:
    before, after = change
    earlier = {volume.source: volume for volume in before.task.volumes} if before else {}
    own = [s for s in stored if _is_own_or_unused(snapshot, after, s.record)]
    for volume in (volume for volume in after.task.volumes if volume.type == "volume"):
        old = earlier.get(volume.source)
        if volume.shared or (old and (_form(old) == _form(volume) or (old.name and volume.name))):
            continue
        has_same_driver = not old or _form(old)[2:] == _form(volume)[2:]
        if has_same_driver and any(is_mount_of(after, volume, s.record) for s in stored):
            continue
        for host, record in own:
            is_old = before and old and is_mount_of(before, old, record)
            if is_old or (record.id.name == volume.source and record.id.kind != "docker"):
                message = (
                    f"service {after.name}: volume {volume.source} has data on {host}, and with "
                    "this change of its size, per_instance, name or driver it would start empty. "
                    "Keep its old settings; or give the new volume another name and copy the data; "
                    f"or delete the data with `volume remove {after.app}.{record.id.name}`"
                )
                yield Problem(message, service=after.key)
                break


def _form(volume: Volume) -> tuple[object, ...]:
    """The settings that decide where its files are. Network storage may change its options."""
    kind = kind_of_mount(replace(volume, shared=False))
    if kind == "remote" or volume.external:
        return kind, is_per_instance(volume)
    return kind, is_per_instance(volume), volume.driver, volume.driver_opts


def _is_own_or_unused(snapshot: Snapshot, service: Service, record: VolumeRecord) -> bool:
    if record.id.app != service.app:
        return False
    users = {key for key, _ in record.users}
    live = (snapshot.services[key].state != "removed" for key in users & snapshot.services.keys())
    former = service_key(service.app, service.renamed_from)
    return service.key in users or former in users or not any(live)


def _moved_disks(snapshot: Snapshot, store: Datastore, stored: list[Stored]) -> Iterator[Problem]:
    """A stopped service is safe, since its next start fails if its disk is not at the new path."""
    users = {key for _, r in stored if r.datastore == store.name for key, _ in r.users}
    running = sorted(users & {assignment.service for assignment in snapshot.assignments()})
    if running:
        yield Problem(
            f"datastore {store.name}: {format_list(running)} would lose its disks there if the "
            "path or `shared` changed. Stop those services and move the files first, or define a "
            "new datastore under another name",
            datastore=store.name,
        )
