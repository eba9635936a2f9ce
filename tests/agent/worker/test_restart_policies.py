"""Restart policies and one-shot services, on a virtual clock."""

from itertools import pairwise

import pytest

from tests.support.builders import host

MIGRATE = {"name": "migrate", "image": "m1", "one_shot": True}
WEB = {"name": "web", "image": "w1", "depends_on": ["migrate"]}


def apply_exiting_job(sim, code=1, after=2, **policy):
    sim.behave("job", exits_after=after, exit_code=code)
    sim.apply({"name": "job", "image": "job", "restart_policy": policy})


def states(sim, *names):
    return [row["state"] for row in sim.ps(*names)]


@pytest.mark.parametrize(
    ("condition", "code", "is_restarted"),
    [("any", 0, True), ("on-failure", 1, True), ("on-failure", 0, False), ("none", 1, False)],
)
def test_the_condition_decides_which_exits_are_restarted(sim, condition, code, is_restarted):
    apply_exiting_job(sim, code, condition=condition)
    sim.run(15)
    assert (len(sim.starts("job")) > 1, states(sim) != ["exited"]) == (is_restarted, is_restarted)


def test_attempts_are_counted_on_one_host_and_the_restart_command_resets_them(sim):
    apply_exiting_job(sim, after=0.1, max_attempts=4)
    sim.run(60)
    (row,) = sim.ps()
    assert (len(sim.starts("job")), row["host"], row["ready"]) == (5, "a", False)
    assert row["reason"] == "exited with code 1, and its max_attempts is 4"
    assert [event.kind for event in sim.events()].count("exited") == 5
    sim.operator.command("restart", ["job"])
    sim.run(60)
    assert len(sim.starts("job")) == 10


def test_a_run_as_long_as_the_window_resets_the_count(sim):
    apply_exiting_job(sim, after=6, max_attempts=1, window="5s")
    sim.run(40)
    assert len(sim.starts("job")) > 4


def test_a_delay_may_be_longer_than_any_back_off(sim):
    apply_exiting_job(sim, code=0, delay="10m")
    sim.run(1300, tick=10)
    assert [600 <= b - a <= 630 for a, b in pairwise(sim.starts("job"))] == [True, True]


def test_a_version_that_exits_for_good_halts_its_update(sim):
    web = {"name": "web", "instances": 3, "restart_policy": {"condition": "on-failure"}}
    sim.behave("bad", exits_after=0.1, exit_code=0)
    sim.apply(web | {"image": "good"})
    sim.run()
    sim.apply(web | {"image": "bad"})
    sim.run(20)
    assert sim.images("web") == ["good"] * 2
    assert "exited with code 0" in sim.services()["web"]["stalled"]


def deploy_and_migrate(sim, **keys):
    for image in ("m1", "m2"):
        sim.behave(image, exits_after=10, exit_code=0)
    sim.apply(MIGRATE | keys, WEB)
    sim.run(9)
    assert sim.ps("web")[0]["reason"] == "waiting for migrate to complete"
    sim.run(6)
    assert set(states(sim, "migrate")) == {"completed"}
    assert [row["settled"] for row in sim.services().values()] == [True, True]


def test_dependents_are_updated_only_after_the_new_version_has_completed(sim):
    deploy_and_migrate(sim, instances=2)
    sim.apply(MIGRATE | {"image": "m2", "instances": 2}, WEB | {"image": "w2"})
    sim.run(18)
    assert sim.images("web") == ["w1"]
    sim.run(15)
    assert (sim.images("web"), len(sim.starts("migrate"))) == (["w2"], 4)
    assert {state for _, state in sim.jobs()} == {"done"}


def test_a_one_shot_that_fails_is_retried_and_its_dependents_wait(sim):
    sim.behave("m1", exits_after=2, exit_code=3)
    sim.apply(MIGRATE, WEB)
    sim.run(8)
    assert (len(sim.starts("migrate")) > 1, sim.starts("web")) == (True, [])


