"""The steps by which data moves to another host, with the instances that use it.

1. `copy`: each member gets a held successor on the target, and the source copies the data.
2. `stop`: the members stop. Their assignments stay, and keep their room in case of a cancellation.
3. `final`: the source locks the data, copies what has changed, and verifies the result.
4. The switch makes the target's copy the data. The successors then start as in any other move.
5. `start`: the move ends when they are ready. If one fails, so does the job, and nothing goes back.

Until the switch the source's data is complete, so any failure just cancels the move. The switch
changes both hosts' documents, which may be stored in separate commits. Either one is enough for the
next leader to complete it. Each step follows from the records and the reports alone.
"""

from collections import Counter
from collections.abc import Sequence

from serviced_sched.model.assignment import Assignment
from serviced_sched.model.job import CopyFailure, Job
from serviced_sched.model.reasons import Reason
from serviced_sched.model.storage import DiskClaim, Instance
from serviced_sched.model.transfer import NO_CONTACT, Transfer
from serviced_sched.model.units import format_list
from serviced_sched.planning.data_moves import records
from serviced_sched.planning.data_moves.groups import (
    DataGroup,
    can_never_stop,
    find_group,
    name_of,
    why_group_stays,
    why_not_stop,
)
from serviced_sched.planning.data_moves.records import DataMove
from serviced_sched.planning.data_moves.targets import choose_target, place_more_members
from serviced_sched.planning.replace.budget import (
    describe_failure,
    has_failed,
    is_overdue,
    is_stable,
    policy_of,
)
from serviced_sched.planning.slots import slots_of
from serviced_sched.planning.state import PlanState

# A worker retries by itself, with a growing pause. These are its failures in a row that end a move.
_MAX_FAILURES_OF_SOURCE, _MAX_FAILURES_OF_TARGET = 5, 3
# A job gives up on a target, and then on moving data at all, after this many cancelled moves.
_MAX_TRIES_PER_TARGET, _MAX_TRIES = 2, 5
_HOW_TO_RETRY = "repeat the command to try again"


def begin_data_move(
    state: PlanState,
    job: Job,
    group: DataGroup,
    asker: Instance,
    targets: Sequence[str],
    purpose: str,
) -> Reason | None:
    """Begins to move the group to the first of the targets that fits, or returns why it cannot.

    An empty target means any host. `asker` is the user whose reason is wanted.
    """
    if why := why_group_stays(state, group, asker):
        return why
    failures = [each for each in state.jobs.status(job).copy_failures if each.time >= job.repeated]
    if len(failures) >= _MAX_TRIES:
        text = f"moving data has failed too often ({_HOW_TO_RETRY}); last, {failures[-1].reason}"
        return Reason("failed", text)
    if (why := why_not_stop(state, group)) and why.kind != "paced":
        return why
    # One at a time keeps to the job's bandwidth, and a failed start then stops all later moves.
    if transfer_of_job(state, job) or any(record.transfer for record in group.records):
        return Reason("paced", "waiting for another move of data to end")
    if why or (why := _why_members_are_busy(state, group)):
        return why
    tries = Counter(each.target for each in failures)
    avoided = {
        each.target: f"has been tried twice ({_HOW_TO_RETRY}): {each.reason}"
        for each in failures
        if tries[each.target] >= _MAX_TRIES_PER_TARGET
    }
    for wanted in targets:
        found = choose_target(state, group, wanted, avoided=avoided, ignore_soft=job.ignore_soft)
        if not isinstance(found, Reason):
            if _is_deleting_earlier_copy(state, group, found.host):
                return Reason("paced", f"waiting for {found.host} to delete an incomplete copy")
            records.begin(state, job, group, found, purpose)
            state.jobs.revise(job, progressed=state.now)
            return None
        why = found
    return why


def transfer_of_job(state: PlanState, job: Job) -> Transfer | None:
    return next((each for each in state.ledger.volumes.transfers() if each.job == job.id), None)


