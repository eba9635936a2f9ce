"""Beginning one move for a job, and telling how it fares.

Emptying a host.

Carrying out the jobs that move instances.
"""

from msgspec.structs import replace

from serviced_sched.model.assignment import Assignment
from serviced_sched.model.job import Job, Move, Obstacle
from serviced_sched.model.reasons import Reason
from serviced_sched.model.service import PER_HOST
from serviced_sched.model.units import counted
from serviced_sched.planning.replace import steps
from serviced_sched.planning.replace.budget import (
    Budget,
    describe_failure,
    has_failed,
    serves,
    serves_nobody,
)
from serviced_sched.planning.replace.successors import (
    for_move,
    may_overlap,
    why_tied,
    why_unreachable,
)
from serviced_sched.planning.slots import Slot, is_current, slots_of
from serviced_sched.planning.state import PlanState

MAX_LISTED = 200  # obstacles or waivers in a status; a preview tells of them all


class Mover:
    """For one step, so that all jobs draw on one budget for each service."""

    def __init__(self, state: PlanState) -> None:
        self._state = state
        self._slots: dict[str, dict[int, Slot]] = {}
        self._budgets: dict[str, Budget] = {}

    def slot(self, key: str, index: int) -> Slot:
        if key not in self._slots:
            self._slots[key] = slots_of(self._state, self._state.ledger.service(key))
        return self._slots[key].get(index) or Slot(index)

    def begin(self, job: Job, old: Assignment, targets: list[str]) -> Reason | None:
        """Tries the targets in turn. An empty one is any host."""
        state, slot = self._state, self.slot(old.service, old.index)
        if why := why_tied(state, old):
            return why
        service = state.ledger.service(old.service)
        if old.service not in self._budgets:
            self._budgets[old.service] = Budget(state, service, self._slots[old.service].values())
        budget, urgent = self._budgets[old.service], serves_nobody(state, old)
        if budget.is_halted and not urgent and not is_current(old, service):
            failure = describe_failure(state, service, budget.failed[0])
            return Reason("failed", f"its update is stalled ({failure}); mend it or roll it back")
        if state.jobs.is_updating(old.service):
            return Reason("gated", "its service is being updated")

        def turn(overlapping: bool) -> Reason | None:
            ahead = budget.in_the_way(overlapping=overlapping and is_current(old, service))
            if ahead is None or urgent:
                return None
            return steps.why_after(state, service, budget, ahead)

        if waits := turn(may_overlap(state, service)):
            return waits
        for target in targets:
            found = for_move(state, service, old, budget, target, ignore_soft=job.ignore_soft)
            if not isinstance(found, Reason):
                break
        if isinstance(found, Reason):
            # It may be able to stop first, once the instances that are down have come back.
            will_pass = budget.down and not budget.failed and not budget.may_stop(old)
            return Reason("paced", found.text) if will_pass else found
        if waits := turn(found.assignment.goal == "overlap"):
            return waits
        if why := steps.assign(state, budget, old, found, reason_of(job), job.id):
            return why
        slot.successor = found.assignment
        waived = (f"{old.service}/{old.index}: {waiver}" for waiver in found.waivers)
        waivers = (*state.jobs.status(job).waivers, *waived)[:MAX_LISTED]
        state.jobs.revise(job, progressed=state.now, waivers=waivers)
        return None

    def trouble(self, new: Assignment) -> Reason | None:
        """What is wrong with a successor whose predecessor still runs."""
        state, service = self._state, self._state.ledger.service(new.service)
        if has_failed(state, new):
            return Reason(
                "failed", f"its successor failed: {describe_failure(state, service, new)}"
            )
        if self.is_late(new):
            return Reason(
                "failed", f"its successor on {new.host} was not ready within its deadline"
            )
        return None

    def excuse_absence(self, new: Assignment) -> None:
        """Keep its deadline from passing while its host is away. Seldom, as each is a write."""
        state = self._state
        deadline = state.ledger.service(new.service).update_config.deadline
        if state.in_grace(new.host) and state.now - new.since >= deadline / 2 > 0:
            state.amend(renewed := replace(new, since=int(state.now)))
            self.slot(new.service, new.index).successor = renewed

    def is_late(self, new: Assignment) -> bool:
        """One on an absent host may have been ready for long."""
        return self._state.in_contact(new) and self.is_overdue(new.service, new.since)

    def is_overdue(self, key: str, since: float) -> bool:
        policy = self._state.ledger.service(key).update_config
        since = max(since, self._state.snapshot.watched_since)
        return 0 < policy.deadline <= self._state.now - since - policy.monitor

    def has_arrived(self, move: Move) -> bool:
        """Once the old copy is gone: whether there is nothing left to wait for."""
        state, slot = self._state, self.slot(move.service, move.index)
        new = slot.occupant
        if not new or not state.in_contact(new) or new.goal == "pause":
            return True
        is_one_shot = state.ledger.service(move.service).task.one_shot
        if is_one_shot and state.snapshot.report(new).has_started:  # it may run for hours
            return True
        return serves(state, new) or has_failed(state, new)


