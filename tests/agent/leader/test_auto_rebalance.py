"""The leader's automatic rebalancing."""

from collections import Counter

import pytest

from serviced_sched.agent.leader import background
from tests.support.simulation import Hang

SETTLE = 40
WEB = {"name": "web", "instances": 6, "strategy": "prefer-separate"}
WEB |= {"update_config": {"monitor": 4}}


def instances_per_host(sim):
    return Counter(host for _, host in sim.placed("web"))


def rebalances(sim):
    return [job for job in sim.snapshot().jobs.values() if job.kind == "rebalance"]


def switch_on(sim, **settings):
    sim.operator.configure({"auto-rebalance": "yes", "rebalance-settle": SETTLE} | settings)


def lose_and_regain_c(sim):
    sim.apply(WEB, pools=[{"name": "default", "grace": 5}])
    sim.run(10)
    sim.kill_agent("c")
    sim.run(15)
    sim.start_agent("c")
    sim.run(3)
    assert instances_per_host(sim) == {"a": 3, "b": 3}


@pytest.fixture
def searches(monkeypatch):
    made, search = [], background._search
    monkeypatch.setattr(background, "_search", lambda *given: made.append(1) or search(*given))
    return made


@pytest.mark.parametrize("new_leader", [False, True])
def test_a_host_that_has_returned_and_settled_gets_its_share_one_move_at_a_time(sim, new_leader):
    switch_on(sim)
    lose_and_regain_c(sim)
    starts, counts = len(sim.starts("web")), set()
    sim.invariants.append(lambda: counts.add(len(sim.containers("web"))))
    sim.run(SETTLE - 5)
    assert not rebalances(sim)
    for _ in range(20):
        if not instances_per_host(sim)["c"]:
            sim.run(1)
    assert instances_per_host(sim) == {"a": 3, "b": 3, "c": 1}
    if new_leader:
        sim.change_leader()
    sim.run(2 * SETTLE, tick=2)
    assert instances_per_host(sim) == {"a": 2, "b": 2, "c": 2}
    assert len(sim.starts("web")) == starts + 2
    assert counts == {6, 7}
    [job] = rebalances(sim)
    assert sim.snapshot().status(job).state == "done"


def test_nothing_is_moved_to_a_host_that_keeps_disconnecting(sim):
    switch_on(sim)
    lose_and_regain_c(sim)
    for _ in range(5):
        sim.run(SETTLE - 10, tick=5)
        sim.kill_agent("c")
        sim.run(1)
        sim.start_agent("c")
    assert not rebalances(sim)


def test_automatic_rebalancing_is_off_by_default(sim):
    lose_and_regain_c(sim)
    sim.run(900, tick=30)
    assert not rebalances(sim)


def test_a_new_leader_lets_every_host_settle_again(sim):
    switch_on(sim)
    lose_and_regain_c(sim)
    sim.run(SETTLE - 10, tick=5)
    sim.change_leader()
    sim.run(SETTLE - 10, tick=5)
    assert not rebalances(sim)
    sim.run(30, tick=5)
    assert rebalances(sim)


@pytest.mark.parametrize(
    ("hosts", "entry"), [("ab", {"memory": "6G"}), ("abc", {"instances": 12})], ids=["lone", "even"]
)
def test_a_balanced_cluster_is_searched_once_and_left_alone(simulate, searches, hosts, entry):
    sim = simulate(hosts)
    switch_on(sim, **{"rebalance-gain": 0})
    sim.apply({"name": "web"} | entry)
    sim.run(1000, tick=10)
    assert len(sim.starts("web")) == entry.get("instances", 1)
    assert len(searches) == 1
    assert all(sim.operator.rebalance()["job"] is None for _ in range(100))


def test_a_small_gain_is_not_worth_moving_for(sim):
    switch_on(sim, **{"rebalance-gain": 1000})
    lose_and_regain_c(sim)
    sim.run(2 * SETTLE, tick=5)
    assert not rebalances(sim)
    switch_on(sim, **{"rebalance-gain": 1, "rebalance-moves": 1})
    sim.run(2 * SETTLE, tick=2)
    assert [len(job.moves) for job in rebalances(sim)] == [1, 1]


def test_a_cancelled_rebalance_is_not_started_again_at_once(sim):
    lose_and_regain_c(sim)
    sim.run(SETTLE, tick=5)
    switch_on(sim)
    sim.run(1)
    [job] = rebalances(sim)
    sim.operator.cancel(job.id)
    sim.run(50, tick=5)
    assert len(rebalances(sim)) == 1
    sim.run(40, tick=2)
    assert instances_per_host(sim) == {"a": 2, "b": 2, "c": 2}


@pytest.mark.parametrize("error", [Hang, ValueError])
def test_a_search_that_hangs_or_fails_delays_no_placement(sim, monkeypatch, error):
    def search(*_):
        raise error

    monkeypatch.setattr(background, "_search", search)
    switch_on(sim)
    sim.run(2 * SETTLE, tick=10)
    sim.apply(WEB)
    sim.run()
    assert instances_per_host(sim) == {"a": 2, "b": 2, "c": 2}


def test_a_second_request_waits_and_then_finds_nothing_to_do(sim):
    lose_and_regain_c(sim)
    report = sim.operator.rebalance()
    assert [move["to"] for move in report["moves"]] == ["c", "c"]
    second = sim.operator.rebalance()
    assert (second["moves"], len(second["warnings"])) == ([], 2)
    sim.run(20)
    assert [sim.job(each["job"])["done"] for each in (report, second)] == [2, 0]
    assert sim.jobs() == [("rebalance", "done")] * 2
    assert sim.operator.rebalance()["moves"] == []
