"""Turns noisy readings of one resource into a rounded value that changes seldom.

Each change is a write to the store, and may start a rebalance. So the value rises only after a
minute, and falls only after a quarter of an hour. Time is counted in readings, so a gap in them or
a jump of the clock changes nothing.
"""

from collections import deque
from itertools import accumulate, repeat
from operator import mul
from typing import NamedTuple

_AVERAGED = 6  # readings
_READINGS_TO_START, _READINGS_TO_RISE, _READINGS_TO_FALL = 3, 6, 90
# Use within these multiples of the value leaves it alone. They are wider than a step of a scale.
_UPPER, _LOWER = 1.25, 0.7


class Scale(NamedTuple):
    """The values that a resource is rounded up to: each step, times each power of the base."""

    steps: tuple[int, ...]
    base: int
    tolerance: int  # A smaller difference is ignored, or an idle service's noise would count.

    def round_up(self, amount: float) -> int:
        factors = accumulate(repeat(self.base), mul, initial=1)
        values = (step * factor for factor in factors for step in self.steps)
        return next(value for value in values if value >= amount)


_MIB = 1024**2
CPU_SCALE = Scale((10, 12, 15, 20, 25, 30, 40, 50, 60, 80), 10, 30)
MEMORY_SCALE = Scale((16 * _MIB, 20 * _MIB, 24 * _MIB, 28 * _MIB), 2, 16 * _MIB)


class SteadyUse:
    """Follows one resource of one service."""

    __slots__ = ("_peak", "_readings", "_scale", "_times_above", "_times_below")

    def __init__(self, scale: Scale) -> None:
        self._scale = scale
        self._readings: deque[float] = deque(maxlen=_AVERAGED)
        self._times_above = self._times_below = 0
        self._peak = 0.0  # the highest average since use fell below the value

    def revised(self, value: int, reading: float) -> int:
        """Takes a reading, and returns what the value should be now. A value of 0 is unknown."""
        self._readings.append(reading)
        use, scale = sum(self._readings) / len(self._readings), self._scale
        if not value:
            return scale.round_up(use) if len(self._readings) >= _READINGS_TO_START else 0
        is_above = use > max(value * _UPPER, value + scale.tolerance)
        is_below = use < min(value * _LOWER, value - scale.tolerance)
        # In the first minute of a fall, the average still holds readings from before it.
        self._peak = max(self._peak, use) if self._times_below >= _AVERAGED else use
        self._times_above = self._times_above + 1 if is_above else 0
        self._times_below = self._times_below + 1 if is_below else 0
        if self._times_above < _READINGS_TO_RISE and self._times_below < _READINGS_TO_FALL:
            return value
        self._times_above = self._times_below = 0
        return scale.round_up(use if is_above else self._peak)
