"""Cordons, drains, single moves and the removal of hosts."""

from math import inf

import pytest

from serviced_sched.model.errors import Blocked, NotFound
from serviced_sched.operations.listings.views import Views
from tests.support.builders import G, host

API = {"name": "api", "healthcheck": {"test": "true", "interval": "1s", "start_period": "30s"}}


def deploy(sim, *services, **top):
    sim.apply(*services, **top)
    sim.run()


def host_states(sim):
    return {row["name"]: row["state"] for row in Views(sim.snapshot()).hosts()}


def moves(report):
    return [(m["service"], m["index"], m["from"], m["to"]) for m in report["moves"]]


def blocked_reasons(report):
    return {f"{b['service']}/{b['index']}": b["reason"] for b in report["blocked"]}


def test_a_cordoned_host_keeps_its_work_and_gets_no_more(simulate):
    sim = simulate("ab")
    deploy(sim, API | {"instances": 2})
    sim.operator.cordon("a")
    deploy(sim, API | {"instances": 4}, {"name": "log", "instances": "per-host"})
    assert sim.placed("api") == [(0, "a"), (1, "b"), (2, "b"), (3, "b")]
    assert (sim.placed("log"), sim.services()["log"]["settled"]) == ([(0, "b")], True)
    sim.start_agent("a")
    assert host_states(sim) == {"a": "cordoned", "b": "ready"}
    sim.operator.uncordon("a")
    sim.run()
    assert sim.placed("log") == [(0, "b"), (1, "a")]


def test_an_instance_that_cannot_leave_a_cordoned_host_is_updated_there(sim):
    deploy(sim, {"name": "db", "volumes": ["data:/data"]})
    sim.operator.cordon("a")
    deploy(sim, {"name": "db", "image": "v2", "volumes": ["data:/data"]})
    assert (sim.images("db"), sim.placed("db")) == (["v2"], [(0, "a")])


def test_a_drain_waits_for_health_across_a_leader_change(simulate):
    sim = simulate("ab")
    sim.behave("api", healthy_after=20)
    deploy(sim, API)
    sim.run(20)
    healthy = sim.watch_healthy("api")
    assert moves(sim.drain("a", dry_run=True)) == [("api", 0, "a", "b")]
    assert (host_states(sim)["a"], sim.jobs()) == ("ready", [])
    job = sim.drain("a")["job"]
    sim.run(10)
    assert (sim.placed("api"), host_states(sim)["a"]) == ([(0, "a"), (0, "b")], "draining")
    sim.change_leader()
    sim.run(12)
    assert (sim.placed("api"), min(healthy), len(sim.starts("api"))) == ([(0, "b")], 1, 2)
    assert (sim.job(job)["state"], host_states(sim)["a"]) == ("done", "cordoned")


def test_a_stop_first_service_is_never_doubled_and_the_drain_warns_of_the_gap(simulate):
    sim = simulate("ab")
    deploy(sim, API | {"update_config": {"order": "stop-first"}})
    counts = []
    sim.invariants.append(lambda: counts.append(len(sim.placed("api"))))
    assert sim.drain("a")["warnings"] == [
        "default.api/0 stops first, so none is available while it moves"
    ]
    sim.run()
    assert (sim.placed("api"), max(counts)) == ([(0, "b")], 1)


def test_a_blocked_drain_says_why_at_once_and_a_new_host_unblocks_it(simulate):
    sim = simulate("ab")
    db = {"name": "db", "memory": "6G"}
    deploy(sim, db | {"min_available": 1}, db | {"name": "other"})
    report = sim.drain("a")
    assert blocked_reasons(report) == {"db/0": "b lacks 4G of the 6G of memory needed"}
    sim.run(60)
    assert (sim.placed("db"), host_states(sim)["a"]) == ([(0, "a")], "draining")
    assert blocked_reasons(sim.job(report["job"])) == blocked_reasons(report)
    assert sim.drain("a")["job"] == report["job"]
    sim.add_host(host("c"))
    sim.run()
    assert (sim.placed("db"), sim.jobs()) == ([(0, "c")], [("drain", "done")])


def test_a_drain_names_each_reason_to_stay_and_moves_the_rest(simulate):
    sim = simulate("a")
    deploy(
        sim,
        {"name": "pinned", "host": "a"},
        {"name": "db", "volumes": ["data:/data"]},
        {"name": "frozen"},
        {"name": "single", "min_available": 1, "update_config": {"order": "stop-first"}},
        {"name": "cache", "volumes": ["cache:/data"], "disposable_data": True},
        {"name": "log", "instances": "per-host"},
    )
    assert blocked_reasons(sim.drain("a", dry_run=True))["cache/0"] == "there is no other host"
    sim.operator.command("pause", ["frozen"])
    sim.add_host(host("b"))
    assert blocked_reasons(sim.drain("a", move_data=False)) == {
        "pinned/0": "it is pinned to a",
        "db/0": "its data is on a",
        "frozen/0": "its service is paused",
        "single/0": "single must keep 1 available and has 1 ready",
    }
    sim.run()
    assert (sim.placed("cache"), len(sim.placed("log"))) == ([(0, "b")], 2)


