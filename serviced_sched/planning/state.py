"""The cluster and its open jobs, as the planner sees and edits them.

The planner makes every edit through `PlanState`, which records each change of an assignment's goal
as an action. `take_edits` then returns the actions and the host documents to store.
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
from serviced_sched.model.storage import VolumeId
from serviced_sched.placement.ledger import Ledger
from serviced_sched.placement.request import PlacementRequest
from serviced_sched.planning.cache import Cache
from serviced_sched.planning.interim_documents import interim_documents
from serviced_sched.planning.job_index import JobIndex
from serviced_sched.planning.network.addresses import Addressing
from serviced_sched.planning.runs.index import RunIndex

_NO_DOCUMENT = HostAssignments()


class PlanState:
    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot.fork()
        self.ledger = Ledger(self.snapshot)
        self.jobs = JobIndex(self.snapshot)
        self.runs = RunIndex(self.snapshot)
        # In a preview no task ever ends, so a batch counts as done once it has been placed.
        self.assumes_success = False
        self._addressing = Addressing(self.ledger)
        self.now = 0.0
        self.changes = 0  # This counts the edits, so that a search is repeated only after one.
        self.rollbacks: list[Service] = []  # The leader must store these.
        # The leader stores these before the documents from the last `take_edits`.
        self.interim: dict[str, HostAssignments] = {}
        self.step_cache = Cache()  # This is cleared when the step ends or a service changes.
        # The repair of these services needs the solver.
        self.undecided: frozenset[str] = frozenset()
        self._edit_cache = 0, Cache()
        self.lost = {name for name in snapshot.hosts if snapshot.is_lost(name)}
        # These hosts report an instance that may need a retry on another host, or a permit.
        self.hosts_needing_leader = {
            host for host, report in snapshot.reports.items() if report.needs_leader
        }
        self.backoffs = {
            host: document.suspicion
            for host, document in snapshot.host_assignments.items()
            if document.suspicion and host in snapshot.hosts
        }
        self.levels: dict[str, dict[int, set[str]]] = defaultdict(lambda: defaultdict(set))
        self.host_dependent: set[str] = set()  # A change to any host may affect these services.
        # This maps each app to the keys of its removed services.
        self.removed: dict[str, set[str]] = {}
        # The workers of these hosts have reported volume changes that are not recorded yet.
        self.unread_storage = {
            host for host, r in snapshot.reports.items() if _has_volume_changes(r)
        }
        self.adopting: set[VolumeId] = set()  # In this step, a copy replaces these volumes.
        for key, service in snapshot.services.items():
            self._index_service(key, service)

        self._actions: list[Action] = []
        self._edited: set[str] = set()
        self._next_serial = {
            host: doc.next_serial for host, doc in snapshot.host_assignments.items()
        }
        # Running instances override the volume records, because the two host documents of a move
        # may be written at different times.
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
        """Returns the cache of what searches have found since the last edit."""
        if self._edit_cache[0] != self.changes:
            self._edit_cache = self.changes, Cache()
        return self._edit_cache[1]

    def set_service(self, key: str, service: Service | None) -> None:
        if old := self.snapshot.services.get(key):
            self.levels[old.app][old.start_level].discard(key)
            self.host_dependent.discard(key)
            self.removed.get(old.app, set()).discard(key)
        if service:
            self._index_service(key, service)
        else:
            self.runs.set_service(key, None)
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
        if _has_volume_changes(report):
            self.unread_storage.add(host)

    def set_host(self, host: Host) -> None:
        """Updates a host of which only the condition has changed."""
        self.ledger.set_host(host)
        self._addressing.notice_host(host.name)
        self._update_cordon(host.name)

    def add_host(self, *hosts: Host) -> None:
        """Adds hosts. A host that returns under an earlier name may still have a document."""
        self.ledger.add_host(*hosts)
        for host in hosts:
            document = self.snapshot.host_assignments.get(host.name, _NO_DOCUMENT)
            if (report := self.snapshot.reports.get(host.name)) and _has_volume_changes(report):
                self.unread_storage.add(host.name)
            if document.suspicion:
                self.backoffs[host.name] = document.suspicion
            if self.snapshot.is_lost(host.name):
                self.lost.add(host.name)
            elif document.lost:
                self.set_lost(host.name, False)
        self._after_host_change(hosts)

    def remove_host(self, *names: str) -> None:
        """Removes hosts that have no assignment and no volume record."""
        self.ledger.remove_host(*names)
        for name in names:
            self.lost.discard(name)
            self.backoffs.pop(name, None)
            self._edited.discard(name)
            self._addressing.forget_host(name)
        self._after_host_change(())

    def resize_host(self, *hosts: Host) -> None:
        """Updates hosts of which more than the condition has changed."""
        self.ledger.resize_host(*hosts)
        self._after_host_change(hosts)

    def _after_host_change(self, hosts: Sequence[Host]) -> None:
        if self._addressing.is_outdated:
            self._addressing = Addressing(self.ledger)
        for host in hosts:
            self._addressing.notice_host(host.name)
            self._update_cordon(host.name)
        for assignment in self._addressing.with_ingress_claims():
            self.amend(assignment)
        self.step_cache.clear()
        self.changes += 1

    def set_lost(self, host: str, lost: bool) -> None:
        (self.lost.add if lost else self.lost.discard)(host)
        self.ledger.table.lost[self.ledger.table.row[host]] = lost
        self._edited.add(host)
        self.changes += 1

    def set_backoff(self, host: str, backoff: HostBackoff | None) -> None:
        self.backoffs.pop(host, None)
        if backoff:
            self.backoffs[host] = backoff
        self._edited.add(host)
        self._update_cordon(host)

    def _update_cordon(self, host: str) -> None:
        backoff = self.backoffs.get(host)
        is_closed = self.snapshot.hosts[host].cordon or (backoff and backoff.until)
        self.ledger.table.cordoned[self.ledger.table.row[host]] = bool(is_closed)
        self.step_cache.clear()
        self.changes += 1

    def forget_host_data(self, host: str) -> None:
        """Erases the volume records of a host that is gone permanently.

        Volumes on shared storage still exist, so their records move to another host.
        """
        volumes = self.ledger.volumes
        other_host = next((h.name for h in self.ledger.table.hosts if not h.is_removed), None)
        for record in volumes.on_host(host):
            volumes.erase(host, record.id)
            if other_host and not volumes.is_local(record):
                volumes.put(other_host, replace(record, mount_point=""))
        self.note_volume_changes()
        self._edited.add(host)

    def note_volume_changes(self) -> None:
        """Marks the hosts whose volumes changed. Call it after changing `ledger.volumes`."""
        if changes := self.ledger.volumes.take_changes():
            self._edited.update(change.host for change in changes)
            self.step_cache.clear()
            self.changes += 1

    def in_contact(self, assignment: Assignment) -> bool:
        """Returns whether the assignment's worker can act on it."""
        reachable = self.snapshot.hosts[assignment.host].reachable
        return reachable and self.snapshot.report(assignment).phase != "unknown"

    def in_grace(self, host: str) -> bool:
        """Returns whether a host is unreachable but not yet marked as lost.

        The outage may be brief, so the planner should not undo anything because of it.
        """
        known = self.snapshot.hosts.get(host)
        return known is not None and not known.reachable and host not in self.lost

    def is_expected(self, assignment: Assignment) -> bool:
        """Returns whether the worker is in contact, or may return within its grace period."""
        return self.in_contact(assignment) or self.in_grace(assignment.host)

    def last_host(self, service: Service, index: int) -> str | None:
        """Returns the host that holds a slot's data, or None if the data is on no one host.

        Data on shared storage is on no host.
        """
        volumes = self.ledger.volumes
        return volumes.last_host(service, index) if volumes.may_have_data(service) else None

    def tied_host(self, service: Service, index: int) -> str | None:
        """Returns the host that a slot cannot leave because its data is there."""
        return None if service.disposable_data else self.last_host(service, index)

    def first_index_with_data_on(self, service: Service, host: str) -> int | None:
        """Returns the lowest index of the service whose data is on a host."""
        volumes = self.ledger.volumes
        records = volumes.on_host(host) if volumes.may_have_data(service) else ()
        users = (user for record in records for user in record.users)
        return min((index for key, index in users if key == service.key), default=None)

    def new_assignment(
        self, request: PlacementRequest, host: str, goal: Goal, why: str
    ) -> Assignment:
        """Returns an assignment with the claims that it can have now. `assign` adds it."""
        return self.new_assignments(request, goal, [(request.index, host, why)])[0]

    def new_assignments(
        self, request: PlacementRequest, goal: Goal, places: Iterable[tuple[int, str, str]]
    ) -> list[Assignment]:
        """Returns an assignment for each index, host and reason in `places`.

        The claims of each one are chosen as if the others did not exist.
        """
        service = request.service
        key, revision, restarts = service.key, service.revision, service.restarts
        claims, lease, since = self.ledger.claims, self.snapshot.lease, int(self.now)
        has_claims, is_leased = self.ledger.may_claim(service), service.on_disconnect == "stop"
        assignments, serials, supervision = [], dict[str, int](), service.supervision
        for index, host, why in places:
            serial = serials.get(host) or self._next_serial.get(host, 1)
            serials[host] = serial + 1
            claimed = claims(request, host) if has_claims else ()
            term = lease(service, host) if is_leased else 0.0
            place = key, index, host, serial
            assignments.append(
                Assignment(
                    *place, revision, restarts, goal, since, claimed, (), why, term, (), supervision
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
        """Adds new assignments of one service, and records the action of each."""
        serials = {assignment.host: assignment.serial + 1 for assignment in assignments}
        self._next_serial |= serials
        self._add_to_ledger(assignments)
        self._edited.update(serials)
        self.changes += len(actions)
        self._actions += actions

    def record(self, action: Action) -> None:
        """Records an action, and marks its host's document as changed."""
        self._edited.add(action.host)
        self.changes += 1
        self._actions.append(action)

    def set_goal(self, assignment: Assignment, goal: Goal, kind: ActionKind, reason: str) -> None:
        self.ledger.remove(assignment)
        has_run = self.snapshot.report(assignment).phase in ("running", "paused")
        if has_run and (service := self._version_with_data(assignment)):
            self.ledger.volumes.confirm(service, assignment)
        marks = () if kind == "promote" or has_run else assignment.marks
        self._add_to_ledger([replace(assignment, goal=goal, since=int(self.now), marks=marks)])
        self.record(Action(kind, assignment.service, assignment.index, assignment.host, reason))

    def amend(self, assignment: Assignment) -> None:
        """Replaces the details of an assignment, without recording an action."""
        before = self.ledger.find_assignment(assignment.host, assignment.serial)
        assert before
        self.ledger.remove(before)
        self.ledger.add(assignment)
        self._edited.add(assignment.host)

    def free(self, assignment: Assignment, *, is_freed: bool = True) -> Assignment:
        """Ends or restores the reservation of an instance that has exited, and returns it."""
        self.amend(changed := replace(assignment, is_freed=is_freed))
        self.changes += 1  # A service that had no room must look again.
        return changed

    def forget(self, assignment: Assignment, reason: str) -> None:
        self.ledger.remove(assignment)
        if (service := self._version_with_data(assignment)) and assignment.goal != "standby":
            report = self.snapshot.report(assignment)
            if report.container:
                self.ledger.volumes.confirm(service, assignment)
            elif report.phase == "stopped" or assignment.is_dormant:
                self.ledger.volumes.abandon(service, assignment)
            if service.run:
                self.ledger.volumes.release_task(service, assignment)
            self.note_volume_changes()
        self.record(Action("forget", assignment.service, assignment.index, assignment.host, reason))

    def stop(self, assignment: Assignment, reason: str) -> None:
        if assignment.is_dormant:
            self.forget(assignment, reason)
        elif assignment.goal != "stop":
            self.set_goal(assignment, "stop", "stop", reason)

    @property
    def action_count(self) -> int:
        """Returns how many actions were recorded since the last `take_edits`."""
        return len(self._actions)

    def take_edits(self) -> tuple[list[Action], dict[str, HostAssignments]]:
        """Returns the actions since the last call, and the new document of each changed host."""
        documents = {host: self._build_document(host) for host in sorted(self._edited)}
        self.interim = interim_documents(self.ledger, self.snapshot.host_assignments, documents)
        if self._addressing.is_needed:
            self._assign_addresses(documents)
        for host, first in self.interim.items():
            documents[host] = replace(documents[host], generation=first.generation + 1)
        self.snapshot.host_assignments.update(documents)
        self.step_cache.clear()
        actions, self._actions, self._edited = self._actions, [], set()
        return actions, documents

    def _assign_addresses(self, documents: dict[str, HostAssignments]) -> None:
        """Sets the subnets in `documents`, and adds the hosts where only the subnets change."""
        addressing, stored = self._addressing, self.snapshot.host_assignments
        for host in sorted(addressing.begin_step() | documents.keys()):
            if first := self.interim.get(host):
                self.interim[host] = replace(
                    first, subnets=addressing.subnets(host, first.assignments)
                )
            if document := documents.get(host):
                subnets = addressing.subnets(host, document.assignments)
                documents[host] = replace(document, subnets=subnets)
            elif host in stored:  # Any other host has no assignments, so it needs no document.
                subnets = addressing.subnets(host, self.ledger.assignments_on(host))
                if subnets != stored.get(host, _NO_DOCUMENT).subnets:
                    documents[host] = replace(self._build_document(host), subnets=subnets)
        if addressing.end_step():
            self.changes += 1

    def _index_service(self, key: str, service: Service) -> None:
        self.levels[service.app][service.start_level].add(key)
        if service.standby or service.instances == PER_HOST:
            self.host_dependent.add(key)
        if service.state == "removed":
            self.removed.setdefault(service.app, set()).add(key)
        if service.run:
            self.runs.set_service(key, service)

    def _build_document(self, host: str) -> HostAssignments:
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

    def _add_to_ledger(self, assignments: Sequence[Assignment]) -> None:
        """Adds assignments of one service and revision to the ledger."""
        self.ledger.count(assignments, 1)
        if not (service := self._version_with_data(assignments[0])):
            return
        for assignment in assignments:
            if assignment.goal == "run":
                self.ledger.volumes.use(service, assignment)
            elif assignment.is_successor:
                self.ledger.volumes.reserve(service, assignment)
        self.note_volume_changes()

    def _version_with_data(self, assignment: Assignment) -> Service | None:
        """Returns the version of the service that an assignment runs, if it may have data."""
        service = self.snapshot.services.get(assignment.service)
        if not service or not self.ledger.volumes.may_have_data(service):
            return None
        return self.snapshot.version_with(service, assignment.revision)


def _has_volume_changes(report: HostReport) -> bool:
    return report.storage is not None and bool(report.storage.used or report.storage.removals)
