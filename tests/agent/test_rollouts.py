"""Rolling updates, checked by what the runtimes run."""

from collections import Counter
from math import inf

import pytest

from serviced_sched.model.errors import BadInput, Blocked, NotFound
from serviced_sched.store import layout
from serviced_sched.store.election import Deposed, Term
from tests.support.builders import G, definitions, host
from tests.support.operations import history_report, plan_report

CHECK = {"test": "true", "interval": "1s", "start_period": "30s"}


def web(image="v1", instances=3, keys=None, **policy):
    service = {"name": "web", "image": image, "instances": instances, "healthcheck": CHECK}
    return service | {"update_config": policy} | (keys or {})


def deploy_and_watch(sim, *services):
    sim.apply(*services)
    sim.run()
    return sim.watch_healthy("web")


def test_a_batch_is_replaced_at_once(sim):
    sim.behave("v2", healthy_after=10)
    healthy = deploy_and_watch(sim, web(instances=6, parallelism=3))
    sim.apply(web("v2", 6, parallelism=3))
    sim.run(5)
    assert Counter(sim.images("web")) == {"v1": 3, "v2": 3}
    sim.run(20)
    assert (sim.images("web"), min(healthy)) == (["v2"] * 6, 3)
    assert sim.jobs() == [("rollout", "done")]


def test_min_available_makes_a_batch_smaller(sim):
    sim.behave("v2", healthy_after=5)
    keys = {"min_available": "75%"}
    healthy = deploy_and_watch(sim, web(instances=6, keys=keys))
    sim.apply(web("v2", 6, keys, parallelism=0, order="stop-first"))
    sim.run(60)
    assert (sim.images("web"), min(healthy)) == (["v2"] * 6, 5)


@pytest.mark.parametrize(
    "change", [web("v2", order="start-first"), web("v2", keys={"min_available": 3})]
)
def test_starting_first_costs_no_availability_and_keeps_the_hosts(sim, change):
    sim.behave("v2", healthy_after=10)
    healthy = deploy_and_watch(sim, web())
    before = sim.placed("web")
    sim.apply(change)
    for _ in range(10):
        sim.run(4)
        sim.change_leader()
    assert (sim.images("web"), min(healthy), max(healthy)) == (["v2"] * 3, 3, 4)
    assert (sim.placed("web"), len(sim.starts("web"))) == (before, 6)


def test_the_next_instance_waits_for_the_monitor_time_and_the_delay(sim):
    deploy_and_watch(sim, web())
    sim.apply(web("v2", monitor="10s", delay="5s", order="start-first"))
    sim.run(60)
    assert sim.starts("web")[3:] == [3, 18, 33]
    assert sim.removals("web") == [13, 28, 43]


@pytest.mark.parametrize("keys", [{}, {"ports": ["80:80"]}, {"memory": "5G"}])
@pytest.mark.parametrize("skew", [{"max_skew": 1}, {}])
def test_ten_updates_keep_the_spread(simulate, keys, skew):
    roomy = "ports" not in keys
    sim = simulate([host(name, memory=11 * G) for name in ("abc" if roomy else "abcdef")])
    keys = keys | {"spread": [{"label": "host"} | skew]}
    deploy_and_watch(sim, web(instances=5, keys=keys))
    for number in range(2, 12):
        sim.apply(web(f"v{number}", 5, keys, order="start-first"))
        sim.run(8)
        assert sim.images("web") == [f"v{number}"] * 5
        counts = sorted(Counter(name for _, name in sim.placed("web")).values())
        assert counts == ([1, 2, 2] if roomy else [1] * 5)
    sim.run(30)
    assert len(sim.starts("web")) == 55


