"""Permits a worker to restart an unhealthy instance, or to start one after a reboot.

A worker cannot decide either alone, because both depend on instances on other hosts. This module
also keeps the supervision settings in the assignments up to date.
"""

from math import inf

from msgspec.structs import replace

from serviced_sched.model.assignment import Assignment
from serviced_sched.model.report import AssignmentReport
from serviced_sched.model.service import DEFAULT_UPDATE, Service
from serviced_sched.model.supervision import Permit
from serviced_sched.planning.start_order import Gates
from serviced_sched.planning.state import PlanState


def update_supervision(state: PlanState, service: Service) -> None:
    """Writes the service's supervision settings into the assignments of its current revision.

    An assignment of an older revision keeps its settings, which were written for its image.
    """
    for assignment in state.ledger.assignments_of(service.key):
        if (
            assignment.revision == service.revision
            and assignment.supervision != service.supervision
        ):
            state.amend(replace(assignment, supervision=service.supervision))


def grant_permits(state: PlanState, gates: Gates, service: Service) -> None:
    for assignment in state.ledger.assignments_of(service.key):
        if assignment.permit and _has_expired(state, service, assignment, assignment.permit):
            state.amend(replace(assignment, permit=None))
    assignments = [each for each in state.ledger.assignments_of(service.key) if each.goal == "run"]
    restarting = sum(is_restarting(assignment) for assignment in assignments)
    batch = service.update_config.parallelism or inf
    for assignment in assignments:
        report = state.snapshot.report(assignment)
        if assignment.permit or not (report.needs_leader and state.in_contact(assignment)):
            continue
        if report.waiting_since is not None:
            if service.depends_on and gates.may_start_again(service, assignment):
                state.amend(
                    replace(assignment, permit=Permit("start", report.waiting_since, state.now))
                )
        elif is_to_be_restarted(service, report) and restarting < batch:
            restarting += 1
            state.amend(
                replace(assignment, permit=Permit("restart", report.started_at or 0, state.now))
            )


def awaits_leader(service: Service, report: AssignmentReport) -> bool:
    is_waiting = report.waiting_since is not None
    return bool(report.false_starts) or is_waiting or is_to_be_restarted(service, report)


def is_restarting(assignment: Assignment) -> bool:
    return assignment.permit is not None and assignment.permit.kind == "restart"


def is_to_be_restarted(service: Service, report: AssignmentReport) -> bool:
    """Whether the instance has turned unhealthy and is to be restarted for that.

    An instance is never stopped unless its restart policy will start it again.
    """
    policy = service.task.restart_policy
    return (
        report.turned_unhealthy
        and report.health == "unhealthy"
        and service.restart_unhealthy
        and policy.condition != "none"
        and not 0 < policy.max_attempts <= report.failures
    )


def _has_expired(
    state: PlanState, service: Service, assignment: Assignment, permit: Permit
) -> bool:
    report = state.snapshot.report(assignment)
    if permit.kind == "start":
        return report.waiting_since != permit.request
    # The permit times out, so that an instance that never recovers cannot block the others.
    timeout = service.update_config.deadline or DEFAULT_UPDATE.deadline
    is_next_run = report.started_at != permit.request
    asks_again = report.waiting_since is not None or (is_next_run and report.turned_unhealthy)
    return report.ready or asks_again or not 0 <= state.now - permit.granted < timeout
