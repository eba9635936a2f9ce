"""When an instance counts as completed, and that completed work is not repeated."""

from pathlib import Path

import pytest

from serviced_sched.formats.load import load_definitions
from serviced_sched.model.access import Grant, Quota
from serviced_sched.operations.listings.views import Views
from serviced_sched.runtime.interface import RuntimeFailure

FAULTS = Path(__file__).parents[1] / "data/faults"
COMPLETING_KEYS = [{"one_shot": True}, {"completes": True}]


def ps_column(sim, key, *names):
    return [row[key] for row in sim.ps(*names)]


def apply_compose(sim, folder, keys):
    path = folder / "compose.yaml"
    path.write_text(f"name: app\nservices:\n  job: {{image: job, {keys}}}\n")
    sim.operator.apply(load_definitions([path])[0], False)


def run_to_completion(sim, keys):
    sim.behave("job", exits_after=3, exit_code=0)
    sim.apply({"name": "job"} | keys)
    sim.run(6)
    assert (ps_column(sim, "state"), ps_column(sim, "host")) == (["completed"], ["a"])
    assert Views(sim.snapshot()).counts()["services"] == {"completed": 1}


@pytest.mark.parametrize(
    ("keys", "code", "state"),
    [
        ("", 0, "completed"),
        ("", 1, None),
        ("restart: 'no'", 0, "completed"),
        ("restart: 'no'", 1, "exited"),
        ("restart: on-failure", 0, "completed"),
        ("restart: unless-stopped", 0, None),
        ("deploy: {replicas: 1}", 0, None),
        ("x-serviced-sched: {restart_policy: {condition: any}}", 0, None),
        ("deploy: {restart_policy: {condition: on-failure}}", 0, "completed"),
    ],
)
def test_compose_keys_decide_what_an_exit_means(sim, tmp_path, keys, code, state):
    sim.behave("job", exits_after=2, exit_code=code)
    apply_compose(sim, tmp_path, keys)
    sim.run(10)
    if state:
        assert (ps_column(sim, "state"), len(sim.starts("job"))) == ([state], 1)
    else:
        assert len(sim.starts("job")) > 1


@pytest.mark.parametrize("keys", ["", "restart: on-failure"])
def test_a_server_that_exits_with_0_as_its_host_goes_down_comes_back(sim, tmp_path, keys):
    apply_compose(sim, tmp_path, keys)
    sim.run(5)
    sim.runtimes["a"].shut_down(exit_code=0)
    sim.run(5)
    assert (ps_column(sim, "state"), ps_column(sim, "restarts")) == (["running"], [1])


def test_a_one_shot_that_exits_with_0_as_its_host_goes_down_runs_again(sim):
    sim.behave("job", exits_after=20, exit_code=0)
    sim.apply({"name": "job", "one_shot": True})
    sim.run(5)
    sim.runtimes["a"].shut_down(exit_code=0)
    sim.run(5)
    assert ps_column(sim, "state") == ["running"]
    sim.run(20)
    assert (ps_column(sim, "state"), len(sim.starts("job"))) == (["completed"], 2)


def test_work_that_ends_while_the_agent_is_away_has_completed(sim, tmp_path):
    sim.behave("job", exits_after=5, exit_code=0)
    apply_compose(sim, tmp_path, "")
    sim.run(2)
    sim.kill_agent("a")
    sim.run(5)
    sim.start_agent("a")
    sim.run(5)
    assert (ps_column(sim, "state"), len(sim.starts("job"))) == (["completed"], 1)


