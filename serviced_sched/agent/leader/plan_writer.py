"""Writes the leader's own records, in an order that is safe to interrupt at any point."""

import logging
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from serviced_sched.agent.leader.metrics import LeaderMetrics
from serviced_sched.model.action import Waiting
from serviced_sched.model.assignment import HostAssignments
from serviced_sched.model.events import Event
from serviced_sched.planning.planner import Plan
from serviced_sched.store import event_log, layout, records
from serviced_sched.store.cache import StoreCache
from serviced_sched.store.changes import Changes
from serviced_sched.store.election import Term
from serviced_sched.store.interface import Check, Conflict, Delete, Operation, Put, version_after

log = logging.getLogger(__name__)

_MAX_STORED_REASONS = 500  # for one service; this keeps its record small

# Others write these kinds. The leader deletes or checks their records, so it needs their versions.
_WRITTEN_BY_OTHERS: tuple[records.RecordKind[Any], ...] = (
    records.SERVICES,
    records.PROPOSALS,
    records.VOLUME_REQUESTS,
    records.CORDONS,
    records.STATUS,
)


class PlanWriter:
    """Writes for one term. Make it while the cache is locked.

    The `queue_` methods only collect writes, which `commit` then stores in as few commits as it
    can. Do not queue the same key twice between two calls of `commit`.
    """

    def __init__(self, term: Term, cache: StoreCache, cluster: str, metrics: LeaderMetrics) -> None:
        self.events: list[Event] = []  # These are written with the next plan.
        self._versions = dict(cache.versions)  # as they will be once the queue is committed
        self._term, self._cluster, self._metrics = term, cluster, metrics
        self._expected = cache.expected
        self._last_page = event_log.last_page(cache.event_pages, "leader")
        self._waiting = dict(cache.snapshot.waiting)
        self._queue: list[Operation] = []
        self._lost_hosts: Container[str] = ()  # those of the plan that is in the queue

    def notice(self, changes: Changes, versions: Mapping[str, int]) -> None:
        """Copies the versions of the records that others have written."""
        for host in changes.of(records.STATUS):
            self._versions.pop(records.STATUS.key(host), None)
        keys = [kind.key(name) for kind in _WRITTEN_BY_OTHERS for name in changes.of(kind)]
        for key in (*keys, *changes.unreadable):
            if key in versions:
                self._versions[key] = versions[key]

    def queue_plan(self, plan: Plan, now: float) -> None:
        lost = {host for host, document in plan.documents.items() if document.lost}
        self._lost_hosts = lost
        self._queue += self._plan_operations(plan, now)
        if written_twice := [host for host in plan.interim if host in plan.documents]:
            self.commit()
            self._lost_hosts = lost
            self._queue += (self._put_document(h, plan.documents[h]) for h in written_twice)

    def queue_records(self, values: Mapping[str, object | None]) -> None:
        """Takes values by key, in the order of writing. None deletes the record."""
        for key, value in values.items():
            if value is not None:
                self._queue.append(self._put_trusted(key, value))
            elif key in self._versions:
                self._queue.append(self._delete(key))

    def queue_events(self) -> None:
        self._queue += self._event_operations()

    def commit(self) -> None:
        operations, self._queue = self._queue, []
        lost, self._lost_hosts = self._lost_hosts, ()
        for batch in layout.batches(operations):
            checks = self._silence_checks(batch, lost) if lost else ()
            with self._metrics.time_commit():
                self._term.commit([*checks, *batch])

    def commit_with_command(
        self, key: str, value: object, event: Event, command: Callable[[list[Operation]], bool]
    ) -> bool:
        """Has `command` store a record and an event in its own commit, so a crash cannot part them.

        `command` returns whether it has stored them.
        """
        self.queue_events()
        self.commit()
        last_page, is_stored = self._last_page, False
        self.events.append(event)
        puts = [self._put_trusted(key, value), *self._event_operations()]
        try:
            is_stored = command([*puts])
        finally:
            if not is_stored:
                self._last_page = last_page
                for put in puts:
                    del self._versions[put.key]
                    if put.version is not None:
                        self._versions[put.key] = put.version
        return is_stored

    def commit_adoptions(
        self, documents: Mapping[str, HostAssignments], brake_version: int | None
    ) -> None:
        """Sets the brake, and stores the assignments that workers have offered."""
        puts = [self._put_document(host, document) for host, document in documents.items()]
        for put in puts:  # They came from workers, so the cache must check them.
            del self._expected[put.key]
        self._queue += (Put(layout.RESTORED, layout.EMPTY, brake_version), *puts)
        self.commit()

    def commit_repairs(self, values: Mapping[str, object], now: float) -> None:
        """Writes the values, which are by key, over unreadable records."""
        self.events += (Event(now, "corrupt", f"rewrote the record {key}") for key in values)
        self._queue += (self._put(key, value) for key, value in values.items())
        self.queue_events()
        self.commit()

    def delete_unless_changed(self, key: str) -> None:
        """Deletes a record at once, unless someone has written it since the leader read it."""
        if key in self._versions:
            with suppress(Conflict):
                self._term.commit([self._delete(key)])

    def forget(self, key: str) -> None:
        """Tells the writer that the sweep has deleted this record."""
        self._versions.pop(key, None)
        self._waiting.pop(key.removeprefix(records.WAITING.key("")), None)

    def _silence_checks(self, batch: Iterable[Operation], lost: Container[str]) -> Iterator[Check]:
        """A decision about a lost host holds only if the host has not reported since."""
        for operation in batch:
            folder, _, host = operation.key.partition("/")
            status = records.STATUS.key(host)
            if folder == layout.ASSIGNMENTS and host in lost and status in self._versions:
                yield Check(status, self._versions[status])

    def _plan_operations(self, plan: Plan, now: float) -> Iterator[Operation]:
        # Jobs come first, because the next leader would cancel a replacement that has no job.
        for job in plan.jobs:
            yield self._put(records.JOBS.key(job.id), job)
        # A task's result is stored before its assignment goes, or the next leader would repeat it.
        for name, run in plan.runs.items():
            if run:
                yield self._put_trusted(records.RUNS.key(name), run)
            elif records.RUNS.key(name) in self._versions:
                yield self._delete(records.RUNS.key(name))
        # Lost hosts come next, so that no replacement is stored for a host that has just returned.
        for host in sorted(plan.documents, key=lambda host: not plan.documents[host].lost):
            yield self._put_document(host, plan.interim.get(host, plan.documents[host]))
        for name, status in plan.progress.items():
            yield self._put(records.PROGRESS.key(name), status)
        for service, waiting in plan.waiting.items():
            stored = self._waiting.get(service, ())
            waiting = _with_start_time(waiting[:_MAX_STORED_REASONS], stored, now)
            if waiting and waiting != stored:
                self._waiting[service] = waiting
                yield self._put(records.WAITING.key(service), waiting)
            elif stored and not waiting:
                del self._waiting[service]
                yield self._delete(records.WAITING.key(service))
        yield from self._event_operations()

    def _event_operations(self) -> Iterator[Put]:
        events, self.events = self.events, []
        for event in events:
            log.debug("%s", event)
        for key, page in event_log.append(self._last_page, "leader", events).items():
            self._last_page = page
            yield self._put_trusted(key, page)

    def _put_document(self, host: str, document: HostAssignments) -> Put:
        stamped = replace(document, cluster=self._cluster)
        return self._put_trusted(records.ASSIGNMENTS.key(host), stamped)

    def _put_trusted(self, key: str, value: object) -> Put:
        """Also gives the value to this agent's cache, which then need not decode or check it."""
        put = self._put(key, value)
        self._expected[key] = put.data, value
        return put

    def _put(self, key: str, value: object) -> Put:
        put = Put(key, layout.encode(value), self._versions.get(key))
        self._versions[key] = version_after(put)
        return put

    def _delete(self, key: str) -> Delete:
        return Delete(key, self._versions.pop(key))


def _with_start_time(
    waiting: tuple[Waiting, ...], stored: tuple[Waiting, ...], now: float
) -> tuple[Waiting, ...]:
    """A service has waited since its first slot did, even if the reason has changed."""
    if not waiting:
        return ()
    since = min((entry.since for entry in stored), default=now)
    return tuple(replace(entry, since=since) for entry in waiting)
