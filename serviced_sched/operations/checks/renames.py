"""Recognises a renamed service, so that it keeps its data."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence

from serviced_sched.model.builds import repository_of
from serviced_sched.model.errors import BadInput, Blocked, Problem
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
    """By the key of a new service: the name of the removed one whose data it takes."""
    leaving = {service.key: service for service in removed}
    apps = {service.app for service in removed}
    created = [new for new in created if new.app in apps or new.sized_volumes]
    if not created:
        return {}
    owned: dict[str, list[VolumeRecord]] = defaultdict(list)
    for _, record in find_stored_data(snapshot, {new.app for new in created}):
        for key in {key for key, _ in record.users}:
            owned[key].append(record)
    live = {key for key, s in snapshot.services.items() if s.state != "removed"} - leaving.keys()
    _check_renames_have_ended(snapshot, created, removed, owned)
    gone = sorted(owned.keys() - live - {new.key for new in created})
    unknown = [old for old in removed if old.key not in owned and _may_have_data(snapshot, old)]
    matches = {}
    for new in (new for new in created if new.key not in owned):
        earlier = [key for key in gone if _succeeds(new, key, leaving.get(key), owned[key])]
        earlier = earlier or [old.key for old in unknown if _is_alike(new, old)]
        alike = [k for k in earlier if k in leaving and leaving[k].task.command == new.task.command]
        matches[new.key] = alike or earlier
    claims = Counter(key for earlier in matches.values() for key in earlier)
    former = {}
    for key, earlier in matches.items():
        if len(earlier) == 1 and claims[earlier[0]] == 1:
            former[key] = split_key(earlier[0])[1]
        elif any(record.target or record.datastore for old in earlier for record in owned[old]):
            names = format_list([split_key(old)[1] for old in earlier])
            message = (
                f"service {split_key(key)[1]}: it is not clear whether it takes the data of "
                f"{names}. Rename one service at a time; to start without that data, "
                "remove the old service and its volumes first"
            )
            raise BadInput(Problem(message, service=key))
    return former


def find_possibly_renamed(snapshot: Snapshot, services: Sequence[Service]) -> frozenset[str]:
    """The keys of the stored services that these leave out, and that a new one of them repeats."""
    named = {service.key for service in services}
    new = {_program(s) for s in services if s.key not in snapshot.services}
    left_out = (s for s in snapshot.services.values() if s.key not in named)
    return frozenset(s.key for s in left_out if s.state != "removed" and _program(s) in new)


def check_no_unpruned_rename(
    snapshot: Snapshot, created: Sequence[Service], named: Collection[str]
) -> None:
    """Raise BadInput if a service that looks renamed would share or lack its earlier data."""
    wanted = {mark: new for new in created for mark in _written(new)}
    others = snapshot.services.values() if created else ()
    left_out = [old for old in others if old.key not in named and old.state != "removed"]
    pairs = {
        new.key: old
        for old in left_out
        for mark in _written(old)
        if (new := wanted.get(mark)) and mounted_paths(old.task) <= mounted_paths(new.task)
    }
    problems = [
        Problem(
            f"service {split_key(key)[1]}: it would run beside {old.name}, which these files leave "
            f"out, and write to the same data. If {old.name} was renamed, add --prune; "
            "to run both, apply them together",
            service=key,
        )
        for key, old in pairs.items()
    ]
    problems += (
        Problem(
            f"service {new.name}: it repeats {old.name}, which these files leave out, but would "
            f"start without its data. If {old.name} was renamed, add --prune; "
            "to run both, apply them together",
            service=new.key,
        )
        for new, old in _twins_with_own_data(snapshot, created, left_out)
        if new.key not in pairs
    )
    if problems:
        raise BadInput(*problems)


def _twins_with_own_data(
    snapshot: Snapshot, created: Sequence[Service], left_out: Sequence[Service]
) -> Iterator[tuple[Service, Service]]:
    """Disks, anonymous volumes and image volumes are recorded under their service's name."""
    documents = snapshot.host_assignments.values() if left_out else ()
    records = [record for document in documents for record in document.volumes]
    owners = {key for r in records if r.target or r.datastore for key, _ in r.users}
    users = {key for record in records for key, _ in record.users}
    earlier = {_likeness(old): old for old in left_out if old.key in owners}
    for new in created if earlier else ():
        if new.key not in users and (old := earlier.get(_likeness(new))):
            yield new, old


def _likeness(service: Service) -> tuple[object, ...]:
    """Two databases of one image differ at least in their variables or their volumes' names."""
    mounts = (v for v in service.task.volumes if not is_anonymous(service.name, v))
    variables = frozenset(service.task.environment.items())
    return _program(service), variables, frozenset(volume.source for volume in mounts)


def _program(service: Service) -> tuple[object, ...]:
    task = service.task
    place = service.app, service.pool, service.host, service.requires
    return *place, repository_of(task.image), task.entrypoint, task.command


def _written(service: Service) -> list[tuple[object, ...]]:
    written = (v for v in service.task.volumes if is_data(v) and not (v.read_only or v.size))
    return [(_program(service), volume_id(service.key, 0, v), v.target) for v in written]


def _check_renames_have_ended(
    snapshot: Snapshot,
    created: Sequence[Service],
    removed: Sequence[Service],
    owned: Mapping[str, list[VolumeRecord]],
) -> None:
    """Data follows one rename at a time, so a second one would leave it under the first name."""

    def indexes(key: str) -> set[int]:
        return {index for r in owned.get(key, ()) for user, index in r.users if user == key}

    for old in (old for old in removed if old.renamed_from):
        former = service_key(old.app, old.renamed_from)
        if stored := snapshot.services.get(former):
            is_pending = stored.state == "removed"
        else:
            is_pending = not indexes(former) <= indexes(old.key)
        if is_pending and any(_is_alike(new, old) or new.sized_volumes for new in created):
            raise Blocked(
                f"{old.name} has yet to take over the data of {old.renamed_from}, so it cannot be "
                f"renamed again; repeat this once `ps {old.name}` shows that it has started"
            )


def _may_have_data(snapshot: Snapshot, service: Service) -> bool:
    """For a service with no records. Its image's volumes are known only once it has run."""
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
        c.revision == service.revision and snapshot.report(c).started_at for c in assignments
    )
    return not has_run


def _is_alike(new: Service, old: Service) -> bool:
    return new.app == old.app and repository_of(new.task.image) == repository_of(old.task.image)


def _succeeds(new: Service, key: str, old: Service | None, records: list[VolumeRecord]) -> bool:
    """A disk is known by its volume's name. Other data has to come with the same image."""
    if split_key(key)[0] != new.app:
        return False
    sized = {volume.source for volume in new.sized_volumes}
    if any(record.id.kind == "disk" and record.id.name in sized for record in records):
        return True
    if not (old and _is_alike(new, old)):
        return False
    mounts = new.task.volumes
    return any(r.target or any(is_mount_of(new, v, r) for v in mounts) for r in records)
