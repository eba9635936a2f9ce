"""Whose turn it is to have room made, and by which means."""

from collections.abc import Container, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from serviced_sched.model.assignment import Assignment
from serviced_sched.model.reasons import Reason
from serviced_sched.model.service import Service
from serviced_sched.placement.request import PlacementRequest
from serviced_sched.planning.place import could_fill, request_for
from serviced_sched.planning.preemption import reservations
from serviced_sched.planning.preemption.candidates import CHOOSE, Candidates, EvictionPlan
from serviced_sched.planning.preemption.relocate import Evacuation
from serviced_sched.planning.preemption.victims import find_victims
from serviced_sched.planning.reconcile import find_due_slots
from serviced_sched.planning.slots import SlotReasons, Vacancy, demand, slots_of
from serviced_sched.planning.state import PlanState

PAUSE_AFTER_FAILURE = 60.0  # doubled by each further failure
PAUSE_AFTER_CANCELLING = 3600.0
_MAX_DOUBLINGS = 10
_MAX_WORK = 100_000  # in one step, after which no further search begins
# More room would not help a slot that waits for one of these kinds of reason.
_NOT_ITS_TURN = ("gated", "deferred")


class Offer(NamedTuple):
    moving: EvictionPlan | None
    why_no_moves: str
    preempting: EvictionPlan | None


def find_offer(state: PlanState, service: Service, index: int) -> Offer | None:
    """What could be done for a pending slot, whatever its pool allows. None if it needs no room."""
    # The store has only the text of the leader's reason, so the gates are asked again.
    groups = _due(state, service, find_due_slots(state, service))
    group = next((g for g in groups if any(vacancy.slot == index for vacancy in g)), None)
    scene = Candidates(state)
    if not group or _fits_soon(scene, service, group):
        return None
    requests = [request_for(state, service, vacancy) for vacancy in group]
    evacuation = Evacuation(scene)
    moving = evacuation.find(requests)
    return Offer(
        moving, "" if moving else evacuation.why_none(requests[0]), _preempting(scene, requests)
    )


@dataclass
class SearchRound:
    """A search that found nothing sits out until all have had a turn and something has changed."""

    circumstances: Hashable = None  # as the round began
    fruitless: set[Hashable] = field(default_factory=set)
    is_over: bool = True
    deferred: bool = False


def make_room(
    state: PlanState,
    turns: SearchRound,
    services: Sequence[Service],
    reasons: Mapping[str, SlotReasons],
) -> dict[str, SlotReasons]:
    """For the services that wait, in the order of placing. Returns the reasons that change."""
    _call_off_needless_jobs(state)
    step, changed = _Step(state, turns), {}
    for service in (service for service in services if service.state == "running"):
        held = reservations.holders_of(state, service)
        for group in [held] if service.gang and held else [[assignment] for assignment in held]:
            reservations.follow_up(step.scene, service, group)
        pool = state.snapshot.pool(service.pool)
        if pool.make_room or pool.preempt:
            by_slot = reasons[service.key].by_slot()
            if holders := list(step.reserve_room(service, by_slot)):
                by_slot |= {each.index: reservations.why_held(state, each) for each in holders}
                changed[service.key] = SlotReasons()
                for index, why in by_slot.items():
                    changed[service.key].add(why, [index])
    return changed