def test_per_host_instances_stop_last(simulate):
    sim = simulate("ab")
    deploy(sim, {"name": "log", "instances": "per-host"}, API)
    assert [stop["service"] for stop in sim.drain("a")["stops"]] == ["log"]
    sim.run()
    assert sim.placed("log") == [(1, "b")]
    assert sim.removals("api") <= sim.removals("log") != []
    assert sim.jobs() == [("drain", "done")]


def test_two_drains_share_one_budget(simulate):
    sim = simulate("abc")
    sim.behave("api", healthy_after=2)
    deploy(sim, API | {"instances": 6, "update_config": {"order": "stop-first"}})
    healthy = sim.watch_healthy("api")
    sim.drain("a"), sim.drain("b")
    sim.run(30)
    assert ({name for _, name in sim.placed("api")}, min(healthy)) == ({"c"}, 5)


def test_a_group_that_must_stay_together_leaves_together(sim):
    deploy(sim, {"name": "db"}, {"name": "side", "affinity": [{"service": "db"}]})
    assert not sim.drain("a")["blocked"]
    sim.run()
    assert sim.placed("db") == sim.placed("side") == [(0, "b")]


def test_a_hard_spread_does_not_block_draining_the_last_host_of_a_zone(simulate):
    sim = simulate([host(name, labels={"zone": name}) for name in "abc"])
    deploy(sim, API | {"instances": 6, "spread": [{"label": "zone", "max_skew": 1}]})
    sim.drain("a")
    sim.run(6)
    assert sorted(name for _, name in sim.placed("api")) == list("bbbccc")


def test_soft_limits_are_waived_only_where_needed_and_each_is_listed(simulate):
    sim = simulate("a")
    deploy(
        sim, {"name": "big", "cpu": 6}, {"name": "small", "cpu": 1}, {"name": "fat", "memory": "5G"}
    )
    sim.add_host(host("b", cpu=4000, memory=2 * G))
    assert set(blocked_reasons(sim.drain("a"))) == {"big/0", "fat/0"}
    report = sim.drain("a", ignore_soft=True)
    assert [waiver["reason"] for waiver in report["waivers"]] == ["b lacks 3 of the 6 cpu needed"]
    assert set(blocked_reasons(report)) == {"fat/0"}
    sim.run()
    assert sim.placed("big") == [(0, "b")]
    assert "default.big/0: b lacks 3 of the 6 cpu needed" in sim.job(report["job"])["waivers"]


@pytest.mark.parametrize("how", ["uncordon", "cancel"])
def test_a_cancelled_drain_keeps_the_old_container(simulate, how):
    sim = simulate("ab")
    deploy(sim, API)
    before = sim.containers()
    sim.runtimes["b"].behaviours = {}
    sim.runtimes["b"].behave("api", healthy_after=inf)
    job = sim.drain("a")["job"]
    sim.run(40)
    assert "its successor failed: api/0 on b" in blocked_reasons(sim.job(job))["api/0"]
    sim.operator.uncordon("a") if how == "uncordon" else sim.operator.cancel(job)
    sim.run()
    assert (sim.containers(), sim.jobs()) == (before, [("drain", "cancelled")])


def test_a_rescheduled_instance_never_stays_where_it_is(simulate):
    sim = simulate("ab")
    deploy(sim, API, {"name": "heavy", "memory": "7G"})
    report = sim.operator.reschedule("api", 0, "", False)
    sim.run()
    assert (moves(report), sim.placed("api")) == ([("api", 0, "a", "b")], [(0, "b")])
    assert sim.jobs() == [("reschedule", "done")]
    with pytest.raises(Blocked, match="already"):
        sim.operator.reschedule("api", 0, "b", False)
    with pytest.raises(NotFound):
        sim.operator.reschedule("api", 1, "", False)
    sim.operator.cordon("a")
    report = sim.operator.reschedule("api", 0, "", False)
    assert (blocked_reasons(report), report["job"]) == ({"api/0": "a is cordoned"}, None)


def test_a_move_whose_successor_fails_is_abandoned(simulate):
    sim = simulate("ab")
    deploy(sim, API)
    before = sim.containers()
    sim.runtimes["b"].behaviours = {}
    sim.runtimes["b"].behave("api", startable=False)
    job = sim.operator.reschedule("api", 0, "", False)["job"]
    sim.run(10)
    assert (sim.containers(), sim.job(job)["state"], len(sim.ps())) == (before, "failed", 1)


def test_a_host_is_removed_only_once_it_is_gone_and_empty(sim):
    deploy(sim, API)
    with pytest.raises(Blocked, match="stop its agent"):
        sim.operator.remove_host("a", True, False)
    sim.drain("a")
    sim.run()
    sim.kill_agent("a")
    sim.operator.remove_host("a", False, False)
    sim.run()
    assert list(host_states(sim)) == ["b", "c"]
    sim.start_agent("a")
    assert host_states(sim)["a"] == "ready"


