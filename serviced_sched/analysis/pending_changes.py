"""Applies the changes that the leader is about to make, before `check` or `capacity` searches.

It removes surplus instances, repairs the instances on hosts that are down, and fills vacant slots.
Those instances will take room too, and could be lost too.
"""

from collections.abc import Iterator

from serviced_sched.analysis.repair_blockers import Blockers
from serviced_sched.model.service import PER_HOST
from serviced_sched.model.units import counted
from serviced_sched.placement.ledger import Ledger
from serviced_sched.planning import repair, standbys
from serviced_sched.planning.place import assign_placements, dry_run
from serviced_sched.planning.redundancy.losses import (
    is_replaced_when_lost,
)
from serviced_sched.planning.slots import SlotReasons, compute_demand, slots_of
from serviced_sched.planning.start_order import sort_services
from serviced_sched.planning.state import PlanState

_AS_PLACED = "counted where the leader would put them"


def apply_pending_changes(state: PlanState, now: float) -> Iterator[str]:
    """Makes the leader's next changes in `state`, and yields a warning for each assumption.

    An instance stays on a host that is down if it fits nowhere else, or if its repair is blocked.
    The loss of that host then fails the check.
    """
    ledger, table, state.now = state.ledger, state.ledger.table, now
    down = [host.name for host in table.hosts if not host.reachable]
    blocked = Blockers(state).find_for_loss(~table.reachable)
    for name in down:
        state.set_lost(name, True)
    changing = sort_services(
        state, [k for k in state.snapshot.services if _has_pending_changes(ledger, k)]
    )
    surplus = [
        slot for s in changing for slot in compute_demand(state, s, slots_of(state, s)).surplus
    ]
    for slot in surplus:
        for assignment in filter(None, (slot.standby, slot.successor, slot.active)):
            state.forget(assignment, "it is surplus")
    if surplus:
        yield f"not counted: {counted(len(surplus), 'surplus instance')} that the leader would stop"
    keys = {assignment.service for name in down for assignment in ledger.assignments_on(name)}
    for service in sort_services(state, keys & state.snapshot.services.keys()):
        if not is_replaced_when_lost(service):
            continue
        for slot in slots_of(state, service).values():
            if slot.active not in blocked:
                standbys.take_over(state, service, slot)
    if keys:
        placements = repair.plan_repair(state, table.lost, repair.bounded_search).placements
        placements = [
            placement for placement in placements if placement.request.replaces not in blocked
        ]
        for placement in placements:
            assign_placements(state, [placement])
        if placements:
            yield f"{_AS_PLACED}: {counted(len(placements), 'instance')} on hosts that are down"
    placed = pending = 0
    for service in (service for service in changing if not service.held):
        wanted = compute_demand(state, service, slots_of(state, service)).vacancies
        vacancies = [vacancy for vacancy in wanted if not vacancy.lost]
        chosen = dry_run(state, service, vacancies, SlotReasons())
        assign_placements(state, chosen)
        placed, pending = placed + len(chosen), pending + len(vacancies) - len(chosen)
    if placed:
        yield f"{_AS_PLACED}: {counted(placed, 'instance')} not yet placed"
    if pending:
        yield f"not counted: {counted(pending, 'instance')} that cannot be placed even now"
    for key in sorted(key for key, service in state.snapshot.services.items() if service.held):
        yield f"{key} is held, so it would not be repaired until it is released"
    state.step_cache.clear()


def _has_pending_changes(ledger: Ledger, key: str) -> bool:
    """Whether the leader may be about to add or stop instances of the service."""
    service = ledger.service(key)
    if service.state != "running" or service.instances == PER_HOST:
        return service.state == "running"
    occupants = {c.index for c in ledger.assignments_of(key) if c.is_active or c.is_successor}
    return len(occupants) != int(service.instances)
