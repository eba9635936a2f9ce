"""A newcomer's hold on the room that is being made for it.

It is assigned at once, which overbooks its host, so that nothing else takes what is freed. What
follows is read from the assignments and the jobs, so a new leader carries on.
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


def hold(state: PlanState, service: Service, clearing: EvictionPlan) -> list[Assignment]:
    """Moves begin at once. Victims run on until the newcomer has its image."""
    names = [f"{each.service}/{each.index}" for each in clearing.moves or clearing.victims]
    why = f"{ROOM_PREFIXES['moving' if clearing.moves else 'preempting']} {format_list(names)}"
    holders = []
    for placement in clearing.placements:
        assignment = state.new_assignment(placement.request, placement.host, "hold", why)
        holders.append(replace(assignment, claims=placement.claims, marks=("displacing",)))
        lost = placement.request.replaces
        state.assign(holders[-1], "start", why, lost.host if lost else None)
        if lost:
            state.forget(lost, f"{lost.host} is lost")
    if clearing.moves:
        host = holders[-1].host
        job = Job("make-room", moves=clearing.moves, host=host, service=service.key)
        state.jobs.submit(
            replace(job, reason=f"{holder_name(holders[-1])} fits nowhere"), state.now
        )
    return holders


def holders_of(state: PlanState, service: Service) -> list[Assignment]:
    return [
        assignment
        for assignment in state.ledger.assignments_of(service.key)
        if "displacing" in assignment.marks
    ]


def start_if_it_fits(
    state: PlanState, service: Service, assignment: Assignment, reasons: SlotReasons
) -> None:
    """Start a holder once it really fits. A gang's wait for each other."""
    group = holders_of(state, service) if service.gang else [assignment]
    if _restarts_others(state, service) or not all(_fits(state, service, c) for c in group):
        reasons.add(why_held(state, assignment), [assignment.index])
        return
    state.ledger.remove(assignment)
    with state.ledger.trial() as trial:
        trial.remove(_unprepared_beside(state, [assignment]))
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


def follow_up(scene: Candidates, service: Service, group: Sequence[Assignment]) -> None:
    """Stop the victims of holders that go together, or let go if their room will not come."""
    state, ledger = scene.state, scene.ledger
    if any(state.in_grace(assignment.host) for assignment in group):
        return  # or others would be stopped for it as well, elsewhere
    if all(_fits(state, service, assignment) for assignment in group):
        if _restarts_others(state, service):
            _let_go(state, group, "it is to start together with the others")
        return
    if _job_for(state, group[0]):
        return
    with ledger.trial() as trial:
        trial.remove(scene.leaving)
        if all(_fits(state, service, assignment) for assignment in group):
            return
        with ledger.trial() as vacant:
            vacant.remove(group)
            if could_fill(
                state, service, [_vacancy(state, service, assignment) for assignment in group]
            ):
                clearing, why = None, "it fits elsewhere"
            else:
                clearing, why = _victims(scene, service, group), "its room will not come"
    if not clearing:
        _let_go(state, group, why)
    elif all(_is_prepared(state, assignment) for assignment in group):
        for victim in clearing.victims:
            state.stop(victim, f"preempted by {service.key}, of priority {service.priority}")


def _victims(
    scene: Candidates, service: Service, group: Sequence[Assignment]
) -> EvictionPlan | None:
    """They are chosen afresh, as much may have changed while the image was fetched."""
    state, ledger = scene.state, scene.ledger
    if not (_preempts(group[0]) and state.snapshot.pool(service.pool).preempt):
        return None
    # Each replaces its holder, whose effect on redundancy was checked when it was placed.
    requests = [ledger.request(service, each.index, each.host, replaces=each) for each in group]
    with ledger.trial() as trial:
        trial.remove(_unprepared_beside(state, group))
        return find_victims(scene, requests)


def _let_go(state: PlanState, group: Sequence[Assignment], why: str) -> None:
    for assignment in group:
        state.forget(assignment, why)


def _vacancy(state: PlanState, service: Service, holder: Assignment) -> Vacancy:
    return vacancy_for(state, PlacementRequest(service, only_host=holder.host, index=holder.index))


def _fits(state: PlanState, service: Service, assignment: Assignment) -> bool:
    with state.ledger.trial() as trial:
        trial.remove([assignment, *_unprepared_beside(state, [assignment])])
        request = state.ledger.request(service, assignment.index, assignment.host)
        return bool(find_hosts(state, request, 1).hosts)


def _unprepared_beside(state: PlanState, group: Sequence[Assignment]) -> list[Assignment]:
    """Other services' holders for which nothing may be stopped yet, so none waits for them."""
    hosts = sorted({assignment.host for assignment in group})
    beside = (assignment for host in hosts for assignment in state.ledger.assignments_on(host))
    holders = (c for c in beside if "displacing" in c.marks and c.service != group[0].service)
    return [
        assignment
        for assignment in holders
        if _preempts(assignment) and not _is_prepared(state, assignment)
    ]


def _restarts_others(state: PlanState, service: Service) -> bool:
    """A change option may call for a fresh start, which only the filling of a vacancy brings."""
    assignments = state.ledger.assignments_of(service.key) if service.change_options else ()
    return any(
        assignment.is_active and assignment.host not in state.lost for assignment in assignments
    )


def _job_for(state: PlanState, assignment: Assignment) -> Job | None:
    """Queued or running."""
    is_gang = state.ledger.service(assignment.service).gang
    jobs = (j for j in state.jobs.open() if j.traits.makes_room and j.service == assignment.service)
    return next((job for job in jobs if is_gang or job.host == assignment.host), None)


def _preempts(assignment: Assignment) -> bool:
    return assignment.room_made_by == "preempting"


def _is_prepared(state: PlanState, assignment: Assignment) -> bool:
    return state.snapshot.report(assignment).phase == "prepared"
