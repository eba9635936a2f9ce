"""The planner's side of working with a solver.

`contested_services` tells whether a solver might place more instances than the last step did.
`due_requests` lists what the solver may place. `adopt` checks the solver's suggestions against
every rule, and places those that pass.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from serviced_sched.model.action import DEFAULT_TIME_LIMIT, Action, Suggestion
from serviced_sched.model.service import PER_HOST, Service
from serviced_sched.placement import resources
from serviced_sched.placement.feasibility import (
    claims_if_allowed,
    most_room,
    room_under,
    why_unpredictable,
)
from serviced_sched.placement.request import Placement, PlacementRequest
from serviced_sched.planning.fallback_version import version_to_start
from serviced_sched.planning.place import assign_placements, could_fill, vacancy_for
from serviced_sched.planning.rate_limits import DispatchLimiter
from serviced_sched.planning.reconcile import prepare_vacancies
from serviced_sched.planning.redundancy import guard
from serviced_sched.planning.slots import Vacancy, compute_demand, slots_of
from serviced_sched.planning.start_order import Gates, level_rank
from serviced_sched.planning.state import PlanState

_WHY = "chosen by the solver, with the other pending instances"

LEADER_BUDGET = 2.0  # The leader delays placements for this many seconds while the solver runs.
# A repair gets more time than `check` had, so that it can find what `check` found.
REPAIR_BUDGET = DEFAULT_TIME_LIMIT + 2.0
_PAIRS_PER_SECOND = 5_000
_MAX_INSTANCES = 5_000  # A proposal must fit in one commit.


class Adopted(NamedTuple):
    pools: frozenset[str] = frozenset()  # A suggestion was placed in each of these pools.
    # The dispatch limits of these pools left some suggestions for later.
    full: frozenset[str] = frozenset()


def due_requests(
    state: PlanState, services: Sequence[Service], suggested: frozenset[str] = frozenset()
) -> list[PlacementRequest]:
    """Returns a request for each vacancy that may be filled now.

    This places nothing, so it assumes that a start level that is about to start blocks the later
    levels.
    """
    gates, found = Gates(state), list[PlacementRequest]()
    starting: dict[str, int] = {}  # This maps each app to its first level that is about to start.
    for service in services:
        vacancies = prepare_vacancies(state, gates, service)
        if service.app in starting and level_rank(service.start_level) > starting[service.app]:
            continue
        starting_version = version_to_start(state, service)
        found += (_make_request(state, starting_version, vacancy) for vacancy in vacancies)
        has_level = vacancies and service.start_level
        if has_level and (service.key in suggested or could_fill(state, service, vacancies)):
            starting[service.app] = service.start_level
    return found


def adopt(state: PlanState, dispatch: DispatchLimiter, services: Sequence[Service]) -> Adopted:
    """Places the suggestions that pass the rules, and keeps those that are not due yet."""
    proposals, ledger = state.snapshot.proposals, state.ledger
    live = sorted((p for p in proposals.values() if p.expires > state.now), key=lambda p: p.expires)
    offered = {
        _slot_key(ledger.service(each.service), each.index, each.host): each
        for proposal in live
        for each in proposal.suggestions
        if each.host in ledger.table.row
    }
    due = due_requests(state, services, frozenset(key for key, _ in offered)) if offered else []
    sizes = Counter(request.service.key for request in due)
    missed = [each for each in due if slot_key(each) not in offered]
    positions = {key: number for number, key in enumerate(offered)}
    candidates = [
        _Candidate(each, offered.pop(slot_key(each)), positions[slot_key(each)])
        for each in due
        if slot_key(each) in offered
    ]
    passed = _dry_run(state, candidates, sizes)
    if refused_pools := _pools_losing_redundancy(state, [placement for _, placement in passed]):
        candidates = [
            each
            for each in candidates
            if each.request.replaces or each.request.service.pool not in refused_pools
        ]
        passed = _dry_run(state, candidates, sizes)
    if (
        min_priority := _missed_priority(state, missed, [placement for _, placement in passed])
    ) is not None:
        candidates = [each for each in candidates if each.request.service.priority >= min_priority]
        passed = _dry_run(state, candidates, sizes)
    now, later = _split_by_limits(dispatch, [candidate for candidate, _ in passed], sizes)
    assign_placements(
        state,
        (placement for _, placement in (_dry_run(state, now, sizes) if later else passed)),
    )

    vacant = {
        _slot_key(service, vacancy.slot, vacancy.host)
        for service in services
        if offered and service.state == "running"
        for vacancy in compute_demand(state, service, slots_of(state, service)).vacancies
    }
    left = {each.suggestion for each in later} | {offered[key] for key in vacant & offered.keys()}
    for name, proposal in list(proposals.items()):
        rest = tuple(each for each in proposal.suggestions if each in left)
        if rest and proposal.expires > state.now:
            proposals[name] = replace(proposal, suggestions=rest)
        else:
            del proposals[name]
    return Adopted(
        *(frozenset(each.request.service.pool for each in part) for part in (now, later))
    )


def slot_key(request: PlacementRequest) -> tuple[str, int | str | None]:
    """Returns what identifies a request's slot from one step to the next."""
    return _slot_key(request.service, request.index, request.only_host)


