import random
from collections import Counter
from itertools import product
from statistics import pstdev

import pytest

from serviced_sched.analysis.preview import preview
from serviced_sched.analysis.rebalance import work_units
from serviced_sched.analysis.rebalance.rebalance import rebalance
from serviced_sched.analysis.rebalance.score import total_score
from serviced_sched.model.host import Cordon, Pool
from serviced_sched.model.service import Affinity, Spread
from serviced_sched.model.task import Task, Volume
from tests.support.builders import G, cluster, host, service

WITH_DATA = Task(image="web", volumes=(Volume("volume", "data", "/data"),))


def moves(snapshot, *max_moves, **options):
    plan = rebalance(snapshot, 0, *max_moves, **options)
    return [
        (move.service.removeprefix("default."), move.source, move.target) for move in plan.moves
    ]


def cluster_of_sizes(hosts, **sizes):
    """Builds a cluster of one-instance services. Each keyword lists their gigabytes on a host."""
    placed = {f"{name}{n}": (name, size) for name in sizes for n, size in enumerate(sizes[name])}
    services = [service(name, memory=size * G) for name, (_, size) in placed.items()]
    return cluster(hosts, services, {name: [home] for name, (home, _) in placed.items()})


def test_nothing_moves_where_nothing_is_gained():
    assert moves(cluster_of_sizes("ab", a=[6])) == []
    assert moves(cluster("abc", [service("web", 12)], {"web": "abc" * 4})) == []
    assert moves(cluster("abc", [service("web", 4)], {"web": "aabc"})) == []
    assert moves(cluster("")) == []


@pytest.mark.parametrize(("max_moves", "count"), [(0, 0), (1, 1), (3, 3), (50, 4), (None, 4)])
def test_it_makes_no_more_moves_than_are_allowed_or_needed(max_moves, count):
    assert len(moves(cluster("abc", [service("web", 6)], {"web": "a" * 6}), max_moves)) == count


def test_it_swaps_where_no_single_move_helps_in_the_order_that_fits():
    snapshot = cluster_of_sizes([host(name, memory=10 * G) for name in "ab"], a=[4, 4], b=[3, 3])
    assert [move[1:] for move in moves(snapshot)] == [("a", "b"), ("b", "a")]
    assert moves(snapshot, 1) == []


@pytest.mark.parametrize("seed", range(10))
def test_it_finds_the_best_score_within_the_limit_on_moves(seed):
    draw = random.Random(seed)
    sizes = {"a": draw.choices(range(1, 9), k=5), "b": draw.choices(range(1, 9), k=2)}
    each = [(home, size) for home in sizes for size in sizes[home]]
    best = min(
        pstdev(sum(s for to, (_, s) in zip(ends, each, strict=True) if to == h) / 64 for h in "abc")
        for ends in product("abc", repeat=len(each))
        if sum(to != home for to, (home, _) in zip(ends, each, strict=True)) <= 3
    )
    snapshot = cluster_of_sizes([host(name, memory=64 * G) for name in "abc"], **sizes)
    assert total_score(rebalance(snapshot, 0, 3).after) == pytest.approx(best)


@pytest.mark.parametrize(
    "fields",
    [
        {"host": "a"},
        {"movable": False},
        {"task": WITH_DATA},
        {"task": WITH_DATA, "disposable_data": True},
        {"gang": True},
        *({"strategy": name} for name in ("pack", "rank", "weighted", "least-waste")),
    ],
)
def test_some_instances_are_not_moved_for_evenness(fields):
    assert moves(cluster("ab", [service("web", 4, **fields)], {"web": "aaaa"})) == []


@pytest.mark.parametrize(
    ("fields", "count"),
    [
        ({"strategy": "pack"}, 1),
        ({"gang": True}, 1),
        ({"task": WITH_DATA, "disposable_data": True}, 1),
        ({"task": WITH_DATA}, 0),
        ({"movable": False}, 0),
    ],
)
def test_a_broken_rule_moves_an_instance_unless_it_is_tied_to_its_host(fields, count):
    web = service("web", 3, memory=3 * G, **fields)
    assert moves(cluster("ab", [web], {"web": "aaa"})) == [("web", "a", "b")] * count


def test_a_packed_instance_that_must_move_is_packed_again():
    services = [service("web", strategy="pack", requires="name != a"), service("db", host="c")]
    assert moves(cluster("abc", services, {"web": "a", "db": "c"})) == [("web", "a", "c")]


def test_a_broken_rule_is_fixed_before_the_load_is_evened_out():
    services = [service("web", 6), service("tiny", memory=1, requires="name = a")]
    assert moves(cluster("ab", services, {"web": "a" * 6, "tiny": "b"}), 1) == [("tiny", "b", "a")]


@pytest.mark.parametrize(
    "fields",
    [
        {"strategy": "prefer-separate"},
        {"spread": (Spread("host"),)},
        {"anti_affinity": (Affinity("web", soft=True),)},
    ],
)
def test_evenness_does_not_bring_together_what_prefers_to_be_apart(fields):
    services = [service("web", 2, **fields), service("db", memory=6 * G, host="a")]
    assert moves(cluster("ab", services, {"web": "ab", "db": "a"})) == []


@pytest.mark.parametrize(
    "fields", [{"cordon": Cordon("b")}, {"unreachable_since": 0}, {"burst": True}, {"memory": 0}]
)
def test_nothing_moves_to_a_host_that_is_not_open_for_ordinary_work(fields):
    web = service("web", 4, burst=True, oversubscribe=True)
    assert moves(cluster(["a", host("b", **fields)], [web], {"web": "aaaa"})) == []


