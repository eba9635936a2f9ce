"""Finds the volumes and disks that hosts have recorded, and the mounts that use them."""

from collections.abc import Collection

from msgspec.structs import replace

from serviced_sched.model.mounts import (
    volume_id,
)
from serviced_sched.model.names import service_key
from serviced_sched.model.service import Service
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.model.storage import VolumeRecord
from serviced_sched.model.task import Volume
from serviced_sched.placement.usage.volumes import StoredVolume
from serviced_sched.planning.state import PlanState


def find_stored_data(snapshot: Snapshot, apps: Collection[str] | None = None) -> list[StoredVolume]:
    """Returns the volume records of these apps, or of all apps, as the leader sees them."""
    index = build_data_state(snapshot, apps).ledger.volumes
    return [stored for stored in index.all() if apps is None or stored.record.id.app in apps]


def build_data_state(snapshot: Snapshot, apps: Collection[str] | None = None) -> PlanState:
    """Builds the planner's state for only the services that may have data, which is quick."""
    records = (
        record for document in snapshot.host_assignments.values() for record in document.volumes
    )
    users = {key for record in records for key, _ in record.users}
    services = {
        key: service
        for key, service in snapshot.services.items()
        if (service.task.volumes or key in users) and (apps is None or service.app in apps)
    }
    # After a restore, a container whose service is not defined may still be using its data.
    kept_keys = services.keys() | (users - snapshot.services.keys())
    host_assignments = {
        host: replace(
            document,
            assignments=tuple(
                assignment for assignment in document.assignments if assignment.service in kept_keys
            ),
        )
        for host, document in snapshot.host_assignments.items()
        if host in snapshot.hosts
    }
    partial_snapshot = snapshot.fork(sharing=("services", "host_assignments"))
    partial_snapshot.services, partial_snapshot.host_assignments = services, host_assignments
    return PlanState(partial_snapshot)


def is_mount_of(service: Service, volume: Volume, record: VolumeRecord) -> bool:
    """Returns whether this mount uses the record's data, under the service's new or former name."""
    keys = service.key, service_key(service.app, service.renamed_from)
    indexes = {record.id.slot, *(index for _, index in record.users)}
    return any(volume_id(key, index, volume) == record.id for key in keys for index in indexes)
