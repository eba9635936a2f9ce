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

# A restart or a rebalance is meant for a quiet time, so it is skipped if it is later than this.
MAX_DELAY = 3600.0
_MIN_REPORTED_DELAY = 60.0  # a shorter delay is not mentioned in the outcome
_MAX_MESSAGE_LENGTH = 500
MAX_SCHEDULES = 1000
MAX_PER_APP = 100  # so that one app cannot use up the cluster's limit
_UPCOMING_SHOWN = 3  # how many of its next times the answer shows for a new schedule


class Firing(NamedTuple):
    """What the leader stores for one run of a schedule. It is stored whole or not at all."""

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
    return [
        _schedule_row(each, cluster.now) for _, each in sorted(cluster.snapshot.schedules.items())
    ]


@command("operator", per_app=True)
def add_schedule(cluster: ClusterView, request: AddScheduleRequest) -> Change[api.AddedSchedule]:
    """Adds a schedule. Adding the same one again only makes the caller's token its owner."""
    snapshot, now = cluster.snapshot, cluster.now
    if request.action == "rebalance":
        check_unlimited(cluster.token, "a rebalance concerns the whole cluster, so it")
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


def all_due(schedules: Iterable[Schedule], now: float) -> list[tuple[float, Schedule]]:
    """Returns the schedules that are due, with their times, in the order in which they must run."""
    found = ((due_occurrence(schedule, now), schedule) for schedule in schedules)
    waiting = [(time, schedule) for time, schedule in found if time is not None]
    return sorted(waiting, key=lambda pair: (pair[0], pair[1].name))


def fire(
    snapshot: Snapshot, tokens: Mapping[str, Token], schedule: Schedule, time: float, now: float
) -> Firing:
    """Runs the schedule's command for the occurrence at `time`, and returns what to store.

    This one run also replaces any earlier occurrences that were missed.
    """
    late = f"{format_duration(now - time)} late"
    if schedule.action in ("restart", "rebalance") and now - time > MAX_DELAY:
        return noted(schedule, time, now, "missed", f"it would have been {late}")
    try:
        cluster = ClusterView(snapshot, now, _find_token(tokens, schedule, now))
        options = JobOptions(reason=f"schedule {schedule.name}")
        records, notes = _run_action(cluster, schedule, time, options)
    except SchedulerError as error:
        return noted(schedule, time, now, "failed", str(error))
    changed = [record for record in records if isinstance(record, Service)]
    jobs = [record for record in records if isinstance(record, Job)]
    if not records:
        return noted(schedule, time, now, "skipped", format_list(notes) or "nothing to change")
    parts = (
        f"as job {format_list([job.id for job in jobs])}" if jobs else "",
        late if now - time >= _MIN_REPORTED_DELAY else "",
        format_list(notes),
    )
    result = noted(schedule, time, now, "fired", "; ".join(filter(None, parts)))
    cause = f"by {options.reason}"
    if schedule.action == "scale":
        cause = f"to {schedule.instances}, {cause}"
    service_events = (
        Event(now, schedule.action, cause, each.key, by=schedule.by) for each in changed
    )
    return Firing([*result.records, *changed, *jobs], [*result.events, *service_events])


def noted(
    schedule: Schedule, time: float, now: float, outcome: ScheduleOutcome, message: str
) -> Firing:
    """Returns the schedule with this outcome recorded, and the event that reports it."""
    after = replace(
        schedule,
        handled=time,
        outcome=outcome,
        message=message[:_MAX_MESSAGE_LENGTH],
        overridden=(),
    )
    text = ": ".join(filter(None, (outcome, after.message)))
    return Firing([after], [schedule_event(schedule, text, now)])


def schedule_event(schedule: Schedule, text: str, now: float) -> Event:
    return Event(now, "schedule", f"{schedule.name} {text}", schedule.app, by=schedule.by)


