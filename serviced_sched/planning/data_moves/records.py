"""The changes that a move makes to the volume records and the assignments of its two hosts."""

from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

from msgspec.structs import replace

from serviced_sched.model.action import Action, ActionKind
from serviced_sched.model.assignment import Assignment
from serviced_sched.model.job import Job
from serviced_sched.model.storage import Instance, VolumeRecord, free_location
from serviced_sched.model.task import RuntimeName
from serviced_sched.model.transfer import NO_CONTACT, SEALED, Transfer, TransferReport
from serviced_sched.planning.data_moves.groups import (
    DataGroup,
    describe_volumes,
    mount_of,
    version_of,
)
from serviced_sched.planning.data_moves.targets import Target
from serviced_sched.planning.fallback_version import with_task_of
from serviced_sched.planning.slots import is_finished
from serviced_sched.planning.state import PlanState
from serviced_sched.planning.volumes import (
    REMOVAL_TIME,
    as_live,
    as_old_copy,
    next_move_number,
    replaced_by_copy,
    with_path,
)


class DataMove(NamedTuple):
    """The records of one move. A leader that failed may have left either host's part out."""

    transfer: Transfer
    outgoing: list[VolumeRecord]  # on the source
    incoming: list[VolumeRecord]  # on the target, before the switch
    arrived: list[VolumeRecord]  # on the target, after it

    @classmethod
    def of(cls, state: PlanState, transfer: Transfer) -> "DataMove":
        move = cls(transfer, [], [], [])
        for host, record in state.ledger.volumes.in_move(transfer.number):
            on_target = move.incoming if record.id.move else move.arrived
            (move.outgoing if host == transfer.source else on_target).append(record)
        return move

    @property
    def users(self) -> list[Instance]:
        records = self.outgoing or self.arrived or self.incoming
        return sorted({user for each in records for user in (*each.users, *each.copy_of)})

    def report(self, state: PlanState, host: str) -> TransferReport | None:
        """Returns what one of its hosts says of the move, if that host is in contact."""
        known, report = state.snapshot.hosts.get(host), state.snapshot.reports.get(host)
        if not (known and known.reachable and report and report.storage):
            return None
        return next((r for r in report.storage.transfers if r.number == self.transfer.number), None)


def begin(state: PlanState, job: Job, group: DataGroup, target: Target, purpose: str) -> None:
    """Marks the data as moving, gives it records on the target, and holds the members' room."""
    volumes = state.ledger.volumes
    transfer = Transfer(
        next_move_number(state, (group.host, target.host)),
        group.host,
        target.host,
        job.id,
        bandwidth=job.bandwidth,
    )
    for record in group.records:
        own = replace(transfer, runtime=_runtime_of(state, record))
        volumes.put(group.host, replace(with_path(state, record), transfer=own))
        disk, mount = target.disks.get(record.id), mount_of(state, record)
        incoming = VolumeRecord(
            record.id._replace(move=transfer.number),
            target=record.target,
            from_image=record.from_image,
            datastore=disk.datastore if disk else "",
            path=disk.path if disk else "",
            location=_free_location(state, target.host, record, ()),
            project=record.project,
            copy_of=record.users,
            transfer=replace(own, labels=tuple(sorted(mount.labels.items())) if mount else ()),
        )
        volumes.put(target.host, incoming)
    state.note_volume_changes()
    _record(state, "copy", DataMove.of(state, transfer), f"{group} from {group.host}: {purpose}")
    assign_successors(state, job, target, purpose)


def assign_successors(state: PlanState, job: Job, target: Target, purpose: str) -> None:
    for old, request, claims, waivers in target.members:
        new = state.new_assignment(request, target.host, "hold", target.why)
        is_done = is_finished(state, old)
        new = replace(new, claims=claims, completed=is_done, is_freed=is_done)
        state.assign(new, "replace", purpose, old.host, job=job.id, waivers=waivers)
        state.jobs.add_waivers(job, old, waivers)


def revise(state: PlanState, host: str, records: Iterable[VolumeRecord], **changes: Any) -> None:
    """Changes the `Transfer` of each of these records."""
    for record in records:
        assert record.transfer
        state.ledger.volumes.put(
            host, replace(record, transfer=replace(record.transfer, **changes))
        )
    state.note_volume_changes()


