"""Frees the room of a service's completed instances.

Such an instance keeps its assignment, which is the record of its completion, and its container,
which holds its log. The assignment is marked as freed for as long as it counts as completed. That
can end, because `up` starts everything again after it was stopped.
"""

from operator import attrgetter

from serviced_sched.model.assignment import Assignment
from serviced_sched.model.report import HostReport
from serviced_sched.model.service import Service
from serviced_sched.planning.state import PlanState

_PHASE = attrgetter("phase")
_NONE = frozenset[int]()


def free_completed(state: PlanState, service: Service) -> None:
    if service.run or not (service.completes or service.task.one_shot):
        return
    for assignment in state.ledger.assignments_of(service.key):
        if _is_mismarked(state, assignment):
            state.free(assignment, is_freed=not assignment.is_freed)


def has_unfreed_room(state: PlanState, service: Service) -> bool:
    """Whether `free_completed` would change anything."""
    assignments = state.ledger.unordered_assignments(service.key)
    return any(_is_mismarked(state, each) for each in assignments)


def changed_completions(before: HostReport | None, after: HostReport) -> frozenset[int]:
    """Returns the serials of the instances that have completed, or no longer have."""
    return _completed(before) ^ _completed(after)


def _completed(report: HostReport | None) -> frozenset[int]:
    if not report or "completed" not in map(_PHASE, report.assignments.values()):
        return _NONE  # The leader asks this of every report, and most have no such instance.
    return frozenset(n for n, each in report.assignments.items() if each.phase == "completed")


def _is_mismarked(state: PlanState, assignment: Assignment) -> bool:
    # One that is being stopped stays as it is until it is forgotten.
    return assignment.is_active and assignment.is_freed != state.snapshot.is_completed(assignment)