def advance_data_moves(state: PlanState) -> set[str]:
    """Takes the next step of each move. Returns the keys of the services that use the data."""
    services = set[str]()
    for transfer in state.ledger.volumes.transfers():
        move, job = DataMove.of(state, transfer), state.snapshot.jobs.get(transfer.job)
        if job and (job.cancelled or state.jobs.status(job).state != "running"):
            job = None
        services.update(key for key, _ in move.users)
        message = _advance(state, move, job)
        services.update(key for key, _ in DataMove.of(state, transfer).users)
        if job and state.jobs.status(job).is_open:
            _report_progress(state, job, DataMove.of(state, transfer), message)
    return services


def _is_deleting_earlier_copy(state: PlanState, group: DataGroup, host: str) -> bool:
    """Until it is gone, that copy takes the data's room and its usual name."""
    volumes = set(group.volumes)
    return any(
        each.is_incomplete and each.remove_by and not each.problem and each.id.live in volumes
        for each in state.ledger.volumes.on_host(host)
    )


def _why_members_are_busy(state: PlanState, group: DataGroup) -> Reason | None:
    for old in group.members:
        if _successor_of(state, old):
            return Reason("paced", f"{name_of(state, (old.service, old.index))} is being replaced")
    return None


def _advance(state: PlanState, move: DataMove, job: Job | None) -> str:
    """Returns what the move does or waits for after this step, or "" if it has ended."""
    if records.has_switched(state, move):
        return _switch(state, move, job)
    if move.arrived:
        return _await_start(state, move, job)
    if not (job and job.move_data):
        records.cancel(state, move, "its job has ended, or no longer moves data")
        return ""
    transfer = move.transfer
    group = find_group(state, transfer.source, move.users) if move.outgoing else None
    outcome: str | Reason | None = _find_failure(state, move, group)
    if outcome is None:
        assert group
        _pass_on_contacts(state, move, job)
        step = _copy if transfer.stage == "copy" else _final_copy
        outcome = step(state, DataMove.of(state, transfer), job, group)
    if isinstance(outcome, str):
        return outcome
    records.cancel(state, DataMove.of(state, transfer), outcome.text)
    # A host that is away during the first copy has cost no pause, and may be fine when it returns.
    if outcome.kind == "unreachable" and not transfer.is_pausing:
        return ""
    failure = CopyFailure(transfer.target, state.now, outcome.text)
    failures = (*state.jobs.status(job).copy_failures, failure)[-_MAX_TRIES:]
    state.jobs.revise(job, copy_failures=failures, progressed=state.now)
    return ""


def _find_failure(state: PlanState, move: DataMove, group: DataGroup | None) -> Reason | None:
    transfer, hosts = move.transfer, state.snapshot.hosts
    source, target, is_pausing = transfer.source, transfer.target, transfer.is_pausing
    if target not in hosts or target in state.lost:
        return Reason("unreachable", f"{target} is lost")
    if source in hosts and hosts[source].is_dead:
        return Reason("unreachable", f"{source} has been declared dead")
    volumes = [record.id for record in move.outgoing]
    if not group or volumes != [record.id.live for record in move.incoming]:
        return Reason("failed", "it was renamed, or the leader failed while it stored the move")
    if not move.users:
        return Reason("failed", "no service mounts it any more")
    if other := next((v for v in volumes if target in state.ledger.volumes.locations(v)), None):
        return Reason("failed", f"{target} has gained a {other} of its own, which it would hide")
    if set(group.volumes) - set(volumes):
        return Reason("failed", "its instances have begun to use other data too")
    if hosts[target].cordon:
        return Reason("no_room", f"{target} has been cordoned")
    sending, receiving = move.report(state, source), move.report(state, target)
    # While the instances are down, starting them again is better than waiting for a retry.
    if receiving and receiving.failures >= (1 if is_pausing else _MAX_FAILURES_OF_TARGET):
        return Reason("failed", f"{target} cannot receive it: {receiving.error}")
    if is_pausing and not (receiving and receiving.state == "ready"):
        return Reason("unreachable", f"{target} does not answer")
    if is_pausing and receiving and receiving.contact.attempt != transfer.peer.attempt:
        return Reason("failed", f"{target} has restarted, and may no longer have what was copied")
    limit = 1 if transfer.stage == "final" else _MAX_FAILURES_OF_SOURCE
    if sending and receiving and sending.failures >= limit and sending.stage == transfer.stage:
        return Reason("failed", f"the copy from {source} to {target} failed: {sending.error}")
    if is_pausing and any(each.goal != "stop" for each in (*group.members, *group.busy)):
        return Reason("failed", f"an instance has begun to use it on {source}")
    return None


