"""The conditions of `depends_on`, and the order in which an app comes back after a reboot."""

from math import inf
from pathlib import Path

import pytest

from serviced_sched.agent.worker.start_order import REMOTE_WAIT
from serviced_sched.formats.load import load_definitions
from tests.support.fake_runtime import Behaviour

FAULTS = Path(__file__).parents[2] / "data/faults"
DB = {"name": "db", "host": "a", "healthcheck": {"test": "check"}}
MIGRATE = {"name": "migrate", "host": "a", "one_shot": True, "depends_on": ["db"]}
WEB = {"name": "web", "host": "a", "depends_on": ["db", "migrate"]}


def deploy(sim, **web):
    sim.behave("db", healthy_after=10)
    sim.behave("migrate", exits_after=5, exit_code=0)
    sim.apply(WEB | web, MIGRATE, DB)
    sim.run(25)
    assert all(row["settled"] for row in sim.services().values())


def reboot(sim, *hosts):
    for name in hosts:
        sim.kill_agent(name)
        sim.runtimes[name].shut_down()


def seconds_between_starts(sim, first, second):
    return sim.starts(second)[-1] - sim.starts(first)[-1]


def test_service_started_does_not_wait_for_health(sim):
    sim.behave("box:1", healthy_after=inf)
    sim.operator.apply(load_definitions([FAULTS / "started-waits-for-health.yaml"])[0], False)
    sim.run(3)
    assert [(row["service"], row["state"], row["health"]) for row in sim.ps()] == [
        ("db", "running", "starting"),
        ("setup", "running", None),
    ]


def test_each_dependency_has_its_own_condition(sim):
    sim.behave("db", healthy_after=10)
    sim.behave("cache", healthy_after=inf, pullable=False)
    needs = {"db": None, "cache": {"condition": "service_started"}}
    sim.apply(DB, DB | {"name": "cache"}, {"name": "web", "depends_on": needs})
    sim.run(5)
    assert sim.ps("web")[0]["reason"] == "waiting for db to be healthy"
    sim.run(7)
    assert sim.ps("web")[0]["reason"] == "waiting for cache to start"
    sim.behave("cache", healthy_after=inf)
    sim.run(10)
    assert sim.starts("web")


@pytest.mark.parametrize("how", ["apply", "restart"])
def test_restart_true_restarts_a_dependent_after_its_dependency(sim, how):
    web = {"name": "web", "depends_on": {"db": {"restart": True}}}
    other = {"name": "other", "depends_on": ["db"]}
    sim.behaviours["db"] = sim.behaviours["db2"] = Behaviour(healthy_after=2)
    sim.apply(DB, web, other)
    sim.run(5)
    sim.apply(DB, web, other)
    sim.run(5)
    if how == "apply":
        sim.apply(DB | {"image": "db2"}, web, other)
    else:
        sim.operator.command("restart", ["db"])
    sim.run(30)
    assert [len(sim.starts(name)) for name in ("db", "web", "other")] == [2, 2, 1]
    assert seconds_between_starts(sim, "db", "web") >= 2


def test_after_everything_was_stopped_the_app_starts_in_order(sim):
    deploy(sim)
    sim.workers["a"][1].stop_all()
    sim.start_agent("a")
    sim.run(5)
    assert sim.ps("web")[0]["reason"] == "waiting for db to be healthy"
    sim.run(20)
    assert 10 <= seconds_between_starts(sim, "db", "migrate") < 15
    assert 5 <= seconds_between_starts(sim, "migrate", "web") < 10


def test_a_rebooted_host_keeps_the_order_without_a_leader(sim):
    deploy(sim)
    reboot(sim, "a")
    sim.leader.step = lambda _: None
    sim.start_agent("a")
    sim.run(20)
    assert 10 <= seconds_between_starts(sim, "db", "web") < 15
    assert len(sim.starts("migrate")) == 1


def test_a_rebooted_host_keeps_its_start_levels(sim):
    sim.apply(*({"name": f"s{n}", "host": "a", "start_level": n} for n in range(3)))
    sim.run(5)
    reboot(sim, "a")
    sim.start_agent("a")
    sim.run(10)
    assert [ref.service for _, ref in sim.runtimes["a"].starts[3:]] == [
        f"default.s{n}" for n in (1, 2, 0)
    ]


def test_the_order_holds_across_hosts(sim):
    deploy(sim, host="b")
    reboot(sim, "a", "b")
    sim.start_agent("b")
    sim.run(10)
    assert sim.ps("web")[0]["reason"] == "waiting for db, which is not on this host"
    sim.start_agent("a")
    sim.run(20)
    assert 10 <= seconds_between_starts(sim, "db", "web") < 15


@pytest.mark.parametrize(("has_leader", "wait"), [(True, 4), (False, REMOTE_WAIT + 4)])
def test_a_dependency_that_stayed_up_on_another_host_delays_a_start_for_a_limited_time(
    sim, has_leader, wait
):
    deploy(sim, host="b")
    reboot(sim, "b")
    if not has_leader:
        sim.leader.step = lambda _: None
    sim.start_agent("b")
    sim.run(wait)
    assert len(sim.starts("web")) == 2


def test_a_crash_is_restarted_whatever_its_dependencies_do(sim):
    deploy(sim)
    sim.behave("db", exits_after=0.1, exit_code=1)
    sim.behave("web", exits_after=3, exit_code=1)
    sim.run(5)
    assert len(sim.starts("web")) > 1
