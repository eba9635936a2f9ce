"""Keeps the whole store decoded in memory. An agent's leader loop and its API share one cache."""

import logging
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from types import MappingProxyType
from typing import Any, TypeVar
from weakref import WeakSet

from msgspec.structs import replace

from serviced_sched.model.brake import HostRulings
from serviced_sched.model.cluster import DEFAULT_SETTINGS, Cluster
from serviced_sched.model.ensemble import Ensemble
from serviced_sched.model.service import Service
from serviced_sched.model.snapshot import ServiceTotals, Snapshot
from serviced_sched.model.task import Task
from serviced_sched.model.usage import Usage
from serviced_sched.store import election, layout, records, staging
from serviced_sched.store.changes import Subscription
from serviced_sched.store.interface import Feed, Record, Store
from serviced_sched.store.liveness import HostLiveness
from serviced_sched.store.records import RecordKind

log = logging.getLogger(__name__)

T = TypeVar("T")

_MAX_PROBLEM_LENGTH = 200  # characters; the description of a problem may quote the record
_NOT_EXPECTED: tuple[bytes | None, Any] = None, None
_COUNTED_IN_WRITES = (records.ASSIGNMENTS.key(""), layout.INTENT_HEAD)
_NEEDS_TASK = (records.SERVICES.key(""), records.HISTORY.key(""))
_REVISION_PREFIX = records.REVISIONS.key("")


