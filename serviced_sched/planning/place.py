"""Finds hosts for vacant slots, and assigns the slots to them.

If the first members of a gang leave no room for the rest, a small search tries other arrangements.
"""

from collections.abc import Generator, Iterable, Iterator, Sequence
from itertools import groupby, repeat
from operator import attrgetter

import numpy as np
from msgspec.structs import replace

from serviced_sched.model.action import Action
from serviced_sched.model.assignment import Assignment
from serviced_sched.model.reasons import Reason
from serviced_sched.model.service import PER_HOST, Service
from serviced_sched.model.units import format_list
from serviced_sched.placement.ledger import Ledger
from serviced_sched.placement.pending_reasons import describe_data_host
from serviced_sched.placement.request import NO_DISKS, Placement, PlacementRequest
from serviced_sched.placement.rules.interface import Rule
from serviced_sched.placement.select import Choice, choose, why_unplaced
from serviced_sched.planning import standbys
from serviced_sched.planning.rate_limits import NEXT_CYCLE, DispatchLimiter, why_not_start
from serviced_sched.planning.redundancy import guard
from serviced_sched.planning.slots import Slot, SlotReasons, Vacancy, has_completed
from serviced_sched.planning.state import PlanState

# A gang that does not fit is tried again at every step, so the search has to stay small.
_MAX_GANG_MEMBERS = 16
_MAX_GANG_TRIES = 200

_WHY_ARRANGED = "it leaves room for the rest of its gang"

_MemberHost = tuple[int, str]  # a member's position, and its host

_FEW_HOSTS = 32  # of so many, each is tried
_MAX_OBJECTIONS = 4  # among more, before each further one rules out the less likely half


def fill_vacancies(
    state: PlanState,
    dispatch: DispatchLimiter,
    service: Service,
    vacancies: Sequence[Vacancy],
    reasons: SlotReasons,
    *,
    together: bool = False,
) -> None:
    """With `together`, the new copies are held for a joint start."""
    if not vacancies:
        return
    sitting_out = {} if together else dispatch.skipped_slots(service)
    why_not = {v.slot: sitting_out[v.slot] for v in vacancies if v.slot in sitting_out}
    if service.gang and why_not:
        why_not = dict.fromkeys((v.slot for v in vacancies), min(why_not.values(), key=str))
    untried = [vacancy for vacancy in vacancies if vacancy.slot not in why_not]
    allowed = len(untried) if together else dispatch.allowance(service, len(untried))
    if allowed < len(untried):
        untried.sort(key=lambda v: (not _is_tied(state, service, v), not v.lost))
    due, later, refusals = untried[:allowed], untried[allowed:], SlotReasons()
    for placements in (
        [dry_run(state, service, due, refusals)]
        if service.gang
        else _find_placements(state, service, due, refusals)
    ):
        assign_placements(state, placements, together=together)
    refused = refusals.by_slot()
    placed = allowed - len(refused)
    if due and due[-1].slot in refused and not _is_tied(state, service, due[-1]):
        # The rest would ask for just the same.
        refused |= dict.fromkeys((vacancy.slot for vacancy in later), refused[due[-1].slot])
        later = []
    dispatch.record_turn(service, allowed, placed, refused, len(later))
    for index, why in sorted((why_not | refused).items()):
        reasons.add(why, [index])
    reasons.add(NEXT_CYCLE, (vacancy.slot for vacancy in later))


def dry_run(
    state: PlanState, service: Service, vacancies: Sequence[Vacancy], reasons: SlotReasons
) -> list[Placement]:
    """Those that would be placed. Of a gang that is all or none, and then `reasons` says why."""
    ledger, refused, placements = state.ledger, SlotReasons(), []
    with ledger.trial() as trial:
        for batch in _find_placements(state, service, vacancies, refused):
            trial.place_all(batch)
            placements += batch
    if not service.gang or len(placements) == len(vacancies):
        return placements
    members = [request_for(state, service, vacancy) for vacancy in vacancies]
    hosts = _arrange_gang(ledger, service, members) if placements else []
    arranged = [Placement(members[n], host, why=_WHY_ARRANGED) for n, host in hosts]
    new = [each for each in arranged if not each.request.replaces]
    if arranged and not (new and guard.objection_to(state, new)):
        return arranged
    reason = refused.distinct()[0]
    if placements:
        reason = reason.with_prefix(
            f"only {len(placements)} of its gang of {len(vacancies)} would fit: "
        )
    reasons.add(reason, (vacancy.slot for vacancy in vacancies))
    return []


