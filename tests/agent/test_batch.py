"""Batch services: completions, parallelism, retries, deadlines, and what never repeats a task."""

from collections import Counter
from pathlib import Path

import pytest
from msgspec.structs import replace

from serviced_sched.formats.load import load_definitions, load_snapshot
from serviced_sched.formats.native.write import snapshot_document, to_yaml
from serviced_sched.model import limits
from serviced_sched.model.access import Grant, Quota
from serviced_sched.model.errors import BadInput, Blocked
from serviced_sched.model.run import MAX_FAILED_TASKS, MAX_PARALLELISM
from serviced_sched.operations import redundancy, runs, services
from serviced_sched.operations.listings.query import ListRequest
from serviced_sched.operations.listings.views import Views
from serviced_sched.planning.runs import progress
from serviced_sched.store import layout
from serviced_sched.store.backup import Copier
from serviced_sched.store.interface import Put
from tests.support.builders import G, definitions, host
from tests.support.operations import ask, explanation, plan_report, rebalance_report
from tests.support.runs import list_runs, roll_store_back, show_run, task_starts

RUN = "default.work.run-1"


def work(completions=6, keys=None, **batch):
    return {"name": "work", "batch": {"completions": completions} | batch} | (keys or {})


def started(sim, key=RUN):
    return sorted(index for _, run, index, _ in task_starts(sim) if run == key)


def tasks_running(sim):
    return {
        seen.ref.slot: (name, seen.ref)
        for name, runtime in sim.runtimes.items()
        for seen in runtime.observe()
        if seen.state == "running" and ".run-" in seen.ref.service
    }


def end_task(sim, index, exit_code):
    name, ref = tasks_running(sim)[index]
    sim.runtimes[name].crash(ref, exit_code)
    sim.run(0)


def damage(sim, key):
    sim.store.commit([Put(key, b"{", sim.store.read([key])[key].version)])
    sim.cache = type(sim.cache)(sim.store, sim.clock, lambda: None)
    sim.change_leader()


def results(sim):
    return [row["state"] for row in list_runs(sim)]


def reserved(sim):
    return sum(row["reserved"]["memory"] for row in Views(sim.snapshot()).hosts())


def test_each_task_runs_once_with_its_index_and_then_frees_its_room(sim):
    sim.behave("work", exits_after=2)
    sim.apply(work(7, parallelism=3))
    most = []
    sim.invariants.append(lambda: most.append(len(tasks_running(sim))))
    sim.run(1)
    name, ref = tasks_running(sim)[2]
    variables = sim.runtimes[name]._copies[ref].task.environment
    assert (variables["SERVICED_SCHED_INDEX"], variables["SERVICED_SCHED_RUN"]) == ("2", "1")
    row = sim.services()["work"]
    assert (row["ready"], row["wanted"], row["settled"], reserved(sim)) == (0, 7, False, 3 * G)
    sim.run(8)
    assert (started(sim), max(most), reserved(sim)) == (list(range(7)), 3, 0)
    row = sim.services()["work"]
    assert (row["completed"], row["settled"], row["batch"]["last_run"]["exit_code"]) == (7, True, 0)
    assert Views(sim.snapshot()).counts()["services"] == {"completed": 1}
    assert list(sim.snapshot().services) == ["default.work"]
    assert [event.message for event in sim.events() if event.kind != "leader"] == [
        "run 1 has started",
        "run 1 has succeeded",
    ]


def test_a_failed_task_is_retried_with_a_backoff_and_the_others_go_on(sim):
    sim.apply(work(2, parallelism=2, retries=2))
    sim.run(0)
    for wait in (2, 4):
        end_task(sim, 0, 9)
        sim.run(wait - 1)
        assert 0 not in tasks_running(sim)
        sim.run(1)
    end_task(sim, 0, 7)
    sim.run(20)
    assert show_run(sim, RUN)["state"] == "running"
    end_task(sim, 1, 0)
    run = show_run(sim, RUN)
    assert (run["state"], run["retries"], run["exit_code"]) == ("failed", 2, 7)
    assert run["reason"] == "1 of its 2 tasks failed; task 0: exited with code 7"
    assert [row["exit_code"] for row in run["attempts"]] == [9, 9, 7, 0]
    assert sim.services()["work"]["failure"] == f"run 1 has failed: {run['reason']}"


def test_a_deadline_stops_the_tasks(sim):
    sim.apply(work(deadline="30s"))
    sim.run(40, tick=5)
    run = show_run(sim, RUN)
    assert (run["state"], run["reason"]) == ("failed", "it did not finish within 30s")
    assert ([row["state"] for row in run["attempts"]], sim.containers()) == (["stopped"], [])


