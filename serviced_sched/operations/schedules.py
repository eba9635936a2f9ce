"""The operations on schedules, and what the leader stores when a schedule is due.

A schedule runs the same command that an operator would. It only adds the care that an unattended
command needs, and its own events.
"""

from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from math import inf
from typing import NamedTuple

from msgspec.structs import replace

from serviced_sched.model import api
from serviced_sched.model.access import ADMIN, ADMINISTRATOR, Token
from serviced_sched.model.errors import BadInput, Denied, NotFound, SchedulerError, parsed_field
from serviced_sched.model.events import Event
from serviced_sched.model.job import AUTOMATIC, Job, JobOptions
from serviced_sched.model.names import check_name, service_key
from serviced_sched.model.schedule import DEFAULT_ZONE, Schedule, ScheduledAction, ScheduleOutcome
from serviced_sched.model.service import Service
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.model.units import format_duration, format_list
from serviced_sched.operations import rebalance, services
from serviced_sched.operations.cron import (
    due_occurrence,
    format_local_time,
    next_occurrence,
    parse_cron,
    parse_time,
    parse_zone,
    upcoming_occurrences,
)
from serviced_sched.operations.edits import Edit, edit_for_scale, find_targets, snapshot_after
from serviced_sched.operations.operation import (
    Answer,
    Change,
    ClusterView,
    Command,
    CommandRequest,
    Request,
    command,
    query,
)
from serviced_sched.operations.permissions import check_app, check_unlimited
from serviced_sched.operations.service_lookup import find_app, find_service
from serviced_sched.operations.visibility import resolve_names
from serviced_sched.store import layout

# A restart or a rebalance is timed for a quiet hour, so one that is later than this is dropped.
MAX_DELAY = 3600.0
_NOTABLE_DELAY = 60.0
_MAX_MESSAGE = 500
MAX_SCHEDULES = 1000
MAX_PER_APP = 100  # so that no app takes them all
_SHOWN = 3  # occurrences


class Firing(NamedTuple):
    """To be stored whole or not at all."""

    records: Sequence[Schedule | Service | Job]
    events: Sequence[Event]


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
    return [_row(each, cluster.now) for _, each in sorted(cluster.snapshot.schedules.items())]


@command("operator", per_app=True)
def add_schedule(cluster: ClusterView, request: AddScheduleRequest) -> Change[api.AddedSchedule]:
    """Adding the same schedule again only hands it to the token that asks."""
    snapshot, now = cluster.snapshot, cluster.now
    if request.action == "rebalance":
        check_unlimited(cluster.token, "a rebalance concerns the whole cluster, so it")
    request = replace(request, services=resolve_names(cluster, request.services, request.app))
    new = replace(_schedule(snapshot, request, now), by=cluster.token.name)
    old = snapshot.schedules.get(new.name)
    if old is None:
        _check_room(snapshot, new.app)
    elif replace(old, by=new.by, handled=now, outcome="", message="", overridden=()) == new:
        new = replace(old, by=new.by)
    elif next_occurrence(old, old.handled) < inf:
        raise BadInput(f"there is a schedule {new.name}; remove it, or choose another name")
    upcoming = list(islice(upcoming_occurrences(new, now), _SHOWN))
    when = new.cron and f"on {new.cron} ({new.timezone})"
    when = when or f"at {format_local_time(new.at or now, new.timezone)}"
    added = event(new, f"added: {' '.join((new.action, *new.services, when))}", now)
    return Change({**_row(new, now), "upcoming": upcoming}, [] if new == old else [new], [added])


@command("operator", per_app=True)
def remove_schedule(
    cluster: ClusterView, request: RemoveScheduleRequest
) -> Change[api.ScheduleRow]:
    """Takes only the whole name, so that nothing is learnt of other apps' schedules."""
    name, now = request.schedule_id, cluster.now
    check_app(cluster.token, name.rpartition(".")[0] or None)
    if not (old := cluster.snapshot.schedules.get(name)):
        raise NotFound(f"no schedule named {name!r}; `schedule list` lists them")
    key = layout.key(layout.SCHEDULES, name)
    return Change(_row(old, now), [], [event(old, "removed", now)], [key])