def _pass_on_contacts(state: PlanState, move: DataMove, job: Job) -> None:
    source, target = move.transfer.source, move.transfer.target
    sending, receiving = move.report(state, source), move.report(state, target)
    if sending and sending.contact.ticket:
        records.revise(state, target, move.incoming, peer=sending.contact)
    contact = receiving.contact if receiving else NO_CONTACT
    if contact.attempt != move.transfer.peer.attempt:
        records.renew_deadlines(state, move)
    records.revise(state, source, move.outgoing, peer=contact, bandwidth=job.bandwidth)
    if receiving and receiving.taken:
        records.choose_other_locations(state, DataMove.of(state, move.transfer), receiving.taken)


def _copy(state: PlanState, move: DataMove, job: Job, group: DataGroup) -> str | Reason:
    """Stops the members once the data is nearly copied. Returns a Reason to cancel the move."""
    source, target = move.transfer.source, move.transfer.target
    for host in (source, target):
        if not state.snapshot.hosts[host].reachable:
            return f"waiting for {host}, which does not answer"
    if why := why_group_stays(state, group, move.users[0]):
        return f"waiting, as {why}" if why.kind in ("unreachable", "paced") else why
    if waiting := _keep_successors(state, move, job, group):
        return waiting
    sending, receiving = move.report(state, source), move.report(state, target)
    if not (sending and receiving and (sending.state, receiving.state) == ("copied", "ready")):
        error = next((each.error for each in (sending, receiving) if each and each.failures), "")
        return f"copying {group} to {target}" + (f"; trying again after: {error}" if error else "")
    if group.busy:
        names = [name_of(state, (each.service, each.index)) for each in group.busy]
        return f"waiting for {format_list(names, 1)} to end, as it uses {group}"
    for new in filter(None, (_successor_of(state, old) for old in group.members)):
        if not (new.completed or state.snapshot.report(new).phase == "prepared"):
            return f"waiting for {target} to fetch the image of {new.service}"
    if why := why_not_stop(state, group):
        since = state.jobs.status(job).progressed or state.now
        is_late = any(is_overdue(state, each.service, since) for each in group.members)
        if is_late or (why.kind == "min_available" and can_never_stop(state, group)):
            return why
        return f"waiting to stop the users of {group}: {why}"
    records.stop_members(state, move, group.members)
    return f"stopping the users of {group}"


def _keep_successors(state: PlanState, move: DataMove, job: Job, group: DataGroup) -> str | Reason:
    """Gives each member a successor on the target. Returns "" if all had one already.

    A successor is dropped when either host is briefly away, which must not end a long copy.
    """
    target, lacking, waiting = move.transfer.target, [], ""
    for old in group.members:
        new, service = _successor_of(state, old), state.ledger.service(old.service)
        if state.jobs.is_updating(old.service) or (new and new.host != target):
            if new and new.host == target:  # The update would wait for it.
                state.forget(new, "its service is being updated")
            waiting = f"waiting for the update of {service.name}"
        elif not new:
            lacking.append(old)
        elif has_failed(state, new):
            return Reason("failed", describe_failure(state, service, new))
        elif _is_fetching(state, new) and is_overdue(state, new.service, new.since):
            return Reason("failed", f"{target} did not fetch the image of {service.name} in time")
    if waiting or not lacking:
        return waiting
    disks = {r.id.live: DiskClaim(r.datastore, r.path) for r in move.incoming if r.datastore}
    found = place_more_members(state, group, lacking, target, disks, ignore_soft=job.ignore_soft)
    if isinstance(found, Reason):
        return found
    records.assign_successors(state, job, found, "its data is moving")
    return f"copying {group} to {target}"


