"""The lifecycle of one copy, as pure functions of its assignment, its state and the time."""

from typing import Literal

from msgspec.structs import replace

from serviced_sched.model.assignment import Assignment
from serviced_sched.model.names import is_run_key
from serviced_sched.model.quoted_output import HEALTH_CHECK_FAILED
from serviced_sched.model.report import AssignmentReport, Health, Phase
from serviced_sched.model.task import HealthCheck, Task
from serviced_sched.model.value import Value
from serviced_sched.runtime.common import KILLED
from serviced_sched.runtime.interface import Observed

# What the worker can do to a copy. `fence` removes it because its lease has expired. `discard`
# removes an unhealthy copy, so that a new one starts.
Operation = Literal["prepare", "start", "pause", "resume", "remove", "fence", "discard"]

FIRST_BACKOFF = 1.0
MAX_BACKOFF = 300.0
STEADY = 1.0  # with no health check, a copy is ready after running this long
_MAX_SKEW = 60.0  # a start time further ahead than this shows that the clock was set back
_MAX_MESSAGE_LENGTH = 240
_PHASE_DURING: dict[Operation, Phase] = {
    "prepare": "pulling",
    "start": "starting",
    "remove": "stopping",
    "fence": "stopping",
    "discard": "stopping",
}
_POWER_LOSS_CODES = (KILLED, 255, None)


class Progress(Value, frozen=True):
    """What the worker knows about one copy. Only `report` is stored, and survives a restart."""

    report: AssignmentReport = AssignmentReport()
    prepared: bool = False
    failed_probes: int = 0
    next_probe: float = 0.0
    serves_until: float = 0.0  # a stopping copy serves until then, so its clients can move first
    was_watched: bool = False  # the agent and the runtime have both been up since it was last seen
    interrupted: bool = False  # it went down with its host; the worker has yet to handle that

    def with_report(self, **changes: object) -> "Progress":
        if "message" in changes:
            changes["message"] = " ".join(str(changes["message"]).split())[:_MAX_MESSAGE_LENGTH]
        return replace(self, report=replace(self.report, **changes))


def update_ready_time(progress: Progress, now: float) -> Progress:
    report = progress.report
    # The clock was set back; an update would wait for that time.
    if report.ready and (report.ready_at or 0) > now:
        return progress.with_report(ready_at=now)
    if report.ready == (report.ready_at is not None):
        return progress
    if report.ready:
        return progress.with_report(ready_at=now, false_starts=0)
    return progress.with_report(ready_at=None)


def delay_stop(progress: Progress, delay: float, now: float) -> Progress:
    """Lets a copy serve for `delay` before it stops.

    That applies only if it was ready, or if the previous agent may have begun the delay.
    """
    report = progress.report
    if (report.ready or report.phase == "stopping") and not progress.serves_until:
        return replace(progress, serves_until=now + delay)
    return progress


def set_wait_reason(progress: Progress, why: str) -> Progress:
    """Says why the copy waits for its dependencies. An empty `why` ends the wait.

    The message of a failed pull is not replaced.
    """
    if progress.report.phase != "failed":
        progress = progress.with_report(message=why)
    return progress if why else progress.with_report(waiting_since=None)


def may_become_ready(report: AssignmentReport, task: Task) -> bool:
    """Whether the copy may become ready at any moment. A one-shot may run for hours first."""
    is_unready = report.phase == "running" and not report.ready
    return is_unready and report.health != "unhealthy" and not task.one_shot


def backoff(failures: int) -> float:
    return min(FIRST_BACKOFF * 2.0 ** min(failures - 1, 30), MAX_BACKOFF)


def health_check_of(
    assignment: Assignment, task: Task, seen: Observed | None
) -> HealthCheck | None:
    """Returns the task's own health check, or else its image's with the service's timings."""
    timings = assignment.supervision.image_check
    if task.healthcheck or task.one_shot or not (timings and seen and seen.image_check):
        return task.healthcheck
    return timings.adjust(seen.image_check)


def after_observation(
    progress: Progress, assignment: Assignment, task: Task, seen: Observed | None, now: float
) -> Progress:
    """Updates the progress from what the runtime shows. No operation may be running on the copy."""
    goal = assignment.goal
    if seen and seen.state != "created":
        progress = _after_run_observed(progress, assignment, task, seen, now)
    elif progress.report.container and is_run_key(assignment.service):
        progress = task_vanished(progress)
    elif not progress.report.has_ended:  # an ended copy stays so, even if its container is pruned
        progress = progress.with_report(ready=False, health="none", endpoints=())
        is_backing_off = progress.report.phase == "restarting" and progress.report.next_try
        if progress.report.phase != "failed" and not is_backing_off:
            idle: Phase = "prepared" if progress.prepared else "assigned"
            progress = progress.with_report(phase="starting" if seen else idle)
    if not progress.was_watched:
        progress = replace(progress, was_watched=True)
    if goal == "stop":
        phase = "stopping" if seen else "stopped"
        return progress.with_report(phase=phase, ready=False)
    if goal == "pause" and not (progress.report.has_ended or (seen and seen.state == "running")):
        return progress.with_report(phase="paused", ready=False)
    return progress


