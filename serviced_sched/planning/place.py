"""Finds hosts for vacant slots, and assigns the slots to them.

If the first members of a gang leave no room for the rest, a small search tries other arrangements.
"""

from collections.abc import Generator, Iterable, Iterator, Sequence
from itertools import chain, groupby, repeat
from operator import attrgetter
from typing import NamedTuple

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from serviced_sched.model.action import Action
from serviced_sched.model.assignment import Assignment
from serviced_sched.model.reasons import Reason
from serviced_sched.model.service import PER_HOST, Service
from serviced_sched.placement.diagnostics import tied_by_data
from serviced_sched.placement.ledger import Ledger
from serviced_sched.placement.rules.interface import listed
from serviced_sched.placement.rules.volumes import VolumeRule
from serviced_sched.placement.select import Choice, choose, why_not
from serviced_sched.planning import standbys
from serviced_sched.planning.rate_limits import NEXT_CYCLE, Dispatch, why_not_start
from serviced_sched.planning.redundancy import guard
from serviced_sched.planning.slots import Slot, SlotReasons, Vacancy, has_completed
from serviced_sched.planning.state import PlanState

# A gang that does not fit is tried again at every step, so the search has to stay small.
_MAX_GANG_MEMBERS = 16
_MAX_GANG_TRIES = 200

_WHY_ARRANGED = "it leaves room for the rest of its gang"

_GangSeat = tuple[int, str]  # a member's position, and its host

_FEW_HOSTS = 32  # of so many, each is tried
_MAX_OBJECTIONS = 4  # among more, before each further one rules out the less likely half


class Pick(Struct, frozen=True):
    service: Service  # as it asks for this slot
    vacancy: Vacancy
    host: str
    why: str
    claims: tuple[str, ...] | None = None  # None: the rules' own choice


def fill(
    state: PlanState,
    dispatch: Dispatch,
    service: Service,
    vacancies: Sequence[Vacancy],
    reasons: SlotReasons,
    *,
    together: bool = False,
) -> None:
    """With `together`, the new copies are held for a joint start."""
    if not vacancies:
        return
    sitting_out = {} if together else dispatch.sitting_out(service)
    why_not = {v.slot: sitting_out[v.slot] for v in vacancies if v.slot in sitting_out}
    if service.gang and why_not:
        why_not = dict.fromkeys((v.slot for v in vacancies), min(why_not.values(), key=str))
    untried = [vacancy for vacancy in vacancies if vacancy.slot not in why_not]
    allowed = len(untried) if together else dispatch.allowance(service, len(untried))
    if allowed < len(untried):
        untried.sort(key=lambda v: (not _is_tied(state, service, v), not v.lost))
    due, later, refusals = untried[:allowed], untried[allowed:], SlotReasons()
    for picks in (
        [dry_run(state, service, due, refusals)]
        if service.gang
        else _picks(state, service, due, refusals)
    ):
        occupy(state, picks, together=together)
    refused = refusals.by_slot()
    placed = allowed - len(refused)
    if due and due[-1].slot in refused and not _is_tied(state, service, due[-1]):
        # The rest would ask for just the same.
        refused |= dict.fromkeys((vacancy.slot for vacancy in later), refused[due[-1].slot])
        later = []
    dispatch.spent(service, allowed, placed, refused, len(later))
    for index, why in sorted((why_not | refused).items()):
        reasons.add(why, [index])
    reasons.add(NEXT_CYCLE, (vacancy.slot for vacancy in later))


