"""Services with a `schedule`: each occurrence starts once, and a failure blocks no later one."""

from functools import partial
from pathlib import Path

import pytest

from serviced_sched.api.run_metrics import run_metrics
from serviced_sched.formats.load import load_definitions
from serviced_sched.operations import runs
from serviced_sched.planning.runs.progress import KEPT_RUNS
from serviced_sched.store.backup import Copier
from tests.support.builders import definitions
from tests.support.operations import explanation, plan_report, schedules_report
from tests.support.runs import list_runs, roll_store_back, task_starts

HOUR, DAY = 3600, 86400
FAULTS = Path(__file__).parents[1] / "data/faults"


@pytest.fixture
def sim(sim):
    sim.now += -sim.now % DAY
    sim.midnight = sim.now
    sim.behave("dump", exits_after=1)
    return sim


def dump(keys=None, **schedule):
    service = {"name": "dump", "restart_policy": {"condition": "none"}}
    return service | {"schedule": {"cron": "0 * * * *"} | schedule} | (keys or {})


def go_to(sim, hours, then=2):
    sim.run(0)
    sim.now = sim.midnight + hours * HOUR
    sim.run(then)


def states(sim):
    return [row["state"] for row in list_runs(sim)]


def metrics(sim):
    families = run_metrics(sim.snapshot())
    return {f.name.removeprefix("serviced_sched_"): f.samples[0].value for f in families}


def test_it_runs_at_its_time_in_its_zone_and_not_when_it_is_applied(sim):
    sim.apply(dump(cron="0 3 * * *", timezone="asia/tokyo"))
    go_to(sim, 17.99)
    row = sim.services()["dump"]
    assert (states(sim), row["settled"]) == ([], True)
    assert row["batch"]["next_run"] == sim.midnight + 18 * HOUR
    assert "03:00:00+09:00" in explanation(sim.snapshot(), "dump", None, sim.now)["reason"]
    go_to(sim, 18)
    [run] = list_runs(sim)
    assert (run["state"], run["scheduled_for"]) == ("succeeded", sim.midnight + 18 * HOUR)


def test_a_failure_is_reported_and_does_not_block_the_next_run(sim):
    sim.apply(dump())
    for hour, exit_code in enumerate([0, 3, 0], 1):
        sim.behave("dump", exits_after=1, exit_code=exit_code)
        go_to(sim, hour)
        assert metrics(sim)["last_run_failed"] == bool(exit_code)
    assert [row["exit_code"] for row in list_runs(sim)] == [0, 3, 0]
    assert metrics(sim)["last_run_success_timestamp_seconds"] == sim.midnight + 3 * HOUR + 1


def test_a_run_that_never_found_a_host_fails_when_the_next_is_due(sim):
    result = sim.apply(dump({"cpu": 99}))
    assert "is scheduled, but no host could run it now" in result["warnings"][0]
    go_to(sim, 1)
    go_to(sim, 2)
    first, second = list_runs(sim)
    assert (first["state"], second["state"]) == ("failed", "pending")
    assert first["reason"] == f"it had not started when the next run was due: {second['reason']}"


def test_a_retry_that_finds_no_host_does_not_block_the_next_run(sim):
    sim.behave("dump")
    pinned = dump({"host": "a", "batch": {"retries": 3}})
    sim.apply(pinned, pools=[{"name": "default", "grace": 10}])
    go_to(sim, 1)
    sim.kill_agent("a")
    sim.runtimes["a"].shut_down()
    sim.run(20, tick=5)
    sim.behave("new", exits_after=1)
    sim.apply(pinned | {"host": "b", "image": "new"})
    go_to(sim, 2)
    assert states(sim) == ["failed", "succeeded"]
    why = "its retry had not started when the next run was due: a is unreachable"
    assert list_runs(sim)[0]["reason"] == why