def test_with_no_room_to_start_first_it_stops_first_and_says_so(simulate):
    sim = simulate("ab")
    keys = {"max_per_host": 1, "min_available": 1}
    healthy = deploy_and_watch(sim, web(instances=2, keys=keys))
    change = web("v2", 2, keys, order="start-first")
    (warning,) = plan_report(sim.snapshot(), definitions(change), False, sim.now)["warnings"]
    assert warning.startswith("default.web stops first, as no host can start it first")
    sim.apply(change)
    sim.run(10)
    assert (sim.images("web"), min(healthy)) == (["v2"] * 2, 1)


@pytest.mark.parametrize("order", ["start-first", "stop-first", "auto"])
def test_an_update_that_may_neither_start_nor_stop_first_is_refused(simulate, order):
    sim = simulate("ab")
    keys = {"max_per_host": 1, "min_available": 2}
    deploy_and_watch(sim, web(instances=2, keys=keys, order=order))
    before, change = sim.snapshot().services, web("v2", 2, keys, order=order)
    assert len(plan_report(sim.snapshot(), definitions(change), False, sim.now)["blocked"]) == 2
    with pytest.raises(Blocked, match="must keep 2 available"):
        sim.apply(change)
    with pytest.raises(Blocked, match="nothing was changed"):
        sim.operator.command("restart", ["web"])
    assert sim.snapshot().services == before


def test_containers_that_share_a_volume_overlap_only_when_asked_to(sim):
    deploy_and_watch(sim, web(instances=1, keys={"volumes": ["data:/data"]}))
    with pytest.raises(Blocked):
        sim.apply(web("v2", 1, {"volumes": ["data:/data"], "min_available": 1}))


