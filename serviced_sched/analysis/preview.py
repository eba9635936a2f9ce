"""Predicts where the cluster will end up, for `plan` and for dry runs.

A preview runs the real planner step after step, against imaginary workers that always succeed,
until a step changes nothing. A long rolling update is fast-forwarded where that gives the same
result.
"""

from collections import deque
from dataclasses import dataclass, field
from functools import partial

from msgspec.structs import replace

from serviced_sched.model.action import VISIBLE_ACTIONS, Action
from serviced_sched.model.assignment import Assignment, HostAssignments
from serviced_sched.model.job import Obstacle
from serviced_sched.model.reasons import Reason
from serviced_sched.model.report import SETTLED, HostReport
from serviced_sched.model.service import Service
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.model.storage import StorageReport
from serviced_sched.model.transfer import Transfer, TransferReport
from serviced_sched.planning.planner import Plan, Planner
from serviced_sched.planning.replace import steps
from serviced_sched.planning.replace.budget import Budget, is_serving
from serviced_sched.planning.replace.successors import successor_for_update
from serviced_sched.planning.runs.applied import open_hosts, revise_open_runs, start_applied_run
from serviced_sched.planning.runs.derive import last_run_numbers
from serviced_sched.planning.slots import slots_of
from serviced_sched.planning.state import PlanState

# This is far more steps than any slot needs. Only a strategy that keeps changing its choice reaches
# the limit.
_MAX_STEPS_PER_SLOT = 20


@dataclass(frozen=True)
class Preview:
    actions: list[Action]
    outcome: Snapshot
    # Whether the leader would also try the solver, and so may place more than this preview shows.
    contested: bool = False
    # What blocks each drain, by job.
    blocked: dict[str, list[Obstacle]] = field(default_factory=dict)
    copies: list[Action] = field(default_factory=list)  # The moves of data that begin.
    first_step: Plan | None = None


def preview(snapshot: Snapshot, now: float) -> Preview:
    planner = Planner(snapshot)
    outcome = planner.state.snapshot
    _start_batches(planner, now)
    actions: list[Action] = []
    blocked: dict[str, list[Obstacle]] = {}
    to_report = {
        host: initial
        for host, initial in snapshot.host_assignments.items()
        if host in snapshot.hosts
    }
    contested, copies, first_step = False, list[Action](), None
    for number in range(_MAX_STEPS_PER_SLOT * _count_max_slots(outcome)):
        step = planner.step(now)
        first_step = first_step or step
        contested = contested or bool(planner.contested(step))
        actions += (action for action in step.actions if action.kind in VISIBLE_ACTIONS)
        copies += (action for action in step.actions if action.kind == "copy")
        for action in (action for action in step.actions if action.kind == "switch"):
            _count_arrived_data(planner, action)
        outcome.waiting.update(step.waiting)
        for key in step.removed:
            planner.set_service(key, None)
        for service in step.rollbacks:
            planner.set_service(service.key, service)
        for job in planner.state.jobs.running():
            # A preview runs no new search, so it uses the moves that were forecast for the job.
            if job.needs_plan(outcome.status(job)):
                planner.set_job(replace(job, planned=now))
        blocked = step.blocked
        if number and not (step.actions or step.has_more_work or step.progress or step.rollbacks):
            break
        for host, document in (to_report | step.documents).items():
            planner.set_report(host, _make_ideal_report(planner.state, host, document))
        to_report = {}
        actions += _fast_forward_updates(planner, step)
    return Preview(actions, outcome, contested, blocked, copies, first_step)


def _start_batches(planner: Planner, now: float) -> None:
    """Adds the runs that the leader would start. A preview shows only their first tasks."""
    state = planner.state
    state.assumes_success = True
    snapshot, find_hosts = state.snapshot, partial(open_hosts, state.ledger)
    batches = [each for each in snapshot.services.values() if each.batch and not each.run]
    numbers = last_run_numbers(snapshot) if batches else {}
    for service in batches:
        runs, number = state.runs.live(service.key), numbers.get(service.key, 0) + 1
        started = start_applied_run(snapshot, service, runs, number, find_hosts, now)
        for record in (*revise_open_runs(snapshot, service, runs), *started):
            planner.set_service(record.key, record)


