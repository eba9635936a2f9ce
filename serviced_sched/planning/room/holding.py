"""A newcomer's hold on the room that is being made for it.

It is assigned at once, which overbooks its host, so that nothing else takes what is freed. What
follows is read from the assignments and the jobs, so a new leader carries on.
"""

from collections.abc import Sequence

from msgspec.structs import replace

from serviced_sched.model.assignment import Copy
from serviced_sched.model.job import Job
from serviced_sched.model.service import PER_HOST, Service
from serviced_sched.placement.rules.interface import holder_name, listed
from serviced_sched.planning.filling import Reasons, could_fill, find_hosts
from serviced_sched.planning.room.preempting import find_victims
from serviced_sched.planning.room.scene import Clearing, Scene, Want
from serviced_sched.planning.slots import Vacancy
from serviced_sched.planning.working import WorkingState

# These start a holder's `why`, which is also the record of how its room is to come.
BY_MOVING = "room is made by moving"
BY_PREEMPTING = "it preempts"


def hold(state: WorkingState, service: Service, clearing: Clearing) -> list[Copy]:
    """Moves begin at once. Victims run on until the newcomer has its image."""
    names = [f"{each.service}/{each.index}" for each in clearing.moves or clearing.victims]
    why = f"{BY_MOVING if clearing.moves else BY_PREEMPTING} {listed(names)}"
    holders = []
    for want, host, claims in clearing.seats:
        copy, lost = (
            state.new_copy(want.service, want.vacancy.slot, host, "hold", why),
            want.vacancy.lost,
        )
        holders.append(replace(copy, claims=claims, marks=("displacing",)))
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


def holders_of(state: WorkingState, service: Service) -> list[Copy]:
    return [copy for copy in state.ledger.copies_of(service.key) if "displacing" in copy.marks]


def advance(state: WorkingState, service: Service, copy: Copy, reasons: Reasons) -> None:
    """Start a holder once it really fits. A gang's wait for each other."""
    group = holders_of(state, service) if service.gang else [copy]
    if _restarts_others(state, service) or not all(_fits(state, service, c) for c in group):
        reasons.add(why_held(state, copy), [copy.index])
        return
    state.ledger.remove(copy)
    with state.ledger.without(_unprepared_beside(state, [copy])):
        claims = state.ledger.claims(state.ledger.for_slot(service, copy.index), copy.host)
    state.ledger.add(copy := replace(copy, claims=claims))
    state.set_goal(copy, "run", "promote", "room has been made")


def why_held(state: WorkingState, copy: Copy) -> str:
    if job := _job_for(state, copy):
        return f"waiting for job {job.id} to make room on {copy.host}"
    if _preempts(copy) and not _is_prepared(state, copy):
        return f"waiting for its image, before anything on {copy.host} is preempted"
    return f"waiting for others to leave {copy.host}"


def follow_up(scene: Scene, service: Service, group: Sequence[Copy]) -> None:
    """Stop the victims of holders that go together, or let go if their room will not come."""
    state, ledger = scene.state, scene.ledger
    if any(state.in_grace(copy.host) for copy in group):
        return  # or others would be stopped for it as well, elsewhere
    if all(_fits(state, service, copy) for copy in group):
        if _restarts_others(state, service):
            _let_go(state, group, "it is to start together with the others")
        return
    if _job_for(state, group[0]):
        return
    with ledger.without(scene.leaving):
        if all(_fits(state, service, copy) for copy in group):
            return
        with ledger.without(group):
            if could_fill(state, service, [_vacancy(state, service, copy) for copy in group]):
                clearing, why = None, "it fits elsewhere"
            else:
                clearing, why = _victims(scene, service, group), "its room will not come"
    if not clearing:
        _let_go(state, group, why)
    elif all(_is_prepared(state, copy) for copy in group):
        for victim in clearing.victims:
            state.stop(victim, f"preempted by {service.key}, of priority {service.priority}")


def _victims(scene: Scene, service: Service, group: Sequence[Copy]) -> Clearing | None:
    """They are chosen afresh, as much may have changed while the image was fetched."""
    state, ledger = scene.state, scene.ledger
    if not (_preempts(group[0]) and state.snapshot.pool(service.pool).preempt):
        return None
    wants = [
        Want(ledger.for_slot(service, copy.index), Vacancy(copy.index, copy.host), guarded=False)
        for copy in group
    ]
    with ledger.without(_unprepared_beside(state, group)):
        return find_victims(scene, wants)


def _let_go(state: WorkingState, group: Sequence[Copy], why: str) -> None:
    for copy in group:
        state.forget(copy, why)


def _vacancy(state: WorkingState, service: Service, copy: Copy) -> Vacancy:
    only = copy.host if service.instances == PER_HOST else state.home(service, copy.index)
    return Vacancy(copy.index, only)


def _fits(state: WorkingState, service: Service, copy: Copy) -> bool:
    with state.ledger.without([copy, *_unprepared_beside(state, [copy])]):
        return bool(
            find_hosts(state, state.ledger.for_slot(service, copy.index), 1, copy.host).hosts
        )


def _unprepared_beside(state: WorkingState, group: Sequence[Copy]) -> list[Copy]:
    """Other services' holders for which nothing may be stopped yet, so none waits for them."""
    hosts = sorted({copy.host for copy in group})
    beside = (copy for host in hosts for copy in state.ledger.copies_on(host))
    holders = (c for c in beside if "displacing" in c.marks and c.service != group[0].service)
    return [copy for copy in holders if _preempts(copy) and not _is_prepared(state, copy)]


def _restarts_others(state: WorkingState, service: Service) -> bool:
    """A change option may call for a fresh start, which only the filling of a vacancy brings."""
    copies = state.ledger.copies_of(service.key) if service.change_options else ()
    return any(copy.is_active and copy.host not in state.lost for copy in copies)


def _job_for(state: WorkingState, copy: Copy) -> Job | None:
    """Queued or running."""
    is_gang = state.ledger.service(copy.service).gang
    jobs = (j for j in state.jobs.open() if j.kind == "make-room" and j.service == copy.service)
    return next((job for job in jobs if is_gang or job.host == copy.host), None)


def _preempts(copy: Copy) -> bool:
    return copy.why.startswith(BY_PREEMPTING)


def _is_prepared(state: WorkingState, copy: Copy) -> bool:
    return state.snapshot.report(copy).phase == "prepared"