def reason_of(job: Job) -> str:
    if job.kind == "drain":
        return f"{job.host} is being drained"
    return f"to make room for {job.service}" if job.kind == "make-room" else f"{job.kind} requested"


_HOSTS_TRIED = 3  # by a drain; a service that fails on as many is taken to be at fault itself


def drain(state: PlanState, mover: Mover, job: Job) -> list[Obstacle]:
    """It stays open while anything is left, since room may yet appear."""
    ledger, host = state.ledger, state.snapshot.hosts.get(job.host)
    if not host or not host.cordon:
        state.jobs.close(job, "cancelled", f"{job.host} is no longer cordoned", state.now)
        return []
    assignments = [
        assignment
        for assignment in ledger.assignments_on(job.host)
        if not is_finished(state, assignment)
    ]
    working = [assignment for assignment in assignments if _is_working(state, mover, assignment)]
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
    with ledger.emptying(ledger.table.only(job.host)):
        for assignment in sorted((c for c in visitors if c not in working), key=order):
            hint = hints.get((assignment.service, assignment.index), (0, ""))[1]
            if why := _move_off(state, mover, job, assignment, hint):
                blocked.append(Obstacle(assignment.service, assignment.index, why.text))
    for assignment in resident if not visitors else ():  # last, as the others may rely on them
        state.stop(assignment, reason_of(job))
        if why := why_unreachable(state, assignment):
            blocked.append(Obstacle(assignment.service, assignment.index, why.text))

    status, left = state.jobs.status(job), len({(c.service, c.index) for c in assignments})
    total = max(status.total, left)
    waiting = len(blocked) + len(working)
    state.jobs.revise(job, idle=waiting >= max(len(visitors), 1), message=_why_wait(state, working))
    state.jobs.revise(job, done=total - left, total=total, blocked=tuple(blocked[:MAX_LISTED]))
    if not assignments and all(map(mover.has_arrived, job.moves)):
        moved = filter(None, (mover.slot(move.service, move.index).active for move in job.moves))
        failures = [new for new in moved if has_failed(state, new)]
        notes = (describe_failure(state, ledger.service(new.service), new) for new in failures)
        state.jobs.close(job, "done", next((f"failing: {note}" for note in notes), ""), state.now)
    return blocked


def is_finished(state: PlanState, assignment: Assignment) -> bool:
    """It stays where it is with its log, because a move would do its work again."""
    report, task = state.snapshot.report(assignment), state.ledger.service(assignment.service).task
    has_ended = task.one_shot and (report.ready or report.has_ended)
    return assignment.is_active and (
        has_ended or assignment.completed or report.phase == "completed"
    )


def _is_working(state: PlanState, mover: Mover, assignment: Assignment) -> bool:
    """A one-shot that has begun is left to finish."""
    return (
        state.ledger.service(assignment.service).task.one_shot
        and assignment.goal == "run"
        and state.in_contact(assignment)
        and state.snapshot.report(assignment).phase in ("starting", "running")
        and not mover.slot(assignment.service, assignment.index).successor
    )


def _why_wait(state: PlanState, working: list[Assignment]) -> str:
    if not working:
        return ""
    first = f"{state.ledger.service(working[0].service).name}/{working[0].index}"
    others = f" and {len(working) - 1} more" if len(working) > 1 else ""
    return f"waiting for {first}{others} to complete"