def fast_forward(state: PlanState, service: Service, *, alone: bool) -> None:
    """Carries out the rest of an update at once, if nothing else could affect how it goes.

    Each step of the planner looks at every slot, so stepping through a large update takes quadratic
    time. This function chooses successors just as the planner does, and skips only the waiting.

    Call it when a batch has just begun. `alone` says that nothing else is happening in the cluster.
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
    may_change_host = alone and budget.batch == 1 and not service.standby
    remaining = deque(steps.find_outdated(state, service, slots))
    if not alone and not all(
        _can_replace_in_place(state, service, old, budget) for old in remaining
    ):
        return
    while pairs and (may_change_host or all(_has_same_host_and_claims(*pair) for pair in pairs)):
        for old, new in pairs:
            state.forget(old, "it has stopped")
            state.set_goal(new, "run", "promote", "it is ready")
        pairs = []
        while remaining and len(pairs) < budget.batch:
            old = remaining.popleft()
            found = successor_for_update(state, service, old, budget)
            reason = steps.why_outdated(service, old)
            if isinstance(found, Reason) or steps.assign_successor(
                state, budget, old, found, reason
            ):
                return
            pairs.append((old, found.assignment))


def _can_replace_in_place(
    state: PlanState, service: Service, old: Assignment, budget: Budget
) -> bool:
    """Whether the successor would wait for `old` to stop, and then take its host and claims."""
    found = successor_for_update(state, service, old, budget)
    if isinstance(found, Reason) or found.warning:
        return False
    return found.assignment.goal == "follow" and _has_same_host_and_claims(old, found.assignment)


def _has_same_host_and_claims(old: Assignment, new: Assignment) -> bool:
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
        planner.set_report(host, _make_ideal_report(state, host, document))
    return [action for action in actions if action.kind in VISIBLE_ACTIONS]


def _count_max_slots(snapshot: Snapshot) -> int:
    """Returns a number that is higher than the number of slots that a preview can touch."""
    counts = (service.instances for service in snapshot.services.values())
    wanted = sum(count if isinstance(count, int) else len(snapshot.hosts) for count in counts)
    return (
        1
        + wanted
        + sum(len(document.assignments) for document in snapshot.host_assignments.values())
    )


def _make_ideal_report(state: PlanState, host: str, document: HostAssignments) -> HostReport:
    """Returns the report of a worker on which every assignment reaches its goal.

    An assignment keeps its last report if its host is out of contact. It also does if it has
    already failed or ended, unless its goal is to stop.
    """
    reports = {}
    for assignment in document.assignments:
        known = state.snapshot.report(assignment)
        is_final = known.is_failing or known.has_ended
        keeps_report = not state.in_contact(assignment) or (is_final and assignment.goal != "stop")
        reports[assignment.serial] = known if keeps_report else SETTLED[assignment.goal]
    last = state.snapshot.reports.get(host, HostReport())
    storage = last.storage
    transfers = {r.transfer.number: r.transfer for r in document.volumes if r.transfer}
    if transfers:
        progress = tuple(_ideal_transfer_report(host, each) for each in transfers.values())
        storage = replace(storage or StorageReport(), transfers=progress)
    return HostReport(reports, last.load, storage=storage)


def _ideal_transfer_report(host: str, transfer: Transfer) -> TransferReport:
    if host == transfer.target:
        return TransferReport(transfer.number, "ready")
    return TransferReport(transfer.number, "done" if transfer.stage == "final" else "copied")


def _count_arrived_data(planner: Planner, switch: Action) -> None:
    """Takes the data's size from its new host's free space, which a later move must see."""
    state = planner.state
    report = state.snapshot.reports.get(switch.host)
    if report and report.storage and report.storage.free is not None:
        volumes = [volume for volume in switch.volumes if volume.kind != "disk"]
        size = state.ledger.volumes.size_of(switch.previous_host or "", volumes).size
        storage = replace(report.storage, free=max(report.storage.free - size, 0))
        planner.set_report(switch.host, replace(report, storage=storage))
