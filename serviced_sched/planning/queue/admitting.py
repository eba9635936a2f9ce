"""Asking the queue about a cluster's jobs, and putting its verdicts into effect."""

from collections.abc import Sequence

from serviced_sched.model.job import Job, JobState
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.planning.queue.locks import locks_of
from serviced_sched.planning.queue.selection import Entry, Verdict, select
from serviced_sched.planning.working import WorkingState


def verdicts(snapshot: Snapshot, jobs: Sequence[Job], now: float) -> dict[str, Verdict]:
    """`jobs` are the open ones, in the order of arrival."""
    # A held service's update gives up its locks too, which would keep drains and rebalances out.
    held = {
        job.id: Verdict("queued", f"`release {job.service}`, as it is held")
        for job in jobs
        if job.is_update and (service := snapshot.services.get(job.service)) and service.held
    }
    jobs = [job for job in jobs if job.id not in held]
    running = [job for job in jobs if snapshot.status(job).state == "running"]
    if len(running) == len(jobs):
        return held
    updating = {job.service for job in running if job.is_update}

    def state_of(name: str) -> JobState | None:
        return snapshot.status(snapshot.jobs[name]).state if name in snapshot.jobs else None

    entries = [Entry(job, snapshot.status(job), locks_of(snapshot, job, updating)) for job in jobs]
    return held | select(entries, state_of, snapshot.filters.values(), snapshot.settings, now)


def admit(state: WorkingState) -> None:
    book, snapshot, now = state.jobs, state.snapshot, state.now
    for job in book.open():
        if job.cancelled:
            book.close(job, "cancelled", "by an operator", now)
    for name, (verdict, why) in verdicts(snapshot, book.open(), now).items():
        job = snapshot.jobs[name]
        if verdict == "running":
            book.start(job, now)
        elif verdict == "queued":
            book.revise(job, state=verdict, waits_for=why, admitted=None)
        elif verdict == "waiting":
            book.revise(
                job, state=verdict, waits_for=why, admitted=book.status(job).admitted or now
            )
        else:
            book.close(job, verdict, why, now)
