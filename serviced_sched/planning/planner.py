"""The function that decides. It does no I/O and reads no clock."""

from collections.abc import Collection
from dataclasses import dataclass

from serviced_sched.model.action import Action, Waiting
from serviced_sched.model.assignment import Assignments
from serviced_sched.model.proposal import Proposal
from serviced_sched.model.report import HostReport
from serviced_sched.model.service import Service
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.planning.adopting import Adopted, Opening, adopt, openings
from serviced_sched.planning.contention import contested
from serviced_sched.planning.dispatch import NEXT_CYCLE, Dispatch
from serviced_sched.planning.gates import Gates
from serviced_sched.planning.ordering import in_order
from serviced_sched.planning.reconciling import is_at_rest, reconcile
from serviced_sched.planning.working import WorkingState

SOLVING = "waiting a moment, while the solver looks for a way to fit more"


@dataclass(frozen=True)
class Plan:
    actions: list[Action]
    documents: dict[str, Assignments]  # the new document of each host that changes
    waiting: dict[str, tuple[Waiting, ...]]  # for each service that was looked at, even if empty
    removed: list[str]  # removed services with no copy left, whose records can go
    lost: list[str]  # hosts whose grace has just ended
    more: bool = False  # dispatch limits have left work for the next step
    unfilled: tuple[str, ...] = ()  # services that had their turn, with no solver's help, and wait
    used_up: tuple[str, ...] = ()  # proposals, whose records can go


def plan(snapshot: Snapshot, now: float) -> Plan:
    """The steps to take now. Further steps follow as workers report on these."""
    return Planner(snapshot).step(now)


class Planner:
    """`plan`, kept warm: each step takes the last as done, and skips the services at rest.

    Services and reports are updated in place. For a change of hosts or pools, make a new one.
    """

    def __init__(self, snapshot: Snapshot) -> None:
        self.state = WorkingState(snapshot)
        self._dispatch = Dispatch(self.state)
        self._unsettled = set(snapshot.services)
        self._absent = [host for host in self.state.ledger.table.hosts if not host.reachable]
        for name, document in snapshot.assignments.items():
            if document.lost and snapshot.hosts[name].reachable:
                self.state.set_lost(name, False)

    def set_service(self, key: str, service: Service | None) -> None:
        self.state.set_service(key, service)
        (self._unsettled.add if service else self._unsettled.discard)(key)

    def set_report(self, host: str, report: HostReport) -> None:
        self.state.ledger.set_report(host, report)

    def set_proposal(self, name: str, proposal: Proposal) -> None:
        self.state.snapshot.proposals[name] = proposal

    def openings(self, now: float) -> list[Opening]:
        """What a solver may place. Ask a planner that is used for nothing else."""
        self.state.now = now
        self._end_graces()
        return openings(self.state, in_order(self.state, self._unsettled))

    def contested(self, step: Plan) -> frozenset[str]:
        """The services that a solver might place more of than the last step did."""
        return contested(
            self.state, step.actions, {key: step.waiting[key] for key in step.unfilled}
        )

    def step(self, now: float, held: Collection[str] = ()) -> Plan:
        """The vacancies of the `held` services are left for a solver."""
        state = self.state
        state.now = now
        lost = self._end_graces()
        gates = Gates(state)
        self._dispatch.begin_cycle()
        waiting, removed, unfilled = {}, [], []
        services, proposals = in_order(state, self._unsettled), list(state.snapshot.proposals)
        adopted = adopt(state, self._dispatch, services) if proposals else Adopted()
        for service in services:
            hold = SOLVING if service.key in held else NEXT_CYCLE * (service.pool in adopted.full)
            waiting[service.key], was_due = reconcile(state, gates, self._dispatch, service, hold)
            if was_due and waiting[service.key] and service.pool not in adopted.pools:
                unfilled.append(service.key)
            if not waiting[service.key] and is_at_rest(state, service):
                self._unsettled.remove(service.key)
                if service.state == "removed":
                    removed.append(service.key)
        actions, documents = state.take_edits()
        used_up = tuple(name for name in proposals if name not in state.snapshot.proposals)
        more = self._dispatch.deferred
        return Plan(actions, documents, waiting, removed, lost, more, tuple(unfilled), used_up)

    def _end_graces(self) -> list[str]:
        state, lost = self.state, []
        for host in self._absent:
            assert host.unreachable_since is not None
            grace = state.snapshot.pool(host.pool).grace
            if host.name not in state.lost and state.now - host.unreachable_since >= grace:
                state.set_lost(host.name, True)
                services = {copy.service for copy in state.ledger.copies_on(host.name)}
                self._unsettled |= services & state.snapshot.services.keys()
                lost.append(host.name)
        return lost
