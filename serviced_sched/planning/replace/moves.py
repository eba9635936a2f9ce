"""Begins one move for a job, and reports how that move is going."""

from msgspec.structs import replace

from serviced_sched.model.assignment import Assignment
from serviced_sched.model.job import Job, Move
from serviced_sched.model.reasons import Reason
from serviced_sched.planning.replace import steps
from serviced_sched.planning.replace.budget import (
    Budget,
    describe_failure,
    has_failed,
    is_out_of_service,
    is_serving,
)
from serviced_sched.planning.replace.successors import (
    may_overlap,
    successor_for_move,
    why_tied,
)
from serviced_sched.planning.slots import Slot, is_current, slots_of
from serviced_sched.planning.state import PlanState

# A job's status lists at most this many obstacles or waivers. A preview lists them all.
MAX_LISTED = 200


class Mover:
    """Makes the moves of all jobs in one planning step, so they share each service's budget."""

    def __init__(self, state: PlanState) -> None:
        self._state = state
        self._slots: dict[str, dict[int, Slot]] = {}
        self._budgets: dict[str, Budget] = {}

    def slot(self, key: str, index: int) -> Slot:
        if key not in self._slots:
            self._slots[key] = slots_of(self._state, self._state.ledger.service(key))
        return self._slots[key].get(index) or Slot(index)

    def begin(self, job: Job, old: Assignment, targets: list[str], purpose: str) -> Reason | None:
        """Assigns a successor, or returns why it cannot. `purpose` is shown with the action.

        The targets are tried in turn, and an empty target means any host.
        """
        state, slot = self._state, self.slot(old.service, old.index)
        if why := why_tied(state, old):
            return why
        service = state.ledger.service(old.service)
        if old.service not in self._budgets:
            self._budgets[old.service] = Budget(state, service, self._slots[old.service].values())
        budget, urgent = self._budgets[old.service], is_out_of_service(state, old)
        if budget.is_halted and not urgent and not is_current(old, service):
            failure = describe_failure(state, service, budget.failed[0])
            return Reason("failed", f"its update is stalled ({failure}); fix it or roll it back")
        if state.jobs.is_updating(old.service):
            return Reason("gated", "its service is being updated")

        def why_wait(overlapping: bool) -> Reason | None:
            ahead = budget.find_blocking_slot(overlapping=overlapping and is_current(old, service))
            if ahead is None or urgent:
                return None
            return steps.why_waiting_for_slot(state, service, budget, ahead)

        if waits := why_wait(may_overlap(state, service)):
            return waits
        for target in targets:
            found = successor_for_move(
                state, service, old, budget, target, ignore_soft=job.ignore_soft
            )
            if not isinstance(found, Reason):
                break
        if isinstance(found, Reason):
            # It may be able to stop first, once the instances that are down have come back.
            is_temporary = budget.down and not budget.failed and not budget.may_stop(old)
            return Reason("paced", found.text) if is_temporary else found
        if waits := why_wait(found.assignment.goal == "overlap"):
            return waits
        if why := steps.assign_successor(state, budget, old, found, purpose, job.id):
            return why
        slot.successor = found.assignment
        waived = (f"{old.service}/{old.index}: {waiver}" for waiver in found.waivers)
        waivers = (*state.jobs.status(job).waivers, *waived)[:MAX_LISTED]
        state.jobs.revise(job, progressed=state.now, waivers=waivers)
        return None

    def find_failure(self, new: Assignment) -> Reason | None:
        """Returns what is wrong with a successor whose predecessor still runs, or None."""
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

    def extend_deadline(self, new: Assignment) -> None:
        """Extends the successor's deadline while its host is in its grace period.

        This waits until half of the deadline has passed, because each extension is a store write.
        """
        state = self._state
        deadline = state.ledger.service(new.service).update_config.deadline
        if state.in_grace(new.host) and state.now - new.since >= deadline / 2 > 0:
            state.amend(renewed := replace(new, since=int(state.now)))
            self.slot(new.service, new.index).successor = renewed

    def is_late(self, new: Assignment) -> bool:
        """Whether the successor has missed its deadline.

        A successor on an absent host is not late, because it may have been ready for a long time.
        """
        return self._state.in_contact(new) and self.is_overdue(new.service, new.since)

    def is_overdue(self, key: str, since: float) -> bool:
        policy = self._state.ledger.service(key).update_config
        since = max(since, self._state.snapshot.watched_since)
        return 0 < policy.deadline <= self._state.now - since - policy.monitor

    def is_move_done(self, move: Move) -> bool:
        """Whether a move whose old assignment is gone has nothing left to wait for."""
        state, slot = self._state, self.slot(move.service, move.index)
        new = slot.occupant
        if not new or not state.in_contact(new) or new.goal == "pause":
            return True
        is_one_shot = state.ledger.service(move.service).task.one_shot
        if is_one_shot and state.snapshot.report(new).has_started:  # It may run for hours.
            return True
        return is_serving(state, new) or has_failed(state, new)


def is_finished(state: PlanState, assignment: Assignment) -> bool:
    """Whether the instance has finished its work, and so is not to be moved.

    It stays on its host with its log, because a move would repeat its work.
    """
    report, task = state.snapshot.report(assignment), state.ledger.service(assignment.service).task
    has_ended = task.one_shot and (report.ready or report.has_ended)
    return assignment.is_active and (
        has_ended or assignment.completed or report.phase == "completed"
    )