def request_for(state: PlanState, service: Service, vacancy: Vacancy) -> PlacementRequest:
    return state.ledger.request(service, vacancy.slot, vacancy.host, vacancy.lost)


def vacancy_for(state: PlanState, request: PlacementRequest) -> Vacancy:
    """Returns the vacancy of a request's slot. Disposable data does not tie a slot to its host."""
    service, index = request.service, request.index
    host = request.only_host if service.instances == PER_HOST else state.tied_host(service, index)
    return Vacancy(index, host, request.replaces)


def could_fill(state: PlanState, service: Service, vacancies: Iterable[Vacancy]) -> bool:
    return bool(dry_run(state, service, [v for v in vacancies if not v.behind], SlotReasons()))


def assign_placements(
    state: PlanState, placements: Iterable[Placement], *, together: bool = False
) -> None:
    is_paced = any(pool.starting_per_host for pool in state.snapshot.pools.values())
    for service, same in groupby(placements, attrgetter("request.service")):
        run = list(same)
        # In these cases one's copy depends on those before it.
        one_by_one = is_paced or service.standby or state.ledger.may_claim(service)
        for batch in ([each] for each in run) if one_by_one else [run]:
            _start(state, service, batch, together)


def find_hosts(
    state: PlanState,
    request: PlacementRequest,
    count: int,
    *,
    guarded: bool = False,
    leaving: Assignment | None = None,
) -> Choice:
    """`guarded` is for all but repairs. It keeps required redundancy, and room for a standby."""
    ledger, service, only = state.ledger, request.service, request.only_host
    if guarded and (service.standby or state.snapshot.pool(service.pool).redundancy):
        return _vetted(state, request, count, leaving)
    if only and service.instances == PER_HOST:  # there is nothing for a strategy to choose
        has_room = ledger.room(request)[ledger.table.row[only]]
        return Choice([only], "", ["one per host"]) if has_room else Choice([])
    choice = choose(ledger, request, count)
    if only or service.host:
        return choice._replace(
            reasons=["its data is there" if only else "pinned"] * len(choice.hosts)
        )
    for rule in ledger.rules_with(Rule.why_chosen):
        if by_host := rule.why_chosen(service, choice.hosts):
            pairs = zip(map(by_host.get, choice.hosts), choice.reasons, strict=True)
            choice = choice._replace(reasons=["; ".join(filter(None, pair)) for pair in pairs])
    return choice


def why_no_host(state: PlanState, request: PlacementRequest, choice: Choice) -> Reason:
    text, service, only = (
        why_unplaced(state.ledger, request, choice),
        request.service,
        request.only_host,
    )
    if only and service.instances != PER_HOST:
        text = describe_data_host(only, text)
    has_strategy_failed = choice.failure and not isinstance(choice, _Vetoed)
    return Reason("strategy_failed" if has_strategy_failed else "no_room", text)


def left_data_warning(state: PlanState, service: Service, index: int, host: str) -> str:
    """A warning for an instance that is to start away from its data; otherwise empty."""
    if not (left := state.ledger.volumes.left_behind(service, index, host)):
        return ""
    names = format_list([str(stored.record.id) for stored in left])
    return f"leaves the data of {names} behind on {left[0].host}, and starts without it"


