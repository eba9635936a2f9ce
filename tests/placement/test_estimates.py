"""Estimates steer instances among the hosts that the rules allow, and never refuse one."""

import random
from pathlib import Path
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from serviced_sched.analysis.preview import preview
from serviced_sched.formats.load import load_snapshot
from serviced_sched.model.access import Grant, Quota
from serviced_sched.model.estimates import NO_ESTIMATE, Estimate, estimate_of
from serviced_sched.model.host import Pool, Size
from serviced_sched.model.task import Task
from serviced_sched.placement import select, strategies, strategy_runner
from serviced_sched.placement.ledger import Ledger
from serviced_sched.placement.request import PlacementRequest
from serviced_sched.placement.strategies import Strategy, find_strategy
from serviced_sched.planning.planner import Planner, plan
from tests.support.builders import G, cluster, host, redefine, service, spread
from tests.support.local import Machine
from tests.support.operations import explanation

M = 1024**2
UNRESERVED = Path(__file__).parents[1] / "data/faults/unreserved.yaml"
RANKING = ["balance", "pack", "prefer-separate", "require-separate"]
STRATEGIES = [*RANKING, "min-variance", "rank", "weighted", "least-waste"]
WITHOUT_SEPARATION = [name for name in STRATEGIES if "separate" not in name]


def unreserved(name, instances=1, limits=None, **fields):
    return service(name, instances, Task(image=name, limits=limits), **{"memory": 0} | fields)


def placed(snapshot, name="web"):
    return spread(preview(snapshot, 0).outcome, name)


def set_load(snapshot, **loads):
    for name, load in loads.items():
        snapshot.reports[name] = replace(snapshot.reports[name], load=load)
    return snapshot


@pytest.mark.parametrize(
    ("reserved", "limits", "measured", "expected"),
    [
        (Size(), None, None, Estimate(100, 128 * M, "default", "default")),
        (Size(), Size(memory=G), None, Estimate(100, G, "default", "limit")),
        (Size(), Size(2000, G), Size(memory=M), Estimate(2000, M, "limit", "measured")),
        (Size(), Size(200, G), Size(250, 2 * G), Estimate(200, G, "measured", "measured")),
        (Size(memory=G), None, Size(300, M), Estimate(300, 0, "measured", None)),
        (Size(cpu=500), Size(900, G), None, Estimate(0, G, None, "limit")),
        (Size(memory=G), None, None, NO_ESTIMATE),
        (Size(500, G), Size(900, 2 * G), Size(800, M), NO_ESTIMATE),
    ],
)
def test_measured_use_comes_first_then_the_limit_then_the_default(
    reserved, limits, measured, expected
):
    web = unreserved("web", limits=limits, cpu=reserved.cpu, memory=reserved.memory)
    assert estimate_of(web, measured) == expected


def test_a_pools_default_size_is_a_reservation():
    pool = Pool("default", default_size=Size(500, G))
    ledger = Ledger(cluster("a", [unreserved("web")], {"web": "a"}, [pool]))
    assert not ledger.estimated_services
    assert ledger.table.expected_cpu.tolist() == [500]


@pytest.mark.parametrize(
    ("strategy", "expected"),
    [
        *((name, {"c-huge": 30}) for name in WITHOUT_SEPARATION),
        ("prefer-separate", {"a-tiny": 1, "b-full": 1, "c-huge": 28}),
        ("require-separate", {"a-tiny": 1, "b-full": 1, "c-huge": 1}),
    ],
)
def test_replicas_avoid_a_busy_host_and_a_fully_reserved_one(strategy, expected):
    snapshot = load_snapshot(UNRESERVED)[0]
    redefine(snapshot, "web", strategy=strategy)
    assert placed(snapshot) == expected


@pytest.mark.parametrize("strategy", ["balance", "min-variance", "least-waste"])
def test_hosts_fill_in_proportion_to_their_size(strategy):
    hosts = [
        host(name, cpu=n * 1000, memory=n * 4 * G) for name, n in (("a", 4), ("b", 16), ("c", 60))
    ]
    counts = placed(cluster(hosts, [unreserved("web", 160, strategy=strategy)]))
    assert counts == pytest.approx({"a": 8, "b": 32, "c": 120}, abs=2)