def is_tractable(pairs: int, instances: int, seconds: float) -> bool:
    """Returns whether a problem is small enough for the solver.

    `pairs` counts each combination of a service and a host of its pool.
    """
    return pairs <= _PAIRS_PER_SECOND * seconds and instances <= _MAX_INSTANCES


def contested_services(
    state: PlanState, actions: Sequence[Action], unfilled: Sequence[str], refused: Sequence[str]
) -> frozenset[str]:
    """Returns the services that the solver should place together.

    Call it right after the step.
    """
    ledger = state.ledger
    if is_repair_open(state, actions):
        return state.undecided
    starts = {(a.service, a.index, a.host) for a in actions if refused and a.kind == "start"}
    if not starts:
        return frozenset()
    started = Counter(key for key, _, _ in starts)
    refused_services = []
    for service in map(ledger.service, refused):
        if service.run and not service.gang:
            continue  # Its tasks take turns. Asking the solver at every turn would only delay them.
        rivals = (key for key in started if key != service.key)
        if any(ledger.service(key).pool == service.pool for key in rivals):
            vacancies = compute_demand(state, service, slots_of(state, service)).vacancies
            needed = len(vacancies) if service.gang else 1
            if not why_unpredictable(ledger, service) and _totals_fit(state, service, needed):
                refused_services.append((service, vacancies))
    if not refused_services:
        return frozenset()
    assignments = (assignment for key in started for assignment in ledger.assignments_of(key))
    with ledger.trial() as trial:
        trial.remove(
            [each for each in assignments if (each.service, each.index, each.host) in starts]
        )
        pools = {
            s.pool for s, left in refused_services if _had_room(state, s, left, started[s.key])
        }
    involved = [s for s in map(ledger.service, {*started, *unfilled}) if s.pool in pools]
    hosts = Counter(host.pool for host in ledger.table.hosts)
    if not is_tractable(sum(hosts[s.pool] for s in involved), len(starts), LEADER_BUDGET):
        return frozenset()
    # While a start level waits for the solver, the later levels must wait too.
    return frozenset(service.key for service in involved) | {
        key
        for service in involved
        for level, keys in state.levels[service.app].items()
        if level_rank(level) > level_rank(service.start_level)
        for key in keys
    }


def is_repair_open(state: PlanState, actions: Sequence[Action]) -> bool:
    """Returns whether the step began a repair that the solver might still complete."""
    undecided = state.undecided
    return bool(undecided) and any(a.kind == "start" and a.service in undecided for a in actions)


class _Candidate(NamedTuple):
    request: PlacementRequest
    suggestion: Suggestion
    position: int  # This is the suggestion's position in its proposal.


def _slot_key(service: Service, index: int, host: str | None) -> tuple[str, int | str | None]:
    """Identifies a slot. A per-host service uses the host, as its indexes change in each step."""
    return service.key, host if service.instances == PER_HOST else index


def _make_request(state: PlanState, service: Service, vacancy: Vacancy) -> PlacementRequest:
    """Returns a vacancy's request. It drops disposable data that it could never return to."""
    ledger, only = state.ledger, vacancy.host or state.last_host(service, vacancy.slot)
    request = ledger.request(service, vacancy.slot, only, vacancy.lost)
    if service.disposable_data and not vacancy.host and (only or request.disks):
        # Spread and affinity only have to hold at the end, so they rule out no host yet.
        room = room_under(ledger, request, (r for r in ledger.rules if r.applies_during_overlap))
        if not (room[ledger.table.row[only]] if only else room.any()):
            return PlacementRequest(service, index=vacancy.slot, replaces=vacancy.lost)
    return request


def _dry_run(
    state: PlanState, candidates: list[_Candidate], sizes: Counter[str]
) -> list[tuple[_Candidate, Placement]]:
    """Returns the candidates that the rules allow, in an order that the rules allow.

    A gang is left out unless all of its members pass.
    """
    while True:
        passed = _in_allowed_order(state, candidates)
        if len(passed) < len(candidates):
            passed = max(passed, _in_given_order(state, candidates), key=len)
        gangs = Counter(
            placement.request.service.key
            for _, placement in passed
            if placement.request.service.gang
        )
        short = {key for key, number in gangs.items() if number < sizes[key]}
        if not short:
            return passed
        candidates = [each for each in candidates if each.suggestion.service not in short]


def _pools_losing_redundancy(state: PlanState, placements: list[Placement]) -> set[str]:
    """Returns the pools whose required redundancy forbids these placements. Repairs always pass."""
    arrivals: dict[str, list[Placement]] = defaultdict(list)
    with state.ledger.trial() as trial:
        for placement in placements:
            if placement.request.replaces:
                trial.place_all([placement])
            else:
                arrivals[placement.request.service.pool].append(placement)
        return {pool for pool, in_pool in arrivals.items() if guard.objection_to(state, in_pool)}


