"""The job that moves every instance off a host."""

from collections.abc import Collection

from serviced_sched.model.assignment import Assignment
from serviced_sched.model.job import Job, Obstacle
from serviced_sched.model.reasons import Reason
from serviced_sched.model.service import PER_HOST
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.model.units import format_list
from serviced_sched.planning.jobs.handler import JobHandler, build_locks
from serviced_sched.planning.queue.locks import Locks
from serviced_sched.planning.replace.budget import (
    Budget,
    describe_failure,
    has_failed,
)
from serviced_sched.planning.replace.moves import MAX_LISTED, Mover, is_finished
from serviced_sched.planning.replace.successors import (
    for_move,
    why_tied,
    why_unreachable,
)
from serviced_sched.planning.slots import is_current, slots_of
from serviced_sched.planning.state import PlanState

_MAX_HOSTS_TRIED = 3  # If a service fails on this many hosts, the fault is taken to be its own.


class DrainHandler(JobHandler):
    def locks(self, snapshot: Snapshot, job: Job, updating: Collection[str]) -> Locks:
        """Locks no target host, because a drain's moves are only suggestions."""
        services, status = {move.service for move in job.moves}, snapshot.status(job)
        if document := snapshot.host_assignments.get(job.host):
            services.update(assignment.service for assignment in document.assignments)
        # A drain that is wholly blocked releases its services, since an update may be the remedy.
        if status.state == "running":
            services = set() if status.idle else services.difference(updating)
        return build_locks(snapshot, job, (), services)

    def step(self, state: PlanState, mover: Mover, job: Job) -> list[Obstacle]:
        """The job stays open while any instance is left, since room may yet appear."""
        ledger, host = state.ledger, state.snapshot.hosts.get(job.host)
        if not host or not host.cordon:
            state.jobs.close(job, "cancelled", f"{job.host} is no longer cordoned", state.now)
            return []
        assignments = [
            assignment
            for assignment in ledger.assignments_on(job.host)
            if not is_finished(state, assignment)
        ]
        working = [
            assignment for assignment in assignments if _is_working(state, mover, assignment)
        ]
        hints = {(move.service, move.index): (n, move.target) for n, move in enumerate(job.moves)}
        resident = [
            assignment
            for assignment in assignments
            if ledger.service(assignment.service).instances == PER_HOST
        ]
        resident = [c for c in resident if not (ledger.service(c.service).held or c in working)]
        visitors = [assignment for assignment in assignments if assignment not in resident]

        def order(assignment: Assignment) -> tuple[int, ...]:
            service = ledger.service(assignment.service)
            position = hints.get((assignment.service, assignment.index), (len(hints), ""))[0]
            return position, -service.priority, -service.memory, -service.cpu

        blocked = []
        with ledger.trial() as trial:
            trial.empty_hosts(ledger.table.only(job.host))
            for assignment in sorted((c for c in visitors if c not in working), key=order):
                hint = hints.get((assignment.service, assignment.index), (0, ""))[1]
                if why := _move_off(state, mover, job, assignment, hint):
                    blocked.append(Obstacle(assignment.service, assignment.index, why.text))
        for assignment in resident if not visitors else ():  # last, as the others may rely on them
            state.stop(assignment, _describe_move(job))
            if why := why_unreachable(state, assignment):
                blocked.append(Obstacle(assignment.service, assignment.index, why.text))

        status, left = state.jobs.status(job), len({(c.service, c.index) for c in assignments})
        total = max(status.total, left)
        waiting = len(blocked) + len(working)
        state.jobs.revise(
            job, idle=waiting >= max(len(visitors), 1), message=_describe_wait(state, working)
        )
        state.jobs.revise(job, done=total - left, total=total, blocked=tuple(blocked[:MAX_LISTED]))
        if not assignments and all(map(mover.has_arrived, job.moves)):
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


def _is_working(state: PlanState, mover: Mover, assignment: Assignment) -> bool:
    """A one-shot that has begun is left to finish."""
    return (
        state.ledger.service(assignment.service).task.one_shot
        and assignment.goal == "run"
        and state.in_contact(assignment)
        and state.snapshot.report(assignment).phase in ("starting", "running")
        and not mover.slot(assignment.service, assignment.index).successor
    )


def _describe_wait(state: PlanState, working: list[Assignment]) -> str:
    if not working:
        return ""
    names = [f"{state.ledger.service(each.service).name}/{each.index}" for each in working]
    return f"waiting for {format_list(names, 1)} to complete"


def _move_off(
    state: PlanState, mover: Mover, job: Job, assignment: Assignment, hint: str
) -> Reason | None:
    """Begins or follows the move of one assignment, and returns what blocks that move."""
    if assignment.goal == "standby":
        if state.ledger.service(assignment.service).held:
            return why_tied(state, assignment)
        return Reason("no_room", "no other host can take its standby")
    if not assignment.is_active:
        return why_unreachable(state, assignment)
    ledger, targets = state.ledger, [hint, ""] if hint else [""]
    if new := mover.slot(assignment.service, assignment.index).successor:
        if (trouble := mover.trouble(new)) and _shun(state, job, assignment, new):
            state.stop(new, "another host is to be tried")
            return None
        if mover.is_late(new):
            state.stop(new, "it was not ready within its deadline")
        else:
            mover.excuse_absence(new)
        return trouble
    if shunned := state.jobs.status(job).shunned.get(assignment.service):
        with ledger.trial() as trial:
            trial.restrict(ledger.table.column(lambda host: host.name not in shunned) > 0)
            why = mover.begin(job, assignment, targets, _describe_move(job))
        if not why or why.kind == "paced":
            return None
    why = mover.begin(job, assignment, targets, _describe_move(job))
    return why if why and why.kind != "paced" else None


def _shun(state: PlanState, job: Job, old: Assignment, new: Assignment) -> bool:
    """Whether a failed successor is to give way to one on a host that has not been tried."""
    ledger, shunned = state.ledger, state.jobs.status(job).shunned
    hosts = tuple(sorted({*shunned.get(old.service, ()), new.host}))
    if len(hosts) >= _MAX_HOSTS_TRIED or not is_current(
        old, service := ledger.service(old.service)
    ):
        return False
    untried = ledger.table.column(lambda host: host.name not in hosts) > 0
    with ledger.trial() as trial:
        trial.remove([new])
        trial.restrict(untried)
        budget = Budget(state, service, slots_of(state, service).values())
        if isinstance(for_move(state, service, old, budget, ignore_soft=job.ignore_soft), Reason):
            return False
    state.jobs.revise(job, shunned=shunned | {old.service: hosts})
    return True