def test_replicas_that_reserve_nothing_do_not_all_go_to_the_emptiest_host():
    others = [service("db", 2, cpu=2000, memory=2 * G), service("big", cpu=7000, memory=7 * G)]
    snapshot = cluster("abcd", [*others, unreserved("web", 6)], {"db": "ab", "big": "d"})
    assert placed(snapshot) == {"a": 2, "b": 2, "c": 2}


@pytest.mark.parametrize("strategy", ["balance", "prefer-separate", "least-waste"])
def test_small_instances_still_spread_over_large_equal_hosts(strategy):
    hosts = [host(name, cpu=128_000, memory=512 * G) for name in "abc"]
    snapshot = cluster(hosts, [unreserved(f"s{n}", strategy=strategy) for n in range(6)])
    assert [action.host for action in plan(snapshot, 0).actions] == list("abcabc")


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("reserved", [0, 2 * G])
def test_any_instance_avoids_a_host_that_measured_use_has_filled(strategy, reserved):
    others = [unreserved("hog"), unreserved("idle", 2)]
    web = unreserved("web", memory=reserved, strategy=strategy)
    snapshot = cluster("ab", [*others, web], {"hog": "a", "idle": "bb"})
    snapshot.estimates["default.hog"] = Size(100, 8 * G)
    assert placed(snapshot) == {"b": 1}


@pytest.mark.parametrize("strategy", [name for name in STRATEGIES if name != "require-separate"])
def test_estimates_that_fit_nowhere_leave_nothing_pending_and_overfill_evenly(strategy):
    web = unreserved("web", 12, Size(6000, 7 * G), strategy=strategy)
    snapshot = cluster([host("a"), host("b", cpu=16000, memory=16 * G)], [web])
    assert placed(set_load(snapshot, a=1.0, b=1.0)) == {"a": 4, "b": 8}


@pytest.mark.parametrize("strategy", WITHOUT_SEPARATION)
def test_a_busy_host_is_better_than_one_without_memory(strategy):
    snapshot = cluster("ab", [service("db", memory=8 * G), unreserved("web")], {"db": "a"})
    redefine(snapshot, "web", strategy=strategy)
    assert placed(set_load(snapshot, b=0.9)) == {"b": 1}


@pytest.mark.parametrize("loads", [{"a": 0.75}, {"a": 0.95, "b": 0.75}])
def test_a_moderate_load_or_difference_leaves_the_choice_alone(loads):
    assert placed(set_load(cluster("ab", [unreserved("web", 4)]), **loads)) == {"a": 2, "b": 2}


def test_an_instance_that_reserves_cpu_ignores_the_load():
    snapshot = cluster("ab", [unreserved("web", 4, Size(memory=G), cpu=500)])
    assert placed(set_load(snapshot, a=1.0)) == {"a": 2, "b": 2}


def test_no_rule_or_quota_counts_an_estimate():
    db = service("db", memory=8 * G, cpu=8000, requires="free_memory >= 8G")
    pool = Pool("default", max_size=Size(8000, 8 * G), preempt=True)
    snapshot = cluster("a", [unreserved("web", 3, Size(64000, 64 * G)), db], pools=[pool])
    snapshot.grants["default"] = Grant("default", quota=Quota(8000, 8 * G, None))
    outcome = preview(snapshot, 0).outcome
    assert (spread(outcome, "web"), spread(outcome, "db")) == ({"a": 3}, {"a": 1})


def test_a_ranking_by_free_memory_counts_estimates():
    web = unreserved("web", 4, strategy="rank", strategy_options={"by": "free_memory"})
    assert placed(cluster("ab", [web])) == {"a": 2, "b": 2}


def test_a_service_that_oversubscribes_sees_only_reservations():
    snapshot = cluster("ab", [unreserved("hog"), service("web", oversubscribe=True)], {"hog": "a"})
    redefine(snapshot, "web", strategy="pack")
    snapshot.estimates |= {"default.hog": Size(8000, 8 * G), "default.web": Size(4000)}
    assert placed(set_load(snapshot, a=1.0)) == {"a": 1}


