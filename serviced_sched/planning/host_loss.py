"""When an absent host is given up, and what it may still be running then."""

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
    """Its pool's, unless its worker has asked for longer to stop something in."""
    reports = snapshot.reports.get(host.name, HostReport()).assignments.values()
    return max([snapshot.pool(host.pool).grace, *(report.lease for report in reports)])


def overdue(state: PlanState, absent: Iterable[Host]) -> list[Host]:
    """Those to give up now."""
    snapshot, given_up, late = state.snapshot, list[Host](), list[Host]()
    for host in absent:
        assert host.unreachable_since is not None
        if host.name in state.lost:
            continue
        if host.is_dead:
            given_up.append(host)
        elif state.now - host.unreachable_since >= grace_of(snapshot, host):
            (given_up if host.ruling else late).append(host)
    braked = brakes(snapshot) if late else {}
    return given_up + [host for host in late if host.pool not in braked]


def may_still_run(state: PlanState, assignment: Assignment) -> bool:
    """Whether a copy on a lost host keeps its slot, since its service may never have two."""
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
    # A worker promises before it starts a copy that has a lease.
    has_stopped = report.lease or (assignment.lease and not report.container)
    return policy == "wait" or not has_stopped


def is_gone(state: PlanState, assignment: Assignment) -> bool:
    return assignment.host in state.lost and not may_still_run(state, assignment)


def why_behind(state: PlanState, assignment: Assignment) -> Reason:
    host = assignment.host
    if host in state.lost:
        return Reason(
            "unreachable",
            f"{host} is lost, but may still be running it; waiting for {host} to "
            f"return, or for `declare-dead {host}`",
        )
    return Reason("gated", f"waiting for its last copy, on {host}, to stop")


def renew_leases(state: PlanState, service: Service) -> None:
    """Pass a change of `on_disconnect` or of a grace on to the copies, which keep running."""
    for assignment in state.ledger.assignments_of(service.key):
        if not has_right_lease(state, service, assignment):
            # Unless it is known to run, a missing promise would pass for proof that it does not.
            is_new = not assignment.lease and not assignment.is_dormant
            if not is_new or state.snapshot.report(assignment).container:
                state.amend(
                    replace(assignment, lease=state.snapshot.lease(service, assignment.host))
                )


def record_completions(state: PlanState, service: Service) -> None:
    """A host's reports are deleted with it, so note its completed work when it begins to leave."""
    for assignment in state.ledger.assignments_of(service.key):
        if has_unrecorded_completion(state, assignment):
            state.amend(replace(assignment, completed=True))


def has_unrecorded_completion(state: PlanState, assignment: Assignment) -> bool:
    host = state.snapshot.hosts[assignment.host]
    is_leaving = host.cordon or not host.reachable
    return bool(is_leaving) and not assignment.completed and state.snapshot.is_completed(assignment)


def has_right_lease(state: PlanState, service: Service, assignment: Assignment) -> bool:
    return assignment.lease == state.snapshot.lease(service, assignment.host)