def _move_off(
    state: PlanState, mover: Mover, job: Job, assignment: Assignment, hint: str
) -> Reason | None:
    """Returns what blocks it."""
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
        with ledger.within(ledger.table.column(lambda host: host.name not in shunned) > 0):
            why = mover.begin(job, assignment, targets)
        if not why or why.kind == "paced":
            return None
    why = mover.begin(job, assignment, targets)
    return why if why and why.kind != "paced" else None


def _shun(state: PlanState, job: Job, old: Assignment, new: Assignment) -> bool:
    """Whether a failed successor is to give way to one on a host that has not been tried."""
    ledger, shunned = state.ledger, state.jobs.status(job).shunned
    hosts = tuple(sorted({*shunned.get(old.service, ()), new.host}))
    if len(hosts) >= _HOSTS_TRIED or not is_current(old, service := ledger.service(old.service)):
        return False
    untried = ledger.table.column(lambda host: host.name not in hosts) > 0
    with ledger.without([new]), ledger.within(untried):
        budget = Budget(state, service, slots_of(state, service).values())
        if isinstance(for_move(state, service, old, budget, ignore_soft=job.ignore_soft), Reason):
            return False
    state.jobs.revise(job, shunned=shunned | {old.service: hosts})
    return True


def carry_out(state: PlanState) -> dict[str, list[Obstacle]]:
    """Returns what blocks each drain."""
    jobs = [job for job in state.jobs.running() if not job.is_update]
    mover, blocked = Mover(state), {}
    for job in jobs:
        if job.kind == "drain":
            blocked[job.id] = drain(state, mover, job)
        elif not job.needs_plan(state.jobs.status(job)):
            _follow_list(state, mover, job)
    return blocked


def _follow_list(state: PlanState, mover: Mover, job: Job) -> None:
    """A move waits for the earlier ones that share a host or a service with it."""
    status = state.jobs.status(job)
    skipped, done, message = dict(status.skipped), 0, ""
    busy: set[str] = set()
    for position, move in enumerate(job.moves):
        if position in skipped:
            continue
        old = state.ledger.copy(move.source, move.serial)
        if not old or (old.goal == "stop" and not state.in_contact(old)):
            # An update or a repair may have replaced it first, and somewhere else than was asked.
            old = mover.slot(move.service, move.index).active if job.kind == "reschedule" else None
            if not old or (old.host != move.source and move.target in ("", old.host)):
                if old and has_failed(state, old) and (trouble := mover.trouble(old)):
                    skipped[position] = trouble.text
                else:
                    done += mover.has_arrived(move)
                continue
        involved = {f"host {move.source}", f"host {move.target}", move.service}
        if old.goal == "stop":
            pass
        elif new := mover.slot(move.service, move.index).successor:
            if trouble := mover.trouble(new):
                skipped[position] = trouble.text
            else:
                mover.excuse_absence(new)
        elif not busy & involved and (why := mover.begin(job, old, [move.target])):
            since = state.jobs.status(job).progressed or state.now
            # One skip ends a make-room job, which would stop the successors that it has begun.
            is_blip = job.kind == "make-room" and any(
                map(state.in_grace, (move.source, move.target))
            )
            passes = why.kind == "paced" or is_blip
            waits = busy or (passes and not mover.is_overdue(move.service, since))
            if not waits:
                skipped[position] = why.text
                continue
            message = message or f"{move.service}/{move.index}: {why.text}"
        busy |= involved
    progressed = state.now if done > status.done else state.jobs.status(job).progressed
    total = len(job.moves)
    state.jobs.revise(
        job, done=done, total=total, skipped=skipped, message=message, progressed=progressed
    )
    if skipped and (job.kind == "make-room" or done + len(skipped) == total):
        position, text = min(skipped.items())
        first = f"{job.moves[position].service}/{job.moves[position].index}: {text}"
        outcome = f"{counted(len(skipped), 'move')} of {total} not made; {first}"
        state.jobs.close(job, "failed", outcome, state.now)
    elif done == total:
        state.jobs.close(job, "done", "", state.now)