def _is_fetching(state: PlanState, new: Assignment) -> bool:
    return state.snapshot.report(new).phase == "pulling"


def _final_copy(state: PlanState, move: DataMove, job: Job, group: DataGroup) -> str | Reason:
    source, target = move.transfer.source, move.transfer.target
    if not state.snapshot.hosts[source].reachable:
        return f"waiting for {source}, which does not answer and has the only complete {group}"
    if any(state.snapshot.report(each).phase != "stopped" for each in group.busy):
        return f"stopping the users of {group}"
    if move.transfer.stage == "stop":
        records.revise(state, source, move.outgoing, stage="final")
    elif (sending := move.report(state, source)) and sending.state == "done":
        return _switch(state, move, job)
    return f"copying the last changes of {group} to {target}"


def _switch(state: PlanState, move: DataMove, job: Job | None) -> str:
    transfer = move.transfer
    volumes = [record.id.live for record in (*move.outgoing, *move.incoming)]
    size = state.ledger.volumes.size_of(transfer.source, volumes).size
    records.switch(state, move)
    if job:
        moved = state.jobs.status(job).moved_bytes + size
        state.jobs.revise(job, moved_bytes=moved, progressed=state.now)
    return f"starting on {transfer.target}"


def _await_start(state: PlanState, move: DataMove, job: Job | None) -> str:
    source, target, waiting, failure = move.transfer.source, move.transfer.target, "", ""
    for user in move.users if job else ():
        service = state.ledger.service(user[0])
        slot = slots_of(state, service).get(user[1])
        new = slot.occupant if slot else None
        if not new or new.goal == "pause" or new.completed or service.task.one_shot:
            continue
        if target in state.lost:
            failure = f"{name_of(state, user)}: {target} is lost"
        elif has_failed(state, new):
            failure = describe_failure(state, service, new)
        elif new.goal != "run" or not is_stable(state, new, policy_of(state, service).monitor):
            waiting = f"starting {name_of(state, user)} on {target}"
            if state.in_contact(new) and is_overdue(state, new.service, new.since):
                failure = f"{name_of(state, user)} on {target} was not ready within its deadline"
    if waiting and not failure:
        return waiting
    records.finish(state, move)
    if job and failure:
        first = f"`uncordon {source}` and " if job.traits.empties_host else ""
        message = (
            f"{failure}. Its data has moved to {target} and stays there, with anything written "
            f"since; {source} keeps the old copy"
        )
        if target not in state.lost:
            message += f". To take the data back, {first}`reschedule` the instance `--to {source}`"
        state.jobs.close(job, "failed", message, state.now)
    return ""


def _successor_of(state: PlanState, old: Assignment) -> Assignment | None:
    in_slot = state.ledger.assignments_in_slot(old.service, old.index)
    return next((each for each in in_slot if each.is_successor), None)


def _report_progress(state: PlanState, job: Job, move: DataMove, message: str) -> None:
    status, source = state.jobs.status(job), move.transfer.source
    size = state.ledger.volumes.size_of(source, [record.id for record in move.outgoing]).size
    sending = move.report(state, source) if move.outgoing else None
    sent = min(sending.sent, size) if sending else 0
    copied = status.moved_bytes + sent
    if move.outgoing and not state.snapshot.hosts[source].reachable:  # What was sent is not lost.
        copied = max(copied, status.copied_bytes)
    state.jobs.revise(
        job,
        copied_bytes=copied,
        total_bytes=max(job.data_size, status.moved_bytes + size),
        data_message=message,
        progressed=state.now if copied > status.copied_bytes else status.progressed,
    )
