import random
from itertools import product
from statistics import median

import pytest
from msgspec.structs import replace

from serviced_sched.model.service import Affinity
from serviced_sched.placement.ledger import Ledger
from serviced_sched.placement.request import PlacementRequest
from serviced_sched.placement.select import choose
from serviced_sched.placement.strategies import why_unusable
from tests.support.builders import G, cluster, host, service


def counts_by_host(hosts, count, weights, old=None, loads=None, **fields):
    """Returns how many of `count` new instances each host gets.

    `old` lists the hosts of other instances, of one core and 1G each, that are running already.
    """
    options = {cost: str(weight) for cost, weight in weights.items()}
    web = service("web", strategy="weighted", strategy_options=options, **fields)
    others = service("old", len(old or ""), cpu=1000)
    snapshot = cluster(hosts, [others, web], {"old": old or ""})
    for name, load in (loads or {}).items():
        snapshot.reports[name] = replace(snapshot.reports[name], load=load)
    choice = choose(Ledger(snapshot), PlacementRequest(snapshot.services[web.key]), count)
    assert not choice.failure
    return tuple(choice.hosts.count(name) for name in snapshot.hosts)


@pytest.mark.parametrize(
    ("count", "multiplier", "expected"),
    [(4, 1, (3, 1, 0)), (4, -1, (0, 3, 1)), (5, -1, (1, 3, 1)), (10, 1, (5, 3, 1))],
    ids=["spread", "stack", "stack where a greedy pass gives 5,0,0", "one too many"],
)
def test_novas_examples_reach_the_optimum(count, multiplier, expected):
    hosts = [host("a", cpu=16000), host("b"), host("c")]
    old = "a" * 6 + "b" + "c" * 6
    assert counts_by_host(hosts, count, {"cpu": multiplier}, old, cpu=2000, memory=0) == expected


@pytest.mark.parametrize("seed", range(6))
def test_no_placement_has_a_lower_price(seed):
    rng = random.Random(seed)
    for _ in range(50):
        check_against_brute_force(rng)


def check_against_brute_force(rng):
    hosts = [
        host(name, cpu=rng.randint(2, 7) * 1000, memory=rng.randint(2, 7) * G)
        for name in "abcde"[: rng.randint(1, 5)]
    ]
    used = {h.name: rng.randint(0, 2) for h in hosts}
    loads = {h.name: rng.random() for h in hosts}
    cpu, memory = rng.choice([1000, 1500]), rng.choice([G, 2 * G])
    costs = rng.sample(["cpu", "memory", "instances", "load"], rng.randint(1, 4))
    weights = {cost: rng.choice([-3, -1, -0.5, 0, 1, 2]) for cost in costs}
    cpu_unit, memory_unit = median(h.cpu for h in hosts), median(h.memory for h in hosts)

    def left(h, n):
        return h.cpu - used[h.name] * 1000 - n * cpu, h.memory - used[h.name] * G - n * memory

    def price(h, j):
        cells = {
            "cpu": -left(h, j)[0] / cpu_unit,
            "memory": -left(h, j)[1] / memory_unit,
            "instances": (used[h.name] + j) / 10,
            "load": (j * cpu - (1 - loads[h.name]) * h.cpu) / cpu_unit,
        }
        return sum(weight * cells[cost] for cost, weight in weights.items())

    totals = [
        [sum(price(h, j + 1) for j in range(n)) for n in range(8) if min(left(h, n)) >= 0]
        for h in hosts
    ]
    count = rng.randint(0, sum(len(own) - 1 for own in totals))
    prices = {
        way: sum(own[n] for own, n in zip(totals, way, strict=True))
        for way in product(*(range(len(own)) for own in totals))
        if sum(way) == count
    }
    old = "".join(name * n for name, n in used.items())
    found = counts_by_host(hosts, count, weights, old, loads, cpu=cpu, memory=memory)
    assert prices[found] == pytest.approx(min(prices.values()))


@pytest.mark.parametrize("memory", [G, 0])
def test_the_defaults_also_spread_instances_that_reserve_nothing(memory):
    assert counts_by_host("abc", 4, {}, "aa", memory=memory) == (0, 2, 2)


def test_stacking_fills_equal_hosts_in_name_order():
    assert counts_by_host("abcd", 19, {"memory": -1}) == (8, 8, 3, 0)


def test_one_huge_host_does_not_change_the_balance_between_costs():
    hosts = [host("a", cpu=12000), host("b", memory=10 * G), host("c")]
    huge = host("d", cpu=10**6, memory=0)
    assert counts_by_host(hosts, 1, {}, cpu=1000) == (1, 0, 0)
    assert counts_by_host([*hosts, huge], 1, {}, cpu=1000) == (1, 0, 0, 0)


@pytest.mark.parametrize(("affinity", "expected"), [(0, (4, 0)), (0.4, (2, 2)), (9, (4, 0))])
def test_a_soft_affinity_is_traded_against_other_costs_only_when_weighed(affinity, expected):
    near = (Affinity(service="old", soft=True),)
    assert (
        counts_by_host("ab", 4, {"memory": 1, "affinity": affinity}, "aaa", affinity=near)
        == expected
    )


def test_oversubscribing_stacks_only_as_far_as_hosts_fit():
    fields = {"memory": 4 * G, "oversubscribe": True}
    assert counts_by_host("ab", 3, {"memory": -1}, **fields) == (2, 1)
    assert counts_by_host("ab", 8, {"memory": -1}, **fields) == (4, 4)


def test_stacking_thousands_leaves_at_most_one_host_part_full():
    rng = random.Random(1)
    sizes = [rng.randint(4, 64) for _ in range(1000)]
    hosts = [host(f"h{row:04}", memory=size * G) for row, size in enumerate(sizes)]
    found = counts_by_host(hosts, 10_000, {"memory": -1})
    assert sum(found) == 10_000
    assert sum(n not in (0, size) for n, size in zip(found, sizes, strict=True)) <= 1


@pytest.mark.parametrize(
    ("options", "problem"),
    [({"ram": "1"}, "choose from cpu, memory")]
    + [({"cpu": text}, "give a multiplier") for text in ("high", "nan", "1e99")],
)
def test_options_are_checked(options, problem):
    assert problem in why_unusable("weighted", options)
