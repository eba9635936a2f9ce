"""An agent's loops and executors, on virtual time."""

import traceback
from concurrent.futures import Executor, Future

from greenlet import getcurrent

from serviced_sched.runtime.interface import RuntimeFailure
from serviced_sched.store.interface import StoreUnavailable
from tests.simulation.kernel import suspend

_PAUSE_AFTER_ERROR = 1.0
_MAX_WAKE_DELAY = 0.08


def report_exception(kernel, who, error):
    frames = traceback.extract_tb(error.__traceback__)[-4:]
    places = " < ".join(f"{frame.name}:{frame.lineno}" for frame in reversed(frames))
    kernel.fail("no unexpected exception", f"{who}: {error!r} in {places}")


class VirtualLoop:
    """An agent's loop. While nothing wakes it, each wait triples, up to `longest_rest`.

    Without that, idle steps would take most of the simulation's time.
    """

    is_running = True

    def __init__(self, process, name, step, longest_rest):
        self._process, self._name = process, name
        self._step, self._longest_rest = step, longest_rest
        self._thread = self._rest = None
        self._is_woken = self._is_stopped = False

    def start(self):
        self._process.spawn(self._run)

    def wake(self):
        if not self._is_woken:
            self._is_woken = True
            if self._rest:
                self._end_rest_after(self._process.kernel.draw.uniform(0.001, _MAX_WAKE_DELAY))

    def stop(self, timeout=None):
        self._is_stopped = True

    def _end_rest_after(self, delay):
        rest = self._rest
        self._process.after(delay, lambda: self._rest is rest and self._thread.switch())

    def _run(self):
        self._thread, stretched = getcurrent(), 0.0
        while not self._is_stopped:
            was_woken, self._is_woken, self._rest = self._is_woken, False, None
            try:
                asked = self._step()
            except StoreUnavailable:
                asked = _PAUSE_AFTER_ERROR
            except Exception as error:
                return report_exception(self._process.kernel, self._name, error)
            stretched = max(asked, 0 if was_woken else min(3 * stretched, self._longest_rest()))
            self._rest = object()
            self._end_rest_after(_MAX_WAKE_DELAY / 2 if self._is_woken else stretched)
            suspend()
        return None


class VirtualExecutor(Executor):
    def __init__(self, process, name):
        self._process, self._name = process, name

    def submit(self, work, /, *arguments):
        future = Future()

        def run():
            try:
                future.set_result(work(*arguments))
            except RuntimeFailure as failure:
                future.set_exception(failure)
            except Exception as error:
                report_exception(self._process.kernel, self._name, error)

        # The solver's answers depend on real time, so here it never finishes.
        if self._name != "solver":
            self._process.spawn(run)
        return future
