"""Says when a search must stop: after an amount of work, or at a time."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from math import inf

Clock = Callable[[], float]


@dataclass
class Budget:
    """Without a deadline, the clock has no effect, and the same input gives the same result.

    A unit of work is about ten microseconds, as in `rebalance/work_units.py`.
    """

    work: float = inf
    deadline: float = inf
    clock: Clock = time.monotonic

    def spend(self, units: float) -> None:
        self.work -= units

    @property
    def is_spent(self) -> bool:
        return self.work <= 0 or (self.deadline < inf and self.clock() >= self.deadline)

    @property
    def seconds_left(self) -> float:
        return max(self.deadline - self.clock(), 0)

    def allows(self, work: float, seconds: float) -> bool:
        """Returns whether this much is left."""
        return not (self.work < work or self.clock() + seconds > self.deadline)

    def hold_back(self, share: float) -> float:
        """Brings the deadline forward by a share of the time that is left. Returns the old one."""
        deadline = self.deadline
        self.deadline -= share * self.seconds_left if deadline < inf else 0
        return deadline
