"""Decides which jobs run next, and records that in their statuses.

A queued job first gets one of a limited number of job slots, then its locks, and then it runs.
"""

import heapq
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from serviced_sched.model.cluster import Settings
from serviced_sched.model.job import OPEN_STATES, Filter, Job, JobState, JobStatus, rate_limits
from serviced_sched.model.reasons import Reason
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.model.units import counted
from serviced_sched.planning.jobs.registry import HANDLERS, locks_of
from serviced_sched.planning.queue import filters
from serviced_sched.planning.queue.locks import LockHolders, Locks
from serviced_sched.planning.state import PlanState

# After this many seconds in the queue, a job's conflicts no longer count, only its position.
AGEING_TIME = 900.0

_Bucket = tuple[str, int]  # A bucket is a rate limit's name, and how many jobs it allows.


class Entry(NamedTuple):
    job: Job
    status: JobStatus
    locks: Locks

    @property
    def is_stuck(self) -> bool:
        return self.status.state == "running" and (self.status.stalled or self.status.idle)


class Admission(NamedTuple):
    """The state that a job is to have, and what it waits for or why it has ended."""

    state: JobState
    why: str = ""


class BrokenDependency(NamedTuple):
    """A job that has ended in a state which a job that depends on it does not accept."""

    job: str
    state: JobState | None  # This is None if there is no such job.

    def __str__(self) -> str:
        return f"it depends on job {self.job}, which is {self.state or 'unknown'}"


def admit(state: PlanState) -> None:
    """Starts the open jobs that may run, and updates the statuses of the others."""
    jobs, snapshot, now = state.jobs, state.snapshot, state.now
    for job in jobs.open():
        if job.cancelled:
            jobs.close(job, "cancelled", "by an operator", now)
    for name, (next_state, why) in decide_admissions(snapshot, jobs.open(), now).items():
        job = snapshot.jobs[name]
        if next_state == "running":
            jobs.start(job, now)
        elif next_state == "queued":
            jobs.revise(job, state=next_state, waits_for=why, admitted=None)
        elif next_state == "waiting":
            jobs.revise(
                job, state=next_state, waits_for=why, admitted=jobs.status(job).admitted or now
            )
        else:
            jobs.close(job, next_state, why, now)


