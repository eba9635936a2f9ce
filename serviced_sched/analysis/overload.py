"""Finds the losses after which the other hosts would be too full, if estimates counted.

The leader repairs such a loss, because an estimate refuses no host. So `check` only warns of it.
"""

from collections.abc import Container
from typing import NamedTuple

from msgspec.structs import replace

from serviced_sched.model.host import NO_SIZE
from serviced_sched.planning.redundancy.bounds import at_risk
from serviced_sched.planning.redundancy.greedy import arrange_greedily
from serviced_sched.planning.redundancy.losses import simulate_loss
from serviced_sched.planning.redundancy.solved_losses import SolvedLosses
from serviced_sched.planning.state import PlanState

_MAX_OVERLOADS = 20  # The search ends here, since each further loss would cost a placement.


class Overload(NamedTuple):
    lose: str
    instances: int  # how many found no room


def find_overloads(state: PlanState, label: str, failed: Container[str]) -> list[Overload]:
    """Turns the estimates in `state` into reservations, and tries each loss greedily.

    It skips the losses that have failed already.
    """
    if not state.ledger.estimated_services:
        return []
    _reserve_estimates(state)
    domains, solved, found = state.ledger.table.domains(label), SolvedLosses(state), []
    for code, assignments in at_risk(state, domains.codes).items():
        name, gone = str(domains.values[code]), domains.codes == code
        if name in failed or solved.covers(gone, assignments):
            continue
        with simulate_loss(state, gone, assignments) as (requests, _):
            solved.add(best := arrange_greedily(state.ledger, requests))
        if best.unplaced:
            found.append(Overload(name, len(best.unplaced)))
        if len(found) == _MAX_OVERLOADS:
            break
    return sorted(found)


def _reserve_estimates(state: PlanState) -> None:
    ledger, pools = state.ledger, state.snapshot.pools
    # A pool's largest size limits what may be reserved, and not what may be used.
    pools.update({name: replace(pool, max_size=NO_SIZE) for name, pool in pools.items()})
    for service in [ledger.service(key) for key in ledger.estimated_services]:
        size = ledger.expected_size(service)
        reserving = replace(service, cpu=size.cpu, memory=size.memory, oversubscribe=False)
        state.set_service(service.key, reserving)
