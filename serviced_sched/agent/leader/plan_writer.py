"""The leader's writes, in an order in which every prefix is safe."""

import logging
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import suppress

from msgspec.structs import replace

from serviced_sched.agent.leader.metrics import LeaderMetrics
from serviced_sched.model.action import Waiting
from serviced_sched.model.assignment import HostAssignments
from serviced_sched.model.endpoints import Backend
from serviced_sched.model.events import Event
from serviced_sched.planning.planner import Plan
from serviced_sched.store import event_log, layout
from serviced_sched.store.cache import StoreCache
from serviced_sched.store.election import Term
from serviced_sched.store.interface import Check, Conflict, Delete, Operation, Put, version_after

log = logging.getLogger(__name__)

_MAX_STORED_REASONS = 500  # per service, which keeps its record small


class PlanWriter:
    """For one term. Make it while the mirror is current."""

    def __init__(self, term: Term, cache: StoreCache, cluster: str, meters: LeaderMetrics) -> None:
        self.events: list[Event] = []  # for the next commit
        self.versions = dict(cache.versions)
        self._term, self._cluster, self._meters = term, cluster, meters
        self._expected = cache.expected
        self._last_page = event_log.last_page(cache.event_pages, "leader")
        self._waiting = dict(cache.snapshot.waiting)

    def store_plan(self, plan: Plan, now: float) -> bool:
        """Returns whether there was anything to write."""
        lost = {host for host, document in plan.documents.items() if document.lost}
        has_written = self._commit(self._writes(plan, now), lost)
        twice = (host for host in plan.interim if host in plan.documents)
        self._commit((self._assign(host, plan.documents[host]) for host in twice), lost)
        return has_written

    def store_adoptions(self, documents: Mapping[str, HostAssignments], brake: int | None) -> None:
        """`brake` is the version of its record."""
        puts = [self._assign(host, document) for host, document in documents.items()]
        for put in puts:  # they came from workers, so the mirror is to check them
            del self._expected[put.key]
        self._commit([Put(layout.RESTORED, layout.EMPTY, brake), *puts])

    def store_backends(self, records: Mapping[str, tuple[Backend, ...]]) -> None:
        keyed = ((layout.key(layout.BACKENDS, name), own) for name, own in records.items())
        self._commit(
            self._foretold(key, own) if own else self._delete(key)
            for key, own in keyed
            if own or key in self.versions
        )

    def store_records(self, records: Mapping[str, object | None]) -> None:
        """By key, in order. None deletes."""
        self._commit(
            self._delete(key) if record is None else self._foretold(key, record)
            for key, record in records.items()
            if record is not None or key in self.versions
        )

    def store_events(self) -> None:
        self._commit(self._journal())

    def rewrite(self, values: Mapping[str, object], now: float) -> None:
        """For records that are unreadable. By key."""
        self.events += (Event(now, "corrupt", f"rewrote the record {key}") for key in values)
        self._commit([*(self._put(key, value) for key, value in values.items()), *self._journal()])

    def forget(self, key: str) -> None:
        """It has been swept."""
        self.versions.pop(key, None)
        self._waiting.pop(key.removeprefix(f"{layout.WAITING}/"), None)

    def delete_unless_changed(self, folder: str, name: str) -> None:
        if (key := layout.key(folder, name)) in self.versions:
            with suppress(Conflict):
                self._term.commit([self._delete(key)])

    def _commit(self, operations: Iterable[Operation], lost: Container[str] = ()) -> bool:
        batches = list(layout.batches(operations))
        for batch in batches:
            with self._meters.commit_seconds.time():
                self._term.commit([*self._still_silent(batch, lost), *batch])
        return bool(batches)

    def _still_silent(self, batch: list[Operation], lost: Container[str]) -> Iterator[Check]:
        """What is decided about a lost host holds only if it has not been heard from since."""
        for folder, _, host in (operation.key.partition("/") for operation in batch if lost):
            status = layout.key(layout.STATUS, host)
            if folder == layout.ASSIGNMENTS and host in lost and status in self.versions:
                yield Check(status, self.versions[status])

    def _writes(self, plan: Plan, now: float) -> Iterator[Operation]:
        # First, since a successor that no job accounts for is called off.
        for job in plan.jobs:
            yield self._put(layout.key(layout.JOBS, job.id), job)
        # Lost hosts next, so that no replacement is stored for one that has just come back.
        for host in sorted(plan.documents, key=lambda host: not plan.documents[host].lost):
            yield self._assign(host, plan.interim.get(host, plan.documents[host]))
        for name, status in plan.progress.items():
            yield self._put(layout.key(layout.PROGRESS, name), status)
        for service, waiting in plan.waiting.items():
            stored = self._waiting.get(service, ())
            waiting = _dated(waiting[:_MAX_STORED_REASONS], stored, now)
            if waiting and waiting != stored:
                self._waiting[service] = waiting
                yield self._put(layout.key(layout.WAITING, service), waiting)
            elif stored and not waiting:
                del self._waiting[service]
                yield self._delete(layout.key(layout.WAITING, service))
        yield from self._journal()

    def _assign(self, host: str, document: HostAssignments) -> Put:
        stamped = replace(document, cluster=self._cluster)
        return self._foretold(layout.key(layout.ASSIGNMENTS, host), stamped)

    def _foretold(self, key: str, value: object) -> Put:
        put = self._put(key, value)
        self._expected[key] = put.data, value
        return put

    def _journal(self) -> Iterator[Put]:
        events, self.events = self.events, []
        for event in events:
            log.debug("%s", event)
        for key, page in event_log.append(self._last_page, "leader", events).items():
            self._last_page = page
            yield self._foretold(key, page)

    def _put(self, key: str, value: object) -> Put:
        put = Put(key, layout.encode(value), self.versions.get(key))
        self.versions[key] = version_after(put)
        return put

    def _delete(self, key: str) -> Delete:
        return Delete(key, self.versions.pop(key))


def _dated(
    waiting: tuple[Waiting, ...], stored: tuple[Waiting, ...], now: float
) -> tuple[Waiting, ...]:
    """A service has waited since its first slot did, even if the reason has changed."""
    since = min((entry.since for entry in stored), default=now)
    return tuple(replace(entry, since=since) for entry in waiting)
