"""A worker's connection to the store: it reads its host's assignments, and writes its reports.

The "document" is the host's `HostAssignments` record. If the store goes back in time, the worker is
"ahead": it keeps its own document, and offers it in its report until the leader adopts it.
"""

import logging
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from math import inf

from msgspec.structs import replace

from serviced_sched.agent.saved_state import SavedState
from serviced_sched.model.assignment import (
    NO_REVISIONS,
    UNKNOWN_REVISION,
    Assignment,
    HostAssignments,
)
from serviced_sched.model.cluster import FORMAT_VERSION, Cluster
from serviced_sched.model.host import Host
from serviced_sched.model.report import HostReport
from serviced_sched.model.secret import SealedSecret
from serviced_sched.model.task import Task
from serviced_sched.runtime.interface import CopyRef
from serviced_sched.store import layout
from serviced_sched.store.interface import Put, Record, Store, version_after
from serviced_sched.store.records import ASSIGNMENTS, REVISIONS, STATUS
from serviced_sched.store.remote.store import RemoteStore

log = logging.getLogger(__name__)

_SLACK = 2.0  # for the loop's sleep, and for the runtime's own work
_RENEWALS = 4  # within the time that a copy may keep running, so that a few can fail


class Lease:
    """Lets a copy with `on_disconnect: stop` run only while the worker can write to the store.

    The worker promises to stop the copy within some time of its last write. The leader marks the
    host as lost no sooner than that time after it last saw the host's status change, and only if
    that record is still the same. So it is safe to count from when a write was sent.
    """

    def __init__(self, steady: Callable[[], float], session_timeout: float) -> None:
        self.steady = steady
        self._session_timeout = session_timeout
        self._renewed = -inf
        self._last_checked = steady()

    def renew(self, sent: float) -> None:
        self._renewed = sent

    def was_suspended(self) -> bool:
        """Whether more than a session timeout has passed since the last call."""
        before, self._last_checked = self._last_checked, self.steady()
        return self._last_checked - before > self._session_timeout

    def promise(self, assignment: Assignment, task: Task | None) -> float:
        """Returns how soon after its last write the worker will have stopped the copy, or 0."""
        return assignment.lease and max(
            assignment.lease, self._time_to_stop(task) + self._session_timeout
        )

    def is_due(self, promise: float, task: Task | None) -> bool:
        return self._age >= (promise - self._time_to_stop(task)) / _RENEWALS

    def has_expired(self, promise: float, task: Task | None) -> bool:
        return self._age >= promise - self._time_to_stop(task)

    @property
    def _age(self) -> float:
        return self.steady() - self._renewed

    def _time_to_stop(self, task: Task | None) -> float:
        """Includes half a session timeout, for which a silent store can block the loop."""
        return (task or Task()).stop_grace_period + self._session_timeout / 2 + _SLACK


