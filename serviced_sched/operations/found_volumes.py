"""Works out which volume each name that a worker has found on its host stands for."""

from collections.abc import Iterator

from serviced_sched.model.mounts import volume_id
from serviced_sched.model.storage import FoundVolume, VolumeId, VolumeRecord, without_number
from serviced_sched.planning.state import PlanState


def find_reported_volumes(state: PlanState) -> Iterator[tuple[str, VolumeRecord, FoundVolume]]:
    """Yields each volume that a worker has found, with its host and a record that describes it.

    A volume with a custom name is included only if a service mounts it.
    """
    named: dict[str, set[VolumeId]] = {}
    per_instance = set[tuple[str, str]]()
    for service in state.snapshot.services.values():
        for mount in (m for m in service.task.volumes if not m.external):
            if mount.name and (volume := volume_id(service.key, 0, mount)):
                named.setdefault(volume.name, set()).add(volume)
            elif mount.per_instance:
                per_instance.add((service.app, mount.source))
    known = {record.id.live for _, record in state.ledger.volumes.all()}
    per_instance.update((each.app, each.name) for each in known if each.per_instance)

    def ids_of(found: FoundVolume) -> list[VolumeId]:
        usual = without_number(found.name)
        if not found.app:
            return sorted(named.get(found.name) or named.get(usual, set()))
        # `data.1` is either the volume of index 1, or `data` under another name.
        literal, renamed = found.volume_id, FoundVolume(usual, found.app).volume_id
        is_index = literal.per_instance and (literal.app, literal.name) in per_instance
        return [renamed if renamed in known and not is_index else literal]

    for host, report in sorted(state.snapshot.reports.items()):
        if report.storage and host in state.snapshot.hosts:
            for found in report.storage.found:
                for volume in ids_of(found):
                    yield host, VolumeRecord(volume, exists=True).at(found.name), found
