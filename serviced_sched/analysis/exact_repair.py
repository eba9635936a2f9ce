"""Searches for new hosts for the instances of one loss, when the planner's search is undecided.

The solver proposes hosts, and gives a bound on how many instances can fit. Its answer is replayed
through the rules. If that leaves the question open, an exhaustive search runs until the deadline.
These searches read the clock, so the planner must not call them.
"""

import time
from collections import defaultdict
from collections.abc import Sequence

from msgspec.structs import replace

from serviced_sched.analysis.solver.integer_program import TooLarge
from serviced_sched.analysis.solver.problem import Batch
from serviced_sched.analysis.solver.solve import place_most
from serviced_sched.model.action import Suggestion
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.placement.feasibility import claims_if_allowed
from serviced_sched.placement.ledger import Ledger
from serviced_sched.placement.request import Placement, PlacementRequest
from serviced_sched.placement.table import Mask
from serviced_sched.planning import repair
from serviced_sched.planning.redundancy.backtrack import decide
from serviced_sched.planning.redundancy.greedy import (
    Arrangement,
    accepted_rows,
    alternatives,
    arrange_greedily,
    group_by_kind,
    make_arrangement,
    request_with_room,
)
from serviced_sched.planning.state import PlanState


def solve_repairs(snapshot: Snapshot, time_limit: float) -> tuple[Suggestion, ...]:
    """Suggests new hosts for the instances on unreachable hosts, even in their grace period.

    Returns nothing if the strategies' own choice is as good.
    """
    state = PlanState(snapshot)
    found = find_exact_repair(state, ~state.ledger.table.reachable, time_limit)
    return () if found.is_usual else repair.to_suggestions(found.placements)


def find_exact_repair(
    state: PlanState, gone: Mask, time_limit: float, *, takeovers: bool = True
) -> repair.Repair:
    """Plans a repair as the planner does, and uses the solver if that search is undecided."""
    deadline = time.monotonic() + time_limit

    def find(ledger: Ledger, requests: Sequence[PlacementRequest]) -> Arrangement:
        best = repair.bounded_search(ledger, requests)
        return best if best.is_decided else solve_loss(ledger, requests, best, deadline)

    return repair.plan_repair(state, gone, find, takeovers=takeovers)


def solve_loss(
    ledger: Ledger,
    requests: Sequence[PlacementRequest],
    best: Arrangement,
    deadline: float,
    *,
    is_last: bool = True,
) -> Arrangement:
    """Tries to improve on `best` with the solver, and to prove how many instances cannot fit.

    The integer program may allow more than the rules do. So its bound is always true, but the rules
    may refuse its answer. An exhaustive search then gets the rest of the time.

    That search also runs if the program is too large, but only with `is_last`, because a later try
    may give the solver more time.
    """
    if best.is_best:
        return best
    batches = [
        Batch(_relax(kind[0]), False, [request.index for request in kind])
        for kind in group_by_kind(requests)
    ]
    try:
        suggestions, most = place_most(ledger, batches, deadline)
    except TooLarge:
        if not is_last:
            return best
    else:
        found = make_arrangement(requests, _replay_suggestions(ledger, requests, suggestions))
        min_unplaced = max(best.min_unplaced, len(requests) - most)
        best = min(best, found, key=lambda each: len(each.unplaced))
        best = best._replace(min_unplaced=min_unplaced)
    return decide(ledger, requests, best, lambda _: time.monotonic() < deadline)


def _relax(request: PlacementRequest) -> PlacementRequest:
    """Returns the request without its volumes, if the instance may either keep or drop its disks.

    The integer program cannot express that choice.
    """
    if len(alternatives(request)) == 1:
        return request
    service = request.service
    return PlacementRequest(replace(service, task=replace(service.task, volumes=())))


def _replay_suggestions(
    ledger: Ledger, requests: Sequence[PlacementRequest], suggestions: list[Suggestion]
) -> list[Placement]:
    """Places the suggestions that the rules allow, and then any other requests that fit.

    One placement can make another possible, so the suggestions are tried in rounds.
    """
    waiting = {(request.service.key, request.index): request for request in requests}
    by_oversubscribe: dict[bool, list[Suggestion]] = defaultdict(list)
    for each in suggestions:
        by_oversubscribe[ledger.service(each.service).oversubscribe].append(each)
    placements: list[Placement] = []
    # Services that oversubscribe need no room, so they are placed last.
    normal, oversubscribing = by_oversubscribe[False], by_oversubscribe[True]
    with ledger.trial() as trial:
        for candidates in (normal, normal + oversubscribing):
            before = -1
            while before < len(placements):
                before = len(placements)
                for each in (s for s in candidates if (s.service, s.index) in waiting):
                    option, _ = request_with_room(ledger, waiting[each.service, each.index])
                    claims = claims_if_allowed(ledger, option, each.host, each.claims)
                    rows = accepted_rows(ledger, option, [ledger.table.row[each.host]])
                    if claims is not None and list(rows):
                        trial.place(option, each.host, claims)
                        del waiting[each.service, each.index]
                        placements.append(Placement(option, each.host, claims))
        return placements + arrange_greedily(ledger, list(waiting.values())).placements