def _missed_priority(
    state: PlanState, missed: list[PlacementRequest], placements: list[Placement]
) -> int | None:
    """Returns the highest priority that the proposal missed and must leave room for.

    Such a service became pending after the proposal was made.
    """
    vacancies: dict[str, list[Vacancy]] = defaultdict(list)
    for each in missed:
        vacancies[each.service.key].append(vacancy_for(state, each))
    lower = sorted(placements, key=lambda placement: placement.request.service.priority)
    with state.ledger.trial() as trial:
        for service in sorted(map(state.ledger.service, vacancies), key=lambda s: -s.priority):
            while lower and lower[-1].request.service.priority >= service.priority:
                trial.place_all([lower.pop()])
            if lower and could_fill(state, service, vacancies[service.key]):
                return service.priority
    return None


def _in_allowed_order(
    state: PlanState, candidates: list[_Candidate]
) -> list[tuple[_Candidate, Placement]]:
    """Returns the candidates that pass, trying them in rounds.

    Spread and affinity may refuse a candidate now, and allow it after others are placed.
    """
    ledger, passed = state.ledger, list[tuple[_Candidate, Placement]]()

    def sort_key(each: _Candidate) -> tuple[bool, bool]:
        """Sorts services that depend on usage first, and those that need no room last."""
        return each.request.service.oversubscribe, not why_unpredictable(
            ledger, each.request.service
        )

    queues: dict[tuple[str, str], deque[_Candidate]] = defaultdict(deque)
    for each in sorted(candidates, key=sort_key):
        if each.request.only_host in (None, each.suggestion.host):
            queues[each.suggestion.service, each.suggestion.host].append(each)
    with ledger.trial() as trial:
        before = -1
        while before < len(passed):
            before = len(passed)
            for (_, host), queue in queues.items():
                while queue:
                    request, suggestion, _ = queue[0]
                    claims = claims_if_allowed(ledger, request, host, suggestion.claims)
                    if claims is None:
                        break
                    trial.place(request, host, claims)
                    passed.append((queue.popleft(), Placement(request, host, claims, _WHY)))
    return passed


def _in_given_order(
    state: PlanState, candidates: list[_Candidate]
) -> list[tuple[_Candidate, Placement]]:
    """Returns the candidates that pass in the order of their proposal.

    The search that made the proposal may have found the only order that the rules allow.
    """
    passed = []
    with state.ledger.trial() as trial:
        for each in sorted(candidates, key=lambda each: each.position):
            request, host = each.request, each.suggestion.host
            claims = claims_if_allowed(state.ledger, request, host, each.suggestion.claims)
            if claims is not None and request.only_host in (None, host):
                trial.place(request, host, claims)
                passed.append((each, Placement(request, host, claims, _WHY)))
    return passed


def _split_by_limits(
    dispatch: DispatchLimiter, candidates: list[_Candidate], sizes: Counter[str]
) -> tuple[list[_Candidate], list[_Candidate]]:
    """Splits the candidates into those for this cycle and those for later.

    A whole gang counts against the limits at its first member.
    """
    now, later, gangs, full = list[_Candidate](), list[_Candidate](), set(), set()
    for each in candidates:
        service = each.request.service
        if service.key not in gangs:
            size = sizes[service.key] if service.gang else 1
            if service.pool in full or dispatch.allowance(service, size) < size:
                dispatch.record_turn(service, 0, 0, {}, size)
                full.add(service.pool)
                later.append(each)
                continue
            dispatch.record_turn(service, size, size, {}, 0)
            if service.gang:
                gangs.add(service.key)
        now.append(each)
    return now, later


def _totals_fit(state: PlanState, service: Service, count: int) -> bool:
    """Returns whether the pool's free resources and devices add up to `count` instances."""
    ledger, table = state.ledger, state.ledger.table
    hosts = table.is_open & table.in_pool(service.pool)
    if not ledger.named_resources.totals_fit(service, hosts, count):
        return False
    return resources.totals_fit(table, hosts, count * resources.size(service)) and all(
        np.maximum(ledger.devices.of_kind(wanted.kind).free[hosts], 0).sum()
        >= count * wanted.count * wanted.share
        for wanted in service.task.devices
    )


def _had_room(state: PlanState, service: Service, left: list[Vacancy], placed: int) -> bool:
    """Returns whether a service's vacancies had room before the step placed anything."""
    # The step's disks are already recorded and a trial cannot remove them, so ignore disks.
    unsized = tuple(volume for volume in service.task.volumes if not volume.size)
    diskless = replace(service, task=replace(service.task, volumes=unsized))
    room = most_room(state.ledger, PlacementRequest(diskless))
    if not any(not each.host or room[state.ledger.table.row[each.host]] for each in left):
        return False
    return int(room.sum()) >= placed + (len(left) if service.gang else 1)
