"""Runs a step over and over on its own thread."""

import logging
import threading
import time
from collections.abc import Callable

from serviced_sched.store.interface import StoreUnavailable

log = logging.getLogger(__name__)

_PAUSE_AFTER_ERROR = 1.0
_STALLED_AFTER = 120.0


class Loop:
    """The step returns how long it may rest, unless woken sooner."""

    def __init__(self, name: str, step: Callable[[], float]) -> None:
        self._step = step
        self._woken, self._stopping = threading.Event(), threading.Event()
        self._last_turn = time.monotonic()
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def wake(self) -> None:
        self._woken.set()

    def stop(self, timeout: float | None = None) -> None:
        self._stopping.set()
        self._woken.set()
        if self._thread.is_alive():
            self._thread.join(timeout)

    @property
    def is_turning(self) -> bool:
        return self._thread.is_alive() and time.monotonic() - self._last_turn < _STALLED_AFTER

    def _run(self) -> None:
        while not self._stopping.is_set():
            self._woken.clear()
            self._last_turn = time.monotonic()
            try:
                rest = self._step()
            except StoreUnavailable:  # the store logs its own state, and wakes us on its return
                rest = _PAUSE_AFTER_ERROR
            except Exception:
                log.exception("%s failed, and will try again", self._thread.name)
                self._stopping.wait(_PAUSE_AFTER_ERROR)
                continue
            if not self._stopping.is_set():
                self._woken.wait(rest)
