"""The leader's part in supervision: decisions that a worker cannot take from its own host alone."""

from math import inf

from msgspec.structs import replace

from serviced_sched.model.assignment import Copy
from serviced_sched.model.report import CopyReport
from serviced_sched.model.service import Service
from serviced_sched.model.supervision import Permit
from serviced_sched.model.update import DEFAULT_UPDATE
from serviced_sched.planning.gates import Gates
from serviced_sched.planning.working import WorkingState


def pass_on_settings(state: WorkingState, service: Service) -> None:
    """A copy of an older revision keeps its own settings, which were written for its image."""
    for copy in state.ledger.copies_of(service.key):
        if copy.revision == service.revision and copy.supervision != service.supervision:
            state.amend(replace(copy, supervision=service.supervision))


def grant_permits(state: WorkingState, gates: Gates, service: Service) -> None:
    for copy in state.ledger.copies_of(service.key):
        if copy.permit and _has_expired(state, service, copy, copy.permit):
            state.amend(replace(copy, permit=None))
    copies = [copy for copy in state.ledger.copies_of(service.key) if copy.goal == "run"]
    restarting = sum(is_restarting(copy) for copy in copies)
    batch = service.update_config.parallelism or inf
    for copy in copies:
        report = state.snapshot.report(copy)
        if copy.permit or not (report.needs_leader and state.in_contact(copy)):
            continue
        if report.waiting_since is not None:
            if service.depends_on and gates.may_start_again(service, copy):
                state.amend(replace(copy, permit=Permit("start", report.waiting_since, state.now)))
        elif is_to_be_restarted(service, report) and restarting < batch:
            restarting += 1
            state.amend(replace(copy, permit=Permit("restart", report.started_at or 0, state.now)))


def awaits_leader(service: Service, report: CopyReport) -> bool:
    is_waiting = report.waiting_since is not None
    return bool(report.false_starts) or is_waiting or is_to_be_restarted(service, report)


def is_restarting(copy: Copy) -> bool:
    return copy.permit is not None and copy.permit.kind == "restart"


def is_to_be_restarted(service: Service, report: CopyReport) -> bool:
    """An instance is never stopped unless its restart policy will start it again."""
    policy = service.task.restart_policy
    return (
        report.turned_unhealthy
        and report.health == "unhealthy"
        and service.restart_unhealthy
        and policy.condition != "none"
        and not 0 < policy.max_attempts <= report.failures
    )


def _has_expired(state: WorkingState, service: Service, copy: Copy, permit: Permit) -> bool:
    report = state.snapshot.report(copy)
    if permit.kind == "start":
        return report.waiting_since != permit.request
    # An instance that never recovers must not keep the others from their turn.
    patience = service.update_config.deadline or DEFAULT_UPDATE.deadline
    is_next_run = report.started_at != permit.request
    asks_again = report.waiting_since is not None or (is_next_run and report.turned_unhealthy)
    return report.ready or asks_again or not 0 <= state.now - permit.granted < patience
