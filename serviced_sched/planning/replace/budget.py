"""Limits how many of a service's instances may be replaced, or be down, at once."""

from collections.abc import Collection
from math import inf

from serviced_sched.model.assignment import Assignment
from serviced_sched.model.mounts import is_data, is_per_instance
from serviced_sched.model.service import Service, UpdatePolicy
from serviced_sched.planning.slots import Slot, is_current
from serviced_sched.planning.state import PlanState

# An instance that has crashed is ready again between crashes, so it must stay ready for this long.
RECOVERY_TIME = 30.0
_MAX_ATTEMPTS = 3  # A pull or a start is tried this often before its error counts as a failure.


def policy_of(state: PlanState, service: Service) -> UpdatePolicy:
    """Returns the update policy that applies now.

    A rollback may have its own policy, which applies only while the rollback's job is open.
    """
    job = state.jobs.update_of(service.key) if service.rollback_config else None
    rollback_policy = service.rollback_config if job and job.traits.undoes_update else None
    return rollback_policy or service.update_config


def stops_first_for_data(state: PlanState, service: Service) -> bool:
    """Whether the old container must stop first, because the two would write the same data.

    `order: start-first` allows two writers only on a mount that instances may share anyway.
    """
    volumes, mounts = state.ledger.volumes, service.task.volumes
    if any(volume.size and not volume.read_only for volume in mounts):
        return True
    if service.disposable_data or not volumes.may_have_data(service):
        return False
    written = [volume for volume in mounts if is_data(volume) and not volume.read_only]
    if any(map(is_per_instance, written)) or volumes.has_image_volumes(service):
        return True
    return bool(written) and policy_of(state, service).order != "start-first"


def may_go_below_minimum(state: PlanState, service: Service) -> bool:
    """Whether an update may stop an instance although `min_available` lets none be down.

    It may if the definition suggests that the containers will overlap, but their data forbids that.
    With `stop-first`, or with a volume and the default order, the update is refused instead.
    """
    order = policy_of(state, service).order
    has_volume = any(volume.type == "volume" for volume in service.task.volumes)
    if order == "stop-first" or (order == "auto" and has_volume):
        return False
    return stops_first_for_data(state, service)


class Budget:
    """How many of one service's instances may be replaced now. Updates and moves share it."""

    def __init__(self, state: PlanState, service: Service, slots: Collection[Slot]) -> None:
        self._state, self._service = state, service
        self._policy = policy = policy_of(state, service)
        occupied = (1 for slot in slots if slot.occupant)
        self.wanted = service.instances if isinstance(service.instances, int) else sum(occupied)
        self.minimum = service.min_available_of(self.wanted)
        if self.minimum == self.wanted > 0 and _must_stop_to_update(state, service, slots):
            self.minimum -= 1
        self.batch = policy.parallelism or inf
        unsteady = [slot for slot in slots if not _is_steady(state, slot, policy)]
        self.ready = len(slots) - len(unsteady)
        self.ready += sum(1 for slot in unsteady if slot.active and is_serving(state, slot.active))
        newest = (slot.successor or slot.active for slot in unsteady)
        current = [each for each in newest if each and is_current(each, service)]
        self.failed = [
            each for each in current if has_failed(state, each) or _crashed_in_rollout(state, each)
        ]
        self.is_halted = (
            policy.failure_action != "continue"
            and len(self.failed) > policy.max_failure_ratio * self.wanted
        )
        tolerated = set() if self.is_halted else {assignment.index for assignment in self.failed}
        # These are the indexes of the slots that the current version has yet to bring back.
        self.down: list[int] = []
        # These are the indexes of the slots that have a second assignment.
        self.moving: list[int] = []
        for slot in (slot for slot in unsteady if slot.index not in tolerated):
            second = slot.successor or any(map(state.in_contact, slot.stopping))
            if slot.active and second:
                self.moving.append(slot.index)
            elif self._is_not_yet_stable(slot.active) if slot.active else second:
                self.down.append(slot.index)

    def may_stop(self, assignment: Assignment) -> bool:
        return self.ready > self.minimum or not is_serving(self._state, assignment)

    def record_stop(self, assignment: Assignment) -> None:
        self.ready -= is_serving(self._state, assignment)
        self.down.append(assignment.index)

    def find_blocking_slot(self, *, overlapping: bool = False) -> int | None:
        """Returns the index of a slot to wait for before another replacement begins, or None.

        An overlapping move takes no instance down, so it does not wait for the slots that are down.
        """
        busy = self.moving if overlapping else self.down + self.moving
        return busy[0] if len(busy) >= self.batch else None

    def _is_not_yet_stable(self, assignment: Assignment) -> bool:
        wait = self._policy.monitor + self._policy.delay
        return is_current(assignment, self._service) and not is_stable(
            self._state, assignment, wait
        )


