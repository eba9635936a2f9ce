"""Where the cluster would end up: the real planner, run against workers that always succeed."""

from collections import deque
from dataclasses import dataclass, field

from msgspec.structs import replace

from serviced_sched.model.action import VISIBLE_ACTIONS, Action
from serviced_sched.model.assignment import Assignment, HostAssignments
from serviced_sched.model.job import Obstacle
from serviced_sched.model.reasons import Reason
from serviced_sched.model.report import SETTLED, HostReport
from serviced_sched.model.service import Service
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.planning.planner import Plan, Planner
from serviced_sched.planning.replace import steps
from serviced_sched.planning.replace.budget import Budget, is_serving
from serviced_sched.planning.replace.successors import successor_for_update
from serviced_sched.planning.slots import slots_of
from serviced_sched.planning.state import PlanState

# Far more than a slot's longest path. Only a strategy that keeps changing its mind gets there.
_STEPS_PER_SLOT = 20


@dataclass(frozen=True)
class Preview:
    actions: list[Action]
    outcome: Snapshot
    contested: bool = False  # whether the leader would try the solver, and so may place more
    blocked: dict[str, list[Obstacle]] = field(default_factory=dict)  # for each drain, by job


def preview(snapshot: Snapshot, now: float) -> Preview:
    planner = Planner(snapshot)
    outcome = planner.state.snapshot
    actions: list[Action] = []
    blocked: dict[str, list[Obstacle]] = {}
    to_report = {
        host: doc for host, doc in snapshot.host_assignments.items() if host in snapshot.hosts
    }
    contested = False
    for number in range(_STEPS_PER_SLOT * _most_slots(snapshot)):
        step = planner.step(now)
        contested = contested or bool(planner.contested(step))
        actions += (action for action in step.actions if action.kind in VISIBLE_ACTIONS)
        outcome.waiting.update(step.waiting)
        for key in step.removed:
            planner.set_service(key, None)
        for service in step.rollbacks:
            planner.set_service(service.key, service)
        for job in planner.state.jobs.running():
            if job.needs_plan(outcome.status(job)):  # its forecast will have to do
                planner.set_job(replace(job, planned=now))
        blocked = step.blocked
        if number and not (step.actions or step.has_more_work or step.progress or step.rollbacks):
            break
        for host, document in (to_report | step.documents).items():
            planner.set_report(host, _ideal_report(planner.state, host, document))
        to_report = {}
        actions += _fast_forward_updates(planner, step)
    return Preview(actions, outcome, contested, blocked)


def fast_forward(state: PlanState, service: Service, *, alone: bool) -> None:
    """Carries out the rest of an update in one go, where nothing else could affect its course.

    Each step of the planner looks at every slot, so stepping through a large update takes quadratic
    time. This chooses successors just as the planner does, and leaves out only the waiting.

    Call it when a batch has just begun. `alone` is whether nothing else is going on.
    """
    slots = slots_of(state, service).values()
    if not all(s.active and is_serving(state, s.active) and not s.stopping for s in slots):
        return
    budget = Budget(state, service, slots)
    pairs = [(slot.active, slot.successor) for slot in slots if slot.active and slot.successor]
    if budget.failed or budget.down or any(new.marks for _, new in pairs):
        return
    if not alone and any(new.goal != "follow" for _, new in pairs):
        return
    may_roam = alone and budget.batch == 1 and not service.standby
    rest = deque(steps.find_outdated(state, service, slots))
    if not alone and not all(_disturbs_nobody(state, service, old, budget) for old in rest):
        return
    while pairs and (may_roam or all(_takes_its_place(*pair) for pair in pairs)):
        for old, new in pairs:
            state.forget(old, "it has stopped")
            state.set_goal(new, "run", "promote", "it is ready")
        pairs = []
        while rest and len(pairs) < budget.batch:
            old = rest.popleft()
            found = successor_for_update(state, service, old, budget)
            reason = steps.why_outdated(service, old)
            if isinstance(found, Reason) or steps.assign_successor(
                state, budget, old, found, reason
            ):
                return
            pairs.append((old, found.assignment))


def _disturbs_nobody(state: PlanState, service: Service, old: Assignment, budget: Budget) -> bool:
    found = successor_for_update(state, service, old, budget)
    if isinstance(found, Reason) or found.warning:
        return False
    return found.assignment.goal == "follow" and _takes_its_place(old, found.assignment)


def _takes_its_place(old: Assignment, new: Assignment) -> bool:
    return (old.host, old.claims) == (new.host, new.claims)


def _fast_forward_updates(planner: Planner, step: Plan) -> list[Action]:
    state = planner.state
    begun = dict.fromkeys(action.service for action in step.actions if action.kind == "replace")
    jobs = state.jobs.open()
    if not begun or not all(job.is_update for job in jobs):
        return []
    busy = {action.service for action in step.actions} | {job.service for job in jobs}
    busy.update(key for key, waiting in step.waiting.items() if waiting)
    for key in filter(state.jobs.is_updating, begun):
        fast_forward(state, state.ledger.service(key), alone=busy == {key} and not step.unfilled)
    actions, documents = state.take_edits()
    for host, document in documents.items():
        planner.set_report(host, _ideal_report(state, host, document))
    return [action for action in actions if action.kind in VISIBLE_ACTIONS]


def _most_slots(snapshot: Snapshot) -> int:
    counts = (service.instances for service in snapshot.services.values())
    wanted = sum(count if isinstance(count, int) else len(snapshot.hosts) for count in counts)
    return (
        1
        + wanted
        + sum(len(document.assignments) for document in snapshot.host_assignments.values())
    )


def _ideal_report(state: PlanState, host: str, document: HostAssignments) -> HostReport:
    """Every copy reaches its goal, except those out of contact or already seen to fail or end."""
    reports = {}
    for assignment in document.assignments:
        known = state.snapshot.report(assignment)
        is_final = known.is_failing or known.has_ended
        stuck = not state.in_contact(assignment) or (is_final and assignment.goal != "stop")
        reports[assignment.serial] = known if stuck else SETTLED[assignment.goal]
    storage = state.snapshot.reports.get(host, HostReport()).storage
    return HostReport(reports, storage=storage)
