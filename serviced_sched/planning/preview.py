"""Where the cluster would end up: the real planner, run against workers that always succeed."""

from dataclasses import dataclass, field

from msgspec.structs import replace

from serviced_sched.model.action import VISIBLE_ACTIONS, Action
from serviced_sched.model.assignment import Assignments
from serviced_sched.model.job import Obstacle
from serviced_sched.model.report import SETTLED, HostReport
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.planning.moving.hurrying import hurry
from serviced_sched.planning.planner import Plan, Planner
from serviced_sched.planning.working import WorkingState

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
    to_report = {host: doc for host, doc in snapshot.assignments.items() if host in snapshot.hosts}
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
        if number and not (step.actions or step.more or step.progress or step.rollbacks):
            break
        for host, document in (to_report | step.documents).items():
            planner.set_report(host, _ideal_report(planner.state, host, document))
        to_report = {}
        actions += _hurry_updates(planner, step)
    return Preview(actions, outcome, contested, blocked)


def _hurry_updates(planner: Planner, step: Plan) -> list[Action]:
    state = planner.state
    begun = dict.fromkeys(action.service for action in step.actions if action.kind == "replace")
    jobs = state.jobs.open()
    if not begun or not all(job.is_update for job in jobs):
        return []
    busy = {action.service for action in step.actions} | {job.service for job in jobs}
    busy.update(key for key, waiting in step.waiting.items() if waiting)
    for key in filter(state.jobs.is_updating, begun):
        hurry(state, state.ledger.service(key), alone=busy == {key} and not step.unfilled)
    actions, documents = state.take_edits()
    for host, document in documents.items():
        planner.set_report(host, _ideal_report(state, host, document))
    return [action for action in actions if action.kind in VISIBLE_ACTIONS]


def _most_slots(snapshot: Snapshot) -> int:
    counts = (service.instances for service in snapshot.services.values())
    wanted = sum(count if isinstance(count, int) else len(snapshot.hosts) for count in counts)
    return 1 + wanted + sum(len(document.copies) for document in snapshot.assignments.values())


def _ideal_report(state: WorkingState, host: str, document: Assignments) -> HostReport:
    """Every copy reaches its goal, except those out of contact or already seen to fail or end."""
    reports = {}
    for copy in document.copies:
        known = state.snapshot.report(copy)
        is_final = known.is_failing or known.has_ended
        stuck = not state.in_contact(copy) or (is_final and copy.goal != "stop")
        reports[copy.serial] = known if stuck else SETTLED[copy.goal]
    storage = state.snapshot.reports.get(host, HostReport()).storage
    return HostReport(reports, storage=storage)
