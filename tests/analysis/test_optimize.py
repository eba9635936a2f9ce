import time

import pytest

from serviced_sched.analysis.optimize import optimize
from serviced_sched.model.devices import Device, DeviceRequest, claimed_devices
from serviced_sched.model.host import Pool
from serviced_sched.model.service import Affinity, Spread
from serviced_sched.model.storage import Datastore
from serviced_sched.model.task import Port, Task, Volume
from tests.support.builders import G, cluster, host, service, spread


def fragmented_cluster(pools=(), **big):
    """Builds a cluster where `balance` puts a small instance on each host, so `big` cannot fit."""
    services = [service("small", 2, memory=3 * G), service("big", memory=6 * G, **big)]
    return cluster("ab", services, pools=pools)


def solve(snapshot, aim="strategies"):
    return optimize(snapshot, 0, 20, aim)


def counts(result):
    return result.ordinary.placed.total(), result.best.placed.total(), result.status


def test_it_places_an_instance_that_the_ordinary_plan_leaves_pending():
    result = solve(fragmented_cluster())
    assert counts(result) == (2, 3, "optimal")
    assert list(spread(result.preview.outcome, "small").values()) == [2]


def gpus(number):
    return tuple(Device(f"gpu{n}", "gpu") for n in range(number))


def gpu(name, count=1, share=1000):
    return Task(image=name, devices=(DeviceRequest("gpu", count, share),))


def disk(name, size):
    return Task(image=name, volumes=(Volume("volume", "data", "/data", size=size * G),))


def port(name):
    return Task(image=name, ports=(Port(80, 80),))


ZONES = [host("a", labels={"zone": "x"}), host("b", labels={"zone": "y"})]
LIMITED_BY = {
    "cpu": cluster("ab", [service("s", 2, cpu=3000), service("t", cpu=6000)]),
    "ceiling": cluster(
        "ab",
        [service("s"), service("t", host="a")],
        pools=[Pool("default", max_instances_per_host=1)],
    ),
    "port": cluster("ab", [service("s", task=port("s")), service("t", 1, port("t"), host="a")]),
    "whole GPUs": cluster(
        [host(name, devices=gpus(2)) for name in "ab"],
        [service("s", 2, gpu("s")), service("t", 1, gpu("t", 2))],
    ),
    "shares": cluster(
        [host("a", devices=gpus(2))],
        [service("s", 2, gpu("s", share=400)), service("t", 2, gpu("t", share=600))],
    ),
    "anti-affinity": cluster(
        ZONES, [service("s", 2), service("t", anti_affinity=(Affinity("s", per="zone"),))]
    ),
    "affinity": cluster(
        "ab",
        [
            service("s", 2, memory=3 * G),
            service("t", memory=3 * G),
            service("u", memory=3 * G, affinity=(Affinity("t"),)),
        ],
    ),
    "spread": cluster(
        ZONES,
        [
            service("s", 2, memory=4 * G, strategy="pack"),
            service("t", 4, spread=(Spread("zone", 1),)),
        ],
    ),
    "max_per_host": cluster(
        "ab", [service("s", 2, memory=4 * G, strategy="pack"), service("t", 2, max_per_host=1)]
    ),
    "require-separate": cluster(
        "ab",
        [
            service("s", 2, memory=4 * G, strategy="pack"),
            service("t", 2, strategy="require-separate"),
        ],
    ),
    "gang": cluster(
        "abc", [service("s", 2, memory=3 * G), service("t", 2, memory=6 * G, gang=True)]
    ),
    "datastore": cluster("ab", [service("s", 2, disk("s", 3)), service("t", 1, disk("t", 6))]),
    "dispatch limits": fragmented_cluster([Pool("default", placed_per_cycle=1)]),
}
LIMITED_BY["datastore"].datastores["ssd"] = Datastore("ssd", "/ssd", 8 * G)


def test_a_per_host_instance_is_not_dropped_for_two_smaller_ones():
    services = [service("web", 4, memory=2 * G), service("shipper", "per-host", memory=4 * G)]
    outcome = solve(cluster("a", services)).preview.outcome
    assert sorted(assignment.service for assignment in outcome.assignments()) == [
        "default.shipper",
        "default.web",
        "default.web",
    ]


def test_others_are_arranged_around_a_per_host_service():
    small, large = service("s", 2, memory=3 * G), service("u", memory=6 * G)
    result = solve(cluster("ab", [small, large, service("t", "per-host")]))
    assert result.ordinary.placed.total() < result.wanted.total() == result.best.placed.total()


