"""Carrying out the jobs that move instances: a list of moves, or the emptying of a host."""

from typing import NamedTuple

from serviced_sched.model.assignment import Copy
from serviced_sched.model.job import Job, Move, Obstacle
from serviced_sched.model.service import PER_HOST
from serviced_sched.model.units import counted
from serviced_sched.planning.moving import replacing
from serviced_sched.planning.moving.budget import (
    Budget,
    describe_failure,
    has_failed,
    serves,
    serves_nobody,
)
from serviced_sched.planning.moving.successors import for_move, may_overlap, why_tied
from serviced_sched.planning.slots import Slot, is_current, slots_of
from serviced_sched.planning.working import WorkingState

_HOSTS_TRIED = 3  # by a drain; a service that fails on as many is taken to be at fault itself
_MAX_LISTED = 200  # obstacles or waivers in a status; a preview tells of them all


class Hindrance(NamedTuple):
    reason: str
    passes: bool = False  # by itself, with time


def carry_out(state: WorkingState) -> dict[str, list[Obstacle]]:
    """Returns what blocks each drain."""
    jobs = [job for job in state.jobs.running() if not job.is_update]
    mover, blocked = _Mover(state), {}
    for job in jobs:
        if job.kind == "drain":
            blocked[job.id] = _drain(state, mover, job)
        elif not job.needs_plan(state.jobs.status(job)):
            _follow_list(state, mover, job)
    return blocked


class _Mover:
    """For one step, so that all jobs draw on one budget for each service."""

    def __init__(self, state: WorkingState) -> None:
        self._state = state
        self._slots: dict[str, dict[int, Slot]] = {}
        self._budgets: dict[str, Budget] = {}

    def slot(self, key: str, index: int) -> Slot:
        if key not in self._slots:
            self._slots[key] = slots_of(self._state, self._state.ledger.service(key))
        return self._slots[key].get(index) or Slot(index)

    def begin(self, job: Job, old: Copy, targets: list[str]) -> Hindrance | None:
        """Tries the targets in turn. An empty one is any host."""
        state, slot = self._state, self.slot(old.service, old.index)
        if why := why_tied(state, old):
            return Hindrance(why)
        service = state.ledger.service(old.service)
        if old.service not in self._budgets:
            self._budgets[old.service] = Budget(state, service, self._slots[old.service].values())
        budget, urgent = self._budgets[old.service], serves_nobody(state, old)
        if budget.is_halted and not urgent and not is_current(old, service):
            failure = describe_failure(state, service, budget.failed[0])
            return Hindrance(f"its update is stalled ({failure}); mend it or roll it back")
        if state.jobs.is_updating(old.service):
            return Hindrance("its service is being updated")

        def turn(overlapping: bool) -> Hindrance | None:
            ahead = budget.in_the_way(overlapping=overlapping and is_current(old, service))
            if ahead is None or urgent:
                return None
            stuck = any(copy.index == ahead for copy in budget.failed)
            return Hindrance(replacing.after(service, ahead), not stuck)

        if waits := turn(may_overlap(service)):
            return waits
        for target in targets:
            found = for_move(state, service, old, budget, target, ignore_soft=job.ignore_soft)
            if not isinstance(found, str):
                break
        if isinstance(found, str):
            return Hindrance(
                found, bool(budget.down and not budget.failed) and not budget.may_stop(old)
            )
        if waits := turn(found.copy.goal == "overlap"):
            return waits
        if why := replacing.assign(state, budget, old, found, _reason(job), job.id):
            return Hindrance(why, True)
        slot.successor = found.copy
        waived = (f"{old.service}/{old.index}: {waiver}" for waiver in found.waivers)
        waivers = (*state.jobs.status(job).waivers, *waived)[:_MAX_LISTED]
        state.jobs.revise(job, progressed=state.now, waivers=waivers)
        return None

    def trouble(self, new: Copy) -> str:
        """What is wrong with a successor whose predecessor still runs."""
        state, service = self._state, self._state.ledger.service(new.service)
        if has_failed(state, new):
            return f"its successor failed: {describe_failure(state, service, new)}"
        if self.is_overdue(new.service, new.since):
            return f"its successor on {new.host} was not ready within its deadline"
        return ""

    def is_overdue(self, key: str, since: float) -> bool:
        policy = self._state.ledger.service(key).update_config
        return 0 < policy.deadline <= self._state.now - since - policy.monitor

    def has_arrived(self, move: Move) -> bool:
        """Once the old copy is gone: whether there is nothing left to wait for."""
        state, slot = self._state, self.slot(move.service, move.index)
        new = slot.occupant
        if not new or not state.in_contact(new) or new.goal == "pause":
            return True
        return serves(state, new) or has_failed(state, new)


