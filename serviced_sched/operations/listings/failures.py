"""Decides whether a service has failed, so that a caller can stop waiting for it to settle."""

from collections.abc import Iterable

from serviced_sched.model.job import Job
from serviced_sched.model.service import Service
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.operations.listings.batches import batch_state
from serviced_sched.operations.listings.index import ListingIndex, SlotSummary
from serviced_sched.operations.listings.instances import Instance, iter_instances
from serviced_sched.planning.job_index import JobIndex
from serviced_sched.planning.replace.rollout import automatic_rollback_target
from serviced_sched.planning.restart_permits import is_to_be_restarted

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
    if dependency.batch:
        key = listing_index.decisive_run(dependency)
        has_started = key and listing_index.run_status(key).started
        is_met = has_started and dependency.name in service.start_only
        return "" if is_met else batch_state(listing_index, dependency).failure
    instances = list(
        iter_instances(
            listing_index,
            dependency.key,
            SlotSummary(),
            listing_index.by_service.of(dependency.key).assignments,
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
        is_rolled_back = automatic_rollback_target(snapshot, service, job) is not None
        return "" if is_rolled_back else f"its update is stalled: {status.message}"
    for earlier in filter(None, (snapshot.jobs.get(each.job) for each in job.after)):
        its_status = snapshot.status(earlier)
        its_service = snapshot.services.get(earlier.service)
        if (
            its_status.is_open
            and its_status.stalled
            and not (its_service and automatic_rollback_target(snapshot, its_service, earlier))
        ):
            return (
                f"waiting for {earlier.kind} {earlier.id}, which is stalled: {its_status.message}"
            )
    return ""


def _has_failed(service: Service, instance: Instance) -> bool:
    report = instance.report
    if instance.state in ("restarting", "failed"):
        return report.failures >= _FAILURES_IN_A_ROW
    if instance.state == "running":
        return report.health == "unhealthy" and not is_to_be_restarted(service, report)
    return instance.state == "exited"
