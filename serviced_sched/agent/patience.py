"""Lets a request wait while the managed ZooKeeper elects a leader, as it does in `ca rotate`."""

import time
from collections.abc import Callable
from math import inf
from typing import TypeVar

from serviced_sched.store.interface import StoreUnavailable

T = TypeVar("T")

ELECTION_TIME = 8.0
_RETRY_INTERVAL = 0.1


class Patience:
    """It counts from the start of an outage, so in a long one, requests fail at once."""

    def __init__(self, seconds: float) -> None:
        self._seconds, self._last_answer = seconds, -inf

    def note_answer(self) -> None:
        self._last_answer = time.monotonic()

    def retry(self, attempt: Callable[[], T]) -> T:
        """Repeats the attempt while it raises StoreUnavailable, so that must mean no change."""
        deadline = self._last_answer + self._seconds
        while True:
            try:
                return attempt()
            except StoreUnavailable:
                if time.monotonic() >= deadline:
                    raise
            time.sleep(_RETRY_INTERVAL)
