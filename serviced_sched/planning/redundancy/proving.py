"""Deciding one loss exactly. It reads the clock, so it is no part of `plan`."""

import time
from collections import defaultdict
from collections.abc import Sequence

from msgspec.structs import replace

from serviced_sched.model.action import Suggestion
from serviced_sched.model.service import Service
from serviced_sched.placement.admission import admitted
from serviced_sched.placement.exact.problem import Batch
from serviced_sched.placement.exact.program import TooLarge
from serviced_sched.placement.exact.solving import fit
from serviced_sched.placement.ledger import Ledger
from serviced_sched.placement.rules.requires import RequiresRule
from serviced_sched.planning.redundancy.losses import Need
from serviced_sched.planning.redundancy.searching import decide
from serviced_sched.planning.redundancy.seating import (
    Arrangement,
    Seat,
    accepted,
    arrangement,
    greedily,
    kinds_of,
    options,
)


def prove(
    ledger: Ledger,
    needs: Sequence[Need],
    best: Arrangement,
    deadline: float,
    *,
    is_last: bool = True,
) -> Arrangement:
    """The integer program may be looser than the rules, so its bound holds but its answer need not.

    Where the rules refuse that answer, the exhaustive search has the rest of the time. So it has
    where the program is too large, unless a later try may give the solver longer.
    """
    if best.is_best:
        return best
    batches = [
        Batch(_relaxed(ledger, kind[0]), None, False, [need.copy.index for need in kind])
        for kind in kinds_of(needs)
    ]
    try:
        suggestions, most = fit(ledger, batches, deadline)
    except TooLarge:
        if not is_last:
            return best
    else:
        found = arrangement(needs, _replay(ledger, needs, suggestions))
        least = max(best.least, len(needs) - most)
        best = min(best, found, key=lambda each: len(each.left))._replace(least=least)
    return decide(ledger, needs, best, lambda _: time.monotonic() < deadline)


def _relaxed(ledger: Ledger, need: Need) -> Service:
    """Less whatever the program cannot express."""
    service = need.service
    if not ledger.rule(RequiresRule).is_steady(service):
        service = replace(service, requires="")
    if len(need.asks) > 1:
        service = replace(service, task=replace(service.task, volumes=()), disks={})
    return service


def _replay(ledger: Ledger, needs: Sequence[Need], suggestions: list[Suggestion]) -> list[Seat]:
    """Those that the rules allow, in rounds; and then whichever of the others fit."""
    waiting = {(need.copy.service, need.copy.index): need for need in needs}
    phases: dict[bool, list[Suggestion]] = defaultdict(list)
    for each in suggestions:
        phases[ledger.service(each.service).oversubscribe].append(each)
    seats: list[Seat] = []
    with ledger.trial() as place:
        for due in (phases[False], [*phases[False], *phases[True]]):  # what needs no room is last
            before = -1
            while before < len(seats):
                before = len(seats)
                for each in (s for s in due if (s.service, s.index) in waiting):
                    asking, _ = options(ledger, waiting[each.service, each.index])
                    claims = admitted(ledger, asking, each.host, each.claims, tied=False)
                    rows = accepted(ledger, asking, [ledger.table.row[each.host]])
                    if claims is not None and list(rows):
                        place(asking, each.host, claims)
                        need = waiting.pop((each.service, each.index))
                        seats.append(Seat(need, asking, each.host, claims))
        return seats + greedily(ledger, list(waiting.values())).seats
