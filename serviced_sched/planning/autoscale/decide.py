"""Decides a service's next count from its load and from what the load has been.

The count rises as soon as two measurements in a row need more instances. It falls only if fewer
would have stayed well below their target for all of `down_after`. That margin and that wait are
what keep it from oscillating.
"""

from math import ceil, inf
from typing import NamedTuple

from serviced_sched.model.autoscale import AutoscaleState
from serviced_sched.model.samples import SAMPLE_INTERVAL
from serviced_sched.model.service import MAX_INSTANCES, Service
from serviced_sched.model.units import format_duration
from serviced_sched.planning.autoscale.load import Load, Obstacle

_DOWN_MARGIN = 0.85  # The instances that stay must take at most this share of their target.
_MIN_STEP_UP = 4  # A step up may add this many instances, or double them if that is more.
_MAX_GAP = 30.0  # After a longer time without data, the wait to scale down starts again.


class Trend(NamedTuple):
    """What the load has been. It is never stored, so a new leader waits in full to scale down."""

    basis: tuple[object, ...] = ()  # When this changes, the earlier load no longer counts.
    since: float = 0.0  # The load is known from this time until the next.
    until: float = 0.0
    # The times and counts of the needs that no later need has reached, so the first is the highest.
    peaks: tuple[tuple[float, int], ...] = ()
    short_since: float = inf  # Every measurement since this time has needed more instances.


NO_TREND = Trend()


class Decision(NamedTuple):
    trend: Trend  # to pass to the next call
    instances: int
    state: AutoscaleState
    reason: str  # It has figures only if the count changes.


def decide(service: Service, load: Load | Obstacle, trend: Trend, now: float) -> Decision:
    count, policy = service.instances, service.autoscale
    assert policy
    assert isinstance(count, int)
    lowest, highest = max(service.min_instances, 1), service.max_instances or MAX_INSTANCES
    if not lowest <= count <= highest:  # An automatic rollback may have brought back other bounds.
        allowed = min(max(count, lowest), highest)
        return Decision(NO_TREND, allowed, "steady", "its bounds have changed")
    if isinstance(load, Obstacle):
        return Decision(trend._replace(short_since=inf), count, *load)
    trend = _extended(trend, service, load, now)

    if load.taken > trend.short_since and now - trend.short_since >= SAMPLE_INTERVAL:
        if count == highest:
            reason = f"the load needs more than max_instances, which is {highest}"
            return Decision(trend, count, "at-max", reason)
        wanted = min(_whole(load.instances), count + max(count, _MIN_STEP_UP), highest)
        return Decision(trend, wanted, "steady", load.text)

    if isinstance(service.min_available, int):
        lowest = max(lowest, service.min_available)
    if max(trend.peaks[-1][1], lowest) >= count:
        return Decision(trend, count, "steady", "")
    wait = format_duration(policy.down_after)
    wanted = max(trend.peaks[0][1], lowest, ceil(count / 2))
    if wanted < count and now - trend.since >= policy.down_after:
        return Decision(trend, wanted, "steady", f"the load has been low for {wait}; {load.text}")
    return Decision(
        trend, count, "surplus", f"it scales down once the load has been low for {wait}"
    )


def _extended(trend: Trend, service: Service, load: Load, now: float) -> Trend:
    assert service.autoscale
    assert isinstance(service.instances, int)
    basis = service.instances, service.version, service.state_since
    if basis != trend.basis or not 0 <= now - trend.until <= _MAX_GAP:
        trend = Trend(basis, now)
    # A step down may remove a working instance and keep a broken one, so those come on top.
    to_keep = _whole((load.instances + load.discounted) / _DOWN_MARGIN) + load.unproven
    start = now - service.autoscale.down_after
    peaks = tuple(peak for peak in trend.peaks if peak[0] >= start and peak[1] > to_keep)
    is_short = _whole(load.instances) > service.instances
    short_since = min(trend.short_since, now) if is_short else inf
    return Trend(basis, trend.since, now, (*peaks, (now, to_keep)), short_since)


def _whole(instances: float) -> int:
    """Rounding first keeps a load that is exactly at its target from needing one more."""
    return ceil(round(min(instances, MAX_INSTANCES + 1), 6))