class _GangSearch:
    def __init__(self, ledger: Ledger, members: Sequence[PlacementRequest]) -> None:
        self._ledger, self._members = ledger, members
        asked = [(member.disks, member.quota_slot, member.only_host) for member in members]
        self._kinds = list(map(asked.index, asked))  # members that ask the same are one kind
        self._seen: set[tuple[_MemberHost, ...]] = set()
        self._tries = 0

    def extend(self, chosen: list[_MemberHost]) -> list[_MemberHost] | None:
        if len(chosen) == len(self._members):
            return chosen
        placed = {position for position, _ in chosen}
        waiting = (p for p in reversed(range(len(self._members))) if p not in placed)
        for position in sorted({self._kinds[p]: p for p in waiting}.values()):
            for host in self._hosts(chosen, position):
                with self._ledger.trial() as trial:
                    trial.place(self._members[position], host)
                    if found := self.extend([*chosen, (position, host)]):
                        return found
        return None

    def _hosts(self, chosen: list[_MemberHost], position: int) -> Iterator[str]:
        ledger, request = self._ledger, self._members[position]
        table, room, only = ledger.table, ledger.room(request), request.only_host
        if only is None and (room * ~table.burst).any() and table.burst.any():
            first = choose(ledger, request, 1).hosts
            if not (first and table.burst[table.row[first[0]]]):
                room = room * ~table.burst
        for row in [table.row[only]] if only else np.flatnonzero(room).tolist():
            host = table.names[row]
            state = tuple(sorted((self._kinds[p], h) for p, h in [*chosen, (position, host)]))
            if self._tries >= _MAX_GANG_TRIES:
                return
            if room[row] and state not in self._seen:
                self._tries += 1
                if choose(ledger, request.on_host(host), 1).hosts:
                    self._seen.add(state)
                    yield host


class _Vetoed(Choice):
    """A choice whose `failure` comes from the need for redundancy or a standby."""


def _arrange_gang(
    ledger: Ledger, service: Service, members: Sequence[PlacementRequest]
) -> list[_MemberHost]:
    """In the order in which to place them; empty if no way was found."""
    steady = [rule for rule in ledger.rules if rule.is_steady(service)]
    if len(members) > _MAX_GANG_MEMBERS or len(steady) == len(ledger.rules):
        return []  # under steady rules alone, no choice takes more room than another
    if ledger.room(PlacementRequest(service), steady).sum() < len(members):
        return []
    return _GangSearch(ledger, members).extend([]) or []


def _vetted(
    state: PlanState, request: PlacementRequest, count: int, leaving: Assignment | None
) -> Choice:
    """These tests are too dear to put to every host, so they are put to the winners.

    That is done for many at once while they pass, and for one at a time when they do not.
    """
    ledger, service, hosts, reasons = state.ledger, request.service, list[str](), list[str]()
    allowed, objections = np.ones(len(ledger.table), bool), list[Reason]()
    size, is_stale, is_large = count, False, False
    with ledger.trial() as trial:
        while len(hosts) < count:
            with ledger.trial() as limited:
                limited.restrict(allowed)
                wanted = 1 if service.standby else min(size, count - len(hosts))
                choice = find_hosts(state, request, wanted)
            if not choice.hosts and is_stale:  # what barred an earlier instance may not bar this
                allowed[:], objections, is_stale = True, [], False
            elif not choice.hosts:
                if objections and not choice.failure:
                    return _Vetoed(hosts, objections[0].text, reasons)
                return Choice(hosts, choice.failure, reasons)
            elif not (why := _objection(state, request, choice.hosts, leaving)):
                for host in choice.hosts:
                    trial.place(request, host)
                hosts, reasons = hosts + choice.hosts, [*reasons, *choice.reasons]
                size, objections, is_stale = size * 2, [], not allowed.all()
            elif len(choice.hosts) > 1:
                size = len(choice.hosts) // 2
            else:
                allowed[ledger.table.row[choice.hosts[0]]], size = False, 1
                objections.append(why)
                left = allowed & (ledger.room(request) > 0)
                is_large |= int(left.sum()) > _FEW_HOSTS
                if is_large and len(objections) >= _MAX_OBJECTIONS:
                    allowed = guard.likelier_half(state, service, left)
    return Choice(hosts, "", reasons)


def _objection(
    state: PlanState, request: PlacementRequest, hosts: list[str], leaving: Assignment | None
) -> Reason | None:
    needs_standby = request.service.standby and not leaving
    if needs_standby and (
        why := standbys.find_standby_host(state.ledger, request, hosts[0]).failure
    ):
        return Reason(
            "no_room", f"{hosts[0]} could run it, but no host could be its standby: {why}"
        )
    why = guard.objection_to(state, [Placement(request, host) for host in hosts], leaving)
    return Reason("no_room", why) if why else None


