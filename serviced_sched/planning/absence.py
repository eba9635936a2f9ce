"""When an absent host is given up, and what it may still be running then."""

from collections.abc import Iterable

from msgspec.structs import replace

from serviced_sched.model.assignment import Copy
from serviced_sched.model.brake import brakes
from serviced_sched.model.host import Host
from serviced_sched.model.report import HostReport
from serviced_sched.model.service import Service
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.planning.working import WorkingState


def grace_of(snapshot: Snapshot, host: Host) -> float:
    """Its pool's, unless its worker has asked for longer to stop something in."""
    reports = snapshot.reports.get(host.name, HostReport()).copies.values()
    return max([snapshot.pool(host.pool).grace, *(report.lease for report in reports)])


def overdue(state: WorkingState, absent: Iterable[Host]) -> list[Host]:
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


def may_still_run(state: WorkingState, copy: Copy) -> bool:
    """Whether a copy on a lost host keeps its slot, since its service may never have two."""
    policy = state.ledger.volumes.on_disconnect(copy)
    if policy == "replace" or copy.is_dormant or state.snapshot.hosts[copy.host].is_dead:
        return False
    report = state.snapshot.report(copy)
    if state.snapshot.is_completed(copy):
        return False
    # A worker promises before it starts a copy that has a lease.
    has_stopped = report.lease or (copy.lease and not report.container)
    return policy == "wait" or not has_stopped


def is_gone(state: WorkingState, copy: Copy) -> bool:
    return copy.host in state.lost and not may_still_run(state, copy)


def why_behind(state: WorkingState, copy: Copy) -> str:
    if copy.host in state.lost:
        return (
            f"{copy.host} is lost, but may still be running it; waiting for {copy.host} to "
            f"return, or for `declare-dead {copy.host}`"
        )
    return f"waiting for its last copy, on {copy.host}, to stop"


def renew_leases(state: WorkingState, service: Service) -> None:
    """Pass a change of `on_disconnect` or of a grace on to the copies, which keep running."""
    for copy in state.ledger.copies_of(service.key):
        if not has_right_lease(state, service, copy):
            # Unless it is known to run, a missing promise would pass for proof that it does not.
            is_new = not copy.lease and not copy.is_dormant
            if not is_new or state.snapshot.report(copy).container:
                state.amend(replace(copy, lease=state.snapshot.lease(service, copy.host)))


def record_completions(state: WorkingState, service: Service) -> None:
    """A host's reports are deleted with it, so note its completed work when it begins to leave."""
    for copy in state.ledger.copies_of(service.key):
        if has_unrecorded_completion(state, copy):
            state.amend(replace(copy, completed=True))


def has_unrecorded_completion(state: WorkingState, copy: Copy) -> bool:
    host = state.snapshot.hosts[copy.host]
    is_leaving = host.cordon or not host.reachable
    return bool(is_leaving) and not copy.completed and state.snapshot.is_completed(copy)


def has_right_lease(state: WorkingState, service: Service, copy: Copy) -> bool:
    return copy.lease == state.snapshot.lease(service, copy.host)