def test_a_run_that_waits_to_retry_is_still_under_way(sim):
    sim.behave("dump", exits_after=1, exit_code=1)
    sim.apply(dump({"restart_policy": {"delay": "90m"}}))
    go_to(sim, 1)
    go_to(sim, 2)
    assert states(sim) == ["running", "skipped"]


def test_a_drain_warns_of_a_schedule_whose_data_stays_on_the_host(sim):
    sim.apply(dump({"volumes": ["out:/out"]}))
    go_to(sim, 1)
    [(*_, home)] = task_starts(sim)
    assert sim.drain(home, dry_run=True)["warnings"] == []
    drain = partial(sim.drain, dry_run=True, move_data=False)
    warnings = {name: drain(name)["warnings"] for name in sim.hosts}
    [warning] = warnings.pop(home)
    assert warning.startswith(f"default.dump keeps data on {home}, so its scheduled runs wait")
    assert not any(warnings.values())


def test_each_occurrence_starts_once_whenever_the_leader_changes(sim):
    sim.apply(dump())
    sim.run(0)
    for hour in range(1, 4):
        sim.now = sim.midnight + hour * HOUR
        for _ in range(hour):
            sim.turn()
        sim.change_leader()
        sim.run(2)
    sim.now -= HOUR  # A clock that is set back repeats nothing either.
    sim.run(2)
    assert (states(sim), len(task_starts(sim))) == (["succeeded"] * 3, 3)


@pytest.mark.parametrize(
    ("overlap", "expected", "running"),
    [
        ("skip", ["running", "skipped", "skipped"], 1),
        ("allow", ["running"] * 3, 3),
        ("replace", ["cancelled", "cancelled", "running"], 1),
        ("queue", ["running", "skipped", "pending"], 1),
    ],
)
def test_overlap(sim, overlap, expected, running):
    sim.behave("dump")
    sim.apply(dump(overlap=overlap))
    for hour in range(1, 4):
        go_to(sim, hour)
    assert (states(sim), len(sim.containers())) == (expected, running)
    assert metrics(sim)["last_run_skipped"] == ("skipped" in expected)
    sim.behave("dump", exits_after=1)
    sim.run(3)
    assert states(sim)[-1] == ("skipped" if overlap == "skip" else "succeeded")


@pytest.mark.parametrize(("missed", "state"), [("run", "succeeded"), ("skip", "skipped")])
def test_only_the_latest_missed_occurrence_counts(sim, missed, state):
    sim.apply(dump(missed=missed))
    go_to(sim, 5.5)
    [run] = list_runs(sim)
    assert (run["state"], run["scheduled_for"]) == (state, sim.midnight + 5 * HOUR)


def test_an_apply_loses_no_due_occurrence_and_a_new_schedule_has_missed_none(sim):
    sim.apply(dump())
    sim.now += HOUR + 1
    sim.apply(dump({"environment": {"A": "1"}}))
    sim.run(2)
    sim.now += HOUR / 2
    sim.apply(dump(cron="10 * * * *"))
    sim.operator.command("restart", [], "default")
    sim.run(2)
    assert states(sim) == ["succeeded"]


def test_a_deploy_leaves_the_open_run_alone_and_stop_suspends_the_schedule(sim):
    sim.behave("dump")
    sim.apply(dump())
    go_to(sim, 1)
    sim.apply(dump({"image": "new"}))
    sim.run(2)
    assert states(sim) == ["running"]
    sim.operator.command("stop", [], "default")
    go_to(sim, 2.5)
    sim.operator.command("start", [], "default")
    sim.run(2)
    assert states(sim) == ["cancelled"]
    go_to(sim, 3)
    assert states(sim) == ["cancelled", "running"]


def test_a_manual_service_runs_once_it_has_a_schedule_and_rests_again_without(sim):
    manual = {"name": "dump", "launch": "manual"}
    sim.apply(manual)
    sim.apply(dump(manual))
    go_to(sim, 1)
    sim.apply(manual)
    go_to(sim, 2)
    assert (states(sim), sim.starts("dump")) == (["succeeded"], [])


