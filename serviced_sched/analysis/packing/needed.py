"""Answers how few of a cluster's hosts its instances would need, if they were placed afresh."""

from typing import NamedTuple

from serviced_sched.analysis.packing.budget import Budget
from serviced_sched.analysis.packing.from_ledger import Item, find_used_hosts, packing_of
from serviced_sched.analysis.packing.search import Search
from serviced_sched.model.assignment import Assignment
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.placement.feasibility import why_unknown
from serviced_sched.placement.request import PlacementRequest
from serviced_sched.planning.replace.successors import why_tied
from serviced_sched.planning.state import PlanState

_WORK = 100_000


class HostsNeeded(NamedTuple):
    hosts: int
    bound: int  # No packing of the same instances needs fewer.
    unplaced: int  # the instances for which it found no room


def hosts_needed(snapshot: Snapshot) -> HostsNeeded:
    """Packs the instances that have a host, at the sizes that their services have in the snapshot.

    Those that could not move stay where they are. Required redundancy is not counted. The answer
    depends only on the snapshot.
    """
    state = PlanState(snapshot)
    ledger, table = state.ledger, state.ledger.table
    movable = [
        each
        for host in table.names
        for each in ledger.assignments_on(host)
        if _may_move(state, each)
    ]
    # An instance starts where it is, unless that host is closed or the new sizes overfill it.
    must_leave = ~table.is_open | (table.free_cpu < 0) | (table.free_memory < 0)
    items = []
    for each in movable:
        item, row = Item(PlacementRequest(ledger.service(each.service))), table.row[each.host]
        items.append(item if must_leave[row] else item._replace(start=row))
    with ledger.trial() as trial:
        trial.remove(movable)
        in_use, budget = find_used_hosts(ledger) & ~table.lost, Budget(_WORK)
        if not items:
            return HostsNeeded(int(in_use.sum()), int(in_use.sum()), 0)
        with packing_of(ledger, items, budget, targets=table.is_open, in_use=in_use) as (
            packing,
            _,
        ):
            search = Search(packing, budget)
            search.pack_afresh(range(len(items)))
            search.add([[n] for n in set(range(len(items))) - set(packing.placed.tolist())])
            search.empty_hosts()
            return HostsNeeded(packing.hosts_used, search.bound, len(items) - len(packing.placed))


def _may_move(state: PlanState, assignment: Assignment) -> bool:
    service = state.ledger.service(assignment.service)
    return (
        assignment.goal == "run"
        and assignment.takes_room
        and service.is_movable
        and not (service.standby or state.ledger.volumes.stays_with_data(service))
        and not (why_tied(state, assignment) or why_unknown(state.ledger, service))
    )
