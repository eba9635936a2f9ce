"""Placement and every search obey named resources, and find the room that there is."""

from collections import Counter
from itertools import product
from random import Random

import pytest

from serviced_sched.analysis.after_loss import snapshot_after_loss
from serviced_sched.analysis.capacity import capacity
from serviced_sched.analysis.optimize import optimize
from serviced_sched.analysis.preview import preview
from serviced_sched.analysis.rebalance.rebalance import rebalance
from serviced_sched.analysis.redundancy_check import check
from serviced_sched.model.host import Pool
from serviced_sched.model.named_resources import MAX_AMOUNT
from serviced_sched.placement.ledger import Ledger
from tests.support.builders import G, cluster, host, reasons, service, spread, where
from tests.support.operations import explanation


def hosts(**licences):
    return [host(name, resources={"licences": n} if n else {}) for name, n in licences.items()]


def licensed(name, licences=1, instances=1, **fields):
    return service(name, instances, resources={"licences": licences}, **{"memory": 0} | fields)


def outcome(snapshot):
    return preview(snapshot, 0).outcome


def placements(snapshot):
    return [(each.service, each.host) for each in snapshot.assignments() if each.is_active]


def fits(snapshot, placed):
    """Checks (service, host) pairs with none of the scheduler's sums."""
    used = Counter()
    for key, at in placed:
        wanted = snapshot.services[key]
        for name, amount in (wanted.resources | {"memory": wanted.memory}).items():
            used[at, name] += amount
    offered = {h.name: h.resources | {"memory": h.memory} for h in snapshot.hosts.values()}
    return all(amount <= offered[at].get(name, 0) for (at, name), amount in used.items())


@pytest.mark.parametrize("oversubscribe", [False, True])
@pytest.mark.parametrize("strategy", ["balance", "pack", "least-waste", "weighted", "min-variance"])
def test_a_host_takes_as_many_instances_as_it_has_licences_for(strategy, oversubscribe):
    cad = licensed("cad", 2, 4, strategy=strategy, oversubscribe=oversubscribe)
    after = outcome(cluster(hosts(a=5, b=2, c=0), [cad]))
    assert spread(after, "cad") == {"a": 2, "b": 1}
    assert reasons(after, "cad") == {
        3: "a has 1 of its 5 licences free, not 2 (likewise 2 more hosts)"
    }


def test_the_largest_amounts_are_counted_exactly():
    services = [licensed("most", MAX_AMOUNT - 1), licensed("rest", 1, 2)]
    assert spread(outcome(cluster(hosts(a=MAX_AMOUNT), services)), "rest") == {"a": 1}


def test_explain_names_each_resource_that_a_host_lacks_and_the_nearest_fix():
    machines = [host("a", resources={"licences": 3, "bandwidth": 50}), *hosts(b=0, c=1)]
    cad = service("cad", resources={"bandwidth": 100, "licences": 2})
    report = explanation(outcome(cluster(machines, [cad])), "cad", 0)
    text = str(report)
    assert "a has 50 bandwidth, not 100" in text
    assert "b has no bandwidth and has no licences" in text
    assert "c has no bandwidth and has 1 licences, not 2" in text
    assert report["fix"] == "fits on a with 50 bandwidth instead of 100"


def test_the_counts_survive_a_change_of_hosts_and_of_the_service():
    ledger = Ledger(cluster(hosts(b=3, c=2), [licensed("cad", 1, 3)], {"cad": "bbc"}))
    ledger.add_host(*hosts(a=7))
    assert ledger.named_resources.free("licences").tolist() == [7, 1, 1]
    ledger.resize_host(*hosts(b=0))
    ledger.set_service("default.cad", licensed("cad", 2, 3))
    assert ledger.named_resources.free("licences").tolist() == [7, -4, 0]


def test_a_gang_gets_all_of_its_licences_or_none():
    assert where(outcome(cluster(hosts(a=2, b=1), [licensed("g", 1, 4, gang=True)])), "g") == {}


def test_a_standby_holds_its_licence():
    services = [licensed("db", standby=True), licensed("cad")]
    after = outcome(cluster(hosts(a=1, b=0, c=1), services, {"db": "a"}))
    assert [each.host for each in after.assignments() if each.goal == "standby"] == ["c"]
    assert where(after, "cad") == {}
    assert "holds 1 for standbys" in str(explanation(after, "cad", 0))
    assert where(outcome(snapshot_after_loss(after, ["a"], 0)), "db") == {0: "c"}


def test_standbys_of_different_hosts_share_a_licence():
    db = licensed("db", 1, 2, standby=True)
    snapshot = cluster(hosts(a=1, b=1, c=1, d=1), [db], {"db": "ab"})
    assert [each.host for each in outcome(snapshot).assignments() if each.goal == "standby"] == [
        "c",
        "c",
    ]


def test_a_standby_leaves_a_host_that_has_lost_its_licence():
    after = outcome(cluster(hosts(a=1, b=1, c=1), [licensed("db", standby=True)], {"db": "a"}))
    (after.hosts["b"],) = hosts(b=0)
    assert [each.host for each in outcome(after).assignments() if each.goal == "standby"] == ["c"]


def test_preemption_stops_only_the_holder_of_the_licence():
    services = [service("idle"), licensed("low", memory=2 * G), licensed("high", priority=5)]
    placed, pools = {"idle": "a", "low": "a"}, [Pool("default", preempt=True)]
    after = outcome(cluster(hosts(a=1), services, placed, pools))
    assert [where(after, name) for name in ("idle", "low", "high")] == [{0: "a"}, {}, {0: "a"}]


