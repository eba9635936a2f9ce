from itertools import count

import pytest

from serviced_sched.agent.stats.pressure import PressureMonitor
from serviced_sched.agent.stats.sampler import Sampler
from serviced_sched.model.pressure import Supply, Thresholds
from serviced_sched.model.samples import Headroom
from serviced_sched.model.task import Task
from serviced_sched.runtime.interface import CopyRef
from tests.support.fake_runtime import FakeRuntime

M, G, T = 1024**2, 1024**3, 1024**4
DEFAULTS = Thresholds()


class Host:
    """It has 1,000M, so it is short below 100M and recovers at 150M."""

    def __init__(self, thresholds=DEFAULTS):
        self.now, self.free = 0, 1000
        self.monitor = PressureMonitor(self.supplies, lambda: self.now, thresholds)
        self.monitor.start({})

    def supplies(self):
        return [Supply("memory", "here", self.free * M, 1000 * M)]

    def is_short_after(self, seconds, free):
        self.free = free
        for _ in range(seconds):
            self.now += 1
            self.monitor.step(0)
        return bool(self.monitor.pressure)


@pytest.mark.parametrize(
    ("kind", "free", "total", "is_short"),
    [
        ("space", 4 * G, 252 * G, False),
        ("space", G, 252 * G, True),
        ("space", 100 * G, 20 * T, False),
        ("space", 60 * M, G, False),
        ("space", 40 * M, G, True),
        ("inodes", 60_000, 16_000_000, False),
        ("inodes", 100, 16_000_000, True),
        ("memory", 100 * M, 512 * M, False),
        ("memory", 40 * M, 512 * M, True),
        ("memory", 8 * G, T, False),
        ("memory", 2 * G, T, True),
    ],
)
def test_the_defaults_suit_small_and_large_hosts(kind, free, total, is_short):
    monitor = PressureMonitor(lambda: [Supply(kind, "here", free, total)], float, DEFAULTS)
    monitor.start({})
    assert bool(monitor.pressure) == is_short


def test_a_peak_is_ignored_and_a_shortage_ends_only_with_more_free_for_a_while():
    host = Host()
    assert not host.is_short_after(3, 10)
    assert not host.is_short_after(100, 101)
    assert host.is_short_after(4, 99)
    assert host.is_short_after(100, 149)
    assert host.monitor.pressure == {"memory": "99M of 1000M was free here"}
    assert host.is_short_after(30, 150)
    assert not host.is_short_after(1, 150)


def test_a_host_that_swings_every_minute_soon_stays_short():
    host = Host()
    states = [host.is_short_after(60, free) for free in (10, 900) * 30]
    assert states == [True, False] + [True] * 58


def test_thresholds_can_be_set_or_turned_off():
    assert Host(Thresholds(memory=500 * M)).is_short_after(4, 499)
    assert not Host(Thresholds(memory=0)).is_short_after(4, -1)
    full = [Supply("space", "here", 0, G), Supply("inodes", "here", 0, 1000)]
    monitor = PressureMonitor(lambda: full, float, Thresholds(disk=0))
    monitor.start({"disk": "it was full", "memory": "it was full"})
    assert list(monitor.pressure) == ["memory"]


def test_the_tightest_limit_gives_the_headroom():
    supplies = [Supply("memory", "a", 5 * G, 8 * G), Supply("memory", "b", 70 * M, 1000 * M)]
    monitor = PressureMonitor(lambda: supplies, float, DEFAULTS)
    monitor.start({})
    assert monitor.step(0) == Headroom(30 * M, 80 * M, 0)


@pytest.mark.parametrize(("cache", "is_short"), [(0, True), (500 * M, False)])
def test_a_declared_total_counts_what_instances_hold_but_not_their_cached_files(cache, is_short):
    now, task = 0, Task(image="db")
    runtime = FakeRuntime(lambda: now)
    runtime.behave("db", memory=950 * M, cache=cache)
    runtime.prepare(task)
    runtime.start(CopyRef("shop.db", 0, 1), task)
    monitor = PressureMonitor(runtime.supplies, lambda: now, DEFAULTS, 1000 * M)
    monitor.start({})
    sampler = Sampler(lambda: {runtime: runtime.observe()}, lambda: now, float, monitor.step)
    while (now := now + 1) < 6:
        sampler.step()
    assert bool(monitor.pressure) == is_short
    assert sampler.report().headroom.to_recover == (100 * M if is_short else 0)


def test_a_host_that_samples_slowly_hurries_when_it_falls_short():
    now, runtime = 0, FakeRuntime(float)
    monitor = PressureMonitor(runtime.supplies, lambda: now, DEFAULTS)
    monitor.start({})
    sampler = Sampler(dict, lambda: now, count().__next__, monitor.step)  # A round costs a second.
    rounds = set()
    while (now := now + 1) < 30:
        runtime.other_memory = runtime.total_memory if now >= 10 else 0
        sampler.step()
        rounds.add(sampler.last_round_time)
    assert rounds == {1, 10}
    assert sampler.report().headroom.to_minimum > 0
