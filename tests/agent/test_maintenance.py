"""Cordons, drains, single moves and the removal of hosts."""

from math import inf

import pytest

from serviced_sched.model.errors import Blocked, NotFound
from serviced_sched.operations.listings.views import Views
from tests.support.builders import G, host

API = {"name": "api", "healthcheck": {"test": "true", "interval": "1s", "start_period": "30s"}}


def started(sim, *services, **top):
    sim.apply(*services, **top)
    sim.run()


def states(sim):
    return {row["name"]: row["state"] for row in Views(sim.snapshot()).hosts()}


def moves(report):
    return [(m["service"], m["index"], m["from"], m["to"]) for m in report["moves"]]


def reasons(report):
    return {f"{b['service']}/{b['index']}": b["reason"] for b in report["blocked"]}


def test_a_cordoned_host_keeps_its_work_and_gets_no_more(simulate):
    sim = simulate("ab")
    started(sim, API | {"instances": 2})
    sim.operator.cordon("a")
    started(sim, API | {"instances": 4}, {"name": "log", "instances": "per-host"})
    assert sim.placed("api") == [(0, "a"), (1, "b"), (2, "b"), (3, "b")]
    assert (sim.placed("log"), sim.services()["log"]["settled"]) == ([(0, "b")], True)
    sim.start_agent("a")
    assert states(sim) == {"a": "cordoned", "b": "ready"}
    sim.operator.uncordon("a")
    sim.run()
    assert sim.placed("log") == [(0, "b"), (1, "a")]


def test_an_instance_that_cannot_leave_a_cordoned_host_is_updated_there(sim):
    started(sim, {"name": "db", "volumes": ["data:/data"]})
    sim.operator.cordon("a")
    started(sim, {"name": "db", "image": "v2", "volumes": ["data:/data"]})
    assert (sim.images("db"), sim.placed("db")) == (["v2"], [(0, "a")])


def test_a_drain_waits_for_health_under_any_leader(simulate):
    sim = simulate("ab")
    sim.behave("api", healthy_after=20)
    started(sim, API)
    sim.run(20)
    healthy = sim.watch_healthy("api")
    assert moves(sim.drain("a", dry_run=True)) == [("api", 0, "a", "b")]
    assert (states(sim)["a"], sim.jobs()) == ("ready", [])
    job = sim.drain("a")["job"]
    sim.run(10)
    assert (sim.placed("api"), states(sim)["a"]) == ([(0, "a"), (0, "b")], "draining")
    sim.change_leader()
    sim.run(12)
    assert (sim.placed("api"), min(healthy), len(sim.starts("api"))) == ([(0, "b")], 1, 2)
    assert (sim.job(job)["state"], states(sim)["a"]) == ("done", "cordoned")


def test_an_at_most_one_service_stops_first_and_the_gap_is_told(simulate):
    sim = simulate("ab")
    started(sim, API | {"update_config": {"order": "stop-first"}})
    counts = []
    sim.invariants.append(lambda: counts.append(len(sim.placed("api"))))
    assert sim.drain("a")["warnings"] == [
        "default.api/0 stops first, so none is available while it moves"
    ]
    sim.run()
    assert (sim.placed("api"), max(counts)) == ([(0, "b")], 1)


def test_what_blocks_a_drain_is_said_at_once_and_a_new_host_frees_it(simulate):
    sim = simulate("ab")
    db = {"name": "db", "memory": "6G"}
    started(sim, db | {"min_available": 1}, db | {"name": "other"})
    report = sim.drain("a")
    assert reasons(report) == {"db/0": "b lacks 4G of the 6G of memory needed"}
    sim.run(60)
    assert (sim.placed("db"), states(sim)["a"]) == ([(0, "a")], "draining")
    assert reasons(sim.job(report["job"])) == reasons(report)
    assert sim.drain("a")["job"] == report["job"]
    sim.add_host(host("c"))
    sim.run()
    assert (sim.placed("db"), sim.jobs()) == ([(0, "c")], [("drain", "done")])


