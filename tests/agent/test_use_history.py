"""The leader's history of use, and the answers that come from it."""

import math

import pytest

from serviced_sched.agent.stats.pressure import PressureMonitor
from serviced_sched.model.access import Token
from serviced_sched.model.errors import Forbidden
from serviced_sched.model.pressure import Supply, Thresholds
from serviced_sched.model.samples import HostSamples, Sample
from serviced_sched.model.use_history import HOUR, Level, Span, UseHistory
from serviced_sched.operations import recommendations
from serviced_sched.operations.operation import ClusterView
from serviced_sched.operations.recommendations import RecommendRequest
from serviced_sched.store import layout, records
from serviced_sched.store.interface import Put
from serviced_sched.store.restore import apply_rollback_rules

M = 1024**2
WEB = {"name": "web", "image": "web", "instances": 3, "cpu": 2, "memory": "6G"}
NOW = RecommendRequest(min_history=0)


def measure(sim, memory):
    sample = Sample(0.2, memory * M)
    sim.samples_of = lambda _: HostSamples(dict.fromkeys(range(50), sample), sim.now)


def stored(sim):
    with sim.cache.current() as cache:
        return dict(cache.table(records.USE))


def view(sim, **options):
    return ClusterView(sim.snapshot(), sim.now, cache=sim.cache, **options)


@pytest.fixture
def measured(sim):
    measure(sim, 400)
    sim.apply(WEB)
    sim.run(100, tick=10)
    return sim


@pytest.mark.full
def test_proposals_count_once_the_history_is_long_enough(measured):
    [row] = recommendations.recommendations(view(measured), RecommendRequest())
    assert (row["cpu"], row["memory"], row["provisional"]) == (0.21, 420 * M, True)
    assert recommendations.hosts(view(measured), RecommendRequest())["freed"] == 0
    measured.run(13 * HOUR, tick=300)
    [row] = recommendations.recommendations(view(measured), RecommendRequest())
    assert (row["provisional"], row["notes"]) == (False, [])
    hosts = recommendations.hosts(view(measured), RecommendRequest())
    assert (hosts["resized"], hosts["in_use"], hosts["freed"]) == (1, 3, 2)
    with measured.cache.current() as cache:
        assert cache.versions["use/default.web"] < 22


def test_a_new_leader_carries_on(measured):
    before = stored(measured)["default.web"].seconds
    measure(measured, 100)
    measured.change_leader()
    measured.run(300, tick=5)
    total = stored(measured)["default.web"].total
    assert total.seconds > before
    assert total.memory.mean < total.memory.peak == 400 * M


def test_the_history_outlasts_a_stop_and_goes_with_the_service(measured):
    measured.apply(WEB | {"instances": 0})
    measured.run(600, tick=10)
    assert 0 < stored(measured)["default.web"].seconds <= 110
    measured.apply({"name": "db", "image": "db", "instances": 0}, prune=True)
    measured.run(30)
    assert stored(measured) == {}


def test_a_new_leader_deletes_a_history_that_has_no_service(sim):
    sim.store.commit([Put("use/old.web", b"{}", None)])
    sim.change_leader()
    sim.run(30)
    assert stored(sim) == {}


@pytest.mark.parametrize("key", ["use/default.web", "services/default.web"])
def test_an_unreadable_record_stops_nothing_and_deletes_no_history(measured, key):
    with measured.cache.current() as cache:
        measured.store.commit([Put(key, b"junk", cache.versions[key])])
    measured.change_leader()
    measured.run(400, tick=10)
    assert stored(measured)["default.web"].total.memory.peak == 400 * M
    assert len(measured.containers("web")) == 3


def test_each_kill_for_memory_counts_once_and_other_exits_do_not(measured):
    measured.apply(WEB | {"limits": {"memory": "800M"}})
    measured.run(100, tick=5)
    runtime = measured.runtimes["a"]
    for is_for_memory in (True, True, False, True):
        [seen] = runtime.observe()
        runtime.crash(seen.ref, 137, oom_killed=is_for_memory)
        measured.run(30, tick=2)
    measured.run(2 * HOUR, tick=HOUR)
    measured.change_leader()
    measured.run(2 * HOUR, tick=HOUR)
    [row] = recommendations.recommendations(view(measured), NOW)
    assert (row["oom_kills"], row["memory"], row["needed"]["memory"]) == (3, 800 * M, 1000 * M)


def test_a_kill_on_a_host_that_is_short_does_not_blame_the_limit(measured):
    measured.apply(WEB | {"memory": "1G", "limits": {"memory": "8G"}})
    measured.run(30, tick=5)
    full = [Supply("memory", "on the machine", 0, 1024 * M)]
    measured.start_agent("a", pressure=PressureMonitor(lambda: full, measured.steady, Thresholds()))
    measured.run(5)
    [seen] = measured.runtimes["a"].observe()
    measured.runtimes["a"].crash(seen.ref, 137, oom_killed=True)
    measured.run(30, tick=5)
    [row] = recommendations.recommendations(view(measured), NOW)
    assert (row["oom_kills"], row["memory"], row["needed"]["memory"]) == (1, 1024 * M, 500 * M)


@pytest.mark.parametrize("cores", [math.nan, math.inf, -1.0])
def test_an_impossible_figure_counts_as_unknown_for_history_and_estimates(sim, cores):
    sim.samples_of = lambda _: HostSamples({1: Sample(cores, 400 * M)}, sim.now)
    sim.apply({"name": "web", "image": "web", "cpu": 0, "memory": 0})
    sim.run(60, tick=10)
    total, estimate = stored(sim)["default.web"].total, sim.snapshot().estimates["default.web"]
    assert (total.cpu, total.memory.peak, estimate.cpu) == (None, 400 * M, 0)


def test_a_run_counts_for_its_service(sim):
    measure(sim, 400)
    sim.apply({"name": "job", "image": "job", "batch": 1})
    sim.run(60, tick=5)
    assert list(stored(sim)) == ["default.job"]
    assert [row["service"] for row in recommendations.recommendations(view(sim), NOW)] == ["job"]


def test_a_limited_token_sees_only_its_apps_and_no_hosts(measured):
    measured.apply({"name": "db", "image": "db"}, app="shop")
    limited = view(measured, token=Token("", "ci", "viewer", ("shop",)))
    assert [row["service"] for row in recommendations.recommendations(limited, NOW)] == ["db"]
    with pytest.raises(Forbidden):
        recommendations.hosts(limited, NOW)


def test_a_rollback_keeps_the_newer_history_and_restores_a_deleted_one():
    old, new = (
        layout.encode(UseHistory((Span(start, 60, Level(1, 1), None, 0, 0),))) for start in (0, 1)
    )
    restored = apply_rollback_rules({"use/a.b": old, "use/a.c": old}, {"use/a.b": new}, "")
    assert restored == {"use/a.b": new, "use/a.c": old}
