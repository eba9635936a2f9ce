"""Updates the volume records from workers' reports, operators' requests and service renames."""

from collections.abc import Iterable

from msgspec.structs import replace

from serviced_sched.model.assignment import Assignment, HostAssignments
from serviced_sched.model.mounts import anonymous_volume, volume_id
from serviced_sched.model.names import service_key
from serviced_sched.model.reasons import Reason
from serviced_sched.model.service import Service
from serviced_sched.model.storage import (
    Instance,
    Removal,
    VolumeId,
    VolumeRecord,
    VolumeRequest,
)
from serviced_sched.model.transfer import NUMBERS_PER_MOVE
from serviced_sched.placement.usage.volumes import StoredVolume, VolumeIndex
from serviced_sched.planning.host_loss import is_gone, why_waiting_for_stop
from serviced_sched.planning.state import PlanState

# A worker has this many seconds to begin deleting a volume, and to report that it has.
REMOVAL_TIME = 600.0


def update_records(state: PlanState) -> list[str]:
    """Applies new reports and requests to the records. Returns the ids of the handled requests."""
    hosts, state.unread_storage = state.unread_storage, set()
    for host in sorted(hosts & state.snapshot.hosts.keys()):
        if report := state.snapshot.reports[host].storage:
            _record_used_volumes(state, host, report.used)
            _record_removals(state.ledger.volumes, host, report.removals)
    state.adopting = set()
    requests = sorted(state.snapshot.volume_requests.items(), key=lambda pair: pair[1].expires)
    for _, request in requests:
        if request.action == "recheck":
            _recheck(state.ledger.volumes, request)
        elif state.now < request.expires:
            _apply_request(state, request)
        if request.action == "adopt":
            _adopt_copies(state, request)
    state.snapshot.volume_requests.clear()
    state.note_volume_changes()
    return [name for name, _ in requests]


def _record_used_volumes(state: PlanState, host: str, used: Iterable[VolumeRecord]) -> None:
    index = state.ledger.volumes
    by_place = {record.place: record for record in index.on_host(host)} if used else {}
    placed = {
        (each.service, each.index)
        for each in state.ledger.assignments_on(host)
        if each.goal != "stop"
    }
    for reported in used:
        elsewhere = (s for s in _locations(index, reported.id) if not index.is_local(s.record))
        known = by_place.get(reported.place)
        stored = StoredVolume(host, known) if known else next(elsewhere, None)
        if stored and stored.record.id.move:  # The report is older than the move.
            continue
        if stored:
            record = replace(stored.record, exists=True)
            if stored.host == host:
                record = replace(record, mount_point=reported.mount_point)
            if stored.host == host and placed.issuperset(reported.users):
                users = tuple(sorted({*record.users, *reported.users}))
                record = replace(
                    record, users=users, target=reported.target, from_image=reported.from_image
                )
            index.put(stored.host, record)
        elif not _holds_data(index.locations(reported.id).get(host)):
            free = (user for user in reported.users if user in placed or not _has_left(state, user))
            project = state.ledger.service(reported.users[0][0]).project if reported.users else None
            # Only the leader says that data is moving, or has moved.
            new = replace(reported, generation=0, transfer=None, moved_to="", copy_of=())
            new = replace(new, review_with="")
            index.put(host, replace(new, users=tuple(free), project=project))
        if reported.from_image:
            _release_old_hosts(state, reported)


def _release_old_hosts(state: PlanState, reported: VolumeRecord) -> None:
    """Releases an image's volume on the hosts that its instance has left.

    A successor may have started on another host before anyone knew that its image has a volume.
    """
    index = state.ledger.volumes
    for user in reported.users:
        active = {
            each.host
            for each in state.ledger.unordered_assignments(user[0])
            if each.is_active and each.index == user[1]
        }
        stored = _locations(index, reported.id)
        if any(host in active for host, _ in stored):
            for host, record in (each for each in stored if each.host not in active):
                index.release(host, record, user)


def _holds_data(record: VolumeRecord | None) -> bool:
    return record is not None and record.exists


def _has_left(state: PlanState, instance: Instance) -> bool:
    """Whether the instance has been placed on another host since it used this host's volume."""
    key, index = instance
    return any(
        each.index == index and each.is_active for each in state.ledger.unordered_assignments(key)
    )


