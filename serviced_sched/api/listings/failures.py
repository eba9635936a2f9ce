"""Why waiting for a service to settle is of no use until an operator acts."""

from collections.abc import Iterable

from serviced_sched.api.listings.instance_rows import Instance, instances_of
from serviced_sched.api.listings.survey import Standing, Survey
from serviced_sched.model.job import Job
from serviced_sched.model.service import Service
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.planning.moving.rollouts import way_back
from serviced_sched.planning.permits import is_to_be_restarted
from serviced_sched.planning.queue.book import JobBook

# The back-off makes this about 15 s, which lets an app outlast a database that is starting.
_FAILURES_IN_A_ROW = 5


def failure_of(survey: Survey, jobs: JobBook, service: Service, instances: list[Instance]) -> str:
    """Empty if the service may yet settle by itself."""
    if service.state != "running":
        return ""
    job = update_of(jobs, service)
    if own := _own_failure(survey.snapshot, service, job, instances):
        return own
    if not any(each.outdated or each.state == "pending" for each in instances):
        return ""
    for other in filter(None, map(survey.snapshot.services.get, service.dependencies)):
        if other.task.one_shot and other.cause and job and job.kind == "rollout":
            if other.name not in service.start_only:
                return f"{other.name} was rolled back: {other.cause}"
        elif why := _blocking_failure(survey, jobs, service, other):
            return f"waiting for {other.name}, which has failed: {why}"
    return ""


def update_of(jobs: JobBook, service: Service) -> Job | None:
    """The leader is about to close any other, whose fate says nothing of this version."""
    own = jobs.updates_of(service.key)
    return next((job for job in own if job.aims_at(service) and not job.cancelled), None)


def _blocking_failure(survey: Survey, jobs: JobBook, service: Service, other: Service) -> str:
    instances = list(
        instances_of(survey, other.key, Standing(), survey.roster.of(other.key).copies)
    )
    if other.name in service.start_only:
        is_met = any(each.report.has_started for each in instances)
    else:
        is_met = not other.task.one_shot and any(each.ready for each in instances)
    job = update_of(jobs, other)
    if is_met and not (job and other.name in service.restarts_with):
        return ""
    return _own_failure(survey.snapshot, other, job, instances)


def _own_failure(
    snapshot: Snapshot, service: Service, job: Job | None, instances: Iterable[Instance]
) -> str:
    if job:  # its own policy says what a failed instance means
        return _stall(snapshot, service, job)
    for each in instances:
        if not each.outdated and _has_failed(service, each):
            return f"{service.name}/{each.slot}: {each.reason}"
    return ""


def _stall(snapshot: Snapshot, service: Service, job: Job) -> str:
    status = snapshot.status(job)
    if status.stalled:
        is_rolled_back = way_back(snapshot, service, job) is not None
        return "" if is_rolled_back else f"its update is stalled: {status.message}"
    for earlier in filter(None, (snapshot.jobs.get(each.job) for each in job.after)):
        before = snapshot.status(earlier)
        own = snapshot.services.get(earlier.service)
        if before.is_open and before.stalled and not (own and way_back(snapshot, own, earlier)):
            return f"waiting for {earlier.kind} {earlier.id}, which is stalled: {before.message}"
    return ""


def _has_failed(service: Service, instance: Instance) -> bool:
    report = instance.report
    if instance.state in ("restarting", "failed"):
        return report.failures >= _FAILURES_IN_A_ROW
    if instance.state == "running":
        return report.health == "unhealthy" and not is_to_be_restarted(service, report)
    return instance.state == "exited"