class StoreCache:
    """Holds a table of values for each kind of record. Read it only inside `current()`.

    It follows nothing until it is first used, so an idle worker costs the store no watches.
    """

    def __init__(
        self,
        store: Store,
        clock: Callable[[], float],
        wake: Callable[[], None],
        steady: Callable[[], float] | None = None,
    ) -> None:
        self.tasks: dict[str, Task] = {}
        self.snapshot = Snapshot(
            tasks=MappingProxyType(self.tasks), totals=ServiceTotals(), cached_usage=Usage()
        )
        self._tables: dict[RecordKind[Any], dict[str, Any]] = {
            kind: getattr(self.snapshot, kind.snapshot_table) if kind.snapshot_table else {}
            for kind in records.KINDS.values()
        }
        self._tables[records.REVISIONS] = self.tasks
        self.agents = self.table(records.AGENTS)
        self.tokens = self.table(records.TOKENS)
        self.secrets = self.table(records.SECRETS)  # by APP.NAME
        self.event_pages = self.table(records.EVENTS)
        self.leader: election.Holder | None = None
        self.cluster: Cluster | None = None
        # This counts commands and writes of assignments. It falls only if the store goes back.
        self.writes = 0
        self.overlay = staging.Overlay()
        self.versions: dict[str, int] = {}  # by key; a record that is only staged has none yet
        self.corrupt: dict[str, str] = {}  # by key: what is wrong with the record, and the remedy
        # This holds the bytes and values that this process is writing, to save decoding them.
        self.expected: dict[str, tuple[bytes, Any]] = {}
        self.liveness = HostLiveness(
            self.snapshot, self.agents, self.table(records.CORDONS), self.corrupt, clock, steady
        )

        self._store, self._wake = store, wake
        self._feed: Feed | None = None
        self._lock = threading.RLock()
        self._is_held_fresh = False
        self._subscriptions: WeakSet[Subscription] = WeakSet()
        # These hold the values as they are stored. Three kinds differ from what `table` shows:
        # services and their history gain their tasks, and hosts gain their liveness.
        self._stored: dict[RecordKind[Any], dict[str, Any]] = {
            **self._tables,
            records.SERVICES: {},
            records.HISTORY: {},
            records.HOSTS: self.liveness.registered,
        }
        self._missing_task: set[str] = set()  # keys of services whose revision cannot be read

    @contextmanager
    def current(self, *, fresh: bool = True) -> Iterator["StoreCache"]:
        """Updates and locks the cache.

        With `fresh`, it then holds every write that has been acknowledged through any agent.

        Inside a fresh block, another call updates nothing. A command is committed against the
        cache's versions, so these must stay the ones that it was decided on.
        """
        with self._lock:
            if self._is_held_fresh:
                yield self
                return
            self._feed = self._feed or self._open_feed()
            self._update(self._feed.poll(fresh=fresh))
            self._is_held_fresh = fresh
            try:
                yield self
            finally:
                self._is_held_fresh = False

    def table(self, kind: RecordKind[T]) -> dict[str, T]:
        """Returns the records of one kind, by name. The cache keeps the table up to date."""
        return self._tables[kind]

    def unreadable_names(self, kind: RecordKind[Any]) -> set[str]:
        return {key.partition("/")[2] for key in self.corrupt if records.kind_of(key) is kind}

    def subscribe(self) -> Subscription:
        """Collects the changes from now on, for as long as the caller keeps the result."""
        subscription = Subscription(self.table, self.corrupt)
        with self._lock:
            self._subscriptions.add(subscription)
        return subscription

    @property
    def epoch(self) -> int:
        return self.versions.get(election.EPOCH, -1) + 1

    @property
    def ensemble(self) -> Ensemble | None:
        """The members of ZooKeeper, if the cluster manages it."""
        return self.table(records.ENSEMBLE).get(records.ENSEMBLE.only_name)

    def set_wake_on_reports(self, should_wake: bool) -> None:
        """If false, workers' reports wake nobody, and the next poll reads them in a batch."""
        if self._feed:
            self._feed.mute(() if should_wake else (layout.STATUS,))

    def fresh_snapshot(self) -> Snapshot:
        with self.current():
            return self.snapshot.fork()

    def close(self) -> None:
        """Stops following the store, which stays open."""
        if self._feed:
            self._feed.close()

    def _open_feed(self) -> Feed:
        return self._store.feed(
            self._wake,
            folders=records.folders_where(lambda kind: not kind.only_name),
            keys=[kind.path for kind in self._tables if kind.only_name],
            atomic=records.folders_where(lambda kind: kind.consistency in ("atomic", "staged")),
        )

    def _update(self, polled: dict[str, Record | None]) -> None:
        if not polled:
            if hosts := self.liveness.update(()):
                self._notify(hosts)
            return
        for key, record in polled.items():
            if key.startswith(_COUNTED_IN_WRITES):
                self.writes += (record.version if record else -1) - self.versions.get(key, -1)
            if record:
                self.versions[key] = record.version
            else:
                self.versions.pop(key, None)
        changed = self.overlay.update(polled)
        for key, data in changed.items():
            self.corrupt.pop(key, None)
            self._missing_task.discard(key)
            try:
                self._decode(key, data)
            except layout.CorruptRecord as error:
                self._report_corrupt(key, str(error))
        for key in self.overlay.damaged:
            self._report_corrupt(key, "a chunk of this change cannot be read")
        services = self._attach_tasks(changed)
        for key in sorted(key for key in self.corrupt if key in changed):
            self._use_stand_in(key)
        self._copy_single_records(changed)
        self._notify(polled, changed, services, self.liveness.update(changed))

    def _notify(self, *key_groups: Collection[str]) -> None:
        for subscription in self._subscriptions:
            subscription.add(*key_groups)

    def _decode(self, key: str, data: bytes | None) -> None:
        folder, _, name = key.partition("/")
        if not (kind := records.KINDS.get(folder) or records.KINDS.get(key)):
            return
        table = self._stored[kind]
        if kind is records.LOCK:
            self.leader = None  # It stays None if the lock is unreadable, so schedulers campaign.
            if data is not None:
                self.leader = election.holder(Record(data, self.versions[key]))
        if data is None:
            table.pop(name, None)
        elif kind is records.CLUSTER:
            with suppress(layout.CorruptRecord):  # `Membership` reports it and rewrites it.
                table[name] = layout.decode(data, Cluster)
        else:
            written, value = self.expected.pop(key, _NOT_EXPECTED)
            if written != data:
                value = layout.decode_checked(key, data, kind)
                if kind is records.ASSIGNMENTS:
                    value.intern_strings()
            # The leader writes generation 0 in place of a document that it could not read.
            if kind is records.ASSIGNMENTS and not value.generation:
                raise layout.CorruptRecord("its host's agent has been asked what it held")
            table[name] = value

    def _use_stand_in(self, key: str) -> None:
        """Gives an unreadable record its kind's stand-in, unless it has a last good value."""
        kind, name = records.kind_of(key), key.partition("/")[2]
        if kind and kind.stand_in and not records.is_disposable(key):
            table = self._stored[kind]
            if name not in table:
                table[name] = kind.stand_in(name, self.snapshot, self.liveness.now)

    def _copy_single_records(self, changed: Collection[str]) -> None:
        """Sets the attributes that each show one record."""
        if layout.CLUSTER in changed:
            self.cluster = self._only_record(records.CLUSTER)
            if self.cluster:
                self.snapshot.format = self.cluster.format
        if layout.SETTINGS in changed:
            self.snapshot.settings = self._only_record(records.SETTINGS) or DEFAULT_SETTINGS
        if layout.VERDICTS in changed:
            self.liveness.rulings = self._only_record(records.HOST_RULINGS) or HostRulings()
        if layout.RESTORED in changed:
            self.snapshot.restored = self._only_record(records.RESTORED) is not None

    def _only_record(self, kind: RecordKind[T]) -> T | None:
        return self.table(kind).get(kind.only_name)

    def _attach_tasks(self, changed: Collection[str]) -> list[str]:
        """Gives services and their earlier versions their tasks. Returns the keys it handled."""
        keys = [key for key in changed if key.startswith(_NEEDS_TASK) and key not in self.corrupt]
        if self._missing_task and any(key.startswith(_REVISION_PREFIX) for key in changed):
            keys += self._missing_task
        for key in keys:
            self._attach_task(key)
        return keys

    def _attach_task(self, key: str) -> None:
        folder, _, name = key.partition("/")
        kind: RecordKind[Service] = records.KINDS[folder]
        stored, table = self._stored[kind].get(name), self._tables[kind]
        before = table.get(name)
        if stored is None:
            table.pop(name, None)
        elif task := self.tasks.get(stored.revision):
            table[name] = replace(stored, task=task)
            self._missing_task.discard(key)
            self.corrupt.pop(key, None)
        else:
            self._missing_task.add(key)
            self._report_corrupt(key, f"{records.REVISIONS.key(stored.revision)} cannot be read")
        if kind is records.SERVICES and (totals := self.snapshot.totals):
            self.snapshot.totals = totals.revised(before, table.get(name))
            self.snapshot.usage().revise(before, table.get(name))

    def _report_corrupt(self, key: str, problem: str) -> None:
        if key not in self.corrupt:
            self.corrupt[key] = f"{problem[:_MAX_PROBLEM_LENGTH]}; {records.remedy(key)}"
            log.error("the record %s is unreadable: %s", key, self.corrupt[key])
