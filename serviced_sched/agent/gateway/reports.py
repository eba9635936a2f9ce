"""Leaves out of a worker's report what would change where other hosts' work goes. It does no I/O.

The report is not refused instead, because an honest worker's may be a step behind its assignments,
and its leases depend on being able to write.
"""

from collections.abc import Mapping

from msgspec import json
from msgspec.structs import replace

from serviced_sched.model.assignment import HostAssignments
from serviced_sched.model.host import MAX_INSTANCES_PER_HOST
from serviced_sched.model.mounts import anonymous_volume, volume_id
from serviced_sched.model.names import split_key
from serviced_sched.model.report import HostReport
from serviced_sched.model.storage import Instance, VolumeRecord
from serviced_sched.model.task import Task
from serviced_sched.store import layout

# What a host adds to its document must leave the leader room to write it.
_MAX_STORED_BYTES, _MAX_JSON_BYTES = 400_000, 4 * 1024**2


def leaves_room(document: HostAssignments) -> bool:
    is_small = len(json.encode(document)) <= _MAX_JSON_BYTES
    return is_small and len(layout.encode(document)) <= _MAX_STORED_BYTES


def with_few_subnets(report: HostReport) -> HostReport:
    """No host is given a subnet that another reports, so a long list would use up the range."""
    if not report.network:
        return report
    subnets = report.network.foreign_subnets[:MAX_INSTANCES_PER_HOST]
    return replace(report, network=replace(report.network, foreign_subnets=subnets))


def with_own_volumes(
    report: HostReport, document: HostAssignments, tasks: Mapping[str, Task]
) -> HostReport:
    """Keeps the volumes that the host's own instances mount. A record ties its users to a host."""
    if not report.storage:
        return report
    own: dict[Instance, list[Task]] = {}
    for each in document.assignments:
        if not each.is_dormant and (task := tasks.get(each.revision)):
            own.setdefault((each.service, each.index), []).append(task)
    used = tuple(record for record in report.storage.used if _is_mounted(record, own))
    if not leaves_room(replace(document, volumes=document.volumes + used)):
        used = ()
    return replace(report, storage=replace(report.storage, used=used))


def _is_mounted(record: VolumeRecord, own: Mapping[Instance, list[Task]]) -> bool:
    if len(record.users) != 1 or record.users[0] not in own:
        return False
    service, index = user = record.users[0]
    mounts = [volume for task in own[user] for volume in task.volumes]
    if record.from_image:
        mounts.append(anonymous_volume(split_key(service)[1], record.target))
    return any(record.id == volume_id(service, index, volume) for volume in mounts)
