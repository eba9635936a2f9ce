"""Runs a schedule that is due, and returns what the leader must store.

A schedule runs the same command that an operator would. It only adds the checks that an unattended
command needs, and its own events.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from serviced_sched.model.access import ADMIN, ADMINISTRATOR, Token
from serviced_sched.model.errors import Denied, SchedulerError
from serviced_sched.model.events import Event
from serviced_sched.model.job import AUTOMATIC, Job, JobOptions
from serviced_sched.model.schedule import Schedule, ScheduleOutcome
from serviced_sched.model.service import Service
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.model.units import format_duration, format_list
from serviced_sched.operations import rebalance, services
from serviced_sched.operations.cron import due_occurrence
from serviced_sched.operations.edits import Edit, find_targets, snapshot_after
from serviced_sched.operations.operation import Answer, ClusterView, Command, Request
from serviced_sched.operations.schedules import schedule_event

# A restart or a rebalance is meant for a quiet time, so it is skipped if it is later than this.
MAX_DELAY = 3600.0
_MIN_REPORTED_DELAY = 60.0  # a shorter delay is not mentioned in the outcome
_MAX_MESSAGE_LENGTH = 500


class Firing(NamedTuple):
    """What the leader stores for one run of a schedule. It is stored whole or not at all."""

    records: Sequence[Schedule | Service | Job]
    events: Sequence[Event]


def find_due(schedules: Iterable[Schedule], now: float) -> list[tuple[float, Schedule]]:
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
        return record_outcome(schedule, time, now, "missed", f"it would have been {late}")
    try:
        cluster = ClusterView(snapshot, now, _find_token(tokens, schedule, now))
        options = JobOptions(reason=f"schedule {schedule.name}")
        records, notes = _run_action(cluster, schedule, time, options)
    except SchedulerError as error:
        return record_outcome(schedule, time, now, "failed", str(error))
    changed = [record for record in records if isinstance(record, Service)]
    jobs = [record for record in records if isinstance(record, Job)]
    if not records:
        return record_outcome(
            schedule, time, now, "skipped", format_list(notes) or "nothing to change"
        )
    parts = (
        f"as job {format_list([job.id for job in jobs])}" if jobs else "",
        late if now - time >= _MIN_REPORTED_DELAY else "",
        format_list(notes),
    )
    result = record_outcome(schedule, time, now, "fired", "; ".join(filter(None, parts)))
    cause = f"by {options.reason}"
    if schedule.action == "scale":
        cause = f"to {schedule.instances}, {cause}"
    service_events = (
        Event(now, schedule.action, cause, each.key, by=schedule.by) for each in changed
    )
    return Firing([*result.records, *changed, *jobs], [*result.events, *service_events])


def record_outcome(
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
            return [], sorted(notes)
        unplanned = rebalance.RebalanceRequest(plan_later=True, job=options)
        return _run_command(rebalance.rebalance, cluster, unplanned), []
    verb = "stop" if action == "scale" else action
    targets = find_targets(snapshot, verb, schedule.services, schedule.app)
    skipped = _find_unsafe_restarts(snapshot, targets) if action == "restart" else {}
    skipped |= {service.key: f"{service.name} is held" for service in targets if service.held}
    overridden = {name for name, commanded in schedule.overridden if commanded >= time}
    skipped |= {s.key: f"{s.name} got a later command" for s in targets if s.name in overridden}
    if action == "scale":
        if not (keys := [service.key for service in targets if service.key not in skipped]):
            return [], sorted(skipped.values())
        # One request scales them all, because a service that shrinks makes room for one that grows.
        scale = services.ScaleRequest(keys[0], schedule.instances, keys[1:], skip_warnings=True)
        records = _run_command(services.scale, cluster, scale)
    else:
        request = services.ControlRequest(
            action, schedule.services, schedule.app, skip=skipped, job=options
        )
        records = _run_command(services.control, cluster, request)
    # Nobody is watching, so the changes are checked together, as strictly as an apply's are.
    changed = (record for record in records if isinstance(record, Service))
    snapshot_after(snapshot, [Edit(snapshot.services[new.key], new) for new in changed])
    return records, sorted(skipped.values())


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
    # A restart that has stalled on a failure never ends, and must not block every later one.
    failing = {
        each.service
        for each in snapshot.assignments()
        if each.service in revisions and snapshot.report(each).is_failing
    }
    updates = [
        job
        for job in snapshot.open_jobs()
        if job.is_update and job.service in revisions
        if not (snapshot.status(job).stalled and job.service in failing - reasons.keys())
    ]
    reasons |= {job.service: _describe_open_job(job) for job in updates}
    return reasons | {s.key: f"{s.name} is {s.state}" for s in targets if s.state != "running"}


def _describe_open_job(job: Job) -> str:
    return f"{job.kind} {job.id} is still open"