def dry_run(
    state: PlanState, service: Service, vacancies: Sequence[Vacancy], reasons: SlotReasons
) -> list[Pick]:
    """Those that would be placed. Of a gang that is all or none, and then `reasons` says why."""
    refused, picks = SlotReasons(), []
    with state.ledger.trial() as place:
        for pick in chain.from_iterable(_picks(state, service, vacancies, refused)):
            place(pick.service, pick.host)
            picks.append(pick)
    if not service.gang or len(picks) == len(vacancies):
        return picks
    members = [_Member(state.ledger.for_slot(service, v.slot), v.host) for v in vacancies]
    seats = _arrange_gang(state.ledger, service, members) if picks else []
    new = [guard.Arrival(members[n].service, host) for n, host in seats if not vacancies[n].lost]
    if seats and not (new and guard.objection_to(state, new)):
        return [Pick(members[n].service, vacancies[n], host, _WHY_ARRANGED) for n, host in seats]
    reason = refused.distinct()[0]
    if picks:
        reason = reason.with_prefix(
            f"only {len(picks)} of its gang of {len(vacancies)} would fit: "
        )
    reasons.add(reason, (vacancy.slot for vacancy in vacancies))
    return []


def could_fill(state: PlanState, service: Service, vacancies: Iterable[Vacancy]) -> bool:
    return bool(dry_run(state, service, [v for v in vacancies if not v.behind], SlotReasons()))


def occupy(state: PlanState, picks: Iterable[Pick], *, together: bool = False) -> None:
    is_paced = any(pool.starting_per_host for pool in state.snapshot.pools.values())
    for service, same in groupby(picks, attrgetter("service")):
        run = list(same)
        # In these cases one's copy depends on those before it.
        one_by_one = is_paced or service.standby or state.ledger.may_claim(service)
        for batch in ([pick] for pick in run) if one_by_one else [run]:
            _start(state, service, batch, together)


def find_hosts(
    state: PlanState,
    service: Service,
    count: int,
    only: str | None,
    *,
    guarded: bool = False,
    leaving: Assignment | None = None,
) -> Choice:
    """`guarded` is for all but repairs. It keeps required redundancy, and room for a standby."""
    if guarded and (service.standby or state.snapshot.pool(service.pool).redundancy):
        return _vetted(state, service, count, only, leaving)
    if only and service.instances == PER_HOST:  # there is nothing for a strategy to choose
        has_room = state.ledger.room(service)[state.ledger.table.row[only]]
        return Choice([only], "", ["one per host"]) if has_room else Choice([])
    choice = choose(state.ledger, service, count, only)
    if service.task.volumes and not (only or service.host):
        return _with_shared_mounts(state, service, choice)
    if only or service.host:
        return choice._replace(
            reasons=["its data is there" if only else "pinned"] * len(choice.hosts)
        )
    return choice


def why_no_host(state: PlanState, service: Service, choice: Choice, only: str | None) -> Reason:
    text = why_not(state.ledger, service, choice, only)
    if only and service.instances != PER_HOST:
        text = tied_by_data(only, text)
    has_strategy_failed = choice.failure and not isinstance(choice, _Vetoed)
    return Reason("strategy_failed" if has_strategy_failed else "no_room", text)


def leaves_data(state: PlanState, service: Service, index: int, host: str) -> str:
    """A warning for an instance that is to start away from its data; otherwise empty."""
    if not (left := state.ledger.volumes.left_behind(service, index, host)):
        return ""
    names = listed([str(stored.record.id) for stored in left])
    return f"leaves the data of {names} behind on {left[0].host}, and starts without it"


class _Member(NamedTuple):
    service: Service  # as it asks for this slot
    only: str | None


