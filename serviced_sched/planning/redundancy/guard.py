"""A pool that requires redundancy refuses what would lose it, or make its lack worse."""

from collections.abc import Collection, Hashable, Sequence

import numpy as np
from msgspec.structs import replace

from serviced_sched.model.assignment import Assignment, primary_claim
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

_WORK = 5 * WORK  # for all losses together; after that, each has only the greedy passes


class _Objections(dict[Hashable, str]):
    """The answers of `objection_to` that took a search, by question."""


def count_searches(state: PlanState) -> int:
    """Returns how many questions have needed a search since the last edit."""
    return len(state.edit_cache.get(_Objections))


def objection_to(
    state: PlanState, arrivals: Sequence[Placement], leaving: Assignment | None = None
) -> str:
    """Why they may not all be placed. They are of one pool.

    For a move, `leaving` is out of the ledger.
    """
    pool = state.snapshot.pool(arrivals[0].request.service.pool)
    if not pool.redundancy:
        return ""
    ledger, table = state.ledger, state.ledger.table
    domains = table.domains(pool.redundancy)
    own = int(domains.codes[table.row[arrivals[-1].host]])
    with ledger.trial() as trial:
        trial.lift_restrictions()
        new = _add_with_standbys(ledger, trial, arrivals, leaving)
        unsure = at_risk(state, domains.codes, pool.name, tied=False)
        if not unsure:
            return ""
        # One that is refused asks again at every step, mostly with nothing changed.
        used = table.used_cpu, table.used_memory, table.instances, table.held_memory, table.emptying
        places = tuple((each.service, each.revision, each.host, each.claims) for each in new)
        answers = state.edit_cache.get(_Objections)
        question = places, leaving, hash(b"".join(v.tobytes() for v in used))
        if question not in answers:
            found = _first_worse(state, domains.codes, unsure, own, new, leaving)
            loss = loss_name(pool.redundancy, domains.values[found[0]]) if found else ""
            host = arrivals[-1].host
            answers[question] = _refusal(pool.name, host, loss, found[1]) if found else ""
    return answers[question]


def likelier_half(state: PlanState, service: Service, hosts: Mask) -> Mask:
    """Of these hosts, those whose loss would cost the least."""
    table, rows = state.ledger.table, np.flatnonzero(hosts)
    used = table.used_memory if service.memory else table.used_cpu
    costs = [table.instances, used]
    if label := state.snapshot.pool(service.pool).redundancy:
        costs.append(per_domain(table.domains(label), used)[table.domains(label).codes])
    half = np.zeros(len(table), bool)
    half[rows[np.lexsort([cost[rows] for cost in costs])][: (len(rows) + 1) // 2]] = True
    return half


def _first_worse(
    state: PlanState,
    codes: Vector,
    unsure: dict[int, list[Assignment]],
    own: int,
    new: Collection[Assignment],
    leaving: Assignment | None,
) -> tuple[int, Arrangement] | None:
    """A loss that would strand more than it does without the new copies."""
    ledger, work, precedents = state.ledger, WorkLimit(_WORK), SolvedLosses(state)
    sizes = {code: total_memory(ledger, assignments) for code, assignments in unsure.items()}
    for code in sorted(unsure, key=lambda code: (code != own, -sizes[code])):
        gone = codes == code
        if precedents.covers(gone, unsure[code]):
            continue
        precedents.add(after := _outcome(state, gone, unsure[code], work))
        if not after.unplaced:
            continue
        stayed = [assignment for assignment in unsure[code] if assignment not in new]
        stayed += [leaving] if leaving and gone[ledger.table.row[leaving.host]] else []
        with ledger.trial() as trial:
            trial.remove(new)
            trial.add([leaving] if leaving else [])
            before = _outcome(state, gone, stayed, work)
        if len(after.unplaced) > len(before.unplaced):
            return code, after
    return None


def _outcome(
    state: PlanState, gone: Mask, assignments: list[Assignment], work: WorkLimit
) -> Arrangement:
    with simulate_loss(state, gone, assignments) as displaced:
        return arrange(state.ledger, displaced.requests, WorkLimit(WORK, work))


def _refusal(pool: str, host: str, loss: str, after: Arrangement) -> str:
    stuck = counted(len(after.unplaced), "instance")
    verb = "would" if after.is_decided else "might"
    return (
        f"{host} has room, but pool {pool} requires redundancy, "
        f"and losing {loss} {verb} then leave {stuck} stuck"
    )


def _add_with_standbys(
    ledger: Ledger, trial: Trial, arrivals: Sequence[Placement], leaving: Assignment | None
) -> Collection[Assignment]:
    """Adds each to the trial, with the standby that it would be given, and returns them all."""
    new: dict[Assignment, None] = {}

    def add(assignment: Assignment) -> None:
        trial.add([assignment])
        new[assignment] = None

    for arrival in arrivals:
        request, host, serial = arrival.request, arrival.host, ledger.temporary_serial()
        service, index = request.service, leaving.index if leaving else serial
        primary = Assignment(service.key, index, host, serial, service.revision)
        if service.standby:
            for other in standbys.find_standby_host(ledger, request, host).hosts:
                held = (*ledger.claims(request, other), primary_claim(host))
                serial = ledger.temporary_serial()
                add(replace(primary, host=other, serial=serial, goal="standby", claims=held))
        claims = ledger.claims(request, host) if arrival.claims is None else arrival.claims
        add(replace(primary, claims=claims))
    return new
