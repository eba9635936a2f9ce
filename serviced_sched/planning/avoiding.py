"""Telling a broken host from a bad image, by trying what will not start on another host."""

from collections.abc import Collection

from msgspec.structs import replace

from serviced_sched.model.assignment import Copy, Suspicion
from serviced_sched.model.report import CopyReport
from serviced_sched.model.service import Service
from serviced_sched.planning.moving.budget import Budget, serves
from serviced_sched.planning.moving.successors import for_move, may_overlap
from serviced_sched.planning.permits import is_restarting
from serviced_sched.planning.slots import Slot, is_current
from serviced_sched.planning.working import WorkingState

FALSE_STARTS = 3  # in a row, before another host is tried
MAX_TRIED = 3  # hosts that one slot leaves in vain
FIRST_PAUSE = 60.0  # for which a host is avoided; it doubles each time
LONGEST_PAUSE = 900.0
_RECENT = 120.0  # a start so lately speaks for a host


def will_not_start(report: CopyReport) -> bool:
    return report.false_starts >= FALSE_STARTS and report.phase in ("failed", "restarting")


def try_elsewhere(state: WorkingState, service: Service, slots: Collection[Slot]) -> None:
    """Until a version is known to work somewhere, one slot alone goes looking."""
    lone = (s.active for s in slots if s.active and not s.successor)
    copies = [c for c in lone if c.goal == "run" and is_current(c, service)]
    for copy in copies:
        if copy.tried and serves(state, copy):
            state.amend(replace(copy, tried=()))
            report = state.snapshot.report(copy)
            if not (report.failures or report.restarts):  # or time may be what mended it
                _blame(state, copy.tried[-1], copy)
    # One that was restarted as unhealthy keeps its turn, or the next would be restarted too.
    failing = [
        c for c in copies if will_not_start(state.snapshot.report(c)) and not is_restarting(c)
    ]
    if not failing:
        return
    budget = Budget(state, service, slots)
    if any(serves(state, copy) for copy in copies):
        for copy in failing:
            _move(state, service, copy, budget)
    elif not state.jobs.update_of(service.key):  # which has its own answer to a bad version
        occupants = (slot.successor or slot.active for slot in slots)
        scouts = [c for c in occupants if c and c.tried and is_current(c, service)]
        for copy in failing:
            if (not scouts or copy in scouts) and _move(state, service, copy, budget):
                return


def review(state: WorkingState) -> bool:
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


def _move(state: WorkingState, service: Service, old: Copy, budget: Budget) -> bool:
    if len(old.tried) >= MAX_TRIED:
        return False
    report = state.snapshot.report(old)
    has_no_data = not report.container and state.ledger.volumes.is_unwritten(service, old.index)
    asking = replace(service, disposable_data=True) if has_no_data else service
    untried = state.ledger.table.column(lambda host: host.name not in old.tried) > 0
    with state.ledger.within(untried):
        found = for_move(state, asking, old, budget)
    if isinstance(found, str):
        return False
    # Where that is safe it does not wait, as a broken host may be unable to remove anything.
    at_once = may_overlap(state, service) and not state.ledger.volumes.has_data(service)
    tried = (*old.tried, old.host)
    new = replace(found.copy, goal="run" if at_once else "hold", since=old.since, tried=tried)
    why = f"it would not start on {old.host}: {report.message}"
    state.set_goal(old, "stop", "retire", why)
    state.assign(new, "replace", why, old.host)
    return True


def _blame(state: WorkingState, host: str, rescued: Copy) -> None:
    """Where other things run, one service's trouble is not yet the host's."""
    if host not in state.snapshot.hosts:
        return
    before = state.suspicions.get(host, Suspicion())
    if before.until or _has_started_something(state, host, state.now - _RECENT):
        return
    after = replace(before, service=rescued.service, since=state.now)
    is_busy = _has_started_something(state, host, 0)
    if before.strikes or before.service not in ("", rescued.service) or not is_busy:
        pause = min(FIRST_PAUSE * 2 ** min(before.strikes, 30), LONGEST_PAUSE)
        after = replace(after, strikes=before.strikes + 1, until=state.now + pause)
    state.suspect(host, after)


def _has_started_something(state: WorkingState, host: str, since: float) -> bool:
    return any(copy.since >= since and serves(state, copy) for copy in state.ledger.copies_on(host))
