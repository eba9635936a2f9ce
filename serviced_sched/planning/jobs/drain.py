"""The job that moves every instance off a host."""

from collections.abc import Collection

from serviced_sched.model.assignment import Assignment
from serviced_sched.model.job import Job, Obstacle
from serviced_sched.model.reasons import Reason
from serviced_sched.model.service import PER_HOST
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.model.units import format_list
from serviced_sched.planning.data_moves.groups import idle_groups
from serviced_sched.planning.data_moves.steps import begin_data_move
from serviced_sched.planning.job_index import MAX_LISTED
from serviced_sched.planning.jobs.handler import JobHandler, build_locks
from serviced_sched.planning.queue.locks import Locks
from serviced_sched.planning.replace.budget import (
    Budget,
    describe_failure,
    has_failed,
)
from serviced_sched.planning.replace.moves import Mover
from serviced_sched.planning.replace.successors import (
    successor_for_move,
    why_tied,
    why_unreachable,
)
from serviced_sched.planning.slots import is_current, is_finished, slots_of
from serviced_sched.planning.state import PlanState

_MAX_HOSTS_TRIED = 3  # If a service fails on this many hosts, the fault is taken to be its own.


class DrainHandler(JobHandler):
    def locks(self, snapshot: Snapshot, job: Job, updating: Collection[str]) -> Locks:
        """Locks no target host, because a drain's moves are only suggestions."""
        services, status = {move.service for move in job.moves}, snapshot.status(job)
        if document := snapshot.host_assignments.get(job.host):
            services.update(assignment.service for assignment in document.assignments)
        # A fully blocked drain releases its services, since an update may be what unblocks it.
        if status.state == "running":
            services = set() if status.idle else services.difference(updating)
        return build_locks(snapshot, job, (), services)

    def step(self, state: PlanState, mover: Mover, job: Job) -> list[Obstacle]:
        """Moves instances off the host.

        The job stays open while any instance is left, since room may appear later.
        """
        ledger, host = state.ledger, state.snapshot.hosts.get(job.host)
        if not host or not host.cordon:
            state.jobs.close(job, "cancelled", f"{job.host} is no longer cordoned", state.now)
            return []
        assignments = [
            each for each in ledger.assignments_on(job.host) if not is_finished(state, each)
        ]
        one_shots = [each for each in assignments if _is_running_one_shot(state, mover, each)]
        hints = {(move.service, move.index): (n, move.target) for n, move in enumerate(job.moves)}
        per_host = [
            each for each in assignments if ledger.service(each.service).instances == PER_HOST
        ]
        per_host = [
            each
            for each in per_host
            if not (ledger.service(each.service).held or each in one_shots)
        ]
        to_move = [assignment for assignment in assignments if assignment not in per_host]

        def order(assignment: Assignment) -> tuple[int, ...]:
            service = ledger.service(assignment.service)
            position = hints.get((assignment.service, assignment.index), (len(hints), ""))[0]
            return position, -service.priority, -service.memory, -service.cpu

        blocked = []
        with ledger.trial() as trial:
            trial.empty_hosts(ledger.table.only(job.host))
            for assignment in sorted(
                (each for each in to_move if each not in one_shots), key=order
            ):
                hint = hints.get((assignment.service, assignment.index), (0, ""))[1]
                if why := _move_off(state, mover, job, assignment, hint):
                    blocked.append(Obstacle(assignment.service, assignment.index, why.text))
            unmoved, is_copying = _move_idle_data(state, job) if job.move_data else ([], False)
        blocked += unmoved
        if not to_move:  # Per-host instances stop last, because the others may rely on them.
            for assignment in per_host:
                state.stop(assignment, _describe_move(job))
                if why := why_unreachable(state, assignment):
                    blocked.append(Obstacle(assignment.service, assignment.index, why.text))

        status, left = (
            state.jobs.status(job),
            len({(each.service, each.index) for each in assignments}),
        )
        total = max(status.total, left)
        waiting = len(blocked) + len(one_shots)
        is_idle = waiting >= max(len(to_move) + len(unmoved), 1) and not is_copying
        state.jobs.revise(job, idle=is_idle, message=_describe_wait(state, one_shots))
        state.jobs.revise(job, done=total - left, total=total, blocked=tuple(blocked[:MAX_LISTED]))
        is_empty = not (assignments or unmoved or is_copying)
        if is_empty and all(map(mover.is_move_done, job.moves)):
            moved = filter(
                None, (mover.slot(move.service, move.index).active for move in job.moves)
            )
            failures = [new for new in moved if has_failed(state, new)]
            notes = (describe_failure(state, ledger.service(new.service), new) for new in failures)
            state.jobs.close(
                job, "done", next((f"failing: {note}" for note in notes), ""), state.now
            )
        return blocked


