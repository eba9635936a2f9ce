"""Decides when an unreachable host is marked as lost, and what it may still be running then."""

from collections.abc import Iterable

from msgspec.structs import replace

from serviced_sched.model.assignment import Assignment
from serviced_sched.model.brake import brakes
from serviced_sched.model.host import Host
from serviced_sched.model.reasons import Reason
from serviced_sched.model.report import HostReport
from serviced_sched.model.service import Service
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.planning.state import PlanState


def grace_of(snapshot: Snapshot, host: Host) -> float:
    """Returns the host's grace period.

    That is its pool's grace period, unless its worker has reported a longer lease, within which it
    will stop an instance.
    """
    reports = snapshot.reports.get(host.name, HostReport()).assignments.values()
    return max([snapshot.pool(host.pool).grace, *(report.lease for report in reports)])


def find_newly_lost(state: PlanState, absent: Iterable[Host]) -> list[Host]:
    """Returns the absent hosts that are to be marked as lost now."""
    snapshot, lost, past_grace = state.snapshot, list[Host](), list[Host]()
    for host in absent:
        assert host.unreachable_since is not None
        if host.name in state.lost:
            continue
        if host.is_dead:
            lost.append(host)
        elif state.now - host.unreachable_since >= grace_of(snapshot, host):
            (lost if host.ruling else past_grace).append(host)
    braked = brakes(snapshot) if past_grace else {}
    return lost + [host for host in past_grace if host.pool not in braked]


def may_still_run(state: PlanState, assignment: Assignment) -> bool:
    """Whether an assignment on a lost host may still run, and so must keep its slot.

    This is true only for services that must never run two containers for one slot.
    """
    policy = state.ledger.volumes.on_disconnect(assignment)
    if (
        policy == "replace"
        or assignment.is_dormant
        or state.snapshot.hosts[assignment.host].is_dead
    ):
        return False
    report = state.snapshot.report(assignment)
    if state.snapshot.is_completed(assignment):
        return False
    # A worker reports the lease before it starts the container. So if it has reported neither, it
    # has started nothing.
    has_stopped = report.lease or (assignment.lease and not report.container)
    return policy == "wait" or not has_stopped


def is_gone(state: PlanState, assignment: Assignment) -> bool:
    return assignment.host in state.lost and not may_still_run(state, assignment)


def why_waiting_for_stop(state: PlanState, assignment: Assignment) -> Reason:
    """Returns the reason for a slot that must wait until this assignment has stopped."""
    host = assignment.host
    if host in state.lost:
        return Reason(
            "unreachable",
            f"{host} is lost, but may still be running it; waiting for {host} to "
            f"return, or for `declare-dead {host}`",
        )
    return Reason("gated", f"waiting for its old container, on {host}, to stop")


def renew_leases(state: PlanState, service: Service) -> None:
    """Updates the assignments' leases after a change of `on_disconnect` or of a grace period.

    The instances keep running.
    """
    for assignment in state.ledger.assignments_of(service.key):
        if not has_current_lease(state, service, assignment):
            # A first lease is given only once a container is reported. Otherwise `may_still_run`
            # would take the lack of a reported lease as proof that nothing runs.
            is_new = not assignment.lease and not assignment.is_dormant
            if not is_new or state.snapshot.report(assignment).container:
                state.amend(
                    replace(assignment, lease=state.snapshot.lease(service, assignment.host))
                )


def record_completions(state: PlanState, service: Service) -> None:
    """Marks completed assignments as such when their host is cordoned or unreachable.

    The host may be removed next, and its reports would be deleted with it.
    """
    for assignment in state.ledger.assignments_of(service.key):
        if has_unrecorded_completion(state, assignment):
            state.amend(replace(assignment, completed=True))


def has_unrecorded_completion(state: PlanState, assignment: Assignment) -> bool:
    host = state.snapshot.hosts[assignment.host]
    is_leaving = host.cordon or not host.reachable
    return bool(is_leaving) and not assignment.completed and state.snapshot.is_completed(assignment)


def has_current_lease(state: PlanState, service: Service, assignment: Assignment) -> bool:
    return assignment.lease == state.snapshot.lease(service, assignment.host)