class _GangSearch:
    def __init__(self, ledger: Ledger, members: Sequence[_Member]) -> None:
        self._ledger, self._members = ledger, members
        self._kinds = [members.index(member) for member in members]  # equal ones are one kind
        self._seen: set[tuple[_GangSeat, ...]] = set()
        self._tries = 0

    def extend(self, seats: list[_GangSeat]) -> list[_GangSeat] | None:
        if len(seats) == len(self._members):
            return seats
        seated = {position for position, _ in seats}
        waiting = (p for p in reversed(range(len(self._members))) if p not in seated)
        for position in sorted({self._kinds[p]: p for p in waiting}.values()):
            for host in self._hosts(seats, position):
                with self._ledger.trial() as place:
                    place(self._members[position].service, host)
                    if found := self.extend([*seats, (position, host)]):
                        return found
        return None

    def _hosts(self, seats: list[_GangSeat], position: int) -> Iterator[str]:
        ledger, (service, only) = self._ledger, self._members[position]
        table, room = ledger.table, ledger.room(service)
        if only is None and (room * ~table.burst).any() and table.burst.any():
            first = choose(ledger, service, 1).hosts
            if not (first and table.burst[table.row[first[0]]]):
                room = room * ~table.burst
        for row in [table.row[only]] if only else np.flatnonzero(room).tolist():
            host = table.names[row]
            state = tuple(sorted((self._kinds[p], h) for p, h in [*seats, (position, host)]))
            if self._tries >= _MAX_GANG_TRIES:
                return
            if room[row] and state not in self._seen:
                self._tries += 1
                if choose(ledger, service, 1, host).hosts:
                    self._seen.add(state)
                    yield host


class _Vetoed(Choice):
    """A choice whose `failure` comes from the need for redundancy or a standby."""


def _arrange_gang(ledger: Ledger, service: Service, members: Sequence[_Member]) -> list[_GangSeat]:
    """In the order in which to place them; empty if no way was found."""
    steady = [rule for rule in ledger.rules if rule.is_steady(service)]
    if len(members) > _MAX_GANG_MEMBERS or len(steady) == len(ledger.rules):
        return []  # under steady rules alone, no choice takes more room than another
    rooms = [room for rule in steady if (room := rule.room(service)) is not None]
    if np.minimum.reduce(rooms).sum() < len(members):
        return []
    return _GangSearch(ledger, members).extend([]) or []


def _with_shared_mounts(state: PlanState, service: Service, choice: Choice) -> Choice:
    rule = state.ledger.rule(VolumeRule)
    mounts = {host: rule.why_there(service, host) for host in set(choice.hosts)}
    pairs = zip(choice.hosts, choice.reasons, strict=True)
    return choice._replace(reasons=["; ".join(filter(None, (mounts[h], why))) for h, why in pairs])


def _vetted(
    state: PlanState, service: Service, count: int, only: str | None, leaving: Assignment | None
) -> Choice:
    """These tests are too dear to put to every host, so they are put to the winners.

    That is done for many at once while they pass, and for one at a time when they do not.
    """
    ledger, hosts, reasons = state.ledger, list[str](), list[str]()
    allowed, objections = np.ones(len(ledger.table), bool), list[Reason]()
    size, is_stale, is_large = count, False, False
    with ledger.trial() as place:
        while len(hosts) < count:
            with ledger.within(allowed):
                wanted = 1 if service.standby else min(size, count - len(hosts))
                choice = find_hosts(state, service, wanted, only)
            if not choice.hosts and is_stale:  # what barred an earlier instance may not bar this
                allowed[:], objections, is_stale = True, [], False
            elif not choice.hosts:
                if objections and not choice.failure:
                    return _Vetoed(hosts, objections[0].text, reasons)
                return Choice(hosts, choice.failure, reasons)
            elif not (why := _objection(state, service, choice.hosts, leaving)):
                for host in choice.hosts:
                    place(service, host)
                hosts, reasons = hosts + choice.hosts, [*reasons, *choice.reasons]
                size, objections, is_stale = size * 2, [], not allowed.all()
            elif len(choice.hosts) > 1:
                size = len(choice.hosts) // 2
            else:
                allowed[ledger.table.row[choice.hosts[0]]], size = False, 1
                objections.append(why)
                left = allowed & (ledger.room(service) > 0)
                is_large |= int(left.sum()) > _FEW_HOSTS
                if is_large and len(objections) >= _MAX_OBJECTIONS:
                    allowed = guard.likelier_half(state, service, left)
    return Choice(hosts, "", reasons)