class WorkerSession:
    def __init__(
        self,
        store: Store,
        cluster: str,
        host: str,
        wake: Callable[[], None],
        saved: SavedState | None = None,
    ) -> None:
        self.document = HostAssignments()  # the last document that the worker accepted
        self.tasks: dict[str, Task] = {}
        self.is_signed_in = False  # no call has failed since `sign_in`
        self.is_ahead = False  # its document is newer than the store's, and has yet to be adopted
        self._store, self._cluster, self._host = store, cluster, host
        self._host_key = layout.key(layout.HOSTS, host)
        self._status_key = layout.key(layout.STATUS, host)
        self._document_key = layout.key(layout.ASSIGNMENTS, host)
        self._feed = store.feed(wake, keys=(self._document_key, self._host_key, self._status_key))
        # None while it is unreadable or another cluster's.
        self._stored_document: HostAssignments | None = HostAssignments()
        self._published: dict[str, Record] | None = None
        # The version of each revision that was logged as unreadable.
        self._unreadable: dict[str, int] = {}
        self._went_back = False
        # The offer in the report from before the agent restarted. It may be forged.
        self._earlier_offer: HostAssignments | None = None
        # The first document came from a restore, and has yet to be compared with the containers.
        self._is_from_backup = False
        self._saved = saved or SavedState()
        # These two are set if the store lacks reports from before the agent restarted.
        self._is_rewound = False  # until the document is compared with the containers
        self._owes_offer = False  # until an offer has told the leader
        self._pulse = 0  # the highest count of reports that it has stored or read
        self.reported = HostReport()  # the last report that is known to be stored
        self.earlier_pressure: dict[str, str] = {}  # from before its agent restarted

    def read_last_report(self) -> HostReport:
        """Returns the host's report from before its agent restarted. Sets `earlier_pressure`."""
        records = self._store.read([self._status_key, self._host_key])
        with suppress(KeyError, layout.CorruptRecord):
            self.earlier_pressure = layout.decode(records[self._host_key].data, Host).pressure
        stored = self._stored_report(records)
        self.reported = stored or HostReport()
        if stored and 0 < stored.pulse < self._saved.state.pulse:
            self._is_rewound = self._owes_offer = True
        self._earlier_offer = self.reported.ahead
        return self.reported

    def secret(self, name: str) -> SealedSecret | bytes | None:
        """Reads a secret, which a gateway has already decrypted. Any thread may call this."""
        if isinstance(self._store, RemoteStore):
            return self._store.secret(name)
        key = layout.key(layout.SECRETS, name)
        return layout.fetch(self._store, key, SealedSecret, f"run `secret set {name}`")

    def sign_in(self, host: Host) -> None:
        """Writes the host's status, and only then reads its document.

        So if the leader is marking this host as lost, its commit fails or the worker learns of it.
        """
        self.invalidate()
        self.publish(host, self.reported, even_unchanged=True)
        self.receive(fresh=True)
        self.is_signed_in = True

    def invalidate(self) -> None:
        """Makes the session read its records again, since the store may have changed in any way."""
        self.is_signed_in, self._published = False, None

    def receive(self, *, fresh: bool = False) -> None:
        """Reads the document. One that is missing, unreadable, older or foreign changes nothing."""
        with self._invalidating_on_error():
            for key, record in self._feed.poll(fresh=fresh).items():
                if key == self._document_key:
                    self._stored_document = self._decode_document(key, record)
                elif self._is_overwritten(key, record):
                    self._published = None
            stored_document, own = self._stored_document, self.document
            if stored_document is None:
                return
            if self._is_from_backup or (stored_document.generation and not own.generation):
                self._is_from_backup = bool(self._store.read([layout.RESTORED]))
            went_back, self._went_back = self._went_back, False
            if stored_document == own:
                self._accept(own)  # a missing revision may have been repaired
            elif self.is_ahead and stored_document.adopted == own.fingerprint:
                self._accept(stored_document)
            elif self.is_ahead or (
                own.generation and (went_back or _has_diverged(stored_document, own))
            ):
                self._keep_own_document(own)
            else:
                self._accept(stored_document)

    def account_for_unknown_copies(self, seen: Collection[CopyRef], *, is_complete: bool) -> None:
        """Makes the worker offer its own document if the containers show that the store's is old.

        One sign is a container whose serial has not been issued, or has been issued again since the
        store went back. Another is an offer of the previous agent that was not adopted. In a store
        that went back, an assignment with no container may have moved since, so it must not start.

        `is_complete` says that every runtime has answered, so that `seen` holds every copy.
        """
        if not self.is_signed_in or self._stored_document is None:
            return
        own, earlier, self._earlier_offer = self.document, self._earlier_offer, None
        was_ahead = earlier and own.generation and own.adopted != earlier.fingerprint
        was_ahead = was_ahead or (self._owes_offer and not self.is_ahead)
        listed = {assignment.serial: assignment for assignment in own.assignments}
        unknown = sorted(
            ref
            for ref in seen
            if ref.serial >= own.next_serial or _is_reissued(ref, listed.get(ref.serial))
        )
        is_from_backup = self._is_from_backup or self._is_rewound
        self._is_rewound &= not is_complete
        self._is_from_backup &= not is_complete
        if not (unknown or was_ahead or is_from_backup):
            return
        serials = {ref.serial for ref in seen}
        for ref in unknown:
            listed.pop(ref.serial, None)
        # A successor that was waiting for its turn has had it, if its slot has a later container.
        filled = {ref[:2] for ref in unknown}
        assignments = [
            each
            for each in listed.values()
            if each.serial in serials or each.is_dormant or not is_complete
            if not (each.is_dormant and (each.service, each.index) in filled)
        ]
        if not (unknown or was_ahead) and len(assignments) == len(own.assignments):
            return
        assignments += (
            Assignment(ref.service, ref.slot, self._host, ref.serial, UNKNOWN_REVISION)
            for ref in unknown
        )
        next_serial = max(own.next_serial, max(serials, default=0) + 1)
        counts = {"generation": own.generation + 1, "next_serial": next_serial}
        self._keep_own_document(replace(own, assignments=tuple(assignments), **counts))

    def drop_expired_leases(self, seen: Collection[CopyRef]) -> None:
        """While ahead, drops each leased assignment that has no copy and that the store lacks.

        Its instance may be running on another host.
        """
        if not (self.is_ahead and self.is_signed_in and self._stored_document):
            return
        own, held = (
            self.document,
            {(each.service, each.index) for each in self._stored_document.assignments},
        )
        serials = {ref.serial for ref in seen}
        assignments = tuple(
            each
            for each in own.assignments
            if not (each.lease and each.is_active)
            or each.serial in serials
            or (each.service, each.index) in held
        )
        if len(assignments) < len(own.assignments):
            self._keep_own_document(
                replace(own, assignments=assignments, generation=own.generation + 1)
            )

    def is_orphaned(self) -> bool:
        """Whether the store answers, but no longer holds this cluster."""
        record = self._store.read([layout.CLUSTER]).get(layout.CLUSTER)
        with suppress(layout.CorruptRecord):
            return not record or layout.decode(record.data, Cluster).id != self._cluster
        return False

    def publish(self, host: Host, report: HostReport, *, even_unchanged: bool = False) -> bool:
        """Writes the host's record and its report, if changed. Returns whether it wrote any."""
        with self._invalidating_on_error():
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
    def _invalidating_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.invalidate()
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
            return layout.decode_checked(self._status_key, records[self._status_key].data, STATUS)
        return None

    def _decode_document(self, key: str, record: Record | None) -> HostAssignments | None:
        if not record:
            return HostAssignments()
        try:
            document = layout.decode_checked(key, record.data, ASSIGNMENTS)
        except layout.CorruptRecord as error:
            log.error("ignoring the record %s: %s", key, error)
            return None
        return document if document.cluster == self._cluster else None

    def _accept(self, document: HostAssignments) -> None:
        self.tasks = self._tasks_of(document)
        self.document, self.is_ahead = document, False

    def _keep_own_document(self, document: HostAssignments) -> None:
        if not self.is_ahead:
            log.warning(
                "the store has gone back in time; keeping instances for the leader to adopt"
            )
        self.document, self.is_ahead = document, True

    def _tasks_of(self, document: HostAssignments) -> dict[str, Task]:
        wanted = {assignment.revision for assignment in document.assignments} - NO_REVISIONS
        tasks = {revision: task for revision, task in self.tasks.items() if revision in wanted}
        missing = {layout.key(layout.REVISIONS, n): n for n in sorted(wanted - tasks.keys())}
        for key, record in (self._store.read(missing) if missing else {}).items():
            try:
                tasks[missing[key]] = layout.decode_checked(key, record.data, REVISIONS)
            except layout.CorruptRecord as error:
                if self._unreadable.get(key) != record.version:
                    log.error("ignoring the record %s: %s", key, error)
                self._unreadable[key] = record.version
        return tasks


def _is_reissued(ref: CopyRef, assignment: Assignment | None) -> bool:
    """Whether the copy's serial now belongs to another assignment.

    An assignment never changes its slot, or becomes dormant after it has had a container.
    """
    return assignment is not None and (
        assignment.is_dormant or (assignment.service, assignment.index) != ref[:2]
    )


def _has_diverged(stored: HostAssignments, own: HostAssignments) -> bool:
    """Whether the stored document is no newer, or adopts an offer that we did not make."""
    is_earlier = stored.generation <= own.generation or stored.next_serial < own.next_serial
    return is_earlier or stored.adopted != own.adopted