def test_instances_leave_a_burst_host_but_stay_on_a_cordoned_one():
    hosts = ["a", host("b", burst=True), host("c", cordon=Cordon("c"))]
    assert moves(cluster(hosts, [service("web", 3, burst=True)], {"web": "bcc"})) == [
        ("web", "b", "a")
    ]


def test_all_pools_share_the_limit_on_moves_unless_one_pool_is_named():
    hosts = ["a", "b", host("c", pool="big"), host("d", pool="big")]
    services = [service("web", 2), service("db", 2, memory=4 * G, pool="big")]
    snapshot = cluster(hosts, services, {"web": "aa", "db": "cc"})
    assert moves(snapshot, 1) == [("db", "c", "d")]
    assert moves(snapshot, pool="default") == [("web", "a", "b")]


def test_a_primary_does_not_move_to_where_it_could_have_no_standby():
    db = service("db", standby=True, memory=4 * G)
    services = [db, service("big", memory=4 * G, host="a")]
    snapshot = preview(cluster("ab", services, {"db": "a", "big": "a"}), 0).outcome
    assert moves(snapshot) == [("db", "a", "b")]
    snapshot.hosts["a"] = host("a", memory=7 * G)
    assert moves(snapshot) == []


def test_required_redundancy_is_kept():
    """Host b can take over the large instance only while b is empty."""
    services = [service("big", memory=6 * G, movable=False), service("web", 2, memory=3 * G)]
    hosts, placed = ["a", "b", host("c", memory=7 * G)], {"big": "a", "web": "cc"}
    assert moves(cluster(hosts, services, placed)) == [("web", "c", "b")]
    assert moves(cluster(hosts, services, placed, [Pool("default", redundancy="host")])) == []


def test_consolidating_empties_the_most_hosts_with_the_fewest_moves():
    plan = rebalance(
        cluster_of_sizes("abcd", a=[1, 1, 1, 1], b=[2, 2, 2], c=[3], d=[2]), 0, consolidate=True
    )
    assert (plan.emptied, len(plan.moves)) == (["c", "d"], 2)


def test_consolidating_undoes_a_choice_that_leaves_no_room_for_the_rest():
    snapshot = cluster_of_sizes("abc", a=[3, 2, 2], b=[4], c=[5])
    for name in ("b0", "c0"):
        key = f"default.{name}"
        snapshot.services[key] = service(name, memory=snapshot.services[key].memory, host=name[0])
    assert Counter(target for *_, target in moves(snapshot, consolidate=True)) == {"b": 2, "c": 1}


def test_consolidating_moves_whole_hosts_or_nothing():
    assert moves(cluster_of_sizes("ab", a=[3, 3], b=[2, 2]), consolidate=True) == []
    assert moves(cluster_of_sizes("ab", a=[1, 1], b=[1, 1]), 1, consolidate=True) == []


def test_per_host_instances_keep_no_host_in_use():
    services = [service("agent", "per-host"), service("web", 3)]
    plan = rebalance(cluster("abc", services, {"agent": "abc", "web": "aab"}), 0, consolidate=True)
    assert (plan.emptied, [move.target for move in plan.moves]) == (["b"], ["a"])


def cluster_with_web_in_the_way(**fields):
    """Builds a cluster where `db` must go to b, which `web` has no other reason to leave."""
    services = [
        service("db", memory=6 * G, requires="name = b"),
        service("web", memory=3 * G, **fields),
    ]
    return cluster("abc", services, {"db": "a", "web": "b"})


@pytest.mark.parametrize("strategy", ["balance", "pack"])
def test_one_instance_makes_way_for_another_that_breaks_a_rule(strategy):
    assert moves(cluster_with_web_in_the_way(strategy=strategy)) == [
        ("web", "b", "c"),
        ("db", "a", "b"),
    ]


def test_nothing_makes_way_unless_the_rule_can_then_be_fixed():
    assert moves(cluster_with_web_in_the_way(), 1) == []
    assert moves(cluster_with_web_in_the_way(host="b")) == []
    assert moves(cluster_with_web_in_the_way(task=WITH_DATA, disposable_data=True)) == []


def test_an_overfull_host_is_fixed_when_the_free_room_is_fragmented():
    plan = rebalance(cluster_of_sizes("abc", a=[6, 6], b=[3], c=[3]), 0)
    assert len(plan.moves) == 2
    assert [term for term in plan.after if term.kind == "rule"] == []


def cluster_with_one_zone_used(count):
    hosts = [host(f"h{n}", memory=256 * G, labels={"zone": f"z{n // 2}"}) for n in range(6)]
    web = service("web", count, spread=(Spread("zone"), Spread("host")))
    return cluster(hosts, [web], {"web": ["h0", "h1"] * (count // 2)})


def test_a_large_service_is_spread_with_the_fewest_moves():
    plan = rebalance(cluster_with_one_zone_used(150), 0)
    assert (len(plan.moves), total_score(plan.after), plan.warnings) == (100, 0, [])


@pytest.mark.parametrize("count", [30, 150])
def test_a_search_that_runs_out_of_work_keeps_what_it_found_and_says_so(count, monkeypatch):
    monkeypatch.setattr(work_units, "work_limit_for", lambda instances: 10 * instances)
    plan = rebalance(cluster_with_one_zone_used(count), 0)
    assert 0 < len(plan.moves) < 5
    assert plan.gain > 0
    assert plan.warnings == ["the search reached its limit, so another run may find more"]


@pytest.mark.parametrize("fields", [{"strategy": "require-separate"}, {"max_per_host": 1}])
def test_a_move_also_fixes_the_violation_of_the_sibling_that_stays(fields):
    plan = rebalance(cluster("abc", [service("web", 2, **fields)], {"web": "aa"}), 0)
    assert len(plan.moves) == 1
    assert [term for term in plan.after if term.kind == "rule"] == []
