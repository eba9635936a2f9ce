"""Measures the data that a command may move, and describes the moves of data in its preview."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import starmap
from math import ceil, inf

from msgspec.structs import replace

from serviced_sched.analysis.mirrors import NewMirror
from serviced_sched.model import api
from serviced_sched.model.action import Action
from serviced_sched.model.cluster import FORMAT_VERSION
from serviced_sched.model.job import Job
from serviced_sched.model.mirrors import mirrored_size
from serviced_sched.model.mounts import volume_id
from serviced_sched.model.report import HostReport
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.model.storage import (
    MeasuredVolume,
    StorageReport,
    VolumeId,
    VolumeRecord,
    VolumeToMeasure,
)
from serviced_sched.model.transfer import DataSize, Transfer
from serviced_sched.model.units import format_list
from serviced_sched.operations.operation import ClusterView

_FIXED_SECONDS, _FILES_PER_SECOND = 0.5, 20_000
_UNMEASURED_BYTES_PER_SECOND = 200 * 1024**2  # as from a disk
_SENT_SHARE = 0.01


def can_move_data(snapshot: Snapshot) -> bool:
    """During an upgrade, some agents do not know how to."""
    return snapshot.format >= FORMAT_VERSION


def with_measured_data(
    cluster: ClusterView, hosts: Iterable[str], is_wanted: Callable[[VolumeRecord], bool]
) -> Snapshot:
    """Returns the snapshot with fresh sizes of the wanted data on these hosts.

    A host that is slow to answer keeps its earlier sizes, if it has any.
    """
    snapshot = cluster.snapshot
    wanted = {
        host: volumes
        for host in hosts
        if host in snapshot.reports and snapshot.hosts[host].reachable
        if (volumes := _movable_volumes(snapshot, host, is_wanted))
    }
    if not wanted:
        return snapshot
    snapshot = snapshot.fork()
    for host, measured in cluster.agent.measure_volumes(wanted).items():
        report = snapshot.reports[host]
        if report.storage:
            sizes = {each.id: each for each in (*report.storage.sizes, *measured)}
            storage = replace(report.storage, sizes=tuple(sizes.values()))
            snapshot.reports[host] = replace(report, storage=storage)
    return snapshot


def has_movable_data(snapshot: Snapshot, is_wanted: Callable[[VolumeRecord], bool]) -> bool:
    return any(_movable_volumes(snapshot, host, is_wanted) for host in snapshot.hosts)


def with_declared_sizes(snapshot: Snapshot) -> Snapshot:
    """Counts each disk that has no measured size as full. A file has no host to ask."""
    filled = snapshot.fork()
    for host in snapshot.host_assignments:
        measured = snapshot.measured_sizes(host)
        sizes = dict(_declared_sizes(snapshot, host)) | measured
        if len(sizes) > len(measured):
            report = snapshot.reports.get(host, HostReport())
            storage = replace(
                report.storage or StorageReport(omits_found=True),
                sizes=tuple(starmap(MeasuredVolume, sizes.items())),
            )
            filled.reports[host] = replace(report, storage=storage)
    return filled


def data_move_row(snapshot: Snapshot, copy: Action, bandwidth: int) -> api.DataMoveRow:
    """Describes a `copy` action. `snapshot` is from before the move."""
    source = copy.previous_host or ""
    data = _measured_size(snapshot, source, copy.volumes)
    return {
        "app": copy.volumes[0].app,
        "volumes": [_name_with_index(volume) for volume in copy.volumes],
        "from": source,
        "to": copy.host,
        "bytes": data.size if data else None,
        "pause": expected_pause(data, bandwidth) if data else None,
    }


def mirror_row(mirror: NewMirror) -> api.DataMoveRow:
    """A mirror is built while its instance runs."""
    return {
        "app": mirror.service.app,
        "volumes": [f"{mirror.service.name}/0"],
        "from": mirror.source,
        "to": mirror.target,
        "bytes": mirrored_size(mirror.service),
        "pause": 0,
    }


def notes_on_moves_under_way(snapshot: Snapshot, job: Job) -> list[str]:
    """Describes the moves that have begun and that the job concerns. No preview lists those."""
    slots = {(move.service, move.index) for move in job.moves}
    moving = defaultdict[Transfer, list[str]](list)
    for document in snapshot.host_assignments.values():
        for record in document.volumes:
            if (transfer := record.transfer) and not record.id.move and transfer.stage != "start":
                hosts = transfer.source, transfer.target
                if job.host in hosts if job.host else not slots.isdisjoint(record.users):
                    moving[transfer].append(f"{record.id.app}.{_name_with_index(record.id)}")
    notes = []
    for transfer, names in moving.items():
        is_own = job.host == transfer.source and snapshot.jobs.get(transfer.job, job).host
        is_cancelled = job.host == transfer.target or (is_own and not job.move_data)
        notes.append(
            f"job {transfer.job} is already moving the data of {format_list(names)} from "
            f"{transfer.source} to {transfer.target}"
            + ("; this drain cancels that move" if is_cancelled else "")
        )
    return notes


def expected_pause(data: DataSize, bandwidth: int) -> int:
    """Returns the seconds that the last copy adds to a restart.

    Every file is listed, and each one that is changing is read again. Only its changed parts are
    sent, which cannot be measured beforehand.
    """
    reading = data.read_ms / 1000 or data.changing / _UNMEASURED_BYTES_PER_SECOND
    sending = data.changing * _SENT_SHARE / (bandwidth or inf)
    return ceil(_FIXED_SECONDS + data.files / _FILES_PER_SECOND + reading + sending)


def _movable_volumes(
    snapshot: Snapshot, host: str, is_wanted: Callable[[VolumeRecord], bool]
) -> list[VolumeToMeasure]:
    document, volumes = snapshot.host_assignments.get(host), []
    for record in document.volumes if document else ():
        store = snapshot.datastores.get(record.datastore)
        is_local = record.id.kind in ("volume", "docker") or (store and not store.shared)
        if is_local and record.users and not record.external and is_wanted(record):
            volumes.append(VolumeToMeasure(record.id, store.path if store else ""))
    return volumes


def _declared_sizes(snapshot: Snapshot, host: str) -> Iterator[tuple[VolumeId, DataSize]]:
    """An instance that runs needs no record in a file, so the assignments count too."""
    document = snapshot.host_assignments[host]
    users = {(each.service, each.index) for each in document.assignments}
    users.update(user for record in document.volumes for user in record.users)
    for key, index in sorted(user for user in users if user[0] in snapshot.services):
        for mount in snapshot.services[key].sized_volumes:
            if volume := volume_id(key, index, mount):
                yield volume, DataSize(mount.size)


def _measured_size(snapshot: Snapshot, host: str, volumes: Iterable[VolumeId]) -> DataSize | None:
    sizes = snapshot.measured_sizes(host)
    if not sizes.keys() >= set(volumes):
        return None
    return DataSize.total(sizes[volume] for volume in volumes)


def _name_with_index(volume: VolumeId) -> str:
    return f"{volume.name}/{volume.slot}" if volume.per_instance else volume.name
