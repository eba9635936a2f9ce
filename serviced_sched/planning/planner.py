"""`plan`, which decides the leader's next steps. It does no I/O and reads no clock."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from serviced_sched.model.action import Action, Proposal, Waiting
from serviced_sched.model.assignment import HostAssignments
from serviced_sched.model.host import Host, Size
from serviced_sched.model.job import Job, JobStatus, Obstacle
from serviced_sched.model.names import is_run_key
from serviced_sched.model.reasons import Reason
from serviced_sched.model.report import HostReport
from serviced_sched.model.run import RunStatus
from serviced_sched.model.service import Service
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.placement.request import PlacementRequest
from serviced_sched.planning import bad_hosts, host_loss, repair, standbys, volumes
from serviced_sched.planning.completed import changed_completions, free_completed
from serviced_sched.planning.data_moves.records import review_copies
from serviced_sched.planning.data_moves.steps import advance_data_moves
from serviced_sched.planning.fallback_version import version_to_start
from serviced_sched.planning.jobs.registry import step_jobs
from serviced_sched.planning.preemption.make_room import SearchRound, make_room
from serviced_sched.planning.proposals import Adopted, adopt, contested_services, due_requests
from serviced_sched.planning.queue.admission import admit
from serviced_sched.planning.rate_limits import NEXT_CYCLE, DispatchLimiter
from serviced_sched.planning.reconcile import is_at_rest, is_stuck, is_up_to_date, reconcile
from serviced_sched.planning.replace import rollout
from serviced_sched.planning.reported_builds import BuildRecorder
from serviced_sched.planning.runs.progress import advance_run, clear_orphan
from serviced_sched.planning.slots import SlotReasons, slots_of
from serviced_sched.planning.start_order import Gates, sort_services
from serviced_sched.planning.state import PlanState

SOLVING = Reason("deferred", "waiting a moment, while the solver looks for a way to fit more")


@dataclass(frozen=True)
class Plan:
    """What one planning step has decided."""

    actions: list[Action]
    documents: dict[str, HostAssignments]  # The new document of each host that changes.
    # An entry for each service that was looked at, even if none of its slots waits.
    waiting: dict[str, tuple[Waiting, ...]]
    # Removed services and ended runs with no assignment left. Their records can be deleted.
    removed: list[str]
    lost: list[str]  # The hosts whose grace period has just ended.
    has_more_work: bool = False  # Whether dispatch limits have left work for the next step.
    # The services that had their turn, with no solver's help, and still wait.
    unfilled: tuple[str, ...] = ()
    refused: tuple[str, ...] = ()  # Those of `unfilled` that wait for more than a later cycle.
    used_proposals: tuple[str, ...] = ()  # The proposals whose records can be deleted.
    # The new jobs that the leader itself has submitted.
    jobs: list[Job] = field(default_factory=list)
    # The job statuses that have changed.
    progress: dict[str, JobStatus] = field(default_factory=dict)
    # Every obstacle of each drain, by job id.
    blocked: dict[str, list[Obstacle]] = field(default_factory=dict)
    # Services that are rolled back. This takes effect once they are stored.
    rollbacks: list[Service] = field(default_factory=list)
    # The removed hosts whose cordons can be deleted.
    removed_hosts: list[str] = field(default_factory=list)
    # Services that have gained their first reported build, and are to be stored.
    builds: list[Service] = field(default_factory=list)
    # The requests that have been handled, and can be deleted.
    volume_requests: list[str] = field(default_factory=list)
    # Documents to store before `documents`. See `interim_documents.py`.
    interim: dict[str, HostAssignments] = field(default_factory=dict)
    # The run statuses that have changed, to store before any document. None deletes one.
    runs: dict[str, RunStatus | None] = field(default_factory=dict)


def plan(snapshot: Snapshot, now: float) -> Plan:
    """Returns the steps to take now. Further steps follow as workers report on these."""
    return Planner(snapshot).step(now)


class Planner:
    """Runs `plan` repeatedly, and keeps its state between the steps.

    Each step assumes that the previous plan was stored, and skips the services that need nothing.
    Services, reports and hosts are updated in place. After a change of pools, datastores or grants,
    make a new planner.
    """

    def __init__(self, snapshot: Snapshot) -> None:
        self.state = PlanState(snapshot)
        self._dispatch, self._room_round = DispatchLimiter(self.state), SearchRound()
        self._up_to_date = [k for k, s in snapshot.services.items() if is_up_to_date(self.state, s)]
        self._unsettled = snapshot.services.keys() - self._up_to_date
        self._builds = BuildRecorder(self.state)
        open_runs = (key for key, status in snapshot.runs.items() if status.is_open)
        # These runs have no service record, but have a task or an open status.
        self._orphans = {
            key
            for key in (*open_runs, *self.state.ledger.assigned_services())
            if key not in snapshot.services and is_run_key(key)
        }
        self._absent = {h.name: h for h in self.state.ledger.table.hosts if not h.reachable}
        for name, document in snapshot.host_assignments.items():
            if document.lost and name in snapshot.hosts and not snapshot.is_lost(name):
                self.state.set_lost(name, False)

    @property
    def is_settled(self) -> bool:
        """Whether none of the planner's steps is waiting for a worker's report."""
        state = self.state
        is_busy = state.jobs.running() or state.ledger.volumes.moving
        return not is_busy and all(is_stuck(state, key) for key in self._unsettled)

    def set_service(self, key: str, service: Service | None) -> None:
        self.state.set_service(key, service)
        self._builds.notice_service(key)
        (self._unsettled.add if service else self._unsettled.discard)(key)
        if is_run_key(key):
            (self._orphans.discard if service else self._orphans.add)(key)

    def set_estimate(self, key: str, measured: Size | None) -> None:
        """Sets a service's measured use. It makes no room and takes none, so no step is due."""
        self.state.ledger.set_estimate(key, measured)

    def set_report(self, host: str, report: HostReport) -> None:
        for serial in changed_completions(self.state.snapshot.reports.get(host), report):
            completed = self.state.ledger.find_assignment(host, serial)
            if completed and completed.service in self.state.snapshot.services:
                self._unsettled.add(completed.service)
        self.state.set_report(host, report)
        self._builds.notice_report(host, report)
        if host not in self.state.hosts_needing_leader:
            return
        for serial, reported in report.assignments.items():
            assignment = (
                self.state.ledger.find_assignment(host, serial) if reported.needs_leader else None
            )
            if assignment and assignment.service in self.state.snapshot.services:
                self._unsettled.add(assignment.service)

    def set_hosts(self, hosts: Iterable[Host]) -> None:
        """Adds the hosts that have joined, and updates those that have changed in any way."""
        state, known, hosts = self.state, self.state.snapshot.hosts, list(hosts)
        joined = [host for host in hosts if host.name not in known]
        resized = [
            host
            for host in hosts
            if host.name in known and host.without_status != known[host.name].without_status
        ]
        if joined:
            state.add_host(*joined)
        if resized:
            state.resize_host(*resized)
        # A new planner would skip the services that a resize leaves up to date. This one must too,
        # because a service that is looked at moves those that it joins ahead in the order.
        for key in self._services_on(host.name for host in resized) - self._unsettled:
            if not is_up_to_date(state, state.snapshot.services[key]):
                self._unsettled.add(key)
        resized_names = {host.name for host in resized}
        for host in hosts:
            if host is not known[host.name]:
                state.set_host(host)
            self._absent.pop(host.name, None)
            if not host.reachable:
                self._absent[host.name] = host
            if host.name in state.lost and not state.snapshot.is_lost(host.name):
                state.set_lost(host.name, False)
            if host.name not in resized_names:
                self._unsettled |= self._services_on([host.name])
        self._absent = dict(sorted(self._absent.items()))
        self._unsettled |= state.host_dependent

    def remove_hosts(self, names: Collection[str]) -> None:
        """Removes hosts that have left, and that have no assignment and no volume record."""
        if not names:
            return
        self.state.remove_host(*names)
        for name in names:
            self._absent.pop(name, None)
        self._unsettled |= self.state.host_dependent

    def set_job(self, job: Job) -> None:
        self.state.jobs.set_job(job)
        if job.is_update and job.service in self.state.snapshot.services:
            self._unsettled.add(job.service)

    def set_proposal(self, name: str, proposal: Proposal) -> None:
        self.state.snapshot.proposals[name] = proposal

    def openings(self, now: float) -> list[PlacementRequest]:
        """Returns what a solver may place. This edits the state, so use a separate planner."""
        self.state.now = now
        self._mark_lost_hosts()
        self._advance_runs()
        services = sort_services(self.state, self._unsettled)
        self._activate_standbys(services)
        return due_requests(self.state, services)

    def contested(self, step: Plan) -> frozenset[str]:
        """Returns the services of which a solver might place more than the last step did."""
        return contested_services(self.state, step.actions, step.unfilled, step.refused)

    def step(self, now: float, held: Collection[str] = ()) -> Plan:
        """Plans one step. The vacancies of the `held` services are left for a solver."""
        state = self.state
        state.now = now
        lost = self._mark_lost_hosts()
        builds = self._builds.step()
        if bad_hosts.update_backoffs(state):
            self._unsettled |= state.host_dependent
        # A newly reported volume of an image may make a standby useless.
        if state.unread_storage:
            self._unsettled.update(
                k for k in state.host_dependent if state.ledger.service(k).standby
            )
        handled = volumes.update_records(state)
        if state.ledger.volumes.copies_to_review:
            review_copies(state)
        if state.ledger.volumes.moving:
            self._unsettled |= advance_data_moves(state) & state.snapshot.services.keys()
        self._advance_runs()
        gates = Gates(state)
        self._dispatch.begin_cycle()
        waiting: dict[str, tuple[Waiting, ...]] = dict.fromkeys(self._up_to_date, ())
        self._up_to_date, removed, unfilled = [], [], []
        services, proposals = sort_services(state, self._unsettled), list(state.snapshot.proposals)
        self._activate_standbys(services)
        for service in services:
            free_completed(state, service)  # first, so that any service can use the room
            if not service.run:  # A task is never replaced.
                rollout.sync_update_job(state, service)
        admit(state)
        repair.propose(state, services, held)
        adopted = adopt(state, self._dispatch, services) if state.snapshot.proposals else Adopted()
        reasons: dict[str, SlotReasons] = {}  # Only services that wait have an entry.
        for service in services:
            hold = NEXT_CYCLE if service.pool in adopted.full else None
            slot_reasons, waiting[service.key], was_due = reconcile(
                state, gates, self._dispatch, service, SOLVING if service.key in held else hold
            )
            if waiting[service.key]:
                reasons[service.key] = slot_reasons
                if was_due and service.pool not in adopted.pools:
                    unfilled.append(service.key)
            elif is_at_rest(state, service):
                self._unsettled.remove(service.key)
                if service.state == "removed" or service.run:
                    removed.append(service.key)
        reconciled = state.action_count
        waiting_services = [
            version_to_start(state, state.ledger.service(key)) for key in waiting if key in reasons
        ]
        for key, changed in make_room(state, self._room_round, waiting_services, reasons).items():
            reasons[key], waiting[key] = changed, changed.waiting()
        refused = [
            key
            for key in unfilled
            if any(why.kind != "deferred" for why in reasons[key].distinct())
        ]
        blocked = step_jobs(state)
        forgotten = self._forget_removed_hosts()
        actions, documents = state.take_edits()
        touched = {action.service for action in actions[reconciled:]}
        self._unsettled |= touched & state.snapshot.services.keys()
        used_up = tuple(name for name in proposals if name not in state.snapshot.proposals)
        more = self._dispatch.has_deferred_work
        rollbacks, state.rollbacks = state.rollbacks, []
        jobs, progress = state.jobs.take_edits()
        return Plan(
            actions,
            documents,
            waiting,
            removed,
            lost,
            has_more_work=more,
            unfilled=tuple(unfilled),
            refused=tuple(refused),
            used_proposals=used_up,
            jobs=jobs,
            progress=progress,
            blocked=blocked,
            rollbacks=rollbacks,
            removed_hosts=forgotten,
            builds=builds,
            volume_requests=handled,
            interim=state.interim,
            runs=state.runs.take_edits(),
        )

    def _advance_runs(self) -> None:
        for service in self.state.runs.live():
            advance_run(self.state, service)
        self._orphans = {key for key in sorted(self._orphans) if not clear_orphan(self.state, key)}

    def _activate_standbys(self, services: list[Service]) -> None:
        """Lets standbys take over from lost hosts.

        This comes before any other repair, which would have to leave room for the standbys.
        """
        if not self.state.lost:
            return
        for service in services:
            if service.standby and service.state == "running":
                for slot in slots_of(self.state, service).values():
                    standbys.take_over(self.state, service, slot)

    def _forget_removed_hosts(self) -> list[str]:
        """Forgets the assignments of removed hosts, and returns the hosts' names.

        This comes last in a step, so that their instances have first been placed as repairs.
        """
        removed = [host.name for host in self._absent.values() if host.is_removed]
        for name in removed:
            del self._absent[name]
            for assignment in self.state.ledger.assignments_on(name):
                self.state.forget(assignment, f"{name} was removed")
        for name in sorted(self.state.backoffs.keys() & removed):
            self.state.set_backoff(name, None)
        return removed

    def _mark_lost_hosts(self) -> list[str]:
        """Marks hosts as lost if their grace period has ended, and returns their names."""
        state = self.state
        for host in self._absent.values():
            if host.is_removed:
                state.forget_host_data(host.name)
        lost = [host.name for host in host_loss.find_newly_lost(state, self._absent.values())]
        for name in lost:
            state.set_lost(name, True)
        self._unsettled |= self._services_on(lost)
        if lost:  # A takeover uses room that other standbys shared.
            self._unsettled |= state.host_dependent
        return lost

    def _services_on(self, hosts: Iterable[str]) -> set[str]:
        """Returns the keys of the defined services that have an assignment on these hosts."""
        ledger, known = self.state.ledger, self.state.snapshot.services
        keys = (each.service for host in hosts for each in ledger.assignments_on(host))
        return {key for key in keys if key in known}
