import time

import pytest

from serviced_sched.analysis.optimize import optimize
from serviced_sched.analysis.preview import preview
from serviced_sched.model.action import Proposal, Suggestion
from serviced_sched.model.devices import Device, DeviceRequest, claimed_devices
from serviced_sched.model.host import Pool
from serviced_sched.model.service import Affinity, Spread
from serviced_sched.model.storage import Datastore
from serviced_sched.model.task import Port, Task, Volume
from serviced_sched.planning.planner import Planner, plan
from tests.support.builders import G, cluster, host, service, spread, where


def stranding(pools=(), **big):
    """Balancing puts a small instance on each host, and then the big one fits on neither."""
    services = [service("small", 2, memory=3 * G), service("big", memory=6 * G, **big)]
    return cluster("ab", services, pools=pools)


def solved(snapshot, aim="strategies"):
    return optimize(snapshot, 0, 20, aim)


def counts(result):
    return result.ordinary.placed.total(), result.best.placed.total(), result.status


def test_it_fits_what_the_ordinary_plan_strands():
    result = solved(stranding())
    assert counts(result) == (2, 3, "optimal")
    assert list(spread(result.preview.outcome, "small").values()) == [2]


def cards(number):
    return tuple(Device(f"gpu{n}", "gpu") for n in range(number))


def gpu(name, count=1, share=1000):
    return Task(image=name, devices=(DeviceRequest("gpu", count, share),))


def disk(name, size):
    return Task(image=name, volumes=(Volume("volume", "data", "/data", size=size * G),))


def port(name):
    return Task(image=name, ports=(Port(80, 80),))