@pytest.mark.parametrize("event", ["leader", "drain", "stop", "pause", "settings", "reapply"])
def test_no_task_is_repeated_by(sim, event):
    sim.behave("work", exits_after=3)
    sim.apply(work(9, parallelism=3))
    sim.run(4)
    if event == "leader":
        sim.change_leader()
    elif event == "drain":
        sim.drain("a")
    elif event in ("stop", "pause"):
        sim.operator.command(event, ["work"])
        sim.run(20, tick=5)
        assert (tasks_running(sim), sim.services()["work"]["settled"]) == ({}, True)
        sim.operator.command("start", ["work"])
    else:
        sim.apply(work(9, parallelism=3 if event == "reapply" else 1))
    sim.run(16)
    # A stop interrupts the tasks that are under way, and that is recorded.
    again = [3, 4, 5] if event == "stop" else []
    [run] = list_runs(sim)
    assert (run["state"], run["retries"]) == ("succeeded", len(again))
    assert started(sim) == sorted([*range(9), *again])
    assert sim.jobs() == ([("drain", "done")] if event == "drain" else [])


def test_a_lost_host_repeats_only_its_unfinished_task_and_that_is_recorded(sim):
    sim.apply(work(6, parallelism=3, retries=1), pools=[{"name": "default", "grace": 10}])
    sim.run(0)
    for index in range(3):
        end_task(sim, index, 0)
    lost = [index for index, (name, _) in tasks_running(sim).items() if name == "a"]
    sim.kill_agent("a")
    sim.runtimes["a"].shut_down()
    sim.run(20, tick=5)
    assert started(sim) == sorted([*range(6), *lost])
    attempts = [(row["state"], row["reason"]) for row in show_run(sim, RUN)["attempts"]]
    assert ("lost", "a was lost") in attempts


def test_a_task_that_exits_with_0_because_its_host_shuts_down_has_failed(sim):
    sim.apply(work(1, retries=0))
    sim.run(1)
    sim.runtimes["a"].shut_down(exit_code=0)
    sim.run(1)
    run = show_run(sim, RUN)
    assert (run["state"], run["exit_code"]) == ("failed", None)


def test_a_task_that_must_not_run_twice_waits_for_its_lost_host(sim):
    keys = {"on_disconnect": "wait"}
    sim.apply(work(1, keys, retries=3), pools=[{"name": "default", "grace": 10}])
    sim.run(0)
    sim.kill_agent("a")
    sim.run(30, tick=5)
    assert "a is lost, but may still be running it" in show_run(sim, RUN)["reason"]
    sim.start_agent("a")
    end_task(sim, 0, 0)
    assert (show_run(sim, RUN)["state"], started(sim)) == ("succeeded", [0])


@pytest.mark.parametrize("change", ["image", "restart", "completions", "rollback"])
@pytest.mark.full
def test_it_runs_again_for_new_work_and_replaces_an_open_run(sim, change):
    sim.apply(work(1, {"image": "v0"}))
    sim.apply(work(1))
    sim.run(1)
    if change == "restart":
        sim.operator.command("restart", ["work"])
    elif change == "rollback":
        sim.operator.rollback("work")
    else:
        sim.apply(work(1, {"image": "v2"}) if change == "image" else work(2))
    most = []
    sim.invariants.append(lambda: most.append(len(sim.containers())))
    sim.run(1)
    rows = [(row["state"], row["reason"]) for row in list_runs(sim)]
    assert (rows, max(most)) == ([("cancelled", "run 2 replaces it"), ("running", "")], 1)


def test_a_run_that_fits_nowhere_can_be_explained_and_corrected(sim):
    sim.apply(work(2, {"cpu": 99}))
    sim.run(1)
    report = explanation(sim.snapshot(), "work", None, sim.now)
    assert (report["service"], report["state"]) == ("work.run-1", "pending")
    assert report["reason"] in sim.services()["work"]["reason"]
    sim.apply(work(2, {"cpu": 1}))
    sim.run(1)
    assert [(row["id"], row["state"]) for row in list_runs(sim)] == [(RUN, "running")]