def _record_removals(index: VolumeIndex, host: str, removals: Iterable[Removal]) -> None:
    for removal in removals:
        record = index.locations(removal.id).get(host)
        if not record or record.remove_by != removal.remove_by:
            continue
        if removal.error:  # The worker itself tries again to delete an incomplete copy.
            remove_by = record.remove_by if record.is_incomplete else 0.0
            index.put(host, replace(record, remove_by=remove_by, problem=removal.error))
        else:
            index.erase(host, removal.id)


def _recheck(index: VolumeIndex, request: VolumeRequest) -> None:
    for host, volume in request.volumes:
        if record := index.locations(volume).get(host):
            index.put(host, before_final_copy(record))


def before_final_copy(record: VolumeRecord) -> VolumeRecord:
    """Takes a move one stage back, as a restored store may have forgotten the switch.

    A cancellation in the final copy unseals the source, which may be an old copy by now. The move
    reaches that stage again only if the target says that it is still waiting for the data.
    """
    if record.transfer and record.transfer.stage == "final":
        return replace(record, transfer=replace(record.transfer, stage="stop"))
    return record


def _apply_request(state: PlanState, request: VolumeRequest) -> None:
    for host, volume, location in request.places():
        if host not in state.snapshot.hosts:
            continue
        index = state.ledger.volumes
        if any(r.transfer for v in (volume, volume.live) for r in index.locations(v).values()):
            if request.action == "remove" and (moving := index.locations(volume).get(host)):
                index.put(host, replace(moving, problem="its data has begun to move"))
        elif request.record:
            _create(index, host, request.record)
        elif request.action == "adopt":
            if not volume.move:
                _adopt(state, host, volume, location, unlock=request.unlock)
        elif record := _find_to_remove(state, host, volume, location):
            _remove(state, host, record)


def _create(index: VolumeIndex, host: str, record: VolumeRecord) -> None:
    """Records that an import fills the volume, unless its users have gone elsewhere meanwhile."""
    known = index.locations(record.id)
    if host in known or not any(set(record.users) & set(each.users) for each in known.values()):
        index.put(host, replace(known.get(host, record), exists=True))


def _find_to_remove(
    state: PlanState, host: str, volume: VolumeId, location: str
) -> VolumeRecord | None:
    """Returns the volume's record, or a new one if a worker has found it and it is not foreign."""
    index = state.ledger.volumes
    record = index.locations(volume).get(host)
    if record and location in ("", record.place[2]):
        return record
    new = VolumeRecord(volume, exists=True).at(location or volume.default_location)
    found = index.reported_at(host, new.place)
    if not found or found.cluster or _is_recorded(index, host, new):
        return None
    # A host has only one record of the volume itself.
    return as_old_copy(new, next_move_number(state, [host]), host) if record else new


def _is_recorded(index: VolumeIndex, host: str, data: VolumeRecord) -> bool:
    return any(record.place == data.place for record in index.on_host(host))


def _remove(state: PlanState, host: str, record: VolumeRecord) -> None:
    index = state.ledger.volumes
    if users := services_using(state, StoredVolume(host, record)):
        index.put(host, replace(record, problem=f"{users[0]} has begun to use it"))
    elif is_deleted_by_remove(index, StoredVolume(host, record)):
        record = replace(with_path(state, record), problem="")
        index.put(host, replace(record, remove_by=state.now + REMOVAL_TIME))
    else:
        index.erase(host, record.id)


def is_deleted_by_remove(index: VolumeIndex, stored: StoredVolume) -> bool:
    """Whether `volume remove` deletes the data, and not only the record.

    The data is kept if the cluster did not create it, or if another app has it too.
    """
    host, record = stored
    if record.id.kind == "docker":
        same = (r for r in index.on_host(host) if r.place[1:] == record.place[1:])
        return not record.external and all(r.id == record.id for r in same)
    return record.id.kind in ("volume", "disk")


def _adopt(state: PlanState, host: str, volume: VolumeId, location: str, *, unlock: bool) -> None:
    """Makes this host's data the data of every stopped instance that used the volume elsewhere."""
    index = state.ledger.volumes
    others = [
        s for s in _locations(index, volume) if s.host != host and not services_using(state, s)
    ]
    record = index.locations(volume).get(host)
    if not record and others:
        record = replace(others[0].record, users=(), docker_name="", path="", generation=0)
    record = record or VolumeRecord(volume)
    if location not in ("", record.place[2]):
        record = record.at(location)
    if not _make_way(state, host, record):
        return
    users = set(record.users)
    if not users:
        for holder, other in () if _are_replicas(state, others) else others:
            users.update(other.users)
            if index.is_local(other):
                index.put(holder, replace(other, users=()))
            else:
                index.erase(holder, volume)
    else:  # After a restore, an instance may be on record on both hosts of a move.
        for holder, other in others:
            if index.is_local(other):
                kept = tuple(user for user in other.users if user not in users)
                index.put(holder, replace(other, users=kept))
    adopted = replace(record, exists=True, adopted=True, mount_point="", remove_by=0.0, problem="")
    generation = next_move_number(state, [host]) if unlock else record.generation
    index.put(host, replace(adopted, users=tuple(sorted(users)), generation=generation))