def _objection(
    state: PlanState, service: Service, hosts: list[str], leaving: Assignment | None
) -> Reason | None:
    needs_standby = service.standby and not leaving
    if needs_standby and (why := standbys.secondary(state.ledger, service, hosts[0]).failure):
        return Reason(
            "no_room", f"{hosts[0]} could run it, but no host could be its standby: {why}"
        )
    why = guard.objection_to(state, [guard.Arrival(service, host) for host in hosts], leaving)
    return Reason("no_room", why) if why else None


def _is_tied(state: PlanState, service: Service, vacancy: Vacancy) -> bool:
    only = vacancy.host or state.last_host(service, vacancy.slot)
    return bool(only or state.ledger.disks.of_slot(service.key, vacancy.slot))


def _start(state: PlanState, service: Service, picks: Sequence[Pick], together: bool) -> None:
    lost = [pick.vacancy.lost for pick in picks]
    places = [
        (pick.vacancy.slot, pick.host, f"{old.host} is lost; {pick.why}" if old else pick.why)
        for pick, old in zip(picks, lost, strict=True)
    ]
    is_held = together or why_not_start(state, picks[0].host)
    assignments = state.new_assignments(service, "hold" if is_held else "run", places)
    if together:
        assignments = [replace(assignment, marks=("together",)) for assignment in assignments]
    for position, old in enumerate(lost):
        if old and has_completed(state, service, old):
            why = f"{old.host} is lost; it has completed, so it does not run again"
            assignments[position] = replace(assignments[position], completed=True, why=why)
    if picks[0].claims is not None:
        assignments[0] = replace(assignments[0], claims=picks[0].claims)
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
            replace(a, warning=leaves_data(state, service, a.index, a.host)) for a in actions
        ]
    state.assign_all(assignments, actions)
    for old in filter(None, lost):
        state.forget(old, f"{old.host} is lost")
    if service.standby and not lost[0]:  # at once, before another takes its room
        own = [c for c in state.ledger.unordered(service.key) if c.index == assignments[0].index]
        if len(own) == 1:
            standbys.reconcile_standby(state, service, Slot(assignments[0].index, own[0]))


def _picks(
    state: PlanState, service: Service, vacancies: Sequence[Vacancy], reasons: SlotReasons
) -> Iterator[list[Pick]]:
    """Each batch must be entered in the ledger before the next is asked for."""

    def place(
        asking: Service, group: list[Vacancy], only: str | None
    ) -> Generator[list[Pick], None, tuple[list[Vacancy], Choice]]:
        choice = find_hosts(state, asking, len(group), only, guarded=not group[0].lost)
        yield list(map(Pick, repeat(asking), group, choice.hosts, choice.reasons))
        return group[len(choice.hosts) :], choice

    # Slots that have data or want one host go first, so that their siblings do not take the room.
    anywhere, may_have_data = [], state.ledger.volumes.may_have_data(service)
    for vacancy in vacancies:
        if not (vacancy.host or may_have_data):
            anywhere.append(vacancy)
            continue
        asking = state.ledger.for_slot(service, vacancy.slot)
        only = vacancy.host or state.last_host(service, vacancy.slot)
        if only is None and not asking.disks:
            anywhere.append(vacancy)
            continue
        left, choice = yield from place(asking, [vacancy], only)
        if left and service.disposable_data and not vacancy.host:
            anywhere.append(vacancy)
        elif left:
            reasons.add(why_no_host(state, asking, choice, only), [vacancy.slot])
    for is_repair in (True, False):
        left = [vacancy for vacancy in anywhere if (vacancy.lost is None) != is_repair]
        size = 1 if service.standby else len(left)
        while left:
            asking = state.ledger.quotas.asking(service, left[0].slot)
            unplaced, choice = yield from place(asking, left[:size], None)
            left = unplaced + left[size:]
            if unplaced:
                reasons.add(why_no_host(state, asking, choice, None), (v.slot for v in left))
                break
