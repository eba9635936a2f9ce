"""Grants and quotas under the real leader and workers."""

import pytest

from serviced_sched.analysis.preview import preview
from serviced_sched.model.access import Grant, Quota
from serviced_sched.model.errors import Blocked
from serviced_sched.model.host import Pool
from tests.support.builders import cluster, host, reasons, service, where
from tests.support.operations import grants_report


def grant(sim, app="default", **parts):
    return sim.operator.set_grant(app, parts)


def count_running(sim, name="web"):
    return len(sim.containers(name))


def test_a_grant_takes_effect_at_once_and_withdrawing_it_stops_nothing(sim):
    grant(sim, "*", hosts=[])
    answer = sim.apply({"name": "web", "instances": 2})
    sim.run()
    assert "not authorised to use any host" in answer["warnings"][0]
    assert "not authorised to use any host" in reasons(sim.snapshot(), "web")[0]
    grant(sim, hosts=["b"])
    sim.run()
    before = sim.containers("web")
    assert [host for _, host, _ in before] == ["b", "b"]
    (warning,) = sim.operator.remove_grant("default")["warnings"]
    sim.run()
    assert "2 instances on hosts that it is not granted" in warning
    assert sim.containers("web") == before


@pytest.mark.parametrize("order", ["start-first", "stop-first"])
def test_an_app_over_its_quota_updates_moves_and_is_repaired_but_does_not_grow(sim, order):
    web = {"name": "web", "instances": 5, "update_config": {"order": order, "monitor": "0s"}}
    grant(sim, instances=3)
    assert "asks for 5 instances, over its quota of 3" in sim.apply(web)["warnings"][0]
    sim.run()
    grant(sim, instances=1)
    sim.apply(web | {"image": "web:2"})
    sim.run(20)
    assert sim.images("web:2") + sim.images("web") == ["web:2"] * 3
    sim.drain("a")
    sim.run(20)
    assert "a" not in where(sim.snapshot(), "web").values()
    sim.kill_agent("b")
    sim.run(sim.snapshot().pool("default").grace + 10, tick=5)
    assert where(sim.snapshot(), "web") == dict.fromkeys(range(3), "c")
    assert set(reasons(sim.snapshot(), "web")) == {3, 4}


def test_a_standby_uses_no_quota_and_takes_over_at_the_limit(sim):
    grant(sim, instances=1, hosts=["b", "c"])
    sim.apply({"name": "web", "standby": True})
    sim.run()
    hosts = {assignment.goal: assignment.host for assignment in sim.snapshot().assignments()}
    assert sorted(hosts.values()) == ["b", "c"]
    sim.kill_agent(hosts["run"])
    sim.run(sim.snapshot().pool("default").grace + 10, tick=5)
    assert where(sim.snapshot(), "web") == {0: hosts["standby"]}


def test_quota_that_one_service_frees_goes_to_another(sim):
    grant(sim, memory="3G")
    sim.apply({"name": "web", "instances": 3}, {"name": "api", "instances": 2})
    sim.run()
    assert (count_running(sim), count_running(sim, "api")) == (3, 0)
    sim.apply({"name": "web", "instances": 3, "memory": "512M"})
    sim.run()
    assert (count_running(sim), count_running(sim, "api")) == (3, 1)
    sim.operator.scale("web", 2)
    sim.run()
    assert (count_running(sim), count_running(sim, "api")) == (2, 2)


def test_placed_instances_cannot_be_enlarged_past_the_quota(sim):
    grant(sim, memory="4G", cpu=2)
    sim.apply({"name": "web", "instances": 4})
    sim.run()
    with pytest.raises(Blocked, match="grow to 8G of memory, over its quota of 4G"):
        sim.apply({"name": "web", "instances": 4, "memory": "2G"})
    with pytest.raises(Blocked, match="grow to 4 cpu"):
        sim.apply(pools=[{"name": "default", "size": {"default": {"cpu": 1}}}])
    sim.apply({"name": "web", "instances": 2, "memory": "2G"})
    sim.run()
    grant(sim, memory="1G")
    sim.apply({"name": "web", "instances": 2, "memory": "1536M"})
    assert grants_report(sim.snapshot())[0]["used"]["memory"] == 3 * 2**30


def test_a_new_slot_does_not_take_the_quota_of_a_slot_that_awaits_repair():
    hosts, pools = [host("a", unreachable_since=0), "b"], [Pool("default", placed_per_cycle=1)]
    snapshot = cluster(hosts, [service("web", 2)], {"web": "-a"}, pools)
    snapshot.grants["default"] = Grant("default", quota=Quota(instances=1))
    assert where(preview(snapshot, 100).outcome, "web") == {1: "b"}


def test_scaling_past_the_quota_gives_a_warning(sim):
    sim.apply({"name": "web"})
    grant(sim, instances=1)
    assert "over its quota of 1" in sim.operator.scale("web", 3)["warnings"][0]


def test_a_rollback_may_not_grow_instances_past_the_quota(sim):
    for memory in ("4G", "1G"):
        sim.apply({"name": "web", "memory": memory})
        sim.run()
    grant(sim, memory="2G")
    with pytest.raises(Blocked, match="quota"):
        sim.operator.rollback("web")


def test_a_standby_leaves_a_host_that_is_no_longer_granted(sim):
    sim.apply({"name": "web", "standby": True})
    sim.run()
    grant(sim, hosts=["a", "c"])
    sim.run()
    assert [(row["host"], row["state"]) for row in sim.ps()] == [("a", "running"), ("c", "standby")]


@pytest.mark.parametrize("verb", ["start", "restart"])
def test_instances_enlarged_before_they_have_stopped_do_not_resume_past_the_quota(sim, verb):
    grant(sim, memory="3G")
    sim.apply({"name": "web", "instances": 3})
    sim.run()
    sim.operator.command("stop", ["web"])
    sim.apply({"name": "web", "instances": 3, "memory": "3G"})
    with pytest.raises(Blocked, match="grow to 9G"):
        sim.operator.command(verb, ["web"])
    sim.run()
    sim.operator.command(verb, ["web"])
    sim.run()
    assert count_running(sim) == 1


def test_a_memory_quota_with_no_unit_gives_a_warning(sim):
    assert grant(sim, "*", memory="16")["warnings"] == [
        "the quota of memory is 16 bytes; give it a unit, like 16G"
    ]
    assert grant(sim, "*", memory="16M")["warnings"] == grant(sim, "*", memory=0)["warnings"] == []
