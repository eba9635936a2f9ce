"""The life of one copy on its host, as pure functions of what was seen and when."""

from typing import Literal

from msgspec.structs import replace

from serviced_sched.model.assignment import Copy, Goal
from serviced_sched.model.report import CopyReport, Health, Phase
from serviced_sched.model.task import HealthCheck, Task
from serviced_sched.model.value import Value
from serviced_sched.runtime.interface import Observed

Chore = Literal[
    "prepare", "start", "pause", "resume", "remove", "fence"
]  # to fence is to remove at once

FIRST_BACKOFF = 1.0
MAX_BACKOFF = 300.0
STEADY = 1.0  # with no health check, a run this long counts as ready
EAGER_PROBE_INTERVAL = 0.5
_MAX_SKEW = 60.0  # a start that is further ahead shows that the clock was set back
_MAX_MESSAGE_LENGTH = 240
_PHASE_DURING: dict[Chore, Phase] = {
    "prepare": "pulling",
    "start": "starting",
    "remove": "stopping",
    "fence": "stopping",
}


class Progress(Value, frozen=True):
    """The report survives a restart of the agent, through the store. The rest need not."""

    report: CopyReport = CopyReport()
    prepared: bool = False
    failed_probes: int = 0
    next_probe: float = 0.0
    serves_until: float = 0.0  # though it is to stop, so that its clients hear of that first

    def with_report(self, **changes: object) -> "Progress":
        if "message" in changes:
            changes["message"] = " ".join(str(changes["message"]).split())[:_MAX_MESSAGE_LENGTH]
        return replace(self, report=replace(self.report, **changes))


def dated(progress: Progress, now: float) -> Progress:
    report = progress.report
    if report.ready and (report.ready_at or 0) > now:  # or an update would wait for that time
        return progress.with_report(ready_at=now)
    if report.ready == (report.ready_at is not None):
        return progress
    if report.ready:
        return progress.with_report(ready_at=now, false_starts=0)
    return progress.with_report(ready_at=None)


def lingering(progress: Progress, delay: float, now: float) -> Progress:
    """Only one that was ready waits, or one that the last agent may have left waiting."""
    report = progress.report
    if (report.ready or report.phase == "stopping") and not progress.serves_until:
        return replace(progress, serves_until=now + delay)
    return progress


def is_warming(report: CopyReport, task: Task) -> bool:
    """Whether it may be ready at any moment. A one-shot may run for hours first."""
    is_unready = report.phase == "running" and not report.ready
    return is_unready and report.health != "unhealthy" and not task.one_shot


def backoff(failures: int) -> float:
    return min(FIRST_BACKOFF * 2.0 ** min(failures - 1, 30), MAX_BACKOFF)


def observed(
    progress: Progress, goal: Goal, task: Task, seen: Observed | None, now: float
) -> Progress:
    """Take in what the runtime shows, while no chore is under way."""
    if seen and seen.state != "created":
        progress = _run_seen(progress, task, seen, now)
    elif not progress.report.has_ended:  # which stands though its container has been pruned
        progress = progress.with_report(ready=False, health="none", endpoints=())
        if progress.report.phase != "failed":
            waiting: Phase = "prepared" if progress.prepared else "assigned"
            progress = progress.with_report(phase="starting" if seen else waiting)
    if goal == "stop":
        phase = "stopping" if seen else "stopped"
        return progress.with_report(phase=phase, ready=False)
    if goal == "pause" and not (progress.report.has_ended or (seen and seen.state == "running")):
        return progress.with_report(phase="paused", ready=False)
    return progress


def _run_seen(progress: Progress, task: Task, seen: Observed, now: float) -> Progress:
    report = progress.report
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
        )
    progress = progress.with_report(container=seen.id, endpoints=seen.endpoints)
    report = progress.report
    if seen.state == "exited":
        if report.has_ended:
            return progress
        if report.next_try is not None:  # this exit has been counted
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
        return _exited(progress, task, seen, now)
    if seen.state == "paused":
        return progress.with_report(phase="paused", ready=False)
    check = task.healthcheck
    health: Health = report.health if report.health != "none" or not check else "starting"
    is_steady = report.ready or not -_MAX_SKEW < now - started_at < STEADY
    ready = health == "healthy" if check else is_steady
    return progress.with_report(phase="running", health=health, ready=ready and not task.one_shot)