def _find_token(tokens: Mapping[str, Token], schedule: Schedule, now: float) -> Token:
    """Returns the token that the schedule runs with, or raises Denied.

    The token is found by name, so that it can be replaced. The replacement must be one that could
    have added the schedule.
    """
    if schedule.by == ADMIN:
        return ADMINISTRATOR
    if not (token := tokens.get(schedule.by)):
        problem = "was revoked"
    elif token.has_expired(now):
        problem = "has expired"
    elif token.role == "viewer" or not token.covers(schedule.app or None):
        problem = "may no longer do this"
    else:
        return token
    raise Denied(f"its token {schedule.by} {problem}; add the schedule again with another")


def _run_action(
    cluster: ClusterView, schedule: Schedule, time: float, options: JobOptions
) -> tuple[list[Service | Job], list[str]]:
    """Returns the records that the schedule's command would store, and notes on what it skips."""
    snapshot, action = cluster.snapshot, schedule.action
    if action == "rebalance":
        if notes := _why_not_to_rebalance(snapshot, time):
            return [], notes
        unplanned = rebalance.RebalanceRequest(plan_later=True, job=options)
        return _run_command(rebalance.rebalance, cluster, unplanned), []
    verb = "stop" if action == "scale" else action
    targets = find_targets(snapshot, verb, schedule.services, schedule.app)
    skipped = _find_unsafe_restarts(snapshot, targets) if action == "restart" else {}
    skipped |= {service.key: f"{service.name} is held" for service in targets if service.held}
    overridden = {name for name, commanded in schedule.overridden if commanded >= time}
    skipped |= {s.key: f"{s.name} got a later command" for s in targets if s.name in overridden}
    if action == "scale":
        keys = (service.key for service in targets if service.key not in skipped)
        requests = (services.ScaleRequest(key, schedule.instances) for key in keys)
        records = [
            each for request in requests for each in _run_command(services.scale, cluster, request)
        ]
    else:
        request = services.ControlRequest(
            action, schedule.services, schedule.app, skip=skipped, job=options
        )
        records = _run_command(services.control, cluster, request)
    # Nobody is watching, so the changes are checked together, as strictly as an apply's are.
    changed = (record for record in records if isinstance(record, Service))
    snapshot_after(snapshot, [Edit(snapshot.services[new.key], new) for new in changed])
    return records, list(skipped.values())


def _run_command(
    operation: Command[Request, Answer], cluster: ClusterView, request: Request
) -> list[Service | Job]:
    """Runs a command, and returns the services and jobs that it would store.

    Its changes to schedules are left out, since only a manual command overrides a schedule.
    """
    change = operation(cluster, request)
    if change.next_step:
        change = change.next_step(cluster)
    return [record for record in change.records if isinstance(record, Service | Job)]


def _why_not_to_rebalance(snapshot: Snapshot, time: float) -> list[str]:
    notes = [_describe_open_job(job) for job in snapshot.open_jobs() if job.traits.rebalances]
    return notes or [
        f"rebalance {job.id} was requested later"
        for job in snapshot.jobs.values()
        if job.traits.rebalances and job.submitted >= time
        if not job.id.startswith(AUTOMATIC)
    ]


def _find_unsafe_restarts(snapshot: Snapshot, targets: Sequence[Service]) -> dict[str, str]:
    """Returns the services that a scheduled restart must skip, each with the reason.

    Nobody is watching it, so it must not start a service, or resume an update that was cancelled.
    """
    revisions = {service.key: service.revision for service in targets}
    reasons = {
        assignment.service: f"{assignment.service} is not fully updated"
        for assignment in snapshot.assignments()
        if assignment.is_active
        and assignment.revision != revisions.get(assignment.service, assignment.revision)
    }
    updates = (job for job in snapshot.open_jobs() if job.is_update and job.service in revisions)
    reasons |= {job.service: _describe_open_job(job) for job in updates}
    return reasons | {s.key: f"{s.name} is {s.state}" for s in targets if s.state != "running"}


def _describe_open_job(job: Job) -> str:
    return f"{job.kind} {job.id} is still open"


def _make_schedule(snapshot: Snapshot, request: AddScheduleRequest, now: float) -> Schedule:
    name = parsed_field("name", check_name, request.name)
    zone = parsed_field("timezone", parse_zone, request.timezone)
    if (request.at is None) == (request.cron is None):
        raise BadInput("say when with either --at or --cron")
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
            raise BadInput("a rebalance is of the whole cluster; name no service or app")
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
