"""The cluster as the planner sees and edits it. Every edit is recorded as an action."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from msgspec.structs import replace

from serviced_sched.model import volumes_format_1
from serviced_sched.model.action import Action, ActionKind
from serviced_sched.model.assignment import Assignments, Copy, Goal, Suspicion
from serviced_sched.model.host import Host
from serviced_sched.model.report import HostReport
from serviced_sched.model.service import PER_HOST, Service
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.placement.ledger import Ledger
from serviced_sched.planning.addressing import Addressing
from serviced_sched.planning.handover import interim_documents
from serviced_sched.planning.queue.book import JobBook

_NO_DOCUMENT = Assignments()


class WorkingState:
    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot.fork()
        self.ledger = Ledger(self.snapshot)
        self.jobs = JobBook(self.snapshot)
        self._addressing = Addressing(self.ledger)
        self.now = 0.0
        self.changes = 0  # counts every edit, so that a search need not be repeated without one
        self.rollbacks: list[Service] = []  # for the leader to store
        self.interim: dict[str, Assignments] = {}  # to store before the last edits' documents
        self.step_memo: dict[str, Any] = {}  # holds until the step ends or a service changes
        self.undecided: frozenset[str] = frozenset()  # services whose repair calls for the solver
        self._findings: tuple[int, dict[Any, Any]] = 0, {}
        self.lost = {name for name in snapshot.hosts if snapshot.is_lost(name)}
        # Hosts on which some copy has had a false start.
        self.stumbling = {host for host, report in snapshot.reports.items() if report.stumbles}
        self.suspicions = {
            host: document.suspicion
            for host, document in snapshot.assignments.items()
            if document.suspicion and host in snapshot.hosts
        }
        self.levels: dict[str, dict[int, set[str]]] = defaultdict(lambda: defaultdict(set))
        self.host_bound: set[str] = set()  # services that a change of any host may concern
        self.removed: dict[str, set[str]] = {}  # by app: the keys of its removed services
        # Hosts whose workers have said something of their volumes that is not yet on record.
        self.unread_storage = {host for host, r in snapshot.reports.items() if _has_news(r)}
        for key, service in snapshot.services.items():
            self._index(key, service)

        self._actions: list[Action] = []
        self._edited: set[str] = set()
        self._next_serial = {host: doc.next_serial for host, doc in snapshot.assignments.items()}
        # What runs outranks the records: a move's two documents may be written apart.
        for service in (s for s in snapshot.services.values() if s.task.volumes):
            for copy in self.ledger.copies_of(service.key):
                if copy.is_active and copy.revision == service.revision:
                    self.ledger.volumes.use(service, copy)
                    if snapshot.report(copy).phase in ("running", "paused"):
                        self.ledger.volumes.confirm(service, copy)
        self.note_volume_changes()
        for copy in self._addressing.with_ingress_claims():
            self.amend(copy)
        if snapshot.format > 1:
            old = (host for host, doc in snapshot.assignments.items() if doc.homes or doc.disks)
            self._edited.update(host for host in old if host in snapshot.hosts)

    @property
    def findings(self) -> dict[Any, Any]:
        """What searches have found since the last edit."""
        if self._findings[0] != self.changes:
            self._findings = self.changes, {}
        return self._findings[1]

    def set_service(self, key: str, service: Service | None) -> None:
        if old := self.snapshot.services.get(key):
            self.levels[old.app][old.start_level].discard(key)
            self.host_bound.discard(key)
            self.removed.get(old.app, set()).discard(key)
        if service:
            self._index(key, service)
        self.ledger.set_service(key, service)
        self._addressing.notice_service(key)
        self.step_memo.clear()
        self.changes += 1

    def set_report(self, host: str, report: HostReport) -> None:
        self.ledger.set_report(host, report)
        (self.stumbling.add if report.stumbles else self.stumbling.discard)(host)
        if _has_news(report):
            self.unread_storage.add(host)

    def set_host(self, host: Host) -> None:
        """One that differs from its predecessor in nothing but its condition."""
        self.ledger.set_host(host)
        self._addressing.notice_host(host.name)
        self._mark_closed(host.name)

    def set_lost(self, host: str, lost: bool) -> None:
        (self.lost.add if lost else self.lost.discard)(host)
        self.ledger.table.lost[self.ledger.table.row[host]] = lost
        self._edited.add(host)
        self.changes += 1

    def suspect(self, host: str, suspicion: Suspicion | None) -> None:
        self.suspicions.pop(host, None)
        if suspicion:
            self.suspicions[host] = suspicion
        self._edited.add(host)
        self._mark_closed(host)

    def _mark_closed(self, host: str) -> None:
        suspicion = self.suspicions.get(host)
        is_closed = self.snapshot.hosts[host].cordon or (suspicion and suspicion.until)
        self.ledger.table.cordoned[self.ledger.table.row[host]] = bool(is_closed)
        self.step_memo.clear()
        self.changes += 1

    def give_up_data(self, host: str) -> None:
        """For a host that is gone for good. What is on shared storage outlives it."""
        volumes = self.ledger.volumes
        heir = next((h.name for h in self.ledger.table.hosts if not h.is_removed), None)
        for record in volumes.on_host(host):
            volumes.erase(host, record.id)
            if heir and not volumes.is_local(record):
                volumes.put(heir, replace(record, mount_point=""))
        self.note_volume_changes()
        self._edited.add(host)

    def note_volume_changes(self) -> None:
        """Call it after changing `ledger.volumes`, so that the hosts' documents are written."""
        if changes := self.ledger.volumes.take_changes():
            self._edited.update(change.host for change in changes)
            self.step_memo.clear()
            self.changes += 1

    def in_contact(self, copy: Copy) -> bool:
        """Whether its worker can act on it."""
        reachable = self.snapshot.hosts[copy.host].reachable
        return reachable and self.snapshot.report(copy).phase != "unknown"

    def in_grace(self, host: str) -> bool:
        """Absent but not given up. It may be a mere blip, for which nothing is to be undone."""
        known = self.snapshot.hosts.get(host)
        return known is not None and not known.reachable and host not in self.lost

    def is_expected(self, copy: Copy) -> bool:
        """Whether it is in contact, or may be again before its grace ends."""
        return self.in_contact(copy) or self.in_grace(copy.host)

    def last_host(self, service: Service, index: int) -> str | None:
        """The host that holds a slot's data. Data on shared storage is on none."""
        volumes = self.ledger.volumes
        return volumes.last_host(service, index) if volumes.may_have_data(service) else None

    def home(self, service: Service, index: int) -> str | None:
        """The host that a slot is tied to by its data."""
        return None if service.disposable_data else self.last_host(service, index)

    def homed_on(self, service: Service, host: str) -> int | None:
        """The lowest index whose data is on a host."""
        volumes = self.ledger.volumes
        records = volumes.on_host(host) if volumes.may_have_data(service) else ()
        users = (user for record in records for user in record.users)
        return min((index for key, index in users if key == service.key), default=None)

    def new_copy(self, service: Service, index: int, host: str, goal: Goal, why: str) -> Copy:
        """With the claims that it can have now. `assign` enters it."""
        return self.new_copies(service, goal, [(index, host, why)])[0]

    def new_copies(
        self, service: Service, goal: Goal, places: Iterable[tuple[int, str, str]]
    ) -> list[Copy]:
        """One for each index, host and reason. Their claims take no account of each other."""
        key, revision, restarts = service.key, service.revision, service.restarts
        claims, lease, since = self.ledger.claims, self.snapshot.lease, int(self.now)
        has_claims, is_leased = self.ledger.may_claim(service), service.on_disconnect == "stop"
        copies, serials, supervision = [], dict[str, int](), service.supervision
        for index, host, why in places:
            serial = serials.get(host) or self._next_serial.get(host, 1)
            serials[host] = serial + 1
            own = claims(service, host) if has_claims else ()
            term = lease(service, host) if is_leased else 0.0
            place = key, index, host, serial
            copies.append(
                Copy(*place, revision, restarts, goal, since, own, (), why, term, (), supervision)
            )
        if service.reported_build:
            copies = [replace(copy, build=service.reported_build) for copy in copies]
        return copies

    def assign(
        self,
        copy: Copy,
        kind: ActionKind,
        reason: str,
        previous_host: str | None = None,
        **notes: Any,
    ) -> None:
        action = Action(kind, copy.service, copy.index, copy.host, reason, previous_host, **notes)
        self.assign_all([copy], [action])

    def assign_all(self, copies: Sequence[Copy], actions: Sequence[Action]) -> None:
        """New copies of one service, each with its action."""
        serials = {copy.host: copy.serial + 1 for copy in copies}
        self._next_serial |= serials
        self._enter(copies)
        self._edited.update(serials)
        self.changes += len(actions)
        self._actions += actions

    def set_goal(self, copy: Copy, goal: Goal, kind: ActionKind, reason: str) -> None:
        self.ledger.remove(copy)
        has_run = self.snapshot.report(copy).phase in ("running", "paused")
        if has_run and (service := self._with_volumes(copy)):
            self.ledger.volumes.confirm(service, copy)
        marks = () if kind == "promote" or has_run else copy.marks
        self._enter([replace(copy, goal=goal, since=int(self.now), marks=marks)])
        self._record(Action(kind, copy.service, copy.index, copy.host, reason))

    def amend(self, copy: Copy) -> None:
        """Change a copy's notes, which is no action."""
        before = self.ledger.copy(copy.host, copy.serial)
        assert before
        self.ledger.remove(before)
        self.ledger.add(copy)
        self._edited.add(copy.host)

    def forget(self, copy: Copy, reason: str) -> None:
        self.ledger.remove(copy)
        if (service := self._with_volumes(copy)) and copy.goal != "standby":
            report = self.snapshot.report(copy)
            if report.container:
                self.ledger.volumes.confirm(service, copy)
            elif report.phase == "stopped" or copy.is_dormant:
                self.ledger.volumes.abandon(service, copy)
            self.note_volume_changes()
        self._record(Action("forget", copy.service, copy.index, copy.host, reason))

    def stop(self, copy: Copy, reason: str) -> None:
        if copy.is_dormant:
            self.forget(copy, reason)
        elif copy.goal != "stop":
            self.set_goal(copy, "stop", "stop", reason)

    @property
    def recorded(self) -> int:
        """How many actions are waiting to be taken."""
        return len(self._actions)

    def take_edits(self) -> tuple[list[Action], dict[str, Assignments]]:
        """The actions since the last call, and the new document of each host that changed."""
        documents = {host: self._document(host) for host in sorted(self._edited)}
        self.interim = interim_documents(self.ledger, self.snapshot.assignments, documents)
        if self._addressing.is_needed:
            self._give_addresses(documents)
        for host, first in self.interim.items():
            documents[host] = replace(documents[host], generation=first.generation + 1)
        self.snapshot.assignments.update(documents)
        self.step_memo.clear()
        actions, self._actions, self._edited = self._actions, [], set()
        return actions, documents

    def _give_addresses(self, documents: dict[str, Assignments]) -> None:
        """Adds the documents that change in nothing but their subnets."""
        addressing, stored = self._addressing, self.snapshot.assignments
        for host in sorted(addressing.begin_step() | documents.keys()):
            if first := self.interim.get(host):
                self.interim[host] = replace(first, subnets=addressing.subnets(host, first.copies))
            if document := documents.get(host):
                subnets = addressing.subnets(host, document.copies)
                documents[host] = replace(document, subnets=subnets)
            elif host in stored:  # any other has no copies, and so needs no document
                subnets = addressing.subnets(host, self.ledger.copies_on(host))
                if subnets != stored.get(host, _NO_DOCUMENT).subnets:
                    documents[host] = replace(self._document(host), subnets=subnets)
        if addressing.end_step():
            self.changes += 1

    def _index(self, key: str, service: Service) -> None:
        self.levels[service.app][service.start_level].add(key)
        if service.standby or service.instances == PER_HOST:
            self.host_bound.add(key)
        if service.state == "removed":
            self.removed.setdefault(service.app, set()).add(key)

    def _document(self, host: str) -> Assignments:
        old = self.snapshot.assignments.get(host, _NO_DOCUMENT)
        volumes, is_upgrading = self.ledger.volumes.on_host(host), self.snapshot.format == 1
        return replace(
            old,
            generation=old.generation + 1,
            next_serial=self._next_serial.get(host, 1),
            copies=self.ledger.copies_on(host),
            volumes=volumes,
            homes=volumes_format_1.homes_of(volumes) if is_upgrading else (),
            lost=host in self.lost,
            disks=volumes_format_1.disks_of(volumes) if is_upgrading else (),
            pulse=self.snapshot.pulse(host) if host in self.lost else 0,
            suspicion=self.suspicions.get(host),
        )

    def _enter(self, copies: Sequence[Copy]) -> None:
        """Of one service and revision."""
        self.ledger.count(copies, 1)
        if not (service := self._with_volumes(copies[0])):
            return
        for copy in copies:
            if copy.goal == "run":
                self.ledger.volumes.use(service, copy)
            elif copy.is_successor:
                self.ledger.volumes.reserve(service, copy)
        self.note_volume_changes()

    def _with_volumes(self, copy: Copy) -> Service | None:
        """The version of its service that a copy runs, if that may have data."""
        service = self.snapshot.services.get(copy.service)
        if not service or not self.ledger.volumes.may_have_data(service):
            return None
        return self.snapshot.version_with(service, copy.revision)

    def _record(self, action: Action) -> None:
        self._edited.add(action.host)
        self.changes += 1
        self._actions.append(action)


def _has_news(report: HostReport) -> bool:
    return report.storage is not None and bool(report.storage.used or report.storage.removals)