def test_a_completed_one_shot_is_not_run_again_after_a_prune_a_new_agent_or_a_pause(sim):
    deploy_and_migrate(sim)
    runtime = sim.runtimes["a"]
    (done,) = (seen.ref for seen in runtime.observe() if seen.state == "exited")
    sim.kill_agent("a")
    runtime.remove(done)
    sim.start_agent("a")
    sim.change_leader()
    sim.run(5)
    sim.operator.command("pause", ["migrate"])
    sim.run()
    assert sim.services()["migrate"]["settled"]
    sim.operator.command("start", ["migrate"])
    sim.run(5)
    assert (len(sim.starts("migrate")), states(sim, "migrate")) == (1, ["completed"])


def test_a_drain_leaves_a_completed_one_shot_and_ends(sim):
    deploy_and_migrate(sim)
    sim.drain("a")
    sim.run(20)
    assert (states(sim, "migrate"), len(sim.starts("migrate"))) == (["completed"], 1)
    assert sim.jobs() == [("drain", "done")]


def test_a_running_one_shot_does_not_speed_up_the_workers_loop(sim):
    sim.apply(MIGRATE)
    sim.run(5)
    assert (states(sim), sim.workers["a"][1].is_busy) == (["running"], False)


def test_a_lost_host_does_not_hold_up_the_dependents_of_a_per_host_one_shot(sim):
    deploy_and_migrate(sim, instances="per-host")
    sim.kill_agent("c")
    sim.run(70, tick=5)
    sim.apply(MIGRATE | {"image": "m2", "instances": "per-host"}, WEB | {"image": "w2"})
    sim.run(30)
    assert sim.images("web") == ["w2"]


def test_dependents_wait_for_a_per_host_one_shot_on_a_new_host(simulate):
    sim = simulate("a")
    sim.behave("m1", exits_after=10, exit_code=0)
    sim.apply(WEB | {"instances": "per-host"}, MIGRATE | {"instances": "per-host"})
    sim.run(15)
    sim.add_host(host("b"))
    sim.run(5)
    assert sim.placed("web") == [(0, "a")]
    sim.run(10)
    assert sim.placed("web") == [(0, "a"), (1, "b")]


def test_a_one_shot_that_succeeds_on_a_later_try_does_not_mark_its_first_host_as_bad(sim):
    sim.behave("m1", exits_after=1, exit_code=1)
    sim.apply(MIGRATE)
    while len(sim.starts("migrate")) < 4 or states(sim) != ["restarting"]:
        sim.run(0.5, tick=0.5)
    sim.behave("m1", exits_after=1, exit_code=0)
    sim.run(10)
    assert [(row["state"], row["host"]) for row in sim.ps()] == [("completed", "b")]
    assert sim.snapshot().host_assignments["a"].suspicion is None


def test_a_runtime_that_is_down_is_not_taken_for_completion(sim):
    deploy_and_migrate(sim)
    sim.apply(MIGRATE | {"image": "m2"}, WEB)
    sim.run(3)
    sim.runtimes["a"].down = True
    sim.run(3)
    assert (states(sim, "migrate"), sim.jobs()) == (["unknown"], [("rollout", "running")])


def test_an_update_does_not_go_on_without_the_migration_that_was_rolled_back(sim):
    deploy_and_migrate(sim)
    sim.behave("bad", exits_after=1, exit_code=1)
    undone = {"image": "bad", "update_config": {"failure_action": "rollback"}}
    sim.apply(MIGRATE | undone, WEB | {"image": "w2"})
    sim.run(30)
    assert (states(sim, "migrate"), sim.images("web")) == (["completed"], ["w1"])
    assert "whose update failed" in sim.ps("web")[0]["reason"]
    sim.apply(MIGRATE | {"image": "m2"}, WEB | {"image": "w2"})
    sim.run(20)
    assert sim.images("web") == ["w2"]
