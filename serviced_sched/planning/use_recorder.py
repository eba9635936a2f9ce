"""Turns one service's samples into its history, and decides when that is worth storing."""

from collections.abc import Mapping
from math import inf

from serviced_sched.model.samples import READING_INTERVAL, Sample
from serviced_sched.model.units import MILLICORES
from serviced_sched.model.use_history import HOUR, NO_HISTORY, Level, Span, UseHistory

# CPU is averaged over a window, since a burst of a few seconds needs no reservation.
WINDOW = 300
_FIRST_WINDOW = 20
_NOTABLE_RISE = 1.1


class UseRecorder:
    def __init__(self, stored: UseHistory = NO_HISTORY) -> None:
        self.history = self._stored = stored
        self.is_due = False  # whether the history should be stored now
        self._last_reading = -inf
        self._memory: int | None = None  # the highest in this window
        self._start_window()

    def read(self, samples: Mapping[int, Sample], now: float) -> None:
        """Takes the latest sample of each running instance, by index. There may be none."""
        cores = {index: each.cpu for index, each in samples.items() if each.cpu is not None}
        sizes = [each.memory for each in samples.values() if each.memory is not None]
        if not (cores or sizes):
            self._note_silence(now)
            return
        gap, self._last_reading = now - self._last_reading, now
        self._seconds += gap if 0 <= gap <= WINDOW else READING_INTERVAL
        self._cpu_readings += bool(cores)
        for index, used in cores.items():
            self._cores[index] = self._cores.get(index, 0.0) + used
        if sizes:
            self._memory = max(self._memory or 0, *sizes)
        if self._seconds >= self._window_length:
            self._close_window(now)

    def note_kill(self, limit: int, now: float) -> None:
        """Notes that an instance was killed for running out of memory. A limit of 0 is none."""
        seen = self.history.total.memory
        size = limit or max(self._memory or 0, seen.peak if seen else 0)
        self._add(Span(int(now), 0, None, None, 1, size))

    def mark_stored(self) -> None:
        self._stored, self.is_due = self.history, False

    def _note_silence(self, now: float) -> None:
        """The service may have stopped, so what is at hand must not wait for further samples."""
        self._last_reading = -inf
        if self._seconds:
            self._close_window(now)
        if self.history is not self._stored and self.history.spans[-1].start + HOUR <= now:
            self.is_due = True

    def _start_window(self) -> None:
        # A new service has shorter windows, so that it soon has something to show.
        self._window_length = min(max(self.history.seconds, _FIRST_WINDOW), WINDOW)
        self._seconds, self._cpu_readings = 0.0, 0
        self._cores: dict[int, float] = {}  # the sum of each instance's readings
        self._memory = None

    def _close_window(self, now: float) -> None:
        cpu = memory = None
        if self._cores:
            busiest = round(MILLICORES * max(self._cores.values()) / self._cpu_readings)
            cpu = Level(busiest, busiest)
        if self._memory is not None:
            memory = Level(self._memory, self._memory)
        self._add(Span(int(now), round(self._seconds), cpu, memory, 0, 0))
        self._start_window()

    def _add(self, span: Span) -> None:
        self.history = self.history.with_span(span)
        self.is_due = self.is_due or _is_worth_storing(self._stored, self.history)


def _is_worth_storing(stored: UseHistory, history: UseHistory) -> bool:
    """A history is stored once an hour, or sooner if a new leader should not miss the news."""
    if not stored.spans or stored.spans[-1].start != history.spans[-1].start:
        return True
    old, new = stored.total, history.total
    old_peak, new_peak = (each.memory.peak if each.memory else 0 for each in (old, new))
    return (
        new.seconds >= max(2 * old.seconds, 1)
        or new_peak > _NOTABLE_RISE * old_peak
        or new.killed_at > _NOTABLE_RISE * old.killed_at
        or new.kills > old.kills == 0
    )
