"""Which jobs go next. A queued job is given one of a few slots, then its locks, and then runs."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

from serviced_sched.model.job import Filter, Job, JobState, JobStatus
from serviced_sched.model.settings import Settings
from serviced_sched.model.units import counted
from serviced_sched.planning.queue import filtering
from serviced_sched.planning.queue.locks import CLUSTER_WIDE, WEIGHED, Locks

AGEING = 900.0  # after this long in the queue, only its place in it counts
_RATE_LIMIT = re.compile(r"\s*(rate-limit:([1-9][0-9]{0,8}):.*?)\s*")


class Entry(NamedTuple):
    job: Job
    status: JobStatus
    locks: Locks

    @property
    def is_stuck(self) -> bool:
        return self.status.state == "running" and (self.status.stalled or self.status.idle)


class Verdict(NamedTuple):
    state: JobState
    why: str = ""


def select(
    entries: Sequence[Entry],
    state_of: Callable[[str], JobState | None],
    filters: Collection[Filter],
    settings: Settings,
    now: float,
) -> dict[str, Verdict]:
    """For each open job that does not run yet. `entries` are in the order of arrival."""
    rules = filtering.deciding(filters, [entry.job for entry in entries])
    running = [entry for entry in entries if entry.status.state == "running"]
    verdicts, waiting, queued = {}, list[Entry](), list[Entry]()
    for entry in (entry for entry in entries if entry.status.state != "running"):
        job = entry.job
        if verdict := _filtered(rules.get(job.id)) or _depending(job, state_of):
            verdicts[job.id] = verdict
        else:
            (waiting if entry.status.state == "waiting" else queued).append(entry)
    waiting.sort(key=lambda entry: entry.status.admitted or 0)
    slots = _Slots(running, waiting, rules, settings)
    waiting += slots.admit(queued, now)
    verdicts |= {entry.job.id: Verdict("queued", slots.why_not(entry)) for entry in queued}
    return verdicts | _lock(running, sorted(waiting, key=lambda entry: entry.job.priority))


def _filtered(rule: Filter | None) -> Verdict | None:
    if rule and rule.action == "reject":
        return Verdict("rejected", f"by {filtering.describe(rule)}")
    if rule and rule.action == "pause":
        return Verdict("queued", f"the removal of {filtering.describe(rule)}, which pauses it")
    return None


def _depending(job: Job, state_of: Callable[[str], JobState | None]) -> Verdict | None:
    pending = None
    for other, accepted in ((each.job, each.states) for each in job.after):
        state = state_of(other)
        if state in ("queued", "waiting", "running"):
            pending = pending or Verdict("queued", f"job {other} to end")
        elif state not in (accepted or ("done", "failed")):
            called_off = state in ("cancelled", "superseded", "rejected")
            why = f"it depends on job {other}, which is {state or 'unknown'}"
            return Verdict("cancelled" if called_off else "failed", why)
    return pending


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
        self._stuck = [entry for entry in running if entry.is_stuck]
        self._admitted: list[Entry] = []
        self._taken = 0
        self._buckets: Counter[tuple[str, int]] = Counter()
        for entry in (*running, *waiting):
            self._take(entry)

    def admit(self, queued: list[Entry], now: float) -> list[Entry]:
        """Each is weighed against those picked before it in the same round, too."""
        contention = {entry.job.id: [0.0] * len(WEIGHED) for entry in queued}
        picked, weighed = list[Entry](), 0

        def weight(entry: Entry) -> tuple[int, float]:
            if not self._settings.predictive_queue:
                return entry.job.priority, 0.0
            expected = 1 + sum(contention[entry.job.id])
            youth = max(0.0, 1 - (now - entry.job.submitted) / AGEING)
            return entry.job.priority, (
                CLUSTER_WIDE if entry.locks.is_cluster_wide else expected
            ) * youth

        while queued := [entry for entry in queued if not self.why_not(entry)]:
            for entry in queued if self._settings.predictive_queue else ():
                worst = contention[entry.job.id]
                for other in self._admitted[weighed:]:
                    for n, level in enumerate(WEIGHED):
                        worst[n] = max(worst[n], entry.locks.contention(other.locks, level))
            weighed = len(self._admitted)
            picked.append(queued.pop(min(range(len(queued)), key=lambda n: weight(queued[n]))))
            self._take(picked[-1])
        return picked

    def why_not(self, entry: Entry) -> str:
        for name, size in self._buckets_of(entry.job):
            if self._buckets[name, size] >= size:
                return f"its turn under {name}, which allows {counted(size, 'job')} at once"
        most = self._settings.max_running_jobs
        # Making room is part of placing an instance, which does not queue.
        if self._taken >= most and entry.job.kind != "make-room":
            return f"a slot: max-running-jobs is {most}"
        return ""

    def _take(self, entry: Entry) -> None:
        self._admitted.append(entry)
        self._buckets.update(self._buckets_of(entry.job))
        self._taken += not (entry.is_stuck or _blocker(entry, self._stuck))

    def _buckets_of(self, job: Job) -> set[tuple[str, int]]:
        found = filter(None, map(_RATE_LIMIT.fullmatch, job.reason.split(";")))
        buckets = {(match[1], int(match[2])) for match in found}
        if (rule := self._rules.get(job.id)) and rule.action == "rate-limit":
            buckets.add((filtering.describe(rule), rule.limit))
        return buckets


def _lock(running: list[Entry], waiting: list[Entry]) -> dict[str, Verdict]:
    """None overtakes an earlier one that it conflicts with, or shared locks could starve an
    exclusive one. One that is behind a stuck job keeps no place, as it may be the remedy's way."""
    stuck = [entry for entry in running if entry.is_stuck]
    holding, ahead, verdicts = list(running), list[Entry](), {}
    for entry in waiting:
        if why := _blocker(entry, stuck, "has stalled and holds"):
            verdicts[entry.job.id] = Verdict("waiting", why)
        elif why := _blocker(entry, holding) or _blocker(entry, ahead, "is ahead of it for"):
            verdicts[entry.job.id] = Verdict("waiting", why)
            ahead.append(entry)
        else:
            verdicts[entry.job.id] = Verdict("running")
            holding.append(entry)
    return verdicts


def _blocker(entry: Entry, others: Iterable[Entry], verb: str = "holds") -> str:
    for other in others:
        if other is not entry and (lock := entry.locks.conflict(other.locks)):
            return f"{other.job.kind} {other.job.id}, which {verb} {lock}"
    return ""