FAULTS = {
    "never healthy": {"healthy_after": inf},
    "missing image": {"pullable": False},
    "cannot start": {"startable": False},
    "crashes while monitored": {"exits_after": 4},
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize(("order", "least"), [("start-first", 3), ("stop-first", 2)])
def test_a_failed_update_is_rolled_back(sim, fault, order, least):
    sim.behave("bad", **FAULTS[fault])
    healthy = deploy_and_watch(sim, web())
    sim.apply(web("bad", keys={"memory": "2G"}, order=order, monitor=5, failure_action="rollback"))
    sim.run(2)
    sim.change_leader()
    sim.run(50)
    assert sim.images("web") == ["v1"] * 3
    assert min(healthy) >= least
    row, service = sim.services()["web"], sim.snapshot().services["default.web"]
    assert (row["version"], row["settled"], service.memory) == (3, True, G)
    assert "web/0 on a" in row["rolled_back"]
    assert sim.jobs()[0] == ("rollout", "failed")


def test_a_rollback_does_not_wait_for_a_service_that_was_renamed_with_the_update(sim):
    sim.behave("bad", exits_after=0.5, exit_code=1)
    sim.apply({"name": "db"}, web(keys={"depends_on": ["db"]}))
    sim.run(10)
    bad = web("bad", keys={"depends_on": ["pg"]}, monitor=5, failure_action="rollback")
    sim.apply({"name": "pg"}, bad, prune=True)
    sim.run(60)
    assert sim.images("web") == ["v1"] * 3
    assert sim.snapshot().services["default.web"].depends_on == ("pg",)


def test_a_migration_does_not_run_while_its_database_is_being_updated(sim):
    def app(version):
        db = {"name": "db", "image": f"db{version}", "healthcheck": CHECK, "volumes": ["d:/d"]}
        keys = {"one_shot": True, "depends_on": ["db"]}
        sim.behave(f"db{version}", healthy_after=5)
        sim.behave(f"migrate{version}", exits_after=2)
        return db, {"name": "migrate", "image": f"migrate{version}"} | keys

    sim.apply(*app(1))
    sim.run(20)
    sim.invariants.append(lambda: seen.append((len(sim.images("migrate")), sim.healthy("db"))))
    seen = []
    sim.apply(*app(2))
    sim.run(40)
    assert {(0, 0), (1, 1)} <= set(seen)
    assert (1, 0) not in seen
    assert sim.jobs() == [("rollout", "done")] * 2


def test_an_update_that_finds_no_room_is_rolled_back_at_its_deadline(sim):
    deploy_and_watch(sim, web())
    sim.apply(web("v2", keys={"requires": "disk = ssd"}, deadline=20, failure_action="rollback"))
    sim.run(19)
    assert sim.services()["web"]["version"] == 2
    sim.run(2)
    assert sim.services()["web"]["rolled_back"] == "no progress within its deadline of 20 s"


def test_a_slow_update_that_progresses_meets_its_deadline(sim):
    sim.behave("v2", healthy_after=15)
    deploy_and_watch(sim, web())
    sim.apply(web("v2", deadline=20, failure_action="rollback"))
    sim.run(60)
    assert sim.images("web") == ["v2"] * 3


def test_a_rollback_skips_a_version_that_never_worked(sim):
    for image in ("bad", "worse"):
        sim.behave(image, healthy_after=inf)
    deploy_and_watch(sim, web(instances=1))
    sim.apply(web("bad", 1))
    sim.run(40)
    assert "health check failed" in sim.services()["web"]["stalled"]
    sim.apply(web("worse", 1, failure_action="rollback"))
    sim.run(50)
    assert sim.images("web") == ["v1"]
    assert [state for _, state in sim.jobs()] == ["superseded", "failed", "done"]


def test_a_rollback_that_fails_too_is_not_rolled_back(sim):
    deploy_and_watch(sim, web(failure_action="rollback"))
    sim.behave("bad", healthy_after=inf)
    sim.apply(web("bad", failure_action="rollback"))
    sim.run(5)
    sim.behave("v1", healthy_after=inf)
    sim.run(200, tick=5)
    assert sim.services()["web"]["version"] == 3


def test_a_crash_loop_that_is_briefly_ready_does_not_let_the_update_continue(sim):
    sim.behave("bad", exits_after=3)
    deploy_and_watch(sim, {"name": "web", "instances": 9})
    sim.apply({"name": "web", "image": "bad", "instances": 9})
    sim.run(120)
    assert sim.images("web").count("web") == 6


@pytest.mark.parametrize(
    ("policy", "left"),
    [({"failure_action": "continue"}, 1), ({"max_failure_ratio": 0.5}, 1), ({}, 3)],
)
def test_failures_may_be_tolerated_down_to_the_minimum(sim, policy, left):
    sim.behave("bad", exits_after=0)
    deploy_and_watch(sim, web(instances=4))
    sim.apply(web("bad", 4, {"min_available": 1}, order="stop-first", **policy))
    sim.run(60)
    assert sim.healthy("web") == left


def test_history_and_rollback_walk_back_through_versions(sim):
    for image in ("v1", "v2", "v3"):
        sim.apply(web(image))
        sim.apply(web(image))
    sim.operator.scale("web", 2)
    for image in ("v2", "v1"):
        sim.operator.rollback("web")
        sim.run(5)
        assert sim.images("web") == [image] * 2
    history = history_report(sim.snapshot(), "web")
    assert [(v["version"], v["image"], v["restores"], v["fields"]) for v in history] == [
        (1, "v1", None, []),
        (2, "v2", None, ["image"]),
        (3, "v3", None, ["image"]),
        (4, "v2", 2, ["image"]),
        (5, "v1", 1, ["image"]),
    ]
    with pytest.raises(BadInput, match="no earlier version"):
        sim.operator.rollback("web")
    with pytest.raises(NotFound, match="it has 1, 2, 3, 4, 5"):
        sim.operator.rollback("web", 9)
    sim.operator.rollback("web", 3)
    sim.run(5)
    assert sim.images("web") == ["v3"] * 2


def test_a_recreated_service_has_no_history(sim):
    for image in ("v1", "v2", "v3"):
        sim.apply(web(image))
    sim.operator.command("remove", ["web"])
    sim.apply(web("v4"))
    sim.apply(web("v5"))
    assert [v["image"] for v in history_report(sim.snapshot(), "web")] == ["v4", "v5"]


def test_a_successor_that_overlaps_takes_over_from_a_lost_host(simulate):
    sim = simulate("ab")
    sim.behave("v2", healthy_after=100)
    keys = {"ports": ["80:80"], "healthcheck": CHECK | {"start_period": 200}}
    deploy_and_watch(sim, web(instances=1, keys=keys))
    sim.apply(web("v2", 1, keys, order="start-first"))
    sim.run()
    sim.kill_agent("a")
    sim.run(120, tick=5)
    assert [(row["host"], row["ready"]) for row in sim.ps()] == [("b", True)]
    assert len(sim.starts("web")) == 2


def test_a_crash_loop_stays_stalled_for_one_reason(sim):
    sim.behave("bad", exits_after=2, exit_code=3)
    deploy_and_watch(sim, web())
    sim.apply(web("bad", monitor=5))
    sim.run()
    messages = set()
    sim.invariants.append(lambda: messages.add(sim.services()["web"]["stalled"]))
    sim.run(12)
    assert messages == {"web/0 on a: exited with code 3"}


def test_a_per_host_update_that_could_never_begin_is_refused(sim):
    keys = {"min_available": "100%", "ports": ["80:80"]}
    deploy_and_watch(sim, web("v1", "per-host", keys))
    with pytest.raises(Blocked, match="must keep 3 available"):
        sim.apply(web("v2", "per-host", keys))
    sim.apply(web("v2", "per-host", {"min_available": "100%"}))
    sim.run(6)
    assert sim.images("web") == ["v2"] * 3


def test_a_stalled_update_stops_no_instance_whose_successor_was_already_waiting(sim):
    sim.behave("bad", exits_after=0)
    sim.runtimes["b"].behaviours = {}
    deploy_and_watch(sim, web())
    sim.runtimes["b"].behave("bad", pullable=False)
    sim.apply(web("bad", parallelism=2))
    sim.run(2)
    sim.runtimes["b"].behave("bad", exits_after=0)
    sim.run(20)
    assert sim.healthy("web") == 2


def test_a_leader_that_fails_while_superseding_an_update_leaves_no_job_open(sim, monkeypatch):
    sim.behave("v2", healthy_after=inf)
    deploy_and_watch(sim, web())
    deploy_and_watch(sim, web("v2", failure_action="rollback"))
    commit = Term.commit

    def fail_after_job_write(term, batch):
        if not any(is_job := [op.key.startswith(layout.JOBS) for op in batch]):
            return commit(term, batch)
        monkeypatch.undo()
        commit(term, batch[: 1 + is_job.index(True)])
        raise Deposed

    monkeypatch.setattr(Term, "commit", fail_after_job_write)
    sim.run(40)
    assert Term.commit is commit
    assert sim.jobs() == [("rollout", "failed"), ("rollback", "done")]


def test_a_rollback_has_its_own_policy_that_later_updates_do_not_inherit(sim):
    keys = {"rollback_config": {"parallelism": 0, "order": "start-first"}}
    deploy_and_watch(sim, web(keys=keys))
    sim.apply(web("v2", keys=keys))
    sim.run(10)
    sim.behave("v1", healthy_after=10)
    sim.operator.rollback("web")
    sim.run(5)
    assert Counter(sim.images("web")) == {"v1": 3, "v2": 3}
    sim.run(10)
    assert sim.images("web") == ["v1"] * 3
    sim.operator.command("restart", ["web"])
    sim.run(5)
    assert (len(sim.images("web")), sim.healthy("web")) == (3, 2)


def test_instances_that_wait_for_their_turn_name_the_delay(sim):
    deploy_and_watch(sim, web())
    sim.apply(web("v2", monitor=5, delay=20))
    sim.run(5)
    assert sim.ps("web")[-1]["reason"] == "to be replaced once web/0 has been ready for 25 s"
