"""Says what a run waits for, and what the services that depend on a batch service wait for."""

from collections.abc import Iterable

from serviced_sched.model.reasons import Reason
from serviced_sched.model.run import RunStatus
from serviced_sched.model.service import Service
from serviced_sched.planning.state import PlanState


def why_run_waits(state: PlanState, service: Service) -> Reason | None:
    """Returns why a run may not start any task yet, apart from its dependencies."""
    run, parent = service.run, state.snapshot.services.get(service.parent)
    assert run
    if parent and parent.held and not service.is_one_off:
        return Reason("gated", f"waiting for `release {parent.key}`, as it is held")
    if parent and run.follows_service and parent.state != "running":
        return Reason("gated", f"waiting for `start {parent.key}`, as it is {parent.state}")
    if run.expires is not None and run.expires <= state.now:  # It may come from an old backup.
        return Reason("gated", "waiting for its client, which has not renewed it")
    if not run.is_exclusive:
        return None
    for other in state.runs.live(service.parent):
        if other.run and other.run.number < run.number and _is_active(state, other):
            return Reason("gated", f"waiting for run {other.run.number} to end")
    # The service may have had instances of its own before it became a batch service.
    if state.ledger.unordered_assignments(service.parent):
        return Reason("gated", f"waiting for the old instances of {service.parent} to stop")
    return None


def why_instances_wait(state: PlanState, service: Service) -> Reason | None:
    """Returns a reason while a service that was a batch service still has a task."""
    for run in () if service.batch else state.runs.live(service.key):
        if run.run and _is_active(state, run):
            return Reason("gated", f"waiting for run {run.run.number} to end")
    return None


def why_storage_is_in_use(state: PlanState, service: Service) -> Reason | None:
    """Returns why the service may not start or move, if that could give its storage two writers.

    A one-off run uses the storage of its service's first instance, or of the first task of a run.
    A service that is pinned to the other writer's host need not wait, since one host writes.
    """
    parent = state.snapshot.services.get(service.parent)
    # A one-off run has one instance, so its own record would count any share as one writer's.
    owner = parent if parent and service.is_one_off else service
    if not service.task.volumes or not owner.has_single_writer_storage:
        return None
    others = [each for each in state.runs.live(service.parent) if each.key != service.key]
    if not service.is_one_off:
        others = [each for each in others if each.is_one_off]
    elif parent:
        others.append(parent)
    for other in others:
        for each in state.ledger.unordered_assignments(other.key):
            if each.index == 0 and each.takes_room and each.host != service.host:
                return Reason("gated", f"waiting for {other.name}, which uses its storage")
    return None


def unmet_batch_condition(state: PlanState, dependency: Service, *, start_only: bool) -> str:
    """Returns what a batch service has yet to do for its dependents, or "" if nothing.

    A scheduled service has nothing to do, since its next run may be days away.
    """
    if dependency.schedule:
        return ""
    runs = current_runs(dependency, state.runs.history(dependency.key).values())
    if any(each.result == "succeeded" or (start_only and each.started) for each in runs):
        return ""
    if state.assumes_success and dependency.has_applied_run:
        live = state.runs.live(dependency.key)
        if any(state.ledger.unordered_assignments(each.key) for each in live):
            return ""
    return "start" if start_only else "complete"


def current_runs(service: Service, history: Iterable[RunStatus]) -> list[RunStatus]:
    """Returns the runs that do the work of a batch service's current task, oldest first."""
    if not service.has_applied_run:
        return []
    first = service.cursor.applied_run
    later = (each for each in history if each.run.trigger != "one-off" and each.run.number >= first)
    runs = sorted(later, key=lambda each: each.run.number)
    if not (runs and runs[0].run.number == first and runs[0].run.revision):
        return runs  # The status of the first one has been dropped, or was unreadable.
    # A rollback of the store keeps the runs of later versions, whose results say nothing of this.
    return [each for each in runs if each.run.work == runs[0].run.work]


def _is_active(state: PlanState, service: Service) -> bool:
    if service.is_one_off:
        return False
    is_open = state.snapshot.run_status(service).is_open
    return is_open or bool(state.ledger.unordered_assignments(service.key))
