"""Measures the host's CPU load, and limits how often a worker's reports change.

Each change of a report is a write to the store, so the reported load changes seldom.
"""

from collections.abc import Callable
from math import inf

import psutil

INTERVAL = 30.0  # between measurements
# The burst allows one swing from idle to full and back. Further swings are reported late.
CHANGE_EVERY, CHANGES_AT_ONCE = 300.0, 8
_LARGE_CHANGE, _RESERVED_FOR_LARGE = 0.25, 2
_STEPS = 20  # the reported load is a multiple of 0.05
_MIN_CHANGE = 0.04  # over half a step, so that a load between two steps does not flicker
_NEWEST_WEIGHT = 0.5
_NEGLIGIBLE = 0.001  # otherwise rounding would make a caller wait for ever shorter times


class RateLimiter:
    """Allows at most `burst + t / interval` events in any t seconds."""

    def __init__(self, steady: Callable[[], float], interval: float, burst: int) -> None:
        self._steady, self._interval, self._burst = steady, interval, burst
        self._full_burst_at = -inf  # when it will allow a whole burst again

    def wait(self, reserve: int = 0) -> float:
        """Returns the seconds until it allows one more event, and still has `reserve` left."""
        ahead = (self._burst - 1 - reserve) * self._interval
        wait = self._full_burst_at - ahead - self._steady()
        return wait if wait > _NEGLIGIBLE else 0.0

    def count(self) -> None:
        self._full_burst_at = max(self._full_burst_at, self._steady()) + self._interval


def cpu_seconds() -> tuple[float, float]:
    """Returns the busy and the idle seconds of all cores since the machine started."""
    times = psutil.cpu_times()._asdict()
    idle = times.pop("idle") + times.pop("iowait", 0.0)
    # Linux also counts guest time as user time.
    return sum(spent for kind, spent in times.items() if not kind.startswith("guest")), idle


class LoadMeter:
    def __init__(
        self, measure: Callable[[], tuple[float, float]], clock: Callable[[], float]
    ) -> None:
        self._measure, self._clock = measure, clock
        self._measured, self._measured_at = measure(), clock()
        self._smoothed: float | None = None
        self._limiter = RateLimiter(clock, CHANGE_EVERY, CHANGES_AT_ONCE)

    def revised(self, reported: float) -> float:
        """Returns the load to report, which stays `reported` unless it has changed enough."""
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
        reserve = 0 if change >= _LARGE_CHANGE else _RESERVED_FOR_LARGE
        if change < _MIN_CHANGE or self._limiter.wait(reserve):
            return reported
        self._limiter.count()
        return round(self._smoothed * _STEPS) / _STEPS
