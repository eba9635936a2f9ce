"""The cluster and its open jobs, as the planner sees and edits them.

Every edit of an assignment's goal is recorded as an action.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from msgspec.structs import replace

from serviced_sched.model import volumes_format_1
from serviced_sched.model.action import Action, ActionKind
from serviced_sched.model.assignment import Assignment, Goal, HostAssignments, HostBackoff
from serviced_sched.model.host import Host
from serviced_sched.model.report import HostReport
from serviced_sched.model.service import PER_HOST, Service
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.placement.ledger import Ledger
from serviced_sched.placement.request import PlacementRequest
from serviced_sched.planning.cache import Cache
from serviced_sched.planning.handover import interim_documents
from serviced_sched.planning.job_index import JobIndex
from serviced_sched.planning.network.addresses import Addressing

_NO_DOCUMENT = HostAssignments()


class PlanState:
    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot.fork()
        self.ledger = Ledger(self.snapshot)
        self.jobs = JobIndex(self.snapshot)
        self._addressing = Addressing(self.ledger)
        self.now = 0.0
        self.changes = 0  # counts every edit, so that a search need not be repeated without one
        self.rollbacks: list[Service] = []  # for the leader to store
        self.interim: dict[str, HostAssignments] = {}  # to store before the last edits' documents
        self.step_cache = Cache()  # holds until the step ends or a service changes
        self.undecided: frozenset[str] = frozenset()  # services whose repair calls for the solver
        self._edit_cache = 0, Cache()
        self.lost = {name for name in snapshot.hosts if snapshot.is_lost(name)}
        # Hosts on which some copy has had a false start.
        self.hosts_needing_leader = {
            host for host, report in snapshot.reports.items() if report.needs_leader
        }
        self.backoffs = {
            host: document.suspicion
            for host, document in snapshot.host_assignments.items()
            if document.suspicion and host in snapshot.hosts
        }
        self.levels: dict[str, dict[int, set[str]]] = defaultdict(lambda: defaultdict(set))
        self.host_dependent: set[str] = set()  # services that a change of any host may concern
        self.removed: dict[str, set[str]] = {}  # by app: the keys of its removed services
        # Hosts whose workers have said something of their volumes that is not yet on record.
        self.unread_storage = {host for host, r in snapshot.reports.items() if _has_news(r)}
        for key, service in snapshot.services.items():
            self._index(key, service)

        self._actions: list[Action] = []
        self._edited: set[str] = set()
        self._next_serial = {
            host: doc.next_serial for host, doc in snapshot.host_assignments.items()
        }
        # What runs outranks the records: a move's two documents may be written apart.
        for service in (s for s in snapshot.services.values() if s.task.volumes):
            for assignment in self.ledger.assignments_of(service.key):
                if assignment.is_active and assignment.revision == service.revision:
                    self.ledger.volumes.use(service, assignment)
                    if snapshot.report(assignment).phase in ("running", "paused"):
                        self.ledger.volumes.confirm(service, assignment)
        self.note_volume_changes()
        for assignment in self._addressing.with_ingress_claims():
            self.amend(assignment)
        if snapshot.format > 1:
            old = (
                host for host, doc in snapshot.host_assignments.items() if doc.homes or doc.disks
            )
            self._edited.update(host for host in old if host in snapshot.hosts)

    @property
    def edit_cache(self) -> Cache:
        """Holds what searches have found since the last edit."""
        if self._edit_cache[0] != self.changes:
            self._edit_cache = self.changes, Cache()
        return self._edit_cache[1]

    def set_service(self, key: str, service: Service | None) -> None:
        if old := self.snapshot.services.get(key):
            self.levels[old.app][old.start_level].discard(key)
            self.host_dependent.discard(key)
            self.removed.get(old.app, set()).discard(key)
        if service:
            self._index(key, service)
        self.ledger.set_service(key, service)
        self._addressing.notice_service(key)
        self.step_cache.clear()
        self.changes += 1

    def set_report(self, host: str, report: HostReport) -> None:
        self.ledger.set_report(host, report)
        (
            self.hosts_needing_leader.add
            if report.needs_leader
            else self.hosts_needing_leader.discard
        )(host)
        if _has_news(report):
            self.unread_storage.add(host)

    def set_host(self, host: Host) -> None:
        """One that differs from its predecessor in nothing but its condition."""
        self.ledger.set_host(host)
        self._addressing.notice_host(host.name)
        self._mark_closed(host.name)

    def add_host(self, *hosts: Host) -> None:
        """A host that returns under an earlier name may still have a document."""
        self.ledger.add_host(*hosts)
        for host in hosts:
            document = self.snapshot.host_assignments.get(host.name, _NO_DOCUMENT)
            if (report := self.snapshot.reports.get(host.name)) and _has_news(report):
                self.unread_storage.add(host.name)
            if document.suspicion:
                self.backoffs[host.name] = document.suspicion
            if self.snapshot.is_lost(host.name):
                self.lost.add(host.name)
            elif document.lost:
                self.set_lost(host.name, False)
        self._notice_hosts(hosts)

    def remove_host(self, *names: str) -> None:
        """Removes hosts that have no assignment and no volume record."""
        self.ledger.remove_host(*names)
        for name in names:
            self.lost.discard(name)
            self.backoffs.pop(name, None)
            self._edited.discard(name)
            self._addressing.forget_host(name)
        self._notice_hosts(())

    def resize_host(self, *hosts: Host) -> None:
        """Updates hosts that differ in more than their condition."""
        self.ledger.resize_host(*hosts)
        self._notice_hosts(hosts)

    def _notice_hosts(self, hosts: Sequence[Host]) -> None:
        if self._addressing.is_outdated:
            self._addressing = Addressing(self.ledger)
        for host in hosts:
            self._addressing.notice_host(host.name)
            self._mark_closed(host.name)
        for assignment in self._addressing.with_ingress_claims():
            self.amend(assignment)
        self.step_cache.clear()
        self.changes += 1

    def set_lost(self, host: str, lost: bool) -> None:
        (self.lost.add if lost else self.lost.discard)(host)
        self.ledger.table.lost[self.ledger.table.row[host]] = lost
        self._edited.add(host)
        self.changes += 1

    def set_backoff(self, host: str, suspicion: HostBackoff | None) -> None:
        self.backoffs.pop(host, None)
        if suspicion:
            self.backoffs[host] = suspicion
        self._edited.add(host)
        self._mark_closed(host)

    def _mark_closed(self, host: str) -> None:
        suspicion = self.backoffs.get(host)
        is_closed = self.snapshot.hosts[host].cordon or (suspicion and suspicion.until)
        self.ledger.table.cordoned[self.ledger.table.row[host]] = bool(is_closed)
        self.step_cache.clear()
        self.changes += 1

    def forget_host_data(self, host: str) -> None:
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
            self.step_cache.clear()
            self.changes += 1

    def in_contact(self, assignment: Assignment) -> bool:
        """Whether its worker can act on it."""
        reachable = self.snapshot.hosts[assignment.host].reachable
        return reachable and self.snapshot.report(assignment).phase != "unknown"

    def in_grace(self, host: str) -> bool:
        """Absent but not given up. It may be a mere blip, for which nothing is to be undone."""
        known = self.snapshot.hosts.get(host)
        return known is not None and not known.reachable and host not in self.lost

    def is_expected(self, assignment: Assignment) -> bool:
        """Whether it is in contact, or may be again before its grace ends."""
        return self.in_contact(assignment) or self.in_grace(assignment.host)

    def last_host(self, service: Service, index: int) -> str | None:
        """The host that holds a slot's data. Data on shared storage is on none."""
        volumes = self.ledger.volumes
        return volumes.last_host(service, index) if volumes.may_have_data(service) else None

    def tied_host(self, service: Service, index: int) -> str | None:
        """The host that a slot is tied to by its data."""
        return None if service.disposable_data else self.last_host(service, index)

    def first_index_with_data_on(self, service: Service, host: str) -> int | None:
        """The lowest index whose data is on a host."""
        volumes = self.ledger.volumes
        records = volumes.on_host(host) if volumes.may_have_data(service) else ()
        users = (user for record in records for user in record.users)
        return min((index for key, index in users if key == service.key), default=None)

    def new_assignment(
        self, request: PlacementRequest, host: str, goal: Goal, why: str
    ) -> Assignment:
        """With the claims that it can have now. `assign` enters it."""
        return self.new_assignments(request, goal, [(request.index, host, why)])[0]

    def new_assignments(
        self, request: PlacementRequest, goal: Goal, places: Iterable[tuple[int, str, str]]
    ) -> list[Assignment]:
        """One for each index, host and reason. Their claims take no account of each other."""
        service = request.service
        key, revision, restarts = service.key, service.revision, service.restarts
        claims, lease, since = self.ledger.claims, self.snapshot.lease, int(self.now)
        has_claims, is_leased = self.ledger.may_claim(service), service.on_disconnect == "stop"
        assignments, serials, supervision = [], dict[str, int](), service.supervision
        for index, host, why in places:
            serial = serials.get(host) or self._next_serial.get(host, 1)
            serials[host] = serial + 1
            own = claims(request, host) if has_claims else ()
            term = lease(service, host) if is_leased else 0.0
            place = key, index, host, serial
            assignments.append(
                Assignment(
                    *place, revision, restarts, goal, since, own, (), why, term, (), supervision
                )
            )
        if service.reported_build:
            assignments = [
                replace(assignment, build=service.reported_build) for assignment in assignments
            ]
        return assignments

    def assign(
        self,
        assignment: Assignment,
        kind: ActionKind,
        reason: str,
        previous_host: str | None = None,
        **notes: Any,
    ) -> None:
        action = Action(
            kind,
            assignment.service,
            assignment.index,
            assignment.host,
            reason,
            previous_host,
            **notes,
        )
        self.assign_all([assignment], [action])

    def assign_all(self, assignments: Sequence[Assignment], actions: Sequence[Action]) -> None:
        """New copies of one service, each with its action."""
        serials = {assignment.host: assignment.serial + 1 for assignment in assignments}
        self._next_serial |= serials
        self._enter(assignments)
        self._edited.update(serials)
        self.changes += len(actions)
        self._actions += actions

    def set_goal(self, assignment: Assignment, goal: Goal, kind: ActionKind, reason: str) -> None:
        self.ledger.remove(assignment)
        has_run = self.snapshot.report(assignment).phase in ("running", "paused")
        if has_run and (service := self._with_volumes(assignment)):
            self.ledger.volumes.confirm(service, assignment)
        marks = () if kind == "promote" or has_run else assignment.marks
        self._enter([replace(assignment, goal=goal, since=int(self.now), marks=marks)])
        self._record(Action(kind, assignment.service, assignment.index, assignment.host, reason))

    def amend(self, assignment: Assignment) -> None:
        """Change a copy's notes, which is no action."""
        before = self.ledger.find_assignment(assignment.host, assignment.serial)
        assert before
        self.ledger.remove(before)
        self.ledger.add(assignment)
        self._edited.add(assignment.host)

    def forget(self, assignment: Assignment, reason: str) -> None:
        self.ledger.remove(assignment)
        if (service := self._with_volumes(assignment)) and assignment.goal != "standby":
            report = self.snapshot.report(assignment)
            if report.container:
                self.ledger.volumes.confirm(service, assignment)
            elif report.phase == "stopped" or assignment.is_dormant:
                self.ledger.volumes.abandon(service, assignment)
            self.note_volume_changes()
        self._record(
            Action("forget", assignment.service, assignment.index, assignment.host, reason)
        )

    def stop(self, assignment: Assignment, reason: str) -> None:
        if assignment.is_dormant:
            self.forget(assignment, reason)
        elif assignment.goal != "stop":
            self.set_goal(assignment, "stop", "stop", reason)

    @property
    def action_count(self) -> int:
        """How many actions are waiting to be taken."""
        return len(self._actions)

    def take_edits(self) -> tuple[list[Action], dict[str, HostAssignments]]:
        """The actions since the last call, and the new document of each host that changed."""
        documents = {host: self._document(host) for host in sorted(self._edited)}
        self.interim = interim_documents(self.ledger, self.snapshot.host_assignments, documents)
        if self._addressing.is_needed:
            self._give_addresses(documents)
        for host, first in self.interim.items():
            documents[host] = replace(documents[host], generation=first.generation + 1)
        self.snapshot.host_assignments.update(documents)
        self.step_cache.clear()
        actions, self._actions, self._edited = self._actions, [], set()
        return actions, documents

    def _give_addresses(self, documents: dict[str, HostAssignments]) -> None:
        """Adds the documents that change in nothing but their subnets."""
        addressing, stored = self._addressing, self.snapshot.host_assignments
        for host in sorted(addressing.begin_step() | documents.keys()):
            if first := self.interim.get(host):
                self.interim[host] = replace(
                    first, subnets=addressing.subnets(host, first.assignments)
                )
            if document := documents.get(host):
                subnets = addressing.subnets(host, document.assignments)
                documents[host] = replace(document, subnets=subnets)
            elif host in stored:  # any other has no copies, and so needs no document
                subnets = addressing.subnets(host, self.ledger.assignments_on(host))
                if subnets != stored.get(host, _NO_DOCUMENT).subnets:
                    documents[host] = replace(self._document(host), subnets=subnets)
        if addressing.end_step():
            self.changes += 1

    def _index(self, key: str, service: Service) -> None:
        self.levels[service.app][service.start_level].add(key)
        if service.standby or service.instances == PER_HOST:
            self.host_dependent.add(key)
        if service.state == "removed":
            self.removed.setdefault(service.app, set()).add(key)

    def _document(self, host: str) -> HostAssignments:
        old = self.snapshot.host_assignments.get(host, _NO_DOCUMENT)
        volumes, is_upgrading = self.ledger.volumes.on_host(host), self.snapshot.format == 1
        return replace(
            old,
            generation=old.generation + 1,
            next_serial=self._next_serial.get(host, 1),
            assignments=self.ledger.assignments_on(host),
            volumes=volumes,
            homes=volumes_format_1.homes_of(volumes) if is_upgrading else (),
            lost=host in self.lost,
            disks=volumes_format_1.disks_of(volumes) if is_upgrading else (),
            pulse=self.snapshot.pulse(host) if host in self.lost else 0,
            suspicion=self.backoffs.get(host),
        )

    def _enter(self, assignments: Sequence[Assignment]) -> None:
        """Of one service and revision."""
        self.ledger.count(assignments, 1)
        if not (service := self._with_volumes(assignments[0])):
            return
        for assignment in assignments:
            if assignment.goal == "run":
                self.ledger.volumes.use(service, assignment)
            elif assignment.is_successor:
                self.ledger.volumes.reserve(service, assignment)
        self.note_volume_changes()

    def _with_volumes(self, assignment: Assignment) -> Service | None:
        """The version of its service that a copy runs, if that may have data."""
        service = self.snapshot.services.get(assignment.service)
        if not service or not self.ledger.volumes.may_have_data(service):
            return None
        return self.snapshot.version_with(service, assignment.revision)

    def _record(self, action: Action) -> None:
        self._edited.add(action.host)
        self.changes += 1
        self._actions.append(action)


def _has_news(report: HostReport) -> bool:
    return report.storage is not None and bool(report.storage.used or report.storage.removals)
