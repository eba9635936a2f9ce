import random

import pytest

from serviced_sched.analysis.recommender import find_need, recommend
from serviced_sched.model.autoscale import Autoscale
from serviced_sched.model.host import Pool, Size
from serviced_sched.model.run import Batch
from serviced_sched.model.task import Limits, Task
from serviced_sched.model.use_history import DAY, HOUR, NO_HISTORY, Level, Span, UseHistory
from tests.support.builders import service

M = 1024**2
POOL = Pool("default")


def hours(memory, cpu=None):
    """Takes each hour's use, in MiB and millicores."""
    pairs = zip(cpu or [200] * len(memory), memory, strict=True)
    return UseHistory(
        tuple(
            Span(n * HOUR, HOUR, Level(cores, cores), Level(size * M, size * M), 0, 0)
            for n, (cores, size) in enumerate(pairs)
        )
    )


STEADY = hours([400] * 12)


def killed(history, size):
    return history.with_span(Span(11 * HOUR, 0, None, None, 1, size))


def ask(history, pool=POOL, now=12 * HOUR, limits=None, **fields):
    return recommend(
        service("web", task=Task(image="a", limits=limits), **fields), pool, history, now
    )


def test_a_steady_service_gets_a_small_margin_and_one_that_swings_a_larger_one():
    assert ask(STEADY) == ((210, 420 * M), (210, 420 * M), False, [])
    assert find_need(hours([200, 400] * 6)).memory == 510 * M


def test_one_busy_hour_counts_for_memory_but_not_for_cpu():
    assert find_need(hours([1000] + [100] * 11, [2000] + [200] * 11)) == (210, 1030 * M)
    assert find_need(hours([100] * 12, [2000] * 2 + [200] * 10)).cpu > 2000


def test_memory_is_never_below_the_peak():
    chance = random.Random(1)
    for _ in range(200):
        sizes = [chance.randint(1, chance.choice((10, 5000))) for _ in range(chance.randint(1, 24))]
        reserved = chance.randint(max(sizes) * M * 9 // 10, max(sizes) * M * 2)
        assert ask(hours(sizes), memory=reserved).proposed.memory >= max(sizes) * M


def test_an_idle_service_still_reserves_something():
    assert find_need(hours([0] * 12, [0] * 12)) == (10, 8 * M)


@pytest.mark.parametrize(("reserved", "proposed"), [(400, 420), (415, 415), (460, 460), (470, 420)])
def test_a_reservation_that_is_close_enough_stays(reserved, proposed):
    assert ask(STEADY, memory=reserved * M).proposed.memory == proposed * M


def test_no_history_gives_no_figures_and_a_short_one_provisional_ones():
    assert ask(NO_HISTORY) == ((None, None), (None, None), True, ["not measured yet"])
    assert recommend(service("web"), POOL, NO_HISTORY, 0, min_history=0).is_provisional
    short = ask(hours([400] * 11))
    assert (short.proposed, short.is_provisional) == ((210, 420 * M), True)
    assert short.notes == ["provisional until it has 12h of history"]


def test_the_time_between_runs_counts_only_for_a_batch_service():
    run = Span(0, 60, Level(1, 1), Level(M, M), 0, 0)
    nightly = UseHistory((run, Span(DAY, 60, run.cpu, run.memory, 0, 0)))
    assert ask(nightly).is_provisional
    assert not ask(nightly, batch=Batch()).is_provisional


def test_old_figures_say_so():
    assert ask(STEADY, now=4 * DAY).notes == ["last measured 3d ago"]


def test_a_host_that_counts_no_memory_gives_only_cpu():
    found = ask(UseHistory((Span(0, DAY, Level(200, 200), None, 0, 0),)))
    assert (found.proposed, found.notes) == ((210, None), ["its hosts do not count memory"])


def test_a_proposal_stops_at_the_limit_and_says_so():
    found = ask(STEADY, limits=Limits(200, 410 * M))
    assert (found.proposed, found.needed) == ((200, 410 * M), (210, 420 * M))
    assert found.notes == [
        "it should have 0.21 cpu, but its limit is 0.2 cpu",
        "it should have 420M of memory, but its limit is 410M of memory",
    ]


def test_a_proposal_is_one_that_the_pool_accepts():
    found = ask(STEADY, Pool("default", min_size=Size(cpu=500), max_size=Size(memory=300 * M)))
    assert found.proposed == (500, 300 * M)
    assert "max_size" in found.notes[0]


def test_after_a_kill_it_needs_more_than_the_limit_whatever_was_measured():
    history = killed(STEADY, 800 * M)
    found = ask(history, memory=0, limits=Limits(memory=800 * M))
    assert (found.proposed.memory, found.needed.memory) == (800 * M, 1000 * M)
    assert found.notes[0] == "it ran out of memory 1 time, so it may need more"
    assert ask(history, memory=0, limits=Limits(memory=2000 * M)).proposed.memory == 1000 * M


def test_a_kill_never_lowers_the_reservation():
    assert ask(killed(STEADY, 400 * M), memory=2000 * M).proposed.memory == 2000 * M


def test_a_service_that_dies_before_any_sample_has_a_provisional_need():
    found = ask(killed(NO_HISTORY, 80 * M))
    assert (found.needed, found.is_provisional) == ((None, 100 * M), True)


def test_a_reservation_that_autoscaling_takes_a_share_of_stays():
    found = ask(STEADY, cpu=1000, autoscale=Autoscale(cpu="20%"))
    assert found.proposed == (1000, 420 * M)
    assert found.notes == ["its cpu stays, since autoscale aims at a share of it"]
    assert ask(STEADY, cpu=1000, autoscale=Autoscale(cpu=200)).proposed.cpu == 210
