"""Chooses the version that a new instance runs while its service's update cannot go on."""

from msgspec.structs import replace

from serviced_sched.model.job import Job
from serviced_sched.model.service import Service
from serviced_sched.planning.state import PlanState


def version_to_start(state: PlanState, service: Service) -> Service:
    """Returns the service, but with the last rolled-out task if its update cannot go on.

    The task includes the ports, devices and volumes, so a new instance claims those of that
    version.
    """
    job = _find_blocked_update(state, service)
    if not job or job.previous == service.revision:
        return service
    if not (earlier := state.snapshot.version_with(service, job.previous)):
        return service
    return with_task_of(service, earlier)


def with_task_of(service: Service, earlier: Service) -> Service:
    return replace(
        service, task=earlier.task, revision=earlier.revision, reported_build=earlier.reported_build
    )


def _find_blocked_update(state: PlanState, service: Service) -> Job | None:
    """Returns the service's update if it is queued, paused, stalled, cancelled or rejected."""
    if job := state.jobs.update_of(service.key):
        status = state.jobs.status(job)
        if status.state == "waiting":
            # It may wait for a drain that is stuck because the old version never becomes ready.
            old = (
                each
                for each in state.ledger.unordered_assignments(service.key)
                if each.revision == job.previous
            )
            return (
                job if any(state.snapshot.report(assignment).ready for assignment in old) else None
            )
        return None if status.state == "running" and not status.stalled else job
    if not (job := state.jobs.blocking_update(service)):
        return None
    assignments = [
        each for each in state.ledger.unordered_assignments(service.key) if each.is_active
    ]
    has_finished = assignments and all(
        each.revision == service.revision and state.snapshot.report(each).ready
        for each in assignments
    )
    return None if has_finished else job
