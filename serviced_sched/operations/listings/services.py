"""Lists services, with whether each has settled in the state that was asked for."""

from collections.abc import Iterable
from typing import get_args

from serviced_sched.model import api
from serviced_sched.model.builds import digest_of
from serviced_sched.model.job import Job
from serviced_sched.model.names import split_key
from serviced_sched.model.service import PER_HOST, RunState, Service
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.operations.listings.index import ListingIndex, Standing
from serviced_sched.operations.listings.instances import Instance, instances_of
from serviced_sched.operations.listings.query import Page, Paging, Selection
from serviced_sched.planning.permits import is_to_be_restarted
from serviced_sched.planning.replace.rollout import way_back
from serviced_sched.planning.state import JobIndex

# The back-off makes this about 15 s, which lets an app outlast a database that is starting.
_FAILURES_IN_A_ROW = 5


def failure_of(
    survey: ListingIndex, jobs: JobIndex, service: Service, instances: list[Instance]
) -> str:
    """Empty if the service may yet settle by itself."""
    if service.state != "running":
        return ""
    job = update_of(jobs, service)
    if own := _own_failure(survey.snapshot, service, job, instances):
        return own
    if not any(each.outdated or each.state == "pending" for each in instances):
        return ""
    for other in filter(None, map(survey.snapshot.services.get, service.dependencies)):
        if other.task.one_shot and other.cause and job and job.traits.brings_new_version:
            if other.name not in service.start_only:
                return f"{other.name} was rolled back: {other.cause}"
        elif why := _blocking_failure(survey, jobs, service, other):
            return f"waiting for {other.name}, which has failed: {why}"
    return ""


def update_of(jobs: JobIndex, service: Service) -> Job | None:
    """The leader is about to close any other, whose fate says nothing of this version."""
    own = jobs.updates_of(service.key)
    return next((job for job in own if job.aims_at(service) and not job.cancelled), None)


def _blocking_failure(
    survey: ListingIndex, jobs: JobIndex, service: Service, other: Service
) -> str:
    instances = list(
        instances_of(survey, other.key, Standing(), survey.roster.of(other.key).assignments)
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


def list_services(survey: ListingIndex, wanted: Selection, paging: Paging) -> Page[api.ServiceRow]:
    snapshot, start = survey.snapshot, paging.start(tuple[str, str])
    wanted.check(snapshot, get_args(RunState))
    places = sorted((split_key(key), key) for key in wanted.service_keys(snapshot))
    services, cursor = paging.take(
        (place, snapshot.services[key])
        for place, key in places
        if (not start or place > start) and _matches(survey, snapshot.services[key], wanted)
    )
    jobs = JobIndex(snapshot)
    rows = (
        _row(survey, service, standing, jobs) for service, standing in survey.standings(services)
    )
    return Page(rows, cursor)


def _matches(survey: ListingIndex, service: Service, wanted: Selection) -> bool:
    return (
        wanted.has_state(service.state)
        and wanted.pool in (None, service.pool)
        and wanted.rolled_back in (None, bool(service.cause))
        and (wanted.host is None or bool(survey.roster.of(service.key).by_host.get(wanted.host)))
    )


def _row(
    survey: ListingIndex, service: Service, standing: Standing, book: JobIndex
) -> api.ServiceRow:
    job, jobs = update_of(book, service), book.updates_of(service.key)
    assignments = [
        assignment
        for assignment in survey.roster.of(service.key).assignments
        if assignment.goal != "standby"
    ]
    instances = list(instances_of(survey, service.key, standing, assignments))
    update = survey.snapshot.status(job) if job else None
    if service.instances == PER_HOST and service.state == "running":
        instances = [
            i for i in instances if not (i.assignment and i.assignment.host in survey.lost)
        ]
    if service.state == "running":
        behind = [each for each in instances if not each.ready or each.outdated]
        settled = not (behind or standing.surplus or jobs) and all(
            c.goal == "run" for c in assignments
        )
    else:
        resting = ("paused", "completed", "exited") if service.state == "paused" else ()
        behind = [each for each in instances if each.state not in resting]
        settled = not behind and service.state != "removed"
    # What is wrong says more than what merely waits for it.
    worst = min(behind, key=lambda each: (not each.reason, each.ready), default=None)
    health = [each.report.health for each in instances if each.state == "running"]
    endpoints = survey.snapshot.endpoints.get(service.key)
    return {
        "app": service.app,
        "service": service.name,
        "state": service.state,
        "instances": service.instances,
        "wanted": standing.wanted,
        "ready": sum(each.ready for each in instances),
        "outdated": sum(each.outdated for each in instances),
        "exited": sum(each.state == "exited" for each in instances),
        "completed": sum(each.state == "completed" for each in instances),
        "healthy": health.count("healthy"),
        "unhealthy": health.count("unhealthy"),
        "settled": settled,
        "monitor": service.update_config.monitor,
        "failure": None if settled else failure_of(survey, book, service, instances) or None,
        "reason": _describe(service, worst) if worst else "",
        "strategy": service.strategy or survey.snapshot.pool(service.pool).strategy,
        "pool": service.pool,
        "address": (endpoints and endpoints.address) or None,
        "image": service.task.image,
        "digest": digest_of(service.build) or None,
        "revision": service.revision,
        "held": service.held,
        "version": service.version,
        "rolled_back": service.cause or None,
        "job": job.id if job else None,
        "stalled": update.message if update and update.stalled else None,
    }


def _describe(service: Service, instance: Instance) -> str:
    unready = instance.state == "running" and not instance.ready
    doing = "waiting to be ready" if unready else instance.state
    return f"{service.name}/{instance.slot}: {instance.reason or doing}"