def all_due(schedules: Iterable[Schedule], now: float) -> list[tuple[float, Schedule]]:
    """In the order in which they are to take effect."""
    found = ((due_occurrence(schedule, now), schedule) for schedule in schedules)
    waiting = [(time, schedule) for time, schedule in found if time is not None]
    return sorted(waiting, key=lambda pair: (pair[0], pair[1].name))


def fire(
    snapshot: Snapshot, tokens: Mapping[str, Token], schedule: Schedule, time: float, now: float
) -> Firing:
    """For the occurrence at `time`, which stands for any before it too."""
    late = f"{format_duration(now - time)} late"
    if schedule.action in ("restart", "rebalance") and now - time > MAX_DELAY:
        return noted(schedule, time, now, "missed", f"it would have been {late}")
    try:
        cluster = ClusterView(snapshot, now, _find_token(tokens, schedule, now))
        options = JobOptions(reason=f"schedule {schedule.name}")
        records, notes = _carry_out(cluster, schedule, time, options)
    except SchedulerError as error:
        return noted(schedule, time, now, "failed", str(error))
    changed = [record for record in records if isinstance(record, Service)]
    jobs = [record for record in records if isinstance(record, Job)]
    if not records:
        return noted(schedule, time, now, "skipped", format_list(notes) or "nothing to change")
    parts = (
        f"as job {format_list([job.id for job in jobs])}" if jobs else "",
        late if now - time >= _NOTABLE_DELAY else "",
        format_list(notes),
    )
    own = noted(schedule, time, now, "fired", "; ".join(filter(None, parts)))
    cause = f"by {options.reason}"
    if schedule.action == "scale":
        cause = f"to {schedule.instances}, {cause}"
    news = (Event(now, schedule.action, cause, each.key, by=schedule.by) for each in changed)
    return Firing([*own.records, *changed, *jobs], [*own.events, *news])


def noted(
    schedule: Schedule, time: float, now: float, outcome: ScheduleOutcome, message: str
) -> Firing:
    after = replace(
        schedule, handled=time, outcome=outcome, message=message[:_MAX_MESSAGE], overridden=()
    )
    news = ": ".join(filter(None, (outcome, after.message)))
    return Firing([after], [event(schedule, news, now)])


def event(schedule: Schedule, news: str, now: float) -> Event:
    return Event(now, "schedule", f"{schedule.name} {news}", schedule.app, by=schedule.by)


def _find_token(tokens: Mapping[str, Token], schedule: Schedule, now: float) -> Token:
    """By name, so that a token can be replaced, but only by one that could have made it."""
    if schedule.by == ADMIN:
        return ADMINISTRATOR
    if not (token := tokens.get(schedule.by)):
        fault = "was revoked"
    elif token.has_expired(now):
        fault = "has expired"
    elif token.role == "viewer" or not token.covers(schedule.app or None):
        fault = "may no longer do this"
    else:
        return token
    raise Denied(f"its token {schedule.by} {fault}; add the schedule again with another")


def _carry_out(
    cluster: ClusterView, schedule: Schedule, time: float, options: JobOptions
) -> tuple[list[Service | Job], list[str]]:
    """Returns what the schedule's command would store, and notes on what it leaves alone."""
    snapshot, action = cluster.snapshot, schedule.action
    if action == "rebalance":
        if notes := _why_not_to_rebalance(snapshot, time):
            return [], notes
        unplanned = rebalance.RebalanceRequest(plan_later=True, job=options)
        return _run(rebalance.rebalance, cluster, unplanned), []
    verb = "stop" if action == "scale" else action
    targets = find_targets(snapshot, verb, schedule.services, schedule.app)
    spared = _not_to_restart(snapshot, targets) if action == "restart" else {}
    spared |= {service.key: f"{service.name} is held" for service in targets if service.held}
    later = {name for name, commanded in schedule.overridden if commanded >= time}
    spared |= {s.key: f"{s.name} got a later command" for s in targets if s.name in later}
    if action == "scale":
        keys = (service.key for service in targets if service.key not in spared)
        requests = (services.ScaleRequest(key, schedule.instances) for key in keys)
        records = [each for request in requests for each in _run(services.scale, cluster, request)]
    else:
        request = services.ControlRequest(
            action, schedule.services, schedule.app, skip=spared, job=options
        )
        records = _run(services.control, cluster, request)
    # Nobody is watching, so the changes are checked together, as strictly as an apply's are.
    changed = (record for record in records if isinstance(record, Service))
    snapshot_after(snapshot, [Edit(snapshot.services[new.key], new) for new in changed])
    return records, list(spared.values())