def _make_way(state: PlanState, host: str, new: VolumeRecord) -> bool:
    """Keeps what the host has under the volume's former name as an old copy.

    Returns False if that is busy, or if the new place has become a copy since the request was made.
    """
    index = state.ledger.volumes
    former = index.locations(new.id).get(host)
    if former and former.place == new.place:
        return True
    if _is_recorded(index, host, new):
        return False
    if former:
        if former.remove_by or services_using(state, StoredVolume(host, former)):
            return False
        index.put(
            host, as_old_copy(with_path(state, former), next_move_number(state, [host]), host)
        )
    return True


def _are_replicas(state: PlanState, stored: Iterable[StoredVolume]) -> bool:
    """Whether these are the separate data of instances that never share a host.

    Nothing says whose data is being adopted then, so it waits for an instance that has none.
    """
    ledger, local = state.ledger, (r for _, r in stored if state.ledger.volumes.is_local(r))
    common = (record for record in local if not record.id.per_instance)
    services = (ledger.service(key) for record in common for key, _ in record.users)
    return any(each.instances != 1 and ledger.is_one_per_host(each) for each in services)


def _adopt_copies(state: PlanState, request: VolumeRequest) -> None:
    """Goes back to copies that moves have left. The data that they replace becomes old copies.

    A leader may have failed between the two hosts' documents. The request is still stored then,
    so the next leader writes the other half, even if the request has expired.
    """
    index = state.ledger.volumes
    copies = [(host, v) for host, v in request.volumes if v.move and host in state.snapshot.hosts]
    hosts = {each for host, copy in copies for each in (host, *index.locations(copy.live))}
    number = next_move_number(state, hosts)  # One for all, so that they can come back together.
    state.adopting.update(copy.live for _, copy in copies)
    for host, copy in copies:
        record, replaced = index.locations(copy).get(host), replaced_by_copy(index, host, copy)
        if not record:
            _retire_replaced_data(state, host, copy.live)
            continue
        is_busy = any(each.record.transfer or services_using(state, each) for each in replaced)
        is_late = replaced and state.now >= request.expires
        if is_busy or is_late or record.transfer or record.remove_by:
            continue
        users = {user for each in replaced for user in each.record.users} or set(record.copy_of)
        for holder, live in replaced:
            index.erase(holder, live.id)
            index.put(holder, as_old_copy(with_path(state, live), number, host))
        index.erase(host, copy)
        index.put(host, replace(as_live(record, tuple(sorted(users)), number), adopted=True))


def _retire_replaced_data(state: PlanState, host: str, volume: VolumeId) -> None:
    """Completes an adoption of which only the adopting host's document was stored."""
    index = state.ledger.volumes
    adopted = index.locations(volume).get(host)
    if not (adopted and adopted.adopted):
        return
    for holder, other in _locations(index, volume):
        # An instance that has started on the adopted copy is this one's user only in the document.
        stored = state.snapshot.host_assignments.get(holder, HostAssignments()).volumes
        users = next((each.users for each in stored if each.id == volume), ())
        is_older = other.generation < adopted.generation and not other.transfer
        if is_older and set(users) & set(adopted.users):
            left = replace(with_path(state, other), users=users)
            index.erase(holder, volume)
            index.put(holder, as_old_copy(left, adopted.generation, host))


def replaced_by_copy(index: VolumeIndex, host: str, copy: VolumeId) -> list[StoredVolume]:
    """Returns the data that an old or incomplete copy would replace if it were adopted.

    Instances that run once on each host have separate data of one name, which is left alone.
    """
    record = index.locations(copy).get(host)
    users = set(record.copy_of if record else ())
    return [
        stored
        for stored in _locations(index, copy.live)
        if stored.host == host or users & set(stored.record.users)
    ]