def _reason(job: Job) -> str:
    if job.kind == "drain":
        return f"{job.host} is being drained"
    return f"to make room for {job.service}" if job.kind == "make-room" else f"{job.kind} requested"


def _follow_list(state: WorkingState, mover: _Mover, job: Job) -> None:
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
                if old and has_failed(state, old):
                    skipped[position] = mover.trouble(old)
                else:
                    done += mover.has_arrived(move)
                continue
        involved = {f"host {move.source}", f"host {move.target}", move.service}
        if old.goal == "stop":
            pass
        elif new := mover.slot(move.service, move.index).successor:
            if trouble := mover.trouble(new):
                skipped[position] = trouble
        elif not busy & involved and (hindrance := mover.begin(job, old, [move.target])):
            since = state.jobs.status(job).progressed or state.now
            waits = busy or (hindrance.passes and not mover.is_overdue(move.service, since))
            if not waits:
                skipped[position] = hindrance.reason
                continue
            message = message or f"{move.service}/{move.index}: {hindrance.reason}"
        busy |= involved
    progressed = state.now if done > status.done else state.jobs.status(job).progressed
    total = len(job.moves)
    state.jobs.revise(
        job, done=done, total=total, skipped=skipped, message=message, progressed=progressed
    )
    if skipped and (job.kind == "make-room" or done + len(skipped) == total):
        position, why = min(skipped.items())
        first = f"{job.moves[position].service}/{job.moves[position].index}: {why}"
        outcome = f"{counted(len(skipped), 'move')} of {total} not made; {first}"
        state.jobs.close(job, "failed", outcome, state.now)
    elif done == total:
        state.jobs.close(job, "done", "", state.now)


def _drain(state: WorkingState, mover: _Mover, job: Job) -> list[Obstacle]:
    """It stays open while anything is left, since room may yet appear."""
    ledger, host = state.ledger, state.snapshot.hosts.get(job.host)
    if not host or not host.cordon:
        state.jobs.close(job, "cancelled", f"{job.host} is no longer cordoned", state.now)
        return []
    copies = ledger.copies_on(job.host)
    hints = {(move.service, move.index): (n, move.target) for n, move in enumerate(job.moves)}
    resident = [copy for copy in copies if ledger.service(copy.service).instances == PER_HOST]
    resident = [copy for copy in resident if not ledger.service(copy.service).held]
    visitors = [copy for copy in copies if copy not in resident]

    def order(copy: Copy) -> tuple[int, ...]:
        service = ledger.service(copy.service)
        position = hints.get((copy.service, copy.index), (len(hints), ""))[0]
        return position, -service.priority, -service.memory, -service.cpu

    blocked = []
    with ledger.emptying(ledger.table.only(job.host)):
        for copy in sorted(visitors, key=order):
            hint = hints.get((copy.service, copy.index), (0, ""))[1]
            if why := _move_off(state, mover, job, copy, hint):
                blocked.append(Obstacle(copy.service, copy.index, why))
    for copy in resident if not visitors else ():  # last, as the others may rely on them
        state.stop(copy, _reason(job))
        if not state.in_contact(copy):
            blocked.append(Obstacle(copy.service, copy.index, f"{job.host} does not answer"))

    status, left = state.jobs.status(job), len({(c.service, c.index) for c in copies})
    total = max(status.total, left)
    state.jobs.revise(job, idle=bool(blocked) and len(blocked) >= len(visitors))
    state.jobs.revise(job, done=total - left, total=total, blocked=tuple(blocked[:_MAX_LISTED]))
    if not copies and all(map(mover.has_arrived, job.moves)):
        moved = filter(None, (mover.slot(move.service, move.index).active for move in job.moves))
        failures = [new for new in moved if has_failed(state, new)]
        notes = (describe_failure(state, ledger.service(new.service), new) for new in failures)
        state.jobs.close(job, "done", next((f"failing: {note}" for note in notes), ""), state.now)
    return blocked


def _move_off(state: WorkingState, mover: _Mover, job: Job, copy: Copy, hint: str) -> str:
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
        if mover.is_overdue(new.service, new.since):
            state.stop(new, "it was not ready within its deadline")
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
