"""The pure decision, on loads that are given as numbers of instances."""

import math
import random

import pytest
from msgspec.structs import replace

from serviced_sched.model.autoscale import Autoscale
from serviced_sched.model.samples import HostSamples, Sample
from serviced_sched.planning.autoscale.decide import NO_TREND, decide
from serviced_sched.planning.autoscale.load import (
    Answer,
    Load,
    Obstacle,
    find_load,
    revise_ready_times,
)
from tests.support.builders import cluster, service
from tests.support.traffic import reversals


def follow(load_at, seconds, count=1, **fields):
    """Returns each change as (time, from, to). `load_at` gives the load, or None for no data."""
    web = service("web", count, **{"max_instances": 1000, "autoscale": Autoscale("70%")} | fields)
    trend, changes = NO_TREND, []
    for now in range(5, seconds, 5):
        value = load_at(now)
        load = Obstacle("no-data", "") if value is None else Load(value, "", now - 1)
        trend, count, _, _ = decide(web, load, trend, now)
        if count != web.instances:
            changes.append((now, web.instances, count))
            web = replace(web, instances=count)
    return changes


@pytest.mark.parametrize(
    ("cores", "answer", "expected"),
    [
        (1.0, Answer(100, 30), 3),
        (2.0, Answer(100, 30), 4),
        (math.nan, Answer(100, 30), None),
        (2.0, Answer(100, math.nan), None),
        (2.0, Answer(100, math.inf), None),
        (2.0, Answer(50, 30), None),
        (2.0, Answer(100, problem="it is down"), None),
        (2.0, None, None),
    ],
)
def test_there_is_a_load_only_if_every_target_has_a_usable_figure(cores, answer, expected):
    web = service("web", max_instances=9, autoscale=Autoscale(500, query="q", per_instance=10))
    snapshot = cluster("a", [web], {"web": "a"})
    assignments = list(snapshot.assignments())
    ready_times = revise_ready_times({}, snapshot, assignments, 0)
    samples = {"a": HostSamples({1: Sample(cores)}, 100)}
    load = find_load(snapshot, web, assignments, ready_times, samples, answer, 100)
    assert load.instances == expected if expected else load.state == "no-data"


def test_a_step_up_at_most_doubles_or_adds_four():
    assert [new for *_, new in follow(lambda _: 1e308, 100, max_instances=30)] == [5, 10, 20, 30]


def test_a_step_down_at_most_halves_and_each_waits_in_full():
    assert follow(lambda _: 0, 2000, 9) == [(305, 9, 5), (610, 5, 3), (915, 3, 2), (1220, 2, 1)]


def test_one_high_measurement_changes_nothing_but_delays_a_step_down():
    assert follow(lambda now: 50 if now == 200 else 0, 600, 2) == [(505, 2, 1)]


def test_a_measurement_that_is_seen_twice_is_not_two_measurements():
    web, trend = service("web", max_instances=9, autoscale=Autoscale("70%")), NO_TREND
    for now in range(2, 40, 2):
        trend, count, _, _ = decide(web, Load(5, "", taken=1), trend, now)
        assert count == 1


@pytest.mark.parametrize(("load", "count"), [(3.0, 3), (0.1 * 3 * 10, 3), (3.0, 4), (2.56, 4)])
def test_a_load_at_its_target_or_within_the_margin_changes_nothing(load, count):
    assert follow(lambda _: load, 1000, count) == []


@pytest.mark.parametrize(("gap", "time"), [(20, 305), (60, 460)])
def test_only_a_long_gap_in_the_data_starts_the_wait_again(gap, time):
    assert follow(lambda now: None if 100 <= now < 100 + gap else 0, 600, 2) == [(time, 2, 1)]


@pytest.mark.parametrize("seed", range(20))
def test_a_noisy_constant_load_never_oscillates(seed):
    chance = random.Random(seed)
    level, count = chance.uniform(0.5, 40), chance.randint(1, 60)
    changes = follow(lambda _: level * chance.uniform(0.85, 1.15), 2 * 3600, count)
    assert reversals([change[1:] for change in changes]) == 0
    assert level <= (changes[-1][2] if changes else count) <= math.ceil(level * 1.15 / 0.85)


@pytest.mark.parametrize("seed", range(10))
def test_bursts_that_come_sooner_than_down_after_keep_the_count_up(seed):
    chance = random.Random(seed)
    period, high = chance.randrange(60, 300, 5), chance.uniform(3, 30)
    changes = follow(lambda now: high if now % period < 20 else 0.1, 3600)
    assert all(new > old for _, old, new in changes)
    assert changes[-1][2] == math.ceil(high)


@pytest.mark.parametrize("seed", range(3))
def test_a_noisy_day_turns_the_count_only_when_the_load_turns(seed):
    chance = random.Random(seed)
    peak, day = chance.uniform(5, 50), 6 * 3600

    def load_at(now):
        return peak * math.sin(math.pi * now / day) * chance.uniform(0.9, 1.1)

    assert reversals([change[1:] for change in follow(load_at, day)]) == 1
