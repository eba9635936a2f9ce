"""A bound on how often something is done, which lets a short burst through at once.

How busy this host's CPU is, as a figure that seldom changes, since each change is a write.
"""

from collections.abc import Callable
from math import inf

import psutil

_NEGLIGIBLE = 0.001  # or rounding would have a caller wait for ever shorter times


class RateLimiter:
    """In any t seconds it allows at most `burst + t / interval`."""

    def __init__(self, steady: Callable[[], float], interval: float, burst: int) -> None:
        self._steady, self._interval, self._burst = steady, interval, burst
        self._recovered = -inf  # when it will allow a whole burst again

    def wait(self, sparing: int = 0) -> float:
        """How long until it allows one more, with so many to spare."""
        ahead = (self._burst - 1 - sparing) * self._interval
        wait = self._recovered - ahead - self._steady()
        return wait if wait > _NEGLIGIBLE else 0.0

    def count(self) -> None:
        self._recovered = max(self._recovered, self._steady()) + self._interval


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
        self._pace = RateLimiter(clock, CHANGE_EVERY, CHANGES_AT_ONCE)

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
