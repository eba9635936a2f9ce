"""Telling a broken host from a bad image, by trying what will not start on another host."""

from collections.abc import Collection

from msgspec.structs import replace

from serviced_sched.model.assignment import Assignment, HostBackoff
from serviced_sched.model.reasons import Reason
from serviced_sched.model.report import AssignmentReport
from serviced_sched.model.service import Service
from serviced_sched.planning.permits import is_restarting
from serviced_sched.planning.replace.budget import Budget, serves
from serviced_sched.planning.replace.successors import for_move, may_overlap
from serviced_sched.planning.slots import Slot, is_current
from serviced_sched.planning.state import PlanState

FALSE_STARTS = 3  # in a row, before another host is tried
MAX_TRIED = 3  # hosts that one slot leaves in vain
FIRST_PAUSE = 60.0  # for which a host is avoided; it doubles each time
LONGEST_PAUSE = 900.0
_RECENT = 120.0  # a start so lately speaks for a host


def will_not_start(report: AssignmentReport) -> bool:
    return report.false_starts >= FALSE_STARTS and report.phase in ("failed", "restarting")


def try_elsewhere(state: PlanState, service: Service, slots: Collection[Slot]) -> None:
    """Until a version is known to work somewhere, one slot alone goes looking."""
    lone = (s.active for s in slots if s.active and not s.successor)
    assignments = [c for c in lone if c.goal == "run" and is_current(c, service)]
    for assignment in assignments:
        if assignment.tried and serves(state, assignment):
            state.amend(replace(assignment, tried=()))
            report = state.snapshot.report(assignment)
            if not (report.failures or report.restarts):  # or time may be what mended it
                _blame(state, assignment.tried[-1], assignment)
    # One that was restarted as unhealthy keeps its turn, or the next would be restarted too.
    failing = [
        c for c in assignments if will_not_start(state.snapshot.report(c)) and not is_restarting(c)
    ]
    if not failing:
        return
    budget = Budget(state, service, slots)
    if any(serves(state, assignment) for assignment in assignments):
        for assignment in failing:
            _move(state, service, assignment, budget)
    elif not state.jobs.update_of(service.key):  # which has its own answer to a bad version
        occupants = (slot.successor or slot.active for slot in slots)
        scouts = [c for c in occupants if c and c.tried and is_current(c, service)]
        for assignment in failing:
            if (not scouts or assignment in scouts) and _move(state, service, assignment, budget):
                return


def review(state: PlanState) -> bool:
    """A host is cleared by anything that starts there, and tried again after its pause.

    Returns whether any was.
    """
    before = state.changes
    for host, suspicion in sorted(state.suspicions.items()):
        if _has_started_something(state, host, suspicion.since):
            state.suspect(host, None)
        elif suspicion.until and not 0 < suspicion.until - state.now <= LONGEST_PAUSE:
            state.suspect(host, replace(suspicion, until=0.0))
    return state.changes != before


def _move(state: PlanState, service: Service, old: Assignment, budget: Budget) -> bool:
    if len(old.tried) >= MAX_TRIED:
        return False
    report = state.snapshot.report(old)
    has_no_data = not report.container and state.ledger.volumes.is_unwritten(service, old.index)
    asking = replace(service, disposable_data=True) if has_no_data else service
    untried = state.ledger.table.column(lambda host: host.name not in old.tried) > 0
    with state.ledger.trial() as trial:
        trial.restrict(untried)
        found = for_move(state, asking, old, budget)
    if isinstance(found, Reason):
        return False
    # Where that is safe it does not wait, as a broken host may be unable to remove anything.
    at_once = may_overlap(state, service) and not state.ledger.volumes.has_data(service)
    tried = (*old.tried, old.host)
    new = replace(found.assignment, goal="run" if at_once else "hold", since=old.since, tried=tried)
    why = f"it would not start on {old.host}: {report.message}"
    state.set_goal(old, "stop", "retire", why)
    state.assign(new, "replace", why, old.host)
    return True


def _blame(state: PlanState, host: str, rescued: Assignment) -> None:
    """Where other things run, one service's trouble is not yet the host's."""
    if host not in state.snapshot.hosts:
        return
    before = state.suspicions.get(host, HostBackoff())
    if before.until or _has_started_something(state, host, state.now - _RECENT):
        return
    after = replace(before, service=rescued.service, since=state.now)
    is_busy = _has_started_something(state, host, 0)
    if before.strikes or before.service not in ("", rescued.service) or not is_busy:
        pause = min(FIRST_PAUSE * 2 ** min(before.strikes, 30), LONGEST_PAUSE)
        after = replace(after, strikes=before.strikes + 1, until=state.now + pause)
    state.suspect(host, after)


def _has_started_something(state: PlanState, host: str, since: float) -> bool:
    return any(
        assignment.since >= since and serves(state, assignment)
        for assignment in state.ledger.assignments_on(host)
    )