def _run(
    operation: Command[Request, Answer], cluster: ClusterView, request: Request
) -> list[Service | Job]:
    """Leaves out the command's changes to schedules: only a manual command overrides those."""
    change = operation(cluster, request)
    if change.next_step:
        change = change.next_step(cluster)
    return [record for record in change.records if isinstance(record, Service | Job)]


def _why_not_to_rebalance(snapshot: Snapshot, time: float) -> list[str]:
    notes = [_still_open(job) for job in snapshot.open_jobs() if job.traits.rebalances]
    return notes or [
        f"rebalance {job.id} was requested later"
        for job in snapshot.jobs.values()
        if job.traits.rebalances and job.submitted >= time
        if not job.id.startswith(AUTOMATIC)
    ]


def _not_to_restart(snapshot: Snapshot, targets: Sequence[Service]) -> dict[str, str]:
    """Unattended, a restart must not start a service, or resume an update that was called off."""
    revisions = {service.key: service.revision for service in targets}
    why = {
        assignment.service: f"{assignment.service} is not fully updated"
        for assignment in snapshot.assignments()
        if assignment.is_active
        and assignment.revision != revisions.get(assignment.service, assignment.revision)
    }
    updates = (job for job in snapshot.open_jobs() if job.is_update and job.service in revisions)
    why |= {job.service: _still_open(job) for job in updates}
    return why | {s.key: f"{s.name} is {s.state}" for s in targets if s.state != "running"}


def _still_open(job: Job) -> str:
    return f"{job.kind} {job.id} is still open"


def _schedule(snapshot: Snapshot, wanted: AddScheduleRequest, now: float) -> Schedule:
    name = parsed_field("name", check_name, wanted.name)
    zone = parsed_field("timezone", parse_zone, wanted.timezone)
    if (wanted.at is None) == (wanted.cron is None):
        raise BadInput("say when with either --at or --cron")
    if (wanted.action == "scale") != (wanted.instances is not None):
        raise BadInput("--instances is needed for scale, and only for that")
    schedule = Schedule(name, wanted.action, timezone=zone, handled=now)
    if wanted.at is not None:
        at = parsed_field("at", lambda text: parse_time(text, zone, now), wanted.at)
        schedule = replace(schedule, at=at)
    if wanted.cron is not None:
        cron = parsed_field("cron", lambda text: parse_cron(text, now), wanted.cron)
        schedule = replace(schedule, cron=cron)
    if wanted.action == "rebalance":
        if wanted.services or wanted.app is not None:
            raise BadInput("a rebalance is of the whole cluster; name no service or app")
        return schedule
    targets = _targets(snapshot, wanted)
    return replace(
        schedule,
        name=service_key(targets[0].app, name),
        app=targets[0].app,
        services=tuple(sorted({each.name for each in targets})) if wanted.services else (),
        instances=wanted.instances or 0,
    )


def _targets(snapshot: Snapshot, wanted: AddScheduleRequest) -> list[Service]:
    if not wanted.services:
        if wanted.action == "scale":
            raise BadInput("name the services to scale")
        if wanted.app is None:
            raise BadInput(f"name the services to {wanted.action}, or an app with --app")
        return find_app(snapshot, wanted.app)
    targets = [find_service(snapshot, name, wanted.app) for name in wanted.services]
    if len(apps := sorted({service.app for service in targets})) > 1:
        raise BadInput(f"a schedule is for one app; add one for each of {', '.join(apps)}")
    if wanted.instances is not None:
        for service in targets:
            edit_for_scale(service, wanted.instances)
    return targets


def _check_room(snapshot: Snapshot, app: str) -> None:
    if sum(each.app == app for each in snapshot.schedules.values()) >= MAX_PER_APP:
        owner = f"app {app} has" if app else "rebalancing has"
        raise BadInput(f"{owner} {MAX_PER_APP} schedules already; remove some")
    if len(snapshot.schedules) >= MAX_SCHEDULES:
        raise BadInput(f"the cluster has {MAX_SCHEDULES} schedules already; remove some")


def _row(schedule: Schedule, now: float) -> api.ScheduleRow:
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
