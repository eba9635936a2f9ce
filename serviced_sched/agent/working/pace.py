"""A bound on how often something is done, which lets a short burst through at once."""

from collections.abc import Callable
from math import inf

_NEGLIGIBLE = 0.001  # or rounding would have a caller wait for ever shorter times


class Pace:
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
