"""The order in which services are placed, start and stop.

Within an app, start levels and dependencies decide the order. Services stop in the reverse order.
"""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from math import inf

from serviced_sched.model.assignment import Assignment
from serviced_sched.model.reasons import Reason
from serviced_sched.model.service import PER_HOST, Service
from serviced_sched.placement.rules.interface import Rule
from serviced_sched.planning.runs.order import (
    unmet_batch_condition,
    why_instances_wait,
    why_run_waits,
    why_storage_is_in_use,
)
from serviced_sched.planning.slots import compute_demand, is_current, slots_of
from serviced_sched.planning.state import PlanState

LEVEL_TIMEOUT = 600.0  # After this many seconds, a start level no longer holds up the next.
_NOT_STARTED = ("assigned", "pulling", "prepared", "starting", "failed", "paused")


class Gates:
    """Says whether dependencies and start levels let a service start, update or stop.

    An instance is valid for one planning step, in which earlier levels must be reconciled before
    later ones.
    """

    def __init__(self, state: PlanState) -> None:
        self._state = state
        self._services = state.snapshot.services
        self._about_to_start: set[str] = set()
        self._starting: dict[tuple[str, int], Service | None] = {}
        self._stopping: dict[tuple[str, int], list[Service]] = {}

    def expect_start(self, service: Service) -> None:
        """Notes that the service has slots that wait for their turn, so later levels wait too.

        Slots that only lack room do not hold up later levels.
        """
        if not service.held and self._state.now - service.state_since < LEVEL_TIMEOUT:
            self._about_to_start.add(service.key)

    def why_not_start(self, service: Service) -> Reason | None:
        """Returns why the service may not start any instance yet, or None if it may."""
        if service.held:
            return Reason("gated", f"waiting for `release {service.key}`, as it is held")
        if why := (why_run_waits if service.run else why_instances_wait)(self._state, service):
            return why
        if why := why_storage_is_in_use(self._state, service):
            return why
        if service.run and not service.is_one_off and (why := self.why_not_update(service)):
            return why
        for name, key in zip(service.depends_on, service.dependencies, strict=True):
            dependency = self._services.get(key)
            if not dependency or dependency.state != "running":
                condition = dependency.state if dependency else "gone"
                return Reason("gated", f"waiting for {name}, which is {condition}")
            is_awaited = dependency.task.one_shot and name not in service.start_only
            if is_awaited and dependency.cause and self._is_rolling_out(service):
                return Reason(
                    "gated", f"waiting for {name}, whose update failed and was rolled back"
                )
            if unmet := self._unmet_condition(service, dependency):
                held = ", which is held," if dependency.held else ""
                return Reason("gated", f"waiting for {name}{held} to {unmet}")
        for level in self._levels(service.app):
            if level_rank(level) >= level_rank(service.start_level):
                break
            if earlier := self._still_starting(service.app, level):
                return Reason("gated", f"waiting for {earlier.name} (start level {level}) to start")
        return None

    def why_not_update(self, service: Service) -> Reason | None:
        """Returns why the service's update may not go on yet, or None if it may.

        For example, a migration must not run while its database restarts.
        """
        for name, key in zip(service.depends_on, service.dependencies, strict=True):
            if job := self._state.jobs.update_of(key):
                status = self._state.jobs.status(job)
                if status.state == "running" and not status.stalled:
                    return Reason("gated", f"waiting for the update of {name}")
        return None

    def may_start_again(self, service: Service, assignment: Assignment) -> bool:
        """Whether the dependencies are up, so that an instance may start again after a reboot.

        The last report of an unreachable host does not count, because that host may be down too.
        """
        state = self._state
        for dependency in filter(None, map(self._services.get, service.dependencies)):
            others = [
                each for each in state.ledger.assignments_of(dependency.key) if each.goal == "run"
            ]
            reports = [state.snapshot.report(each) for each in others if state.in_contact(each)]
            if dependency.state != "running" or not dependency.instances:
                continue
            if dependency.task.one_shot and not is_current(assignment, service):
                # The one-shot's current version prepares for this instance's successor.
                continue
            if dependency.name in service.start_only:
                is_met = any(report.has_started for report in reports)
            elif dependency.task.one_shot:
                is_met = self._has_completed(dependency)
            else:
                is_met = any(report.ready for report in reports)
            if not is_met:
                return False
        return True

    def why_not_stop(self, service: Service) -> Reason | None:
        """Returns why the service may not stop or pause yet, or None if it may.

        It waits only for services that are also being stopped or paused.
        """
        for level in reversed(self._levels(service.app)):
            if level_rank(level) < level_rank(service.start_level):
                break
            for other in self._still_stopping(service.app, level):
                if level != service.start_level or service.name in other.depends_on:
                    return Reason("gated", f"waiting for {other.name} to be {other.state}")
        return None

    def _is_rolling_out(self, service: Service) -> bool:
        job = self._state.jobs.update_of(service.key)
        return job is not None and job.traits.brings_new_version

    def _unmet_condition(self, service: Service, dependency: Service) -> str:
        """Returns what the dependency has yet to do, such as "be healthy", or "" if nothing."""
        jobs, assignments = self._state.jobs, self._state.ledger.assignments_of(dependency.key)
        follows = dependency.name in service.restarts_with and jobs.update_of(service.key)
        if follows and jobs.update_of(dependency.key):
            return "be replaced"
        if dependency.batch:
            start_only = dependency.name in service.start_only
            return unmet_batch_condition(self._state, dependency, start_only=start_only)
        if dependency.name in service.start_only:
            return "" if any(map(self._has_started, assignments)) else "start"
        if dependency.task.one_shot:
            return "" if self._has_completed(dependency) else "complete"
        return "" if any(map(self._is_ready, assignments)) else "be healthy"

    def _has_completed(self, service: Service) -> bool:
        """Whether the current version of a one-shot service has completed.

        The work of an earlier version, such as a migration, may not be enough for the current one.
        """
        state, assignments = self._state, self._state.ledger.assignments_of(service.key)

        def is_done(assignment: Assignment) -> bool:
            is_wanted = assignment.goal == "run" and is_current(assignment, service)
            return is_wanted and state.snapshot.report(assignment).ready

        if isinstance(service.instances, int):
            return sum(map(is_done, assignments)) >= max(service.instances, 1)
        # An instance on a lost host is never replaced, and a new host may have no instance yet.
        return (
            any(map(is_done, assignments))
            and all(is_done(each) or each.host in state.lost for each in assignments)
            and not compute_demand(state, service, slots_of(state, service)).vacancies
        )

    def _levels(self, app: str) -> list[int]:
        return sorted(self._state.levels[app], key=level_rank)

    def _at_level(self, app: str, level: int) -> Iterator[Service]:
        return (self._services[key] for key in sorted(self._state.levels[app][level]))

    def _still_starting(self, app: str, level: int) -> Service | None:
        if (app, level) not in self._starting:
            starting = filter(self._is_starting, self._at_level(app, level))
            self._starting[app, level] = next(starting, None)
        return self._starting[app, level]

    def _still_stopping(self, app: str, level: int) -> list[Service]:
        if (app, level) not in self._stopping:
            self._stopping[app, level] = list(filter(self._is_stopping, self._at_level(app, level)))
        return self._stopping[app, level]

    def _is_ready(self, assignment: Assignment) -> bool:
        """Whether it is ready. An unreachable host's last report counts until the host is lost."""
        state = self._state
        return (
            assignment.goal == "run"
            and assignment.host not in state.lost
            and state.snapshot.report(assignment).ready
        )

    def _has_started(self, assignment: Assignment) -> bool:
        report = self._state.snapshot.report(assignment)
        return (
            assignment.goal == "run"
            and assignment.host not in self._state.lost
            and report.has_started
        )

    def _is_starting(self, service: Service) -> bool:
        if service.run and service.run.trigger != "apply":
            return False  # It is no part of its app's start.
        if service.key in self._about_to_start:
            return True
        for assignment in self._assignments_in_contact(service):
            report = self._state.snapshot.report(assignment)
            unstarted = report.phase in _NOT_STARTED and not report.restarts
            if (
                assignment.goal == "hold"
                and self._is_recent(assignment)
                and self._has_no_predecessor(assignment)
            ):
                return True
            if assignment.goal == "run" and unstarted and self._is_recent(assignment):
                return True
        return False

    def _is_stopping(self, service: Service) -> bool:
        if service.state == "running":
            return False
        for assignment in self._assignments_in_contact(service):
            if assignment.goal == "run" or (
                assignment.goal == "pause" and service.state != "paused"
            ):
                return True
            phase = self._state.snapshot.report(assignment).phase
            busy = phase in ("running", "paused", "stopping")
            done = assignment.goal == "pause" and phase == "paused"
            if busy and not done and self._is_recent(assignment):
                return True
        return False

    def _assignments_in_contact(self, service: Service) -> Iterator[Assignment]:
        return filter(self._state.in_contact, self._state.ledger.assignments_of(service.key))

    def _has_no_predecessor(self, assignment: Assignment) -> bool:
        """Whether a held assignment waits for its turn to start, and not to replace another."""
        in_slot = self._state.ledger.assignments_in_slot(assignment.service, assignment.index)
        return not any(each.is_active for each in in_slot)

    def _is_recent(self, assignment: Assignment) -> bool:
        return self._state.now - assignment.since < LEVEL_TIMEOUT