def test_a_dependent_waits_for_every_task_and_hears_of_a_failure(sim):
    web = {"name": "web", "depends_on": ["work"]}
    plan = plan_report(sim.snapshot(), definitions(work(2, retries=0), web), False, sim.now)
    assert [row["service"] for row in plan["placements"]] == ["web", "work.run-1"]
    sim.apply(work(2, retries=0), web)
    sim.run(0)
    end_task(sim, 0, 0)
    assert sim.ps("web")[0]["reason"] == "waiting for work to complete"
    end_task(sim, 1, 1)
    assert "waiting for work, which has failed: run 1" in sim.services()["web"]["failure"]
    sim.behave("work", exits_after=1)
    sim.operator.run(runs.start_run, runs.StartRunRequest("work"))
    sim.run(5)
    assert len(sim.containers("web")) == 1


def test_quotas_gangs_and_anti_affinity_apply_to_tasks(simulate):
    sim = simulate("ab")
    apart = {"name": "web", "anti_affinity": ["work"]}
    sim.apply(work(4, {"gang": True, "memory": "4G"}), apart | {"priority": 1})
    sim.run(1)
    assert "only 2 of its gang of 4 would fit" in show_run(sim, RUN)["reason"]
    sim.operator.store([Grant("default", quota=Quota(instances=3))])
    sim.apply(work(4, {"memory": "1G"}, parallelism=4), apart | {"priority": 1})
    sim.run(1)
    [(_, web_host)] = sim.placed("web")
    assert [name for name, _ in tasks_running(sim).values()] == [
        "b" if web_host == "a" else "a"
    ] * 2


def test_a_preempted_task_runs_again_without_using_a_retry(simulate):
    sim = simulate("a")
    pools = [{"name": "default", "preempt": True}]
    sim.apply(work(1, {"memory": "6G"}, retries=0), pools=pools)
    sim.run(2)
    sim.apply({"name": "web", "memory": "6G", "priority": 5})
    sim.run(5)
    assert (len(sim.containers("web")), tasks_running(sim)) == (1, {})
    sim.operator.command("remove", ["web"])
    sim.run(5)
    end_task(sim, 0, 0)
    run = show_run(sim, RUN)
    assert (run["state"], run["retries"]) == ("succeeded", 1)


def test_a_per_host_batch_runs_once_on_each_host_and_on_a_later_one(sim):
    sim.behave("work", exits_after=1)
    sim.apply(work("per-host"))
    sim.run(3)
    sim.add_host(host("d"))
    sim.change_leader()
    sim.run(3)
    assert Counter(name for *_, name in task_starts(sim)) == Counter("abcd")
    assert [(row["state"], row["tasks"]) for row in list_runs(sim)] == [
        ("succeeded", 3),
        ("succeeded", 1),
    ]


def test_a_per_host_batch_covers_later_hosts_once_a_repeat_has_succeeded(sim):
    sim.apply(work("per-host", retries=0))
    sim.run(0)
    for index in range(3):
        end_task(sim, index, 1)
    sim.add_host(host("d"))
    sim.run(2)
    assert results(sim) == ["failed"]
    sim.behave("work", exits_after=1)
    sim.operator.run(runs.start_run, runs.StartRunRequest("work"))
    sim.run(3)
    sim.add_host(host("e"))
    sim.run(3)
    assert Counter(name for *_, name in task_starts(sim)) == Counter("abc" + "abcd" + "e")


def test_a_per_host_task_fails_when_its_host_is_lost(sim):
    sim.apply(work("per-host", retries=5), pools=[{"name": "default", "grace": 10}])
    sim.run(0)
    end_task(sim, 0, 0)
    end_task(sim, 1, 0)
    sim.kill_agent("c")
    sim.run(20, tick=5)
    assert show_run(sim, RUN)["reason"] == "1 of its 3 tasks failed; task 2: c is lost"


@pytest.mark.parametrize("mode", ["replicated-job, replicas: 2", "global-job"])
def test_a_swarm_job_that_completed_as_a_one_shot_does_not_run_again(sim, tmp_path, mode):
    """The previous release stored a Swarm job as a one-shot with instances."""
    path = Path(tmp_path, "compose.yaml")
    path.write_text(f"name: app\nservices:\n  job: {{image: job, deploy: {{mode: {mode}}}}}\n")
    loaded = load_definitions([path])[0]
    [job] = loaded.services
    sim.behave("job", exits_after=1)
    sim.operator.store([replace(job, batch=None, instances=job.batch.completions)])
    sim.run(3)
    before = sim.starts("job")
    sim.operator.apply(loaded)
    sim.run(3)
    assert (len(before), task_starts(sim)) == (2 if "replicas" in mode else 3, [])
    assert (sim.services()["job"]["settled"], sim.containers(state="exited")) == (True, [])


