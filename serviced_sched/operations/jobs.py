"""Jobs, as JSON and as requests.

The queue's filter rules, as JSON and as requests.
"""

from collections import Counter
from collections.abc import Collection, Iterable
from typing import get_args

from msgspec.structs import replace

from serviced_sched.model.errors import BadInput, Blocked, NotFound, Problem, parsed_field
from serviced_sched.model.events import Event
from serviced_sched.model.job import Filter, Job, JobState, Obstacle
from serviced_sched.model.names import split_key
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.operations import settings as configuring
from serviced_sched.operations.commit import Change
from serviced_sched.operations.listings.query import EVERYTHING, WHOLE_LIST, Page, Paging, Selection
from serviced_sched.operations.listings.views import Json, move_row, slot
from serviced_sched.operations.services import Operations
from serviced_sched.planning.jobs.registry import locks_of
from serviced_sched.planning.queue import filters
from serviced_sched.planning.queue.submit import watermark
from serviced_sched.store import layout
from serviced_sched.store.records import CAUTIOUS_SETTINGS


def find_job(snapshot: Snapshot, job_id: str) -> Job:
    if job_id not in snapshot.jobs:
        raise NotFound(f"no job {job_id!r}; `jobs` lists those that are remembered")
    return snapshot.jobs[job_id]


def jobs_report(
    snapshot: Snapshot, wanted: Selection = EVERYTHING, paging: Paging = WHOLE_LIST
) -> Page:
    """A job outlives its app or its host, so those need not exist."""
    wanted.check_states(get_args(JobState))
    start = paging.start(tuple[float, int, str])
    found = sorted(
        ((*job.arrival, job.id), job)
        for job in snapshot.jobs.values()
        if wanted.has_app(split_key(job.service)[0])
        and wanted.host in (None, job.host)
        and wanted.has_state(snapshot.status(job).state)
    )
    jobs, cursor = paging.take(each for each in found if not start or each[0] > start)
    return Page((_summary(snapshot, job) for job in jobs), cursor)


def job_report(snapshot: Snapshot, job_id: str) -> Json:
    job = find_job(snapshot, job_id)
    status = snapshot.status(job)
    running = (each for each in snapshot.open_jobs() if snapshot.status(each).state == "running")
    locks = locks_of(snapshot, job, {each.service for each in running if each.is_update})
    return _summary(snapshot, job) | {
        "moves": [
            move_row(move) | {"skipped": status.skipped.get(n)} for n, move in enumerate(job.moves)
        ],
        "locks": [lock._asdict() for lock in locks] if status.is_open else [],
        "blocked": obstacles(status.blocked),
        "waivers": list(status.waivers),
    }


def queue_status(snapshot: Snapshot, apps: Collection[str] = ()) -> Json:
    """The queue's part of `status`. With `apps`, only their jobs count."""
    jobs = (job for job in snapshot.open_jobs() if not apps or split_key(job.service)[0] in apps)
    states = map(snapshot.status, jobs)
    counts = Counter("stalled" if s.stalled or s.blocked else s.state for s in states)
    return {"jobs": dict(counts), "settings": configuring.values(snapshot.settings)}


def obstacles(blocked: Iterable[Obstacle]) -> list[Json]:
    return [slot(each.service, each.index) | {"reason": each.reason} for each in blocked]


def cancel(operations: Operations, job_id: str) -> Json:
    def decide(snapshot: Snapshot, now: float) -> Change:
        job = find_job(snapshot, job_id)
        if job.cancelled or not snapshot.status(job).is_open:
            return Change(job_report(snapshot, job_id))
        news = Event(now, "cancel", f"{job.kind} {job.id}", job.service, host=job.host)
        answer = job_report(snapshot, job_id) | {"cancelling": True}
        return Change(answer, [replace(job, cancelled=True)], [news])

    return operations.commit(decide)


def reprioritise(operations: Operations, job_id: str, priority: int) -> Json:
    def decide(snapshot: Snapshot, now: float) -> Change:
        job = find_job(snapshot, job_id)
        if not snapshot.status(job).is_open:
            raise Blocked(f"job {job.id} has ended, as {snapshot.status(job).state}")
        message = f"{job.kind} {job.id} has priority {priority}"
        news = Event(now, "priority", message, job.service, host=job.host)
        answer = job_report(snapshot, job_id) | {"priority": priority}
        return Change(answer, [replace(job, priority=priority)], [news])

    return operations.commit(decide)


def _summary(snapshot: Snapshot, job: Job) -> Json:
    status = snapshot.status(job)
    subject = slot(job.service, None) if job.service else {"app": None, "service": None}
    return {
        "id": job.id,
        "kind": job.kind,
        "state": status.state,
        "app": subject["app"],
        "service": subject["service"],
        "host": job.host or None,
        "pool": job.pool or None,
        "reason": job.reason,
        "priority": job.priority,
        "after": [each.job + f":{','.join(each.states)}" * bool(each.states) for each in job.after],
        "by": job.by or None,
        "waits_for": status.waits_for or None,
        "done": status.done,
        "total": status.total,
        "message": status.message,
        "stalled": status.stalled or bool(status.blocked and status.is_open),
        "cancelling": job.cancelled and status.is_open,
        "submitted": job.submitted,
        "started": status.started,
        "ended": status.ended,
    }


_MAX_FILTERS = 100


def filters_report(snapshot: Snapshot) -> list[Json]:
    return [_row(rule) for rule in filters.in_order(snapshot.filters.values())]


def add(operations: Operations, wanted: Filter) -> Json:
    parsed_field("when", filters.check_condition, wanted.when)
    if (wanted.action == "rate-limit") != (wanted.limit > 0):
        raise BadInput(Problem("is needed for rate-limit, and only for that", "limit"))

    def decide(snapshot: Snapshot, now: float) -> Change:
        if len(snapshot.filters) >= _MAX_FILTERS:
            raise BadInput(f"there are {_MAX_FILTERS} filters already; remove some")
        number = 1 + max([snapshot.settings.last_filter, *map(int, snapshot.filters)])
        rule = replace(wanted, id=str(number), watermark=watermark(snapshot))
        news = f"{filters.describe(rule)} added: {rule.action} {rule.when or 'every job'}"
        return Change(_row(rule), [rule], [Event(now, "filter", news)])

    return operations.commit(decide)


def remove(operations: Operations, name: str) -> Json:
    def decide(snapshot: Snapshot, now: float) -> Change:
        if not (rule := snapshot.filters.get(name)):
            raise NotFound(f"no filter {name!r}; `jobs filters` lists them")
        news = Event(now, "filter", f"{filters.describe(rule)} removed")
        settings = snapshot.settings
        # Unreadable settings are for the operator to replace, not for this command.
        is_noted = settings is CAUTIOUS_SETTINGS or settings.last_filter >= int(name)
        records = [] if is_noted else [replace(settings, last_filter=int(name))]
        return Change(_row(rule), records, [news], [layout.key(layout.FILTERS, name)])

    return operations.commit(decide)


def _row(rule: Filter) -> Json:
    return {
        "id": rule.id,
        "action": rule.action,
        "when": rule.when,
        "limit": rule.limit or None,
        "priority": rule.priority,
        "reason": rule.reason,
    }