def _after_run_observed(
    progress: Progress, assignment: Assignment, task: Task, seen: Observed, now: float
) -> Progress:
    report, was_watched = progress.report, progress.was_watched
    started_at = now if seen.started_at is None else seen.started_at
    if seen.started_at != report.started_at:
        progress = Progress(report, progress.prepared).with_report(
            started_at=seen.started_at,
            restarts=report.restarts + (report.started_at is not None),
            phase="starting",
            health="none",
            ready=False,
            next_try=None,
            message="",
            turned_unhealthy=False,
            waiting_since=None,
        )
    progress = progress.with_report(container=seen.id, endpoints=seen.endpoints)
    report = progress.report
    if seen.state == "exited":
        if report.has_ended:
            return progress
        # A failed pause or removal also sets `next_try`, so an exit that ends the work goes on.
        is_final = is_run_key(assignment.service) or (task.one_shot and _has_succeeded(seen))
        if report.next_try is not None and not is_final:  # this exit has been counted
            return progress.with_report(
                phase="failed" if report.phase == "failed" else "restarting"
            )
        lasted = (seen.finished_at or now) - started_at
        progress = progress.with_report(
            exit_code=seen.exit_code,
            oom_killed=seen.oom_killed,
            failures=0 if lasted >= task.restart_policy.window else report.failures,
            health="none",
        )
        if is_run_key(assignment.service):
            return _task_ended(progress, seen)
        if task.one_shot and _has_succeeded(seen):
            return _completed(progress)
        if _was_host_shutdown(seen, was_watched) and task.restart_policy.condition != "none":
            return _interrupted(progress, now)
        if seen.exit_code == 0 and assignment.supervision.completes and seen.ended_by == "itself":
            return _completed(progress)
        return _exited(progress, task, seen, now)
    if seen.state == "paused":
        return progress.with_report(phase="paused", ready=False)
    if health_check_of(assignment, task, seen):
        health: Health = "starting" if report.health == "none" else report.health
        # When a check is added to a running instance, that instance serves on until it fails.
        ready = health == "healthy" or (health == "starting" and report.ready)
        return progress.with_report(phase="running", health=health, ready=ready)
    if report.health != "none":  # its check has been turned off
        progress = progress.with_report(health="none", message="", turned_unhealthy=False)
    is_steady = report.ready or not -_MAX_SKEW < now - started_at < STEADY
    return progress.with_report(phase="running", ready=is_steady and not task.one_shot)


def _has_succeeded(seen: Observed) -> bool:
    """A program that is told to stop may exit with 0, although its work is not done."""
    return seen.exit_code == 0 and seen.ended_by not in ("signal", "host")


def _was_host_shutdown(seen: Observed, was_watched: bool) -> bool:
    """A kill counts as a crash if the worker was watching, and otherwise as a shutdown."""
    was_killed = seen.ended_by == "signal" or seen.exit_code in _POWER_LOSS_CODES
    is_unexplained = was_killed and not (was_watched or seen.oom_killed)
    return seen.ended_by in ("host", "unknown") or is_unexplained


def _completed(progress: Progress) -> Progress:
    return progress.with_report(
        phase="completed", ready=True, failures=0, message="", turned_unhealthy=False, next_try=None
    )


def _task_ended(progress: Progress, seen: Observed) -> Progress:
    """Ends the copy of a run's task for good. Only the leader retries one, and it records that."""
    ended = progress.with_report(phase="exited", ready=False, false_starts=0, next_try=None)
    if seen.exit_code != 0:
        return ended.with_report(message=_describe_exit(seen))
    if seen.ended_by == "signal":
        return ended.with_report(message="it was stopped by a signal", exit_code=None)
    if seen.ended_by == "host":
        message = "its host or its runtime went down before it was seen to finish"
        return ended.with_report(message=message, exit_code=None)
    return _completed(progress)


def task_vanished(progress: Progress) -> Progress:
    if progress.report.has_ended:
        return progress
    message = "its container was removed before it had finished"
    return progress.with_report(phase="exited", message=message, ready=False, next_try=None)


