"""The listing of services, with whether each has settled in the state that was asked for."""

from typing import Any, get_args

from serviced_sched.api.listings.failures import failure_of, update_of
from serviced_sched.api.listings.instance_rows import Instance, instances_of
from serviced_sched.api.listings.paging import Page, Paging
from serviced_sched.api.listings.selection import Selection
from serviced_sched.api.listings.survey import Standing, Survey
from serviced_sched.model.builds import digest_of
from serviced_sched.model.names import split_key
from serviced_sched.model.service import PER_HOST, RunState, Service
from serviced_sched.planning.queue.book import JobBook


def list_services(survey: Survey, wanted: Selection, paging: Paging) -> Page:
    snapshot, start = survey.snapshot, paging.start(tuple[str, str])
    wanted.check(snapshot, get_args(RunState))
    places = sorted((split_key(key), key) for key in wanted.service_keys(snapshot))
    services, cursor = paging.take(
        (place, snapshot.services[key])
        for place, key in places
        if (not start or place > start) and _matches(survey, snapshot.services[key], wanted)
    )
    jobs = JobBook(snapshot)
    rows = (
        _row(survey, service, standing, jobs) for service, standing in survey.standings(services)
    )
    return Page(rows, cursor)


def _matches(survey: Survey, service: Service, wanted: Selection) -> bool:
    return (
        wanted.has_state(service.state)
        and wanted.pool in (None, service.pool)
        and wanted.rolled_back in (None, bool(service.cause))
        and (wanted.host is None or bool(survey.roster.of(service.key).by_host.get(wanted.host)))
    )


def _row(survey: Survey, service: Service, standing: Standing, book: JobBook) -> dict[str, Any]:
    job, jobs = update_of(book, service), book.updates_of(service.key)
    copies = [copy for copy in survey.roster.of(service.key).copies if copy.goal != "standby"]
    instances = list(instances_of(survey, service.key, standing, copies))
    update = survey.snapshot.status(job) if job else None
    if service.instances == PER_HOST and service.state == "running":
        instances = [i for i in instances if not (i.copy and i.copy.host in survey.lost)]
    if service.state == "running":
        behind = [each for each in instances if not each.ready or each.outdated]
        settled = not (behind or standing.surplus or jobs) and all(c.goal == "run" for c in copies)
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
