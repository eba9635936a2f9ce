"""A warm, decoded copy of the whole store, shared by an agent's leader loop and its API."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import MappingProxyType
from typing import Any, TypeVar

from msgspec.structs import replace

from serviced_sched.model.access import Grant, Token
from serviced_sched.model.action import Proposal, Waiting
from serviced_sched.model.assignment import HostAssignments
from serviced_sched.model.brake import HostRulings
from serviced_sched.model.cluster import DEFAULT_SETTINGS, Cluster, Member, Settings
from serviced_sched.model.endpoints import Backend
from serviced_sched.model.events import EventPage
from serviced_sched.model.host import Cordon, Host, Pool
from serviced_sched.model.job import Filter, Job, JobStatus
from serviced_sched.model.network_records import Ingress, NetworkRecord, Peer, ServiceEndpoints
from serviced_sched.model.report import HostReport
from serviced_sched.model.schedule import Schedule
from serviced_sched.model.secret import SealedSecret
from serviced_sched.model.service import Service
from serviced_sched.model.snapshot import ServiceTotals, Snapshot
from serviced_sched.model.storage import Datastore, VolumeRequest
from serviced_sched.model.task import Task
from serviced_sched.model.usage import Usage
from serviced_sched.store import election, layout, staging
from serviced_sched.store import records as quarantine
from serviced_sched.store import records as soundness
from serviced_sched.store.interface import Feed, Record, Store, folder_of
from serviced_sched.store.liveness import HostLiveness

log = logging.getLogger(__name__)

T = TypeVar("T")

_MAX_PROBLEM = 200  # characters; it may quote the record
_UNEXPECTED: tuple[bytes | None, Any] = None, None
_COUNTED = (f"{layout.ASSIGNMENTS}/", layout.INTENT_HEAD)
_INTENT_FOLDERS = (
    layout.META,
    layout.SERVICES,
    layout.REVISIONS,
    layout.POOLS,
    layout.DATASTORES,
    layout.PROPOSALS,
    layout.VOLUME_REQUESTS,
    layout.HISTORY,
    layout.CORDONS,
    layout.JOBS,
    layout.FILTERS,
    layout.GRANTS,
    layout.SCHEDULES,
    layout.SECRETS,
    layout.TOKENS,
    layout.STAGED,
)


class StoreCache:
    """It follows nothing until first used, so an idle worker costs the store no watches.

    Read its attributes only inside `current()`.
    """

    def __init__(
        self,
        store: Store,
        clock: Callable[[], float],
        wake: Callable[[], None],
        steady: Callable[[], float] | None = None,
    ) -> None:
        self.agents: dict[str, Member] = {}
        self.tasks: dict[str, Task] = {}
        self.snapshot = Snapshot(
            tasks=MappingProxyType(self.tasks), totals=ServiceTotals(), cached_usage=Usage()
        )
        self.cordons: dict[str, Cordon] = {}
        self.tokens: dict[str, Token] = {}
        self.secrets: dict[str, SealedSecret] = {}  # by APP.NAME
        self.backends: dict[str, tuple[Backend, ...]] = {}  # by APP.NAME, in lower case
        self.networks: dict[str, NetworkRecord] = {}  # by id
        self.ingress: dict[str, Ingress] = {}  # `ports` and `hosts`
        self.event_pages: dict[str, EventPage] = {}  # by key
        self.leader: election.Holder | None = None
        self.cluster: Cluster | None = None
        # Counts commands and the leader's assignments. It falls only if the store goes back.
        self.writes = 0
        self.overlay = staging.Overlay()
        self.versions: dict[str, int] = {}  # as stored, so without what is still in chunks
        self.corrupt: dict[str, str] = {}  # key: what is wrong with it, and the remedy
        self.changed: set[str] = set()  # keys; the leader empties it
        # What this process is writing, with its bytes, so that it need not be decoded again.
        self.expected: dict[str, tuple[bytes, Any]] = {}
        self.liveness = HostLiveness(
            self.snapshot, self.agents, self.cordons, self.corrupt, clock, steady
        )

        self._store, self._wake = store, wake
        self._feed: Feed | None = None
        self._lock = threading.RLock()
        self._joins = {
            layout.SERVICES: self.snapshot.services,
            layout.HISTORY: self.snapshot.history,
        }
        self._taskless: set[str] = set()  # keys that wait for their revision to be mended
        self._tables: dict[str, tuple[Any, dict[str, Any]]] = {
            layout.SERVICES: (Service, {}),
            layout.REVISIONS: (Task, self.tasks),
            layout.POOLS: (Pool, self.snapshot.pools),
            layout.DATASTORES: (Datastore, self.snapshot.datastores),
            layout.PROPOSALS: (Proposal, self.snapshot.proposals),
            layout.VOLUME_REQUESTS: (VolumeRequest, self.snapshot.volume_requests),
            layout.HISTORY: (Service, {}),
            layout.CORDONS: (Cordon, self.cordons),
            layout.JOBS: (Job, self.snapshot.jobs),
            layout.PROGRESS: (JobStatus, self.snapshot.progress),
            layout.FILTERS: (Filter, self.snapshot.filters),
            layout.GRANTS: (Grant, self.snapshot.grants),
            layout.SCHEDULES: (Schedule, self.snapshot.schedules),
            layout.SECRETS: (SealedSecret, self.secrets),
            layout.TOKENS: (Token, self.tokens),
            layout.HOSTS: (Host, self.liveness.registered),
            layout.AGENTS: (Member, self.agents),
            layout.ASSIGNMENTS: (HostAssignments, self.snapshot.host_assignments),
            layout.STATUS: (HostReport, self.snapshot.reports),
            layout.WAITING: (tuple[Waiting, ...], self.snapshot.waiting),
            layout.BACKENDS: (tuple[Backend, ...], self.backends),
            layout.NETWORKS: (NetworkRecord, self.networks),
            layout.ENDPOINTS: (ServiceEndpoints, self.snapshot.endpoints),
            layout.PEERS: (Peer, self.snapshot.peers),
            layout.INGRESS: (Ingress, self.ingress),
            layout.EVENTS: (EventPage, self.event_pages),
        }

    @contextmanager
    def current(self, *, fresh: bool = True) -> Iterator["StoreCache"]:
        """With `fresh`, it holds every write acknowledged so far, through any agent."""
        with self._lock:
            if not self._feed:
                self._feed = self._store.feed(
                    self._wake,
                    folders=(layout.META, *self._tables),
                    keys=(election.LOCK, election.EPOCH),
                    atomic=_INTENT_FOLDERS,
                )
            self._take_in(self._feed.poll(fresh=fresh))
            yield self

    @property
    def epoch(self) -> int:
        return self.versions.get(election.EPOCH, -1) + 1

    def heed_reports(self, at_once: bool) -> None:
        """Otherwise workers' reports wake nobody, and are read in batches with the next poll."""
        if self._feed:
            self._feed.hush(() if at_once else (layout.STATUS,))

    def fresh_snapshot(self) -> Snapshot:
        with self.current():
            return self.snapshot.fork()

    def _take_in(self, records: dict[str, Record | None]) -> None:
        if not records:
            self.changed |= self.liveness.update(())
            return
        for key, record in records.items():
            if key.startswith(_COUNTED):
                self.writes += (record.version if record else -1) - self.versions.get(key, -1)
            if record:
                self.versions[key] = record.version
            else:
                self.versions.pop(key, None)
        news = self.overlay.take_in(records)
        for key, data in news.items():
            self.corrupt.pop(key, None)
            self._taskless.discard(key)
            try:
                self._decode(key, data)
            except layout.CorruptRecord as error:
                self._report_corrupt(key, str(error))
        for change in self.overlay.damaged:
            self._report_corrupt(change, "a chunk of this change cannot be read")
        joined = [key for key in news if folder_of(key) in self._joins and key not in self.corrupt]
        if any(folder_of(key) == layout.REVISIONS for key in news):
            joined += self._taskless
        for key in joined:
            self._join_task(key)
        for key in sorted(key for key in self.corrupt if key in news):
            self._stand_in(key)
        self.changed.update(records, news, joined)
        self.changed |= self.liveness.update(news)

    def _decode(self, key: str, data: bytes | None) -> None:
        def value(kind: type[T], absent: T) -> T:
            return absent if data is None else soundness.decode(key, data, kind)

        folder, _, name = key.partition("/")
        if key == election.LOCK:
            self.leader = None  # also if it is unreadable, so that the schedulers campaign
            if data is not None:
                self.leader = election.holder(Record(data, self.versions[key]))
        elif key == layout.CLUSTER:
            with suppress(layout.CorruptRecord):  # `Membership` reports it and rewrites it
                self.cluster = None if data is None else layout.decode(data, Cluster)
            if self.cluster:
                self.snapshot.format = self.cluster.format
        elif key == layout.SETTINGS:
            self.snapshot.settings = value(Settings, DEFAULT_SETTINGS)
        elif key == layout.VERDICTS:
            self.liveness.verdicts = value(HostRulings, HostRulings())
        elif key == layout.RESTORED:
            self.snapshot.restored = data is not None
        elif folder == layout.STAGED and data is not None and not staging.is_intact(key, data):
            raise layout.CorruptRecord("its content does not match its name")
        elif folder in self._tables:
            kind, table = self._tables[folder]
            name = key if folder == layout.EVENTS else name
            if data is None:
                table.pop(name, None)
                return
            written, decoded = self.expected.pop(key, _UNEXPECTED)
            if written != data:
                decoded = soundness.decode(key, data, kind)
                if isinstance(decoded, HostAssignments):
                    decoded.intern_strings()
            if folder == layout.ASSIGNMENTS and not decoded.generation:
                raise layout.CorruptRecord("its host's agent has been asked what it held")
            table[name] = decoded

    def _stand_in(self, key: str) -> None:
        """Only where there is no last good value."""
        folder, _, name = key.partition("/")
        if key == layout.SETTINGS and self.snapshot.settings is DEFAULT_SETTINGS:
            self.snapshot.settings = quarantine.CAUTIOUS_SETTINGS
        elif stand_in := quarantine.stand_in(key, self.snapshot, self.liveness.now):
            self._tables[folder][1].setdefault(name, stand_in)

    def _join_task(self, key: str) -> None:
        folder, _, name = key.partition("/")
        intent, whole = self._tables[folder][1].get(name), self._joins[folder]
        before = whole.get(name)
        if intent is None:
            whole.pop(name, None)
        elif task := self.tasks.get(intent.revision):
            whole[name] = replace(intent, task=task)
            self._taskless.discard(key)
            self.corrupt.pop(key, None)
        else:
            self._taskless.add(key)
            self._report_corrupt(key, f"its revision {intent.revision} cannot be read")
        if folder == layout.SERVICES and (totals := self.snapshot.totals):
            self.snapshot.totals = totals.revised(before, whole.get(name))
            self.snapshot.usage().revise(before, whole.get(name))

    def _report_corrupt(self, key: str, problem: str) -> None:
        if key not in self.corrupt:
            self.corrupt[key] = f"{problem[:_MAX_PROBLEM]}; {quarantine.remedy(key)}"
            log.error("the record %s is unreadable: %s", key, self.corrupt[key])