def test_preemption_finds_the_one_host_with_licences_among_many():
    plain = [f"h{n:03}" for n in range(600)]
    services = [service("web", len(plain)), licensed("low"), licensed("high", priority=5)]
    placed, pools = {"web": plain, "low": "z"}, [Pool("default", preempt=True)]
    after = outcome(cluster([*plain, *hosts(z=1)], services, placed, pools))
    assert where(after, "high") == {0: "z"}


def test_making_room_moves_only_the_holders_among_many_instances():
    others = [service(f"other{n:02}", memory=n + 1) for n in range(50)]
    holders = [licensed(f"small{n}", memory=G) for n in range(4)]
    placed = {each.name: "a" for each in (*others, *holders)}
    services, pools = [*others, *holders, licensed("large", 4)], [Pool("default", make_room=True)]
    after = outcome(cluster(hosts(a=4, b=2, c=2), services, placed, pools))
    assert where(after, "large") == {0: "a"}
    assert Counter(at for _, at in placements(after)) == {"a": 51, "b": 2, "c": 2}


def test_capacity_counts_licences_with_and_without_redundancy():
    snapshot = cluster(hosts(a=4, b=3, c=0), [cad := licensed("cad")], {"cad": "a"})
    found = capacity(snapshot, 0, cad, "host")
    assert (found.fit, found.redundant, found.limits) == (6, 2, [("resources", 3)])


def test_required_redundancy_keeps_licences_spare():
    pools = [Pool("default", redundancy="host")]
    after = outcome(cluster(hosts(a=2, b=2, c=0), [licensed("cad", 1, 4)], pools=pools))
    assert len(where(after, "cad")) == 2
    assert "requires redundancy" in reasons(after, "cad")[2]


def test_check_proves_from_the_totals_that_many_services_are_stuck():
    services = [licensed(f"s{n}") for n in range(25)]
    machines = hosts(a=25, **{f"h{n}": 2 for n in range(12)})
    snapshot = cluster(machines, services, {each.name: "a" for each in services})
    (failure,) = check(snapshot, 0, "host", 0).failures
    assert (failure.lose, failure.verdict, failure.unplaced) == ("a", "stuck", 1)


def random_cluster(seed):
    draw = Random(seed)

    def amounts(low, high):
        return {name: draw.randint(low, high) for name in ("x", "y") if draw.random() < 0.8}

    machines = [host(name, resources=amounts(3, 7)) for name in "abc"]
    services = [
        service(f"s{n}", memory=draw.randint(0, 3) * G, resources=amounts(1, 3)) for n in range(6)
    ]
    return cluster(machines, services)


def all_fit(snapshot, staying, keys, names):
    choices = product(names, repeat=len(keys))
    return any(fits(snapshot, [*staying, *zip(keys, at, strict=True)]) for at in choices)


def test_check_agrees_with_trying_every_placement():
    stuck = 0
    for seed in range(20):
        snapshot = outcome(random_cluster(seed))
        placed = placements(snapshot)
        assert fits(snapshot, placed), seed
        snapshot.services = {key: snapshot.services[key] for key, _ in placed}
        expected = {
            lost: "stuck"
            for lost in "abc"
            if not all_fit(
                snapshot,
                [each for each in placed if each[1] != lost],
                [key for key, at in placed if at == lost],
                set("abc") - {lost},
            )
        }
        found = {each.lose: each.verdict for each in check(snapshot, 0, "host", 10).failures}
        assert found == expected, seed
        stuck += len(found)
    assert 10 < stuck < 55


def test_the_solver_places_as_many_as_trying_every_placement():
    gains = 0
    for seed in range(6):
        snapshot = random_cluster(seed)
        choices = (zip(snapshot.services, at, strict=True) for at in product("abc-", repeat=6))
        options = ([each for each in choice if each[1] != "-"] for choice in choices)
        most = next(len(o) for o in sorted(options, key=len, reverse=True) if fits(snapshot, o))
        placed = placements(optimize(snapshot, 0, 10).preview.outcome)
        assert (fits(snapshot, placed), len(placed)) == (True, most), seed
        gains += most > len(placements(outcome(snapshot)))
    assert gains


def test_the_fewest_hosts_are_as_many_as_the_licences_need():
    services = [licensed(f"s{n}", size) for n, size in enumerate([2, 2, 3, 3, 4, 4])]
    snapshot = cluster(hosts(a=9, b=9, c=9, d=9), services)
    placed = placements(optimize(snapshot, 0, 10, "fewest-hosts").preview.outcome)
    assert (fits(snapshot, placed), len(placed), len({at for _, at in placed})) == (True, 6, 2)


def after_rebalance(snapshot, **options):
    moves = rebalance(snapshot, 0, **options).moves
    return Counter((where(snapshot, "cad") | {move.index: move.target for move in moves}).values())


def test_rebalancing_evens_out_the_load_only_as_far_as_the_licences_go():
    snapshot = cluster(hosts(a=6, b=1, c=0), [licensed("cad", 1, 6, memory=G)], {"cad": "a" * 6})
    assert after_rebalance(snapshot) == {"a": 5, "b": 1}


def test_rebalancing_relieves_a_host_that_has_too_few_licences():
    snapshot = cluster(hosts(a=1, b=0, c=2), [licensed("cad", 1, 3)], {"cad": "aaa"})
    assert after_rebalance(snapshot) == {"a": 1, "c": 2}


def test_consolidation_keeps_the_hosts_that_the_licences_need():
    snapshot = cluster(
        hosts(a=2, b=2, c=2, d=2), [licensed("cad", 1, 4, memory=G)], {"cad": "abcd"}
    )
    assert list(after_rebalance(snapshot, consolidate=True).values()) == [2, 2]
