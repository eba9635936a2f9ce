"""Samples the CPU and memory of this host's instances, within a fixed share of a core.

If that share allows only rare samples, autoscaled instances get extra ones on top of it.
"""

import time
from collections.abc import Callable, Collection, Mapping, Sequence
from math import inf
from typing import NamedTuple

from serviced_sched.model.samples import (
    MAX_SAMPLE_INTERVAL,
    SAMPLE_INTERVAL,
    ExtraSamples,
    Headroom,
    Sample,
    SampleReport,
)
from serviced_sched.runtime.interface import Observed, Reading, Runtime

# Measuring may take this share of a core, and more in proportion beyond this many instances.
_CPU_SHARE, _INSTANCES = 0.012, 100
# A new instance has no CPU figure until it has been read twice, so both readings come early.
_SHORTEST_INTERVAL = 1.0
_HURRY_EVERY = 30.0  # A host whose memory hovers at its minimum must not measure all the time.

_Run = tuple[int, float | None]  # an assignment's serial, and when its container last started


class _Round(NamedTuple):
    samples: dict[int, Sample]
    time: float
    interval: float
    headroom: Headroom | None = None


_NO_ROUND = _Round({}, -inf, SAMPLE_INTERVAL)


class Sampler:
    """`check_pressure` is called in every step, with the memory that all instances hold."""

    def __init__(
        self,
        running: Callable[[], Mapping[Runtime, Sequence[Observed]]],
        steady: Callable[[], float],
        spent: Callable[[], float] = time.thread_time,
        check_pressure: Callable[[int], Headroom | None] = lambda _held: None,
        sampled_often: Callable[[], Collection[int]] = tuple,
    ) -> None:
        self._check_pressure, self._sampled_often = check_pressure, sampled_often
        self._running, self._steady, self._spent = running, steady, spent
        self._readings: dict[_Run, Reading] = {}
        self._settled: set[_Run] = set()  # the runs that were there in both of the last two rounds
        self._last_runs: set[_Run] = set()
        self._round = self._extra_round = _NO_ROUND
        self._extra_readings: dict[_Run, Reading] = {}
        self._affordable_at = self._hurried_at = -inf

    @property
    def last_round_time(self) -> float:
        return max(self._round.time, self._extra_round.time)

    def report(self) -> SampleReport:
        """Returns the latest samples. Any thread may call it."""
        samples, taken, interval, headroom = self._round
        later = self._extra_round
        extra = ExtraSamples(later.samples, later.time - taken) if later.samples else None
        age = self._steady() - taken if samples or headroom or extra else 0.0
        return SampleReport(samples, age, interval, headroom, extra)

    def step(self) -> float:
        """Takes a round of samples if one is due. Returns how long to sleep."""
        running, now = self._running(), self._steady()
        runs = {_run_of(copy) for copies in running.values() for copy in copies}
        wait = SAMPLE_INTERVAL if runs <= self._settled else _SHORTEST_INTERVAL
        if now >= max(self._round.time + wait, self._affordable_at) or self._check_for_danger(now):
            self._take_round(running)
            self._settled, self._last_runs = runs & self._last_runs, runs
        if self._round.interval <= SAMPLE_INTERVAL or not (serials := self._sampled_often()):
            self._extra_round, self._extra_readings = _NO_ROUND, {}
        elif now >= self._extra_round.time + SAMPLE_INTERVAL:
            self._take_extra_round(running, serials)
        return _SHORTEST_INTERVAL

    def _check_for_danger(self, now: float) -> bool:
        """Returns whether memory has run short since the last round, so that the next cannot wait.

        The leader moves nothing until the samples show the shortage.
        """
        before, headroom = self._round.headroom, self._check_pressure(_held_by(self._round.samples))
        is_new = bool(headroom and headroom.to_minimum and not (before and before.to_minimum))
        if is_urgent := is_new and now >= self._hurried_at + _HURRY_EVERY:
            self._hurried_at = now
        return is_urgent

    def _take_extra_round(
        self, running: Mapping[Runtime, Sequence[Observed]], serials: Collection[int]
    ) -> None:
        """Also reads the copies that cost nothing, since a meter forgets those that it skips."""
        began = self._steady()
        free = {run for run, reading in self._readings.items() if not reading.cost}
        chosen = {
            runtime: [
                each for each in copies if each.ref.serial in serials or _run_of(each) in free
            ]
            for runtime, copies in running.items()
            if any(each.ref.serial in serials for each in copies)
        }
        readings = {run: each for run, each in _measure(chosen).items() if run[0] in serials}
        samples = _samples_between(self._extra_readings, readings)
        self._extra_readings, self._extra_round = readings, _Round(samples, began, SAMPLE_INTERVAL)

    def _take_round(self, running: Mapping[Runtime, Sequence[Observed]]) -> None:
        began, spent = self._steady(), self._spent()
        readings = _measure(running)
        samples = _samples_between(self._readings, readings)
        cost = self._spent() - spent + sum(reading.cost for reading in readings.values())
        pause = min(cost / (_CPU_SHARE * max(1, len(readings) / _INSTANCES)), MAX_SAMPLE_INTERVAL)
        self._readings, self._affordable_at = readings, began + pause
        # Both are of one moment, so the leader can tell what a stopped instance has freed since.
        headroom = self._check_pressure(_held_by(samples))
        self._round = _Round(samples, self._steady(), max(pause, SAMPLE_INTERVAL), headroom)


def _measure(running: Mapping[Runtime, Sequence[Observed]]) -> dict[_Run, Reading]:
    readings: dict[_Run, Reading] = {}
    for runtime, copies in running.items():
        found = runtime.measure(copies)
        readings |= {_run_of(copy): found[copy.ref] for copy in copies if copy.ref in found}
    return readings


def _samples_between(
    before: Mapping[_Run, Reading], now: Mapping[_Run, Reading]
) -> dict[int, Sample]:
    return {
        run[0]: Sample(_cores(before.get(run), reading), reading.memory, reading.cache)
        for run, reading in now.items()
    }


def _held_by(samples: Mapping[int, Sample]) -> int:
    return sum(sample.held for sample in samples.values())


def _run_of(copy: Observed) -> _Run:
    return copy.ref.serial, copy.started_at


def _cores(before: Reading | None, now: Reading) -> float | None:
    """The counter falls if the container has restarted, and the worker has not noticed yet."""
    if not before or now.time <= before.time or now.cpu_seconds < before.cpu_seconds:
        return None
    return round((now.cpu_seconds - before.cpu_seconds) / (now.time - before.time), 4)
