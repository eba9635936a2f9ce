"""Tells a broken host from a bad image, by retrying a failing instance on another host."""

from collections.abc import Collection

from msgspec.structs import replace

from serviced_sched.model.assignment import Assignment, HostBackoff
from serviced_sched.model.reasons import Reason
from serviced_sched.model.report import AssignmentReport
from serviced_sched.model.service import Service
from serviced_sched.planning.replace.budget import Budget, is_serving
from serviced_sched.planning.replace.successors import may_overlap, successor_for_move
from serviced_sched.planning.restart_permits import is_restarting
from serviced_sched.planning.slots import Slot, is_current
from serviced_sched.planning.state import PlanState

MAX_FALSE_STARTS = 3  # Another host is tried after this many failed starts in a row.
MAX_HOSTS_TRIED = 3  # A slot is no longer moved after it has failed on this many hosts.
FIRST_BACKOFF = 60.0  # A host is first avoided for this long. The time doubles on each repeat.
MAX_BACKOFF = 900.0
_RECENT_START = 120.0  # A host is not blamed if an instance started there this recently.


def fails_to_start(report: AssignmentReport) -> bool:
    return report.false_starts >= MAX_FALSE_STARTS and report.phase in ("failed", "restarting")


def retry_on_other_hosts(state: PlanState, service: Service, slots: Collection[Slot]) -> None:
    """Moves the instances that fail to start to hosts that they have not tried.

    Until a version has started successfully, only one instance is retried on other hosts.
    """
    not_moving = (s.active for s in slots if s.active and not s.successor)
    assignments = [each for each in not_moving if each.goal == "run" and is_current(each, service)]
    for assignment in assignments:
        if assignment.tried and is_serving(state, assignment):
            state.amend(replace(assignment, tried=()))
            report = state.snapshot.report(assignment)
            # If it failed here too, the fault may just have passed with time.
            if not (report.failures or report.restarts):
                _record_host_failure(state, assignment.tried[-1], assignment)
    # An instance that was restarted as unhealthy is not moved. It would lose its permit, and the
    # next instance would be restarted too.
    failing = [
        each
        for each in assignments
        if fails_to_start(state.snapshot.report(each)) and not is_restarting(each)
    ]
    if not failing:
        return
    budget = Budget(state, service, slots)
    if any(is_serving(state, assignment) for assignment in assignments):
        for assignment in failing:
            _move(state, service, assignment, budget)
    # An update handles a bad version by its own policy.
    elif not state.jobs.update_of(service.key):
        occupants = (slot.successor or slot.active for slot in slots)
        retrying = [each for each in occupants if each and each.tried and is_current(each, service)]
        for assignment in failing:
            if (not retrying or assignment in retrying) and _move(
                state, service, assignment, budget
            ):
                return


def update_backoffs(state: PlanState) -> bool:
    """Ends the back-off of hosts that may be used again, and returns whether anything changed.

    A host's record is cleared when any instance starts there. Otherwise, the host is tried again
    when its back-off has passed.
    """
    before = state.changes
    for host, backoff in sorted(state.backoffs.items()):
        if _has_started_something(state, host, backoff.since):
            state.set_backoff(host, None)
        elif backoff.until and not 0 < backoff.until - state.now <= MAX_BACKOFF:
            state.set_backoff(host, replace(backoff, until=0.0))
    return state.changes != before


def _move(state: PlanState, service: Service, old: Assignment, budget: Budget) -> bool:
    if len(old.tried) >= MAX_HOSTS_TRIED:
        return False
    report = state.snapshot.report(old)
    has_no_data = not report.container and state.ledger.volumes.is_unwritten(service, old.index)
    movable = replace(service, disposable_data=True) if has_no_data else service
    untried = state.ledger.table.column(lambda host: host.name not in old.tried) > 0
    with state.ledger.trial() as trial:
        trial.restrict(untried)
        found = successor_for_move(state, movable, old, budget)
    if isinstance(found, Reason):
        return False
    # If it is safe, the new instance starts without waiting for the old one to stop, because a
    # broken host may be unable to remove containers.
    at_once = may_overlap(state, service) and not state.ledger.volumes.has_data(service)
    tried = (*old.tried, old.host)
    new = replace(found.assignment, goal="run" if at_once else "hold", since=old.since, tried=tried)
    why = f"it would not start on {old.host}: {report.message}"
    state.set_goal(old, "stop", "retire", why)
    state.assign(new, "replace", why, old.host)
    return True


def _record_host_failure(state: PlanState, host: str, moved: Assignment) -> None:
    """Records that an instance failed on this host but started on another, and may avoid the host.

    If other instances run on the host, the failure of one service is not enough to avoid it.
    """
    if host not in state.snapshot.hosts:
        return
    before = state.backoffs.get(host, HostBackoff())
    if before.until or _has_started_something(state, host, state.now - _RECENT_START):
        return
    after = replace(before, service=moved.service, since=state.now)
    is_busy = _has_started_something(state, host, 0)
    if before.strikes or before.service not in ("", moved.service) or not is_busy:
        duration = min(FIRST_BACKOFF * 2 ** min(before.strikes, 30), MAX_BACKOFF)
        after = replace(after, strikes=before.strikes + 1, until=state.now + duration)
    state.set_backoff(host, after)


def _has_started_something(state: PlanState, host: str, since: float) -> bool:
    return any(
        each.since >= since and is_serving(state, each)
        for each in state.ledger.assignments_on(host)
    )
