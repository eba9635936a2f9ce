"""Finds what keeps a service's count from following its load, other than missing data."""

from collections import Counter
from collections.abc import Container, Sequence

from serviced_sched.model.action import Waiting
from serviced_sched.model.assignment import Assignment
from serviced_sched.model.service import Service
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.placement.usage.quotas import (
    cost_of,
    format_amount,
    limits_of,
    with_default_size,
)
from serviced_sched.planning.autoscale.load import Obstacle


def why_left_alone(service: Service, braked_pools: Container[str]) -> Obstacle | None:
    if service.state != "running":
        return Obstacle("inactive", f"it is {service.state}")
    if not service.instances:
        return Obstacle("inactive", "it is scaled to 0; `scale` it up to resume")
    if service.held:
        return Obstacle("held", "it is held")
    if service.pool in braked_pools:
        return Obstacle("brake", f"the brake of pool {service.pool} is on")
    return None


def limit_to_quota(
    snapshot: Snapshot, service: Service, demand: Counter[str], added: int
) -> tuple[int, Obstacle | None]:
    """Returns how many of the added instances fit the quota, and why if that is not all.

    `demand` is what the app asks for now. Placement would refuse the rest, but they would wait, and
    take whatever quota the app frees for another purpose.
    """
    cost, obstacle = cost_of(with_default_size(snapshot, service)), None
    for resource, limit in limits_of(snapshot, service.app).items():
        if cost[resource] and (room := max(limit - demand[resource], 0) // cost[resource]) < added:
            quota = format_amount(resource, limit)
            reason = f"more instances would exceed app {service.app}'s quota of {quota}"
            added, obstacle = room, Obstacle("quota", reason)
    return added, obstacle


def why_pending(
    snapshot: Snapshot,
    service: Service,
    assignments: Sequence[Assignment],
    waiting: Sequence[Waiting],
) -> Obstacle | None:
    """Instances may wait for room after a manual `scale` or a host's loss."""
    assert isinstance(service.instances, int)
    present = (each for each in assignments if each.is_active or each.is_successor)
    placed = {each.index for each in present if not snapshot.is_lost(each.host)}
    for entry in waiting if len(placed) < service.instances else ():
        if not placed.issuperset(entry.indexes()):
            reason = f"only {len(placed)} of {service.instances} instances are placed"
            return Obstacle("pending", f"{reason}: {entry.reason}")
    return None
