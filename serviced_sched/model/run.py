"""Work that ends: a service's batch settings and schedule, and the runs that they start.

A service that has `batch` has no instances of its own. Each of its runs, like each one-off run of
any service, is a derived service record named `NAME.run-N`, whose instances are the run's tasks.
So every rule of placement applies to them unchanged. The leader keeps the run's progress in a
`RunStatus`, which outlives that record as the run's history.
"""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from math import inf
from typing import Final, Literal

import msgspec

from serviced_sched.model.schedule import DEFAULT_ZONE
from serviced_sched.model.value import Value

MAX_COMPLETIONS = 1_000_000
MAX_PARALLELISM = 10_000
MAX_RETRIES = 1000
MAX_FAILED_TASKS = 1000  # A run ends when this many of its tasks have failed.
MAX_OPEN_RUNS = 100  # of one service
LEASE = 60.0  # A client must renew its one-off run within this many seconds.

# What an occurrence does while an earlier run is still open.
Overlap = Literal["skip", "queue", "replace", "allow"]
# What happens to the latest occurrence that passed while the cluster had no leader.
Missed = Literal["run", "skip"]
# `apply` is the run that a batch service with no schedule starts for each new task or restart.
Trigger = Literal["apply", "schedule", "manual", "one-off"]
RunResult = Literal["succeeded", "failed", "cancelled", "skipped"]
# A `lost` attempt was on a host that was marked as lost. A `stopped` one was stopped by the
# cluster, so it does not use up a retry.
AttemptResult = Literal["succeeded", "failed", "lost", "stopped"]
Work = tuple[str, int | None]  # what a run does: a revision, and a number of completions
Spans = tuple[tuple[int, int], ...]  # sorted ranges of indexes, each without its end


class Batch(Value, frozen=True):
    completions: int | Literal["per-host"] = 1  # how many tasks a run has
    parallelism: int = 1  # how many of them may be under way at once
    retries: int = 0  # for each task
    deadline: float = 0.0  # for the whole run; 0 means no limit

    @property
    def at_once(self) -> int | Literal["per-host"]:
        """The most tasks that a run has under way."""
        count = self.completions
        return count if isinstance(count, str) else max(min(self.parallelism, count), 1)


ONE_TASK: Final = Batch()


class Timetable(Value, frozen=True):
    """When a service's runs start."""

    cron: str
    timezone: str = DEFAULT_ZONE
    overlap: Overlap = "skip"
    missed: Missed = "run"


class RunCursor(Value, frozen=True):
    """Which runs a batch service has started. It is stored in the commit that starts each one."""

    handled: float = 0.0  # The occurrences up to this time have been handled.
    applied_run: int = 0  # the number of the `apply` run of the current task, once it has started
    restarts: int = 0  # the service's restart count at that time
    hosts: tuple[str, ...] = ()  # the hosts that per-host `apply` runs have covered


NO_RUNS: Final = RunCursor()


class Run(Value, frozen=True):
    """What was asked of one run."""

    number: int
    trigger: Trigger
    created: float
    version: int = 0  # of its service
    by: str = ""  # the name of the token that started it
    occurrence: float | None = None  # the time for which it was scheduled
    hosts: tuple[str, ...] = ()  # the host of each task, if it has one task for each host
    done: Spans = ()  # the tasks that its service had completed before it became a batch service
    is_exclusive: bool = False  # it starts only once its service's earlier runs have stopped
    follows_service: bool = False  # stopping or pausing its service also stops or pauses it
    expires: float | None = None  # when its client counts as gone, unless it renews the run
    # These two ask the leader to end it with this result, and say why.
    ending: RunResult | None = None
    why: str = ""
    # These two are its service's when it started. `completions` is None if that was per-host.
    revision: str = ""
    completions: int | None = None

    @property
    def work(self) -> Work:
        return self.revision, self.completions


class Attempt(msgspec.Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    """One container of one task, after it has ended. It is stored as an array."""

    index: int
    host: str
    serial: int
    result: AttemptResult
    ended: float
    started: float | None = None
    exit_code: int | None = None
    message: str = ""

    @property
    def id(self) -> str:
        """The id of its assignment."""
        return f"{self.host}-{self.serial}"


class Retry(Value, frozen=True, gc=False):
    """A task that has had an attempt, and is to have another."""

    last: str  # the id of its last attempt, so that no attempt is counted twice
    failures: int = 0
    not_before: float = 0.0


class RunStatus(Value, frozen=True):
    """How far a run has come. Its size follows the run's parallelism, not its number of tasks."""

    run: Run
    tasks: int
    result: RunResult | None = None  # None while it is open
    message: str = ""
    started: float | None = None  # when its first container started
    ended: float | None = None
    finished: Spans = ()  # the tasks that have succeeded, or have failed with no retry left
    failed: tuple[int, ...] = ()
    retrying: dict[int, Retry] = msgspec.field(default_factory=dict)  # by index
    retries: int = 0  # how many it has granted in all
    attempts: tuple[Attempt, ...] = ()  # only the latest ones, oldest first

    @property
    def is_open(self) -> bool:
        return self.result is None

    @property
    def finished_count(self) -> int:
        return sum(stop - start for start, stop in self.finished)

    @property
    def succeeded_count(self) -> int:
        return self.finished_count - len(self.failed)

    def is_finished(self, index: int) -> bool:
        position = bisect_right(self.finished, (index, inf))
        return position > 0 and index < self.finished[position - 1][1]

    def unfinished(self) -> Iterator[int]:
        """Yields the indexes of the tasks that have not finished, in order."""
        first = 0
        for start, stop in (*self.finished, (self.tasks, self.tasks)):
            yield from range(first, min(start, self.tasks))
            first = stop


def with_indexes(spans: Spans, indexes: Iterable[int]) -> Spans:
    """Returns the spans with these indexes added."""
    merged: list[tuple[int, int]] = []
    for start, stop in sorted((*spans, *((index, index + 1) for index in indexes))):
        if merged and start <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(merged[-1][1], stop)
        else:
            merged.append((start, stop))
    return tuple(merged)
