"""Finds hosts for vacant slots, and assigns the slots to them.

The service's strategy chooses among the hosts that the rules allow. Two more tests may then reject
its choice: the pool's required redundancy, and room for a standby.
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
from serviced_sched.placement.pending_reasons import describe_data_host
from serviced_sched.placement.request import NO_DISKS, Placement, PlacementRequest
from serviced_sched.placement.rules.interface import Rule
from serviced_sched.placement.select import Choice, choose, why_unplaced
from serviced_sched.planning import standbys
from serviced_sched.planning.gang_search import arrange_gang
from serviced_sched.planning.rate_limits import NEXT_CYCLE, DispatchLimiter, why_not_start
from serviced_sched.planning.redundancy import guard
from serviced_sched.planning.slots import Slot, SlotReasons, Vacancy, has_completed
from serviced_sched.planning.state import PlanState

_WHY_ARRANGED = "it leaves room for the rest of its gang"

_FEW_HOSTS = 32  # With up to this many hosts, each one is tried.
# With more hosts, from this many objections on, each one rules out the less likely half.
_MAX_OBJECTIONS = 4


def fill_vacancies(
    state: PlanState,
    dispatch: DispatchLimiter,
    service: Service,
    vacancies: Sequence[Vacancy],
    reasons: SlotReasons,
    *,
    together: bool = False,
) -> None:
    """Assigns the vacancies to hosts, as far as the dispatch limits allow.

    Adds to `reasons` why any slot stays vacant. With `together`, the new assignments are held so
    that they can start at the same time.
    """
    if not vacancies:
        return
    skipped_slots = {} if together else dispatch.skipped_slots(service)
    skipped = {v.slot: skipped_slots[v.slot] for v in vacancies if v.slot in skipped_slots}
    if service.gang and skipped:
        skipped = dict.fromkeys((v.slot for v in vacancies), min(skipped.values(), key=str))
    untried = [vacancy for vacancy in vacancies if vacancy.slot not in skipped]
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
        # The remaining slots make the same request, so they would be refused too.
        refused |= dict.fromkeys((vacancy.slot for vacancy in later), refused[due[-1].slot])
        later = []
    dispatch.record_turn(service, allowed, placed, refused, len(later))
    for index, why in sorted((skipped | refused).items()):
        reasons.add(why, [index])
    reasons.add(NEXT_CYCLE, (vacancy.slot for vacancy in later))


def dry_run(
    state: PlanState, service: Service, vacancies: Sequence[Vacancy], reasons: SlotReasons
) -> list[Placement]:
    """Returns the placements that would be made, and adds the refusals to `reasons`.

    A gang gets placements for all of its members or for none.
    """
    ledger, placements = state.ledger, []
    refused = SlotReasons() if service.gang else reasons  # A gang's members share one reason.
    with ledger.trial() as trial:
        for batch in _find_placements(state, service, vacancies, refused):
            trial.place_all(batch)
            placements += batch
    if not service.gang or len(placements) == len(vacancies):
        return placements
    members = [request_for(state, service, vacancy) for vacancy in vacancies]
    hosts = arrange_gang(ledger, service, members) if placements else []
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
    return bool(dry_run(state, service, [v for v in vacancies if not v.blocked_by], SlotReasons()))


def assign_placements(
    state: PlanState, placements: Iterable[Placement], *, together: bool = False
) -> None:
    """Creates an assignment for each placement."""
    is_paced = any(pool.starting_per_host for pool in state.snapshot.pools.values())
    for service, same in groupby(placements, attrgetter("request.service")):
        run = list(same)
        # In these cases each assignment depends on the ones before it.
        one_by_one = is_paced or service.standby or state.ledger.may_claim(service)
        for batch in ([each] for each in run) if one_by_one else [run]:
            _assign_batch(state, service, batch, together)


def find_hosts(
    state: PlanState,
    request: PlacementRequest,
    count: int,
    *,
    guarded: bool = False,
    leaving: Assignment | None = None,
) -> Choice:
    """Chooses hosts for up to `count` instances.

    Set `guarded` for everything except repairs. The choice then keeps the pool's required
    redundancy, and leaves room for a standby. For a move, `leaving` is the old assignment.
    """
    ledger, service, only = state.ledger, request.service, request.only_host
    if guarded and (service.standby or state.snapshot.pool(service.pool).redundancy):
        return _find_guarded_hosts(state, request, count, leaving)
    if only and service.instances == PER_HOST:  # A strategy has nothing to choose here.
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
    has_strategy_failed = choice.failure and not isinstance(choice, _RejectedChoice)
    return Reason("strategy_failed" if has_strategy_failed else "no_room", text)


def left_data_warning(state: PlanState, service: Service, index: int, host: str) -> str:
    """Returns a warning if an instance would start without its data, or else ""."""
    if not (left := state.ledger.volumes.left_behind(service, index, host)):
        return ""
    names = format_list([str(stored.record.id) for stored in left])
    return f"leaves the data of {names} behind on {left[0].host}, and starts without it"


class _RejectedChoice(Choice):
    """A choice whose `failure` is about redundancy or a standby, and not about the strategy."""


def _find_guarded_hosts(
    state: PlanState, request: PlacementRequest, count: int, leaving: Assignment | None
) -> Choice:
    """Chooses hosts that keep the required redundancy and leave room for a standby.

    These tests are too expensive to run on every host, so they run only on the hosts that the
    strategy picks. Hosts are tested in large batches while they pass, and one at a time when they
    do not.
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
            # A host that was ruled out for an earlier instance may suit this one.
            if not choice.hosts and is_stale:
                allowed[:], objections, is_stale = True, [], False
            elif not choice.hosts:
                if objections and not choice.failure:
                    return _RejectedChoice(hosts, objections[0].text, reasons)
                return Choice(hosts, choice.failure, reasons)
            elif not (why := _find_objection(state, request, choice.hosts, leaving)):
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


