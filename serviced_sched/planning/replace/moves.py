"""Begins one move for a job, and reports how that move is going."""

from msgspec.structs import replace

from serviced_sched.model.assignment import Assignment
from serviced_sched.model.job import Job, Move
from serviced_sched.model.reasons import Reason
from serviced_sched.planning.data_moves.groups import group_to_move
from serviced_sched.planning.data_moves.steps import begin_data_move
from serviced_sched.planning.replace import steps
from serviced_sched.planning.replace.budget import (
    Budget,
    describe_failure,
    has_failed,
    is_out_of_service,
    is_overdue,
    is_serving,
)
from serviced_sched.planning.replace.successors import (
    may_overlap,
    successor_for_move,
    why_tied,
)
from serviced_sched.planning.slots import Slot, is_current, slots_of
from serviced_sched.planning.state import PlanState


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
        if job.move_data and (group := group_to_move(state, old)):
            why = begin_data_move(state, job, group, (old.service, old.index), targets, purpose)
            for key, _ in () if why else group.users:  # Their slots have changed.
                self._slots.pop(key, None)
                self._budgets.pop(key, None)
            return why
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
        state.jobs.add_waivers(job, old, found.waivers)
        state.jobs.revise(job, progressed=state.now)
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
        return self._state.in_contact(new) and is_overdue(self._state, new.service, new.since)

    def is_moving_data(self, key: str, index: int) -> bool:
        """Whether the slot's data is on its way, so that `data_moves` takes its next steps."""
        return self._state.ledger.volumes.transfer_of(key, index) is not None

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
