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
from serviced_sched.planning.slots import demand, is_current, slots_of
from serviced_sched.planning.state import PlanState

LEVEL_TIMEOUT = 600.0  # after this, a level no longer holds up the next
_NOT_STARTED = ("assigned", "pulling", "prepared", "starting", "failed", "paused")


class Gates:
    """Answers for one planning step, in which earlier levels are reconciled before later ones."""

    def __init__(self, state: PlanState) -> None:
        self._state = state
        self._services = state.snapshot.services
        self._about_to_start: set[str] = set()
        self._starting: dict[tuple[str, int], Service | None] = {}
        self._ending: dict[tuple[str, int], list[Service]] = {}

    def expect_start(self, service: Service) -> None:
        """It has slots that wait their turn. Slots that merely fit nowhere hold up nothing."""
        if not service.held and self._state.now - service.state_since < LEVEL_TIMEOUT:
            self._about_to_start.add(service.key)

    def before_start(self, service: Service) -> Reason | None:
        """Returns why the service may not start any instance yet, or None if it may."""
        if service.held:
            return Reason("gated", f"waiting for `release {service.key}`, as it is held")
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
            if aim := self._yet_to(service, dependency):
                held = ", which is held," if dependency.held else ""
                return Reason("gated", f"waiting for {name}{held} to {aim}")
        for level in self._levels(service.app):
            if level_rank(level) >= level_rank(service.start_level):
                break
            if earlier := self._still_starting(service.app, level):
                return Reason("gated", f"waiting for {earlier.name} (start level {level}) to start")
        return None

    def before_update(self, service: Service) -> Reason | None:
        """Why its update may not go on yet. A migration must not run as its database restarts."""
        for name, key in zip(service.depends_on, service.dependencies, strict=True):
            if job := self._state.jobs.update_of(key):
                status = self._state.jobs.status(job)
                if status.state == "running" and not status.stalled:
                    return Reason("gated", f"waiting for the update of {name}")
        return None

    def may_start_again(self, service: Service, assignment: Assignment) -> bool:
        """After a reboot. An absent host's last report proves nothing, as it may be down too."""
        state = self._state
        for dependency in filter(None, map(self._services.get, service.dependencies)):
            others = [c for c in state.ledger.assignments_of(dependency.key) if c.goal == "run"]
            reports = [state.snapshot.report(c) for c in others if state.in_contact(c)]
            if dependency.state != "running" or not dependency.instances:
                continue
            if dependency.task.one_shot and not is_current(assignment, service):
                continue  # the one-shot's present version prepares for this copy's successor
            if dependency.name in service.start_only:
                is_met = any(report.has_started for report in reports)
            elif dependency.task.one_shot:
                is_met = self._has_completed(dependency)
            else:
                is_met = any(report.ready for report in reports)
            if not is_met:
                return False
        return True

    def before_stop(self, service: Service) -> Reason | None:
        """Why it may not stop or pause yet. Only services that are also on their way down count."""
        for level in reversed(self._levels(service.app)):
            if level_rank(level) < level_rank(service.start_level):
                break
            for other in self._still_ending(service.app, level):
                if level != service.start_level or service.name in other.depends_on:
                    return Reason("gated", f"waiting for {other.name} to be {other.state}")
        return None

    def _is_rolling_out(self, service: Service) -> bool:
        job = self._state.jobs.update_of(service.key)
        return job is not None and job.traits.brings_new_version

    def _yet_to(self, service: Service, dependency: Service) -> str:
        jobs, assignments = self._state.jobs, self._state.ledger.assignments_of(dependency.key)
        follows = dependency.name in service.restarts_with and jobs.update_of(service.key)
        if follows and jobs.update_of(dependency.key):
            return "be replaced"
        if dependency.name in service.start_only:
            return "" if any(map(self._has_started, assignments)) else "start"
        if dependency.task.one_shot:
            return "" if self._has_completed(dependency) else "complete"
        return "" if any(map(self._is_ready, assignments)) else "be healthy"

    def _has_completed(self, service: Service) -> bool:
        """What an earlier version did, such as a migration, may not do for the present one."""
        state, assignments = self._state, self._state.ledger.assignments_of(service.key)

        def is_done(assignment: Assignment) -> bool:
            is_meant = assignment.goal == "run" and is_current(assignment, service)
            return is_meant and state.snapshot.report(assignment).ready

        if isinstance(service.instances, int):
            return sum(map(is_done, assignments)) >= max(service.instances, 1)
        # A lost host's copy is never replaced, and a new host may have none yet.
        return (
            any(map(is_done, assignments))
            and all(
                is_done(assignment) or assignment.host in state.lost for assignment in assignments
            )
            and not demand(state, service, slots_of(state, service)).vacancies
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

    def _still_ending(self, app: str, level: int) -> list[Service]:
        if (app, level) not in self._ending:
            self._ending[app, level] = list(filter(self._is_ending, self._at_level(app, level)))
        return self._ending[app, level]

    def _is_ready(self, assignment: Assignment) -> bool:
        """An unreachable host's last word stands until its grace ends."""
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
        if service.key in self._about_to_start:
            return True
        for assignment in self._assignments_in_contact(service):
            report = self._state.snapshot.report(assignment)
            unstarted = report.phase in _NOT_STARTED and not report.restarts
            if (
                assignment.goal == "hold"
                and self._is_recent(assignment)
                and self._is_alone(assignment)
            ):
                return True
            if assignment.goal == "run" and unstarted and self._is_recent(assignment):
                return True
        return False

    def _is_ending(self, service: Service) -> bool:
        if service.state == "running":
            return False
        for assignment in self._assignments_in_contact(service):
            if assignment.goal == "run" or (
                assignment.goal == "pause" and service.state != "paused"
            ):
                return True
            busy = self._state.snapshot.report(assignment).phase in (
                "running",
                "paused",
                "stopping",
            )
            done = (
                assignment.goal == "pause"
                and self._state.snapshot.report(assignment).phase == "paused"
            )
            if busy and not done and self._is_recent(assignment):
                return True
        return False

    def _assignments_in_contact(self, service: Service) -> Iterator[Assignment]:
        return filter(self._state.in_contact, self._state.ledger.assignments_of(service.key))

    def _is_alone(self, assignment: Assignment) -> bool:
        """Held for its turn to start, rather than to succeed another."""
        return not any(
            c.index == assignment.index and c.is_active
            for c in self._state.ledger.assignments_of(assignment.service)
        )

    def _is_recent(self, assignment: Assignment) -> bool:
        return self._state.now - assignment.since < LEVEL_TIMEOUT


def level_rank(start_level: int) -> float:
    return start_level or inf


def in_order(state: PlanState, keys: Iterable[str]) -> list[Service]:
    """By priority, then definition order. A per-host service leads, as it has no other host.

    A service brings forward its app's earlier levels, and the services that it wants to join.
    """
    services = sorted(
        map(state.ledger.service, keys),
        key=lambda s: (-s.priority, s.instances != PER_HOST, s.order, s.key),
    )
    unvisited = {service.key: service for service in services}
    position = {key: number for number, key in enumerate(unvisited)}
    levelled: dict[str, deque[str]] = defaultdict(deque)
    for service in sorted(services, key=lambda service: service.start_level):
        if service.start_level:
            levelled[service.app].append(service.key)
    joining = state.ledger.rules_with(Rule.leaders)

    def before(service: Service) -> Iterator[str]:
        earlier, rank = levelled[service.app], level_rank(service.start_level)
        while earlier and state.ledger.service(earlier[0]).start_level < rank:
            yield earlier.popleft()
        leaders = (key for rule in joining for key in rule.leaders(service) if key in unvisited)
        # One of a later level could not start yet, and must not be taken for having had its turn.
        for key in sorted(leaders, key=position.__getitem__):
            leader = state.ledger.service(key)
            if leader.app != service.app or level_rank(leader.start_level) <= rank:
                yield key

    ordered = []
    for first in services:
        if first.key not in unvisited:
            continue
        path = [(unvisited.pop(first.key), before(first))]  # a chain may be too long to recurse
        while path:
            key = next(path[-1][1], None)
            if key is None:
                ordered.append(path.pop()[0])
            elif due := unvisited.pop(key, None):
                path.append((due, before(due)))
    return ordered