def test_each_kind_of_tie_is_named_and_the_rest_leave(simulate):
    sim = simulate("a")
    started(
        sim,
        {"name": "pinned", "host": "a"},
        {"name": "db", "volumes": ["data:/data"]},
        {"name": "frozen"},
        {"name": "single", "min_available": 1, "update_config": {"order": "stop-first"}},
        {"name": "cache", "volumes": ["cache:/data"], "disposable_data": True},
        {"name": "log", "instances": "per-host"},
    )
    assert reasons(sim.drain("a", dry_run=True))["cache/0"] == "there is no other host"
    sim.operator.command("pause", ["frozen"])
    sim.add_host(host("b"))
    assert reasons(sim.drain("a")) == {
        "pinned/0": "it is pinned to a",
        "db/0": "its data is on a",
        "frozen/0": "its service is paused",
        "single/0": "single must keep 1 available and has 1 ready",
    }
    sim.run()
    assert (sim.placed("cache"), len(sim.placed("log"))) == ([(0, "b")], 2)


def test_per_host_instances_stop_last(simulate):
    sim = simulate("ab")
    started(sim, {"name": "log", "instances": "per-host"}, API)
    assert [stop["service"] for stop in sim.drain("a")["stops"]] == ["log"]
    sim.run()
    assert sim.placed("log") == [(1, "b")]
    assert sim.removals("api") <= sim.removals("log") != []
    assert sim.jobs() == [("drain", "done")]


def test_two_drains_share_one_budget(simulate):
    sim = simulate("abc")
    sim.behave("api", healthy_after=2)
    started(sim, API | {"instances": 6, "update_config": {"order": "stop-first"}})
    healthy = sim.watch_healthy("api")
    sim.drain("a"), sim.drain("b")
    sim.run(30)
    assert ({name for _, name in sim.placed("api")}, min(healthy)) == ({"c"}, 5)


def test_a_group_that_must_stay_together_leaves_together(sim):
    started(sim, {"name": "db"}, {"name": "side", "affinity": [{"service": "db"}]})
    assert not sim.drain("a")["blocked"]
    sim.run()
    assert sim.placed("db") == sim.placed("side") == [(0, "b")]


def test_a_hard_spread_does_not_keep_the_last_host_of_a_zone(simulate):
    sim = simulate([host(name, labels={"zone": name}) for name in "abc"])
    started(sim, API | {"instances": 6, "spread": [{"label": "zone", "max_skew": 1}]})
    sim.drain("a")
    sim.run(6)
    assert sorted(name for _, name in sim.placed("api")) == list("bbbccc")


def test_soft_limits_are_waived_only_where_needed_and_each_is_listed(simulate):
    sim = simulate("a")
    started(
        sim, {"name": "big", "cpu": 6}, {"name": "small", "cpu": 1}, {"name": "fat", "memory": "5G"}
    )
    sim.add_host(host("b", cpu=4000, memory=2 * G))
    assert set(reasons(sim.drain("a"))) == {"big/0", "fat/0"}
    report = sim.drain("a", ignore_soft=True)
    assert [waiver["reason"] for waiver in report["waivers"]] == ["b lacks 3 of the 6 cpu needed"]
    assert set(reasons(report)) == {"fat/0"}
    sim.run()
    assert sim.placed("big") == [(0, "b")]
    assert "default.big/0: b lacks 3 of the 6 cpu needed" in sim.job(report["job"])["waivers"]


@pytest.mark.parametrize("how", ["uncordon", "cancel"])
def test_a_drain_that_is_called_off_keeps_the_old_copy(simulate, how):
    sim = simulate("ab")
    started(sim, API)
    before = sim.containers()
    sim.runtimes["b"].behaviours = {}
    sim.runtimes["b"].behave("api", healthy_after=inf)
    job = sim.drain("a")["job"]
    sim.run(40)
    assert "its successor failed: api/0 on b" in reasons(sim.job(job))["api/0"]
    sim.operator.uncordon("a") if how == "uncordon" else sim.operator.cancel(job)
    sim.run()
    assert (sim.containers(), sim.jobs()) == (before, [("drain", "cancelled")])


def test_a_rescheduled_instance_never_stays_where_it_is(simulate):
    sim = simulate("ab")
    started(sim, API, {"name": "heavy", "memory": "7G"})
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
    assert (reasons(report), report["job"]) == ({"api/0": "a is cordoned"}, None)


def test_a_move_whose_successor_fails_is_given_up(simulate):
    sim = simulate("ab")
    started(sim, API)
    before = sim.containers()
    sim.runtimes["b"].behaviours = {}
    sim.runtimes["b"].behave("api", startable=False)
    job = sim.operator.reschedule("api", 0, "", False)["job"]
    sim.run(10)
    assert (sim.containers(), sim.job(job)["state"], len(sim.ps())) == (before, "failed", 1)


