"""Runs one host's slow work for a move of data in the background, and counts its failures."""

import logging
from collections.abc import Callable, Iterable
from concurrent.futures import Executor, Future

from serviced_sched.agent.worker.lifecycle import MAX_BACKOFF, backoff, is_in_future
from serviced_sched.runtime.interface import RuntimeFailure

log = logging.getLogger(__name__)

_MAX_MESSAGE_LENGTH = 400


class Attempts:
    """One attempt runs at a time. It has one or more parts, and succeeds if all of them do."""

    def __init__(self, executor: Executor, wake: Callable[[], None]) -> None:
        self.failures, self.error = 0, ""
        self._executor, self._wake = executor, wake
        self._parts: list[Future[None]] = []
        self._next_try = 0.0

    def may_begin(self, now: float) -> bool:
        return not self._parts and not is_in_future(self._next_try, now, MAX_BACKOFF)

    def begin(self, parts: Iterable[Callable[[], None]]) -> None:
        for work in parts:
            self._parts.append(part := self._executor.submit(work))
            part.add_done_callback(lambda _: self._wake())

    def collect(self, now: float) -> bool:
        """Returns whether an attempt has just succeeded."""
        if not self._parts or not all(part.done() for part in self._parts):
            return False
        parts, self._parts = self._parts, []
        if not (error := next(filter(None, (part.exception() for part in parts)), None)):
            self.forget_failures()
            return True
        trace = None if isinstance(error, RuntimeFailure) else error
        log.warning("a move of data has failed: %s", error, exc_info=trace)
        self.failures += 1
        self.error = " ".join((str(error) or repr(error)).split())[:_MAX_MESSAGE_LENGTH]
        self._next_try = now + backoff(self.failures)
        return False

    def forget_failures(self) -> None:
        self.failures, self.error, self._next_try = 0, "", 0.0

    def run_aside(self, work: Callable[[], None]) -> None:
        """Runs work whose outcome does not matter."""
        self._executor.submit(work)
