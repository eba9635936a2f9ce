"""A warm, decoded copy of the whole store, shared by an agent's leader loop and its API."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from msgspec.structs import replace

from serviced_sched.model.access import Grant, Token
from serviced_sched.model.action import Waiting
from serviced_sched.model.assignment import Assignments
from serviced_sched.model.brake import Verdicts
from serviced_sched.model.events import EventPage
from serviced_sched.model.host import Cordon, Host, Pool
from serviced_sched.model.job import Filter, Job, JobStatus
from serviced_sched.model.membership import Presence
from serviced_sched.model.proposal import Proposal
from serviced_sched.model.report import HostReport
from serviced_sched.model.schedule import Schedule
from serviced_sched.model.secret import SealedSecret
from serviced_sched.model.service import Service
from serviced_sched.model.settings import DEFAULT_SETTINGS, Settings
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.model.storage import Datastore
from serviced_sched.model.task import Task
from serviced_sched.store import election, layout
from serviced_sched.store.attendance import Attendance
from serviced_sched.store.interface import Feed, Record, Store

log = logging.getLogger(__name__)

_INTENT_FOLDERS = (
    layout.META,
    layout.SERVICES,
    layout.REVISIONS,
    layout.POOLS,
    layout.DATASTORES,
    layout.PROPOSALS,
    layout.HISTORY,
    layout.CORDONS,
    layout.JOBS,
    layout.FILTERS,
    layout.GRANTS,
    layout.SCHEDULES,
    layout.SECRETS,
    layout.TOKENS,
)


class Mirror:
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
        self.snapshot = Snapshot()
        self.agents: dict[str, Presence] = {}
        self.tasks: dict[str, Task] = {}
        self.cordons: dict[str, Cordon] = {}
        self.tokens: dict[str, Token] = {}
        self.secrets: dict[str, SealedSecret] = {}  # by APP.NAME
        self.event_pages: dict[str, EventPage] = {}  # by key
        self.leader: election.Holder | None = None
        self.versions: dict[str, int] = {}
        self.corrupt: dict[str, str] = {}  # key: what is wrong with it
        self.changed: set[str] = set()  # keys; the leader empties it
        self.attendance = Attendance(
            self.snapshot, self.agents, self.cordons, self.corrupt, clock, steady
        )

        self._store, self._wake = store, wake
        self._feed: Feed | None = None
        self._lock = threading.RLock()
        self._intents: dict[str, Service] = {}
        self._versions: dict[str, Service] = {}
        self._tables: dict[str, tuple[Any, dict[str, Any]]] = {
            layout.SERVICES: (Service, self._intents),
            layout.REVISIONS: (Task, self.tasks),
            layout.POOLS: (Pool, self.snapshot.pools),
            layout.DATASTORES: (Datastore, self.snapshot.datastores),
            layout.PROPOSALS: (Proposal, self.snapshot.proposals),
            layout.HISTORY: (Service, self._versions),
            layout.CORDONS: (Cordon, self.cordons),
            layout.JOBS: (Job, self.snapshot.jobs),
            layout.PROGRESS: (JobStatus, self.snapshot.progress),
            layout.FILTERS: (Filter, self.snapshot.filters),
            layout.GRANTS: (Grant, self.snapshot.grants),
            layout.SCHEDULES: (Schedule, self.snapshot.schedules),
            layout.SECRETS: (SealedSecret, self.secrets),
            layout.TOKENS: (Token, self.tokens),
            layout.HOSTS: (Host, self.attendance.registered),
            layout.AGENTS: (Presence, self.agents),
            layout.ASSIGNMENTS: (Assignments, self.snapshot.assignments),
            layout.STATUS: (HostReport, self.snapshot.reports),
            layout.WAITING: (tuple[Waiting, ...], self.snapshot.waiting),
            layout.EVENTS: (EventPage, self.event_pages),
        }

    @contextmanager
    def current(self, *, fresh: bool = True) -> Iterator["Mirror"]:
        """With `fresh`, it holds every write acknowledged so far, through any agent."""
        with self._lock:
            if not self._feed:
                self._feed = self._store.feed(
                    self._wake,
                    folders=(layout.META, *self._tables),
                    keys=(election.LOCK,),
                    atomic=_INTENT_FOLDERS,
                )
            self._take_in(self._feed.poll(fresh=fresh))
            yield self

    def fresh_snapshot(self) -> Snapshot:
        with self.current():
            return self.snapshot.fork()

    def _take_in(self, records: dict[str, Record | None]) -> None:
        for key, record in records.items():
            self.corrupt.pop(key, None)
            if record:
                self.versions[key] = record.version
            else:
                self.versions.pop(key, None)
            try:
                self._decode(key, record)
            except layout.CorruptRecord as error:
                self._report_corrupt(key, str(error))  # its last good value stands
        self.changed.update(records)
        for key in records:
            folder = key.partition("/")[0]
            if folder == layout.SERVICES:
                self._join_task(key, self._intents, self.snapshot.services)
            elif folder == layout.HISTORY:
                self._join_task(key, self._versions, self.snapshot.history)
        self.changed |= self.attendance.update(records)

    def _decode(self, key: str, record: Record | None) -> None:
        folder, _, name = key.partition("/")
        if key == election.LOCK:
            self.leader = election.holder(record) if record else None
        elif key == layout.SETTINGS:
            settings = layout.decode(record.data, Settings) if record else DEFAULT_SETTINGS
            self.snapshot.settings = settings
        elif key == layout.VERDICTS:
            self.attendance.verdicts = (
                layout.decode(record.data, Verdicts) if record else Verdicts()
            )
        elif key == layout.RESTORED:
            self.snapshot.restored = record is not None
        elif folder in self._tables:
            kind, table = self._tables[folder]
            name = key if folder == layout.EVENTS else name
            if record:
                table[name] = layout.decode(record.data, kind)
            else:
                table.pop(name, None)

    def _join_task(self, key: str, stored: dict[str, Service], whole: dict[str, Service]) -> None:
        name = key.partition("/")[2]
        intent = stored.get(name)
        if intent is None:
            whole.pop(name, None)
        elif task := self.tasks.get(intent.revision):
            whole[name] = replace(intent, task=task)
        else:
            self._report_corrupt(key, f"its revision {intent.revision} cannot be read")

    def _report_corrupt(self, key: str, problem: str) -> None:
        log.error("ignoring the record %s: %s", key, problem)
        self.corrupt[key] = problem