def test_a_host_is_removed_only_once_it_is_gone_and_empty(sim):
    started(sim, API)
    with pytest.raises(Blocked, match="stop its agent"):
        sim.operator.remove_host("a", True, False)
    sim.drain("a")
    sim.run()
    sim.kill_agent("a")
    sim.operator.remove_host("a", False, False)
    sim.run()
    assert list(states(sim)) == ["b", "c"]
    sim.start_agent("a")
    assert states(sim)["a"] == "ready"


def test_a_host_removed_by_force_gives_up_its_data_and_stops_it_on_return(sim):
    started(sim, {"name": "db", "volumes": ["data:/data"]}, {"name": "pin", "host": "a"})
    sim.kill_agent("a")
    with pytest.raises(Blocked, match="2 instances and the data of 1 instance"):
        sim.operator.remove_host("a", False, False)
    report = sim.operator.remove_host("a", True, False)
    assert [(a["service"], a["host"]) for a in report["actions"]] == [("db", "b")]
    assert [each["service"] for each in report["pending"]] == ["pin"]
    sim.run()
    sim.change_leader()
    sim.run()
    assert list(states(sim)) == ["b", "c"]
    sim.start_agent("a")
    sim.run()
    assert (sim.placed("db"), sim.placed("pin")) == ([(0, "b")], [(0, "a")])
    assert states(sim)["a"] == "ready"


def test_ended_jobs_are_forgotten_and_no_id_is_given_twice(simulate, monkeypatch):
    monkeypatch.setattr("serviced_sched.agent.leader.maintenance.KEPT_JOBS", 2)
    sim = simulate("ab")
    started(sim, API)
    for _ in range(5):
        sim.operator.reschedule("api", 0, "", False)
        sim.run()
    sim.run(300, tick=100)
    snapshot = sim.snapshot()
    assert set(snapshot.jobs) == set(snapshot.progress) == {"4", "5"}
    assert sim.drain("a")["job"] == "6"


@pytest.mark.parametrize("order", ["stop-first", "start-first"])
@pytest.mark.parametrize(("index", "target", "end"), [(0, "c", "c"), (2, "", "a")])
def test_a_reschedule_is_not_lost_to_an_update_in_place(sim, order, index, target, end):
    sim.behave("v2", healthy_after=2)
    api = API | {"instances": 3, "update_config": {"order": order}}
    started(sim, api)
    sim.apply(api | {"image": "v2"})
    sim.run(1)
    report = sim.operator.reschedule("api", index, target, False)
    sim.run(20)
    assert [move["to"] for move in report["moves"]] == [dict(sim.placed("api"))[index]] == [end]
    assert sim.jobs() == [("rollout", "done"), ("reschedule", "done")]


def test_a_reschedule_that_stops_first_fails_with_its_new_copy(simulate):
    sim = simulate("ab")
    started(sim, API | {"update_config": {"order": "stop-first"}})
    sim.runtimes["b"].behaviours = {}
    sim.runtimes["b"].behave("api", exits_after=0)
    job = sim.operator.reschedule("api", 0, "", False)["job"]
    sim.run()
    assert sim.job(job)["state"] == "failed"
    assert "its successor failed: api/0 on b" in sim.job(job)["message"]


def test_a_drain_does_not_spread_a_version_that_has_stalled(sim):
    sim.behave("bad", exits_after=0)
    api = API | {"instances": 6}
    started(sim, api)
    started(sim, api | {"image": "bad"})
    started(sim, api | {"image": "bad", "update_config": {"order": "stop-first", "parallelism": 3}})
    assert "its update is stalled (api/0 on a" in reasons(sim.drain("c"))["api/2"]
    sim.run()
    assert sim.healthy("api") == 5
    sim.operator.rollback("api", 1)
    sim.run(8)
    assert (sim.healthy("api"), states(sim)["c"]) == (6, "cordoned")


def test_a_drain_that_has_emptied_its_host_names_a_new_copy_that_fails(simulate):
    sim = simulate("ab")
    started(sim, API | {"update_config": {"order": "stop-first"}})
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
    started(sim, API)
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
