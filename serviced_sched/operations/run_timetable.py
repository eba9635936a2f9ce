"""Starts the run of a scheduled service when it is due, and returns what the leader must store."""

from collections.abc import Sequence
from math import inf

from msgspec.structs import replace

from serviced_sched.model.names import run_name
from serviced_sched.model.run import MAX_OPEN_RUNS, Run, Timetable
from serviced_sched.model.schedule import Schedule
from serviced_sched.model.service import PER_HOST, Service
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.model.units import format_duration
from serviced_sched.operations.cron import due_occurrence, next_occurrence
from serviced_sched.planning.runs.applied import HostFinder, cancelled, open_runs
from serviced_sched.planning.runs.derive import batch_run

# An occurrence that is later than this has been missed. A change of leader takes much less.
MISSED_AFTER = 300.0
# A run whose retry has been due for this long, and has found no host, gives way to the next run.
_RETRY_PATIENCE = 300.0


def next_run_time(service: Service) -> float:
    """Returns the first occurrence that has not been handled, or infinity if none is to come."""
    schedule = _as_schedule(service)
    return next_occurrence(schedule, schedule.handled) if schedule else inf


def start_scheduled_run(
    snapshot: Snapshot,
    service: Service,
    runs: Sequence[Service],
    number: int,
    find_hosts: HostFinder,
    now: float,
) -> list[Service]:
    """Returns the records that start the service's run as `number`, or none if none is due.

    They must be stored in one commit, so that each occurrence starts once. `runs` are the
    service's live runs. An occurrence that is skipped gets a run too, which starts no task, so
    that the history shows it.
    """
    schedule, timetable = _as_schedule(service), service.schedule
    if not (schedule and timetable and service.batch):
        return []
    if (time := due_occurrence(schedule, now)) is None:
        return []
    handled = replace(service, cursor=replace(service.cursor, handled=time))
    # A rollback of the store takes the cursor back, but keeps the history.
    recent = (run_name(service.key, n) for n in range(max(number - MAX_OPEN_RUNS, 1), number))
    if any(key in snapshot.runs and snapshot.runs[key].run.occurrence == time for key in recent):
        return [handled]
    earlier = open_runs(snapshot, runs)
    # A run that cannot place its task, or the retry of one, must not block this one.
    has_tasks = {each.service for each in snapshot.assignments()} if earlier else set()
    under_way = [each for each in earlier if each.key in has_tasks or _goes_on(snapshot, each, now)]
    is_queued = bool(under_way) and timetable.overlap == "queue"  # They wait as they are meant to.
    ended = [
        cancelled(each, f"run {number} takes its place", "skipped")
        if is_queued
        else _given_way(snapshot, each)
        for each in earlier
        if each not in under_way
    ]
    skipped = _why_skipped(service, timetable, under_way, now - time)
    if timetable.overlap == "replace":
        ended += (cancelled(each, f"run {number} replaces it") for each in under_way)
    run = Run(
        number,
        "schedule",
        now,
        occurrence=time,
        hosts=find_hosts(service) if service.batch.completions == PER_HOST else (),
        is_exclusive=timetable.overlap != "allow",
        follows_service=True,
        ending="skipped" if skipped else None,
        why=skipped,
    )
    return [
        *(() if skipped else ended),
        handled,
        batch_run(service, run),
    ]


def _as_schedule(service: Service) -> Schedule | None:
    """Returns the times of a running service. It has none while it is stopped."""
    if not (timetable := service.schedule) or service.state != "running":
        return None
    since = max(service.cursor.handled, service.state_since)
    return Schedule(
        service.key, "start", cron=timetable.cron, timezone=timetable.timezone, handled=since
    )


def _goes_on(snapshot: Snapshot, run: Service, now: float) -> bool:
    """Whether a run that has no task on any host is only between tasks."""
    status = snapshot.run_status(run)
    last_end = max((each.ended for each in status.attempts), default=now)
    retry_times = (max(r.not_before, last_end) for r in status.retrying.values() if r.failures)
    return status.started is not None and now - max(retry_times, default=now) <= _RETRY_PATIENCE


def _given_way(snapshot: Snapshot, run: Service) -> Service:
    reasons = [waiting.reason for waiting in snapshot.waiting.get(run.key, ())]
    what = "it" if snapshot.run_status(run).started is None else "its retry"
    why = ": ".join([f"{what} had not started when the next run was due", *reasons[:1]])
    return cancelled(run, why, "failed")


def _why_skipped(
    service: Service, timetable: Timetable, earlier: Sequence[Service], delay: float
) -> str:
    if service.held:
        return "its service was held"
    if timetable.missed == "skip" and delay > MISSED_AFTER:
        return f"it would have been {format_duration(delay)} late"
    if len(earlier) >= MAX_OPEN_RUNS:
        return f"{MAX_OPEN_RUNS} earlier runs had not ended"
    if earlier and earlier[0].run and timetable.overlap == "skip":
        return f"run {earlier[0].run.number} had not ended"
    return ""
