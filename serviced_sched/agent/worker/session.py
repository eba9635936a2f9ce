"""`on_disconnect: stop`: a worker runs such a copy only while the store keeps hearing from it.

The leader gives a host up no sooner than its promise after it last saw its status change, and
only if that record is still the same. So counting from when a write was sent errs on the safe side.

A worker's side of the store: its own document in, its own records out.
"""

import logging
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from math import inf

from msgspec.structs import replace

from serviced_sched.agent.saved_state import SavedState
from serviced_sched.model.assignment import UNKNOWN_REVISION, Assignment, HostAssignments
from serviced_sched.model.cluster import FORMAT_VERSION, Cluster
from serviced_sched.model.host import Host
from serviced_sched.model.report import HostReport
from serviced_sched.model.secret import SealedSecret
from serviced_sched.model.task import Task
from serviced_sched.runtime.interface import CopyRef
from serviced_sched.store import layout
from serviced_sched.store import records as soundness
from serviced_sched.store.interface import Put, Record, Store, version_after

_SLACK = 2.0  # for the loop's rest, and for the runtime's own work
_RENEWALS = 4  # within the time that a copy may run on, so that a few can fail


class Lease:
    def __init__(self, steady: Callable[[], float], session_timeout: float) -> None:
        self.steady = steady
        self._session_timeout = session_timeout
        self._renewed = -inf
        self._awake = steady()

    def renew(self, sent: float) -> None:
        self._renewed = sent

    def has_overslept(self) -> bool:
        """Whether a whole session has passed since it was last asked."""
        before, self._awake = self._awake, self.steady()
        return self._awake - before > self._session_timeout

    def promise(self, assignment: Assignment, task: Task | None) -> float:
        """Within how long of its last word it will have stopped the copy; 0 for no promise."""
        return assignment.lease and max(
            assignment.lease, self._notice(task) + self._session_timeout
        )

    def is_due(self, promise: float, task: Task | None) -> bool:
        return self._age >= (promise - self._notice(task)) / _RENEWALS

    def has_lapsed(self, promise: float, task: Task | None) -> bool:
        return self._age >= promise - self._notice(task)

    @property
    def _age(self) -> float:
        return self.steady() - self._renewed

    def _notice(self, task: Task | None) -> float:
        """A call to a silent store holds the loop up for half a session."""
        return (task or Task()).stop_grace_period + self._session_timeout / 2 + _SLACK


log = logging.getLogger(__name__)


