"""`on_disconnect: stop`: a worker runs such a copy only while the store keeps hearing from it.

The leader gives a host up no sooner than its promise after it last saw its status change, and
only if that record is still the same. So counting from when a write was sent errs on the safe side.
"""

from collections.abc import Callable
from math import inf

from serviced_sched.model.assignment import Copy
from serviced_sched.model.task import Task

_SLACK = 2.0  # for the loop's rest, and for the runtime's own work
_RENEWALS = 4  # within the time that a copy may run on, so that a few can fail


class Lease:
    def __init__(self, steady: Callable[[], float], session_timeout: float) -> None:
        self.steady = steady
        self._session_timeout = session_timeout
        self._renewed = -inf
        self._awake = steady()

    def renew(self, sent: float) -> None:
        self._renewed = sent

    def has_overslept(self) -> bool:
        """Whether a whole session has passed since it was last asked."""
        before, self._awake = self._awake, self.steady()
        return self._awake - before > self._session_timeout

    def promise(self, copy: Copy, task: Task | None) -> float:
        """Within how long of its last word it will have stopped the copy; 0 for no promise."""
        return copy.lease and max(copy.lease, self._notice(task) + self._session_timeout)

    def is_due(self, promise: float, task: Task | None) -> bool:
        return self._age >= (promise - self._notice(task)) / _RENEWALS

    def has_lapsed(self, promise: float, task: Task | None) -> bool:
        return self._age >= promise - self._notice(task)

    @property
    def _age(self) -> float:
        return self.steady() - self._renewed

    def _notice(self, task: Task | None) -> float:
        """A call to a silent store holds the loop up for half a session."""
        return (task or Task()).stop_grace_period + self._session_timeout / 2 + _SLACK
