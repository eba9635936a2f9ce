"""Refuses placements that would harm a pool that requires redundancy.

The guard searches for a loss that leaves more instances without a host after the new placements
than before them. It adds the placements in a trial, uses the bounds to find the losses that are at
risk, and searches each of those for an arrangement. So a pool that already lacks redundancy still
accepts what makes it no worse.
"""

from collections.abc import Collection, Hashable, Sequence

import numpy as np
from msgspec.structs import replace

from serviced_sched.model.assignment import Assignment, primary_claim
from serviced_sched.model.reasons import Reason
from serviced_sched.model.service import Service
from serviced_sched.model.units import counted
from serviced_sched.placement.ledger import Ledger, Trial
from serviced_sched.placement.request import Placement
from serviced_sched.placement.table import Mask, Vector, per_domain
from serviced_sched.planning import standbys
from serviced_sched.planning.redundancy.backtrack import WORK, WorkLimit, arrange
from serviced_sched.planning.redundancy.bounds import at_risk
from serviced_sched.planning.redundancy.greedy import Arrangement
from serviced_sched.planning.redundancy.losses import loss_name, simulate_loss, total_memory
from serviced_sched.planning.redundancy.solved_losses import SolvedLosses
from serviced_sched.planning.state import PlanState

_WORK = 5 * WORK  # All losses share this limit. After it, each gets only the greedy passes.


class _Objections(dict[Hashable, Reason | None]):
    """Caches the answers of `objection_to` that needed a search."""


def count_searches(state: PlanState) -> int:
    """Returns how many questions have needed a search since the last edit."""
    return len(state.edit_cache.get(_Objections))


def objection_to(
    state: PlanState, placements: Sequence[Placement], leaving: Assignment | None = None
) -> Reason | None:
    """Returns why the placements may not all be made, or None. They must be in one pool.

    For a move, `leaving` is the old assignment, and must not be in the ledger.
    """
    pool = state.snapshot.pool(placements[0].request.service.pool)
    if not pool.redundancy:
        return None
    ledger, table = state.ledger, state.ledger.table
    domains = table.domains(pool.redundancy)
    own_code = int(domains.codes[table.row[placements[-1].host]])
    with ledger.trial() as trial:
        trial.lift_restrictions()
        new = _add_with_standbys(ledger, trial, placements, leaving)
        risky = at_risk(state, domains.codes, pool.name, tied=False)
        if not risky:
            return None
        # A refused instance asks again in every step, and usually nothing has changed.
        used = table.used_cpu, table.used_memory, table.instances, table.held_memory, table.emptying
        places = tuple((each.service, each.revision, each.host, each.claims) for each in new)
        answers = state.edit_cache.get(_Objections)
        question = places, leaving, hash(b"".join(v.tobytes() for v in used))
        if question not in answers:
            objection = None
            if found := _find_worse_loss(state, domains.codes, risky, own_code, new, leaving):
                loss = loss_name(pool.redundancy, domains.values[found[0]])
                objection = _refusal(pool.name, placements[-1].host, loss, found[1])
            answers[question] = objection
    return answers[question]


def likelier_half(state: PlanState, service: Service, hosts: Mask) -> Mask:
    """Returns the half of these hosts whose loss would cost the least."""
    table, rows = state.ledger.table, np.flatnonzero(hosts)
    used = table.used_memory if service.memory else table.used_cpu
    costs = [table.instances, used]
    if label := state.snapshot.pool(service.pool).redundancy:
        costs.append(per_domain(table.domains(label), used)[table.domains(label).codes])
    half = np.zeros(len(table), bool)
    half[rows[np.lexsort([cost[rows] for cost in costs])][: (len(rows) + 1) // 2]] = True
    return half


def _find_worse_loss(
    state: PlanState,
    codes: Vector,
    risky: dict[int, list[Assignment]],
    own_code: int,
    new: Collection[Assignment],
    leaving: Assignment | None,
) -> tuple[int, Arrangement] | None:
    """Returns a loss that leaves more instances unplaced with the new assignments than without."""
    ledger, work, solved = state.ledger, WorkLimit(_WORK), SolvedLosses(state)
    sizes = {code: total_memory(ledger, assignments) for code, assignments in risky.items()}
    for code in sorted(risky, key=lambda code: (code != own_code, -sizes[code])):
        gone = codes == code
        if solved.covers(gone, risky[code]):
            continue
        solved.add(after := _arrange_after_loss(state, gone, risky[code], work))
        if not after.unplaced:
            continue
        stayed = [assignment for assignment in risky[code] if assignment not in new]
        stayed += [leaving] if leaving and gone[ledger.table.row[leaving.host]] else []
        with ledger.trial() as trial:
            trial.remove(new)
            trial.add([leaving] if leaving else [])
            before = _arrange_after_loss(state, gone, stayed, work)
        if len(after.unplaced) > len(before.unplaced):
            return code, after
    return None


def _arrange_after_loss(
    state: PlanState, gone: Mask, assignments: list[Assignment], work: WorkLimit
) -> Arrangement:
    with simulate_loss(state, gone, assignments) as displaced:
        return arrange(state.ledger, displaced.requests, WorkLimit(WORK, work))


def _refusal(pool: str, host: str, loss: str, after: Arrangement) -> Reason:
    stuck = counted(len(after.unplaced), "instance")
    verb = "would" if after.is_decided else "might"
    return Reason(
        "no_room",
        f"{host} has room, but pool {pool} requires redundancy, "
        f"and losing {loss} {verb} then leave {stuck} stuck",
    )


def _add_with_standbys(
    ledger: Ledger, trial: Trial, placements: Sequence[Placement], leaving: Assignment | None
) -> Collection[Assignment]:
    """Adds each placement and its future standby to the trial, and returns the assignments."""
    new: dict[Assignment, None] = {}

    def add(assignment: Assignment) -> None:
        trial.add([assignment])
        new[assignment] = None

    for placement in placements:
        request, host, serial = placement.request, placement.host, ledger.temporary_serial()
        service, index = request.service, leaving.index if leaving else serial
        primary = Assignment(service.key, index, host, serial, service.revision)
        if service.standby:
            for other in standbys.find_standby_host(ledger, request, host).hosts:
                held = (*ledger.claims(request, other), primary_claim(host))
                serial = ledger.temporary_serial()
                add(replace(primary, host=other, serial=serial, goal="standby", claims=held))
        claims = ledger.claims(request, host) if placement.claims is None else placement.claims
        add(replace(primary, claims=claims))
    return new
