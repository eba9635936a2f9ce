"""Tests which placements a pool that requires redundancy refuses."""

import random

import pytest
from msgspec.structs import replace

from serviced_sched.analysis.optimize import optimize
from serviced_sched.analysis.preview import preview
from serviced_sched.analysis.redundancy_check import check
from serviced_sched.model.action import Proposal, Suggestion
from serviced_sched.model.cluster import Settings
from serviced_sched.model.host import Pool
from serviced_sched.model.job import Job
from serviced_sched.operations import moves
from tests.support.builders import G, cluster, host, reasons, service, spread, where
from tests.support.losses import STUCK, ganeti, sized

BY_HOST = Pool("default", redundancy="host")


def require_redundancy(snapshot, *services):
    snapshot.pools["default"] = BY_HOST
    snapshot.services |= {each.key: replace(each, order=99) for each in services}
    return snapshot


def failed_losses(snapshot, label="host"):
    return [failure.lose for failure in check(snapshot, 0, label, 60).failures]


@pytest.mark.parametrize("strategy", ["balance", "pack"])
def test_a_pool_fills_as_far_as_one_loss_allows_and_the_reason_names_that_loss(strategy):
    after = preview(
        require_redundancy(cluster("abc"), service("web", 30, strategy=strategy)), 0
    ).outcome
    assert (len(where(after, "web")), failed_losses(after)) == (16, [])
    assert "requires redundancy, and losing" in reasons(after, "web")[16]
    assert "would then leave 1 instance stuck" in reasons(after, "web")[16]


def test_a_pool_keeps_enough_room_to_lose_a_zone():
    hosts = [host(name, labels={"zone": zone}) for name, zone in zip("abcd", "xxyz", strict=True)]
    pools = [Pool("default", redundancy="zone")]
    after = preview(cluster(hosts, [service("web", 30)], pools=pools), 0).outcome
    # There is enough room, but the brake would block the repair.
    assert failed_losses(after, "zone") == ["x"]
    after.settings = Settings(brake_share=0.6)
    assert (len(where(after, "web")), failed_losses(after, "zone")) == (16, [])
    assert "losing zone x" in reasons(after, "web")[16]


def test_a_repair_is_never_refused():
    snapshot = require_redundancy(sized({"a": 8, "b": 8}, {"a": [4], "b": [4]}))
    snapshot.hosts["a"] = replace(snapshot.hosts["a"], unreachable_since=-999)
    assert where(preview(snapshot, 0).outcome, "a0") == {0: "b"}


def test_a_pool_without_redundancy_accepts_what_makes_it_no_worse():
    snapshot = sized({"a": 32, "b": 8, "c": 8}, {"a": [10]})
    after = preview(
        require_redundancy(snapshot, service("web", 3), service("big", memory=9 * G)), 0
    ).outcome
    assert (len(where(after, "web")), where(after, "big")) == (3, {})


def test_a_pinned_instance_is_not_protected_but_uses_room():
    pinned = service("pin", 8, host="b")
    after = preview(require_redundancy(sized({"a": 8, "b": 8}, {"a": [5]}), pinned), 0).outcome
    assert spread(after, "pin") == {"b": 3}


def test_pack_finds_the_one_harmless_host_among_many_fuller_ones():
    # Each x is the only spare host of a service that runs on a y, so its room must stay free.
    hosts = [
        host(f"{kind}{n}", memory=(8 if kind == "x" else 7) * G, labels={"pair": str(n)})
        for kind in "xy"
        for n in range(40)
    ]
    services = [service(f"s{n}", memory=7 * G, requires=f"pair = {n}") for n in range(40)]
    services += [service(f"p{n}", host=f"x{n}") for n in range(40)]
    placed = {f"{name}{n}": [f"{at}{n}"] for name, at in ("sy", "px") for n in range(40)}
    snapshot = cluster([*hosts, "z"], services, placed)
    after = preview(require_redundancy(snapshot, service("new", strategy="pack")), 0).outcome
    assert where(after, "new") == {0: "z"}


def test_a_move_that_would_lose_redundancy_is_refused_unless_that_is_waived():
    snapshot = require_redundancy(sized({"a": 8, "b": 8, "c": 8}, {"a": [5], "b": [5]}))
    [blocked] = moves.plan_drain(snapshot, Job("drain", host="a"), 0).blocked
    assert "requires redundancy" in blocked.reason
    [move] = moves.plan_drain(snapshot, Job("drain", host="a", ignore_soft=True), 0).moves
    assert (move.host, len(move.waivers)) == ("c", 1)


def test_a_solvers_proposal_must_keep_redundancy():
    snapshot = require_redundancy(cluster("ab"), service("web", 4, memory=4 * G))
    assert len(where(optimize(snapshot, 0, 30).preview.outcome, "web")) == 2
    suggestions = tuple(Suggestion("default.web", n, name) for n, name in enumerate("aabb"))
    snapshot.proposals["saved"] = Proposal(suggestions, 100)
    assert len(where(preview(snapshot, 0).outcome, "web")) == 2


def test_the_guard_refuses_exactly_what_check_would_fail():
    refused = 0
    for seed in range(12):
        draw = random.Random(seed)
        hosts = [host(name, memory=draw.randint(6, 12) * G) for name in "abcd"]
        services = [service(f"s{n}", memory=draw.randint(1, 5) * G) for n in range(12)]
        after = preview(cluster(hosts, services, pools=[BY_HOST]), 0).outcome
        assert failed_losses(after) == []
        homes = {each.name: list(where(after, each.name).values()) for each in services}
        kept = [each for each in services if homes[each.name]]
        placed = {each.name: homes[each.name] for each in kept}
        for each in (each for each in services if not homes[each.name]):
            for target in hosts:
                used = sum(other.memory for other in kept if homes[other.name] == [target.name])
                if used + each.memory <= target.memory:
                    refused += 1
                    assert failed_losses(
                        cluster(hosts, [*kept, each], placed | {each.name: [target.name]})
                    )
    assert refused > 20


@pytest.mark.parametrize("name", STUCK)
def test_a_host_that_can_be_lost_can_be_drained(name):
    snapshot = ganeti(name)
    for each in (each for each in snapshot.hosts.values() if each.reachable):
        assert bool(moves.plan_drain(snapshot, Job("drain", host=each.name), 0).blocked) == (
            each.name in STUCK[name]
        )
