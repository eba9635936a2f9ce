"""Turns what the leader does and sees into events for the event log."""

from collections.abc import Collection, Iterator, Mapping
from itertools import groupby

from serviced_sched.model.action import DATA_ACTIONS, VISIBLE_ACTIONS
from serviced_sched.model.assignment import Assignment, HostAssignments, HostBackoff
from serviced_sched.model.brake import Brake
from serviced_sched.model.events import Event
from serviced_sched.model.host import Host
from serviced_sched.model.job import QUEUED, JobStatus
from serviced_sched.model.names import is_run_key, parent_key
from serviced_sched.model.pressure import describe_pressure
from serviced_sched.model.report import NOT_REPORTED, AssignmentReport, HostReport
from serviced_sched.model.run import RunStatus
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.model.units import counted
from serviced_sched.planning.planner import Plan

_MAX_LISTED = 10  # If a service has more actions of one kind, they share one event.
_LOGGED_ACTIONS = VISIBLE_ACTIONS | DATA_ACTIONS


def of_plan(plan: Plan, now: float) -> Iterator[Event]:
    for host in plan.lost:
        yield Event(now, "lost", "its grace has ended", host=host)
    visible = (action for action in plan.actions if action.kind in _LOGGED_ACTIONS)
    for (service, kind), group in groupby(visible, lambda action: (action.service, action.kind)):
        if is_run_key(service):  # Its tasks would crowd all else out of the log.
            continue
        actions = list(group)
        if len(actions) > _MAX_LISTED:
            yield Event(now, kind, f"{len(actions)} instances; {actions[0].reason}", service)
        else:
            for action in actions:
                message = "; ".join(filter(None, (action.reason, action.warning)))
                yield Event(now, kind, message, service, action.index, action.host)
        for action in actions:
            yield from (
                Event(now, "waived", waiver, service, action.index, action.host)
                for waiver in action.waivers
            )
    yield from (Event(now, "removed", "it is forgotten", host=host) for host in plan.removed_hosts)


def of_runs(before: Mapping[str, RunStatus], plan: Plan, now: float) -> Iterator[Event]:
    """Yields an event when a run starts, retries and ends, but none for a task that succeeds."""
    for key, status in plan.runs.items():
        if not (status and (old := before.get(key))):
            continue
        texts = ["has started"] if status.started and not old.started else []
        if retries := status.retries - old.retries:
            last = next(each for each in reversed(status.attempts) if each.result != "succeeded")
            others = f" and {retries - 1} more" if retries > 1 else ""
            texts.append(f"retries task {last.index}{others}: {last.message}")
        if old.is_open and not status.is_open:
            verb = "has" if status.result in ("succeeded", "failed") else "was"
            texts.append(": ".join(filter(None, (f"{verb} {status.result}", status.message))))
        for text in texts:
            yield Event(now, "run", f"run {status.run.number} {text}", parent_key(key))


def of_backoffs(before: Mapping[str, HostBackoff], plan: Plan, now: float) -> Iterator[Event]:
    for host, document in plan.documents.items():
        old, new = before.get(host, HostBackoff()), document.suspicion or HostBackoff()
        if new.until and not old.until:
            why = f"for {new.until - now:.0f} s: what would not start there runs elsewhere"
            yield Event(now, "avoided", why, new.service, host=host)
        elif old.until and not new.until:
            yield Event(now, "retried", "it may be given work again", host=host)


def of_brakes(before: Collection[str], after: Mapping[str, Brake], now: float) -> Iterator[Event]:
    for pool, brake in after.items():
        if pool not in before:
            yield Event(now, "brake", f"on: {brake.reason}")
    yield from (Event(now, "brake", f"off for pool {pool}") for pool in before if pool not in after)


def of_adoptions(documents: Mapping[str, HostAssignments], now: float) -> Iterator[Event]:
    for host, document in documents.items():
        kept = counted(len(document.assignments), "instance")
        yield Event(
            now, "brake", f"on: the store is behind this host, which keeps its {kept}", host=host
        )


def of_jobs(
    snapshot: Snapshot, statuses: dict[str, JobStatus], plan: Plan, now: float
) -> Iterator[Event]:
    """`statuses` holds the last status of each open job. This function keeps it up to date."""
    for name, status in plan.progress.items():
        job, before = snapshot.jobs[name], statuses.pop(name, QUEUED)
        if status.is_open:
            statuses[name] = status
        has_advanced = status.state != before.state and status.state not in ("queued", "waiting")
        if has_advanced or status.stalled > before.stalled:
            state = "stalled" if status.stalled else status.state
            summary = (
                f"{job.kind} {name} {'has' if state in ('stalled', 'failed') else 'is'} {state}"
            )
            detail = status.message or (job.reason if status.is_open else "")
            message = ": ".join(filter(None, (summary, detail)))
            yield Event(now, "job", message, job.service, host=job.host, by=job.by)


def of_hosts(before: Mapping[str, Host], after: Mapping[str, Host], now: float) -> Iterator[Event]:
    for name, host in after.items():
        if name not in before:
            yield Event(now, "joined", f"in pool {host.pool}", host=name)
        elif before[name].state != host.state:
            detail = "; ".join(host.faults.values()) if host.state == "degraded" else ""
            yield Event(now, host.state, detail or f"it was {before[name].state}", host=name)
        earlier = before[name].pressure if name in before else {}
        if begun := {each: why for each, why in host.pressure.items() if each not in earlier}:
            yield Event(now, "pressure", f"it is {describe_pressure(begun)}", host=name)
        if ended := [each for each in earlier if each not in host.pressure]:
            yield Event(now, "recovered", f"it has enough {' and '.join(ended)} again", host=name)


def of_report(
    document: HostAssignments, before: HostReport, after: HostReport, now: float
) -> Iterator[Event]:
    for assignment in document.assignments:
        old, new = (
            report.assignments.get(assignment.serial, NOT_REPORTED) for report in (before, after)
        )
        if old == new or is_run_key(assignment.service):
            continue
        if change := _describe_change(assignment, old, new):
            yield Event(now, *change, assignment.service, assignment.index, assignment.host)


def _describe_change(
    assignment: Assignment, old: AssignmentReport, new: AssignmentReport
) -> tuple[str, str] | None:
    """Returns the kind and the message of the event for a changed report, if it needs one."""
    if assignment.completed:  # Its events were written when it ran.
        return None
    if new.has_failed_since(old):
        if old.turned_unhealthy and new.phase == "restarting" and new.exit_code is None:
            return "restarted", new.message
        return ("failed" if new.phase == "failed" else "exited"), new.message
    if new.health == "unhealthy" and old.health != "unhealthy":
        return "unhealthy", new.message
    if new.phase == "completed" and old.phase != "completed":
        return "completed", "it exited with code 0"
    if new.ready and not old.ready:
        return "ready", "it is healthy" if new.health == "healthy" else "it is running"
    return None
