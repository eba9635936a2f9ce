"""Schedules, as JSON and as requests."""

from collections.abc import Sequence
from itertools import islice
from math import inf
from typing import NamedTuple

from msgspec.structs import replace

from serviced_sched.api.committing import Change
from serviced_sched.api.operations import Operations
from serviced_sched.api.views import Json
from serviced_sched.model.errors import BadInput, NotFound, parsed_field
from serviced_sched.model.names import check_name, service_key
from serviced_sched.model.schedule import DEFAULT_ZONE, Schedule, ScheduledAction
from serviced_sched.model.service import Service
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.planning import intents
from serviced_sched.planning.schedules import timing
from serviced_sched.planning.schedules.firing import event
from serviced_sched.store import layout

MAX_SCHEDULES = 1000
MAX_PER_APP = 100  # so that no app takes them all
_SHOWN = 3  # occurrences


class Wanted(NamedTuple):
    """A schedule as an operator words it."""

    name: str
    action: ScheduledAction
    services: Sequence[str] = ()
    app: str | None = None
    instances: int | None = None
    at: str | None = None
    cron: str | None = None
    timezone: str = DEFAULT_ZONE


def schedules_report(snapshot: Snapshot, now: float) -> list[Json]:
    return [_row(schedule, now) for _, schedule in sorted(snapshot.schedules.items())]


def add(operations: Operations, wanted: Wanted) -> Json:
    """Adding the same again only hands it to the token that asks."""

    def decide(snapshot: Snapshot, now: float) -> Change:
        new = replace(_schedule(snapshot, wanted, now), by=operations.by)
        old = snapshot.schedules.get(new.name)
        if old is None:
            _check_room(snapshot, new.app)
        elif replace(old, by=new.by, handled=now, outcome="", message="", overridden=()) == new:
            new = replace(old, by=new.by)
        elif timing.following(old, old.handled) < inf:
            raise BadInput(f"there is a schedule {new.name}; remove it, or choose another name")
        answer = _row(new, now) | {"upcoming": list(islice(timing.upcoming(new, now), _SHOWN))}
        when = new.cron and f"on {new.cron} ({new.timezone})"
        when = when or f"at {timing.local(new.at or now, new.timezone)}"
        news = event(new, f"added: {' '.join((new.action, *new.services, when))}", now)
        return Change(answer, [] if new == old else [new], [news])

    return operations.commit(decide)


def remove(operations: Operations, name: str) -> Json:
    """By its whole name only, so that nothing is learnt of other apps' schedules."""

    def decide(snapshot: Snapshot, now: float) -> Change:
        if not (old := snapshot.schedules.get(name)):
            raise NotFound(f"no schedule named {name!r}; `schedule list` lists them")
        key = layout.key(layout.SCHEDULES, name)
        return Change(_row(old, now), [], [event(old, "removed", now)], [key])

    return operations.commit(decide)


def _schedule(snapshot: Snapshot, wanted: Wanted, now: float) -> Schedule:
    name = parsed_field("name", check_name, wanted.name)
    zone = parsed_field("timezone", timing.parse_zone, wanted.timezone)
    if (wanted.at is None) == (wanted.cron is None):
        raise BadInput("say when with either --at or --cron")
    if (wanted.action == "scale") != (wanted.instances is not None):
        raise BadInput("--instances is needed for scale, and only for that")
    schedule = Schedule(name, wanted.action, timezone=zone, handled=now)
    if wanted.at is not None:
        at = parsed_field("at", lambda text: timing.parse_time(text, zone, now), wanted.at)
        schedule = replace(schedule, at=at)
    if wanted.cron is not None:
        cron = parsed_field("cron", lambda text: timing.parse_cron(text, now), wanted.cron)
        schedule = replace(schedule, cron=cron)
    if wanted.action == "rebalance":
        if wanted.services or wanted.app is not None:
            raise BadInput("a rebalance is of the whole cluster; name no service or app")
        return schedule
    services = _targets(snapshot, wanted)
    return replace(
        schedule,
        name=service_key(services[0].app, name),
        app=services[0].app,
        services=tuple(sorted({each.name for each in services})) if wanted.services else (),
        instances=wanted.instances or 0,
    )


def _targets(snapshot: Snapshot, wanted: Wanted) -> list[Service]:
    if not wanted.services:
        if wanted.action == "scale":
            raise BadInput("name the services to scale")
        if wanted.app is None:
            raise BadInput(f"name the services to {wanted.action}, or an app with --app")
        return intents.find_app(snapshot, wanted.app)
    services = [intents.find_service(snapshot, name, wanted.app) for name in wanted.services]
    if len(apps := sorted({service.app for service in services})) > 1:
        raise BadInput(f"a schedule is for one app; add one for each of {', '.join(apps)}")
    for service in services if wanted.instances is not None else ():
        intents.scale(service, wanted.instances or 0)
    return services


def _check_room(snapshot: Snapshot, app: str) -> None:
    if sum(each.app == app for each in snapshot.schedules.values()) >= MAX_PER_APP:
        owner = f"app {app} has" if app else "rebalancing has"
        raise BadInput(f"{owner} {MAX_PER_APP} schedules already; remove some")
    if len(snapshot.schedules) >= MAX_SCHEDULES:
        raise BadInput(f"the cluster has {MAX_SCHEDULES} schedules already; remove some")


def _row(schedule: Schedule, now: float) -> Json:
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
        "next": next(timing.upcoming(schedule, now), None),
        "last": schedule.handled if schedule.outcome else None,
        "outcome": schedule.outcome or None,
        "message": schedule.message,
    }
