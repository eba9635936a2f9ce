"""What a change of definitions means for data: renames, refusals and warnings."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from serviced_sched.model.builds import repository_of
from serviced_sched.model.errors import BadInput, Blocked, Problem
from serviced_sched.model.mounts import (
    is_anonymous,
    is_data,
    is_per_instance,
    kind_of_mount,
    mounted_paths,
    volume_id,
)
from serviced_sched.model.names import service_key, split_key
from serviced_sched.model.service import Service
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.model.storage import Datastore, VolumeRecord
from serviced_sched.model.task import Volume
from serviced_sched.model.units import format_list
from serviced_sched.placement.usage.volumes import Stored
from serviced_sched.planning.state import PlanState


class ServiceChange(NamedTuple):
    before: Service | None  # None for a new service
    after: Service


def stored_data(snapshot: Snapshot, apps: Collection[str] | None = None) -> list[Stored]:
    """The records of these apps or of all, as the leader has them."""
    index = data_state(snapshot, apps).ledger.volumes
    return [stored for stored in index.all() if apps is None or stored.record.id.app in apps]


def data_state(snapshot: Snapshot, apps: Collection[str] | None = None) -> PlanState:
    """The planner's view of just the services that may have data, which is quick to build."""
    records = (
        record for document in snapshot.host_assignments.values() for record in document.volumes
    )
    users = {key for record in records for key, _ in record.users}
    services = {
        key: service
        for key, service in snapshot.services.items()
        if (service.task.volumes or key in users) and (apps is None or service.app in apps)
    }
    # After a restore, a container with no definition may still be using its data.
    kept = services.keys() | (users - snapshot.services.keys())
    host_assignments = {
        host: replace(
            document, assignments=tuple(c for c in document.assignments if c.service in kept)
        )
        for host, document in snapshot.host_assignments.items()
        if host in snapshot.hosts
    }
    part = snapshot.fork(sharing=("services", "host_assignments"))
    part.services, part.host_assignments = services, host_assignments
    return PlanState(part)


def repeated(snapshot: Snapshot, services: Sequence[Service]) -> frozenset[str]:
    """The keys of the stored services that these leave out, and that a new one of them repeats."""
    named = {service.key for service in services}
    new = {_program(s) for s in services if s.key not in snapshot.services}
    left_out = (s for s in snapshot.services.values() if s.key not in named)
    return frozenset(s.key for s in left_out if s.state != "removed" and _program(s) in new)


def check_not_repeated(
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


def renames(
    snapshot: Snapshot, created: Sequence[Service], removed: Sequence[Service]
) -> dict[str, str]:
    """By the key of a new service: the name of the removed one whose data it takes."""
    leaving = {service.key: service for service in removed}
    apps = {service.app for service in removed}
    created = [new for new in created if new.app in apps or new.sized_volumes]
    if not created:
        return {}
    owned: dict[str, list[VolumeRecord]] = defaultdict(list)
    for _, record in stored_data(snapshot, {new.app for new in created}):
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
    return any(r.target or any(_is_mounted(new, v, r) for v in mounts) for r in records)


def check_storage_changes(
    snapshot: Snapshot, changes: Iterable[ServiceChange], datastores: Iterable[Datastore]
) -> None:
    """Raise BadInput if a service would keep a volume's name, but start on empty storage."""
    changed = [c for c in changes if _mounts_change(c)]
    moved = [
        store
        for store in datastores
        if (old := snapshot.datastores.get(store.name))
        and (old.path, old.shared) != (store.path, store.shared)
    ]
    if not (changed or moved):
        return
    stored = stored_data(snapshot, None if moved else {c.after.app for c in changed})
    problems = [problem for c in changed for problem in _changed_forms(snapshot, c, stored)]
    problems += (problem for store in moved for problem in _moved_disks(snapshot, store, stored))
    if problems:
        raise BadInput(*problems)


def _mounts_change(change: ServiceChange) -> bool:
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
        if has_same_driver and any(_is_mounted(after, volume, s.record) for s in stored):
            continue
        for host, record in own:
            is_old = before and old and _is_mounted(before, old, record)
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


def _is_mounted(service: Service, volume: Volume, record: VolumeRecord) -> bool:
    keys = service.key, service_key(service.app, service.renamed_from)
    indexes = {record.id.slot, *(index for _, index in record.users)}
    return any(volume_id(key, index, volume) == record.id for key in keys for index in indexes)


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


def data_warnings(after: Snapshot, changes: Sequence[ServiceChange]) -> Iterator[str]:
    for before, service in changes:
        if before is None and service.renamed_from and _has_records(after, service):
            yield f"{service.key} takes over the data of {service.renamed_from}, which is removed"
        for volume in service.task.volumes:
            is_new = before is None or volume not in before.task.volumes
            if is_new and volume.shared and volume.type == "volume" and _is_plain(volume):
                yield (
                    f"{service.key}: volume {volume.source} is marked shared, but is a different "
                    "volume on each host; an instance that moves leaves its data behind"
                )
    changed = [change for change in changes if change.before and _mounts_change(change)]
    stored = stored_data(after, {change.after.app for change in changed}) if changed else []
    for _, service in changed:
        yield from dict.fromkeys(_left_behind(service, stored))


def _has_records(snapshot: Snapshot, renamed: Service) -> bool:
    former = service_key(renamed.app, renamed.renamed_from)
    records = (record for _, record in stored_data(snapshot, {renamed.app}))
    return any(key == former for record in records for key, _ in record.users)


def _is_plain(volume: Volume) -> bool:
    return not (volume.external or volume.driver or volume.driver_opts)


def _left_behind(after: Service, stored: list[Stored]) -> Iterator[str]:
    paths = mounted_paths(after.task)
    for host, record in stored:
        if not any(key == after.key for key, _ in record.users):
            continue
        mounts = (replace(volume, shared=False) for volume in after.task.volumes)
        if any(_is_mounted(after, volume, record) for volume in mounts):
            continue
        if not record.from_image or record.target in paths:
            yield (
                f"{after.key} will no longer mount {record.id}; its data is left behind on {host}, "
                "where `volume list` shows it"
            )