def _exited(progress: Progress, task: Task, seen: Observed, now: float) -> Progress:
    policy, report, what = task.restart_policy, progress.report, _describe_exit(seen)
    if task.one_shot and seen.exit_code == 0:
        return progress.with_report(phase="completed", ready=True, failures=0, message="")
    progress = _backing_off(progress, "restarting", what, now, policy.delay)
    attempts = min(report.failures, report.restarts)  # a failed pull is no restart
    if policy.condition == "none" or (policy.condition == "on-failure" and seen.exit_code == 0):
        hint = "; if that is its job, set one_shot" * (seen.exit_code == 0)
        why = f"its restart condition is {policy.condition}{hint}"
    elif 0 < policy.max_attempts <= attempts:
        why = f"its max_attempts is {policy.max_attempts}"
    elif policy.max_attempts or (policy.delay and seen.exit_code == 0):
        # On another host the count, or the wait of a periodic command, would begin again.
        return progress.with_report(false_starts=0)
    else:
        return progress
    message = f"{what}, and {why}"
    return progress.with_report(phase="exited", message=message, next_try=None, false_starts=0)


def _describe_exit(seen: Observed) -> str:
    code = "" if seen.exit_code is None else f" with code {seen.exit_code}"
    return f"exited{code}" + (": killed for running out of memory" if seen.oom_killed else "")


def _backing_off(
    progress: Progress, phase: Phase, message: str, now: float, least: float = 0.0
) -> Progress:
    failures = progress.report.failures + 1
    return progress.with_report(
        phase=phase,
        message=message,
        ready=False,
        failures=failures,
        false_starts=progress.report.false_starts + (not progress.report.ready),
        next_try=now + max(backoff(failures), least),
    )


def next_chore(
    progress: Progress, copy: Copy, task: Task, seen: Observed | None, now: float
) -> Chore | None:
    state = seen.state if seen else None
    if copy.goal == "stop":
        return "remove" if seen else None
    longest = max(MAX_BACKOFF, task.restart_policy.delay)
    if progress.report.has_ended or is_ahead(progress.report.next_try or 0, now, longest):
        return None
    if copy.goal == "pause":
        return "pause" if state == "running" else None
    if not seen and not progress.prepared:
        return "prepare"
    if copy.is_dormant or state == "running":
        return None
    return "resume" if state == "paused" else "start"


def is_ahead(time: float, now: float, at_most: float) -> bool:
    """One that is further ahead than it can have been set shows that the clock was set back."""
    return now < time <= now + at_most


def chore_begun(progress: Progress, chore: Chore) -> Progress:
    # A retry keeps showing its failure, so that a missing image does not flicker.
    if chore not in _PHASE_DURING or (progress.report.phase == "failed" and chore != "remove"):
        return progress
    return progress.with_report(phase=_PHASE_DURING[chore], ready=False)


def chore_ended(progress: Progress, chore: Chore, error: str | None, now: float) -> Progress:
    if error is not None:
        # The image may be what has gone missing, so a failed start fetches it again.
        return replace(_backing_off(progress, "failed", error, now), prepared=False)
    if chore == "prepare":
        progress = replace(progress, prepared=True)
    return progress.with_report(phase="starting", next_try=None, message="")


def probe_is_due(progress: Progress, check: HealthCheck, now: float) -> bool:
    is_early = is_ahead(progress.next_probe, now, check.interval)
    return progress.report.phase == "running" and not is_early


def probed(progress: Progress, check: HealthCheck, error: str | None, now: float) -> Progress:
    report = progress.report
    failures = 0 if error is None else progress.failed_probes + 1
    health: Health = report.health
    if error is None:
        health = "healthy"
    elif health == "starting":
        # Probes are eager at first, so the allowance is one of time rather than of tries.
        allowance = check.start_period + check.retries * check.interval
        health = "unhealthy" if now - (report.started_at or now) > allowance else health
    elif failures >= check.retries:
        health = "unhealthy"
    interval = min(check.interval, EAGER_PROBE_INTERVAL) if health == "starting" else check.interval
    progress = replace(progress, failed_probes=failures, next_probe=now + interval)
    if health == report.health:  # a message that differs each time would be a write each time
        return progress
    message = f"health check failed: {error}" if health == "unhealthy" else ""
    return progress.with_report(health=health, ready=health == "healthy", message=message)
