"""Whether a step's placements have stranded instances that another arrangement might hold."""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from serviced_sched.model.action import Action, Waiting
from serviced_sched.model.proposal import DEFAULT_TIME_LIMIT
from serviced_sched.model.service import Service
from serviced_sched.placement.admission import most_room, why_kept
from serviced_sched.placement.exact.solving import is_tractable
from serviced_sched.placement.rules.storage import StorageRule
from serviced_sched.planning.dispatch import NEXT_CYCLE
from serviced_sched.planning.gates import level_rank
from serviced_sched.planning.slots import Vacancy, demand, slots_of
from serviced_sched.planning.working import WorkingState

LEADER_BUDGET = 2.0  # seconds for which the leader holds placements back for the solver
REPAIR_BUDGET = DEFAULT_TIME_LIMIT + 2.0  # as long as `check` had to make its promise, and more


def contested(
    state: WorkingState, actions: Sequence[Action], unfilled: Mapping[str, Sequence[Waiting]]
) -> frozenset[str]:
    """The services whose placements are worth deciding together. Ask just after the step."""
    ledger = state.ledger
    if is_repair_open(state, actions):
        return state.undecided
    refused = [key for key in unfilled if any(w.reason != NEXT_CYCLE for w in unfilled[key])]
    starts = {(a.service, a.index, a.host) for a in actions if refused and a.kind == "start"}
    started = Counter(key for key, _, _ in starts)
    suspects = []
    for service in map(ledger.service, refused if starts else ()):
        rivals = (key for key in started if key != service.key)
        if any(ledger.service(key).pool == service.pool for key in rivals):
            vacancies = demand(state, service, slots_of(state, service)).vacancies
            needed = len(vacancies) if service.gang else 1
            if not why_kept(ledger, service) and _totals_hold(state, service, needed):
                suspects.append((service, vacancies))
    if not suspects:
        return frozenset()
    copies = (copy for key in started for copy in ledger.copies_of(key))
    with ledger.without([c for c in copies if (c.service, c.index, c.host) in starts]):
        pools = {s.pool for s, left in suspects if _had_room(state, s, left, started[s.key])}
    involved = [s for s in map(ledger.service, {*started, *unfilled}) if s.pool in pools]
    hosts = Counter(host.pool for host in ledger.table.hosts)
    if not is_tractable(sum(hosts[s.pool] for s in involved), len(starts), LEADER_BUDGET):
        return frozenset()
    # While a level is held back, the later ones must not overtake it.
    return frozenset(service.key for service in involved) | {
        key
        for service in involved
        for level, keys in state.levels[service.app].items()
        if level_rank(level) > level_rank(service.start_level)
        for key in keys
    }


def is_repair_open(state: WorkingState, actions: Sequence[Action]) -> bool:
    """Whether the step began a repair that the solver might yet complete."""
    undecided = state.undecided
    return bool(undecided) and any(a.kind == "start" and a.service in undecided for a in actions)


def _totals_hold(state: WorkingState, service: Service, count: int) -> bool:
    ledger, table = state.ledger, state.ledger.table
    hosts = table.is_open & table.in_pool(service.pool)
    amounts = [
        (table.free_cpu[hosts], service.cpu),
        (table.free_memory[hosts], service.memory),
        *(
            (ledger.cards.of_kind(request.kind).free[hosts], request.count * request.share)
            for request in service.task.devices
        ),
    ]
    return all(np.maximum(free, 0).sum() >= count * size for free, size in amounts)


def _had_room(state: WorkingState, service: Service, left: list[Vacancy], placed: int) -> bool:
    # The step's disks are on record by now, so they cannot be thought away.
    room = most_room(state.ledger, service, ignoring=(StorageRule,))
    if not any(not each.host or room[state.ledger.table.row[each.host]] for each in left):
        return False
    return int(room.sum()) >= placed + (len(left) if service.gang else 1)
