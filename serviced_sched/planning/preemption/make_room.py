"""Decides which pending instances get room made for them, and how.

Services take turns in the order of placement. For each instance, the planner first searches for
moves (`relocate.py`), and then for instances to preempt (`victims.py`), as far as the pool allows
each. `reservations.py` then holds the room. The work in one step is limited, so a round of searches
may take several steps.
"""

from collections.abc import Container, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from serviced_sched.model.assignment import Assignment
from serviced_sched.model.reasons import Reason
from serviced_sched.model.service import Service
from serviced_sched.placement.request import PlacementRequest
from serviced_sched.planning.place import could_fill, request_for
from serviced_sched.planning.preemption import reservations
from serviced_sched.planning.preemption.candidates import CHOOSE_COST, Candidates, EvictionPlan
from serviced_sched.planning.preemption.relocate import MoveSearch
from serviced_sched.planning.preemption.victims import find_victims
from serviced_sched.planning.reconcile import find_due_slots
from serviced_sched.planning.slots import SlotReasons, Vacancy, compute_demand, slots_of
from serviced_sched.planning.state import PlanState

PAUSE_AFTER_FAILURE = 60.0  # Each further failure doubles the pause.
PAUSE_AFTER_CANCELLING = 3600.0
_MAX_DOUBLINGS = 10
_MAX_WORK = 100_000  # After this much work in one step, no further search begins.
# More room would not help a slot that waits for one of these kinds of reason.
_NOT_ABOUT_ROOM = ("gated", "deferred")


class Offer(NamedTuple):
    """The ways to make room for a pending slot, which `explain` shows."""

    moving: EvictionPlan | None
    why_no_moves: Reason | None
    preempting: EvictionPlan | None


def find_offer(state: PlanState, service: Service, index: int) -> Offer | None:
    """Returns how room could be made for a pending slot, even if its pool does not allow it.

    Returns None if the slot needs no room.
    """
    # The store has only the text of the leader's reason, so the gates are asked again.
    groups = _refused_groups(state, service, find_due_slots(state, service))
    group = next((g for g in groups if any(vacancy.slot == index for vacancy in g)), None)
    candidates = Candidates(state)
    if not group or _fits_soon(candidates, service, group):
        return None
    requests = [request_for(state, service, vacancy) for vacancy in group]
    move_search = MoveSearch(candidates)
    moving = move_search.find(requests)
    return Offer(
        moving,
        None if moving else move_search.why_no_moves(requests[0]),
        _find_preemption(candidates, requests),
    )


def could_make_room(state: PlanState, service: Service, vacancies: Sequence[Vacancy]) -> bool:
    """Returns whether the planner may and can make room for all of these slots."""
    may_move, may_preempt = _allowed_methods(state, service)
    if not (may_move or may_preempt):
        return False
    candidates = Candidates(state)
    if candidates.leaving and _fits_soon(candidates, service, list(vacancies)):
        return False  # The room is on its way, and a search would take more than is needed.
    requests = [request_for(state, service, vacancy) for vacancy in vacancies]
    return bool(
        (may_move and MoveSearch(candidates).find(requests))
        or (may_preempt and _find_preemption(candidates, requests))
    )


@dataclass
class SearchRound:
    """Remembers which searches have found nothing.

    Such a search is skipped until all the others have had a turn and the cluster has changed.
    """

    fingerprint: Hashable = None  # This is the state of the cluster when the round began.
    failed_searches: set[Hashable] = field(default_factory=set)
    is_over: bool = True
    deferred: bool = False


def make_room(
    state: PlanState,
    search_round: SearchRound,
    services: Sequence[Service],
    reasons: Mapping[str, SlotReasons],
) -> dict[str, SlotReasons]:
    """Makes room for the waiting services, which must be in the order of placement.

    Returns the reasons that have changed, by service.
    """
    _close_needless_jobs(state)
    step, changed = _Step(state, search_round), {}
    for service in (service for service in services if service.state == "running"):
        held = reservations.reservations_of(state, service)
        groups = [held] if service.gang and held else [[assignment] for assignment in held]
        for group in groups:
            reservations.follow_up(step.candidates, service, group)
        pool = state.snapshot.pool(service.pool)
        if pool.make_room or pool.preempt:
            by_slot = reasons[service.key].by_slot()
            if reserved := list(step.reserve_room(service, by_slot)):
                by_slot |= {each.index: reservations.why_held(state, each) for each in reserved}
                changed[service.key] = SlotReasons()
                for index, why in by_slot.items():
                    changed[service.key].add(why, [index])
    return changed


