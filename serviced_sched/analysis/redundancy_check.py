"""Searches for a loss that the leader could not repair by itself, for the `check` command.

A loss is one host, or all the hosts that share the value of a label. The search skips instances
that are sure to fit elsewhere, and places the others greedily. If some are left over, it tries
backtracking and then the solver, until it has a verdict or the time runs out. Finally it adds the
losses whose repair would wait for an operator.

The search reads the clock, so the planner must not call it.
"""

import time
from typing import NamedTuple

from serviced_sched.analysis.exact_repair import solve_loss
from serviced_sched.analysis.overload import Overload, find_overloads
from serviced_sched.analysis.pending_changes import apply_pending_changes
from serviced_sched.analysis.repair_blockers import Blocker, Blockers, Cause
from serviced_sched.model.api import CheckVerdict
from serviced_sched.model.assignment import Assignment
from serviced_sched.model.control_plane import UNKNOWN_CONTROL_PLANE, ControlPlane
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.model.units import counted
from serviced_sched.placement.ledger import Ledger
from serviced_sched.placement.select import Choice, why_unplaced
from serviced_sched.placement.table import Mask
from serviced_sched.planning.redundancy.backtrack import WorkLimit, improve
from serviced_sched.planning.redundancy.bounds import at_risk
from serviced_sched.planning.redundancy.greedy import (
    Arrangement,
    arrange_greedily,
    request_with_room,
)
from serviced_sched.planning.redundancy.losses import (
    check_label,
    lost_assignment,
    simulate_loss,
)
from serviced_sched.planning.redundancy.solved_losses import SolvedLosses
from serviced_sched.planning.state import PlanState

_MAX_NAMED = 20  # The most instances that are named for one loss. `plan --without` names them all.


class Failure(NamedTuple):
    """A loss that the leader would not repair by itself, or for which the time ran out."""

    lose: str
    verdict: CheckVerdict
    unplaced: int  # The instances left over by the best arrangement that was found.
    reasons: dict[Assignment, str]  # Why each of the first of those instances is left over.
    blocked_by: tuple[Cause, ...] = ()  # This is filled in for the verdict "stuck" too.


class Check(NamedTuple):
    losses: int
    failures: list[Failure]
    warnings: list[str]
    unreserved: dict[str, int]  # The instances that reserve no memory, counted by service.
    overloads: list[Overload]


def check(
    snapshot: Snapshot,
    now: float,
    label: str,
    time_limit: float,
    control_plane: ControlPlane = UNKNOWN_CONTROL_PLANE,
) -> Check:
    """Returns the losses that fail, where a loss is all the hosts with one value of `label`.

    Every loss is tried greedily, however long that takes. `time_limit` applies only to the losses
    that the greedy search leaves undecided.
    """
    state = PlanState(snapshot)
    table = state.ledger.table
    check_label(table, label)
    warnings = list(apply_pending_changes(state, now))
    domains, cases = table.domains(label), {}
    if unlabelled := int((domains.codes == 0).sum()):
        warnings.append(f"no loss includes the {counted(unlabelled, 'host')} with no label {label}")
    solved_losses = SolvedLosses(state)
    for code, assignments in at_risk(state, domains.codes).items():
        if solved_losses.covers(gone := domains.codes == code, assignments):
            continue
        with simulate_loss(state, gone, assignments) as (requests, tied):
            solved_losses.add(best := arrange_greedily(state.ledger, requests))
        if tied or best.unplaced:
            cases[str(domains.values[code])] = _HardLoss(gone, assignments, tied, best)
    _search_hard_losses(state, cases, time.monotonic() + time_limit)
    failures = {
        name: _describe_lack_of_room(state, name, case)
        for name, case in cases.items()
        if case.tied or case.best.unplaced
    }
    blockers, codes = Blockers(state, control_plane), set(domains.codes.tolist()) - {0}
    active = {assignment.service for assignment in snapshot.assignments() if assignment.is_active}
    for code in codes:
        found = blockers.find_for_loss(domains.codes == code)
        # A service that has not started, because it waits for another, has nothing to lose.
        found = {c: b for c, b in found.items() if b.cause != "dependency" or c.service in active}
        if found:
            name = str(domains.values[code])
            failures[name] = _describe_blocked(name, found, failures.get(name))
    ordered = [failures[name] for name in sorted(failures)]
    unreserved = count_unreserved(state.ledger)
    overloads = find_overloads(state, label, failures)  # This is last, as it spoils the state.
    return Check(len(codes), ordered, warnings, unreserved, overloads)


