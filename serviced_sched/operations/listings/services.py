"""Lists services, with whether each has settled in the state that was asked for."""

from typing import get_args

from serviced_sched.model import api
from serviced_sched.model.builds import digest_of
from serviced_sched.model.names import split_key
from serviced_sched.model.service import PER_HOST, RunState, Service
from serviced_sched.operations.listings.autoscaling import autoscale_summary
from serviced_sched.operations.listings.batches import batch_state, batch_summary
from serviced_sched.operations.listings.failures import describe_failure, find_current_update
from serviced_sched.operations.listings.index import ListingIndex, SlotSummary
from serviced_sched.operations.listings.instances import Instance, iter_instances
from serviced_sched.operations.listings.query import Page, Paging, Selection
from serviced_sched.planning.job_index import JobIndex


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
        for service, summary in listing_index.summarise_slots(services)
    )
    return Page(rows, cursor)


def _matches(listing_index: ListingIndex, service: Service, selection: Selection) -> bool:
    return (
        not service.run
        and selection.has_state(service.state)
        and selection.pool in (None, service.pool)
        and selection.rolled_back in (None, bool(service.cause))
        and (
            selection.host is None
            or bool(listing_index.by_service.of(service.key).by_host.get(selection.host))
        )
    )


def _service_row(
    listing_index: ListingIndex, service: Service, summary: SlotSummary, job_index: JobIndex
) -> api.ServiceRow:
    job, jobs = find_current_update(job_index, service), job_index.updates_of(service.key)
    assignments = [
        assignment
        for assignment in listing_index.by_service.of(service.key).assignments
        if assignment.goal != "standby"
    ]
    instances = list(iter_instances(listing_index, service.key, summary, assignments))
    update = listing_index.snapshot.status(job) if job else None
    if service.instances == PER_HOST and service.state == "running":
        instances = [
            i for i in instances if not (i.assignment and i.assignment.host in listing_index.lost)
        ]
    if service.state == "running":
        unsettled = [each for each in instances if not each.ready or each.outdated]
        settled = not (unsettled or summary.surplus or jobs) and all(
            each.goal == "run" for each in assignments
        )
    else:
        settled_states = ("paused", "completed", "exited") if service.state == "paused" else ()
        unsettled = [each for each in instances if each.state not in settled_states]
        settled = not unsettled and service.state != "removed"
    # Report an instance that has a problem, in preference to one that only waits for it.
    worst = min(unsettled, key=lambda each: (not each.reason, each.ready), default=None)
    health = [each.report.health for each in instances if each.state == "running"]
    endpoints = listing_index.snapshot.endpoints.get(service.key)
    row: api.ServiceRow = {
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
        "batch": None,
        "autoscale": autoscale_summary(listing_index.snapshot, service),
    }
    if service.batch:
        _add_batch(listing_index, service, row)
    return row


def _add_batch(listing_index: ListingIndex, service: Service, row: api.ServiceRow) -> None:
    """Makes the row describe the service's runs, once any earlier instances have stopped."""
    state, (wanted, succeeded) = (
        batch_state(listing_index, service),
        listing_index.task_counts(service),
    )
    row["batch"] = batch_summary(listing_index, service)
    row["wanted"], row["ready"], row["completed"] = wanted, succeeded, succeeded
    row["settled"] &= state.settled
    row["reason"], row["failure"] = row["reason"] or state.reason, state.failure or None


def _describe_instance(service: Service, instance: Instance) -> str:
    unready = instance.state == "running" and not instance.ready
    activity = "waiting to be ready" if unready else instance.state
    return f"{service.name}/{instance.slot}: {instance.reason or activity}"
