"""Finds the reasons why the leader would not repair a loss by itself, even with enough room.

It looks first for causes that affect a whole pool: a restored store, no scheduler or quorum left,
or the brake. It then looks at each lost instance: its service may be held, it may be forbidden to
run twice, or it may wait for a dependency.

Job filters and quotas never block a repair, because a repair is not a job, and the quota already
counts its instance.
"""

from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
from msgspec.structs import replace

from serviced_sched.model.assignment import Assignment
from serviced_sched.model.brake import brakes
from serviced_sched.model.control_plane import UNKNOWN_CONTROL_PLANE, ControlPlane
from serviced_sched.model.report import UP_AND_READY, HostReport
from serviced_sched.model.service import PER_HOST, Service
from serviced_sched.placement.table import Mask
from serviced_sched.planning.host_loss import may_still_run
from serviced_sched.planning.redundancy.losses import is_replaced_when_lost
from serviced_sched.planning.start_order import LEVEL_TIMEOUT, Gates
from serviced_sched.planning.state import PlanState

Cause = Literal["restored", "scheduler", "quorum", "brake", "held", "on_disconnect", "dependency"]
# These causes stop the leader before it plans, so a preview of its plan does not show them.
CLUSTER_CAUSES = ("restored", "scheduler", "quorum", "brake")


class Blocker(NamedTuple):
    cause: Cause
    reason: str


class Blockers:
    """Finds the blockers of each loss in one cluster."""

    def __init__(
        self, state: PlanState, control_plane: ControlPlane = UNKNOWN_CONTROL_PLANE
    ) -> None:
        self._state, self._control_plane = state, control_plane
        self._braked_pools = brakes(state.snapshot)

    def find_for_loss(self, gone: Mask) -> dict[Assignment, Blocker]:
        """Returns the instances on these hosts whose repair would wait for an operator, and why."""
        state, ledger = self._state, self._state.ledger
        hosts = [ledger.table.names[row] for row in np.flatnonzero(gone).tolist()]
        by_pool, found = self._find_pool_blockers(hosts), {}
        for host in hosts:
            pool_blocker = by_pool.get(state.snapshot.hosts[host].pool)
            for assignment in ledger.assignments_on(host):
                service = ledger.service(assignment.service)
                if not (assignment.is_active and is_replaced_when_lost(service)):
                    continue
                blocker = pool_blocker or self._find_instance_blocker(service, assignment, gone)
                if blocker and state.snapshot.report(assignment).phase != "completed":
                    found[assignment] = blocker
        return found

    def _find_pool_blockers(self, gone: list[str]) -> dict[str, Blocker]:
        """Returns, by pool, the blocker that would stop every repair in that pool."""
        snapshot = self._state.snapshot
        pools = self._state.ledger.table.pools
        if snapshot.restored:
            reason = "the store was restored, so nothing is repaired until `brake release`"
            return dict.fromkeys(pools, Blocker("restored", reason))
        if self._control_plane.loses_schedulers(gone):
            reason = "no scheduler would be left; give another host the scheduler role"
            return dict.fromkeys(pools, Blocker("scheduler", reason))
        if self._control_plane.loses_quorum(gone):
            reason = "ZooKeeper would lose its quorum; `status` lists its members"
            return dict.fromkeys(pools, Blocker("quorum", reason))
        if not self._braked_pools and len(gone) < snapshot.settings.brake_hosts:
            return {}
        # Assume that a host that is already down was dealt with before this loss, unless a brake
        # holds its pool.
        after = snapshot.fork(sharing=vars(snapshot).keys() - {"hosts"})
        for host in snapshot.hosts.values():
            if not host.reachable and host.pool not in self._braked_pools:
                after.hosts[host.name] = replace(host, ruling=host.ruling or "released")
        for name in gone:
            if after.hosts[name].reachable:
                after.hosts[name] = replace(after.hosts[name], unreachable_since=self._state.now)
        return {
            pool: Blocker(
                "brake",
                f"with {len(brake.hosts)} of {brake.of} hosts of pool {pool} gone, the brake stops "
                "repairs until `brake release`; a higher `brake-share` lets them go ahead",
            )
            for pool, brake in brakes(after).items()
        }

    def _find_instance_blocker(
        self, service: Service, assignment: Assignment, gone: Mask
    ) -> Blocker | None:
        state = self._state
        if service.held:
            return Blocker("held", f"it is held until `release {service.key}`")
        # An instance that was placed only for this search has no lease yet, but would get one.
        lease = state.snapshot.lease(service, assignment.host)
        if may_still_run(
            state, assignment if assignment.lease == lease else replace(assignment, lease=lease)
        ):
            return Blocker(
                "on_disconnect",
                f"it must never run twice (`on_disconnect`), so it waits for {assignment.host} to "
                f"return, or for `declare-dead {assignment.host}`",
            )
        if not service.depends_on or self._has_standby(service, assignment, gone):
            return None
        why = self._reasons_not_to_start.get(service.key) or self._describe_lost_dependency(
            service, gone
        )
        return Blocker("dependency", f"it would be {why}") if why else None

    def _has_standby(self, service: Service, assignment: Assignment, gone: Mask) -> bool:
        """Whether a standby survives the loss. It takes over without waiting for dependencies."""
        ledger = self._state.ledger
        rows = (
            ledger.table.row[each.host] for each in ledger.standbys_of(service, assignment.index)
        )
        return any(ledger.table.reachable[row] and not gone[row] for row in rows)

    def _describe_lost_dependency(self, service: Service, gone: Mask) -> str:
        """Describes a per-host dependency that runs only on the lost hosts, if there is one.

        Any other dependency is repaired too, or is itself reported as blocked or short of room.
        """
        ledger = self._state.ledger
        for dependency in map(ledger.service, service.dependencies):
            is_per_host = dependency.instances == PER_HOST and not dependency.task.one_shot
            if is_per_host and not ledger.staying_counts(dependency.key)[~gone].any():
                return f"waiting for {dependency.name}, which is per-host and runs nowhere else"
        return ""

    @cached_property
    def _reasons_not_to_start(self) -> dict[str, str]:
        """Says why each service could still not start, once everything now starting is ready."""
        state, snapshot = self._state, self._state.snapshot
        dependents = [service for service in snapshot.services.values() if service.depends_on]
        reports = {host: dict(report.assignments) for host, report in snapshot.reports.items()}
        for key in {key for service in dependents for key in service.dependencies}:
            for assignment in state.ledger.assignments_of(key):
                report = snapshot.report(assignment)
                if assignment.goal == "run" and not (report.is_failing or report.has_ended):
                    reports.setdefault(assignment.host, {})[assignment.serial] = UP_AND_READY
        before = snapshot.reports, state.now
        snapshot.reports = {host: HostReport(assignments) for host, assignments in reports.items()}
        state.now += LEVEL_TIMEOUT  # A start level only delays a repair, so skip past it.
        try:
            gates = Gates(state)
            return {each.key: why.text for each in dependents if (why := gates.why_not_start(each))}
        finally:
            snapshot.reports, state.now = before
