"""Decides which jobs run next, and records that in their statuses.

A queued job first gets one of a limited number of slots, then its locks, and then it runs.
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
from serviced_sched.planning.queue import filters as filtering
from serviced_sched.planning.queue.locks import Holders, Locks
from serviced_sched.planning.state import PlanState

AGEING = 900.0  # after this long in the queue, only its place in it counts

_Bucket = tuple[str, int]  # a rate limit, and how many jobs it allows


class Entry(NamedTuple):
    job: Job
    status: JobStatus
    locks: Locks

    @property
    def is_stuck(self) -> bool:
        return self.status.state == "running" and (self.status.stalled or self.status.idle)


class Admission(NamedTuple):
    state: JobState
    why: str = ""


class BrokenDependency(NamedTuple):
    """A job that has ended in a state which a job that depends on it does not accept."""

    job: str
    state: JobState | None  # None if there is no such job

    def __str__(self) -> str:
        return f"it depends on job {self.job}, which is {self.state or 'unknown'}"


def admit(state: PlanState) -> None:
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


def verdicts(snapshot: Snapshot, jobs: Sequence[Job], now: float) -> dict[str, Admission]:
    """`jobs` are the open ones, in the order of arrival."""
    # A held service's update gives up its locks too, which would keep drains and rebalances out.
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
    return held | select(entries, state_of, snapshot.filters.values(), snapshot.settings, now)


def select(
    entries: Sequence[Entry],
    state_of: Callable[[str], JobState | None],
    filters: Collection[Filter],
    settings: Settings,
    now: float,
) -> dict[str, Admission]:
    """For each open job that does not run yet. `entries` are in the order of arrival."""
    rules = filtering.deciding(filters, [entry.job for entry in entries])
    running = [entry for entry in entries if entry.status.state == "running"]
    verdicts, waiting, queued = {}, list[Entry](), list[Entry]()
    for entry in (entry for entry in entries if entry.status.state != "running"):
        job = entry.job
        if verdict := _filtered(rules.get(job.id)) or _check_dependencies(job, state_of):
            verdicts[job.id] = verdict
        else:
            (waiting if entry.status.state == "waiting" else queued).append(entry)
    waiting.sort(key=lambda entry: entry.status.admitted or 0)
    slots = _Slots(running, waiting, rules, settings)
    for entry, why in slots.admit(queued, now):
        if why:
            verdicts[entry.job.id] = Admission("queued", why.text)
        else:
            waiting.append(entry)
    waiting.sort(key=lambda entry: (not HANDLERS[entry.job.kind].is_urgent, entry.job.priority))
    return verdicts | _lock(running, waiting)


def find_broken_dependency(
    job: Job, state_of: Callable[[str], JobState | None]
) -> BrokenDependency | None:
    for dependency in job.after:
        state = state_of(dependency.job)
        if state not in (*OPEN_STATES, *(dependency.states or ("done", "failed"))):
            return BrokenDependency(dependency.job, state)
    return None


class _Slots:
    """A job keeps its slot while it waits for locks, unless nothing but an operator can help it."""

    def __init__(
        self,
        running: list[Entry],
        waiting: list[Entry],
        rules: dict[str, Filter],
        settings: Settings,
    ) -> None:
        self._rules, self._settings = rules, settings
        self._stuck = _holders(entry for entry in running if entry.is_stuck)
        self._admitted = Holders()
        self._taken = 0
        self._buckets: Counter[_Bucket] = Counter()
        self._clogged: set[_Bucket] = set()  # by a job that is stuck, or behind one
        for entry in (*running, *waiting):
            self._take(entry)

    def admit(self, queued: list[Entry], now: float) -> Iterator[tuple[Entry, Reason | None]]:
        """Each in its turn, with why it gets no slot. Those picked before it weigh on it too."""
        heap = [(entry.job.priority, 0.0, n) for n, entry in enumerate(queued)]
        heapq.heapify(heap)
        while heap:
            priority, weighed, n = heapq.heappop(heap)
            entry = queued[n]
            if why := self._why_not(entry.job):
                if now - entry.job.submitted >= AGEING:
                    self._keep_places(entry.job)
                yield entry, why
            elif (weight := self._weight(entry, now)) > weighed:  # weights only rise
                heapq.heappush(heap, (priority, weight, n))
            else:
                self._take(entry)
                yield entry, None

    def _weight(self, entry: Entry, now: float) -> float:
        if not self._settings.predictive_queue:
            return 0.0
        youth = max(0.0, 1 - (now - entry.job.submitted) / AGEING)
        return self._admitted.contention(entry.locks) * youth

    def _why_not(self, job: Job) -> Reason | None:
        for name, size in self._full(self._buckets_of(job)):
            text = f"its turn under {name}, which allows {counted(size, 'job')} at once"
            return Reason("paced", text)
        most = self._settings.max_running_jobs
        if self._taken >= most and not HANDLERS[job.kind].is_urgent:
            return Reason("paced", f"a slot: max-running-jobs is {most}")
        return None

    def _keep_places(self, job: Job) -> None:
        """Otherwise one that is under two limits might never find room in both at once."""
        buckets = self._buckets_of(job)
        if (full := self._full(buckets)) and self._clogged.isdisjoint(full):
            self._buckets.update(buckets.difference(full))

    def _full(self, buckets: set[_Bucket]) -> list[_Bucket]:
        return sorted(bucket for bucket in buckets if self._buckets[bucket] >= bucket[1])

    def _take(self, entry: Entry) -> None:
        buckets = self._buckets_of(entry.job)
        self._admitted.add(entry.job, entry.locks)
        self._buckets.update(buckets)
        if entry.is_stuck or self._stuck.conflict(entry.locks):
            self._clogged |= buckets
        else:
            self._taken += 1

    def _buckets_of(self, job: Job) -> set[_Bucket]:
        buckets = rate_limits(job.reason)
        if (rule := self._rules.get(job.id)) and rule.action == "rate-limit":
            buckets.add((filtering.describe(rule), rule.limit))
        return buckets


def _filtered(rule: Filter | None) -> Admission | None:
    if rule and rule.action == "reject":
        return Admission("rejected", f"by {filtering.describe(rule)}")
    if rule and rule.action == "pause":
        return Admission("queued", f"the removal of {filtering.describe(rule)}, which pauses it")
    return None


def _check_dependencies(job: Job, state_of: Callable[[str], JobState | None]) -> Admission | None:
    if broken := find_broken_dependency(job, state_of):
        was_cancelled = broken.state in ("cancelled", "superseded", "rejected")
        return Admission("cancelled" if was_cancelled else "failed", str(broken))
    for dependency in job.after:
        if state_of(dependency.job) in OPEN_STATES:
            return Admission("queued", f"job {dependency.job} to end")
    return None


def _lock(running: list[Entry], waiting: list[Entry]) -> dict[str, Admission]:
    """None overtakes an earlier one that it conflicts with, or shared locks could starve an
    exclusive one. One that is behind a stuck job keeps no place, as it may be the remedy's way."""
    stuck = _holders(entry for entry in running if entry.is_stuck)
    holding, ahead, verdicts = _holders(running), Holders(), {}
    for entry in waiting:
        if why := _blocker(entry, stuck, "has stalled and holds"):
            verdicts[entry.job.id] = Admission("waiting", why.text)
        elif why := _blocker(entry, holding) or _blocker(entry, ahead, "is ahead of it for"):
            verdicts[entry.job.id] = Admission("waiting", why.text)
            ahead.add(entry.job, entry.locks)
        else:
            verdicts[entry.job.id] = Admission("running")
            holding.add(entry.job, entry.locks)
    return verdicts


def _holders(entries: Iterable[Entry]) -> Holders:
    holders = Holders()
    for entry in entries:
        holders.add(entry.job, entry.locks)
    return holders


def _blocker(entry: Entry, others: Holders, verb: str = "holds") -> Reason | None:
    if found := others.conflict(entry.locks):
        job, lock = found
        return Reason("gated", f"{job.kind} {job.id}, which {verb} {lock}")
    return None
