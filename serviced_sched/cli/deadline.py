"""Runs a call with a deadline.

A socket's timeout is not enough, because it limits neither a DNS lookup nor a slow reply.
"""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Generic, TypeVar

T = TypeVar("T")


class BackgroundCall(Generic[T]):
    """A call that starts at once on a daemon thread, so that it cannot delay the program's exit."""

    def __init__(self, call: Callable[[], T], seconds: float) -> None:
        self._deadline = time.monotonic() + seconds
        self._future: Future[T] = Future()
        threading.Thread(target=self._run, args=(call,), daemon=True).start()

    def result(self, if_late: T) -> T:
        """Returns the call's result, or `if_late` at the deadline. Raises what the call raised."""
        try:
            return self._future.result(max(0.0, self._deadline - time.monotonic()))
        except TimeoutError:
            return if_late

    def _run(self, call: Callable[[], T]) -> None:
        try:
            self._future.set_result(call())
        except Exception as error:
            self._future.set_exception(error)