def _must_stop_to_update(state: PlanState, service: Service, slots: Collection[Slot]) -> bool:
    if not may_go_below_minimum(state, service):
        return False
    return any(slot.active and not is_current(slot.active, service) for slot in slots)


def _is_steady(state: PlanState, slot: Slot, policy: UpdatePolicy) -> bool:
    """Whether the slot has long been ready and needs no closer look, as is true of most slots."""
    if not slot.active or slot.successor or slot.stopping:
        return False
    report = state.snapshot.report(slot.active)
    return (
        report.ready
        and report.phase == "running"
        and report.health != "unhealthy"
        and not report.failures
        and report.crashed_at is None
        and state.snapshot.hosts[slot.active.host].reachable
        and (
            report.ready_at is None or state.now - report.ready_at >= policy.monitor + policy.delay
        )
    )


def _crashed_in_rollout(state: PlanState, assignment: Assignment) -> bool:
    """Whether the instance has crashed since its service's rollout began.

    This counts even if it runs well afterwards. Otherwise a version that takes a while to crash
    would reach every instance.
    """
    crashed_at = state.snapshot.report(assignment).crashed_at
    job = None if crashed_at is None else state.jobs.update_of(assignment.service)
    started = state.jobs.status(job).started if job and job.traits.brings_new_version else None
    return crashed_at is not None and started is not None and crashed_at >= started


def is_serving(state: PlanState, assignment: Assignment) -> bool:
    return state.in_contact(assignment) and state.snapshot.report(assignment).ready


def is_out_of_service(state: PlanState, assignment: Assignment) -> bool:
    """Whether the instance is failing or has no container yet, so stopping it costs nothing.

    An instance that is warming up, or was just resumed, is about to serve and does not count.
    """
    report = state.snapshot.report(assignment)
    return report.is_failing or (report.phase in ("assigned", "pulling") and not report.container)


def is_stable(state: PlanState, assignment: Assignment, wait: float) -> bool:
    """Whether the instance has been ready for `wait` seconds.

    This goes by its last report even if its host is absent. Otherwise a short outage of a bad
    instance's host would let an update go on.
    """
    report = state.snapshot.report(assignment)
    if report.phase == "unknown":
        # If a one-shot had completed, its report would say so.
        if state.ledger.service(assignment.service).task.one_shot:
            return False
        return report.health not in ("starting", "unhealthy") and report.next_try is None
    if assignment.host in state.lost or report.phase == "completed":
        return True
    wait = max(wait, RECOVERY_TIME) if report.restarts and report.failures else wait
    lasted = inf if report.ready_at is None or not wait else state.now - report.ready_at
    return report.ready and lasted >= wait


def is_overdue(state: PlanState, key: str, since: float) -> bool:
    """Whether the service's deadline for a step that began at this time has passed."""
    policy = state.ledger.service(key).update_config
    since = max(since, state.snapshot.watched_since)
    return 0 < policy.deadline <= state.now - since - policy.monitor


def has_failed(state: PlanState, assignment: Assignment) -> bool:
    report = state.snapshot.report(assignment)
    if not report.failures:
        return report.health == "unhealthy" and state.in_contact(assignment)
    if report.phase == "failed":
        return report.failures >= _MAX_ATTEMPTS and state.in_contact(assignment)
    has_exited = report.restarts > 0 or report.exit_code is not None
    return (
        report.is_failing or (has_exited and not is_stable(state, assignment, 0))
    ) and state.in_contact(assignment)


def describe_failure(state: PlanState, service: Service, assignment: Assignment) -> str:
    report = state.snapshot.report(assignment)
    code = report.exit_code
    last_exit = "was restarted" if code is None else f"exited with code {code}"
    return f"{service.name}/{assignment.index} on {assignment.host}: {report.message or last_exit}"
