"""Limits the CPU time that the dashboard's summaries take from the agent."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

# Unused budget is saved for this many seconds, so that a few changes in a row show at once.
BURST_SECONDS = 10.0

Clock = Callable[[], float]


class CpuBudget:
    """Limits recurring work to a share of one core, by saying when it may run again."""

    def __init__(self, share: float, clock: Clock, spent: Clock = time.thread_time) -> None:
        self._share, self._clock, self._spent = share, clock, spent
        self._due = clock() - BURST_SECONDS

    @property
    def is_due(self) -> bool:
        return self._clock() >= self._due

    @contextmanager
    def spending(self) -> Iterator[None]:
        start, spent = max(self._due, self._clock() - BURST_SECONDS), self._spent()
        try:
            yield
        finally:
            self._due = start + (self._spent() - spent) / self._share
