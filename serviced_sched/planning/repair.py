"""Placing what was lost all together, where one service at a time would strand some of it."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from math import inf
from typing import NamedTuple

import numpy as np

from serviced_sched.model.action import Proposal, Suggestion
from serviced_sched.model.devices import claimed_devices
from serviced_sched.model.service import Service
from serviced_sched.placement.ledger import Ledger
from serviced_sched.placement.select import choose
from serviced_sched.placement.table import HostTable, Mask
from serviced_sched.planning.reconcile import tidy
from serviced_sched.planning.redundancy.backtrack import Work, arrange
from serviced_sched.planning.redundancy.bounds import at_risk
from serviced_sched.planning.redundancy.greedy import (
    Arrangement,
    Seat,
    arrangement,
    depends_on_order,
    greedily,
    kinds_of,
    options,
    seated,
)
from serviced_sched.planning.redundancy.losses import Need, is_owed, losing
from serviced_sched.planning.start_order import in_order
from serviced_sched.planning.state import PlanState

_PROPOSAL = "repair"

Finder = Callable[[Ledger, Sequence[Need]], Arrangement]


class Repair(NamedTuple):
    seats: list[Seat]
    left: list[Need]
    is_usual: bool  # they are the strategies' own choice
    undecided: frozenset[str] = frozenset()  # all its services, if more might fit after all


def bounded(ledger: Ledger, needs: Sequence[Need]) -> Arrangement:
    return arrange(ledger, needs, Work())


def propose(state: PlanState, services: Sequence[Service], held: Collection[str]) -> None:
    """Adds a proposal for this step, unless the ordinary pass will do as well."""
    ledger, table = state.ledger, state.ledger.table
    state.undecided = frozenset()
    state.snapshot.proposals.pop(_PROPOSAL, None)
    assignments = [
        assignment for host in sorted(state.lost) for assignment in ledger.assignments_on(host)
    ]
    slots = {(c.service, c.index) for c in assignments if c.is_active}
    keys = {key for key, _ in slots if is_owed(ledger.service(key))}
    live = (each for each in state.snapshot.proposals.values() if each.expires > state.now)
    proposed = any((s.service, s.index) in slots for each in live for s in each.suggestions)
    if not keys or proposed or not keys.isdisjoint(held):
        return
    for key in sorted(keys):
        tidy(state, ledger.service(key))
    if _PROPOSAL not in state.findings:
        # Hosts that are still in their grace may well follow, as the rest of a zone does.
        found = whole = repair(state, ~table.reachable, bounded)
        if any(need.assignment.host in state.lost for need in whole.left) and _in_grace(table):
            found = repair(state, table.lost, bounded)
        is_needless = found.is_usual and _is_plain(state, services)
        state.findings[_PROPOSAL] = () if is_needless else suggestions(found.seats), whole.undecided
    suggested, state.undecided = state.findings[_PROPOSAL]
    if suggested:
        state.snapshot.proposals[_PROPOSAL] = Proposal(suggested, inf)


def repair(state: PlanState, gone: Mask, find: Finder, *, takeovers: bool = True) -> Repair:
    """Seats for what these hosts hold: the strategies' own, unless `find` does better."""
    ledger = state.ledger
    with losing(state, gone, takeovers=takeovers) as aftermath:
        needs = aftermath.needs
        usual = _as_usual(state, needs)
    if not usual.left:
        return Repair(usual.seats, [], True)
    in_doubt = at_risk(state, gone.astype(np.int64)).get(1, ())
    with losing(state, gone, in_doubt, takeovers=takeovers) as aftermath:
        unsure = {need.assignment for need in aftermath.needs}
        # Such as what an earlier loss left over, which must not close the question for the rest.
        kinds = kinds_of(need for need in needs if need.assignment in unsure)
        hard = find(ledger, [need for kind in kinds if _has_hope(ledger, kind[0]) for need in kind])
        with seated(ledger, hard.seats):
            rest = [need for need in needs if need.assignment not in unsure]
            easy = _as_usual(state, rest)
            easy = greedily(ledger, rest) if easy.left else easy
    found = arrangement(needs, hard.seats + easy.seats)
    priorities = sorted({need.service.priority for need in needs}, reverse=True)

    def cost(each: Arrangement) -> list[int]:
        left = Counter(need.service.priority for need in each.left)
        return [left[priority] for priority in priorities]

    best = min(usual, found, key=cost)
    undecided = frozenset(need.assignment.service for need in needs if not hard.is_decided)
    return Repair(best.seats, best.left, best is usual, undecided)


def suggestions(seats: Sequence[Seat]) -> tuple[Suggestion, ...]:
    return tuple(
        Suggestion(
            need.assignment.service,
            need.assignment.index,
            host,
            tuple(c for c in claims if claimed_devices([c])),
        )
        for need, _, host, claims in seats
    )


def _has_hope(ledger: Ledger, need: Need) -> bool:
    return bool(options(ledger, need)[1].any()) or depends_on_order(ledger, need)


def _in_grace(table: HostTable) -> bool:
    return bool((~table.reachable & ~table.lost & (table.instances > 0)).any())


def _as_usual(state: PlanState, needs: Sequence[Need]) -> Arrangement:
    """As the ordinary pass would place them."""
    ledger, seats = state.ledger, []
    services = in_order(state, {need.assignment.service for need in needs})
    turns = {service.key: number for number, service in enumerate(services)}
    kinds = kinds_of(
        sorted(needs, key=lambda need: (not need.service.disks, need.assignment.index))
    )
    with ledger.trial() as place:
        for kind in sorted(kinds, key=lambda kind: turns[kind[0].assignment.service]):
            asking = options(ledger, kind[0])[0] if kind[0].asks[1:] else kind[0].service
            for need, host in zip(kind, choose(ledger, asking, len(kind)).hosts, strict=False):
                seats.append(Seat(need, asking, host, ledger.claims(asking, host)))
                place(asking, host, seats[-1].claims)
    return arrangement(needs, seats)


def _is_plain(state: PlanState, services: Sequence[Service]) -> bool:
    """Whether the ordinary pass will take the repairs in the order in which they were rehearsed,
    with no new standby between them; or else there is room whatever it does."""
    table = state.ledger.table
    if any(service.standby for service in services):
        return False
    if not (
        _in_grace(table) or any(service.depends_on or service.start_level for service in services)
    ):
        return True
    return not at_risk(state, (~table.reachable).astype(np.int64), tied=False)
