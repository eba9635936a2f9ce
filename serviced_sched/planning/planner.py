"""The function that decides. It does no I/O and reads no clock."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from serviced_sched.model.action import Action, Proposal, Waiting
from serviced_sched.model.assignment import HostAssignments
from serviced_sched.model.host import Host
from serviced_sched.model.job import Job, JobStatus, Obstacle
from serviced_sched.model.reasons import Reason
from serviced_sched.model.report import HostReport
from serviced_sched.model.service import Service
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.placement.request import PlacementRequest
from serviced_sched.planning import bad_hosts, host_loss, repair, standbys, volumes
from serviced_sched.planning.builds import BuildRecorder
from serviced_sched.planning.jobs.registry import step_jobs
from serviced_sched.planning.preemption.make_room import Round, make_room
from serviced_sched.planning.proposals import Adopted, adopt, contested, openings
from serviced_sched.planning.queue.admission import admit
from serviced_sched.planning.rate_limits import NEXT_CYCLE, Dispatch
from serviced_sched.planning.reconcile import is_at_rest, is_complete, is_stuck, reconcile
from serviced_sched.planning.replace import rollout
from serviced_sched.planning.slots import SlotReasons, slots_of
from serviced_sched.planning.start_order import Gates, in_order
from serviced_sched.planning.start_version import version_to_start
from serviced_sched.planning.state import PlanState

SOLVING = Reason("deferred", "waiting a moment, while the solver looks for a way to fit more")


@dataclass(frozen=True)
class Plan:
    actions: list[Action]
    documents: dict[str, HostAssignments]  # the new document of each host that changes
    waiting: dict[str, tuple[Waiting, ...]]  # for each service that was looked at, even if empty
    removed: list[str]  # removed services with no copy left, whose records can go
    lost: list[str]  # hosts whose grace has just ended
    more: bool = False  # dispatch limits have left work for the next step
    unfilled: tuple[str, ...] = ()  # services that had their turn, with no solver's help, and wait
    refused: tuple[str, ...] = ()  # those of `unfilled` that wait for more than a later cycle
    used_up: tuple[str, ...] = ()  # proposals, whose records can go
    jobs: list[Job] = field(default_factory=list)  # new ones of the leader's own
    progress: dict[str, JobStatus] = field(default_factory=dict)  # where it has changed
    blocked: dict[str, list[Obstacle]] = field(default_factory=dict)  # all of it, for each drain
    rollbacks: list[Service] = field(default_factory=list)  # they take effect once stored
    forgotten: list[str] = field(default_factory=list)  # removed hosts, whose cordons can go
    builds: list[Service] = field(default_factory=list)  # with a first reported build, to store
    volume_requests: list[str] = field(default_factory=list)  # carried out, so they can go
    interim: dict[str, HostAssignments] = field(default_factory=dict)  # see `handover`


def plan(snapshot: Snapshot, now: float) -> Plan:
    """The steps to take now. Further steps follow as workers report on these."""
    return Planner(snapshot).step(now)


class Planner:
    """`plan`, kept warm: each step takes the last as done, and skips the services at rest.

    Services, reports and hosts are updated in place. For a change of pools, datastores or grants,
    make a new one.
    """

    def __init__(self, snapshot: Snapshot) -> None:
        self.state = PlanState(snapshot)
        self._dispatch, self._room_round = Dispatch(self.state), Round()
        self._complete = [k for k, s in snapshot.services.items() if is_complete(self.state, s)]
        self._unsettled = snapshot.services.keys() - self._complete
        self._builds = BuildRecorder(self.state)
        self._absent = {h.name: h for h in self.state.ledger.table.hosts if not h.reachable}
        for name, document in snapshot.host_assignments.items():
            if document.lost and name in snapshot.hosts and not snapshot.is_lost(name):
                self.state.set_lost(name, False)

    @property
    def is_settled(self) -> bool:
        """Whether no step of its own waits for a worker's report."""
        state = self.state
        return not state.jobs.running() and all(is_stuck(state, key) for key in self._unsettled)

    def set_service(self, key: str, service: Service | None) -> None:
        self.state.set_service(key, service)
        self._builds.notice_service(key)
        (self._unsettled.add if service else self._unsettled.discard)(key)

    def set_report(self, host: str, report: HostReport) -> None:
        self.state.set_report(host, report)
        self._builds.notice_report(host, report)
        for serial, own in report.assignments.items() if host in self.state.stumbling else ():
            assignment = self.state.ledger.copy(host, serial) if own.needs_leader else None
            if assignment and assignment.service in self.state.snapshot.services:
                self._unsettled.add(assignment.service)

    def set_hosts(self, hosts: Iterable[Host]) -> None:
        """Takes hosts that have joined, or that have changed in any way."""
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
        for host in hosts:
            if host is not known[host.name]:
                state.set_host(host)
            self._absent.pop(host.name, None)
            if not host.reachable:
                self._absent[host.name] = host
            if host.name in state.lost and not state.snapshot.is_lost(host.name):
                state.set_lost(host.name, False)
            self._unsettle_those_on(host.name)
        self._absent = dict(sorted(self._absent.items()))
        self._unsettled |= state.host_bound

    def remove_hosts(self, names: Collection[str]) -> None:
        """Takes hosts that have left, and that have no assignment and no volume record."""
        if not names:
            return
        self.state.remove_host(*names)
        for name in names:
            self._absent.pop(name, None)
        self._unsettled |= self.state.host_bound

    def set_job(self, job: Job) -> None:
        self.state.jobs.set_job(job)
        if job.is_update and job.service in self.state.snapshot.services:
            self._unsettled.add(job.service)

    def set_proposal(self, name: str, proposal: Proposal) -> None:
        self.state.snapshot.proposals[name] = proposal

    def openings(self, now: float) -> list[PlacementRequest]:
        """What a solver may place. Ask a planner that is used for nothing else."""
        self.state.now = now
        self._end_graces()
        services = in_order(self.state, self._unsettled)
        self._take_over(services)
        return openings(self.state, services)

    def contested(self, step: Plan) -> frozenset[str]:
        """The services that a solver might place more of than the last step did."""
        return contested(self.state, step.actions, step.unfilled, step.refused)

    def step(self, now: float, held: Collection[str] = ()) -> Plan:
        """The vacancies of the `held` services are left for a solver."""
        state = self.state
        state.now = now
        lost = self._end_graces()
        builds = self._builds.step()
        if bad_hosts.review(state):
            self._unsettled |= state.host_bound
        if state.unread_storage:  # an image's volume may leave a standby useless
            self._unsettled.update(k for k in state.host_bound if state.ledger.service(k).standby)
        handled = volumes.review(state)
        gates = Gates(state)
        self._dispatch.begin_cycle()
        waiting: dict[str, tuple[Waiting, ...]] = dict.fromkeys(self._complete, ())
        self._complete, removed, unfilled = [], [], []
        services, proposals = in_order(state, self._unsettled), list(state.snapshot.proposals)
        self._take_over(services)
        for service in services:
            rollout.notice(state, service)
        admit(state)
        repair.propose(state, services, held)
        adopted = adopt(state, self._dispatch, services) if state.snapshot.proposals else Adopted()
        reasons: dict[str, SlotReasons] = {}  # for the services that wait
        for service in services:
            hold = NEXT_CYCLE if service.pool in adopted.full else None
            own_reasons, waiting[service.key], was_due = reconcile(
                state, gates, self._dispatch, service, SOLVING if service.key in held else hold
            )
            if waiting[service.key]:
                reasons[service.key] = own_reasons
                if was_due and service.pool not in adopted.pools:
                    unfilled.append(service.key)
            elif is_at_rest(state, service):
                self._unsettled.remove(service.key)
                if service.state == "removed":
                    removed.append(service.key)
        reconciled = state.recorded
        stranded = [
            version_to_start(state, state.ledger.service(key)) for key in waiting if key in reasons
        ]
        for key, changed in make_room(state, self._room_round, stranded, reasons).items():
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
        more = self._dispatch.deferred
        rollbacks, state.rollbacks = state.rollbacks, []
        jobs, progress = state.jobs.take_edits()
        return Plan(
            actions,
            documents,
            waiting,
            removed,
            lost,
            more=more,
            unfilled=tuple(unfilled),
            refused=tuple(refused),
            used_up=used_up,
            jobs=jobs,
            progress=progress,
            blocked=blocked,
            rollbacks=rollbacks,
            forgotten=forgotten,
            builds=builds,
            volume_requests=handled,
            interim=state.interim,
        )

    def _take_over(self, services: list[Service]) -> None:
        """Before any other repair, which would have to leave the standbys their room."""
        for service in services if self.state.lost else ():
            if service.standby and service.state == "running":
                for slot in slots_of(self.state, service).values():
                    standbys.take_over(self.state, service, slot)

    def _forget_removed_hosts(self) -> list[str]:
        """Last, so that their instances have first been placed as repairs."""
        removed = [host.name for host in self._absent.values() if host.is_removed]
        for name in removed:
            del self._absent[name]
            for assignment in self.state.ledger.assignments_on(name):
                self.state.forget(assignment, f"{name} was removed")
        for name in sorted(self.state.suspicions.keys() & removed):
            self.state.suspect(name, None)
        return removed

    def _end_graces(self) -> list[str]:
        state = self.state
        for host in self._absent.values():
            if host.is_removed:
                state.give_up_data(host.name)
        lost = [host.name for host in host_loss.overdue(state, self._absent.values())]
        for name in lost:
            state.set_lost(name, True)
            self._unsettle_those_on(name)
        if lost:  # a takeover uses room that other standbys shared
            self._unsettled |= state.host_bound
        return lost

    def _unsettle_those_on(self, host: str) -> None:
        known = self.state.snapshot.services
        self._unsettled.update(
            c.service for c in self.state.ledger.assignments_on(host) if c.service in known
        )