@pytest.mark.parametrize("earlier_runs", [0, 1])
def test_a_rename_during_a_run_waits_for_its_task_and_keeps_its_disk(sim, earlier_runs):
    old = work(1, {"image": "job", "volumes": [{"source": "out", "target": "/o", "size": "1G"}]})
    sim.apply(old, datastores=[{"name": "ssd", "path": "/ssd", "size": "9G"}])
    sim.run(1)
    if earlier_runs:
        end_task(sim, 0, 0)
        sim.operator.run(runs.start_run, runs.StartRunRequest("work"))
        sim.run(1)
    most = []
    sim.invariants.append(lambda: most.append(len(sim.containers())))
    result = sim.operator.apply(definitions(old | {"name": "new"}), prune=True)
    sim.run(3)
    assert result["warnings"] == ["default.new takes over the data of work, which is removed"]
    [disk] = [r for each in sim.snapshot().host_assignments.values() for r in each.volumes]
    assert (disk.location, disk.services) == ("work.0.out", {"default.new"})
    assert (started(sim, "default.new.run-1"), max(most)) == ([0], 1)


def test_a_service_that_is_no_longer_a_batch_starts_after_its_run_has_stopped(sim):
    sim.apply(work())
    sim.run(1)
    most = []
    sim.invariants.append(lambda: most.append(len(sim.containers())))
    sim.apply({"name": "work"})
    sim.run(2)
    assert show_run(sim, RUN)["reason"] == "its service is no longer a batch"
    assert (tasks_running(sim), len(sim.containers()), max(most)) == ({}, 1, 1)


def test_commands_that_make_no_sense_are_refused(sim):
    sim.apply(work(), {"name": "web"})
    sim.run(0)
    with pytest.raises(BadInput, match="change `parallelism`"):
        sim.operator.scale("work", 3)
    with pytest.raises(Blocked, match=r"run-1 has not ended"):
        sim.operator.run(runs.start_run, runs.StartRunRequest("work"))
    with pytest.raises(BadInput, match=r"use `run default\.web`"):
        sim.operator.run(runs.start_run, runs.StartRunRequest("web"))
    [obstacle] = sim.operator.reschedule("work.run-1", 0)["blocked"]
    assert obstacle["reason"] == "it is a task, which a move would repeat"


@pytest.mark.parametrize("folder", ["runs", "services"])
@pytest.mark.full
def test_an_unreadable_record_of_a_run_repeats_nothing(sim, folder):
    sim.behave("work", exits_after=3)
    sim.apply(work(9, parallelism=3))
    sim.run(4)
    damage(sim, f"{folder}/{RUN}")
    sim.run(400, tick=20)
    assert (started(sim), sim.snapshot().runs[RUN].result) == (list(range(6)), "failed")
    assert (list(sim.snapshot().assignments()), sim.cache.corrupt) == ([], {})


@pytest.mark.parametrize(
    ("completions", "seconds", "command", "count"),
    [(3, 5, "old", 1), (3, 1, "old", 1), ("per-host", 5, "old", 1), (3, 5, "new", 2)],
)
def test_applying_an_unreadable_service_runs_only_new_work(
    sim, completions, seconds, command, count
):
    sim.behave("work", exits_after=1)
    sim.apply(work(completions, {"command": "old"}))
    sim.run(seconds)
    damage(sim, "services/default.work")
    sim.apply(work(completions, {"command": command}))
    sim.run(5)
    assert (results(sim), len(task_starts(sim))) == (["succeeded"] * count, 3 * count)
    assert sim.services()["work"]["settled"]


def test_a_run_goes_on_through_a_rollback_of_the_store(sim):
    sim.behave("work", exits_after=2)
    sim.apply(work(14, parallelism=2))
    sim.run(1)
    backup = Copier(sim.store).take()
    sim.apply(work(14, parallelism=3))
    sim.run(4)
    roll_store_back(sim, backup)
    sim.run(12)
    assert (results(sim), started(sim)) == (["succeeded"], list(range(14)))
    assert show_run(sim, RUN)["retries"] == 0


