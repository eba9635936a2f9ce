"""The packing search behind `--fewest-hosts`. The solver is kept out, so that it hides nothing."""

import random
from collections import Counter
from itertools import count

import pytest
from msgspec.structs import replace

from serviced_sched.analysis import optimize as optimizing
from serviced_sched.analysis.optimize import optimize
from serviced_sched.model.devices import Device, DeviceRequest
from serviced_sched.model.host import Pool, Size
from serviced_sched.model.service import Affinity, Spread
from serviced_sched.model.task import Port, Task
from tests.support.builders import G, cluster, host, service, spread, where
from tests.support.checker import Checker, Instance
from tests.support.packing import perfect_packing
from tests.support.random_clusters import MEANINGS, networked_cluster, random_cluster


@pytest.fixture
def no_solver(monkeypatch):
    monkeypatch.setattr(optimizing, "is_tractable", lambda *_: False)


def pack(snapshot, seconds=60):
    """Time passes by a millisecond whenever the clock is read, however busy the machine is."""
    ticks = count()
    return optimize(snapshot, 0, seconds, "fewest-hosts", clock=lambda: next(ticks) / 1000)


def hosts(number, **fields):
    zones = (host(f"h{n:02}", labels={"zone": f"z{n % 3}"}, **fields) for n in range(number))
    return list(zones)


def used(result):
    return Counter(assignment.host for assignment in result.preview.outcome.assignments())


@pytest.mark.parametrize(("named", "per_host"), [(0, 3), (1, 3), (4, 3)])
def test_it_finds_a_packing_with_no_room_to_spare(no_solver, named, per_host):
    result = pack(perfect_packing(random.Random(1), 6, 10, per_host, named))
    assert result.best.placed.total() == 6 * per_host
    assert (result.best.hosts, result.hosts_bound, result.status) == (6, 6, "optimal")


def test_it_places_what_the_ordinary_plan_leaves_pending(no_solver):
    result = pack(perfect_packing(random.Random(2), 6, 6))
    assert result.ordinary.placed.total() < result.best.placed.total() == result.wanted.total()


def test_the_same_input_gives_the_same_plan(no_solver):
    first, second = (pack(perfect_packing(random.Random(3), 15, 25, 5), 0.2) for _ in range(2))
    assert first.suggestions == second.suggestions != ()


def test_it_packs_even_with_no_time_and_too_much_for_the_solver():
    result = pack(cluster(hosts(200), [service(f"s{n}", 2) for n in range(48)]), 0.001)
    assert (result.ordinary.hosts, result.best.hosts, result.status) == (96, 12, "optimal")


def test_it_stops_at_its_time_limit(no_solver):
    ticks, snapshot = count(), perfect_packing(random.Random(4), 15, 25, 6, 3)
    result = optimize(snapshot, 0, 0.3, "fewest-hosts", clock=lambda: next(ticks) / 1000)
    assert next(ticks) < 320
    assert 15 == result.hosts_bound < result.best.hosts < result.ordinary.hosts
    assert (result.status, "the time ran out" in result.notes[0]) == ("feasible", True)


def test_it_prefers_large_hosts_and_those_in_use(no_solver):
    sizes = {"a": 4, "b": 4, "c": 16, "d": 4, "e": 8}
    services = [service("old", memory=2 * G), service("web", 9, memory=2 * G)]
    snapshot = cluster([host(n, memory=m * G) for n, m in sizes.items()], services, {"old": "d"})
    assert used(pack(snapshot)) == {"c": 8, "d": 2}


def test_it_chooses_the_hosts_of_the_right_shape(no_solver):
    wide = [host(f"w{n}", cpu=64_000, memory=8 * G) for n in range(4)]
    even = [host(f"e{n}", cpu=16_000, memory=16 * G) for n in range(2)]
    tall = [host(f"t{n}", cpu=8000, memory=64 * G) for n in range(4)]
    assert used(pack(cluster(wide + even + tall, [service("web", 32, cpu=1000)]))) == {
        "e0": 16,
        "e1": 16,
    }


def test_each_pool_is_packed_by_itself(no_solver):
    others = [host(f"p{n}", pool="other") for n in range(5)]
    services = [service("web", 9), service("db", 9, pool="other")]
    result = pack(cluster(hosts(5) + others, services, pools=[Pool("other")]))
    assert (result.best.hosts, result.hosts_bound) == (4, 4)


def gpu(name, share):
    return Task(image=name, devices=(DeviceRequest("gpu", 1, share),))


RULES = {
    "max_per_host": ([service("s", 8, max_per_host=2)], 4),
    "require-separate": ([service("s", 5, strategy="require-separate"), service("t", 9)], 5),
    "port": ([service(n, 2, Task(image=n, ports=(Port(80, 80),))) for n in "st"], 4),
    "anti-affinity": ([service("s", 9), service("t", 3, anti_affinity=(Affinity("s"),))], 3),
    "affinity": ([service("s", 6, memory=2 * G), service("t", 12, affinity=(Affinity("s"),))], 3),
    "spread": ([service("s", 9, spread=(Spread("zone", 1),))], 3),
    "requires": ([service("s", 4, requires="zone = z1"), service("t", 12)], 2),
    "shares": ([service("s", 6, gpu("s", 400)), service("t", 6, gpu("t", 600))], 3),
    "whole shares": ([service("s", 6, gpu("s", 600))], 3),
    "gang": ([service("s", 6, gang=True), service("t", 10)], 2),
}