@pytest.mark.parametrize(
    "volume",
    [
        "out:/out",
        "/srv/out:/out",
        {"source": "out", "target": "/out", "per_instance": True},
        {"source": "out", "target": "/out", "size": "1G"},
    ],
    ids=str,
)
@pytest.mark.full
def test_each_run_finds_the_same_data(sim, volume):
    stores = [{"name": "ssd", "path": "/ssd", "size": "9G"}]
    sim.apply(dump({"volumes": [volume]}), datastores=stores)
    go_to(sim, 1)
    [(*_, home)] = task_starts(sim)
    sim.apply({"name": "web", "host": home, "memory": "6G"})  # Other hosts are now better.
    go_to(sim, 2)
    sim.change_leader()
    go_to(sim, 3)
    assert ([name for *_, name in task_starts(sim)], states(sim)) == ([home] * 3, ["succeeded"] * 3)
    [record] = [r for each in sim.snapshot().host_assignments.values() for r in each.volumes]
    assert (record.users, record.exists) == ((("default.dump", 0),), True)


def test_the_volumes_of_its_image_are_not_kept(sim):
    sim.behave("dump", exits_after=1, volumes=("/var/lib/db",))
    sim.apply(dump())
    go_to(sim, 1)
    assert states(sim) == ["succeeded"]
    assert not any(each.volumes for each in sim.snapshot().host_assignments.values())


@pytest.mark.full
def test_the_history_is_bounded_keeps_failures_and_goes_with_its_service(sim):
    sim.apply(dump())
    for hour in range(1, KEPT_RUNS + 4):
        sim.behave("dump", exits_after=1, exit_code=int(hour == 1))
        go_to(sim, hour, then=1)
    assert [row["number"] for row in list_runs(sim)] == [1, *range(4, KEPT_RUNS + 4)]
    assert sim.operator.run(runs.start_run, runs.StartRunRequest("dump"))["number"] == 14
    sim.operator.command("remove", ["dump"])
    sim.run(600, tick=300)
    assert (sim.snapshot().runs, sim.snapshot().services) == ({}, {})


def test_its_plan_places_nothing(sim):
    plan = plan_report(sim.snapshot(), definitions(dump()), False, sim.now)
    assert (plan["actions"], plan["pending"], plan["warnings"]) == ([], [], [])


def test_a_scheduled_restart_of_a_one_shot_goes_on_after_a_failed_night(sim, monkeypatch):
    monkeypatch.setenv("FLAG", "/srv/flag")
    sim.behave("box:1", exits_after=1)
    sim.operator.apply(load_definitions([FAULTS / "nightly-stuck.yaml"])[0])
    sim.operator.add_schedule("nightly", "restart", ["dump"], cron="0 3 * * *")
    sim.run(3)
    for night, exit_code in enumerate([0, 1, 1, 0, 0]):
        sim.behave("box:1", exits_after=1, exit_code=exit_code)
        go_to(sim, 24 * night + 3, then=4)
        assert schedules_report(sim.snapshot(), sim.now)[0]["outcome"] == "fired"
    assert (len(sim.starts("dump")), sim.services()["dump"]["settled"]) == (6, True)


def test_disposable_data_that_is_lost_is_created_again_by_the_next_run(sim):
    sim.apply(dump({"volumes": ["out:/out"], "disposable_data": True, "host": "a"}))
    go_to(sim, 1)
    sim.runtimes["a"].stored.clear()
    go_to(sim, 2)
    assert states(sim) == ["succeeded"] * 2


@pytest.mark.full
def test_a_rollback_of_the_store_repeats_no_run(sim):
    sim.apply(dump())
    sim.run(0)
    sim.now += HOUR
    sim.leader.step(sim.scheduler.cluster)
    backup = Copier(sim.store).take()
    go_to(sim, 1)
    go_to(sim, 2)
    roll_store_back(sim, backup)
    sim.run(5)
    assert (states(sim), len(task_starts(sim))) == (["succeeded"] * 2, 2)