def _is_tied(state: PlanState, service: Service, vacancy: Vacancy) -> bool:
    only = vacancy.host or state.last_host(service, vacancy.slot)
    return bool(only or state.ledger.volumes.disks_of_slot(service.key, vacancy.slot))


def _start(
    state: PlanState, service: Service, placements: Sequence[Placement], together: bool
) -> None:
    lost = [each.request.replaces for each in placements]
    places = [
        (each.request.index, each.host, f"{old.host} is lost; {each.why}" if old else each.why)
        for each, old in zip(placements, lost, strict=True)
    ]
    is_held = together or why_not_start(state, placements[0].host)
    assignments = state.new_assignments(placements[0].request, "hold" if is_held else "run", places)
    if together:
        assignments = [replace(assignment, marks=("together",)) for assignment in assignments]
    for position, old in enumerate(lost):
        if old and has_completed(state, service, old):
            why = f"{old.host} is lost; it has completed, so it does not run again"
            assignments[position] = replace(assignments[position], completed=True, why=why)
    if placements[0].claims is not None:
        assignments[0] = replace(assignments[0], claims=placements[0].claims)
    actions = [
        Action(
            "start",
            assignment.service,
            assignment.index,
            assignment.host,
            assignment.why,
            old.host if old else None,
        )
        for assignment, old in zip(assignments, lost, strict=True)
    ]
    if service.disposable_data:
        actions = [
            replace(a, warning=left_data_warning(state, service, a.index, a.host)) for a in actions
        ]
    state.assign_all(assignments, actions)
    for old in filter(None, lost):
        state.forget(old, f"{old.host} is lost")
    if service.standby and not lost[0]:  # at once, before another takes its room
        own = [
            c
            for c in state.ledger.unordered_assignments(service.key)
            if c.index == assignments[0].index
        ]
        if len(own) == 1:
            standbys.reconcile_standby(state, service, Slot(assignments[0].index, own[0]))


def _find_placements(
    state: PlanState, service: Service, vacancies: Sequence[Vacancy], reasons: SlotReasons
) -> Iterator[list[Placement]]:
    """Each batch must be entered in the ledger before the next is asked for."""

    def place(
        asking: PlacementRequest, group: list[Vacancy]
    ) -> Generator[list[Placement], None, tuple[list[Vacancy], Choice]]:
        """`asking` is the request of the group's first slot, which stands for all of them."""
        choice = find_hosts(state, asking, len(group), guarded=not asking.replaces)
        requests = [asking]
        if len(choice.hosts) > 1:  # such slots have no disks and no host of their own
            quota = asking.quota_slot
            requests = [
                PlacementRequest(service, NO_DISKS, quota, None, v.slot, v.lost) for v in group
            ]
        yield list(map(Placement, requests, choice.hosts, repeat(None), choice.reasons))
        return group[len(choice.hosts) :], choice

    # Slots that have data or want one host go first, so that their siblings do not take the room.
    anywhere, may_have_data = [], state.ledger.volumes.may_have_data(service)
    for vacancy in vacancies:
        if not (vacancy.host or may_have_data):
            anywhere.append(vacancy)
            continue
        only = vacancy.host or state.last_host(service, vacancy.slot)
        asking = state.ledger.request(service, vacancy.slot, only, vacancy.lost)
        if only is None and not asking.disks:
            anywhere.append(vacancy)
            continue
        left, choice = yield from place(asking, [vacancy])
        if left and service.disposable_data and not vacancy.host:
            anywhere.append(vacancy)
        elif left:
            reasons.add(why_no_host(state, asking, choice), [vacancy.slot])
    for is_repair in (True, False):
        left = [vacancy for vacancy in anywhere if (vacancy.lost is None) != is_repair]
        size = 1 if service.standby else len(left)
        while left:
            index, quota = left[0].slot, state.ledger.quotas.slot_kind(service, left[0].slot)
            asking = PlacementRequest(service, NO_DISKS, quota, None, index, left[0].lost)
            unplaced, choice = yield from place(asking, left[:size])
            left = unplaced + left[size:]
            if unplaced:
                reasons.add(why_no_host(state, asking, choice), (v.slot for v in left))
                break