@pytest.mark.parametrize(("opts_in", "expected"), [(False, (0, 0)), (True, (128 * M, G))])
def test_a_plug_in_gets_estimates_only_if_it_asks(monkeypatch, opts_in, expected):
    seen = []

    def select_host(config, hosts):
        [other] = hosts[0].running_services
        seen.append((config.requested_memory_bytes, other.requested_memory_bytes))
        return hosts[0]

    plugin = Strategy.of(SimpleNamespace(select_host=select_host, uses_estimates=opts_in))
    for module in (select, strategies):
        monkeypatch.setattr(module, "find_strategy", lambda _: plugin)
    plan(cluster("a", [unreserved("old", 1, Size(memory=G)), unreserved("web")], {"old": "a"}), 0)
    assert seen == [expected]


def random_snapshot(draw):
    hosts = [host(name, cpu=draw.choice([0, 2000, 64000])) for name in "abcde"]
    services = [
        unreserved(
            name,
            draw.randint(3, 9),
            draw.choice([None, Size(memory=3 * G), Size(cpu=1500)]),
            memory=draw.choice([0, 0, G // 2]),
            strategy=draw.choice(STRATEGIES),
        )
        for name in ("old", "web")
    ]
    snapshot = cluster(hosts, services, {"old": draw.choices("abcde", k=3)})
    return set_load(snapshot, **{name: draw.choice([0, 0, 0.9]) for name in "abcde"})


@pytest.mark.parametrize("name", RANKING)
def test_rank_and_select_host_agree_on_estimates_and_busy_hosts(name):
    both = find_strategy(name)
    for seed in range(60):
        ledger = Ledger(random_snapshot(random.Random(seed)))
        web = ledger.service("default.web")
        room = ledger.room(PlacementRequest(web))
        fast, slow = (
            list(strategy_runner.pick_hosts(form, ledger, web, room, 20))
            for form in (both, Strategy(select_host=both.select_host))
        )
        assert fast == slow, seed


def test_a_warm_planner_places_as_a_new_one_after_estimates_and_loads_change():
    for seed in range(20):
        draw = random.Random(seed)
        warm = Planner(random_snapshot(draw))
        for number in range(4):
            warm.step(0)
            snapshot, name = warm.state.snapshot, draw.choice("abcde")
            measured = draw.choice([None, Size(900), Size(50, 2 * G)])
            warm.set_estimate(f"default.{draw.choice(['old', 'web'])}", measured)
            warm.set_report(name, replace(snapshot.reports[name], load=draw.choice([0, 1.0])))
            if draw.random() < 0.3:
                warm.set_hosts([host(f"b{number}")])
            more = unreserved(f"more{number}", 3, strategy=draw.choice(STRATEGIES))
            warm.set_service(more.key, more)
            table, new = warm.state.ledger.table, Ledger(snapshot.fork()).table
            assert table.expected_cpu.tolist() == new.expected_cpu.tolist(), seed
            assert table.expected_memory.tolist() == new.expected_memory.tolist(), seed
            expected = plan(snapshot, 0).actions
            assert warm.step(0).actions == expected, seed


def test_explain_names_the_estimate_and_the_busy_host(tmp_path):
    with Machine(tmp_path) as machine:
        text = machine.run("explain", "web/0", "--cluster", UNRESERVED).out
    assert "an estimate: 0.1 cpu (the default) and 128M of memory (the default)" in text
    assert "today c-huge would still beat a-tiny: a-tiny is busy" in text
    assert [line.split()[0] for line in text.splitlines() if line.endswith(", busy")] == ["a-tiny"]


def test_explain_gives_each_source_and_says_when_only_other_instances_have_estimates():
    services = [unreserved("web", 1, Size(memory=8 * G)), service("db", cpu=1000)]
    services.append(unreserved("old", oversubscribe=True))
    snapshot = cluster("ab", services, {"web": "a", "db": "b", "old": "b"})
    snapshot.estimates["default.web"] = Size(cpu=250)
    web, db, old = (explanation(snapshot, name, 0) for name in ("web", "db", "old"))
    sources = {"cpu_source": "measured", "memory_source": "limit"}
    assert web["estimate"] == {"cpu": 0.25, "memory": 8 * G} | sources
    assert (db["estimate"], db["counts_estimates"]) == (None, True)
    assert db["today"] == "today b would still beat a: a is full by estimates"
    assert (old["estimate"], old["counts_estimates"]) == (None, False)
