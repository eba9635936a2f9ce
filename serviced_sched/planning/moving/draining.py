"""Emptying a host."""

from serviced_sched.model.assignment import Copy
from serviced_sched.model.job import Job, Obstacle
from serviced_sched.model.service import PER_HOST
from serviced_sched.planning.moving.budget import Budget, describe_failure, has_failed
from serviced_sched.planning.moving.mover import MAX_LISTED, Mover, reason_of
from serviced_sched.planning.moving.successors import for_move, why_tied
from serviced_sched.planning.slots import is_current, slots_of
from serviced_sched.planning.working import WorkingState

_HOSTS_TRIED = 3  # by a drain; a service that fails on as many is taken to be at fault itself


def drain(state: WorkingState, mover: Mover, job: Job) -> list[Obstacle]:
    """It stays open while anything is left, since room may yet appear."""
    ledger, host = state.ledger, state.snapshot.hosts.get(job.host)
    if not host or not host.cordon:
        state.jobs.close(job, "cancelled", f"{job.host} is no longer cordoned", state.now)
        return []
    copies = [copy for copy in ledger.copies_on(job.host) if not is_finished(state, copy)]
    working = [copy for copy in copies if _is_working(state, mover, copy)]
    hints = {(move.service, move.index): (n, move.target) for n, move in enumerate(job.moves)}
    resident = [copy for copy in copies if ledger.service(copy.service).instances == PER_HOST]
    resident = [c for c in resident if not (ledger.service(c.service).held or c in working)]
    visitors = [copy for copy in copies if copy not in resident]

    def order(copy: Copy) -> tuple[int, ...]:
        service = ledger.service(copy.service)
        position = hints.get((copy.service, copy.index), (len(hints), ""))[0]
        return position, -service.priority, -service.memory, -service.cpu

    blocked = []
    with ledger.emptying(ledger.table.only(job.host)):
        for copy in sorted((c for c in visitors if c not in working), key=order):
            hint = hints.get((copy.service, copy.index), (0, ""))[1]
            if why := _move_off(state, mover, job, copy, hint):
                blocked.append(Obstacle(copy.service, copy.index, why))
    for copy in resident if not visitors else ():  # last, as the others may rely on them
        state.stop(copy, reason_of(job))
        if not state.in_contact(copy):
            blocked.append(Obstacle(copy.service, copy.index, f"{job.host} does not answer"))

    status, left = state.jobs.status(job), len({(c.service, c.index) for c in copies})
    total = max(status.total, left)
    waiting = len(blocked) + len(working)
    state.jobs.revise(job, idle=waiting >= max(len(visitors), 1), message=_why_wait(state, working))
    state.jobs.revise(job, done=total - left, total=total, blocked=tuple(blocked[:MAX_LISTED]))
    if not copies and all(map(mover.has_arrived, job.moves)):
        moved = filter(None, (mover.slot(move.service, move.index).active for move in job.moves))
        failures = [new for new in moved if has_failed(state, new)]
        notes = (describe_failure(state, ledger.service(new.service), new) for new in failures)
        state.jobs.close(job, "done", next((f"failing: {note}" for note in notes), ""), state.now)
    return blocked


def is_finished(state: WorkingState, copy: Copy) -> bool:
    """It stays where it is with its log, because a move would do its work again."""
    report, task = state.snapshot.report(copy), state.ledger.service(copy.service).task
    has_ended = task.one_shot and (report.ready or report.has_ended)
    return copy.is_active and (has_ended or copy.completed or report.phase == "completed")


def _is_working(state: WorkingState, mover: Mover, copy: Copy) -> bool:
    """A one-shot that has begun is left to finish."""
    return (
        state.ledger.service(copy.service).task.one_shot
        and copy.goal == "run"
        and state.in_contact(copy)
        and state.snapshot.report(copy).phase in ("starting", "running")
        and not mover.slot(copy.service, copy.index).successor
    )


def _why_wait(state: WorkingState, working: list[Copy]) -> str:
    if not working:
        return ""
    first = f"{state.ledger.service(working[0].service).name}/{working[0].index}"
    others = f" and {len(working) - 1} more" if len(working) > 1 else ""
    return f"waiting for {first}{others} to complete"


def _move_off(state: WorkingState, mover: Mover, job: Job, copy: Copy, hint: str) -> str:
    """Returns what blocks it."""
    if copy.goal == "standby":
        is_held = state.ledger.service(copy.service).held
        return why_tied(state, copy) if is_held else "no other host can take its standby"
    if not copy.is_active:
        return "" if state.in_contact(copy) else f"{job.host} does not answer"
    ledger, targets = state.ledger, [hint, ""] if hint else [""]
    if new := mover.slot(copy.service, copy.index).successor:
        if (trouble := mover.trouble(new)) and _shun(state, job, copy, new):
            state.stop(new, "another host is to be tried")
            return ""
        if mover.is_late(new):
            state.stop(new, "it was not ready within its deadline")
        else:
            mover.excuse_absence(new)
        return trouble
    if shunned := state.jobs.status(job).shunned.get(copy.service):
        with ledger.within(ledger.table.column(lambda host: host.name not in shunned) > 0):
            hindrance = mover.begin(job, copy, targets)
        if not hindrance or hindrance.passes:
            return ""
    hindrance = mover.begin(job, copy, targets)
    return hindrance.reason if hindrance and not hindrance.passes else ""


def _shun(state: WorkingState, job: Job, old: Copy, new: Copy) -> bool:
    """Whether a failed successor is to give way to one on a host that has not been tried."""
    ledger, shunned = state.ledger, state.jobs.status(job).shunned
    hosts = tuple(sorted({*shunned.get(old.service, ()), new.host}))
    if len(hosts) >= _HOSTS_TRIED or not is_current(old, service := ledger.service(old.service)):
        return False
    untried = ledger.table.column(lambda host: host.name not in hosts) > 0
    with ledger.without([new]), ledger.within(untried):
        budget = Budget(state, service, slots_of(state, service).values())
        if isinstance(for_move(state, service, old, budget, ignore_soft=job.ignore_soft), str):
            return False
    state.jobs.revise(job, shunned=shunned | {old.service: hosts})
    return True
