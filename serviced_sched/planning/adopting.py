"""Taking up solvers' proposals: each suggestion is checked against every rule, then placed."""

from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import astuple, replace

from serviced_sched.model.action import Suggestion
from serviced_sched.model.service import PER_HOST, Service
from serviced_sched.placement.admission import admitted, most_room, why_kept
from serviced_sched.planning.dispatch import Dispatch
from serviced_sched.planning.filling import Pick, could_fill, occupy
from serviced_sched.planning.gates import Gates, level_rank
from serviced_sched.planning.reconciling import prepare
from serviced_sched.planning.redundancy import guard
from serviced_sched.planning.rolled_out import version_to_start
from serviced_sched.planning.slots import Vacancy, demand, slots_of
from serviced_sched.planning.working import WorkingState

_WHY = "chosen by the solver, with the other pending instances"


class Opening(NamedTuple):
    """A vacancy whose turn has come."""

    service: Service  # as it asks for this slot
    vacancy: Vacancy
    only: str | None

    @property
    def key(self) -> tuple[str, int | str | None]:
        return _key(self.service, self.vacancy.slot, self.vacancy.host)


class Adopted(NamedTuple):
    pools: frozenset[str] = frozenset()  # in which a suggestion was placed
    full: frozenset[str] = frozenset()  # pools whose dispatch limits have left some for later


class _Candidate(NamedTuple):
    opening: Opening
    suggestion: Suggestion
    position: int  # in its proposal


def openings(
    state: WorkingState, services: Sequence[Service], suggested: frozenset[str] = frozenset()
) -> list[Opening]:
    """Nothing is placed, so a level that is about to start is taken to hold up the later ones."""
    gates, found = Gates(state), list[Opening]()
    starting: dict[str, int] = {}  # each app's earliest such level
    for service in services:
        vacancies = prepare(state, gates, service)
        if service.app in starting and level_rank(service.start_level) > starting[service.app]:
            continue
        starting_version = version_to_start(state, service)
        found += (_opening(state, starting_version, vacancy) for vacancy in vacancies)
        levelled = vacancies and service.start_level
        if levelled and (service.key in suggested or could_fill(state, service, vacancies)):
            starting[service.app] = service.start_level
    return found


def adopt(state: WorkingState, dispatch: Dispatch, services: Sequence[Service]) -> Adopted:
    """Leaves the suggestions whose turn is yet to come."""
    proposals, ledger = state.snapshot.proposals, state.ledger
    live = sorted((p for p in proposals.values() if p.expires > state.now), key=lambda p: p.expires)
    offered = {
        _key(ledger.service(each.service), each.index, each.host): each
        for proposal in live
        for each in proposal.suggestions
        if each.host in ledger.table.row
    }
    due = openings(state, services, frozenset(key for key, _ in offered)) if offered else []
    sizes = Counter(opening.service.key for opening in due)
    passed_over = [each for each in due if each.key not in offered]
    positions = {key: number for number, key in enumerate(offered)}
    candidates = [
        _Candidate(each, offered.pop(each.key), positions[each.key])
        for each in due
        if each.key in offered
    ]
    rehearsed = _rehearse(state, candidates, sizes)
    if barred := _endangered(state, [pick for _, pick in rehearsed]):
        candidates = [
            each
            for each in candidates
            if each.opening.vacancy.lost or each.opening.service.pool not in barred
        ]
        rehearsed = _rehearse(state, candidates, sizes)
    if (floor := _outranking(state, passed_over, [pick for _, pick in rehearsed])) is not None:
        candidates = [each for each in candidates if each.opening.service.priority >= floor]
        rehearsed = _rehearse(state, candidates, sizes)
    now, later = _within_limits(dispatch, [candidate for candidate, _ in rehearsed], sizes)
    occupy(state, (pick for _, pick in (_rehearse(state, now, sizes) if later else rehearsed)))

    vacant = {
        _key(service, vacancy.slot, vacancy.host)
        for service in services
        if offered and service.state == "running"
        for vacancy in demand(state, service, slots_of(state, service)).vacancies
    }
    left = {each.suggestion for each in later} | {offered[key] for key in vacant & offered.keys()}
    for name, proposal in list(proposals.items()):
        rest = tuple(each for each in proposal.suggestions if each in left)
        if rest and proposal.expires > state.now:
            proposals[name] = replace(proposal, suggestions=rest)
        else:
            del proposals[name]
    return Adopted(
        *(frozenset(each.opening.service.pool for each in part) for part in (now, later))
    )


def _key(service: Service, index: int, host: str | None) -> tuple[str, int | str | None]:
    """A per-host service numbers its vacancies afresh in each step."""
    return service.key, host if service.instances == PER_HOST else index


