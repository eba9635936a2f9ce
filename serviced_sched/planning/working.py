"""The cluster as the planner sees and edits it. Every edit is recorded as an action."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from msgspec.structs import replace

from serviced_sched.model.action import Action, ActionKind
from serviced_sched.model.assignment import Assignments, Copy, Goal, Suspicion
from serviced_sched.model.host import Host
from serviced_sched.model.report import HostReport
from serviced_sched.model.service import PER_HOST, Service
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.placement.ledger import Ledger
from serviced_sched.placement.rules.storage import disks_of
from serviced_sched.planning.queue.book import JobBook

_NO_DOCUMENT = Assignments()


class WorkingState:
    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot.fork()
        self.ledger = Ledger(self.snapshot)
        self.jobs = JobBook(self.snapshot)
        self.now = 0.0
        self.changes = 0  # counts every edit, so that a search need not be repeated without one
        self.rollbacks: list[Service] = []  # for the leader to store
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
        for key, service in snapshot.services.items():
            self._index(key, service)

        self._actions: list[Action] = []
        self._edited: set[str] = set()
        self._next_serial = {host: doc.next_serial for host, doc in snapshot.assignments.items()}
        self._home: dict[tuple[str, int], str] = {}
        self._homes_on: dict[str, set[tuple[str, int]]] = defaultdict(set)
        for host, document in sorted(snapshot.assignments.items()):
            for slot in document.homes:
                self._set_home(slot, host)
        # What runs outranks the records: a move's two documents may be written apart.
        for service in (s for s in snapshot.services.values() if s.task.volumes):
            for copy in self.ledger.copies_of(service.key):
                if copy.is_active and copy.revision == service.revision:
                    self._record_data(copy)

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
        if service:
            self._index(key, service)
        self.ledger.set_service(key, service)
        self.step_memo.clear()
        self.changes += 1

    def set_report(self, host: str, report: HostReport) -> None:
        self.ledger.set_report(host, report)
        (self.stumbling.add if report.stumbles else self.stumbling.discard)(host)

    def set_host(self, host: Host) -> None:
        """One that differs from its predecessor in nothing but its condition."""
        self.ledger.set_host(host)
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
        """For a host that is gone for good. Disks on shared datastores outlive it."""
        for slot in self._homes_on.pop(host, ()):
            del self._home[slot]
        heir = next((h.name for h in self.ledger.table.hosts if not h.is_removed), None)
        for disk in self.ledger.disks.recorded_on(host):
            self.ledger.disks.erase(disk)
            store = self.snapshot.datastores.get(disk.datastore)
            if heir and store and store.shared:
                self.ledger.disks.record(disk, heir)
                self._edited.add(heir)
        self._edited.add(host)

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
        """The host that holds a slot's data. Data on a shared datastore is on none."""
        if not service.task.volumes:
            return None
        disks, stores = self.ledger.disks.of_slot(service.key, index), self.snapshot.datastores
        for place in filter(None, (disks.get(v.source) for v in service.sized_volumes)):
            if place.datastore in stores and not stores[place.datastore].shared:
                return place.host
        return self._home.get((service.key, index)) if service.has_named_volume else None

    def home(self, service: Service, index: int) -> str | None:
        """The host that a slot is tied to by its data."""
        return None if service.disposable_data else self.last_host(service, index)

    def homed_on(self, service: Service, host: str) -> int | None:
        """The lowest index whose data is on a host."""
        slots = {(disk.service, disk.index) for disk in self.ledger.disks.recorded_on(host)}
        slots |= self._homes_on.get(host, set())
        own = (index for key, index in slots if key == service.key)
        return min(own, default=None) if service.task.volumes else None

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
        copies, serials = [], dict[str, int]()
        for index, host, why in places:
            serial = serials.get(host) or self._next_serial.get(host, 1)
            serials[host] = serial + 1
            own = claims(service, host) if has_claims else ()
            term = lease(service, host) if is_leased else 0.0
            copies.append(
                Copy(key, index, host, serial, revision, restarts, goal, since, own, (), why, term)
            )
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
        report, slot = self.snapshot.report(copy), (copy.service, copy.index)
        never_ran = report.phase == "stopped" and not report.container
        if never_ran and "founder" in copy.marks:
            if self._home.get(slot) == copy.host:
                self._homes_on[self._home.pop(slot)].remove(slot)
            for disk in disks_of(copy):
                self._edited.update(p.host for p in [self.ledger.disks.erase(disk)] if p)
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
        self.snapshot.assignments.update(documents)
        self.step_memo.clear()
        actions, self._actions, self._edited = self._actions, [], set()
        return actions, documents

    def _index(self, key: str, service: Service) -> None:
        self.levels[service.app][service.start_level].add(key)
        if service.standby or service.instances == PER_HOST:
            self.host_bound.add(key)

    def _document(self, host: str) -> Assignments:
        old = self.snapshot.assignments.get(host, _NO_DOCUMENT)
        return replace(
            old,
            generation=old.generation + 1,
            next_serial=self._next_serial.get(host, 1),
            copies=self.ledger.copies_on(host),
            homes=tuple(sorted(self._homes_on.get(host, ()))),
            lost=host in self.lost,
            disks=self.ledger.disks.recorded_on(host),
            pulse=self.snapshot.pulse(host) if host in self.lost else 0,
            suspicion=self.suspicions.get(host),
        )

    def _enter(self, copies: Sequence[Copy]) -> None:
        """Of one service."""
        if self.ledger.service(copies[0].service).task.volumes:
            copies = [self._housed(copy) if copy.goal == "run" else copy for copy in copies]
        self.ledger.count(copies, 1)

    def _housed(self, copy: Copy) -> Copy:
        earlier = self._record_data(copy)
        self._edited.update(earlier)
        return copy if earlier else replace(copy, marks=("founder",))

    def _record_data(self, copy: Copy) -> set[str]:
        """Returns the hosts whose records had this slot's data before.

        Disposable data is tracked too: it is still worth returning to.
        """
        before = [self.ledger.disks.record(disk, copy.host) for disk in disks_of(copy)]
        hosts = {place.host for place in before if place}
        if self.snapshot.services[copy.service].has_named_volume:
            hosts.update(filter(None, [self._set_home((copy.service, copy.index), copy.host)]))
        return hosts

    def _set_home(self, slot: tuple[str, int], host: str) -> str | None:
        previous = self._home.get(slot)
        if previous:
            self._homes_on[previous].remove(slot)
        self._home[slot] = host
        self._homes_on[host].add(slot)
        return previous

    def _record(self, action: Action) -> None:
        self._edited.add(action.host)
        self.changes += 1
        self._actions.append(action)