def decide_admissions(snapshot: Snapshot, jobs: Sequence[Job], now: float) -> dict[str, Admission]:
    """Returns the next state of each job that is not running, or whose service is held.

    `jobs` are the open jobs, in the order of arrival.
    """
    # The update of a held service also releases its locks, which would block drains and rebalances.
    held = {
        job.id: Admission("queued", f"`release {job.service}`, as it is held")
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
    return held | select_jobs(entries, state_of, snapshot.filters.values(), snapshot.settings, now)


def select_jobs(
    entries: Sequence[Entry],
    state_of: Callable[[str], JobState | None],
    filter_rules: Collection[Filter],
    settings: Settings,
    now: float,
) -> dict[str, Admission]:
    """Returns the next state of each open job that does not run yet.

    `entries` are in the order of arrival.
    """
    rules = filters.match_filters(filter_rules, [entry.job for entry in entries])
    running = [entry for entry in entries if entry.status.state == "running"]
    admissions, waiting, queued = {}, list[Entry](), list[Entry]()
    for entry in (entry for entry in entries if entry.status.state != "running"):
        job = entry.job
        if admission := _check_filter(rules.get(job.id)) or _check_dependencies(job, state_of):
            admissions[job.id] = admission
        else:
            (waiting if entry.status.state == "waiting" else queued).append(entry)
    waiting.sort(key=lambda entry: entry.status.admitted or 0)
    slots = _JobSlots(running, waiting, rules, settings)
    for entry, why in slots.admit(queued, now):
        if why:
            admissions[entry.job.id] = Admission("queued", why.text)
        else:
            waiting.append(entry)
    waiting.sort(key=lambda entry: (not HANDLERS[entry.job.kind].is_urgent, entry.job.priority))
    return admissions | _grant_locks(running, waiting)


def find_broken_dependency(
    job: Job, state_of: Callable[[str], JobState | None]
) -> BrokenDependency | None:
    for dependency in job.after:
        state = state_of(dependency.job)
        if state not in (*OPEN_STATES, *(dependency.states or ("done", "failed"))):
            return BrokenDependency(dependency.job, state)
    return None


class _JobSlots:
    """Hands out job slots, within `max-running-jobs` and the rate limits.

    A job keeps its slot while it waits for locks, unless only an operator can unblock it.
    """

    def __init__(
        self,
        running: list[Entry],
        waiting: list[Entry],
        rules: dict[str, Filter],
        settings: Settings,
    ) -> None:
        self._rules, self._settings = rules, settings
        self._stuck = _holders(entry for entry in running if entry.is_stuck)
        self._admitted = LockHolders()
        self._taken = 0
        self._buckets: Counter[_Bucket] = Counter()
        # These buckets hold a job that is stuck, or that waits for a stuck job.
        self._blocked_buckets: set[_Bucket] = set()
        for entry in (*running, *waiting):
            self._take(entry)

    def admit(self, queued: list[Entry], now: float) -> Iterator[tuple[Entry, Reason | None]]:
        """Yields the queued jobs in turn, each with the reason why it gets no slot, or None.

        A job's weight also counts its conflicts with the jobs that were admitted earlier in this
        call.
        """
        heap = [(entry.job.priority, 0.0, n) for n, entry in enumerate(queued)]
        heapq.heapify(heap)
        while heap:
            priority, known_weight, n = heapq.heappop(heap)
            entry = queued[n]
            if why := self._why_no_slot(entry.job):
                if now - entry.job.submitted >= AGEING_TIME:
                    self._reserve_places(entry.job)
                yield entry, why
            elif (weight := self._weight(entry, now)) > known_weight:  # Weights only rise.
                heapq.heappush(heap, (priority, weight, n))
            else:
                self._take(entry)
                yield entry, None

    def _weight(self, entry: Entry, now: float) -> float:
        """Returns how much the job conflicts with the admitted jobs. Lower weights go first."""
        if not self._settings.predictive_queue:
            return 0.0
        age_factor = max(0.0, 1 - (now - entry.job.submitted) / AGEING_TIME)
        return self._admitted.contention(entry.locks) * age_factor

    def _why_no_slot(self, job: Job) -> Reason | None:
        for name, size in self._full_buckets(self._buckets_of(job)):
            text = f"its turn under {name}, which allows {counted(size, 'job')} at once"
            return Reason("paced", text)
        limit = self._settings.max_running_jobs
        if self._taken >= limit and not HANDLERS[job.kind].is_urgent:
            return Reason("paced", f"a slot: max-running-jobs is {limit}")
        return None

    def _reserve_places(self, job: Job) -> None:
        """Reserves a place for the job under each of its rate limits that has room.

        Otherwise, a job that is under two limits might never find room in both at once.
        """
        buckets = self._buckets_of(job)
        if (full := self._full_buckets(buckets)) and self._blocked_buckets.isdisjoint(full):
            self._buckets.update(buckets.difference(full))

    def _full_buckets(self, buckets: set[_Bucket]) -> list[_Bucket]:
        return sorted(bucket for bucket in buckets if self._buckets[bucket] >= bucket[1])

    def _take(self, entry: Entry) -> None:
        buckets = self._buckets_of(entry.job)
        self._admitted.add(entry.job, entry.locks)
        self._buckets.update(buckets)
        if entry.is_stuck or self._stuck.conflict(entry.locks):
            self._blocked_buckets |= buckets
        else:
            self._taken += 1

    def _buckets_of(self, job: Job) -> set[_Bucket]:
        buckets = rate_limits(job.reason)
        if (rule := self._rules.get(job.id)) and rule.action == "rate-limit":
            buckets.add((filters.describe(rule), rule.limit))
        return buckets


def _check_filter(rule: Filter | None) -> Admission | None:
    if rule and rule.action == "reject":
        return Admission("rejected", f"by {filters.describe(rule)}")
    if rule and rule.action == "pause":
        return Admission("queued", f"the removal of {filters.describe(rule)}, which pauses it")
    return None


def _check_dependencies(job: Job, state_of: Callable[[str], JobState | None]) -> Admission | None:
    if broken := find_broken_dependency(job, state_of):
        was_cancelled = broken.state in ("cancelled", "superseded", "rejected")
        return Admission("cancelled" if was_cancelled else "failed", str(broken))
    for dependency in job.after:
        if state_of(dependency.job) in OPEN_STATES:
            return Admission("queued", f"job {dependency.job} to end")
    return None


def _grant_locks(running: list[Entry], waiting: list[Entry]) -> dict[str, Admission]:
    """Decides which waiting jobs get their locks and run.

    A job never overtakes an earlier job that it conflicts with, because shared locks could then
    starve an exclusive one. But a job that waits for a stuck job keeps no place in the line,
    because it might block the job that fixes the problem.
    """
    stuck = _holders(entry for entry in running if entry.is_stuck)
    holding, ahead, admissions = _holders(running), LockHolders(), {}
    for entry in waiting:
        if why := _find_blocker(entry, stuck, "has stalled and holds"):
            admissions[entry.job.id] = Admission("waiting", why.text)
        elif why := _find_blocker(entry, holding) or _find_blocker(
            entry, ahead, "is ahead of it for"
        ):
            admissions[entry.job.id] = Admission("waiting", why.text)
            ahead.add(entry.job, entry.locks)
        else:
            admissions[entry.job.id] = Admission("running")
            holding.add(entry.job, entry.locks)
    return admissions


def _holders(entries: Iterable[Entry]) -> LockHolders:
    holders = LockHolders()
    for entry in entries:
        holders.add(entry.job, entry.locks)
    return holders


def _find_blocker(entry: Entry, others: LockHolders, verb: str = "holds") -> Reason | None:
    if found := others.conflict(entry.locks):
        job, lock = found
        return Reason("gated", f"{job.kind} {job.id}, which {verb} {lock}")
    return None
