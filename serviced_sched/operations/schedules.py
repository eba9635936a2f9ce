"""The operations that list, add and remove schedules. `schedule_runs.py` runs them."""

from collections.abc import Sequence
from itertools import islice
from math import inf

from msgspec.structs import replace

from serviced_sched.model import api
from serviced_sched.model.cron_text import parse_cron, parse_zone
from serviced_sched.model.errors import BadInput, NotFound, parsed_field
from serviced_sched.model.events import Event
from serviced_sched.model.names import check_name, service_key
from serviced_sched.model.schedule import DEFAULT_ZONE, Schedule, ScheduledAction
from serviced_sched.model.service import Service
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.operations.cron import (
    format_local_time,
    next_occurrence,
    parse_time,
    upcoming_occurrences,
)
from serviced_sched.operations.edits import edit_for_scale
from serviced_sched.operations.operation import Change, ClusterView, CommandRequest, command, query
from serviced_sched.operations.permissions import check_app, check_no_app_limit
from serviced_sched.operations.service_lookup import find_app, find_service
from serviced_sched.operations.visibility import resolve_names
from serviced_sched.store import layout

MAX_SCHEDULES = 1000
MAX_PER_APP = 100  # so that one app cannot use up the cluster's limit
_UPCOMING_SHOWN = 3  # how many of its next times the answer shows for a new schedule


class AddScheduleRequest(CommandRequest, frozen=True):
    name: str
    action: ScheduledAction
    services: Sequence[str] = ()
    app: str | None = None
    instances: int | None = None
    at: str | None = None
    cron: str | None = None
    timezone: str = DEFAULT_ZONE


class RemoveScheduleRequest(CommandRequest, frozen=True):
    schedule_id: str


@query("viewer", per_app=True)
def list_schedules(cluster: ClusterView, _request: None) -> list[api.ScheduleRow]:
    return [
        _schedule_row(each, cluster.now) for _, each in sorted(cluster.snapshot.schedules.items())
    ]


@command("operator", per_app=True)
def add_schedule(cluster: ClusterView, request: AddScheduleRequest) -> Change[api.AddedSchedule]:
    """Adds a schedule. Adding the same one again only makes the caller's token its owner."""
    snapshot, now = cluster.snapshot, cluster.now
    if request.action == "rebalance":
        check_no_app_limit(cluster.token, "a rebalance concerns the whole cluster, so it")
    request = replace(request, services=resolve_names(cluster, request.services, request.app))
    new = replace(_make_schedule(snapshot, request, now), by=cluster.token.name)
    old = snapshot.schedules.get(new.name)
    if old is None:
        _check_schedule_limits(snapshot, new.app)
    elif replace(old, by=new.by, handled=now, outcome="", message="", overridden=()) == new:
        new = replace(old, by=new.by)
    elif next_occurrence(old, old.handled) < inf:
        raise BadInput(f"there is a schedule {new.name}; remove it, or choose another name")
    upcoming = list(islice(upcoming_occurrences(new, now), _UPCOMING_SHOWN))
    if new.cron:
        when = f"on {new.cron} ({new.timezone})"
    else:
        when = f"at {format_local_time(new.at or now, new.timezone)}"
    added = schedule_event(new, f"added: {' '.join((new.action, *new.services, when))}", now)
    return Change(
        {**_schedule_row(new, now), "upcoming": upcoming}, [] if new == old else [new], [added]
    )


@command("operator", per_app=True)
def remove_schedule(
    cluster: ClusterView, request: RemoveScheduleRequest
) -> Change[api.ScheduleRow]:
    """Removes a schedule. It needs the full name, so that it reveals nothing about other apps."""
    name, now = request.schedule_id, cluster.now
    check_app(cluster.token, name.rpartition(".")[0] or None)
    if not (old := cluster.snapshot.schedules.get(name)):
        raise NotFound(f"no schedule named {name!r}; `schedule list` lists them")
    key = layout.key(layout.SCHEDULES, name)
    return Change(_schedule_row(old, now), [], [schedule_event(old, "removed", now)], [key])


def schedule_event(schedule: Schedule, text: str, now: float) -> Event:
    return Event(now, "schedule", f"{schedule.name} {text}", schedule.app, by=schedule.by)


def _make_schedule(snapshot: Snapshot, request: AddScheduleRequest, now: float) -> Schedule:
    name = parsed_field("name", check_name, request.name)
    zone = parsed_field("timezone", parse_zone, request.timezone)
    if (request.at is None) == (request.cron is None):
        raise BadInput("give the time with either --at or --cron")
    if (request.action == "scale") != (request.instances is not None):
        raise BadInput("--instances is needed for scale, and only for that")
    schedule = Schedule(name, request.action, timezone=zone, handled=now)
    if request.at is not None:
        at = parsed_field("at", lambda text: parse_time(text, zone, now), request.at)
        schedule = replace(schedule, at=at)
    if request.cron is not None:
        cron = parsed_field("cron", lambda text: parse_cron(text, now), request.cron)
        schedule = replace(schedule, cron=cron)
    if request.action == "rebalance":
        if request.services or request.app is not None:
            raise BadInput("a rebalance applies to the whole cluster; name no service or app")
        return schedule
    targets = _find_targets(snapshot, request)
    return replace(
        schedule,
        name=service_key(targets[0].app, name),
        app=targets[0].app,
        services=tuple(sorted({each.name for each in targets})) if request.services else (),
        instances=request.instances or 0,
    )


def _find_targets(snapshot: Snapshot, request: AddScheduleRequest) -> list[Service]:
    if not request.services:
        if request.action == "scale":
            raise BadInput("name the services to scale")
        if request.app is None:
            raise BadInput(f"name the services to {request.action}, or an app with --app")
        return find_app(snapshot, request.app)
    targets = [find_service(snapshot, name, request.app) for name in request.services]
    if len(apps := sorted({service.app for service in targets})) > 1:
        raise BadInput(f"a schedule is for one app; add one for each of {', '.join(apps)}")
    if request.instances is not None:
        for service in targets:
            edit_for_scale(service, request.instances)
    return targets


def _check_schedule_limits(snapshot: Snapshot, app: str) -> None:
    if sum(each.app == app for each in snapshot.schedules.values()) >= MAX_PER_APP:
        owner = f"app {app} has" if app else "rebalancing has"
        raise BadInput(f"{owner} {MAX_PER_APP} schedules already; remove some")
    if len(snapshot.schedules) >= MAX_SCHEDULES:
        raise BadInput(f"the cluster has {MAX_SCHEDULES} schedules already; remove some")


def _schedule_row(schedule: Schedule, now: float) -> api.ScheduleRow:
    return {
        "id": schedule.name,
        "app": schedule.app or None,
        "name": schedule.name.rpartition(".")[2],
        "action": schedule.action,
        "services": list(schedule.services),
        "instances": schedule.instances if schedule.action == "scale" else None,
        "at": schedule.at,
        "cron": schedule.cron or None,
        "timezone": schedule.timezone,
        "by": schedule.by,
        "next": next(upcoming_occurrences(schedule, now), None),
        "last": schedule.handled if schedule.outcome else None,
        "outcome": schedule.outcome or None,
        "message": schedule.message,
    }
