"""The operations on jobs, and the functions with which other commands submit a job."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import TypeVar, get_args

from msgspec.structs import replace

from serviced_sched.model import api
from serviced_sched.model.errors import Blocked, NotFound
from serviced_sched.model.events import Event
from serviced_sched.model.job import Job, JobOptions, JobState, Obstacle
from serviced_sched.model.names import split_key
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.operations import setting_values
from serviced_sched.operations.listings.query import (
    EVERYTHING,
    WHOLE_LIST,
    ListRequest,
    Page,
    Paging,
    Selection,
)
from serviced_sched.operations.listings.rows import move_row, slot_with_reason, sort_counts
from serviced_sched.operations.operation import Change, ClusterView, CommandRequest, command, query
from serviced_sched.operations.permissions import app_of, check_app
from serviced_sched.planning.jobs.registry import locks_of
from serviced_sched.planning.queue.locks import Lock
from serviced_sched.planning.queue.submit import check_and_number_jobs, predict_waits
from serviced_sched.store.transactions import Record

_Report = TypeVar("_Report", api.MovePlan, api.RebalanceResult)


class JobRequest(CommandRequest, frozen=True):
    job_id: str


class PriorityRequest(JobRequest, frozen=True):
    priority: int


@query("viewer", per_app=True)
def list_jobs(cluster: ClusterView, request: ListRequest) -> Page[api.JobRow]:
    selection = request.selection._replace(within=cluster.token.apps)
    return jobs_report(cluster.snapshot, selection, request.paging)


@query("viewer", per_app=True)
def show_job(cluster: ClusterView, request: JobRequest) -> api.JobDetail:
    return _job_detail(cluster.snapshot, _find_job(cluster, request.job_id))


@command("operator", per_app=True)
def cancel(cluster: ClusterView, request: JobRequest) -> Change[api.JobDetail]:
    job = _find_job(cluster, request.job_id)
    detail = _job_detail(cluster.snapshot, job)
    if job.cancelled or not cluster.snapshot.status(job).is_open:
        return Change(detail)
    detail["cancelling"] = True
    event = Event(cluster.now, "cancel", f"{job.kind} {job.id}", job.service, host=job.host)
    return Change(detail, [replace(job, cancelled=True)], [event])


@command("operator", per_app=True)
def reprioritise(cluster: ClusterView, request: PriorityRequest) -> Change[api.JobDetail]:
    snapshot, job = cluster.snapshot, _find_job(cluster, request.job_id)
    if not snapshot.status(job).is_open:
        raise Blocked(f"job {job.id} has ended, as {snapshot.status(job).state}")
    message = f"{job.kind} {job.id} has priority {request.priority}"
    event = Event(cluster.now, "priority", message, job.service, host=job.host)
    detail = _job_detail(snapshot, job)
    detail["priority"] = request.priority
    return Change(detail, [replace(job, priority=request.priority)], [event])


def prepare_jobs(
    cluster: ClusterView, jobs: Sequence[Job], options: JobOptions
) -> tuple[list[Job], list[str]]:
    """Returns the jobs as they are to be stored, and a warning if any will have to wait."""
    new = check_and_number_jobs(cluster.snapshot, jobs, cluster.now, cluster.token.name, options)
    if not (waits := predict_waits(cluster.snapshot, new, cluster.now)):
        return new, []
    job_id, why = next(iter(waits.items()))
    others = f" (and {len(waits) - 1} more will wait)" if len(waits) > 1 else ""
    return new, [f"job {job_id} will wait for {why}{others}"]


def submit_job(
    cluster: ClusterView,
    job: Job,
    options: JobOptions,
    report: _Report,
    other_records: Sequence[Record] = (),
) -> Change[_Report]:
    """Returns the change that stores a job. Its answer is the report with the job's id."""
    (new,), warnings = prepare_jobs(cluster, [job], options)
    if warnings:  # The job has to wait, so its moves may be out of date when it starts.
        new = replace(new, planned=None)
    answer = report.copy()
    answer["job"], answer["warnings"] = new.id, report["warnings"] + warnings
    return Change(answer, [*other_records, new], [request_event(new, cluster.now)])