def _opening(state: WorkingState, service: Service, vacancy: Vacancy) -> Opening:
    asking = state.ledger.for_slot(service, vacancy.slot)
    only = vacancy.host or state.last_host(service, vacancy.slot)
    if service.disposable_data and not vacancy.host and (only or asking.disks):
        room = most_room(state.ledger, asking)
        if not (room[state.ledger.table.row[only]] if only else room.any()):
            return Opening(service, vacancy, None)
    return Opening(asking, vacancy, only)


def _rehearse(
    state: WorkingState, candidates: list[_Candidate], sizes: Counter[str]
) -> list[tuple[_Candidate, Pick]]:
    """Those that the rules allow, in an order that they allow, less any gang that falls short."""
    while True:
        passed = _in_allowed_order(state, candidates)
        if len(passed) < len(candidates):
            passed = max(passed, _in_given_order(state, candidates), key=len)
        gangs = Counter(pick.service.key for _, pick in passed if pick.service.gang)
        short = {key for key, number in gangs.items() if number < sizes[key]}
        if not short:
            return passed
        candidates = [each for each in candidates if each.suggestion.service not in short]


def _endangered(state: WorkingState, picks: list[Pick]) -> set[str]:
    """The pools whose required redundancy is against these, repairs apart."""
    arrivals: dict[str, list[guard.Arrival]] = defaultdict(list)
    with state.ledger.trial() as place:
        for service, vacancy, host, _, claims in map(astuple, picks):
            if vacancy.lost:
                place(service, host, claims)
            else:
                arrivals[service.pool].append(guard.Arrival(service, host, claims))
        return {pool for pool, own in arrivals.items() if guard.objection_to(state, own)}


def _outranking(state: WorkingState, passed_over: list[Opening], picks: list[Pick]) -> int | None:
    """The highest priority that came after the proposal, and whose room it must not take."""
    vacancies: dict[str, list[Vacancy]] = defaultdict(list)
    for each in passed_over:
        vacancies[each.service.key].append(each.vacancy)
    lower = sorted(picks, key=lambda pick: pick.service.priority)
    with state.ledger.trial() as place:
        for service in sorted(map(state.ledger.service, vacancies), key=lambda s: -s.priority):
            while lower and lower[-1].service.priority >= service.priority:
                pick = lower.pop()
                place(pick.service, pick.host, pick.claims)
            if lower and could_fill(state, service, vacancies[service.key]):
                return service.priority
    return None


def _in_allowed_order(
    state: WorkingState, candidates: list[_Candidate]
) -> list[tuple[_Candidate, Pick]]:
    """Spread and affinity may refuse now what they allow after others, so it goes in rounds."""
    ledger, passed = state.ledger, list[tuple[_Candidate, Pick]]()

    def turn(each: _Candidate) -> tuple[bool, bool]:
        """What depends on usage goes first, and what needs no room goes last."""
        return each.opening.service.oversubscribe, not why_kept(ledger, each.opening.service)

    queues: dict[tuple[str, str], deque[_Candidate]] = defaultdict(deque)
    for each in sorted(candidates, key=turn):
        if each.opening.only in (None, each.suggestion.host):
            queues[each.suggestion.service, each.suggestion.host].append(each)
    with ledger.trial() as place:
        before = -1
        while before < len(passed):
            before = len(passed)
            for (_, host), queue in queues.items():
                while queue:
                    (service, vacancy, only), suggestion, _ = queue[0]
                    claims = admitted(ledger, service, host, suggestion.claims, tied=bool(only))
                    if claims is None:
                        break
                    place(service, host, claims)
                    passed.append((queue.popleft(), Pick(service, vacancy, host, _WHY, claims)))
    return passed


def _in_given_order(
    state: WorkingState, candidates: list[_Candidate]
) -> list[tuple[_Candidate, Pick]]:
    """A search through the rules may have found the one order that they allow."""
    passed = []
    with state.ledger.trial() as place:
        for each in sorted(candidates, key=lambda each: each.position):
            (service, vacancy, only), host = each.opening, each.suggestion.host
            claims = admitted(state.ledger, service, host, each.suggestion.claims, tied=bool(only))
            if claims is not None and only in (None, host):
                place(service, host, claims)
                passed.append((each, Pick(service, vacancy, host, _WHY, claims)))
    return passed


def _within_limits(
    dispatch: Dispatch, candidates: list[_Candidate], sizes: Counter[str]
) -> tuple[list[_Candidate], list[_Candidate]]:
    """Those for this cycle, and the rest. A gang is counted whole, at its first member."""
    now, later, gangs, full = list[_Candidate](), list[_Candidate](), set(), set()
    for each in candidates:
        service = each.opening.service
        if service.key not in gangs:
            size = sizes[service.key] if service.gang else 1
            if service.pool in full or dispatch.allowance(service, size) < size:
                dispatch.spent(service, 0, 0, {}, size)
                full.add(service.pool)
                later.append(each)
                continue
            dispatch.spent(service, size, size, {}, 0)
            if service.gang:
                gangs.add(service.key)
        now.append(each)
    return now, later
