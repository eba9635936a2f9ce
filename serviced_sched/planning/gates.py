"""Order among an app's services: start levels and dependencies, and their reverse."""

from collections.abc import Iterator
from math import inf

from serviced_sched.model.assignment import Copy
from serviced_sched.model.service import Service
from serviced_sched.planning.slots import demand, is_current, slots_of
from serviced_sched.planning.working import WorkingState

LEVEL_TIMEOUT = 600.0  # after this, a level no longer holds up the next
_NOT_STARTED = ("assigned", "pulling", "prepared", "starting", "failed", "paused")


def level_rank(start_level: int) -> float:
    return start_level or inf


class Gates:
    """Answers for one planning step, in which earlier levels are reconciled before later ones."""

    def __init__(self, state: WorkingState) -> None:
        self._state = state
        self._services = state.snapshot.services
        self._about_to_start: set[str] = set()
        self._starting: dict[tuple[str, int], Service | None] = {}
        self._ending: dict[tuple[str, int], list[Service]] = {}

    def expect_start(self, service: Service) -> None:
        """It has slots that wait their turn. Slots that merely fit nowhere hold up nothing."""
        if not service.held and self._state.now - service.state_since < LEVEL_TIMEOUT:
            self._about_to_start.add(service.key)

    def before_start(self, service: Service) -> str:
        """Why it may start nothing yet; empty if it may."""
        if service.held:
            return f"waiting for `release {service.key}`, as it is held"
        for name, key in zip(service.depends_on, service.dependencies, strict=True):
            dependency = self._services.get(key)
            if not dependency or dependency.state != "running":
                return f"waiting for {name}, which is {dependency.state if dependency else 'gone'}"
            is_awaited = dependency.task.one_shot and name not in service.start_only
            if is_awaited and dependency.cause and self._is_rolling_out(service):
                return f"waiting for {name}, whose update failed and was rolled back"
            if aim := self._yet_to(service, dependency):
                return f"waiting for {name}{', which is held,' * dependency.held} to {aim}"
        for level in self._levels(service.app):
            if level_rank(level) >= level_rank(service.start_level):
                break
            if earlier := self._still_starting(service.app, level):
                return f"waiting for {earlier.name} (start level {level}) to start"
        return ""

    def before_update(self, service: Service) -> str:
        """Why its update may not go on yet. A migration must not run as its database restarts."""
        for name, key in zip(service.depends_on, service.dependencies, strict=True):
            if job := self._state.jobs.update_of(key):
                status = self._state.jobs.status(job)
                if status.state == "running" and not status.stalled:
                    return f"waiting for the update of {name}"
        return ""

    def may_start_again(self, service: Service, copy: Copy) -> bool:
        """After a reboot. An absent host's last report proves nothing, as it may be down too."""
        state = self._state
        for dependency in filter(None, map(self._services.get, service.dependencies)):
            others = [c for c in state.ledger.copies_of(dependency.key) if c.goal == "run"]
            reports = [state.snapshot.report(c) for c in others if state.in_contact(c)]
            if dependency.state != "running" or not dependency.instances:
                continue
            if dependency.task.one_shot and not is_current(copy, service):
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

    def before_stop(self, service: Service) -> str:
        """Why it may not stop or pause yet. Only services that are also on their way down count."""
        for level in reversed(self._levels(service.app)):
            if level_rank(level) < level_rank(service.start_level):
                break
            for other in self._still_ending(service.app, level):
                if level != service.start_level or service.name in other.depends_on:
                    return f"waiting for {other.name} to be {other.state}"
        return ""

    def _is_rolling_out(self, service: Service) -> bool:
        job = self._state.jobs.update_of(service.key)
        return job is not None and job.kind == "rollout"

    def _yet_to(self, service: Service, dependency: Service) -> str:
        jobs, copies = self._state.jobs, self._state.ledger.copies_of(dependency.key)
        follows = dependency.name in service.restarts_with and jobs.update_of(service.key)
        if follows and jobs.update_of(dependency.key):
            return "be replaced"
        if dependency.name in service.start_only:
            return "" if any(map(self._has_started, copies)) else "start"
        if dependency.task.one_shot:
            return "" if self._has_completed(dependency) else "complete"
        return "" if any(map(self._is_ready, copies)) else "be healthy"

    def _has_completed(self, service: Service) -> bool:
        """What an earlier version did, such as a migration, may not do for the present one."""
        state, copies = self._state, self._state.ledger.copies_of(service.key)

        def is_done(copy: Copy) -> bool:
            is_meant = copy.goal == "run" and is_current(copy, service)
            return is_meant and state.snapshot.report(copy).ready

        if isinstance(service.instances, int):
            return sum(map(is_done, copies)) >= max(service.instances, 1)
        # A lost host's copy is never replaced, and a new host may have none yet.
        return (
            any(map(is_done, copies))
            and all(is_done(copy) or copy.host in state.lost for copy in copies)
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

    def _is_ready(self, copy: Copy) -> bool:
        """An unreachable host's last word stands until its grace ends."""
        state = self._state
        return (
            copy.goal == "run" and copy.host not in state.lost and state.snapshot.report(copy).ready
        )

    def _has_started(self, copy: Copy) -> bool:
        report = self._state.snapshot.report(copy)
        return copy.goal == "run" and copy.host not in self._state.lost and report.has_started

    def _is_starting(self, service: Service) -> bool:
        if service.key in self._about_to_start:
            return True
        for copy in self._copies_in_contact(service):
            report = self._state.snapshot.report(copy)
            unstarted = report.phase in _NOT_STARTED and not report.restarts
            if copy.goal == "hold" and self._is_recent(copy) and self._is_alone(copy):
                return True
            if copy.goal == "run" and unstarted and self._is_recent(copy):
                return True
        return False

    def _is_ending(self, service: Service) -> bool:
        if service.state == "running":
            return False
        for copy in self._copies_in_contact(service):
            if copy.goal == "run" or (copy.goal == "pause" and service.state != "paused"):
                return True
            busy = self._state.snapshot.report(copy).phase in ("running", "paused", "stopping")
            done = copy.goal == "pause" and self._state.snapshot.report(copy).phase == "paused"
            if busy and not done and self._is_recent(copy):
                return True
        return False

    def _copies_in_contact(self, service: Service) -> Iterator[Copy]:
        return filter(self._state.in_contact, self._state.ledger.copies_of(service.key))

    def _is_alone(self, copy: Copy) -> bool:
        """Held for its turn to start, rather than to succeed another."""
        return not any(
            c.index == copy.index and c.is_active
            for c in self._state.ledger.copies_of(copy.service)
        )

    def _is_recent(self, copy: Copy) -> bool:
        return self._state.now - copy.since < LEVEL_TIMEOUT