def request_event(job: Job, now: float) -> Event:
    return Event(now, job.kind, f"requested, as job {job.id}", job.service, host=job.host)


def jobs_report(
    snapshot: Snapshot, selection: Selection = EVERYTHING, paging: Paging = WHOLE_LIST
) -> Page[api.JobRow]:
    """Returns a page of the selected jobs.

    The selected app or host need not exist, since a job is kept after they are removed.
    """
    selection.check_states(get_args(JobState))
    start = paging.start(tuple[float, int, str])
    found = sorted(
        ((*job.arrival, job.id), job)
        for job in snapshot.jobs.values()
        if selection.has_app(split_key(job.service)[0])
        and selection.host in (None, job.host)
        and selection.has_state(snapshot.status(job).state)
    )
    jobs, cursor = paging.take(each for each in found if not start or each[0] > start)
    return Page((_job_row(snapshot, job) for job in jobs), cursor)


def queue_status(snapshot: Snapshot, apps: Collection[str] = ()) -> api.QueueStatus:
    """Returns the queue's part of `status`. With `apps`, only their jobs count."""
    jobs = (job for job in snapshot.open_jobs() if not apps or split_key(job.service)[0] in apps)
    counts = Counter[api.CountedJobState](
        "stalled" if status.stalled or status.blocked else status.state
        for status in map(snapshot.status, jobs)
    )
    return {
        "jobs": sort_counts(counts),
        "settings": setting_values.settings_by_name(snapshot.settings),
    }


def obstacle_rows(blocked: Iterable[Obstacle]) -> list[api.SlotWithReason]:
    return [slot_with_reason(each.service, each.index, each.reason) for each in blocked]


def _find_job(cluster: ClusterView, job_id: str) -> Job:
    if not (job := cluster.snapshot.jobs.get(job_id)):
        raise NotFound(f"no job {job_id!r}; `jobs` lists those that are remembered")
    check_app(cluster.token, app_of(job))
    return job


def _job_detail(snapshot: Snapshot, job: Job) -> api.JobDetail:
    status = snapshot.status(job)
    running = (each for each in snapshot.open_jobs() if snapshot.status(each).state == "running")
    locks = locks_of(snapshot, job, {each.service for each in running if each.is_update})
    return {
        **_job_row(snapshot, job),
        "moves": [
            {**move_row(move), "skipped": status.skipped.get(n)} for n, move in enumerate(job.moves)
        ],
        "locks": [_lock_row(lock) for lock in locks] if status.is_open else [],
        "blocked": obstacle_rows(status.blocked),
        "waivers": list(status.waivers),
    }


def _lock_row(lock: Lock) -> api.ServiceLock | api.ClusterLock:
    if lock.level == "service":
        return api.ServiceLock(level="service", name=lock.name, exclusive=lock.exclusive)
    return api.ClusterLock(level=lock.level, name=lock.name, exclusive=lock.exclusive)


def _job_row(snapshot: Snapshot, job: Job) -> api.JobRow:
    status = snapshot.status(job)
    app, service = split_key(job.service) if job.service else (None, None)
    return {
        "id": job.id,
        "kind": job.kind,
        "state": status.state,
        "app": app,
        "service": service,
        "host": job.host or None,
        "pool": job.pool or None,
        "reason": job.reason,
        "priority": job.priority,
        "after": [f"{d.job}:{','.join(d.states)}" if d.states else d.job for d in job.after],
        "by": job.by or None,
        "waits_for": status.waits_for or None,
        "done": status.done,
        "total": status.total,
        "copied_bytes": status.copied_bytes,
        "total_bytes": status.total_bytes,
        "message": "; ".join(filter(None, (status.data_message, status.message))),
        "stalled": status.stalled or bool(status.blocked and status.is_open),
        "cancelling": job.cancelled and status.is_open,
        "submitted": job.submitted,
        "started": status.started,
        "ended": status.ended,
    }
