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
from serviced_sched.placement.request import Placement, PlacementRequest
from serviced_sched.placement.select import choose
from serviced_sched.placement.table import HostTable, Mask
from serviced_sched.planning.reconcile import clean_up_slots
from serviced_sched.planning.redundancy.backtrack import WorkLimit, arrange
from serviced_sched.planning.redundancy.bounds import at_risk
from serviced_sched.planning.redundancy.greedy import (
    Arrangement,
    alternatives,
    arrange_greedily,
    depends_on_order,
    group_by_kind,
    make_arrangement,
    request_with_room,
)
from serviced_sched.planning.redundancy.losses import (
    is_replaced_when_lost,
    lost_assignment,
    simulate_loss,
)
from serviced_sched.planning.start_order import sort_services
from serviced_sched.planning.state import PlanState

_PROPOSAL = "repair"

Finder = Callable[[Ledger, Sequence[PlacementRequest]], Arrangement]


class Repair(NamedTuple):
    placements: list[Placement]
    unplaced: list[PlacementRequest]
    is_usual: bool  # they are the strategies' own choice
    undecided: frozenset[str] = frozenset()  # all its services, if more might fit after all


def bounded_search(ledger: Ledger, requests: Sequence[PlacementRequest]) -> Arrangement:
    return arrange(ledger, requests, WorkLimit())


def propose(state: PlanState, services: Sequence[Service], held: Collection[str]) -> None:
    """Adds a proposal for this step, unless the ordinary pass will do as well."""
    ledger = state.ledger
    state.undecided = frozenset()
    state.snapshot.proposals.pop(_PROPOSAL, None)
    assignments = [
        assignment for host in sorted(state.lost) for assignment in ledger.assignments_on(host)
    ]
    slots = {(c.service, c.index) for c in assignments if c.is_active}
    keys = {key for key, _ in slots if is_replaced_when_lost(ledger.service(key))}
    live = (each for each in state.snapshot.proposals.values() if each.expires > state.now)
    proposed = any((s.service, s.index) in slots for each in live for s in each.suggestions)
    if not keys or proposed or not keys.isdisjoint(held):
        return
    for key in sorted(keys):
        clean_up_slots(state, ledger.service(key))
    suggested, state.undecided = state.edit_cache.get(_search, state, services)
    if suggested:
        state.snapshot.proposals[_PROPOSAL] = Proposal(suggested, inf)


def _search(
    state: PlanState, services: Sequence[Service]
) -> tuple[tuple[Suggestion, ...], frozenset[str]]:
    """Returns what to propose, and the services of which more might fit after all."""
    table = state.ledger.table
    # Hosts that are still in their grace may well follow, as the rest of a zone does.
    found = whole = plan_repair(state, ~table.reachable, bounded_search)
    if any(lost_assignment(each).host in state.lost for each in whole.unplaced) and _in_grace(
        table
    ):
        found = plan_repair(state, table.lost, bounded_search)
    is_needless = found.is_usual and _is_plain(state, services)
    return () if is_needless else to_suggestions(found.placements), whole.undecided


def plan_repair(state: PlanState, gone: Mask, find: Finder, *, takeovers: bool = True) -> Repair:
    """Placements for what these hosts hold: the strategies' own, unless `find` does better."""
    ledger = state.ledger
    with simulate_loss(state, gone, takeovers=takeovers) as displaced:
        requests = displaced.requests
        usual = _as_usual(state, requests)
    if not usual.unplaced:
        return Repair(usual.placements, [], True)
    in_doubt = at_risk(state, gone.astype(np.int64)).get(1, ())
    with simulate_loss(state, gone, in_doubt, takeovers=takeovers) as displaced:
        unsure = {request.replaces for request in displaced.requests}
        # Such as what an earlier loss left over, which must not close the question for the rest.
        kinds = group_by_kind(request for request in requests if request.replaces in unsure)
        hard = find(
            ledger, [request for kind in kinds if _has_hope(ledger, kind[0]) for request in kind]
        )
        with ledger.trial() as trial:
            trial.place_all(hard.placements)
            rest = [request for request in requests if request.replaces not in unsure]
            easy = _as_usual(state, rest)
            easy = arrange_greedily(ledger, rest) if easy.unplaced else easy
    found = make_arrangement(requests, hard.placements + easy.placements)
    priorities = sorted({request.service.priority for request in requests}, reverse=True)

    def cost(each: Arrangement) -> list[int]:
        left = Counter(request.service.priority for request in each.unplaced)
        return [left[priority] for priority in priorities]

    best = min(usual, found, key=cost)
    undecided = frozenset(request.service.key for request in requests if not hard.is_decided)
    return Repair(best.placements, best.unplaced, best is usual, undecided)


def to_suggestions(placements: Sequence[Placement]) -> tuple[Suggestion, ...]:
    return tuple(
        Suggestion(
            each.request.service.key,
            each.request.index,
            each.host,
            tuple(claim for claim in each.claims or () if claimed_devices([claim])),
        )
        for each in placements
    )


def _has_hope(ledger: Ledger, request: PlacementRequest) -> bool:
    return bool(request_with_room(ledger, request)[1].any()) or depends_on_order(ledger, request)


def _in_grace(table: HostTable) -> bool:
    return bool((~table.reachable & ~table.lost & (table.instances > 0)).any())


def _as_usual(state: PlanState, requests: Sequence[PlacementRequest]) -> Arrangement:
    """As the ordinary pass would place them."""
    ledger, placements = state.ledger, []
    services = sort_services(state, {request.service.key for request in requests})
    turns = {service.key: number for number, service in enumerate(services)}
    kinds = group_by_kind(sorted(requests, key=lambda request: (not request.disks, request.index)))
    with ledger.trial() as trial:
        for kind in sorted(kinds, key=lambda kind: turns[kind[0].service.key]):
            asking = request_with_room(ledger, kind[0])[0] if alternatives(kind[0])[1:] else kind[0]
            for request, host in zip(kind, choose(ledger, asking, len(kind)).hosts, strict=False):
                claims = ledger.claims(asking, host)
                placements.append(Placement(asking if request.disks else request, host, claims))
                trial.place(asking, host, claims)
    return make_arrangement(requests, placements)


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