def with_path(state: PlanState, record: VolumeRecord) -> VolumeRecord:
    """Adds a disk's datastore's path, which a worker needs when no assignment claims the disk."""
    store = state.snapshot.datastores.get(record.datastore)
    return replace(record, path=store.path) if store else record


def as_old_copy(record: VolumeRecord, number: int, moved_to: str) -> VolumeRecord:
    """Its location is spelled out, so that no new volume is given that name."""
    return replace(
        record,
        id=record.id._replace(move=number),
        users=(),
        copy_of=record.users,
        moved_to=moved_to,
        location=record.location or record.id.default_location,
        transfer=None,
    )


def as_live(copy: VolumeRecord, users: tuple[Instance, ...], generation: int) -> VolumeRecord:
    return replace(
        copy,
        id=copy.id.live,
        users=users,
        copy_of=(),
        moved_to="",
        review_with="",
        location="" if copy.location == copy.id.default_location else copy.location,
        exists=True,
        generation=generation,
        problem="",
    )


def next_move_number(state: PlanState, hosts: Iterable[str]) -> int:
    """Returns a number above every lock on these hosts, and above the number of every open move.

    The time covers the locks that a restored store no longer knows of.
    """
    index, numbers = state.ledger.volumes, [int(state.now), *state.ledger.volumes.moving]
    for host in hosts:
        numbers += (max(record.generation, record.id.move) for record in index.on_host(host))
    return max(numbers) + NUMBERS_PER_MOVE


def services_using(state: PlanState, stored: StoredVolume) -> list[str]:
    """Returns the keys of the services that have a container on the volume, or are about to."""
    host, record = stored
    is_local, busy = state.ledger.volumes.is_local(record), set()
    for key in {key for key, _ in record.users}:
        for assignment in state.ledger.unordered_assignments(key):
            if (key, assignment.index) in record.users and (
                assignment.host == host or not is_local
            ):
                busy.add(key)
    return sorted(busy)


def try_take_over_data(state: PlanState, service: Service) -> Reason | None:
    """Gives a renamed service the data of its old name, or returns why the service must wait.

    A service waits for any removed service whose data it is to take over. A run uses the data of
    its service, so it waits for the same.
    """
    service = _owner_of_data(state, service)
    reason = why_data_is_in_use(state, service)
    if service.renamed_from and not reason:
        _transfer_records(state, service, service_key(service.app, service.renamed_from))
    return reason


def why_data_is_in_use(state: PlanState, service: Service) -> Reason | None:
    """Returns a reason if a removed service may still use this service's data. Edits nothing."""
    service = _owner_of_data(state, service)
    if not (service.task.volumes or service.renamed_from):
        return None
    if volume := _find_switching_data(state, service):
        return Reason("gated", f"waiting for {volume} to finish moving")
    for key in _predecessors(state, service):
        for assignment in _assignments_with_tasks(state, key):
            if not (assignment.is_dormant or is_gone(state, assignment)):
                if assignment.host in state.lost:
                    return Reason(
                        "gated",
                        f"{key} has its data, and {why_waiting_for_stop(state, assignment)}",
                    )
                return Reason("gated", f"waiting for {key}, which has its data, to stop")
    return None


def waits_for_renamed_service(state: PlanState, service: Service) -> bool:
    """Whether the service that it was renamed from has yet to stop and hand over its data."""
    if not service.renamed_from:
        return False
    former = service_key(service.app, service.renamed_from)
    is_removed = former in state.removed.get(service.app, ())
    is_stopping = is_removed and _assignments_with_tasks(state, former)
    return bool(is_stopping or _find_switching_data(state, service))


def _find_switching_data(state: PlanState, service: Service) -> VolumeId | None:
    """Returns data of the service's former name that is about to change hosts, or just has.

    A rename may change its id, by which a new leader matches the two hosts' halves of that.
    """
    index = state.ledger.volumes
    if not (service.renamed_from and (index.moving or state.adopting)):
        return None
    former = service_key(service.app, service.renamed_from)
    if (earlier := state.snapshot.services.get(former)) and earlier.state != "removed":
        return None
    used = (r for slot in index.indexes_of(former) for _, r in index.used_by(former, slot))
    for record in used:
        if record.id in state.adopting or (record.transfer and record.transfer.stage != "copy"):
            return record.id
    return None


def waits_for_data(state: PlanState, new: Assignment) -> bool:
    """Whether this successor is held until its data has been copied to its host."""
    transfer = state.ledger.volumes.transfer_of(new.service, new.index)
    return transfer is not None and transfer.stage != "start" and transfer.target == new.host