def _interrupted(progress: Progress, now: float) -> Progress:
    return replace(progress, interrupted=True).with_report(
        phase="restarting",
        message="stopped when its host or its runtime went down",
        ready=False,
        failures=0,
        next_try=now + FIRST_BACKOFF,
        turned_unhealthy=False,
    )


def _exited(progress: Progress, task: Task, seen: Observed, now: float) -> Progress:
    policy, report, what = task.restart_policy, progress.report, _describe_exit(seen)
    was_ready = report.ready or report.turned_unhealthy
    if was_ready and seen.exit_code != 0 and seen.ended_by == "itself":
        progress = progress.with_report(crashed_at=now)
    progress = _back_off(progress, "restarting", what, now, policy.delay)
    attempts = min(report.failures, report.restarts)  # a failed pull is no restart
    if policy.condition == "none" or (policy.condition == "on-failure" and seen.exit_code == 0):
        has_finished = seen.exit_code == 0 and seen.ended_by == "itself"
        hint = "; if that is its job, set one_shot" if has_finished else ""
        why = f"its restart condition is {policy.condition}{hint}"
    elif 0 < policy.max_attempts <= attempts:
        why = f"its max_attempts is {policy.max_attempts}"
    elif policy.max_attempts or (policy.delay and seen.exit_code == 0):
        # Report no false start, as a move would reset the attempts or a periodic command's wait.
        return progress.with_report(false_starts=0)
    else:
        return progress
    message = f"{what}, and {why}"
    return progress.with_report(phase="exited", message=message, next_try=None, false_starts=0)


def _describe_exit(seen: Observed) -> str:
    code = "" if seen.exit_code is None else f" with code {seen.exit_code}"
    return f"exited{code}" + (": killed for running out of memory" if seen.oom_killed else "")


def _back_off(
    progress: Progress, phase: Phase, message: str, now: float, min_delay: float = 0.0
) -> Progress:
    failures = progress.report.failures + 1
    return progress.with_report(
        phase=phase,
        message=message,
        ready=False,
        failures=failures,
        false_starts=progress.report.false_starts + (not progress.report.ready),
        next_try=now + max(backoff(failures), min_delay),
    )


def next_operation(
    progress: Progress, assignment: Assignment, task: Task, seen: Observed | None, now: float
) -> Operation | None:
    state = seen.state if seen else None
    if assignment.goal == "stop":
        return "remove" if seen else None
    if seen and assignment.goal == "run" and _may_be_discarded(progress.report, assignment):
        return "discard"
    longest = max(MAX_BACKOFF, task.restart_policy.delay)
    if progress.report.has_ended or is_in_future(progress.report.next_try or 0, now, longest):
        return None
    if assignment.goal == "pause":
        return "pause" if state == "running" else None
    if not seen and not progress.prepared:
        return "prepare"
    if assignment.is_dormant or state == "running":
        return None
    if state == "paused":
        return "resume"
    return "start" if progress.report.waiting_since is None else None


def _may_be_discarded(report: AssignmentReport, assignment: Assignment) -> bool:
    permit = assignment.permit
    is_permitted = permit and (permit.kind, permit.request) == ("restart", report.started_at)
    return bool(is_permitted) and report.turned_unhealthy and not report.has_ended


def after_discard(progress: Progress, task: Task, now: float) -> Progress:
    """Backs off as after a crash, once an unhealthy container has been removed."""
    report, policy = progress.report, task.restart_policy
    if now - (report.started_at or now) >= policy.window:
        progress = progress.with_report(failures=0)
    why = report.message or HEALTH_CHECK_FAILED
    return _back_off(progress, "restarting", why, now, policy.delay).with_report(
        health="none",
        turned_unhealthy=False,
        crashed_at=now,
        false_starts=0,
        exit_code=None,
        oom_killed=False,
    )


def is_in_future(time: float, now: float, at_most: float) -> bool:
    """Whether `time` is ahead, by no more than `at_most`. More means the clock was set back."""
    return now < time <= now + at_most


def after_operation_began(progress: Progress, operation: Operation) -> Progress:
    # A retry keeps showing its failure, so that a missing image does not flicker.
    if operation not in _PHASE_DURING or (
        progress.report.phase == "failed" and operation != "remove"
    ):
        return progress
    return progress.with_report(phase=_PHASE_DURING[operation], ready=False)


def after_operation_ended(
    progress: Progress, operation: Operation, error: str | None, now: float
) -> Progress:
    if error is not None:
        # The image may be what has gone missing, so a failed start fetches it again.
        return replace(_back_off(progress, "failed", error, now), prepared=False)
    if operation == "prepare":
        progress = replace(progress, prepared=True)
    return progress.with_report(phase="starting", next_try=None, message="")
