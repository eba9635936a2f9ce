"""The order in which a host's instances start again after a reboot, or after `up` was stopped.

The worker decides alone when the dependencies are on its own host. When one is elsewhere it waits
for the leader's permit. Both waits are limited, so an app comes back without the control plane.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from serviced_sched.model.assignment import Assignment
from serviced_sched.model.names import split_key
from serviced_sched.model.report import AssignmentReport
from serviced_sched.model.task import Task

LOCAL_WAIT = 600.0
REMOTE_WAIT = 120.0


class Instance(NamedTuple):
    assignment: Assignment
    report: AssignmentReport
    task: Task


def may_have_to_wait(assignment: Assignment, on_host: Iterable[Assignment]) -> bool:
    """Whether the instance has dependencies, or its app has start levels on this host."""
    app, _ = split_key(assignment.service)
    with_level = (each for each in on_host if each.supervision.start_level)
    has_dependencies = bool(
        assignment.supervision.after_ready or assignment.supervision.after_started
    )
    return has_dependencies or any(split_key(each.service)[0] == app for each in with_level)


class StartOrder:
    def __init__(self, instances: Iterable[Instance]) -> None:
        self._services: dict[tuple[str, str], list[Instance]] = defaultdict(list)
        # For each app and start level, one service that has yet to start.
        self._unstarted: dict[str, dict[int, str]] = defaultdict(dict)
        for each in instances:
            if each.assignment.goal in ("run", "overlap"):
                app, name = split_key(each.assignment.service)
                self._services[app, name].append(each)
                level, report = each.assignment.supervision.start_level, each.report
                if level and not (report.has_started or report.phase == "failed"):
                    self._unstarted[app][level] = name

    def wait_reason(self, assignment: Assignment, since: float, now: float) -> str:
        """Returns what the instance waits for, or "" once it may start."""
        waited, rules, (app, _) = now - since, assignment.supervision, split_key(assignment.service)
        if not 0 <= waited < LOCAL_WAIT:
            return ""
        for level, name in sorted(self._unstarted[app].items()):
            if not rules.start_level or level < rules.start_level:
                return f"waiting for {name} (start level {level}) to start"
        permit = assignment.permit
        if permit and (permit.kind, permit.request) == ("start", since):
            return ""
        for name in (*rules.after_started, *rules.after_ready):
            if local := self._services[app, name]:
                if condition := _unmet_condition(local, needs_ready=name in rules.after_ready):
                    return f"waiting for {name} to {condition}"
            elif waited < REMOTE_WAIT:
                return f"waiting for {name}, which is not on this host"
        return ""


def _unmet_condition(instances: list[Instance], *, needs_ready: bool) -> str:
    if not needs_ready:
        return "" if any(each.report.has_started for each in instances) else "start"
    if any(each.task.one_shot for each in instances):
        return "" if all(each.report.ready for each in instances) else "complete"
    return "" if any(each.report.ready for each in instances) else "be healthy"
