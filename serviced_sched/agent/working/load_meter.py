"""How busy this host's CPU is, as a figure that seldom changes, since each change is a write."""

from collections.abc import Callable

import psutil

from serviced_sched.agent.working.pace import Pace

INTERVAL = 30.0
_STEPS = 20  # figures are multiples of 0.05
_LEAST_CHANGE = 0.04  # over half a step, so that a load between two steps does not flicker
_NEWEST_WEIGHT = 0.5
# Enough for one swing from idle to full and back; a load that keeps swinging is followed late.
CHANGE_EVERY, CHANGES_AT_ONCE = 300.0, 8
_LARGE_CHANGE, _KEPT_FOR_LARGE = 0.25, 2


def cpu_seconds() -> tuple[float, float]:
    """Busy and idle, over all cores since the machine started."""
    times = psutil.cpu_times()._asdict()
    idle = times.pop("idle") + times.pop("iowait", 0.0)
    # Linux counts guests' time within the user's as well.
    return sum(spent for kind, spent in times.items() if not kind.startswith("guest")), idle


class LoadMeter:
    def __init__(
        self, measure: Callable[[], tuple[float, float]], clock: Callable[[], float]
    ) -> None:
        self._measure, self._clock = measure, clock
        self._measured, self._measured_at = measure(), clock()
        self._smoothed: float | None = None
        self._pace = Pace(clock, CHANGE_EVERY, CHANGES_AT_ONCE)

    def revised(self, reported: float) -> float:
        """The figure to report, which is the last one unless the load has left it behind."""
        if (now := self._clock()) - self._measured_at < INTERVAL:
            return reported
        before, self._measured, self._measured_at = self._measured, self._measure(), now
        busy, idle = (max(0.0, new - old) for new, old in zip(self._measured, before, strict=True))
        if not busy + idle:
            return reported
        share = busy / (busy + idle)
        earlier = share if self._smoothed is None else self._smoothed
        self._smoothed = earlier + _NEWEST_WEIGHT * (share - earlier)
        change = abs(self._smoothed - reported)
        sparing = 0 if change >= _LARGE_CHANGE else _KEPT_FOR_LARGE
        if change < _LEAST_CHANGE or self._pace.wait(sparing):
            return reported
        self._pace.count()
        return round(self._smoothed * _STEPS) / _STEPS