class WorkerSession:
    def __init__(
        self,
        store: Store,
        cluster: str,
        host: str,
        wake: Callable[[], None],
        saved: SavedState | None = None,
    ) -> None:
        self.document = HostAssignments()  # the last one worth obeying
        self.tasks: dict[str, Task] = {}
        self.is_signed_in = False  # nothing has interrupted it since `sign_in`
        self.is_ahead = False  # of the store, so that its document stands until it is adopted
        self._store, self._cluster, self._host = store, cluster, host
        self._host_key = layout.key(layout.HOSTS, host)
        self._status_key = layout.key(layout.STATUS, host)
        self._document_key = layout.key(layout.ASSIGNMENTS, host)
        self._feed = store.feed(wake, keys=(self._document_key, self._host_key, self._status_key))
        self._offered: HostAssignments | None = HostAssignments()  # None while it is unfit to read
        self._published: dict[str, Record] | None = None
        self._unreadable: dict[str, int] = {}  # the version of each revision that was reported
        self._went_back = False
        self._earlier_offer: HostAssignments | None = (
            None  # from before a restart; it may be forged
        )
        self._is_from_backup = False  # its first document, until compared with the containers
        self._saved = saved or SavedState()
        # The store lacks reports that this host made before its agent restarted.
        self._is_rewound = False  # until its document is compared with the containers
        self._owes_offer = False  # until an offer has told the leader
        self._pulse = 0  # the highest that it has stored or seen stored
        self.reported = HostReport()  # the last that is known to be stored

    def recall(self) -> HostReport:
        """What this host said before its agent restarted."""
        stored = self._stored_report(self._store.read([self._status_key]))
        self.reported = stored or HostReport()
        if stored and 0 < stored.pulse < self._saved.state.pulse:
            self._is_rewound = self._owes_offer = True
        self._earlier_offer = self.reported.ahead
        return self.reported

    def secret(self, name: str) -> SealedSecret | None:
        """As it is now. Any thread may ask."""
        key = layout.key(layout.SECRETS, name)
        return layout.fetch(self._store, key, SealedSecret, f"run `secret set {name}`")

    def sign_in(self, host: Host) -> None:
        """Write, then read: a leader that gives this host up either fails, or is heard of."""
        self.doubt()
        self.publish(host, self.reported, even_unchanged=True)
        self.receive(fresh=True)
        self.is_signed_in = True

    def doubt(self) -> None:
        """Anything may have happened to the store, so its records are to be read again."""
        self.is_signed_in, self._published = False, None

    def receive(self, *, fresh: bool = False) -> None:
        """A document that is missing, unreadable, older or another cluster's changes nothing."""
        with self._talking():
            for key, record in self._feed.poll(fresh=fresh).items():
                if key == self._document_key:
                    self._offered = self._own_document(key, record)
                elif self._is_overwritten(key, record):
                    self._published = None
            offered, own = self._offered, self.document
            if offered is None:
                return
            if self._is_from_backup or (offered.generation and not own.generation):
                self._is_from_backup = bool(self._store.read([layout.RESTORED]))
            went_back, self._went_back = self._went_back, False
            if offered == own:
                self._obey(own)  # a revision that it lacks may have been mended
            elif self.is_ahead and offered.adopted == own.fingerprint:
                self._obey(offered)
            elif self.is_ahead or (own.generation and (went_back or _forks_from(offered, own))):
                self._get_ahead(own)
            else:
                self._obey(offered)

    def take_in_strays(self, seen: Collection[CopyRef], *, is_all: bool) -> None:
        """Containers that the document cannot account for show that it is from an earlier time.

        Their serials are not yet issued, or have been issued again since the store went back.
        So does an offer that this host's last agent made, and that was not adopted. And in a
        store that went back, a copy with no container may since have moved, so it must not start.
        """
        if not self.is_signed_in or self._offered is None:
            return
        own, earlier, self._earlier_offer = self.document, self._earlier_offer, None
        was_ahead = earlier and own.generation and own.adopted != earlier.fingerprint
        was_ahead = was_ahead or (self._owes_offer and not self.is_ahead)
        listed = {assignment.serial: assignment for assignment in own.assignments}
        strays = sorted(
            ref
            for ref in seen
            if ref.serial >= own.next_serial or _is_reissued(ref, listed.get(ref.serial))
        )
        is_from_backup = self._is_from_backup or self._is_rewound
        self._is_rewound &= not is_all
        self._is_from_backup &= not is_all
        if not (strays or was_ahead or is_from_backup):
            return
        serials = {ref.serial for ref in seen}
        for ref in strays:
            listed.pop(ref.serial, None)
        assignments = [
            c for c in listed.values() if c.serial in serials or c.is_dormant or not is_all
        ]
        if not (strays or was_ahead) and len(assignments) == len(own.assignments):
            return
        assignments += (
            Assignment(r.service, r.slot, self._host, r.serial, UNKNOWN_REVISION) for r in strays
        )
        next_serial = max(own.next_serial, max(serials, default=0) + 1)
        counts = {"generation": own.generation + 1, "next_serial": next_serial}
        self._get_ahead(replace(own, assignments=tuple(assignments), **counts))

    def drop_lapsed(self, seen: Collection[CopyRef]) -> None:
        """While ahead: a leased copy that is down, and that the store lacks, may run elsewhere."""
        if not (self.is_ahead and self.is_signed_in and self._offered):
            return
        own, held = self.document, {(c.service, c.index) for c in self._offered.assignments}
        serials = {ref.serial for ref in seen}
        assignments = tuple(
            c
            for c in own.assignments
            if not (c.lease and c.is_active) or c.serial in serials or (c.service, c.index) in held
        )
        if len(assignments) < len(own.assignments):
            self._get_ahead(replace(own, assignments=assignments, generation=own.generation + 1))

    def is_orphaned(self) -> bool:
        """Whether the store answers, but no longer holds this cluster."""
        record = self._store.read([layout.CLUSTER]).get(layout.CLUSTER)
        with suppress(layout.CorruptRecord):
            return not record or layout.decode(record.data, Cluster).id != self._cluster
        return False

    def publish(self, host: Host, report: HostReport, *, even_unchanged: bool = False) -> bool:
        """Write whichever has changed. Returns whether any had."""
        with self._talking():
            published = self._reread() if self._published is None else self._published
            ahead = self.document if self.is_ahead else self._earlier_offer
            report = replace(report, pulse=self._pulse, ahead=ahead, format=FORMAT_VERSION)
            if even_unchanged or report != self.reported or self._status_key not in published:
                report = replace(report, pulse=self._pulse + 1)
            wanted = {self._host_key: layout.encode(host), self._status_key: layout.encode(report)}
            puts = [
                Put(key, data, published[key].version if key in published else None)
                for key, data in wanted.items()
                if key not in published or published[key].data != data
            ]
            if puts:
                self._store.commit(puts)
        self._published = published | {p.key: Record(p.data, version_after(p)) for p in puts}
        self.reported, self._pulse = report, report.pulse
        self._owes_offer &= not self.is_ahead
        if not self._owes_offer:
            self._saved.update(pulse=report.pulse)
        return bool(puts)

    @contextmanager
    def _talking(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.doubt()
            raise

    def _is_overwritten(self, key: str, record: Record | None) -> bool:
        written = (self._published or {}).get(key)
        return bool(record and written and record.version > written.version)

    def _reread(self) -> dict[str, Record]:
        records = self._store.read([self._host_key, self._status_key])
        if stored := self._stored_report(records):
            self._went_back |= stored.pulse < self._pulse
            self._pulse = max(self._pulse, stored.pulse)
        return records

    def _stored_report(self, records: dict[str, Record]) -> HostReport | None:
        with suppress(KeyError, layout.CorruptRecord):
            return soundness.decode(self._status_key, records[self._status_key].data, HostReport)
        return None

    def _own_document(self, key: str, record: Record | None) -> HostAssignments | None:
        if not record:
            return HostAssignments()
        try:
            document = soundness.decode(key, record.data, HostAssignments)
        except layout.CorruptRecord as error:
            log.error("ignoring the record %s: %s", key, error)
            return None
        return document if document.cluster == self._cluster else None

    def _obey(self, document: HostAssignments) -> None:
        self.tasks = self._tasks_of(document)
        self.document, self.is_ahead = document, False

    def _get_ahead(self, document: HostAssignments) -> None:
        if not self.is_ahead:
            log.warning("the store has gone back in time; keeping what runs, for it to adopt")
        self.document, self.is_ahead = document, True

    def _tasks_of(self, document: HostAssignments) -> dict[str, Task]:
        wanted = {assignment.revision for assignment in document.assignments} - {UNKNOWN_REVISION}
        tasks = {revision: task for revision, task in self.tasks.items() if revision in wanted}
        missing = {layout.key(layout.REVISIONS, n): n for n in sorted(wanted - tasks.keys())}
        for key, record in (self._store.read(missing) if missing else {}).items():
            try:
                tasks[missing[key]] = soundness.decode(key, record.data, Task)
            except layout.CorruptRecord as error:
                if self._unreadable.get(key) != record.version:
                    log.error("ignoring the record %s: %s", key, error)
                self._unreadable[key] = record.version
        return tasks


def _is_reissued(ref: CopyRef, assignment: Assignment | None) -> bool:
    """A copy never changes its slot, and none that has had a container goes back to waiting."""
    return assignment is not None and (
        assignment.is_dormant or (assignment.service, assignment.index) != ref[:2]
    )


def _forks_from(offered: HostAssignments, own: HostAssignments) -> bool:
    """It is no later than the one in force, or adopts an offer that this worker did not make."""
    is_earlier = offered.generation <= own.generation or offered.next_serial < own.next_serial
    return is_earlier or offered.adopted != own.adopted
