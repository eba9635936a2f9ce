"""A worker's side of the store: its own document in, its own records out."""

import logging
from collections.abc import Callable

from serviced_sched.model.assignment import Assignments
from serviced_sched.model.host import Host
from serviced_sched.model.report import HostReport
from serviced_sched.model.secret import SealedSecret
from serviced_sched.model.task import Task
from serviced_sched.store import layout
from serviced_sched.store.intents import version_after
from serviced_sched.store.interface import Put, Record, Store

log = logging.getLogger(__name__)


class HostLink:
    def __init__(self, store: Store, cluster: str, host: str, wake: Callable[[], None]) -> None:
        self.document = Assignments()  # the last one worth obeying
        self.tasks: dict[str, Task] = {}
        self.is_offered_the_past = False
        self._store, self._cluster = store, cluster
        self._host_key = layout.key(layout.HOSTS, host)
        self._status_key = layout.key(layout.STATUS, host)
        self._feed = store.feed(wake, keys=(layout.key(layout.ASSIGNMENTS, host),))
        self._offered: Assignments | None = None
        self._published: dict[str, Record] | None = None

    def last_report(self) -> HostReport:
        """What this host said before its agent restarted."""
        record = self._store.read([self._status_key]).get(self._status_key)
        try:
            return layout.decode(record.data, HostReport) if record else HostReport()
        except layout.CorruptRecord:
            return HostReport()

    def secret(self, name: str) -> SealedSecret | None:
        """As it is now. Any thread may ask."""
        key = layout.key(layout.SECRETS, name)
        return layout.fetch(self._store, key, SealedSecret, f"run `secret set {name}`")

    def receive(self) -> None:
        """A document that is missing, unreadable, older or another cluster's changes nothing."""
        for key, record in self._feed.poll().items():
            try:
                offered = layout.decode(record.data, Assignments) if record else None
            except layout.CorruptRecord as error:
                log.error("ignoring the record %s: %s", key, error)
                continue
            if offered and offered.cluster == self._cluster:
                self.is_offered_the_past = offered.generation < self.document.generation
                if self.is_offered_the_past:
                    log.error("ignoring %s: it is older than the one in force", key)
                else:
                    self._offered = offered
        if self._offered:
            self.tasks = self._tasks_of(self._offered)
            self.document, self._offered = self._offered, None

    def publish(self, host: Host, report: HostReport) -> None:
        """Write whichever has changed."""
        wanted = {self._host_key: layout.encode(host), self._status_key: layout.encode(report)}
        # Forgotten while a write is in doubt, so that the next call rereads.
        published, self._published = self._published, None
        if published is None:
            published = self._store.read(wanted)
        puts = [
            Put(key, data, published[key].version if key in published else None)
            for key, data in wanted.items()
            if key not in published or published[key].data != data
        ]
        if puts:
            self._store.commit(puts)
        self._published = published | {p.key: Record(p.data, version_after(p)) for p in puts}

    def doubt_published(self) -> None:
        """The store may have been restored from a backup, so the next `publish` rereads it."""
        self._published = None

    def _tasks_of(self, document: Assignments) -> dict[str, Task]:
        wanted = {copy.revision for copy in document.copies}
        tasks = {revision: task for revision, task in self.tasks.items() if revision in wanted}
        missing = {layout.key(layout.REVISIONS, name): name for name in wanted - tasks.keys()}
        for key, record in (self._store.read(missing) if missing else {}).items():
            try:
                tasks[missing[key]] = layout.decode(record.data, Task)
            except layout.CorruptRecord as error:
                log.error("ignoring the record %s: %s", key, error)
        return tasks