class _Step:
    def __init__(self, state: PlanState, turns: SearchRound) -> None:
        self._state, self._round = state, turns
        self._has_begun, self._work = False, 0
        self._searches: tuple[int, Candidates, Evacuation] | None = None
        # What has just been placed may yet be placed otherwise, by the solver.
        turns.deferred = state.action_count > 0 and not turns.deferred

    @property
    def scene(self) -> Candidates:
        return self._current()[0]

    def reserve_room(self, service: Service, reasons: Mapping[int, Reason]) -> Iterator[Assignment]:
        """Gives the holders that it assigns."""
        state, turns = self._state, self._round
        if turns.deferred:
            return
        self._begin()
        may_move, may_preempt = _means(state, service)
        if not (may_move or may_preempt):
            return
        refused = {index for index, why in reasons.items() if why.kind not in _NOT_ITS_TURN}
        for group in _due(state, service, refused):
            requests = [request_for(state, service, vacancy) for vacancy in group]
            first = requests[0]
            own = first.index if first.disks else None
            search = service.key, first.only_host, own, not first.replaces, may_move
            if search in turns.fruitless:
                continue
            if self._work >= _MAX_WORK:
                turns.is_over = False
                return
            if clearing := self._search(service, group, requests, may_move, may_preempt):
                yield from reservations.hold(state, service, clearing)
            else:
                turns.fruitless.add(search)

    def _search(
        self,
        service: Service,
        group: list[Vacancy],
        requests: list[PlacementRequest],
        may_move: bool,
        may_preempt: bool,
    ) -> EvictionPlan | None:
        scene, evacuation = self._current()
        before, clearing = scene.work, None
        if not (scene.leaving and _fits_soon(scene, service, group)):
            clearing = evacuation.find(requests) if may_move else None
            # Moves may be possible again once those that are under way have been made.
            pools = {scene.ledger.service(job.service).pool for job in scene.jobs}
            if not clearing and may_preempt and service.pool not in pools:
                clearing = _preempting(scene, requests)
        self._work += scene.work - before
        return clearing

    def _current(self) -> tuple[Candidates, Evacuation]:
        if not self._searches or self._searches[0] != self._state.changes:
            scene = Candidates(self._state)
            self._searches = self._state.changes, scene, Evacuation(scene)
            self._work += int(scene.table.instances.sum())
        return self._searches[1:]

    def _begin(self) -> None:
        turns = self._round
        if self._has_begun:
            return
        if turns.is_over and (circumstances := _circumstances(self._state)) != turns.circumstances:
            turns.circumstances, turns.fruitless = circumstances, set()
        self._has_begun = turns.is_over = True


def _circumstances(state: PlanState) -> Hashable:
    unready = frozenset(
        (host, serial, assignment.phase, assignment.health)
        for host, report in state.snapshot.reports.items()
        for serial, assignment in report.assignments.items()
        if not assignment.ready
    )
    return state.changes, unready, tuple(job.id for job in state.jobs.open())


def _due(state: PlanState, service: Service, refused: Container[int]) -> list[list[Vacancy]]:
    """The vacancies that were refused by every host, in groups that are filled together."""
    vacancies = demand(state, service, slots_of(state, service)).vacancies
    due = [vacancy for vacancy in vacancies if not vacancy.behind and vacancy.slot in refused]
    if service.gang:
        return [due] if due and len(due) == len(vacancies) else []
    return [[vacancy] for vacancy in sorted(due, key=lambda vacancy: not vacancy.lost)]


def _fits_soon(scene: Candidates, service: Service, group: list[Vacancy]) -> bool:
    scene.work += len(scene.leaving) + CHOOSE
    with scene.ledger.trial() as trial:
        trial.remove(scene.leaving)
        return could_fill(scene.state, service, group)


def _preempting(scene: Candidates, requests: list[PlacementRequest]) -> EvictionPlan | None:
    with scene.ledger.trial() as trial:
        trial.remove(scene.leaving)
        return find_victims(scene, requests)


def _means(state: PlanState, service: Service) -> tuple[bool, bool]:
    """Whether moves may be made for it now, and whether it may preempt."""
    pool, failures = state.snapshot.pool(service.pool), 0
    own = (j for j in state.snapshot.jobs.values() if j.service == service.key)
    since = max(service.applied, service.state_since)
    jobs = [job for job in own if job.traits.makes_room and job.submitted >= since]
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


def _call_off_needless_jobs(state: PlanState) -> None:
    for job in (job for job in state.jobs.open() if job.traits.makes_room):
        service = state.snapshot.services.get(job.service)
        if service and (service.held or service.state != "running"):
            why = f"{service.name} is {'held' if service.held else service.state}"
            state.jobs.close(job, "superseded", why, state.now)
