"""Beginning one move for a job, and telling how it fares."""

from typing import NamedTuple

from msgspec.structs import replace

from serviced_sched.model.assignment import Copy
from serviced_sched.model.job import Job, Move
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

MAX_LISTED = 200  # obstacles or waivers in a status; a preview tells of them all


class Hindrance(NamedTuple):
    reason: str
    passes: bool = False  # by itself, with time


class Mover:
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
            return Hindrance(replacing.after(state, service, ahead), not stuck)

        if waits := turn(may_overlap(state, service)):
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
        if why := replacing.assign(state, budget, old, found, reason_of(job), job.id):
            return Hindrance(why, True)
        slot.successor = found.copy
        waived = (f"{old.service}/{old.index}: {waiver}" for waiver in found.waivers)
        waivers = (*state.jobs.status(job).waivers, *waived)[:MAX_LISTED]
        state.jobs.revise(job, progressed=state.now, waivers=waivers)
        return None

    def trouble(self, new: Copy) -> str:
        """What is wrong with a successor whose predecessor still runs."""
        state, service = self._state, self._state.ledger.service(new.service)
        if has_failed(state, new):
            return f"its successor failed: {describe_failure(state, service, new)}"
        if self.is_late(new):
            return f"its successor on {new.host} was not ready within its deadline"
        return ""

    def excuse_absence(self, new: Copy) -> None:
        """Keep its deadline from passing while its host is away. Seldom, as each is a write."""
        state = self._state
        deadline = state.ledger.service(new.service).update_config.deadline
        if state.in_grace(new.host) and state.now - new.since >= deadline / 2 > 0:
            state.amend(renewed := replace(new, since=int(state.now)))
            self.slot(new.service, new.index).successor = renewed

    def is_late(self, new: Copy) -> bool:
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
