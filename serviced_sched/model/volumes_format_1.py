"""Converts between volume records and store format 1, which located data by instance."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from msgspec.structs import replace

from serviced_sched.model.assignment import Assignment, HostAssignments
from serviced_sched.model.mounts import is_anonymous, volume_id
from serviced_sched.model.names import split_key
from serviced_sched.model.report import NOT_REPORTED, HostReport
from serviced_sched.model.service import Service
from serviced_sched.model.storage import Disk, Instance, VolumeId, VolumeRecord


def volume_records(
    document: HostAssignments, services: Mapping[str, Service], report: HostReport | None
) -> tuple[VolumeRecord, ...]:
    """Returns a host's volume records, whichever format its document is in.

    An entry in `homes` whose service is gone gives no record. The worker still finds that volume by
    its name.
    """
    if not (document.homes or document.disks):
        return document.volumes
    records = {record.id: record for record in document.volumes}
    assignments: dict[Instance, list[Assignment]] = defaultdict(list)
    for assignment in document.assignments:
        assignments[assignment.service, assignment.index].append(assignment)
    recorded = {user for record in document.volumes for user in record.users}
    for instance, new in _convert_old_entries(document, services):
        if instance not in recorded:
            record = records.get(new.id, new)
            exists = _has_run(
                assignments[instance], services.get(instance[0]), report or HostReport()
            )
            users = tuple(sorted({*record.users, instance}))
            records[new.id] = replace(record, users=users, exists=record.exists or exists)
    return tuple(records[volume] for volume in sorted(records))


def _convert_old_entries(
    document: HostAssignments, services: Mapping[str, Service]
) -> Iterator[tuple[Instance, VolumeRecord]]:
    for disk in document.disks:
        app, name = split_key(disk.service)
        wanted = VolumeId(app, "disk", disk.volume, True, disk.index, name)
        yield (disk.service, disk.index), VolumeRecord(wanted, datastore=disk.datastore)
    for key, index in document.homes:
        if not (service := services.get(key)):
            continue
        for volume in service.task.volumes:
            if (named := volume_id(key, index, volume)) and named.kind == "volume":
                target = volume.target if is_anonymous(service.name, volume) else ""
                yield (key, index), VolumeRecord(named, target=target)


def _has_run(assignments: list[Assignment], service: Service | None, report: HostReport) -> bool:
    """Returns whether the instance has run on this host.

    One with no assignment has run before, or format 1 would have dropped it from `homes`.
    """
    revision = service.revision if service else ""
    return not assignments or any(
        assignment.revision == revision
        and report.assignments.get(assignment.serial, NOT_REPORTED).container
        for assignment in assignments
    )


def homes_of(records: Iterable[VolumeRecord]) -> tuple[Instance, ...]:
    """Returns the `homes` of format 1, for an old leader that may take over during an upgrade."""
    named = (r for r in records if r.id.kind == "volume" and not r.from_image)
    return tuple(sorted({user for record in named for user in record.users}))


def disks_of(records: Iterable[VolumeRecord]) -> tuple[Disk, ...]:
    return tuple(sorted(r.disk for r in records if r.id.kind == "disk" and r.users))
