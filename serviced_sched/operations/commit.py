"""Stores the changes that commands make.

A command is decided on a fresh snapshot, and committed if nothing has changed since. Commands that
queue up meanwhile are decided one after another, and share one commit.
"""

import random
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import inf
from typing import Any

from serviced_sched.model.app_history import AppHistory
from serviced_sched.model.errors import BadInput, Blocked, Unreachable
from serviced_sched.model.job import Job
from serviced_sched.model.service import Service
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.model.upgrade import check_storable
from serviced_sched.operations.operation import Answer, Change, ClusterView
from serviced_sched.store import layout
from serviced_sched.store.cache import StoreCache
from serviced_sched.store.event_log import MAX_EVENTS_PER_COMMIT
from serviced_sched.store.interface import Conflict, Store, StoreUnavailable
from serviced_sched.store.interface import Operation as StoreOperation
from serviced_sched.store.transactions import Record, commits, key_of

_MAX_ATTEMPTS = 50
_MAX_JITTER = 0.05
_RUSH_TIMEOUT = 0.015  # a rush ends when no commands have queued up for this many seconds


_Outcome = Change[Any] | Exception


@dataclass(eq=False)
class _WaitingCommand:
    decide: Callable[[Snapshot, float], Change[Any]]
    outcome: _Outcome | None = None


class Committer:
    """Decides and stores one agent's commands, in the order in which they arrive."""

    def __init__(self, store: Store, cache: StoreCache, clock: Callable[[], float]) -> None:
        self._store, self._cache, self._clock = store, cache, clock
        self._lock = threading.Lock()  # keeps one agent's commands from conflicting in the store
        self._queue: deque[_WaitingCommand] = deque()
        self._rushed_at = -inf

    def is_rushed(self) -> bool:
        """Returns whether commands are arriving faster than they can be stored one by one."""
        return len(self._queue) > 1 or 0 <= self._clock() - self._rushed_at < _RUSH_TIMEOUT

    def commit(self, decide: Callable[[Snapshot, float], Change[Answer]]) -> Change[Answer]:
        """Stores the change that `decide` returns, and returns that change.

        `decide` may be called more than once, and on another thread.
        """
        self._queue.append(command := _WaitingCommand(decide))
        while command.outcome is None:
            with self._lock:
                if command.outcome is None:
                    self._finish_next([*self._queue.copy()])
        if isinstance(command.outcome, Exception):
            raise command.outcome
        return command.outcome

    def rehearse(self, decide: Callable[[Snapshot, float], Change[Answer]]) -> Change[Answer]:
        """Decides and checks a change as `commit` does, but stores nothing."""
        with self._cache.current() as cache:
            change = decide(cache.snapshot, self._clock())
            check_storable(cache.snapshot, cache.agents, change.records)
            return change

    def _finish_next(self, waiting: Sequence[_WaitingCommand]) -> None:
        """Stores the first few waiting commands, and gives each its outcome."""
        try:
            outcomes = self._store_next(waiting)
        except Exception as error:
            # Nothing has been stored. An unreachable store would fail the other commands too.
            outcomes = [error] * (len(waiting) if isinstance(error, Unreachable) else 1)
        if len(self._queue) > 1:
            self._rushed_at = self._clock()
        for outcome in outcomes:
            self._queue.popleft().outcome = outcome

    def _store_next(self, waiting: Sequence[_WaitingCommand]) -> list[_Outcome]:
        for _ in range(_MAX_ATTEMPTS):
            with self._cache.current() as cache:
                outcomes = _decide_together(waiting, cache.snapshot, self._clock())
                try:
                    batches = _make_batches(cache, outcomes)
                except (BadInput, Blocked):  # Store them one by one, to find the command at fault.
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
                message = f"{error}; the change was stored either whole or not at all, so repeat it"
                return [Unreachable(message) for _ in outcomes]
            return outcomes
        raise Unreachable("the cluster is changing too fast to store this; try again")


def repairs_record(cluster: ClusterView, record: Record) -> bool:
    """Returns whether storing the record, even unchanged, would replace something unreadable."""
    if not cluster.has_store or not (corrupt := cluster.cache.corrupt):
        return False
    if isinstance(record, Service) and layout.key(layout.REVISIONS, record.revision) in corrupt:
        return True
    return key_of(record) in corrupt


def _decide_together(
    waiting: Sequence[_WaitingCommand], stored: Snapshot, now: float
) -> list[_Outcome]:
    """Decides as many commands as can share one commit, and returns their outcomes.

    Each command sees the changes of the commands before it.
    """
    snapshot = stored.fork_intents() if len(waiting) > 1 else stored
    outcomes: list[_Outcome] = []
    written_keys, event_count = set[str](), 0
    for command in waiting:
        try:
            change = command.decide(snapshot, now)
        except Exception as error:
            if outcomes:  # The cause may be an earlier change that is not stored yet.
                break
            return [error]
        # An app's history builds on the one before it, so only the last need be stored.
        keys = {key_of(r) for r in change.records if not isinstance(r, AppHistory)}
        event_count += len(change.events)
        can_share_commit = not change.deletions and all(
            isinstance(r, Service | Job | AppHistory) for r in change.records
        )
        if outcomes and not (
            can_share_commit
            and written_keys.isdisjoint(keys)
            and event_count <= MAX_EVENTS_PER_COMMIT
        ):
            break
        outcomes.append(change)
        if not can_share_commit or snapshot is stored or event_count * 2 > MAX_EVENTS_PER_COMMIT:
            break
        written_keys |= keys
        for record in change.records:
            if isinstance(record, Service):
                snapshot.set_service(record)
            elif isinstance(record, Job):
                snapshot.jobs[record.id] = record
            elif isinstance(record, AppHistory):
                snapshot.applies[record.app] = record
    return outcomes


def _make_batches(cache: StoreCache, outcomes: Sequence[_Outcome]) -> list[list[StoreOperation]]:
    changes = [
        c for c in outcomes if isinstance(c, Change) and (c.records or c.deletions or c.is_audited)
    ]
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