def test_drains_wait_for_running_work_and_repeat_none(simulate):
    sim = simulate("ab")
    sim.behave("migrate", exits_after=1, exit_code=0)
    sim.behave("export", exits_after=60, exit_code=0)
    services = load_definitions([FAULTS / "drain-reruns-one-shot.yaml"])[0].services
    sim.apply(*({"name": each.name, "one_shot": each.task.one_shot} for each in services))
    sim.run(5)
    jobs = {name: sim.drain(name)["job"] for name in "ab"}
    sim.run(5)
    [busy] = ps_column(sim, "host", "export")
    assert sim.job(jobs[busy])["message"] == "waiting for export/0 to complete"
    sim.run(60)
    assert sim.jobs() == [("drain", "done")] * 2
    assert ps_column(sim, "state") == ["completed"] * 2
    assert len(sim.starts("migrate") + sim.starts("export")) == 2


@pytest.mark.parametrize("keys", [*COMPLETING_KEYS, {"one_shot": True, "on_disconnect": "wait"}])
def test_completed_work_is_not_repeated_when_one_host_after_another_is_lost(sim, keys):
    run_to_completion(sim, keys)
    for lost, next_host in ("ab", "bc"):
        sim.kill_agent(lost)
        sim.run(80, tick=5)
        assert (ps_column(sim, "state"), ps_column(sim, "host")) == (["completed"], [next_host])
    assert len(sim.starts("job")) == 1
    sim.operator.command("restart", ["job"])
    sim.run(10)
    assert len(sim.starts("job")) == 2


@pytest.mark.parametrize("keys", COMPLETING_KEYS)
def test_a_drained_host_is_removed_without_repeating_its_work(sim, keys):
    run_to_completion(sim, keys)
    sim.drain("a")
    sim.run()
    sim.kill_agent("a")
    sim.operator.remove_host("a", False, False)
    sim.run(10)
    assert "a" not in ps_column(sim, "host")
    assert (ps_column(sim, "state"), len(sim.starts("job"))) == (["completed"], 1)


@pytest.mark.parametrize("keys", COMPLETING_KEYS)
@pytest.mark.parametrize("is_drained", [False, True])
def test_removing_a_host_repeats_no_work_after_a_leader_change(sim, keys, is_drained):
    run_to_completion(sim, keys)
    if is_drained:
        sim.drain("a")
        sim.change_leader()
        sim.run()
    sim.kill_agent("a")
    sim.change_leader()
    answer = sim.operator.remove_host("a", False, False)
    sim.run(10)
    assert (ps_column(sim, "state"), len(sim.starts("job"))) == (["completed"], 1)
    assert "a is lost; it has completed, so it does not run again" in str(answer)


@pytest.mark.parametrize("keys", COMPLETING_KEYS)
def test_a_completed_instance_frees_its_room_and_its_quota(simulate, keys):
    sim = simulate("a")
    sim.operator.store([Grant("default", quota=Quota(instances=1))])
    sim.behave("job", exits_after=3)
    sim.apply({"name": "job", "memory": "6G"} | keys, {"name": "web", "memory": "6G"})
    sim.run(2)
    assert sim.containers("web") == []
    sim.run(3)
    sim.change_leader()
    sim.run(2)
    assert (len(sim.containers("web")), len(sim.starts("job"))) == (1, 1)
    assert Views(sim.snapshot()).hosts()[0]["reserved"]["memory"] == 6 * 1024**3
    sim.operator.command("restart", ["job"])
    sim.run(3)
    assert len(sim.starts("job")) == 1  # It needs its room again.
    sim.operator.command("remove", ["web"])
    sim.run(3)
    assert len(sim.starts("job")) == 2


@pytest.mark.parametrize("keys", [{"one_shot": True}, {"batch": 1}], ids=str)
def test_work_that_ends_while_it_cannot_be_paused_does_not_run_again(simulate, keys):
    def refuse(_ref):
        raise RuntimeFailure("cannot pause the container")

    sim = simulate("a")
    sim.runtimes["a"].pause = refuse
    sim.behave("job", exits_after=3)
    sim.apply({"name": "job"} | keys)
    sim.run(1)
    sim.operator.command("pause", ["job"])
    sim.run(2)
    sim.operator.command("start", ["job"])
    sim.run(8)
    assert (len(sim.runtimes["a"].starts), sim.services()["job"]["completed"]) == (1, 1)