@pytest.mark.parametrize("rule", RULES)
def test_it_packs_as_tightly_as_each_rule_allows(no_solver, rule):
    services, fewest = RULES[rule]
    devices = Device("gpu0", "gpu"), Device("gpu1", "gpu")
    result = pack(cluster(hosts(12, devices=devices), services))
    assert (result.best.placed.total(), result.best.hosts) == (result.wanted.total(), fewest)
    assert result.notes == []


def test_the_limit_on_instances_is_a_dimension_too(no_solver):
    pools = [Pool("default", max_instances_per_host=3)]
    result = pack(cluster(hosts(9), [service("s", 9)], pools=pools))
    assert (result.best.hosts, result.hosts_bound) == (3, 3)


@pytest.mark.parametrize(
    "preference",
    [
        {"strategy": "prefer-separate"},
        {"spread": (Spread("zone"),)},
        {"anti_affinity": (Affinity("t", soft=True),)},
    ],
    ids=str,
)
def test_preferences_are_met_on_the_hosts_that_are_left(no_solver, preference):
    result = pack(cluster(hosts(9), [service("s", 21), service("t", 3, **preference)]))
    assert result.best.hosts == 3
    assert list(spread(result.preview.outcome, "t").values()) == [1, 1, 1]


@pytest.mark.parametrize("solver", [False, True])
def test_unreserved_instances_count_by_their_estimates(request, solver):
    if not solver:
        request.getfixturevalue("no_solver")
    # The preference makes the solver run although the number of hosts is proved.
    snapshot = cluster(hosts(6), [service("web", 6, memory=0, spread=(Spread("zone"),))])
    snapshot.estimates["default.web"] = Size(100, 3 * G)
    assert list(used(pack(snapshot)).values()) == [2, 2, 2]
    snapshot.estimates["default.web"] = Size(100, 20 * G)
    assert len(where(pack(snapshot).preview.outcome, "web")) == 6


@pytest.mark.parametrize("solver", [False, True])
def test_estimates_do_not_fill_a_hosts_memory_to_the_last_byte(request, solver):
    if not solver:
        request.getfixturevalue("no_solver")
    snapshot = cluster(hosts(6), [service("web", 6, memory=0, spread=(Spread("zone"),))])
    snapshot.estimates["default.web"] = Size(100, 2 * G)
    assert list(used(pack(snapshot)).values()) == [3, 3]


@pytest.mark.parametrize("search", ["packing", "solver"])
@pytest.mark.parametrize("running", [{}, {"agent": "abcde"}])
def test_a_per_host_service_keeps_no_host_in_use(request, monkeypatch, search, running):
    if search == "packing":
        request.getfixturevalue("no_solver")
    else:
        monkeypatch.setattr(optimizing._Run, "pack", lambda _: True)
    services = [service("agent", "per-host"), service("web", 8, memory=2 * G)]
    result = pack(cluster("abcde", services, running))
    assert (result.ordinary.hosts, result.best.hosts, result.status) == (5, 3, "optimal")
    assert len(spread(result.preview.outcome, "web")) == 3
    assert len(spread(result.preview.outcome, "agent")) == 5


def test_unreserved_instances_stay_off_a_busy_host(no_solver):
    snapshot = cluster("abc", [service("old"), service("web", 4, memory=0)], {"old": "a"})
    snapshot.reports["a"] = replace(snapshot.reports["a"], load=0.98)
    assert used(pack(snapshot)) == {"a": 1, "b": 4}


def test_the_solver_allows_for_an_estimate_that_no_new_instance_has():
    services = [service("old", memory=0), service("web", 4, spread=(Spread("zone"),))]
    result = pack(cluster(hosts(3), services, {"old": ["h00"]}))
    assert (result.best.hosts, result.status) == (1, "optimal")


def test_burst_hosts_get_only_what_fits_nowhere_else(no_solver):
    services = [service("s", 2, memory=3 * G), service("t", 2, memory=6 * G, burst=True)]
    result = pack(cluster(["a", "b", *(host(name, burst=True) for name in "cd")], services))
    assert (result.ordinary.bursting, result.best.bursting, result.best.placed[0]) == (2, 1, 4)


def test_a_cluster_with_no_host_gets_an_empty_plan():
    assert pack(cluster("", [service("s")])).best.placed.total() == 0


def replay_with_checker(snapshot, preview):
    """Yields each new instance that the independent checker refuses."""
    checker = Checker(snapshot, MEANINGS)
    new = {(each.service, each.index): each for each in preview.outcome.assignments()}
    for action in preview.actions:
        instance = Instance.of(new[action.service, action.index])
        if broken := checker.broken(instance):
            yield instance, broken
        checker.add(instance)


@pytest.mark.parametrize("seeds", [range(15), pytest.param(range(15, 300), marks=pytest.mark.full)])
@pytest.mark.parametrize("make", [random_cluster, networked_cluster])
def test_it_breaks_no_rule_and_is_never_worse(no_solver, make, seeds):
    improved = 0
    for seed in seeds:
        snapshot = make(random.Random(seed))
        for name, each in snapshot.hosts.items():
            snapshot.hosts[name] = replace(each, unreachable_since=None)
        result = pack(snapshot, 0.5)
        assert list(replay_with_checker(snapshot, result.preview)) == [], seed
        best, ordinary = (
            (-each.placed[1], -each.placed[0], each.waiting, each.bursting, each.hosts)
            for each in (result.best, result.ordinary)
        )
        assert best <= ordinary, seed
        improved += best < ordinary
    assert improved
