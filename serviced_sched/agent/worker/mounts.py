"""Works out what one instance mounts, from its host's volume records. It does no I/O."""

from collections.abc import Iterable, Iterator, Mapping

from msgspec.structs import replace

from serviced_sched.model.assignment import Assignment
from serviced_sched.model.mounts import (
    anonymous_volume,
    docker_name,
    is_anonymous,
    is_data,
    kind_of_mount,
    mounted_paths,
    volume_id,
)
from serviced_sched.model.names import is_run_key, parent_key, split_key
from serviced_sched.model.placeholders import HOST_NAME, fill
from serviced_sched.model.storage import VolumeId, VolumeRecord, claimed_disks, free_location
from serviced_sched.model.task import Task, Volume
from serviced_sched.runtime.data_folders import disk_folder
from serviced_sched.runtime.interface import Observed, RuntimeFailure

Records = Mapping[VolumeId, VolumeRecord]


def mounts_of(
    assignment: Assignment,
    task: Task,
    image_paths: Iterable[str],
    records: Records,
    *,
    has_run: bool,
) -> tuple[Volume, ...]:
    """Returns the task's and its image's mounts, each with its name or path on this host."""
    mounts = []
    for volume in (*task.volumes, *_image_volumes(assignment, task, image_paths, records)):
        wanted = volume_id(assignment.service, assignment.index, volume)
        record = _record_of(wanted, records) if wanted else None
        if record and record.remove_by:
            raise RuntimeFailure(f"{record.id} is being removed")
        if volume.size and volume.source not in claimed_disks(assignment.claims):
            raise RuntimeFailure(f"volume {volume.source} has no datastore; restart the service")
        mount = replace(volume, name=docker_name(volume, assignment.index), per_instance=False)
        mount = replace(mount, source=fill(volume.source, assignment.index))
        if record:
            path = claimed_disks(assignment.claims)[volume.source].path if volume.size else ""
            mount = locate_mount(mount, record, path)
            must_exist = mount.must_exist or (has_run and _is_local(record))
            mount = replace(mount, must_exist=must_exist and not _is_disposable(assignment, record))
        mounts.append(mount)
    return tuple(mounts)


def locate_mount(volume: Volume, record: VolumeRecord, datastore_path: str) -> Volume:
    """Returns the mount with its source set to where the record says that the data is."""
    location = record.location or record.id.default_location
    if record.id.kind == "disk":
        folder = disk_folder(datastore_path, record.id.app, location)
        volume = replace(volume, type="bind", source=folder, create=True)
    elif record.id.kind == "docker":
        volume = replace(volume, name=location)
    elif record.id.kind != "bind":
        volume = replace(volume, source=location, name=record.docker_name or volume.name)
    must_exist = record.exists and _is_local(record)
    volume = replace(volume, adopted=record.adopted, generation=record.generation)
    return replace(volume, must_exist=must_exist, mount_point=record.mount_point)


def mount_for_record(record: VolumeRecord, host: str) -> Volume:
    """Returns a mount that stands for the data itself, when no container is involved."""
    labels = dict(record.transfer.labels) if record.transfer else {}
    mount = locate_mount(Volume("volume", record.id.name, "/", labels=labels), record, record.path)
    return with_host_name(mount, host)


def with_host_name(mount: Volume, host: str) -> Volume:
    names = {HOST_NAME: host}
    return replace(mount, name=fill(mount.name, 0, names), source=fill(mount.source, 0, names))


def may_be_locked(mount: Volume) -> bool:
    """Whether a located mount is of a kind that moves, and so may have a lock."""
    return kind_of_mount(mount) in ("volume", "docker", "disk") and not mount.external


def records_in_use(
    assignment: Assignment, task: Task, seen: Observed, records: Records
) -> Iterator[VolumeRecord]:
    """Yields the records that describe the data of a container that has run."""
    name, user = split_key(assignment.service)[1], ((assignment.service, assignment.index),)
    claims = claimed_disks(assignment.claims)
    for volume in filter(is_data, task.volumes):
        if wanted := volume_id(assignment.service, assignment.index, volume):
            claim = claims.get(volume.source) if volume.size else None
            yield replace(
                _record_of(wanted, records),
                users=user,
                exists=True,
                target=volume.target if is_anonymous(name, volume) else "",
                datastore=claim.datastore if claim else "",
                external=volume.external,
            )
    if is_run_key(assignment.service):
        return
    taken = mounted_paths(task) if seen.image_volumes else set()
    for target, chosen_name in seen.image_volumes:
        wanted = volume_id(assignment.service, assignment.index, anonymous_volume(name, target))
        if wanted and target not in taken:
            record = replace(_record_of(wanted, records), target=target, from_image=True)
            yield replace(record, users=user, exists=True, docker_name=chosen_name)


def _image_volumes(
    assignment: Assignment, task: Task, image_paths: Iterable[str], records: Records
) -> list[Volume]:
    """Returns the image's volumes, and those of its earlier images, which may still hold data."""
    if is_run_key(assignment.service):  # Its runtime makes them, and deletes them with the task.
        return []
    user, name = (assignment.service, assignment.index), split_key(assignment.service)[1]
    earlier = (r.target for r in records.values() if r.from_image and user in r.users)
    paths = {*image_paths, *earlier} - mounted_paths(task)
    return [anonymous_volume(name, path) for path in sorted(paths)]


def _record_of(wanted: VolumeId, records: Records) -> VolumeRecord:
    if wanted in records:
        return records[wanted]
    taken = {record.place for record in records.values()}
    return VolumeRecord(wanted, location=free_location(wanted, taken))


def _is_disposable(assignment: Assignment, record: VolumeRecord) -> bool:
    """Whether the data may be lost. It may not if another service uses it too."""
    is_only_user = {parent_key(key) for key, _ in record.users} <= {parent_key(assignment.service)}
    return assignment.supervision.disposable_data and is_only_user


def _is_local(record: VolumeRecord) -> bool:
    """Whether the data is on this host. Any host may create the volume for network storage."""
    return record.id.kind != "remote"


def folder_of(assignment: Assignment, record: VolumeRecord) -> str:
    """Returns the folder of a disk or bind mount, or "" for a volume, whose runtime chooses it."""
    if record.id.kind == "disk" and (claim := claimed_disks(assignment.claims).get(record.id.name)):
        return disk_folder(claim.path, record.id.app, record.place[2])
    return record.id.name if record.id.kind == "bind" else ""