@pytest.mark.parametrize("rule", LIMITED_BY)
def test_each_rule_is_formulated(rule):
    result = solve(LIMITED_BY[rule])
    assert result.ordinary.placed.total() < result.wanted.total() == result.best.placed.total()
    assert (result.status, result.gap, result.notes) == ("optimal", 0, [])


def test_the_chosen_gpus_are_the_ones_claimed():
    assignments = solve(LIMITED_BY["shares"]).preview.outcome.assignments()
    claimed = sorted(
        pair for assignment in assignments for pair in claimed_devices(assignment.claims).items()
    )
    assert claimed == [("gpu0", 400), ("gpu0", 600), ("gpu1", 400), ("gpu1", 600)]


@pytest.mark.parametrize(("priority", "placed"), [(0, {0: 4}), (1, {1: 1, 0: 0})])
def test_no_number_of_instances_outweighs_a_higher_priority(priority, placed):
    services = [service("big", memory=8 * G, priority=priority), service("s", 4, memory=2 * G)]
    result = solve(cluster("a", services))
    assert (dict(result.best.placed), result.bounds, result.gap) == (placed, placed, 0)


@pytest.mark.parametrize(("spare", "placed"), [(0, 2), (-1, 1)])
def test_memory_is_exact_to_the_byte(spare, placed):
    services = [service("s", memory=500 * G + 1), service("t", memory=300 * G + 6)]
    result = solve(cluster([host("a", memory=800 * G + 7 + spare)], services))
    assert (result.best.placed[0], result.bounds[0]) == (placed, placed)


def test_it_can_aim_for_the_fewest_hosts():
    services = [service("s", 3, memory=3 * G), service("t", 3, memory=5 * G)]
    result = solve(cluster("abcdef", services), "fewest-hosts")
    assert (result.ordinary.hosts, result.best.hosts, result.hosts_bound) == (6, 3, 3)


def test_burst_hosts_come_last():
    services = [service("s", 2, memory=3 * G), service("t", memory=6 * G, burst=True)]
    result = solve(cluster(["a", "b", host("c", burst=True)], services))
    assert (result.ordinary.bursting, result.best.bursting, result.best.placed[0]) == (1, 0, 3)


def test_preferences_decide_among_plans_that_place_as_many():
    services = [service("s", 2, memory=2 * G), service("t", memory=4 * G)]
    outcome = solve(cluster("ab", services)).preview.outcome
    assert list(spread(outcome, "s").values()) == [2]  # 4G on each host


@pytest.mark.parametrize(
    "preference", [{"strategy": "prefer-separate"}, {"spread": (Spread("zone"),)}], ids=str
)
def test_preferences_come_before_packing(preference):
    services = [service("s", 2, memory=4 * G, strategy="pack"), service("t", 2, **preference)]
    assert spread(solve(cluster(ZONES, services)).preview.outcome, "t") == {"a": 1, "b": 1}


def test_the_ordinary_plan_is_kept_when_nothing_beats_it():
    result = solve(cluster("abc", [service("s", 3), service("t", 3, strategy="rank")]))
    assert (result.suggestions, result.status) == ((), "optimal")


@pytest.mark.parametrize("fields", [{"oversubscribe": True}, {"requires": "instances < 5"}])
def test_a_service_that_cannot_be_formulated_keeps_its_hosts_and_prevents_a_proof(fields):
    services = [service("small", 2, memory=3 * G, **fields), service("big", memory=6 * G)]
    result = solve(cluster("ab", services))
    assert counts(result) == (2, 2, "restricted")
    assert result.bounds == {0: 3}
    assert "default.small is as in the ordinary plan" in result.notes[0]


def test_a_later_start_level_is_left_to_the_ordinary_plan():
    result = solve(cluster("ab", [service("db", start_level=1), service("web", start_level=2)]))
    assert counts(result) == (2, 2, "optimal")
    assert "1 instance that cannot start yet" in result.notes[0]


def test_a_problem_too_large_for_the_time_limit_gets_the_ordinary_plan():
    snapshot = cluster([host(f"h{n}") for n in range(200)], [service(f"s{n}") for n in range(50)])
    began = time.monotonic()
    result = optimize(snapshot, 0, 0.2)
    assert counts(result) == (50, 50, "too-large")
    assert time.monotonic() - began < 5