class _Step:
    """The searches of one planner step, which share a work limit."""

    def __init__(self, state: PlanState, search_round: SearchRound) -> None:
        self._state, self._round = state, search_round
        self._has_begun, self._work = False, 0
        self._searches: tuple[int, Candidates, MoveSearch] | None = None
        # Wait one step after any action, because the solver may still change what was just placed.
        search_round.deferred = state.action_count > 0 and not search_round.deferred

    @property
    def candidates(self) -> Candidates:
        return self._current_searches()[0]

    def reserve_room(self, service: Service, reasons: Mapping[int, Reason]) -> Iterator[Assignment]:
        """Searches for room for a service's refused slots, and yields the new reservations."""
        state, search_round = self._state, self._round
        if search_round.deferred:
            return
        self._begin()
        may_move, may_preempt = _allowed_methods(state, service)
        if not (may_move or may_preempt):
            return
        refused = {index for index, why in reasons.items() if why.kind not in _NOT_ABOUT_ROOM}
        for group in _refused_groups(state, service, refused):
            requests = [request_for(state, service, vacancy) for vacancy in group]
            first = requests[0]
            index = first.index if first.disks else None
            search = service.key, first.only_host, index, not first.replaces, may_move
            if search in search_round.failed_searches:
                continue
            if self._work >= _MAX_WORK:
                search_round.is_over = False
                return
            if eviction := self._search(service, group, requests, may_move, may_preempt):
                yield from reservations.reserve(state, service, eviction)
            else:
                search_round.failed_searches.add(search)

    def _search(
        self,
        service: Service,
        group: list[Vacancy],
        requests: list[PlacementRequest],
        may_move: bool,
        may_preempt: bool,
    ) -> EvictionPlan | None:
        candidates, move_search = self._current_searches()
        before, eviction = candidates.work, None
        if not (candidates.leaving and _fits_soon(candidates, service, group)):
            eviction = move_search.find(requests) if may_move else None
            # Do not preempt while moves are running in the pool, as more may be possible
            # afterwards.
            pools = {candidates.ledger.service(job.service).pool for job in candidates.jobs}
            if not eviction and may_preempt and service.pool not in pools:
                eviction = _find_preemption(candidates, requests)
        self._work += candidates.work - before
        return eviction

    def _current_searches(self) -> tuple[Candidates, MoveSearch]:
        if not self._searches or self._searches[0] != self._state.changes:
            candidates = Candidates(self._state)
            self._searches = self._state.changes, candidates, MoveSearch(candidates)
            self._work += int(candidates.table.instances.sum())
        return self._searches[1:]

    def _begin(self) -> None:
        search_round = self._round
        if self._has_begun:
            return
        if (
            search_round.is_over
            and (fingerprint := _fingerprint(self._state)) != search_round.fingerprint
        ):
            search_round.fingerprint, search_round.failed_searches = fingerprint, set()
        self._has_begun = search_round.is_over = True


def _fingerprint(state: PlanState) -> Hashable:
    """Returns a value that changes whenever a search might give a new result."""
    unready = frozenset(
        (host, serial, assignment.phase, assignment.health)
        for host, report in state.snapshot.reports.items()
        for serial, assignment in report.assignments.items()
        if not assignment.ready
    )
    return state.changes, unready, tuple(job.id for job in state.jobs.open())


def _refused_groups(
    state: PlanState, service: Service, refused: Container[int]
) -> list[list[Vacancy]]:
    """Returns the vacancies that every host refused, in groups that must be filled together."""
    vacancies = compute_demand(state, service, slots_of(state, service)).vacancies
    due = [vacancy for vacancy in vacancies if not vacancy.blocked_by and vacancy.slot in refused]
    if service.gang:
        return [due] if due and len(due) == len(vacancies) else []
    return [[vacancy] for vacancy in sorted(due, key=lambda vacancy: not vacancy.lost)]


def _fits_soon(candidates: Candidates, service: Service, group: list[Vacancy]) -> bool:
    """Returns whether the group fits once the instances that are leaving have left."""
    candidates.work += len(candidates.leaving) + CHOOSE_COST
    with candidates.ledger.trial() as trial:
        trial.remove(candidates.leaving)
        return could_fill(candidates.state, service, group)


def _find_preemption(
    candidates: Candidates, requests: list[PlacementRequest]
) -> EvictionPlan | None:
    with candidates.ledger.trial() as trial:
        trial.remove(candidates.leaving)
        return find_victims(candidates, requests)


def _allowed_methods(state: PlanState, service: Service) -> tuple[bool, bool]:
    """Returns whether the service may have others moved now, and whether it may preempt."""
    pool, failures = state.snapshot.pool(service.pool), 0
    service_jobs = (j for j in state.snapshot.jobs.values() if j.service == service.key)
    since = max(service.applied, service.state_since)
    jobs = [job for job in service_jobs if job.traits.makes_room and job.submitted >= since]
    may_move = pool.make_room
    for job in sorted(jobs, key=lambda job: job.arrival):
        status = state.jobs.status(job)
        age = state.now - (status.ended or job.submitted)
        if status.state == "cancelled" and age < PAUSE_AFTER_CANCELLING:
            return False, False
        if status.state == "failed":
            may_move &= age >= PAUSE_AFTER_FAILURE * 2 ** min(failures, _MAX_DOUBLINGS)
            failures += 1
    return may_move, pool.preempt


def _close_needless_jobs(state: PlanState) -> None:
    for job in (job for job in state.jobs.open() if job.traits.makes_room):
        service = state.snapshot.services.get(job.service)
        if service and (service.held or service.state != "running"):
            why = f"{service.name} is {'held' if service.held else service.state}"
            state.jobs.close(job, "superseded", why, state.now)
