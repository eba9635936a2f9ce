"""The brake stops repairs when many hosts of a pool vanish at once."""

import pytest

from serviced_sched.model.errors import NotFound
from serviced_sched.operations.listings.rows import brake_report
from serviced_sched.operations.listings.views import Views
from tests.support.builders import host


@pytest.fixture
def five(simulate):
    sim = simulate("abcde")
    sim.apply({"name": "web", "instances": 5})
    sim.run()
    return sim


def assigned_hosts(sim):
    return "".join(sorted(assignment.host for assignment in sim.snapshot().assignments()))


def braked_hosts(sim):
    return [row["hosts"] for row in brake_report(sim.snapshot())]


def test_the_brake_holds_until_it_is_released_even_under_a_new_leader(five):
    five.cut(*"abc")
    five.run(100, tick=5)
    five.change_leader()
    five.run(100, tick=5)
    assert (assigned_hosts(five), braked_hosts(five)) == ("abcde", [list("abc")])
    assert [row["braked"] for row in Views(five.snapshot()).hosts()] == [True] * 3 + [False] * 2
    predicted = five.operator.release_brake(dry_run=True)["actions"]
    assert assigned_hosts(five) == "abcde"
    five.operator.release_brake()
    five.run(0)
    assert braked_hosts(five) == []
    assert sorted(assigned_hosts(five)) == sorted(
        ["d", "e", *(action["host"] for action in predicted)]
    )
    assert [e.message.split(":")[0] for e in five.events() if e.kind == "brake"] == [
        "on",
        "off for pool default",
    ]


def test_a_release_does_not_shorten_a_grace_period(five):
    five.cut(*"ab")
    five.run(10)
    five.operator.release_brake()
    five.run(45, tick=5)
    assert assigned_hosts(five) == "abcde"
    five.run(5)
    assert set(assigned_hosts(five)) == set("cde")


def test_a_release_does_not_cover_a_later_absence(five):
    five.cut(*"ab")
    five.run(5)
    five.operator.release_brake()
    five.heal(*"ab")
    five.run()
    five.cut(*"ab")
    five.run(100, tick=5)
    assert (assigned_hosts(five), braked_hosts(five)) == ("abcde", [list("ab")])


def test_the_last_host_to_return_gets_a_new_grace_period(five):
    five.cut(*"abc")
    five.run(100, tick=5)
    five.heal(*"ab")
    five.run(55, tick=5)
    assert (assigned_hosts(five), braked_hosts(five)) == ("abcde", [])
    five.run(5)
    assert "c" not in assigned_hosts(five)


def test_hosts_that_were_lost_earlier_or_are_cordoned_do_not_count(five):
    five.cut("a")
    five.run(60, tick=5)
    five.drain("b")
    five.run(10)
    five.cut(*"bc")
    five.run(60, tick=5)
    assert set(assigned_hosts(five)) == set("de")


@pytest.mark.parametrize(
    ("settings", "trips"),
    [({}, True), ({"brake-share": 0.5}, False), ({"brake-hosts": 3}, False)],
)
def test_the_thresholds_of_the_brake_are_settings(five, settings, trips):
    five.operator.configure(settings)
    five.cut(*"ab")
    five.run(60, tick=5)
    assert ("a" in assigned_hosts(five)) == trips


def test_each_pool_has_its_own_brake(simulate):
    sim = simulate(
        [host(name, pool=pool) for pool in ("p", "q") for name in (pool + "1", pool + "2")]
    )
    sim.run()
    sim.cut(*sim.hosts)
    sim.run()
    sim.operator.release_brake("p")
    assert braked_hosts(sim) == [["q1", "q2"]]
    with pytest.raises(NotFound, match="no host is in a pool named 'r'"):
        sim.operator.release_brake("r")


def test_a_store_outage_restarts_a_grace_period(five):
    five.cut("a")
    five.run(50, tick=5)
    five.leader_cache.liveness.interrupt()
    five.run(55, tick=5)
    assert assigned_hosts(five) == "abcde"
    five.run(5)
    assert "a" not in assigned_hosts(five)


@pytest.mark.parametrize("jump", [3600, -3600])
def test_a_clock_jump_does_not_end_a_grace_period_or_extend_it_by_the_jump(five, jump):
    five.cut("a")
    five.run(10)
    five.now, five.jumped = five.now + jump, jump
    five.run(55, tick=5)
    assert assigned_hosts(five) == "abcde"
    five.run(5)
    assert "a" not in assigned_hosts(five)
    assert five.services()["web"]["ready"] >= 4


def test_an_update_that_waits_for_vanished_hosts_is_not_rolled_back(five):
    five.behave("v2", healthy_after=5)
    policy = {"deadline": "30s", "failure_action": "rollback"}
    check = {"test": "true"}
    five.apply({"name": "web", "image": "v2", "healthcheck": check, "update_config": policy})
    five.run(1)
    five.cut(*"abc")
    five.run(200, tick=5)
    five.heal(*"abc")
    five.run(60)
    assert five.images("web") == ["v2"] * 5


def test_agents_that_restart_in_turn_only_pause_the_grace_period_of_a_dead_host(five):
    five.kill_agent("a")
    for name in "bcde":
        five.run(10, tick=5)
        five.kill_agent(name)
        five.run(5, tick=5)
        assert braked_hosts(five) == [["a", name]]
        five.start_agent(name)
    five.run(15, tick=5)
    assert "a" in assigned_hosts(five)
    five.run(5, tick=5)
    assert "a" not in assigned_hosts(five)


def test_a_long_brake_restarts_a_grace_period(five):
    five.cut("a")
    five.run(50, tick=5)
    five.cut("b")
    five.run(100, tick=5)
    five.heal("b")
    five.run(55, tick=5)
    assert assigned_hosts(five) == "abcde"