def _find_objection(
    state: PlanState, request: PlacementRequest, hosts: list[str], leaving: Assignment | None
) -> Reason | None:
    needs_standby = request.service.standby and not leaving
    if needs_standby and (
        why := standbys.find_standby_host(state.ledger, request, hosts[0]).failure
    ):
        return Reason(
            "no_room", f"{hosts[0]} could run it, but no host could be its standby: {why}"
        )
    return guard.objection_to(state, [Placement(request, host) for host in hosts], leaving)


def _is_tied(state: PlanState, service: Service, vacancy: Vacancy) -> bool:
    """Returns whether a slot needs one particular host, or already has disks."""
    only = vacancy.host or state.last_host(service, vacancy.slot)
    return bool(only or state.ledger.volumes.disks_of_slot(service.key, vacancy.slot))


def _assign_batch(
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
    # Assign the standby at once, before another service takes its room.
    if service.standby and not lost[0]:
        in_slot = state.ledger.assignments_in_slot(service.key, assignments[0].index)
        if len(in_slot) == 1:
            standbys.reconcile_standby(state, service, Slot(assignments[0].index, in_slot[0]))


def _find_placements(
    state: PlanState, service: Service, vacancies: Sequence[Vacancy], reasons: SlotReasons
) -> Iterator[list[Placement]]:
    """Yields batches of placements. Add each to the ledger before asking for the next."""

    def place(
        request: PlacementRequest, group: list[Vacancy]
    ) -> Generator[list[Placement], None, tuple[list[Vacancy], Choice]]:
        """Yields placements for a group, and returns the rest of it with the choice.

        `request` is that of the group's first slot, and stands for all of them.
        """
        choice = find_hosts(state, request, len(group), guarded=not request.replaces)
        requests = [request]
        if len(choice.hosts) > 1:  # Slots in a group have no disks and no required host.
            quota = request.quota_slot
            requests = [
                PlacementRequest(service, NO_DISKS, quota, None, v.slot, v.lost) for v in group
            ]
        yield list(map(Placement, requests, choice.hosts, repeat(None), choice.reasons))
        return group[len(choice.hosts) :], choice

    # Slots that have data or need one host go first, so that other slots do not take their room.
    anywhere, may_have_data = [], state.ledger.volumes.may_have_data(service)
    for vacancy in vacancies:
        if not (vacancy.host or may_have_data):
            anywhere.append(vacancy)
            continue
        only = vacancy.host or state.last_host(service, vacancy.slot)
        request = state.ledger.request(service, vacancy.slot, only, vacancy.lost)
        if only is None and not request.disks:
            anywhere.append(vacancy)
            continue
        left, choice = yield from place(request, [vacancy])
        if left and service.disposable_data and not vacancy.host:
            anywhere.append(vacancy)
        elif left:
            reasons.add(why_no_host(state, request, choice), [vacancy.slot])
    for is_repair in (True, False):
        left = [vacancy for vacancy in anywhere if (vacancy.lost is None) != is_repair]
        size = 1 if service.standby else len(left)
        while left:
            index, quota = left[0].slot, state.ledger.quotas.slot_kind(service, left[0].slot)
            request = PlacementRequest(service, NO_DISKS, quota, None, index, left[0].lost)
            unplaced, choice = yield from place(request, left[:size])
            left = unplaced + left[size:]
            if unplaced:
                reasons.add(why_no_host(state, request, choice), (v.slot for v in left))
                break