def is_paused_for_move(state: PlanState, old: Assignment) -> bool:
    """Whether this stopped assignment keeps its room, in case the move of its data is cancelled."""
    transfer = state.ledger.volumes.transfer_of(old.service, old.index)
    return transfer is not None and transfer.is_pausing and transfer.source == old.host


def why_data_is_unavailable(state: PlanState, service: Service, index: int) -> Reason | None:
    """Returns a reason not to place the slot, if its data is being deleted or must not change."""
    volumes = state.ledger.volumes
    if not volumes.may_have_data(service):
        return None
    declared = filter(None, (volume_id(service.key, index, v) for v in service.task.volumes))
    stored = [
        *volumes.used_by(service.key, index),
        *(s for v in declared for s in _locations(volumes, v)),
    ]
    for host, record in stored:
        if record.transfer and record.transfer.is_pausing:
            return Reason("gated", f"waiting for {record.id} to move to {record.transfer.target}")
        if not record.remove_by or host not in state.snapshot.hosts:
            continue
        # A lost host can still reach shared storage, until an operator declares it dead.
        is_out_of_reach = host in state.lost and volumes.is_local(record)
        if not (is_out_of_reach or state.snapshot.hosts[host].is_dead):
            return Reason("gated", f"waiting for {host} to remove {record.id}")
    return None


def _owner_of_data(state: PlanState, service: Service) -> Service:
    return state.snapshot.services.get(service.parent, service) if service.run else service


def _assignments_with_tasks(state: PlanState, key: str) -> list[Assignment]:
    """Returns the assignments of a service and of its runs."""
    keys = key, *(run.key for run in state.runs.live(key))
    return [each for key in keys for each in state.ledger.unordered_assignments(key)]


def _predecessors(state: PlanState, service: Service) -> list[str]:
    """Returns the keys of the removed services that mount any of this service's data."""
    removed = state.removed.get(service.app)
    if not removed:
        return []
    mounts = _mount_ids(service)
    return [
        key
        for key in sorted(removed)
        if key == service_key(service.app, service.renamed_from)
        or mounts & _mount_ids(state.ledger.service(key))
    ]


def _mount_ids(service: Service) -> set[VolumeId]:
    return set(filter(None, (volume_id(service.key, 0, v) for v in service.task.volumes)))


def _transfer_records(state: PlanState, service: Service, former: str) -> None:
    """Moves the volume records of the service `former` to the renamed service.

    Disks and anonymous volumes are recorded under their service's name, so they are renamed too.
    """
    index, earlier = state.ledger.volumes, state.snapshot.services.get(former)
    if earlier and earlier.state != "removed":  # Another service has taken the name since.
        return
    slots = [slot for slot in index.indexes_of(former) if not index.used_by(service.key, slot)]
    if slots:
        _transfer_copies(index, service, {(former, slot) for slot in slots})
    for slot in slots:
        for host, record in index.used_by(former, slot):
            users = {*record.users, (service.key, slot)} - {(former, slot)}
            volume = _renamed_id(record, service)
            location = record.location or record.id.default_location
            if volume != record.id and host in index.locations(volume):
                continue
            index.erase(host, record.id)
            location = "" if location == volume.default_location else location
            index.put(
                host, replace(record, id=volume, location=location, users=tuple(sorted(users)))
            )
    state.note_volume_changes()


def _transfer_copies(index: VolumeIndex, service: Service, former: set[Instance]) -> None:
    """Renames the old copies too, or adopting one would not replace the service's data."""
    for host, record in [each for each in index.all() if each.record.moved_to]:
        if former.isdisjoint(record.copy_of) or record.remove_by:
            continue
        users = {(service.key, user[1]) if user in former else user for user in record.copy_of}
        index.erase(host, record.id)
        volume = _renamed_id(record, service)
        index.put(host, replace(record, id=volume, copy_of=tuple(sorted(users))))


def _renamed_id(record: VolumeRecord, service: Service) -> VolumeId:
    if record.id.kind == "disk":
        return record.id._replace(service=service.name)
    if record.target:
        return record.id._replace(name=anonymous_volume(service.name, record.target).source)
    return record.id


def _locations(index: VolumeIndex, volume: VolumeId) -> list[StoredVolume]:
    return [StoredVolume(*pair) for pair in sorted(index.locations(volume).items())]
