"""Reserves the room that is being made for a new instance.

A reservation is an assignment with the goal `hold` and the mark `displacing`. It is made at once
and overcommits its host, so that nothing else takes the room that is freed. Each later step is
derived from the assignments and the jobs, so a new leader can continue.
"""

from collections.abc import Sequence

from msgspec.structs import replace

from serviced_sched.model.assignment import ROOM_PREFIXES, Assignment
from serviced_sched.model.job import Job
from serviced_sched.model.reasons import Reason
from serviced_sched.model.service import Service
from serviced_sched.model.units import format_list
from serviced_sched.placement.request import PlacementRequest
from serviced_sched.placement.rules.interface import holder_name
from serviced_sched.planning.place import could_fill, find_hosts, vacancy_for
from serviced_sched.planning.preemption.candidates import Candidates, EvictionPlan
from serviced_sched.planning.preemption.victims import find_victims
from serviced_sched.planning.slots import SlotReasons, Vacancy
from serviced_sched.planning.state import PlanState


def reserve(state: PlanState, service: Service, eviction: EvictionPlan) -> list[Assignment]:
    """Assigns the reservations of a plan, and returns them.

    Moves begin at once. Victims keep running until the new instance has its image.
    """
    names = [f"{each.service}/{each.index}" for each in eviction.moves or eviction.victims]
    why = f"{ROOM_PREFIXES['moving' if eviction.moves else 'preempting']} {format_list(names)}"
    reserved = []
    for placement in eviction.placements:
        assignment = state.new_assignment(placement.request, placement.host, "hold", why)
        reserved.append(replace(assignment, claims=placement.claims, marks=("displacing",)))
        lost = placement.request.replaces
        state.assign(reserved[-1], "start", why, lost.host if lost else None)
        if lost:
            state.forget(lost, f"{lost.host} is lost")
    if eviction.moves:
        host = reserved[-1].host
        job = Job("make-room", moves=eviction.moves, host=host, service=service.key)
        state.jobs.submit(
            replace(job, reason=f"{holder_name(reserved[-1])} fits nowhere"), state.now
        )
    return reserved


def reservations_of(state: PlanState, service: Service) -> list[Assignment]:
    return [
        assignment
        for assignment in state.ledger.assignments_of(service.key)
        if "displacing" in assignment.marks
    ]


def start_if_it_fits(
    state: PlanState, service: Service, assignment: Assignment, reasons: SlotReasons
) -> None:
    """Starts a reserved instance once it really fits. A gang's members wait for each other."""
    group = reservations_of(state, service) if service.gang else [assignment]
    if _restarts_others(state, service) or not all(_fits(state, service, each) for each in group):
        reasons.add(why_held(state, assignment), [assignment.index])
        return
    state.ledger.remove(assignment)
    with state.ledger.trial() as trial:
        trial.remove(_others_waiting_for_image(state, [assignment]))
        claims = state.ledger.claims(
            state.ledger.request(service, assignment.index), assignment.host
        )
    state.ledger.add(assignment := replace(assignment, claims=claims))
    state.set_goal(assignment, "run", "promote", "room has been made")


def why_held(state: PlanState, assignment: Assignment) -> Reason:
    if job := _job_for(state, assignment):
        text = f"waiting for job {job.id} to make room on {assignment.host}"
    elif _preempts(assignment) and not _is_prepared(state, assignment):
        text = f"waiting for its image, before anything on {assignment.host} is preempted"
    else:
        text = f"waiting for others to leave {assignment.host}"
    return Reason("gated", text)


def follow_up(candidates: Candidates, service: Service, group: Sequence[Assignment]) -> None:
    """Stops the victims of a group of reservations, or drops the group if it will get no room."""
    state, ledger = candidates.state, candidates.ledger
    if any(state.in_grace(assignment.host) for assignment in group):
        return  # Otherwise more instances would be stopped for it on another host.
    if all(_fits(state, service, assignment) for assignment in group):
        if _restarts_others(state, service):
            _drop(state, group, "it is to start together with the others")
        return
    if _job_for(state, group[0]):
        return
    with ledger.trial() as trial:
        trial.remove(candidates.leaving)
        if all(_fits(state, service, assignment) for assignment in group):
            return
        with ledger.trial() as vacant:
            vacant.remove(group)
            if could_fill(
                state, service, [_vacancy(state, service, assignment) for assignment in group]
            ):
                eviction, why = None, "it fits elsewhere"
            else:
                eviction = _choose_victims_again(candidates, service, group)
                why = "no room can be made for it"
    if not eviction:
        _drop(state, group, why)
    elif all(_is_prepared(state, assignment) for assignment in group):
        for victim in eviction.victims:
            state.stop(victim, f"preempted by {service.key}, of priority {service.priority}")


def _choose_victims_again(
    candidates: Candidates, service: Service, group: Sequence[Assignment]
) -> EvictionPlan | None:
    """Chooses the victims again, since much may have changed while the image was pulled."""
    state, ledger = candidates.state, candidates.ledger
    if not (_preempts(group[0]) and state.snapshot.pool(service.pool).preempt):
        return None
    # Each request replaces its reservation, which has already passed the redundancy check.
    requests = [ledger.request(service, each.index, each.host, replaces=each) for each in group]
    with ledger.trial() as trial:
        trial.remove(_others_waiting_for_image(state, group))
        return find_victims(candidates, requests)


def _drop(state: PlanState, group: Sequence[Assignment], why: str) -> None:
    for assignment in group:
        state.forget(assignment, why)


def _vacancy(state: PlanState, service: Service, reservation: Assignment) -> Vacancy:
    return vacancy_for(
        state, PlacementRequest(service, only_host=reservation.host, index=reservation.index)
    )


def _fits(state: PlanState, service: Service, assignment: Assignment) -> bool:
    with state.ledger.trial() as trial:
        trial.remove([assignment, *_others_waiting_for_image(state, [assignment])])
        request = state.ledger.request(service, assignment.index, assignment.host)
        return bool(find_hosts(state, request, 1).hosts)


def _others_waiting_for_image(state: PlanState, group: Sequence[Assignment]) -> list[Assignment]:
    """Returns other services' reservations on the same hosts that still wait for an image.

    Nothing may be stopped for those yet, so the group does not wait for them.
    """
    hosts = sorted({assignment.host for assignment in group})
    beside = (assignment for host in hosts for assignment in state.ledger.assignments_on(host))
    reserved = (
        each for each in beside if "displacing" in each.marks and each.service != group[0].service
    )
    return [
        assignment
        for assignment in reserved
        if _preempts(assignment) and not _is_prepared(state, assignment)
    ]


def _restarts_others(state: PlanState, service: Service) -> bool:
    """Returns whether a change option requires all the instances to start again together.

    That happens only when a vacancy is filled, and not when a reservation starts.
    """
    assignments = state.ledger.assignments_of(service.key) if service.change_options else ()
    return any(
        assignment.is_active and assignment.host not in state.lost for assignment in assignments
    )


def _job_for(state: PlanState, assignment: Assignment) -> Job | None:
    """Returns the queued or running job that makes room for a reservation."""
    is_gang = state.ledger.service(assignment.service).gang
    jobs = (j for j in state.jobs.open() if j.traits.makes_room and j.service == assignment.service)
    return next((job for job in jobs if is_gang or job.host == assignment.host), None)


def _preempts(assignment: Assignment) -> bool:
    return assignment.room_made_by == "preempting"


def _is_prepared(state: PlanState, assignment: Assignment) -> bool:
    return state.snapshot.report(assignment).phase == "prepared"
