"""Numbers and checks the jobs that operators submit, before they are stored."""

from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from serviced_sched.model.errors import Blocked, NotFound
from serviced_sched.model.job import (
    NO_OPTIONS,
    Job,
    JobOptions,
    JobState,
    check_reason,
    job_number,
    last_ids,
)
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.planning.queue import filters
from serviced_sched.planning.queue.admission import decide_admissions, find_broken_dependency


def last_job_numbers(snapshot: Snapshot) -> tuple[int, int]:
    """Returns the number of the last job from the API, and of the last job from a leader."""
    last = last_ids(snapshot.jobs)
    return job_number(last.get(False, "0")), job_number(last.get(True, "0"))


def number_jobs(snapshot: Snapshot, jobs: Iterable[Job], now: float) -> list[Job]:
    first = last_job_numbers(snapshot)[0] + 1
    return [replace(job, id=str(n), submitted=now) for n, job in enumerate(jobs, first)]


def predict_waits(snapshot: Snapshot, new: Sequence[Job], now: float) -> dict[str, str]:
    """Returns what each new job would wait for, by job id. Jobs that would run are left out."""
    updated_services = {job.service for job in new if job.is_update}
    others = (
        job
        for job in snapshot.open_jobs()
        if not (job.is_update and job.service in updated_services)
    )
    ahead = sorted((job for job in others if not job.cancelled), key=lambda job: job.submitted)
    found = decide_admissions(snapshot, [*ahead, *new], now) if new else {}
    return {job.id: found[job.id].why for job in new if found[job.id].why}


def check_and_number_jobs(
    snapshot: Snapshot, jobs: Sequence[Job], now: float, by: str, options: JobOptions = NO_OPTIONS
) -> list[Job]:
    """Returns the jobs with their ids and options, ready to store.

    Raises Blocked if one of them could never run, so that nothing is stored.
    """
    check_reason(options.reason)
    for dependency in options.after:
        if dependency.job not in snapshot.jobs:
            raise NotFound(f"no job {dependency.job!r} to come after; `jobs` lists them")
    fields = {"by": by, "priority": options.priority, "after": options.after}
    with_options = (replace(job, reason=options.reason or job.reason, **fields) for job in jobs)
    new = number_jobs(snapshot, with_options, now)
    rules = filters.match_filters(snapshot.filters.values(), new)
    updated_services = {job.service for job in new if job.is_update}

    def expected_state(name: str) -> JobState:
        other, status = snapshot.jobs[name], snapshot.status(snapshot.jobs[name])
        if status.is_open and other.cancelled:
            return "cancelled"
        is_replaced = status.is_open and other.is_update and other.service in updated_services
        return "superseded" if is_replaced else status.state

    for job in new:
        if broken := find_broken_dependency(job, expected_state):
            message = f"the {job.kind} could never run, so nothing was changed: {broken}"
            is_any_open = any(snapshot.status(snapshot.jobs[d.job]).is_open for d in job.after)
            if is_any_open and broken.state == "superseded":
                message += (
                    "; an update supersedes its service's open one, so `jobs watch` that first"
                )
            raise Blocked(message)
        if (rule := rules.get(job.id)) and rule.action == "reject":
            subject = job.service or job.host or job.pool or "the cluster"
            raise Blocked(
                f"{filters.describe(rule)} rejects the {job.kind} of {subject}, so nothing was "
                "changed; `jobs filters` lists the rules"
            )
    return new
