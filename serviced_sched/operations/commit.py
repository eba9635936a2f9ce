"""Stores commands: decide on a fresh snapshot, then commit if nothing has changed since.

Commands that queue up meanwhile are decided one after another, and share one commit.
"""

import random
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import inf
from typing import Any, NamedTuple

from serviced_sched.model.errors import BadInput, Blocked, Unreachable
from serviced_sched.model.events import Event
from serviced_sched.model.job import Job
from serviced_sched.model.service import Service
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.model.upgrade import check_storable
from serviced_sched.store.cache import StoreCache
from serviced_sched.store.event_log import MAX_EVENTS_PER_COMMIT
from serviced_sched.store.interface import Conflict, Operation, Store, StoreUnavailable
from serviced_sched.store.transactions import Record, commits, key_of

_ATTEMPTS = 50
_MAX_JITTER = 0.05
_LULL = 0.015  # after which a rush is over


class Change(NamedTuple):
    answer: dict[str, Any]
    records: Sequence[Record] = ()
    events: Sequence[Event] = ()
    deletions: Sequence[str] = ()  # keys


Decide = Callable[[Snapshot, float], Change]


@dataclass(eq=False)
class _Command:
    decide: Decide
    outcome: Change | Exception | None = None


class Committer:
    def __init__(self, store: Store, cache: StoreCache, clock: Callable[[], float]) -> None:
        self._store, self._cache, self._clock = store, cache, clock
        self._turn = threading.Lock()  # requests to one agent need not race each other
        self._queue: deque[_Command] = deque()
        self._rushed_at = -inf

    def is_rushed(self) -> bool:
        """Whether commands are arriving faster than they can be stored one by one."""
        return len(self._queue) > 1 or 0 <= self._clock() - self._rushed_at < _LULL

    def commit(self, decide: Decide) -> dict[str, Any]:
        """`decide` may be asked more than once, and on another thread."""
        self._queue.append(command := _Command(decide))
        while command.outcome is None:
            with self._turn:
                if command.outcome is None:
                    self._serve([*self._queue.copy()])
        if isinstance(command.outcome, Exception):
            raise command.outcome
        return command.outcome.answer

    def _serve(self, waiting: Sequence[_Command]) -> None:
        """Settles the first few."""
        try:
            outcomes = self._store_first(waiting)
        except Exception as error:  # none has been stored, and the next would fare no better
            outcomes = [error] * (len(waiting) if isinstance(error, Unreachable) else 1)
        if len(self._queue) > 1:
            self._rushed_at = self._clock()
        for outcome in outcomes:
            self._queue.popleft().outcome = outcome

    def _store_first(self, waiting: Sequence[_Command]) -> list[Change | Exception]:
        for _ in range(_ATTEMPTS):
            with self._cache.current() as cache:
                outcomes = _decided(waiting, cache.snapshot, self._clock())
                try:
                    batches = _batches(cache, outcomes)
                except (BadInput, Blocked):  # whose fault it is shows when they go one by one
                    if len(outcomes) == 1:
                        raise
                    waiting = waiting[:1]
                    continue
            try:
                for batch in batches:
                    self._store.commit(batch)
            except Conflict:
                time.sleep(random.uniform(0, _MAX_JITTER))
                continue
            except StoreUnavailable as error:
                doubt = f"{error}; the change was stored either whole or not at all, so repeat it"
                return [Unreachable(doubt) for _ in outcomes]
            return outcomes
        raise Unreachable("the cluster is changing too fast to store this; try again")


def _decided(waiting: Sequence[_Command], stored: Snapshot, now: float) -> list[Change | Exception]:
    """Of as many as can share a commit. Each sees what those before it did."""
    snapshot = stored.fork_intents() if len(waiting) > 1 else stored
    outcomes: list[Change | Exception] = []
    written, events = set[str](), 0
    for command in waiting:
        try:
            change = command.decide(snapshot, now)
        except Exception as error:
            if outcomes:  # it may owe that to a change which is not stored yet
                break
            return [error]
        keys, events = set(map(key_of, change.records)), events + len(change.events)
        is_plain = not change.deletions and all(
            isinstance(r, Service | Job) for r in change.records
        )
        if outcomes and not (
            is_plain and written.isdisjoint(keys) and events <= MAX_EVENTS_PER_COMMIT
        ):
            break
        outcomes.append(change)
        if not is_plain or snapshot is stored or events * 2 > MAX_EVENTS_PER_COMMIT:
            break
        written |= keys
        for record in change.records:
            if isinstance(record, Service):
                snapshot.set_service(record)
            elif isinstance(record, Job):
                snapshot.jobs[record.id] = record
    return outcomes


def _batches(cache: StoreCache, outcomes: Sequence[Change | Exception]) -> list[list[Operation]]:
    changes = [c for c in outcomes if isinstance(c, Change) and (c.records or c.deletions)]
    if not changes:
        return []
    records = [record for change in changes for record in change.records]
    check_storable(cache.snapshot, cache.agents, records)
    return commits(
        cache,
        records,
        [event for change in changes for event in change.events],
        [key for change in changes for key in change.deletions],
    )
