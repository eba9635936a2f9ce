"""Keeps track of the open jobs, and records the planner's changes to them."""

from collections.abc import Iterable, Iterator
from typing import Any

from msgspec.structs import replace

from serviced_sched.model.assignment import Assignment
from serviced_sched.model.job import AUTOMATIC, Job, JobState, JobStatus, job_number
from serviced_sched.model.service import Service
from serviced_sched.model.snapshot import Snapshot

# A job's status lists at most this many obstacles or waivers. A preview lists them all.
MAX_LISTED = 200


class JobIndex:
    """Finds open jobs quickly. `take_edits` returns the new jobs and statuses to store."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._open: dict[str, Job] = {}
        self._updates: dict[str, dict[str, Job]] = {}  # These are each service's open updates.
        self._last_ended: dict[str, Job] = {}  # This is each service's last finished update.
        self._moving: set[tuple[str, int | None]] | None = None
        # This is cached, because it is read once for each instance that is moving.
        self._running: list[Job] | None = None
        self._submitted: list[Job] = []
        self._revised: dict[str, JobStatus] = {}
        numbers = (job_number(name) for name in snapshot.jobs if name.startswith(AUTOMATIC))
        self._last_number = max(numbers, default=0)
        for job in sorted(snapshot.jobs.values(), key=lambda job: snapshot.status(job).ended or 0):
            self.set_job(job)
            if job.is_update and job.id not in self._open:
                self._last_ended[job.service] = job

    def set_job(self, job: Job) -> None:
        self._snapshot.jobs[job.id] = job
        if self.status(job).is_open:
            self._open[job.id] = job
            if job.is_update:
                self._updates.setdefault(job.service, {})[job.id] = job
            self._moving = self._running = None

    def submit(self, job: Job, now: float) -> Job:
        """Adds a job that the leader creates itself, and gives it an id."""
        self._last_number += 1
        job = replace(job, id=f"{AUTOMATIC}{self._last_number}", submitted=now)
        self._submitted.append(job)
        self.set_job(job)
        return job

    def status(self, job: Job) -> JobStatus:
        return self._snapshot.status(job)

    def open(self) -> list[Job]:
        """Returns the open jobs, in the order of their arrival."""
        return sorted(self._open.values(), key=lambda job: job.arrival)

    def running(self) -> list[Job]:
        if self._running is None:
            self._running = [job for job in self.open() if self.status(job).state == "running"]
        return self._running

    def update_of(self, service: str) -> Job | None:
        return next(iter(self.updates_of(service)), None)

    def updates_of(self, service: str) -> list[Job]:
        """Returns a service's open updates.

        There is more than one only between a command and the step that notices it.
        """
        return list(self._updates.get(service, {}).values())

    def is_updating(self, service: str) -> bool:
        return any(self.status(job).state == "running" for job in self.updates_of(service))

    def blocking_update(self, service: Service) -> Job | None:
        """Returns the service's last update, if it ended in a way that blocks further updates."""
        job = self._last_ended.get(service.key)
        return job if job and self._snapshot.blocks_updates(job) else None

    def wants_moved(self, assignment: Assignment) -> bool:
        """Returns whether a running job is to move the assignment."""
        if self._moving is None:
            self._moving = set(self._find_moves())
        host = assignment.host
        return (host, assignment.serial) in self._moving or (host, None) in self._moving

    def start(self, job: Job, now: float) -> None:
        admitted = self.status(job).admitted or now
        self.revise(
            job, state="running", waits_for="", admitted=admitted, started=now, progressed=now
        )

    def revise(self, job: Job, **changes: Any) -> None:
        before = self.status(job)
        if (status := replace(before, **changes)) != before:
            self._snapshot.progress[job.id] = self._revised[job.id] = status
            if (status.state, status.skipped) != (before.state, before.skipped):
                self._moving = self._running = None

    def add_waivers(self, job: Job, moved: Assignment, waivers: Iterable[str]) -> None:
        waived = (f"{moved.service}/{moved.index}: {waiver}" for waiver in waivers)
        self.revise(job, waivers=(*self.status(job).waivers, *waived)[:MAX_LISTED])

    def close(self, job: Job, state: JobState, message: str, now: float) -> None:
        self.revise(
            job, state=state, message=message, ended=now, stalled=False, idle=False, waits_for=""
        )
        self.revise(job, data_message="")
        del self._open[job.id]
        if job.is_update:
            self._last_ended[job.service] = self._updates[job.service].pop(job.id)
            if not self._updates[job.service]:
                del self._updates[job.service]

    def take_edits(self) -> tuple[list[Job], dict[str, JobStatus]]:
        edits = self._submitted, self._revised
        self._submitted, self._revised = [], {}
        return edits

    def _find_moves(self) -> Iterator[tuple[str, int | None]]:
        """Yields a host and a serial for each move. None stands for all serials of the host."""
        for job in self.running():
            if job.traits.empties_host:
                yield job.host, None
                continue
            skipped = self.status(job).skipped
            yield from ((m.source, m.serial) for n, m in enumerate(job.moves) if n not in skipped)