def _describe_move(job: Job) -> str:
    return f"{job.host} is being drained"


def _move_idle_data(state: PlanState, job: Job) -> tuple[list[Obstacle], bool]:
    """Moves the data of stopped and scheduled services.

    Returns what should move but cannot, and whether any data is moving or waits for its turn.
    Data that is tied to the host, such as a bind mount, stays and does not keep the job open,
    because nothing there runs.
    """
    blocked, is_waiting = [], False
    for group in list(idle_groups(state, job.host)):
        why = begin_data_move(state, job, group, group.users[0], [""], _describe_move(job))
        if why and why.kind == "paced":
            is_waiting = True
        elif why and why.kind not in ("tied", "gated"):
            blocked.append(Obstacle(*group.users[0], f"{group} cannot move: {why}"))
    # Another job's move may be cancelled, and then leaves its data to this one.
    is_moving = any(each.source == job.host for each in state.ledger.volumes.transfers())
    return blocked, is_waiting or is_moving


def _is_running_one_shot(state: PlanState, mover: Mover, assignment: Assignment) -> bool:
    """Whether this is a one-shot instance that has begun its work, and so is left to finish."""
    service, phase = (
        state.ledger.service(assignment.service),
        state.snapshot.report(assignment).phase,
    )
    return (
        service.task.one_shot
        and assignment.goal == "run"
        and state.in_contact(assignment)
        # A run's task may start at any moment, and is never moved.
        and (service.run is not None or phase in ("starting", "running"))
        and not mover.slot(assignment.service, assignment.index).successor
    )


def _describe_wait(state: PlanState, one_shots: list[Assignment]) -> str:
    if not one_shots:
        return ""
    names = [f"{state.ledger.service(each.service).name}/{each.index}" for each in one_shots]
    return f"waiting for {format_list(names, 1)} to complete"


def _move_off(
    state: PlanState, mover: Mover, job: Job, assignment: Assignment, hint: str
) -> Reason | None:
    """Begins or follows the move of one assignment, and returns what blocks that move."""
    if assignment.goal == "standby":
        if state.ledger.service(assignment.service).held:
            return why_tied(state, assignment)
        return Reason("no_room", "no other host can take its standby")
    if not assignment.is_active or mover.is_moving_data(assignment.service, assignment.index):
        return why_unreachable(state, assignment)
    ledger, targets = state.ledger, [hint, ""] if hint else [""]
    if new := mover.slot(assignment.service, assignment.index).successor:
        if (failure := mover.find_failure(new)) and _avoid_failed_host(state, job, assignment, new):
            state.stop(new, "another host is to be tried")
            return None
        if mover.is_late(new):
            state.stop(new, "it was not ready within its deadline")
        else:
            mover.extend_deadline(new)
        return failure
    if avoided := state.jobs.status(job).shunned.get(assignment.service):
        with ledger.trial() as trial:
            trial.restrict(ledger.table.column(lambda host: host.name not in avoided) > 0)
            why = mover.begin(job, assignment, targets, _describe_move(job))
        if not why or why.kind == "paced":
            return None
    why = mover.begin(job, assignment, targets, _describe_move(job))
    return why if why and why.kind != "paced" else None


def _avoid_failed_host(state: PlanState, job: Job, old: Assignment, new: Assignment) -> bool:
    """Notes the failed successor's host as one to avoid, if another host can be tried instead.

    Returns whether it did so.
    """
    ledger, avoided = state.ledger, state.jobs.status(job).shunned
    hosts = tuple(sorted({*avoided.get(old.service, ()), new.host}))
    if len(hosts) >= _MAX_HOSTS_TRIED or not is_current(
        old, service := ledger.service(old.service)
    ):
        return False
    untried = ledger.table.column(lambda host: host.name not in hosts) > 0
    with ledger.trial() as trial:
        trial.remove([new])
        trial.restrict(untried)
        budget = Budget(state, service, slots_of(state, service).values())
        if isinstance(
            successor_for_move(state, service, old, budget, ignore_soft=job.ignore_soft), Reason
        ):
            return False
    state.jobs.revise(job, shunned=avoided | {old.service: hosts})
    return True
