import math
import random
from itertools import groupby

import pytest

from serviced_sched.model.samples import READING_INTERVAL
from serviced_sched.planning.steady_use import CPU_SCALE, MEMORY_SCALE, SteadyUse

M = 1024**2
MINUTE = round(60 / READING_INTERVAL)  # readings
DAY = 24 * 60 * MINUTE


def values(readings, value=0, scale=CPU_SCALE):
    steady = SteadyUse(scale)
    return [value := steady.revised(value, reading) for reading in readings]


def changes(readings, **options):
    return [value for value, _ in groupby(values(readings, **options)) if value]


def test_use_is_rounded_up_by_at_most_a_third():
    assert [CPU_SCALE.round_up(n) for n in (0, 81, 250, 251, 6100)] == [10, 100, 250, 300, 8000]
    assert [MEMORY_SCALE.round_up(n * M) // M for n in (0, 65, 900)] == [16, 80, 1024]
    assert all(n <= CPU_SCALE.round_up(n) <= n * 4 / 3 for n in range(10, 3000))


def test_the_first_value_needs_three_readings():
    assert values([230] * 4) == [0, 0, 250, 250]


def test_the_value_rises_within_two_minutes_and_falls_after_a_quarter_of_an_hour():
    found = values([100] * MINUTE + [950] * 2 * MINUTE + [100] * 20 * MINUTE)
    assert found[3 * MINUTE - 1] == found[18 * MINUTE - 1] == 1000
    assert found[-1] == 100


def test_a_short_spike_or_pause_changes_nothing():
    assert changes(([500] * 9 * MINUTE + [1200] + [0] * 5 * MINUTE) * 20, value=500) == [500]


def test_regular_bursts_keep_the_value_up():
    assert changes(([2000] * 2 * MINUTE + [50] * 8 * MINUTE) * 50) == [2000]


@pytest.mark.parametrize("mean", [3, 100, 245, 255, 4000])
def test_a_day_of_noise_changes_the_value_at_most_twice(mean):
    draw = random.Random(mean)
    assert len(changes(mean * draw.uniform(0.2, 1.8) for _ in range(DAY))) <= 3


def test_a_noisy_daily_cycle_is_followed_in_few_steps():
    draw = random.Random(0)
    cycle = [1100 - 900 * math.cos(2 * math.pi * n / DAY) for n in range(DAY)]
    readings = [use * draw.uniform(0.7, 1.3) for use in cycle]
    assert len(changes(readings)) <= 15
    pairs = zip(values(readings)[MINUTE:], cycle[MINUTE:], strict=True)
    assert all(0.7 < value / use < 2 for value, use in pairs)
