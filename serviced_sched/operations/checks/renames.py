"""Recognises a renamed service, so that it keeps its data."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence

from serviced_sched.model.builds import repository_of
from serviced_sched.model.errors import BadInput, Blocked, Problem
from serviced_sched.model.local_sources import default_image
from serviced_sched.model.mounts import (
    is_anonymous,
    is_data,
    mounted_paths,
    volume_id,
)
from serviced_sched.model.names import service_key, split_key
from serviced_sched.model.service import Service
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.model.storage import VolumeRecord
from serviced_sched.model.units import format_list
from serviced_sched.operations.checks.stored_data import (
    find_stored_data,
    is_mount_of,
)


def find_renames(
    snapshot: Snapshot, created: Sequence[Service], removed: Sequence[Service]
) -> dict[str, str]:
    """Maps the key of each renamed service to its former name, whose data it takes over.

    Raises BadInput if it is unclear whose data a new service should take.
    """
    removed_by_key = {service.key: service for service in removed}
    apps = {service.app for service in removed}
    created = [new for new in created if new.app in apps or new.sized_volumes]
    if not created:
        return {}
    records_by_service: dict[str, list[VolumeRecord]] = defaultdict(list)
    for _, record in find_stored_data(snapshot, {new.app for new in created}):
        for key in record.services:
            records_by_service[key].append(record)
    live = {
        key for key, s in snapshot.services.items() if s.state != "removed"
    } - removed_by_key.keys()
    _check_earlier_renames_finished(snapshot, created, removed, records_by_service)
    gone_keys = sorted(records_by_service.keys() - live - {new.key for new in created})
    maybe_with_data = [
        old
        for old in removed
        if old.key not in records_by_service and _may_have_data(snapshot, old)
    ]
    matches = {}
    for new in (new for new in created if new.key not in records_by_service):
        candidates = [
            key
            for key in gone_keys
            if _can_inherit_data(new, key, removed_by_key.get(key), records_by_service[key])
        ]
        candidates = candidates or [
            old.key for old in maybe_with_data if _has_same_app_and_image(new, old)
        ]
        same_command = [
            candidate
            for candidate in candidates
            if candidate in removed_by_key
            and removed_by_key[candidate].task.command == new.task.command
        ]
        matches[new.key] = same_command or candidates
    match_counts = Counter(key for candidates in matches.values() for key in candidates)
    former_names = {}
    for key, candidates in matches.items():
        if len(candidates) == 1 and match_counts[candidates[0]] == 1:
            former_names[key] = split_key(candidates[0])[1]
        elif any(
            record.target or record.datastore
            for old in candidates
            for record in records_by_service[old]
        ):
            names = format_list([split_key(old)[1] for old in candidates])
            message = (
                f"service {split_key(key)[1]}: it is not clear whether it takes the data of "
                f"{names}. Rename one service at a time; to start without that data, "
                "remove the old service and its volumes first"
            )
            raise BadInput(Problem(message, service=key))
    return former_names


def find_possibly_renamed(snapshot: Snapshot, services: Sequence[Service]) -> frozenset[str]:
    """Returns the keys of the stored services that seem to have a new name in `services`.

    Such a service is missing from `services`, and a new service there runs the same program.
    """
    defined_keys = {service.key for service in services}
    new_signatures = {_program_signature(s) for s in services if s.key not in snapshot.services}
    left_out = (s for s in snapshot.services.values() if not s.run and s.key not in defined_keys)
    return frozenset(
        s.key for s in left_out if s.state != "removed" and _program_signature(s) in new_signatures
    )


def check_no_unpruned_rename(
    snapshot: Snapshot, created: Sequence[Service], defined_keys: Collection[str]
) -> None:
    """Raises BadInput if a service seems to be renamed, but the old one is not being removed.

    The new service would write to the same data as the old one, or start without that data.
    """
    new_by_signature = {signature: new for new in created for signature in _write_signatures(new)}
    stored = (old for old in snapshot.services.values() if not old.run) if created else ()
    left_out = [old for old in stored if old.key not in defined_keys and old.state != "removed"]
    sharing_data = {
        new.key: old
        for old in left_out
        for signature in _write_signatures(old)
        if (new := new_by_signature.get(signature))
        and mounted_paths(old.task) <= mounted_paths(new.task)
    }
    problems = [
        Problem(
            f"service {split_key(key)[1]}: it would run beside {old.name}, which these files leave "
            f"out, and write to the same data. If {old.name} was renamed, add --prune; "
            "to run both, apply them together",
            service=key,
        )
        for key, old in sharing_data.items()
    ]
    problems += (
        Problem(
            f"service {new.name}: it repeats {old.name}, which these files leave out, but would "
            f"start without its data. If {old.name} was renamed, add --prune; "
            "to run both, apply them together",
            service=new.key,
        )
        for new, old in _find_lookalikes_with_data(snapshot, created, left_out)
        if new.key not in sharing_data
    )
    if problems:
        raise BadInput(*problems)


def _find_lookalikes_with_data(
    snapshot: Snapshot, created: Sequence[Service], left_out: Sequence[Service]
) -> Iterator[tuple[Service, Service]]:
    """Yields each new service with an old one that looks the same, and whose data it would lack.

    Disks, anonymous volumes and image volumes are recorded under their service's name, so a service
    with another name does not get them.
    """
    documents = snapshot.host_assignments.values() if left_out else ()
    records = [record for document in documents for record in document.volumes]
    owners = {key for r in records if r.target or r.datastore for key in r.services}
    users = {key for record in records for key in record.services}
    old_by_signature = {_full_signature(old): old for old in left_out if old.key in owners}
    if not old_by_signature:
        return
    for new in created:
        if new.key not in users and (old := old_by_signature.get(_full_signature(new))):
            yield new, old


def _full_signature(service: Service) -> tuple[object, ...]:
    """Returns the program signature, with the environment and the volume names.

    Two different databases that use the same image differ in at least one of those.
    """
    mounts = (v for v in service.task.volumes if not is_anonymous(service.name, v))
    variables = frozenset(service.task.environment.items())
    return _program_signature(service), variables, frozenset(volume.source for volume in mounts)


def _program_signature(service: Service) -> tuple[object, ...]:
    """Returns what the service runs and where it may run, without its name or its image tag."""
    task = service.task
    place = service.app, service.pool, service.host, service.requires
    return *place, _image_name(service), task.entrypoint, task.command


def _write_signatures(service: Service) -> list[tuple[object, ...]]:
    """Returns a signature for each writable data mount of the service, except for its disks."""
    written = (v for v in service.task.volumes if is_data(v) and not (v.read_only or v.size))
    return [(_program_signature(service), volume_id(service.key, 0, v), v.target) for v in written]


def _check_earlier_renames_finished(
    snapshot: Snapshot,
    created: Sequence[Service],
    removed: Sequence[Service],
    records_by_service: Mapping[str, list[VolumeRecord]],
) -> None:
    """Raises Blocked if a service is renamed again before it has taken over its data.

    Data follows one rename at a time, so a second rename would leave it under the first name.
    """

    def indexes(key: str) -> set[int]:
        return {
            index for r in records_by_service.get(key, ()) for user, index in r.users if user == key
        }

    for old in (old for old in removed if old.renamed_from):
        former_key = service_key(old.app, old.renamed_from)
        if stored := snapshot.services.get(former_key):
            is_pending = stored.state == "removed"
        else:
            is_pending = not indexes(former_key) <= indexes(old.key)
        if is_pending and any(
            _has_same_app_and_image(new, old) or new.sized_volumes for new in created
        ):
            raise Blocked(
                f"{old.name} has yet to take over the data of {old.renamed_from}, so it cannot be "
                f"renamed again; repeat this once `ps {old.name}` shows that it has started"
            )


def _may_have_data(snapshot: Snapshot, service: Service) -> bool:
    """Returns whether a service that has no volume records may still have data.

    The volumes that its image declares are known only after it has run.
    """
    assignments = [
        assignment for assignment in snapshot.assignments() if assignment.service == service.key
    ]
    reports = (
        snapshot.reports[assignment.host]
        for assignment in assignments
        if assignment.host in snapshot.reports
    )
    used = (record for report in reports if report.storage for record in report.storage.used)
    if any(key == service.key for record in used for key, _ in record.users):
        return True
    has_run = any(
        assignment.revision == service.revision and snapshot.report(assignment).started_at
        for assignment in assignments
    )
    return not has_run


def _image_name(service: Service) -> str:
    """A built image that is named after its service is renamed with it, so all are alike."""
    image = service.task.image
    return "(built)" if image == default_image(service.app, service.name) else repository_of(image)


def _has_same_app_and_image(new: Service, old: Service) -> bool:
    return new.app == old.app and _image_name(new) == _image_name(old)


def _can_inherit_data(
    new: Service, old_key: str, old: Service | None, records: list[VolumeRecord]
) -> bool:
    """Returns whether the new service could take over these records of an old service.

    A disk is matched by its volume's name. For other data, both services must use the same image.
    """
    if split_key(old_key)[0] != new.app:
        return False
    disk_names = {volume.source for volume in new.sized_volumes}
    if any(record.id.kind == "disk" and record.id.name in disk_names for record in records):
        return True
    if not (old and _has_same_app_and_image(new, old)):
        return False
    mounts = new.task.volumes
    return any(r.target or any(is_mount_of(new, v, r) for v in mounts) for r in records)