def choose_other_locations(state: PlanState, move: DataMove, taken: Collection[str]) -> None:
    """Renames the incoming copies whose names the target has found to be in use."""
    host = move.transfer.target
    for record in (each for each in move.incoming if each.location in taken):
        location = _free_location(state, host, record, taken)
        state.ledger.volumes.put(host, replace(record, location=location))
    state.note_volume_changes()


def renew_deadlines(state: PlanState, move: DataMove) -> None:
    """An agent that restarts looks for its images again, perhaps hours into the copy."""
    for each in _assignments_of(state, move.transfer.target, move.users):
        if each.goal == "hold":
            state.amend(replace(each, since=int(state.now)))


def stop_members(state: PlanState, move: DataMove, members: Iterable[Assignment]) -> None:
    for old in members:
        if is_finished(state, old):  # Its report is about to say only that it has stopped.
            state.amend(old := replace(old, completed=True))
        state.set_goal(old, "stop", "retire", "its data is nearly copied")
    # Stopping an instance may have changed its records.
    outgoing = DataMove.of(state, move.transfer).outgoing
    revise(state, move.transfer.source, outgoing, stage="stop")


def has_switched(state: PlanState, move: DataMove) -> bool:
    """Whether either host's document shows the switch, which then has to be completed."""
    volumes, transfer = state.ledger.volumes, move.transfer
    on_source = (volumes.locations(r.id).get(transfer.source) for r in move.incoming)
    return any(r and r.moved_to for r in on_source) or any(
        _has_arrived(r, volumes.locations(r.id).get(transfer.target), transfer.number)
        for r in move.outgoing
    )


def _has_arrived(outgoing: VolumeRecord, on_target: VolumeRecord | None, number: int) -> bool:
    """Another replica's data may have the same name, and have arrived with a later move."""
    if not on_target or on_target.generation < number:
        return False
    return on_target.generation == number or not set(outgoing.users).isdisjoint(on_target.users)


def switch(state: PlanState, move: DataMove) -> None:
    """Makes the target's copy the data, and the source's an old copy."""
    volumes, transfer = state.ledger.volumes, move.transfer
    source, target = transfer.source, transfer.target
    # If only the target's document was stored, the users have gone to its record already.
    users = {
        record.id: record.users or volumes.locations(record.id).get(target, record).users
        for record in move.outgoing
    }
    for each in _assignments_of(state, source, {user for u in users.values() for user in u}):
        if each.goal == "stop":
            state.forget(each, "its data has moved")
    for record in move.outgoing:
        volumes.erase(source, record.id)
        left = replace(record, users=users[record.id])
        volumes.put(source, as_old_copy(left, transfer.number, target))
    for record in move.incoming:
        old = volumes.locations(record.id)[source]
        assert record.transfer
        starting = replace(record.transfer, stage="start", peer=NO_CONTACT, labels=())
        volumes.erase(target, record.id)
        live = as_live(record, old.copy_of, transfer.number)
        volumes.put(target, replace(live, transfer=starting))
    state.note_volume_changes()
    text = f"{_describe(move)} is now on {target}; the old copy stays on {source}"
    _record(state, "switch", DataMove.of(state, transfer), text)


def finish(state: PlanState, move: DataMove) -> None:
    for record in move.arrived:
        state.ledger.volumes.put(move.transfer.target, replace(record, transfer=None))
    state.note_volume_changes()


def cancel(state: PlanState, move: DataMove, why: str) -> None:
    """Leaves the data on the source, and starts again whatever the move has stopped there."""
    volumes, transfer = state.ledger.volumes, move.transfer
    _record(state, "cancel-copy", move, f"{_describe(move)} stays on {transfer.source}: {why}")
    # Only this move's own seal is lifted. Any other lock has kept it from reaching `final`. If the
    # target's copy has lost its lock, the switch has happened, and a restore has forgotten it.
    receiving = move.report(state, transfer.target)
    is_unsealed = transfer.stage == "final" and not (receiving and receiving.taken)
    for record in move.outgoing:
        generation = transfer.number + SEALED if is_unsealed else record.generation
        volumes.put(transfer.source, replace(record, transfer=None, generation=generation))
    for record in move.incoming:
        volumes.put(transfer.target, replace(record, transfer=None, review_with=transfer.source))
    review_copies(state)
    for each in _assignments_of(state, transfer.target, move.users):
        if each.goal == "hold":
            state.forget(each, "its data stays where it was")
    if transfer.is_pausing:
        _start_again(state, move)