def level_rank(start_level: int) -> float:
    """Returns the sort key of a start level. Services with no level, which is 0, come last."""
    return start_level or inf


def sort_services(state: PlanState, keys: Iterable[str]) -> list[Service]:
    """Returns the services in the order in which they are placed.

    They are sorted by priority, and then by definition order. Within a priority, per-host services
    come first, because they cannot use another host. The earlier start levels of a service's app,
    and the services that it wants to run beside, are moved ahead of it.
    """
    services = sorted(
        map(state.ledger.service, keys),
        key=lambda s: (-s.priority, s.instances != PER_HOST, s.order, s.key),
    )
    unvisited = {service.key: service for service in services}
    position = {key: number for number, key in enumerate(unvisited)}
    with_level: dict[str, deque[str]] = defaultdict(deque)
    for service in sorted(services, key=lambda service: service.start_level):
        if service.start_level:
            with_level[service.app].append(service.key)
    affinity_rules = state.ledger.rules_with(Rule.services_to_join)

    def prerequisites(service: Service) -> Iterator[str]:
        earlier, rank = with_level[service.app], level_rank(service.start_level)
        while earlier and state.ledger.service(earlier[0]).start_level < rank:
            yield earlier.popleft()
        leaders = (
            key
            for rule in affinity_rules
            for key in rule.services_to_join(service)
            if key in unvisited
        )
        # A service of a later level is not moved ahead. It could not start yet, and would miss its
        # turn.
        for key in sorted(leaders, key=position.__getitem__):
            leader = state.ledger.service(key)
            if leader.app != service.app or level_rank(leader.start_level) <= rank:
                yield key

    ordered = []
    for first in services:
        if first.key not in unvisited:
            continue
        # This uses a stack, because a chain of services may be too long for recursion.
        path = [(unvisited.pop(first.key), prerequisites(first))]
        while path:
            key = next(path[-1][1], None)
            if key is None:
                ordered.append(path.pop()[0])
            elif due := unvisited.pop(key, None):
                path.append((due, prerequisites(due)))
    return ordered
