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

# With the back-off, this many failures take about 15 s. That gives a database time to start before
# an app that needs it counts as failed.
_FAILURES_IN_A_ROW = 5


def describe_failure(
    listing_index: ListingIndex, jobs: JobIndex, service: Service, instances: list[Instance]
) -> str:
    """Returns why the service has failed, or an empty string if it may still settle by itself."""
    if service.state != "running":
        return ""
    job = find_current_update(jobs, service)
    if failure := _describe_direct_failure(listing_index.snapshot, service, job, instances):
        return failure
    if not any(each.outdated or each.state == "pending" for each in instances):
        return ""
    for dependency in filter(None, map(listing_index.snapshot.services.get, service.dependencies)):
        if dependency.task.one_shot and dependency.cause and job and job.traits.brings_new_version:
            if dependency.name not in service.start_only:
                return f"{dependency.name} was rolled back: {dependency.cause}"
        elif why := _describe_dependency_failure(listing_index, jobs, service, dependency):
            return f"waiting for {dependency.name}, which has failed: {why}"
    return ""


def find_current_update(jobs: JobIndex, service: Service) -> Job | None:
    """Returns the job that updates the service to its current version, if there is one.

    The leader is about to close any other update job, whose result says nothing about this version.
    """
    updates = jobs.updates_of(service.key)
    return next((job for job in updates if job.aims_at(service) and not job.cancelled), None)


def _describe_dependency_failure(
    listing_index: ListingIndex, jobs: JobIndex, service: Service, dependency: Service
) -> str:
    """Returns why a dependency has failed, if the service has to wait for it."""
    instances = list(
        instances_of(
            listing_index,
            dependency.key,
            Standing(),
            listing_index.roster.of(dependency.key).assignments,
        )
    )
    if dependency.name in service.start_only:
        is_met = any(each.report.has_started for each in instances)
    else:
        is_met = not dependency.task.one_shot and any(each.ready for each in instances)
    job = find_current_update(jobs, dependency)
    if is_met and not (job and dependency.name in service.restarts_with):
        return ""
    return _describe_direct_failure(listing_index.snapshot, dependency, job, instances)


def _describe_direct_failure(
    snapshot: Snapshot, service: Service, job: Job | None, instances: Iterable[Instance]
) -> str:
    if job:
        # During an update, the update's policy decides what a failed instance means.
        return _describe_stall(snapshot, service, job)
    for each in instances:
        if not each.outdated and _has_failed(service, each):
            return f"{service.name}/{each.slot}: {each.reason}"
    return ""


def _describe_stall(snapshot: Snapshot, service: Service, job: Job) -> str:
    """Returns a message if the update, or a job that it waits for, is stalled.

    A stalled update that the leader will roll back does not count.
    """
    status = snapshot.status(job)
    if status.stalled:
        is_rolled_back = way_back(snapshot, service, job) is not None
        return "" if is_rolled_back else f"its update is stalled: {status.message}"
    for earlier in filter(None, (snapshot.jobs.get(each.job) for each in job.after)):
        earlier_status = snapshot.status(earlier)
        earlier_service = snapshot.services.get(earlier.service)
        if (
            earlier_status.is_open
            and earlier_status.stalled
            and not (earlier_service and way_back(snapshot, earlier_service, earlier))
        ):
            return f"waiting for {earlier.kind} {earlier.id}, which is stalled: {earlier_status.message}"
    return ""


def _has_failed(service: Service, instance: Instance) -> bool:
    report = instance.report
    if instance.state in ("restarting", "failed"):
        return report.failures >= _FAILURES_IN_A_ROW
    if instance.state == "running":
        return report.health == "unhealthy" and not is_to_be_restarted(service, report)
    return instance.state == "exited"


def list_services(
    listing_index: ListingIndex, selection: Selection, paging: Paging
) -> Page[api.ServiceRow]:
    snapshot, start = listing_index.snapshot, paging.start(tuple[str, str])
    selection.check(snapshot, get_args(RunState))
    ordered = sorted((split_key(key), key) for key in selection.service_keys(snapshot))
    services, cursor = paging.take(
        (sort_key, snapshot.services[key])
        for sort_key, key in ordered
        if (not start or sort_key > start)
        and _matches(listing_index, snapshot.services[key], selection)
    )
    jobs = JobIndex(snapshot)
    rows = (
        _service_row(listing_index, service, summary, jobs)
        for service, summary in listing_index.standings(services)
    )
    return Page(rows, cursor)


def _matches(listing_index: ListingIndex, service: Service, selection: Selection) -> bool:
    return (
        selection.has_state(service.state)
        and selection.pool in (None, service.pool)
        and selection.rolled_back in (None, bool(service.cause))
        and (
            selection.host is None
            or bool(listing_index.roster.of(service.key).by_host.get(selection.host))
        )
    )


def _service_row(
    listing_index: ListingIndex, service: Service, summary: Standing, job_index: JobIndex
) -> api.ServiceRow:
    job, jobs = find_current_update(job_index, service), job_index.updates_of(service.key)
    assignments = [
        assignment
        for assignment in listing_index.roster.of(service.key).assignments
        if assignment.goal != "standby"
    ]
    instances = list(instances_of(listing_index, service.key, summary, assignments))
    update = listing_index.snapshot.status(job) if job else None
    if service.instances == PER_HOST and service.state == "running":
        instances = [
            i for i in instances if not (i.assignment and i.assignment.host in listing_index.lost)
        ]
    if service.state == "running":
        unsettled = [each for each in instances if not each.ready or each.outdated]
        settled = not (unsettled or summary.surplus or jobs) and all(
            c.goal == "run" for c in assignments
        )
    else:
        settled_states = ("paused", "completed", "exited") if service.state == "paused" else ()
        unsettled = [each for each in instances if each.state not in settled_states]
        settled = not unsettled and service.state != "removed"
    # Report an instance that has a problem, in preference to one that only waits for it.
    worst = min(unsettled, key=lambda each: (not each.reason, each.ready), default=None)
    health = [each.report.health for each in instances if each.state == "running"]
    endpoints = listing_index.snapshot.endpoints.get(service.key)
    return {
        "app": service.app,
        "service": service.name,
        "state": service.state,
        "instances": service.instances,
        "wanted": summary.wanted,
        "ready": sum(each.ready for each in instances),
        "outdated": sum(each.outdated for each in instances),
        "exited": sum(each.state == "exited" for each in instances),
        "completed": sum(each.state == "completed" for each in instances),
        "healthy": health.count("healthy"),
        "unhealthy": health.count("unhealthy"),
        "settled": settled,
        "monitor": service.update_config.monitor,
        "failure": None
        if settled
        else describe_failure(listing_index, job_index, service, instances) or None,
        "reason": _describe_instance(service, worst) if worst else "",
        "strategy": service.strategy or listing_index.snapshot.pool(service.pool).strategy,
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


def _describe_instance(service: Service, instance: Instance) -> str:
    unready = instance.state == "running" and not instance.ready
    activity = "waiting to be ready" if unready else instance.state
    return f"{service.name}/{instance.slot}: {instance.reason or activity}"
