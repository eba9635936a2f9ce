"""What an occurrence of a schedule changes."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from serviced_sched.model.access import ADMIN, Token
from serviced_sched.model.errors import Denied, SchedulerError
from serviced_sched.model.events import Event
from serviced_sched.model.job import AUTOMATIC, Job, JobOptions
from serviced_sched.model.schedule import Schedule, ScheduleOutcome
from serviced_sched.model.service import Service
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.model.units import format_duration
from serviced_sched.placement.rules.interface import listed
from serviced_sched.planning import intents
from serviced_sched.planning.moving.rollouts import jobs_for
from serviced_sched.planning.queue.submitting import submitted
from serviced_sched.planning.schedules.timing import due
from serviced_sched.planning.validation import check_updates

# A restart or a rebalance is timed for a quiet hour, so one that is later than this is dropped.
MAX_DELAY = 3600.0
_NOTABLE_DELAY = 60.0
_MAX_MESSAGE = 500


class Firing(NamedTuple):
    """To be stored whole or not at all."""

    records: Sequence[Schedule | Service | Job]
    events: Sequence[Event]


class _Effect(NamedTuple):
    services: Sequence[Service] = ()
    jobs: Sequence[Job] = ()
    notes: Sequence[str] = ()  # on what it leaves alone


def all_due(schedules: Iterable[Schedule], now: float) -> list[tuple[float, Schedule]]:
    """In the order in which they are to take effect."""
    found = ((due(schedule, now), schedule) for schedule in schedules)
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
        _check_token(tokens, schedule, now)
        services, wanted, notes = _effect(snapshot, schedule, time, now)
        options = JobOptions(reason=f"schedule {schedule.name}")
        jobs = submitted(snapshot, wanted, now, schedule.by, options)
    except SchedulerError as error:
        return noted(schedule, time, now, "failed", str(error))
    if not (services or jobs):
        return noted(schedule, time, now, "skipped", listed(notes) or "nothing to change")
    parts = (
        f"as job {listed([job.id for job in jobs])}" if jobs else "",
        late if now - time >= _NOTABLE_DELAY else "",
        listed(notes),
    )
    own = noted(schedule, time, now, "fired", "; ".join(filter(None, parts)))
    cause = f"to {schedule.instances}, " * (schedule.action == "scale") + f"by {options.reason}"
    news = (Event(now, schedule.action, cause, each.key, by=schedule.by) for each in services)
    return Firing([*own.records, *services, *jobs], [*own.events, *news])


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


def _check_token(tokens: Mapping[str, Token], schedule: Schedule, now: float) -> None:
    """By name, so that a token can be replaced, but only by one that could have made it."""
    if schedule.by == ADMIN:
        return
    if not (token := tokens.get(schedule.by)):
        fault = "was revoked"
    elif token.has_expired(now):
        fault = "has expired"
    elif token.role == "viewer" or not token.covers(schedule.app or None):
        fault = "may no longer do this"
    else:
        return
    raise Denied(f"its token {schedule.by} {fault}; add the schedule again with another")


def _effect(snapshot: Snapshot, schedule: Schedule, time: float, now: float) -> _Effect:
    action, under_way = schedule.action, snapshot.open_jobs()
    if action == "rebalance":
        notes = [_still_open(job) for job in under_way if job.kind == "rebalance"]
        notes = notes or [
            f"rebalance {job.id} was requested later"
            for job in snapshot.jobs.values()
            if job.kind == "rebalance" and job.submitted >= time
            if not job.id.startswith(AUTOMATIC)
        ]
        return _Effect(jobs=[] if notes else [Job("rebalance")], notes=notes)
    verb = "stop" if action == "scale" else action
    targets = intents.targets(snapshot, verb, schedule.services, schedule.app)
    spared = _not_to_restart(snapshot, targets) if action == "restart" else {}
    spared |= {service.key: f"{service.name} is held" for service in targets if service.held}
    later = {name for name, commanded in schedule.overridden if commanded >= time}
    spared |= {s.key: f"{s.name} got a later command" for s in targets if s.name in later}
    edits = [
        intents.scale(each, schedule.instances)
        if action == "scale"
        else intents.command(action, each, now)
        for each in targets
        if each.key not in spared
    ]
    changed = [e.after for e in edits if isinstance(e.after, Service) and e.after != e.before]
    after = intents.edited(snapshot, edits)
    if action != "restart":
        return _Effect(changed, [], list(spared.values()))
    check_updates(after, changed)
    return _Effect(changed, jobs_for(snapshot, changed), list(spared.values()))


def _not_to_restart(snapshot: Snapshot, services: Sequence[Service]) -> dict[str, str]:
    """Unattended, a restart must not start a service, or resume an update that was called off."""
    revisions = {service.key: service.revision for service in services}
    why = {
        copy.service: f"{copy.service} is not fully updated"
        for copy in snapshot.copies()
        if copy.is_active and copy.revision != revisions.get(copy.service, copy.revision)
    }
    updates = (job for job in snapshot.open_jobs() if job.is_update and job.service in revisions)
    why |= {job.service: _still_open(job) for job in updates}
    return why | {s.key: f"{s.name} is {s.state}" for s in services if s.state != "running"}


def _still_open(job: Job) -> str:
    return f"{job.kind} {job.id} is still open"