def review_copies(state: PlanState) -> None:
    """Settles the copies that a cancelled move or a restored store has left, the newest first.

    An incomplete copy is deleted once its source is in contact. If the source never returns, that
    copy is all that is left, so only an operator removes it.
    """
    volumes = state.ledger.volumes
    for host, volume in sorted(volumes.copies_to_review, key=lambda each: (-each[1].move, each)):
        if not (record := volumes.locations(volume).get(host)):
            continue
        other = state.snapshot.hosts.get(record.review_with)
        if other and not other.is_removed:
            if record.moved_to:
                _record_forgotten_data(state, host, record)
            elif not other.reachable:
                continue
            elif not record.remove_by:
                record = replace(record, remove_by=state.now + REMOVAL_TIME)
        volumes.put(host, replace(record, review_with=""))
    state.note_volume_changes()


def _record_forgotten_data(state: PlanState, host: str, old: VolumeRecord) -> None:
    """Ties the users of an old copy to the host that took over, if no record says where data is.

    They would start on empty storage otherwise. The new record opens no lock, and creates nothing.
    """
    volumes, target = state.ledger.volumes, old.moved_to
    is_known = any(target in volumes.locations(each) for each in (old.id, old.id.live))
    if is_known or replaced_by_copy(volumes, host, old.id):
        return
    for each in volumes.on_host(target):
        # It is from another try at the same move, and the tries take the same name.
        if each.is_incomplete and each.id.live == old.id.live:
            volumes.erase(target, each.id)
    unnamed = replace(old, docker_name="", mount_point="", remove_by=0.0, adopted=False)
    found = replace(unnamed, location=_free_location(state, target, old, ()))
    volumes.put(target, as_live(found, old.copy_of, 0))


def _start_again(state: PlanState, move: DataMove) -> None:
    """Asks no rule, since a drained host refuses new instances, and these have kept their room.

    So each gets the version and the claims that it had, and an update replaces it afterwards. A
    worker starts no container while an earlier one may still be writing to the data.
    """
    source = move.transfer.source
    for old in _assignments_of(state, source, move.users):
        service = version_of(state, old.service)
        in_slot = state.ledger.assignments_in_slot(old.service, old.index)
        is_wanted = service.state == "running" and not service.run
        # A successor that is held on another host has no data there, and is about to be dropped.
        usable = (a for a in in_slot if a.goal != "hold" or a.host == source)
        if not is_wanted or any(each.is_active or each.is_successor for each in usable):
            continue
        state.forget(old, "its data stays where it was")
        if had := state.snapshot.version_with(state.ledger.service(old.service), old.revision):
            service = with_task_of(service, had)
        request = state.ledger.request(service, old.index)
        new = state.new_assignment(request, source, "run", "its data is there")
        new = replace(new, claims=old.claims) if had and not old.is_freed else new
        is_done = old.completed and (old.revision, old.restarts) == (new.revision, new.restarts)
        new = replace(new, completed=is_done, is_freed=is_done)
        state.assign(new, "start", "the move of its data was cancelled")


def _assignments_of(
    state: PlanState, host: str, users: Collection[Instance]
) -> Iterator[Assignment]:
    on_host = state.ledger.assignments_on(host) if host in state.snapshot.hosts else ()
    return (each for each in on_host if (each.service, each.index) in users)


def _runtime_of(state: PlanState, record: VolumeRecord) -> RuntimeName:
    tasks = (version_of(state, key).task for key, _ in record.users)
    return next(filter(None, (task.runtime for task in tasks)), "docker")


def _free_location(
    state: PlanState, host: str, record: VolumeRecord, taken: Collection[str]
) -> str:
    volume = record.id
    places = {each.place for each in state.ledger.volumes.on_host(host)}
    places.update((volume.app, volume.kind, name) for name in taken)
    return free_location(volume, places) or volume.default_location


def _describe(move: DataMove) -> str:
    return describe_volumes(move.outgoing or move.incoming)


def _record(state: PlanState, kind: ActionKind, move: DataMove, text: str) -> None:
    transfer = move.transfer
    if move.users and transfer.target in state.snapshot.hosts:
        ids = tuple(record.id for record in move.outgoing or move.arrived)
        place = *move.users[0], transfer.target
        state.record(Action(kind, *place, text, transfer.source, transfer.job, volumes=ids))