def count_unreserved(ledger: Ledger) -> dict[str, int]:
    """Counts, by service, the instances that reserve no memory.

    Such instances fit on any host, so finding room for them proves nothing.
    """
    keys = (key for key in sorted(ledger.snapshot.services) if not ledger.service(key).memory)
    report = ledger.snapshot.report
    counts = {
        key: sum(
            assignment.is_active and not report(assignment).has_ended
            for assignment in ledger.unordered_assignments(key)
        )
        for key in keys
    }
    return {key: count for key, count in counts.items() if count}


class _HardLoss(NamedTuple):
    """A loss that the greedy search could not repair, with the best arrangement found so far."""

    gone: Mask
    assignments: list[Assignment]  # The assignments at risk, which may not fit elsewhere.
    tied: dict[Assignment, str]  # The assignments that cannot move at all, with the reason.
    best: Arrangement

    @property
    def is_decided(self) -> bool:
        return bool(self.tied) or self.best.is_decided


def _search_hard_losses(state: PlanState, cases: dict[str, _HardLoss], deadline: float) -> None:
    """Searches the undecided losses until the deadline, and updates `cases`.

    The stages make sure that a hard loss does not take the time of an easy one. First comes a short
    backtracking search. Then the solver runs with an equal share of the time for each loss, and
    then with all the time that is left. The last try also searches exhaustively where the program
    is too large. Only when the verdicts are known is time spent on exact counts of unplaced
    instances.
    """
    for stage in ("backtrack", "equal-share", "all-time", "last-try", "count"):
        names = [
            name
            for name, case in cases.items()
            if not (case.best.is_best if stage == "count" else case.is_decided)
        ]
        for number, name in enumerate(names):
            if (left := deadline - time.monotonic()) <= 0:
                return
            case, ledger = cases[name], state.ledger
            with simulate_loss(state, case.gone, case.assignments) as (requests, _):
                if stage in ("backtrack", "count"):
                    best = improve(ledger, requests, case.best, WorkLimit())
                else:
                    share = left / (len(names) - number) if stage == "equal-share" else left
                    until = time.monotonic() + share
                    best = solve_loss(
                        ledger, requests, case.best, until, is_last=stage == "last-try"
                    )
            cases[name] = case._replace(best=best)


def _describe_lack_of_room(state: PlanState, name: str, case: _HardLoss) -> Failure:
    """Returns the failure of a loss that lacks room, with a reason for its first instances."""
    ledger, reasons = state.ledger, dict(list(case.tied.items())[:_MAX_NAMED])
    if named := case.best.unplaced[: _MAX_NAMED - len(reasons)]:
        with simulate_loss(state, case.gone, ()), ledger.trial() as trial:
            trial.place_all(case.best.placements)
            for request in named:
                option, room = request_with_room(ledger, request)
                is_gang = option.service.gang and room.any()
                why = (
                    "its gang would not fit"
                    if is_gang
                    else why_unplaced(ledger, option, Choice([]))
                )
                reasons[lost_assignment(request)] = why
    unplaced = len(case.tied) + len(case.best.unplaced)
    return Failure(name, "stuck" if case.is_decided else "unknown", unplaced, reasons)


def _describe_blocked(
    name: str, found: dict[Assignment, Blocker], lack_of_room: Failure | None
) -> Failure:
    """Returns the failure of a loss whose repair is blocked.

    A proved lack of room decides the verdict, because removing the blockers would not help.
    """
    causes = tuple(sorted({blocker.cause for blocker in found.values()}))
    if lack_of_room and lack_of_room.verdict == "stuck":
        return lack_of_room._replace(blocked_by=causes)
    reasons = {assignment: found[assignment].reason for assignment in list(found)[:_MAX_NAMED]}
    return Failure(name, "blocked", len(found), reasons, causes)
