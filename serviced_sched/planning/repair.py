"""Places all the instances of lost hosts together.

The ordinary pass places one service at a time, so an early service can take the only room that a
later one could use. This module first does a dry run of that pass. If an instance would stay
unplaced, it searches for a better arrangement (see `redundancy/backtrack.py`), and hands the result
to the planner as a proposal.
"""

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
    is_usual: bool  # True if the placements are those that the strategies choose.
    # This holds all the services of the repair, if the search could not tell whether more would
    # fit.
    undecided: frozenset[str] = frozenset()


def bounded_search(ledger: Ledger, requests: Sequence[PlacementRequest]) -> Arrangement:
    """Searches for the best arrangement, within the default work limit."""
    return arrange(ledger, requests, WorkLimit())


def propose(state: PlanState, services: Sequence[Service], held: Collection[str]) -> None:
    """Adds a proposal for this step, unless the ordinary pass will do equally well."""
    ledger = state.ledger
    state.undecided = frozenset()
    state.snapshot.proposals.pop(_PROPOSAL, None)
    assignments = [
        assignment for host in sorted(state.lost) for assignment in ledger.assignments_on(host)
    ]
    slots = {(each.service, each.index) for each in assignments if each.is_active}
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
    """Returns what to propose, and the services of which more instances might still fit."""
    table = state.ledger.table
    # Hosts that are still in their grace period may be lost next, like the rest of a failed zone.
    found = whole = plan_repair(state, ~table.reachable, bounded_search)
    is_stuck = any(lost_assignment(each).host in state.lost for each in whole.unplaced)
    if is_stuck and _has_hosts_in_grace(table):
        found = plan_repair(state, table.lost, bounded_search)
    is_needless = found.is_usual and _is_ordinary_pass_safe(state, services)
    return () if is_needless else to_suggestions(found.placements), whole.undecided


def plan_repair(state: PlanState, gone: Mask, find: Finder, *, takeovers: bool = True) -> Repair:
    """Returns placements for the instances on the `gone` hosts.

    They are the strategies' own choices, unless `find` has a better arrangement.
    """
    ledger = state.ledger
    with simulate_loss(state, gone, takeovers=takeovers) as displaced:
        requests = displaced.requests
        usual = _dry_run_ordinary_pass(state, requests)
    if not usual.unplaced:
        return Repair(usual.placements, [], True)
    risky = at_risk(state, gone.astype(np.int64)).get(1, ())
    with simulate_loss(state, gone, risky, takeovers=takeovers) as displaced:
        risky_assignments = {request.replaces for request in displaced.requests}
        # Leave out instances that can fit nowhere, such as those from an earlier loss. Otherwise
        # the search would stop at "not all fit", and never decide about the rest.
        kinds = group_by_kind(
            request for request in requests if request.replaces in risky_assignments
        )
        hard = find(
            ledger, [request for kind in kinds if _might_fit(ledger, kind[0]) for request in kind]
        )
        with ledger.trial() as trial:
            trial.place_all(hard.placements)
            rest = [request for request in requests if request.replaces not in risky_assignments]
            easy = _dry_run_ordinary_pass(state, rest)
            easy = arrange_greedily(ledger, rest) if easy.unplaced else easy
    found = make_arrangement(requests, hard.placements + easy.placements)
    priorities = sorted({request.service.priority for request in requests}, reverse=True)

    def cost(each: Arrangement) -> list[int]:
        counts = Counter(request.service.priority for request in each.unplaced)
        return [counts[priority] for priority in priorities]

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


def _might_fit(ledger: Ledger, request: PlacementRequest) -> bool:
    return bool(request_with_room(ledger, request)[1].any()) or depends_on_order(ledger, request)


def _has_hosts_in_grace(table: HostTable) -> bool:
    return bool((~table.reachable & ~table.lost & (table.instances > 0)).any())


def _dry_run_ordinary_pass(state: PlanState, requests: Sequence[PlacementRequest]) -> Arrangement:
    """Returns the arrangement that the ordinary pass would make."""
    ledger, placements = state.ledger, []
    services = sort_services(state, {request.service.key for request in requests})
    order = {service.key: number for number, service in enumerate(services)}
    kinds = group_by_kind(sorted(requests, key=lambda request: (not request.disks, request.index)))
    with ledger.trial() as trial:
        for kind in sorted(kinds, key=lambda kind: order[kind[0].service.key]):
            variant = (
                request_with_room(ledger, kind[0])[0] if alternatives(kind[0])[1:] else kind[0]
            )
            for request, host in zip(kind, choose(ledger, variant, len(kind)).hosts, strict=False):
                claims = ledger.claims(variant, host)
                placements.append(Placement(variant if request.disks else request, host, claims))
                trial.place(variant, host, claims)
    return make_arrangement(requests, placements)


def _is_ordinary_pass_safe(state: PlanState, services: Sequence[Service]) -> bool:
    """Returns whether the ordinary pass is sure to do as well as its dry run did.

    That holds if the pass makes the repairs in the same order, with no new standby between them. It
    also holds if there is room in any order.
    """
    table = state.ledger.table
    if any(service.standby for service in services):
        return False
    if not (
        _has_hosts_in_grace(table)
        or any(service.depends_on or service.start_level for service in services)
    ):
        return True
    return not at_risk(state, (~table.reachable).astype(np.int64), tied=False)
