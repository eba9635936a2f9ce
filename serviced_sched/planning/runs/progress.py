"""Records how each task of a run has ended, and decides when the run ends.

An attempt is written into the run's status before its assignment is stopped or forgotten, and the
leader stores statuses before the hosts' documents. So whichever write a leader fails at, the next
one finds a task's result in the status or in the assignment, and never repeats a finished task.
"""

from collections.abc import Iterable

from msgspec.structs import replace

from serviced_sched.model.assignment import NO_REVISIONS, Assignment
from serviced_sched.model.run import (
    LEASE,
    MAX_FAILED_TASKS,
    Attempt,
    AttemptResult,
    Batch,
    Retry,
    Run,
    RunResult,
    RunStatus,
    with_indexes,
)
from serviced_sched.model.service import PER_HOST, Service
from serviced_sched.model.units import format_duration
from serviced_sched.planning.bad_hosts import fails_to_start
from serviced_sched.planning.host_loss import is_gone
from serviced_sched.planning.state import PlanState

FIRST_BACKOFF = 2.0  # The wait before a retry doubles with each failure of the task.
MAX_BACKOFF = 300.0
KEPT_SUCCESSES, KEPT_FAILURES = 50, 100  # of the attempts of one run
KEPT_RUNS = 10  # of one service, for each result; its one-off runs are counted together


def advance_run(state: PlanState, service: Service) -> None:
    """Brings a run's status up to date, and stops the tasks that are not to go on.

    It must come before anything else in the step that may forget the run's assignments.
    """
    run, batch = service.run, service.batch
    assert run
    assert batch
    before = state.snapshot.run_status(service)
    assignments = state.ledger.assignments_of(service.key)
    status = _with_attempts(state, service, before, assignments)
    if status.is_open and run.hosts:
        status = _without_departed_hosts(state, run, status, assignments)
    if status.is_open and (ending := _find_ending(state, service, run, batch, status)):
        status = replace(status, result=ending[0], message=ending[1], ended=state.now)
    state.runs.put(service.key, status)
    if before.is_open and not status.is_open:
        _drop_old_runs(state, service.parent)

    parent = state.snapshot.services.get(service.parent)
    wanted = parent.state if parent and run.follows_service else "running"
    for assignment in assignments:
        is_recorded = _is_recorded(status, assignment)
        if is_recorded and state.snapshot.report(assignment).has_ended and not assignment.is_freed:
            # The next task need not wait until this container has been removed.
            assignment = state.free(assignment)
        if is_recorded and _is_lost(state, assignment):
            state.forget(assignment, f"{assignment.host} is lost")
        elif is_recorded and _is_kept_for_client(state, run, assignment):
            continue
        elif is_recorded or not status.is_open:
            state.stop(assignment, "its task has ended" if is_recorded else "its run has ended")
        elif _is_idle_without_definition(state, assignment):
            state.stop(assignment, "its host does not have its definition")
        elif wanted == "stopped":
            state.stop(assignment, "stopped")
        elif wanted == "paused" and assignment.goal == "run":
            state.set_goal(assignment, "pause", "pause", "paused")


def is_over(state: PlanState, service: Service) -> bool:
    """Whether the run has ended and has no container left, so that its record can be deleted."""
    has_assignments = state.ledger.unordered_assignments(service.key)
    return not (has_assignments or state.snapshot.run_status(service).is_open)


def clear_orphan(state: PlanState, key: str) -> bool:
    """Clears away a run whose service record is missing. Returns whether nothing is left of it.

    That follows a restore, or damage to the record. A task that still runs is left to finish.
    """
    if (status := state.snapshot.runs.get(key)) and status.is_open:
        why = "its record was lost, so its remaining tasks did not start"
        state.runs.put(key, replace(status, result="failed", message=why, ended=state.now))
    for assignment in state.ledger.assignments_of(key):
        report = state.snapshot.report(assignment)
        if report.phase == "stopped" or _is_lost(state, assignment):
            state.forget(assignment, "its run has ended")
        elif report.has_ended or report.phase == "failed" or assignment.is_dormant:
            state.stop(assignment, "its run has ended")
    return not state.ledger.unordered_assignments(key)