ZONES = [host("a", labels={"zone": "x"}), host("b", labels={"zone": "y"})]
STRANDED_BY = {
    "cpu": cluster("ab", [service("s", 2, cpu=3000), service("t", cpu=6000)]),
    "ceiling": cluster(
        "ab",
        [service("s"), service("t", host="a")],
        pools=[Pool("default", max_instances_per_host=1)],
    ),
    "port": cluster("ab", [service("s", task=port("s")), service("t", 1, port("t"), host="a")]),
    "whole cards": cluster(
        [host(name, devices=cards(2)) for name in "ab"],
        [service("s", 2, gpu("s")), service("t", 1, gpu("t", 2))],
    ),
    "shares": cluster(
        [host("a", devices=cards(2))],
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
    "dispatch limits": stranding([Pool("default", placed_per_cycle=1)]),
}
STRANDED_BY["datastore"].datastores["ssd"] = Datastore("ssd", "/ssd", 8 * G)


def test_a_per_host_instance_is_not_given_up_for_two_smaller_ones():
    services = [service("web", 4, memory=2 * G), service("shipper", "per-host", memory=4 * G)]
    outcome = solved(cluster("a", services)).preview.outcome
    assert sorted(assignment.service for assignment in outcome.assignments()) == [
        "default.shipper",
        "default.web",
        "default.web",
    ]


def test_others_are_arranged_around_a_per_host_service():
    small, large = service("s", 2, memory=3 * G), service("u", memory=6 * G)
    result = solved(cluster("ab", [small, large, service("t", "per-host")]))
    assert result.ordinary.placed.total() < result.wanted.total() == result.best.placed.total()


@pytest.mark.parametrize("rule", STRANDED_BY)
def test_each_rule_is_formulated(rule):
    result = solved(STRANDED_BY[rule])
    assert result.ordinary.placed.total() < result.wanted.total() == result.best.placed.total()
    assert (result.status, result.gap, result.notes) == ("optimal", 0, [])


def test_the_chosen_cards_are_the_ones_claimed():
    assignments = solved(STRANDED_BY["shares"]).preview.outcome.assignments()
    claimed = sorted(
        pair for assignment in assignments for pair in claimed_devices(assignment.claims).items()
    )
    assert claimed == [("gpu0", 400), ("gpu0", 600), ("gpu1", 400), ("gpu1", 600)]


@pytest.mark.parametrize(("priority", "placed"), [(0, {0: 4}), (1, {1: 1, 0: 0})])
def test_no_number_of_instances_outweighs_a_higher_priority(priority, placed):
    services = [service("big", memory=8 * G, priority=priority), service("s", 4, memory=2 * G)]
    result = solved(cluster("a", services))
    assert (dict(result.best.placed), result.bounds, result.gap) == (placed, placed, 0)


@pytest.mark.parametrize(("spare", "placed"), [(0, 2), (-1, 1)])
def test_one_byte_decides(spare, placed):
    services = [service("s", memory=500 * G + 1), service("t", memory=300 * G + 6)]
    result = solved(cluster([host("a", memory=800 * G + 7 + spare)], services))
    assert (result.best.placed[0], result.bounds[0]) == (placed, placed)


def test_the_fewest_hosts():
    services = [service("s", 3, memory=3 * G), service("t", 3, memory=5 * G)]
    result = solved(cluster("abcdef", services), "fewest-hosts")
    assert (result.ordinary.hosts, result.best.hosts, result.hosts_bound) == (6, 3, 3)


def test_burst_hosts_come_last():
    services = [service("s", 2, memory=3 * G), service("t", memory=6 * G, burst=True)]
    result = solved(cluster(["a", "b", host("c", burst=True)], services))
    assert (result.ordinary.bursting, result.best.bursting, result.best.placed[0]) == (1, 0, 3)


def test_preferences_decide_among_plans_that_place_as_many():
    services = [service("s", 2, memory=2 * G), service("t", memory=4 * G)]
    outcome = solved(cluster("ab", services)).preview.outcome
    assert list(spread(outcome, "s").values()) == [2]  # 4G on each host


@pytest.mark.parametrize(
    "wish", [{"strategy": "prefer-separate"}, {"spread": (Spread("zone"),)}], ids=str
)
def test_soft_wishes_outrank_packing(wish):
    services = [service("s", 2, memory=4 * G, strategy="pack"), service("t", 2, **wish)]
    assert spread(solved(cluster(ZONES, services)).preview.outcome, "t") == {"a": 1, "b": 1}


def test_the_ordinary_plan_stands_when_nothing_beats_it():
    result = solved(cluster("abc", [service("s", 3), service("t", 3, strategy="rank")]))
    assert (result.suggestions, result.status) == ((), "optimal")


@pytest.mark.parametrize("fields", [{"oversubscribe": True}, {"requires": "instances < 5"}])
def test_what_cannot_be_formulated_is_kept_and_voids_the_proof(fields):
    services = [service("small", 2, memory=3 * G, **fields), service("big", memory=6 * G)]
    result = solved(cluster("ab", services))
    assert counts(result) == (2, 2, "restricted")
    assert result.bounds == {0: 3}
    assert "default.small is as in the ordinary plan" in result.notes[0]


def test_a_later_level_is_left_to_the_ordinary_plan():
    result = solved(cluster("ab", [service("db", start_level=1), service("web", start_level=2)]))
    assert counts(result) == (2, 2, "optimal")
    assert "1 instance not yet due" in result.notes[0]


def test_a_model_too_large_for_the_limit_yields_the_ordinary_plan():
    snapshot = cluster([host(f"h{n}") for n in range(200)], [service(f"s{n}") for n in range(50)])
    began = time.monotonic()
    result = optimize(snapshot, 0, 0.2)
    assert counts(result) == (50, 50, "too-large")
    assert time.monotonic() - began < 5


def propose(snapshot, *placements, expires=60):
    suggestions = (Suggestion(f"default.{name}", *rest) for name, *rest in placements)
    snapshot.proposals["p"] = Proposal(tuple(suggestions), expires)
    return snapshot


GOOD = ("small", 0, "b"), ("small", 1, "b"), ("big", 0, "a")


def test_a_proposal_is_adopted_once():
    step = plan(propose(stranding(), *GOOD), 0)
    assert sorted(action.host for action in step.actions) == ["a", "b", "b"]
    assert step.used_proposals == ("p",)


@pytest.mark.parametrize(
    ("placements", "expires"),
    [
        (GOOD, -1),
        ([("gone", 0, "a"), ("small", 7, "a"), ("small", 0, "gone")], 60),
        ([("small", 0, "b", ("device:gpu0=1000",))], 60),
    ],
)
def test_a_stale_proposal_changes_nothing(placements, expires):
    step = plan(propose(stranding(), *placements, expires=expires), 0)
    assert (step.actions, step.used_proposals) == (plan(stranding(), 0).actions, ("p",))


def test_a_suggestion_that_no_longer_fits_is_placed_in_the_ordinary_way():
    snapshot = cluster("ab", [service("old", memory=8 * G), service("new")], {"old": "b"})
    assert where(preview(propose(snapshot, ("new", 0, "b")), 0).outcome, "new") == {0: "a"}


def test_a_proposal_takes_no_room_from_a_higher_priority_that_came_later():
    services = [service("low", memory=6 * G), service("high", memory=6 * G, priority=1)]
    step = plan(propose(cluster("a", services), ("low", 0, "a")), 0)
    assert [action.service for action in step.actions] == ["default.high"]


def test_part_of_a_gang_is_not_adopted():
    snapshot = cluster("ab", [service("s", 3, memory=5 * G, gang=True)])
    assert plan(propose(snapshot, ("s", 0, "a"), ("s", 1, "b"), ("s", 2, "b")), 0).actions == []


def test_adoption_keeps_to_dispatch_limits():
    planner = Planner(propose(stranding([Pool("default", placed_per_cycle=2)]), *GOOD))
    steps = [planner.step(0), planner.step(0)]
    assert [(len(s.actions), s.has_more_work, s.used_proposals) for s in steps] == [
        (2, True, ()),
        (1, False, ("p",)),
    ]
