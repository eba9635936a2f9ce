"""`hold` and `release`, with the real leader."""

import pytest

from tests.support.builders import reasons

HELD_REASON = "waiting for `release default.web`, as it is held"
CHECK = {"test": "true", "interval": "1s", "start_period": "20s"}


def web(image="v1", **keys):
    return {"name": "web", "image": image, "instances": 2, "healthcheck": CHECK} | keys


def deploy_and_hold(sim, *services, **top):
    sim.apply(*services, **top)
    sim.run(2)
    sim.operator.command("hold", ["web"])
    return sim.containers("web")


def release(sim, seconds=5):
    sim.operator.command("release", ["web"])
    sim.run(seconds)


def test_nothing_is_placed_or_updated_until_the_service_is_released(sim):
    policy = {"deadline": "30s", "failure_action": "rollback"}
    before = deploy_and_hold(sim, web(update_config=policy))
    sim.apply(web("v2", instances=3, update_config=policy))
    sim.run(100, tick=20)
    assert (sim.containers("web"), reasons(sim.snapshot(), "web")[2]) == (before, HELD_REASON)
    release(sim)
    assert (sim.images("web"), sim.jobs()) == (["v2"] * 3, [("rollout", "done")])


@pytest.mark.parametrize("standby", [False, True])
def test_a_lost_instance_is_repaired_only_on_release(sim, standby):
    deploy_and_hold(sim, web(instances=1, standby=standby))
    sim.kill_agent("a")
    sim.run(600, tick=100)
    assert (sim.placed("web"), reasons(sim.snapshot(), "web")) == ([(0, "a")], {0: HELD_REASON})
    release(sim)
    assert (0, "b") in sim.placed("web")


def test_a_held_service_can_still_be_scaled_down_stopped_and_removed(sim):
    deploy_and_hold(sim, web())
    sim.operator.scale("web", 1)
    sim.run(2)
    assert sim.healthy("web") == 1
    for verb in ("stop", "start", "remove"):
        sim.operator.command(verb, ["web"])
        sim.run(2)
        assert sim.healthy("web") == 0
    assert sim.services() == {}


def test_a_drain_names_the_hold_and_continues_after_the_release(sim):
    before = deploy_and_hold(sim, web())
    job = sim.drain("a")["job"]
    sim.run(3)
    assert "its service is held" in sim.job(job)["blocked"][0]["reason"]
    assert sim.containers("web") == before
    release(sim)
    assert sim.job(job)["state"] == "done"


def test_a_held_service_blocks_no_start_level_and_takes_no_job_slot(sim):
    sim.operator.configure({"max-running-jobs": 1})
    deploy_and_hold(sim, web(start_level=1), web(name="api"))
    sim.apply(web("v2", instances=3, start_level=1))
    sim.run(1)
    sim.apply(web("v2", name="api", instances=3))
    sim.run(5)
    assert (sim.images("web"), sim.images("api")) == (["v1"] * 2, ["v2"] * 3)


@pytest.mark.parametrize("order", ["stop-first", "start-first"])
@pytest.mark.parametrize("turns", range(1, 9))
def test_a_hold_in_the_middle_of_a_replacement_leaves_no_instance_down(sim, order, turns):
    sim.behave("v2", healthy_after=2)
    sim.apply(web(update_config={"order": order}))
    sim.run(1)
    sim.apply(web("v2", update_config={"order": order}))
    for _ in range(turns):
        sim.turn()
    sim.operator.command("hold", ["web"])
    sim.change_leader()
    sim.run(6, tick=2)
    assert sim.healthy("web") == 2
    assert "v1" in sim.images("web")
    release(sim, 10)
    assert sim.images("web") == ["v2"] * 2


def test_a_held_service_is_not_preempted(simulate):
    sim = simulate("a")
    before = deploy_and_hold(sim, web(memory="4G"), pools=[{"name": "default", "preempt": True}])
    sim.apply(web(name="urgent", instances=1, priority=9))
    sim.run(5)
    assert sim.containers("web") == before
    release(sim)
    assert sim.healthy("urgent") == 1


def test_a_drain_does_not_stop_a_held_per_host_service(sim):
    before = deploy_and_hold(sim, web(instances="per-host"))
    job = sim.drain("a")["job"]
    sim.run(3)
    assert sim.containers("web") == before
    assert "its service is held" in sim.job(job)["blocked"][0]["reason"]


def test_the_update_of_a_held_service_does_not_block_a_drain_of_other_services(sim):
    deploy_and_hold(sim, web(), web(name="api", instances=3))
    sim.apply(web("v2"))
    sim.run(1)
    job = sim.drain("a")["job"]
    sim.run(5)
    assert "a" not in dict(sim.placed("api")).values()
    assert "its service is held" in sim.job(job)["blocked"][0]["reason"]
    release(sim, 10)
    assert sim.jobs() == [("rollout", "done"), ("drain", "done")]


def update_until_stopping(sim, **keys):
    """Runs an update until an old instance is told to stop, but its worker has not seen that."""
    keys |= {"update_config": {"order": "stop-first"}}
    sim.apply(web(**keys))
    sim.run(1)
    sim.apply(web("v2", **keys))
    for _ in range(20):
        sim.leader.step(sim.scheduler.cluster)
        if any(assignment.goal == "stop" for assignment in sim.snapshot().assignments()):
            return keys
        for _, worker in sim.workers.values():
            worker.step(sim.now)
    raise AssertionError("no instance was told to stop")


@pytest.mark.parametrize(
    "steps", ["hold apply", "apply hold", "hold restart", "restart hold", "hold revert"]
)
def test_a_change_while_the_old_instance_stops_leaves_no_held_instance_down(sim, steps):
    keys = update_until_stopping(sim)
    for step in steps.split():
        if step == "apply":
            sim.apply(web("v3", **keys))
        elif step == "revert":
            sim.apply(web("v1", **keys))
        else:
            sim.operator.command(step, ["web"])
        sim.leader.step(sim.scheduler.cluster)
    sim.run(3)
    assert (sim.healthy("web"), sim.images("web")) == (2, ["v1", "v2"])
    release(sim)
    last = "v3" if "apply" in steps else "v1" if "revert" in steps else "v2"
    assert sim.images("web") == [last] * 2


def test_with_no_hold_a_superseded_successor_never_runs(sim):
    keys = update_until_stopping(sim)
    seen = set()
    sim.invariants.append(lambda: seen.update(sim.images("web")))
    sim.apply(web("v3", **keys))
    sim.leader.step(sim.scheduler.cluster)
    sim.run(5)
    assert (seen, sim.images("web")) == ({"v1", "v3"}, ["v3"] * 2)