@pytest.mark.parametrize(("first", "second"), [(0, 1), (1, 0)])
def test_each_version_keeps_its_result_after_a_rollback_of_the_store(sim, first, second):
    def apply(image, exit_code):
        sim.behave(image, exits_after=1, exit_code=exit_code)
        sim.apply(work(1, {"image": image}, retries=0))
        sim.run(3)

    apply("v1", first)
    backup = Copier(sim.store).take()
    apply("v2", second)
    roll_store_back(sim, backup)
    assert sim.services()["work"]["settled"] == (first == 0)
    apply("v2", second)
    assert (sim.services()["work"]["settled"], len(task_starts(sim))) == (second == 0, 2)
    sim.operator.command("restart", ["work"])
    sim.run(1)
    assert len(task_starts(sim)) == 3


@pytest.mark.full
@pytest.mark.parametrize("exit_code", [0, 1])
def test_the_records_of_a_large_run_stay_small(simulate, exit_code):
    sim = simulate("a")
    sim.behave("work", exits_after=1, exit_code=exit_code)
    sim.apply(work(1200, {"memory": "1M", "volumes": ["out:/out"]}, parallelism=100, retries=0))
    sizes = []
    while not sizes or sim.snapshot().runs[RUN].is_open:
        sim.run(1)
        sizes.append(len(layout.encode(sim.snapshot().runs[RUN])))
    sim.run(2)
    status = sim.snapshot().runs[RUN]
    assert status.finished_count == (MAX_FAILED_TASKS if exit_code else 1200)
    assert len(status.attempts) == (
        progress.KEPT_FAILURES if exit_code else progress.KEPT_SUCCESSES
    )
    assert max(sizes) < 15_000
    [volume] = sim.snapshot().host_assignments["a"].volumes
    assert volume.users == (("default.work", 0),)


def test_a_snapshot_holds_the_runs_and_the_room_that_they_take(sim, tmp_path):
    keys = {"volumes": ["out:/out"], "networks": {"back": {"internal": True}}}
    nightly = {"name": "dump", "schedule": "0 3 * * *"}
    sim.apply(work(9, keys, parallelism=3), nightly, {"name": "each", "batch": "per-host"})
    sim.operator.run(runs.start_one_off, runs.OneOffRequest("dump"))
    sim.run(0)
    for ref in [ref for ref in sim.runtimes["a"]._copies if ref.service == RUN][:2]:
        sim.runtimes["a"].crash(ref, ref.slot)
    sim.run(1)
    stored, path = sim.snapshot(), tmp_path / "cluster.yaml"
    path.write_text(to_yaml(snapshot_document(stored, sim.now)))
    loaded, now, _ = load_snapshot(path)
    assert loaded.runs[RUN].retrying
    request, stored.waiting = ListRequest(), {}  # No file holds the leader's reasons.
    for query in (runs.list_runs, services.list_services, services.list_instances):
        assert ask(query, loaded, request, now) == ask(query, stored, request, now)
    assert plan_report(loaded, definitions(), False, now)["actions"] == []
    assert [each.name for each in load_definitions([path])[0].services] == ["work", "dump", "each"]


def test_a_new_run_waits_for_the_update_of_its_database(sim):
    sim.behave("work", exits_after=1)
    sim.behave("db:2", healthy_after=8)
    db = {"name": "db", "healthcheck": {"test": "true"}}
    sim.apply(db, work(1, {"depends_on": ["db"]}))
    sim.run(4)
    sim.apply(db | {"image": "db:2"}, work(1, {"depends_on": ["db"], "command": "new"}))
    sim.run(0)
    assert started(sim, "default.work.run-2") == []
    sim.run(14)
    assert [row["state"] for row in list_runs(sim)] == ["succeeded"] * 2


def test_tasks_count_against_the_limit_of_the_cluster_before_they_run(sim):
    size = {"completions": MAX_PARALLELISM, "parallelism": MAX_PARALLELISM}
    names = map(str, range(limits.INSTANCES.most // MAX_PARALLELISM + 1))
    with pytest.raises(BadInput, match=limits.INSTANCES.refusal):
        sim.apply(*({"name": name, "batch": size, "schedule": "@daily"} for name in names))


def test_the_analyses_accept_a_cluster_with_runs(sim):
    sim.apply(work(9, {"memory": "5G"}, parallelism=4), {"name": "web", "instances": 2})
    sim.run(2)
    snapshot = sim.snapshot()
    assert ask(redundancy.check, snapshot, redundancy.CheckRequest(), sim.now)["redundant"]
    moves = rebalance_report(snapshot, sim.now, 10)["moves"]
    assert all(move["service"] == "web" for move in moves)
    plan = plan_report(snapshot, definitions(), False, sim.now, without=["a"])
    assert {row["service"] for row in plan["pending"]} == {"work.run-1"}
    assert sim.drain("a", dry_run=True)["blocked"] == []