def is_backing_off(service: Service, not_before: float, now: float) -> bool:
    """A wait that is longer than any back-off shows that the clock was set back."""
    return 0 < not_before - now <= max(MAX_BACKOFF, service.task.restart_policy.delay)


def _backoff(service: Service, failures: int) -> float:
    doubled = min(FIRST_BACKOFF * 2.0 ** min(failures - 1, 30), MAX_BACKOFF)
    return max(doubled, service.task.restart_policy.delay)


def _with_attempts(
    state: PlanState, service: Service, status: RunStatus, assignments: list[Assignment]
) -> RunStatus:
    """Returns the status with the attempts that have ended since the last step."""
    if status.started is None:
        starts = (state.snapshot.report(each).started_at for each in assignments)
        status = replace(status, started=min(filter(None, starts), default=None))
    found = (_find_attempt(state, status, each) for each in assignments)
    if not (attempts := list(filter(None, found))):
        return status

    assert service.run
    assert service.batch
    retrying, retries, finished = dict(status.retrying), status.retries, dict[int, bool]()
    # A slot has two assignments only after a leader has failed. If one succeeded, that counts.
    for attempt in sorted(attempts, key=lambda each: each.result != "succeeded"):
        if attempt.index in finished:
            continue
        earlier = retrying.pop(attempt.index, None)
        failures = (earlier.failures if earlier else 0) + (attempt.result != "stopped")
        is_last = failures > service.batch.retries or service.run.trigger == "one-off"
        if attempt.result == "succeeded" or (is_last and status.is_open):
            finished[attempt.index] = attempt.result == "succeeded"
        else:
            wait = _backoff(service, failures) if attempt.result == "failed" else 0.0
            retrying[attempt.index] = Retry(attempt.id, failures, wait and state.now + wait)
            retries += status.is_open
    return replace(
        status,
        finished=with_indexes(status.finished, finished),
        failed=(*status.failed, *(index for index, is_good in finished.items() if not is_good)),
        retrying=retrying,
        retries=retries,
        attempts=_latest_attempts([*status.attempts, *attempts]),
    )


def _find_attempt(state: PlanState, status: RunStatus, assignment: Assignment) -> Attempt | None:
    """Returns the assignment's attempt, if it has ended and is not recorded yet."""
    if assignment.is_dormant or status.is_finished(assignment.index):
        return None
    report = state.snapshot.report(assignment)
    result: AttemptResult
    # A task may have ended by itself just before its worker heard that it was to stop.
    has_stopped = assignment.goal == "stop" and report.phase == "stopped"
    if state.snapshot.is_completed(assignment) or (has_stopped and report.exit_code == 0):
        result, message = "succeeded", ""
    elif _is_recorded(status, assignment):
        return None
    elif report.phase == "exited" or (assignment.is_active and fails_to_start(report)):
        result, message = "failed", report.message
    elif _is_lost(state, assignment):
        result, message = "lost", f"{assignment.host} was lost"
    elif has_stopped and report.exit_code is not None:
        result, message = "failed", f"exited with code {report.exit_code}"
    elif has_stopped:  # It may have run even if no report says so, as a report can be lost.
        result, message = "stopped", "it was stopped before it had finished"
    else:
        return None
    exit_code = 0 if result == "succeeded" else report.exit_code
    place = assignment.index, assignment.host, assignment.serial
    return Attempt(*place, result, state.now, report.started_at, exit_code, message)


def _is_idle_without_definition(state: PlanState, assignment: Assignment) -> bool:
    """Whether a task that its worker found after a restore has no running container any more.

    The worker reports how such a container has exited only when it is told to stop it.
    """
    is_idle = state.snapshot.report(assignment).phase == "failed"
    return is_idle and assignment.revision in NO_REVISIONS


def _is_recorded(status: RunStatus, assignment: Assignment) -> bool:
    retry = status.retrying.get(assignment.index)
    return status.is_finished(assignment.index) or (
        retry is not None and retry.last == assignment.id
    )


def _is_lost(state: PlanState, assignment: Assignment) -> bool:
    return is_gone(state, assignment) or state.snapshot.hosts[assignment.host].is_removed


