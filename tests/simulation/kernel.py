"""Virtual time. Each thread of the product is a greenlet, which runs until it chooses to wait."""

from heapq import heappop, heappush
from itertools import count
from random import Random

from greenlet import getcurrent, greenlet


class Violation(AssertionError):
    def __init__(self, invariant, message):
        super().__init__(f"{invariant}: {message}")
        self.invariant = invariant


class Kernel:
    """Runs events in the order of their virtual times, and records the history."""

    def __init__(self, seed):
        self.now = 0.0
        self.draw = Random(seed)
        self.history = []  # (time, who, what); `what` may be a function that returns the text
        self.violation = None
        self._events, self._order = [], count()

    def note(self, who, what):
        self.history.append((self.now, who, what))

    def lines(self):
        for time, who, what in self.history:
            yield f"{time:9.3f}  {who:<9} {what() if callable(what) else what}"

    def fail(self, invariant, message):
        """Records a violation.

        It is raised after this event, since the product might catch it here.
        """
        self.note("VIOLATED", f"{invariant}: {message}")
        self.violation = self.violation or Violation(invariant, message)

    def after(self, delay, action):
        heappush(self._events, (self.now + delay, next(self._order), action))

    def run(self, seconds):
        end, events = self.now + seconds, self._events
        while events and events[0][0] <= end and not self.violation:
            self.now, _, action = heappop(events)
            action()
        if self.violation:
            raise self.violation
        self.now = end

    def chance(self, probability):
        return probability > 0 and self.draw.random() < probability


class Process:
    """A simulated process, whose threads and timers freeze together and die together."""

    def __init__(self, kernel):
        self.kernel = kernel
        self.is_alive, self.is_frozen = True, False
        self._threads, self._overdue = {}, []

    def after(self, delay, action):
        def when_due():
            if self.is_frozen:
                self._overdue.append(action)
            elif self.is_alive:
                action()

        self.kernel.after(delay, when_due)

    def spawn(self, work, delay=0.0):
        def begin():
            thread = greenlet(work)
            thread.process, self._threads[thread] = self, None
            thread.switch()
            if thread.dead:
                del self._threads[thread]

        self.after(delay, begin)

    def sleep(self, seconds):
        """Suspends the calling thread, which must belong to this process."""
        self.after(seconds, getcurrent().switch)
        suspend()

    def thaw(self):
        self.is_frozen = False
        overdue, self._overdue = self._overdue, []
        for action in overdue:
            self.after(self.kernel.draw.random() / 100, action)

    def kill(self):
        """Kills the process. Its threads never run again, so they cannot clean up."""
        self.is_alive = self.is_frozen = False

    def reap(self):
        """Frees the threads' memory. Call it after the run."""
        self.kill()
        for thread in self._threads:
            thread.throw()


def suspend():
    getcurrent().parent.switch()