def test_a_host_removed_by_force_loses_its_data_and_stops_the_old_container_on_return(sim):
    deploy(sim, {"name": "db", "volumes": ["data:/data"]}, {"name": "pin", "host": "a"})
    sim.kill_agent("a")
    with pytest.raises(Blocked, match="2 instances and the data of 1 instance"):
        sim.operator.remove_host("a", False, False)
    report = sim.operator.remove_host("a", True, False)
    assert [(a["service"], a["host"]) for a in report["actions"]] == [("db", "b")]
    assert [each["service"] for each in report["pending"]] == ["pin"]
    sim.run()
    sim.change_leader()
    sim.run()
    assert list(host_states(sim)) == ["b", "c"]
    sim.start_agent("a")
    sim.run()
    assert (sim.placed("db"), sim.placed("pin")) == ([(0, "b")], [(0, "a")])
    assert host_states(sim)["a"] == "ready"


def test_ended_jobs_are_deleted_and_no_id_is_reused(simulate, monkeypatch):
    monkeypatch.setattr("serviced_sched.agent.leader.maintenance.KEPT_JOBS", 2)
    sim = simulate("ab")
    deploy(sim, API)
    for _ in range(5):
        sim.operator.reschedule("api", 0, "", False)
        sim.run()
    sim.run(300, tick=100)
    snapshot = sim.snapshot()
    assert set(snapshot.jobs) == set(snapshot.progress) == {"4", "5"}
    assert sim.drain("a")["job"] == "6"


@pytest.mark.parametrize("order", ["stop-first", "start-first"])
@pytest.mark.parametrize(("index", "target", "end"), [(0, "c", "c"), (2, "", "a")])
def test_a_reschedule_still_happens_after_an_update_in_place(sim, order, index, target, end):
    sim.behave("v2", healthy_after=2)
    api = API | {"instances": 3, "update_config": {"order": order}}
    deploy(sim, api)
    sim.apply(api | {"image": "v2"})
    sim.run(1)
    report = sim.operator.reschedule("api", index, target, False)
    sim.run(20)
    assert [move["to"] for move in report["moves"]] == [dict(sim.placed("api"))[index]] == [end]
    assert sim.jobs() == [("rollout", "done"), ("reschedule", "done")]


def test_a_stop_first_reschedule_fails_if_its_new_instance_fails(simulate):
    sim = simulate("ab")
    deploy(sim, API | {"update_config": {"order": "stop-first"}})
    sim.runtimes["b"].behaviours = {}
    sim.runtimes["b"].behave("api", exits_after=0)
    job = sim.operator.reschedule("api", 0, "", False)["job"]
    sim.run()
    assert sim.job(job)["state"] == "failed"
    assert "its successor failed: api/0 on b" in sim.job(job)["message"]


def test_a_drain_does_not_spread_a_version_that_has_stalled(sim):
    sim.behave("bad", exits_after=0)
    api = API | {"instances": 6}
    deploy(sim, api)
    deploy(sim, api | {"image": "bad"})
    deploy(sim, api | {"image": "bad", "update_config": {"order": "stop-first", "parallelism": 3}})
    assert "its update is stalled (api/0 on a" in blocked_reasons(sim.drain("c"))["api/2"]
    sim.run()
    assert sim.healthy("api") == 5
    sim.operator.rollback("api", 1)
    sim.run(8)
    assert (sim.healthy("api"), host_states(sim)["c"]) == (6, "cordoned")


def test_a_finished_drain_names_a_new_instance_that_fails(simulate):
    sim = simulate("ab")
    deploy(sim, API | {"update_config": {"order": "stop-first"}})
    sim.runtimes["b"].behaviours = {}
    sim.runtimes["b"].behave("api", exits_after=0, exit_code=3)
    job = sim.drain("a")["job"]
    sim.run()
    assert sim.job(job)["state"] == "done"
    assert sim.job(job)["message"] == "failing: api/0 on b: exited with code 3"


@pytest.mark.parametrize("fault", [{"pullable": False}, {"healthy_after": inf}])
@pytest.mark.parametrize(("broken", "outcome"), [("bc", "d"), ("bcde", "a")])
def test_a_drain_tries_a_few_other_hosts_when_a_successor_fails(simulate, fault, broken, outcome):
    sim = simulate("abcde")
    deploy(sim, API)
    for name in broken:
        sim.runtimes[name].behaviours = {}
        sim.runtimes[name].behave("api", **fault)
    healthy, job = sim.watch_healthy("api"), sim.drain("a")["job"]
    for _ in range(3):
        sim.run(45, tick=3)
        sim.change_leader()
    serving = [row["host"] for row in sim.ps() if row["ready"]]
    assert (serving, min(healthy)) == ([outcome], 1)
    assert sim.snapshot().progress[job].shunned == {"default.api": ("b", "c")}
    assert sim.job(job)["stalled"] == (outcome == "a")