def _latest_attempts(attempts: list[Attempt]) -> tuple[Attempt, ...]:
    """Keeps successes and failures apart, so that many successes cannot push a failure out."""
    successes = [each for each in attempts if each.result == "succeeded"][-KEPT_SUCCESSES:]
    failures = [each for each in attempts if each.result != "succeeded"][-KEPT_FAILURES:]
    kept = {*successes, *failures}
    return tuple(each for each in attempts if each in kept)


def _without_departed_hosts(
    state: PlanState, run: Run, status: RunStatus, assignments: Iterable[Assignment]
) -> RunStatus:
    """Fails the per-host tasks whose host can no longer start them, or the run would never end."""
    placed, failures = {assignment.index for assignment in assignments}, []
    for index in (each for each in status.unfinished() if each not in placed):
        host = state.snapshot.hosts.get(name := run.hosts[index])
        if not host or host.cordon or name in state.lost:
            why = f"{name} is {'gone' if not host else 'cordoned' if host.cordon else 'lost'}"
            failures.append(Attempt(index, name, 0, "failed", state.now, message=why))
    if not failures:
        return status
    indexes = [each.index for each in failures]
    return replace(
        status,
        finished=with_indexes(status.finished, indexes),
        failed=(*status.failed, *indexes),
        retrying={index: each for index, each in status.retrying.items() if index not in indexes},
        attempts=_latest_attempts([*status.attempts, *failures]),
    )


def _find_ending(
    state: PlanState, service: Service, run: Run, batch: Batch, status: RunStatus
) -> tuple[RunResult, str] | None:
    """Returns the result with which the run ends now, and the reason, or None if it goes on."""
    parent = state.snapshot.services.get(service.parent)
    if run.ending == "skipped":
        return run.ending, run.why
    if service.instances == PER_HOST and not run.hosts:
        return "failed", "no host suits it"
    if status.finished_count >= status.tasks:
        return ("failed", _describe_failures(status)) if status.failed else ("succeeded", "")
    if len(status.failed) >= MAX_FAILED_TASKS:
        return "failed", f"it gave up, as {_describe_failures(status)}"
    if run.ending:
        return run.ending, run.why
    if parent and parent.state == "removed":
        return "cancelled", "its service was removed"
    if parent and not parent.batch and not service.is_one_off:
        return "cancelled", "its service is no longer a batch"
    # A service's own run is only suspended, so that `start` does not repeat its finished tasks.
    if parent and parent.state == "stopped" and run.follows_service and run.trigger != "apply":
        return "cancelled", "its service was stopped"
    if _has_client_gone(state, run):
        return "cancelled", "its client has gone"
    if 0 < batch.deadline <= state.now - run.created:
        return "failed", f"it did not finish within {format_duration(batch.deadline)}"
    return None


def _describe_failures(status: RunStatus) -> str:
    failed = set(status.failed)
    last = next((each for each in reversed(status.attempts) if each.index in failed), None)
    if status.tasks == 1 and last:
        return last.message
    example = f"; task {last.index}: {last.message}" if last else ""
    return f"{len(failed):,} of its {status.tasks:,} tasks failed{example}"


def _has_client_gone(state: PlanState, run: Run) -> bool:
    """A client cannot renew its run while the store is away, so that time does not count."""
    if run.expires is None:
        return False
    return state.now >= max(run.expires, state.snapshot.watched_since + LEASE)


def _is_kept_for_client(state: PlanState, run: Run, assignment: Assignment) -> bool:
    """Whether an exited container stays, because its client may not have read all its output."""
    has_client = run.expires is not None and not run.ending and not _has_client_gone(state, run)
    return has_client and state.snapshot.report(assignment).has_ended


def _drop_old_runs(state: PlanState, service: str) -> None:
    """Deletes the oldest statuses of each kind, so that no kind pushes another out."""
    kinds: dict[str | None, list[str]] = {}
    history = state.runs.history(service)
    for key in sorted(history, key=lambda key: history[key].run.number):
        status = history[key]
        kind = status.run.trigger if status.run.trigger == "one-off" else status.result
        kinds.setdefault(kind, []).append(key)
    for keys in kinds.values():
        for key in keys[:-KEPT_RUNS]:
            if key not in state.snapshot.services:  # With no status, it would run again.
                state.runs.delete(key)
