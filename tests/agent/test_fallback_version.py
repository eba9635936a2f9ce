"""While an update cannot go on, new instances run the last version that rolled out."""

from pathlib import Path

import pytest
import yaml

from serviced_sched.model.job import Filter
from serviced_sched.model.service import KEPT_VERSIONS
from tests.support.builders import definitions, host

FAULTS = Path(__file__).parents[1] / "data" / "faults"


def web(image, **keys):
    return {"name": "web", "image": image, "instances": 2} | keys


def freeze(sim):
    return sim.operator.add_filter(Filter("", "pause"))


def stall_by_crashing(sim, new):
    sim.behave("v2", exits_after=0, exit_code=1)
    sim.apply(new)


def stall_by_deadline(sim, new):
    sim.behave("v2", healthy_after=10**6)
    sim.apply(new | {"healthcheck": {"test": "true", "start_period": "1h"}})
    sim.run(700, tick=50)


def pause_update(sim, new):
    freeze(sim)
    sim.apply(new)


def queue_update(sim, new):
    sim.apply({"name": "other", "image": "v1"})
    sim.run()
    sim.behave("bad", pullable=False)
    (first,) = sim.apply({"name": "other", "image": "bad"})["jobs"]
    sim.queueing(after=[f"{first}:done"]).apply(definitions(new))


def cancel_update(sim, new):
    rule = freeze(sim)
    (job,) = sim.apply(new)["jobs"]
    sim.operator.cancel(job)
    sim.run()
    sim.operator.remove_filter(rule["id"])


def reject_update(sim, new):
    pause_update(sim, new)
    sim.operator.add_filter(Filter("", "reject", priority=-1))


WAYS_TO_BLOCK = [
    stall_by_crashing,
    stall_by_deadline,
    pause_update,
    queue_update,
    cancel_update,
    reject_update,
]


def new_images(sim, since):
    """Returns the images of web's assignments that are not in the snapshot `since`."""
    now = sim.snapshot()
    new = {assignment.id: assignment for assignment in now.assignments()}
    for assignment in since.assignments():
        new.pop(assignment.id, None)
    with sim.cache.current() as cache:
        return [
            cache.tasks[each.revision].image
            for each in new.values()
            if each.service.endswith(".web")
        ]


@pytest.mark.parametrize("block_update", WAYS_TO_BLOCK)
def test_scaling_up_starts_the_old_version(sim, block_update):
    sim.apply(web("v1"))
    sim.run(10)
    block_update(sim, web("v2"))
    sim.run(20)
    before = sim.snapshot()
    for count in (3, 4):
        sim.operator.scale("web", count)
        sim.run(10)
    assert new_images(sim, before) == ["v1", "v1"]


@pytest.mark.parametrize("standby", [False, True])
@pytest.mark.parametrize("block_update", WAYS_TO_BLOCK)
def test_a_repair_starts_the_old_version(simulate, block_update, standby):
    sim = simulate("abcd")
    sim.apply(web("v1", standby=standby))
    sim.run(10)
    block_update(sim, web("v2", standby=standby))
    sim.run(20)
    _, lost = sim.placed("web")[-1]
    sim.kill_agent(lost)
    sim.runtimes.pop(lost)
    sim.run(80, tick=4)
    rows = [row for row in sim.ps("web") if row["index"] == 1 and row["state"] != "standby"]
    assert [(row["ready"], row["outdated"]) for row in rows] == [(True, True)]


def test_a_drain_does_not_bypass_a_freeze(sim):
    sim.apply(web("v1"))
    sim.run(10)
    sim.operator.add_filter(Filter("", "pause", "kind = rollout"))
    sim.apply(web("v2"))
    sim.drain("a")
    sim.run(30)
    assert "a" not in dict(sim.placed("web")).values()
    assert sim.images("web") == ["v1", "v1"]


def test_the_port_of_the_old_version_is_claimed_and_the_update_later_continues(simulate):
    sim = simulate("ab")
    sim.apply(web("v1", instances=1, ports=["80:80"]))
    sim.run(10)
    rule = freeze(sim)
    sim.apply(web("v2", instances=3, ports=["81:80"]))
    sim.run(10)
    assert [each.claims for each in sim.snapshot().assignments()] == [("port:80/tcp",)] * 2
    assert "port 80" in sim.ps("web")[-1]["reason"]
    sim.operator.remove_filter(rule["id"])
    sim.add_host(host("c"))
    sim.run(90)
    assert sim.images("web") == ["v2"] * 3


def test_a_running_update_starts_the_new_version(sim):
    sim.apply(web("v1"))
    sim.run(10)
    sim.apply(web("v2", instances=3, update_config={"delay": "1m"}))
    sim.run(5)
    assert sim.images("web").count("v1") <= 2
    assert [row["outdated"] for row in sim.ps("web") if row["index"] == 2] == [False]


def test_the_old_version_is_kept_beyond_the_history_limit_and_with_no_instance_left(sim):
    sim.apply(web("v1"))
    sim.run(10)
    freeze(sim)
    for number in range(KEPT_VERSIONS + 2):
        sim.apply(web(f"v{number + 2}"))
        sim.run(1)
    sim.operator.scale("web", 0)
    sim.run(700, tick=100)
    sim.change_leader()
    sim.operator.scale("web", 1)
    sim.run(10)
    assert sim.images("web") == ["v1"]


def test_a_version_that_was_cancelled_halfway_has_not_rolled_out(sim):
    pace = {"instances": 3, "update_config": {"parallelism": 2, "delay": "1h"}}
    sim.apply(web("v1", **pace))
    sim.run(10)
    (job,) = sim.apply(web("v2", **pace))["jobs"]
    sim.run(20)
    sim.operator.cancel(job)
    sim.run()
    pause_update(sim, web("v3", instances=4))
    sim.run(10)
    assert sim.images("web") == ["v1", "v1", "v2", "v2"]


@pytest.mark.parametrize("row", ["scale-during-stall", "freeze"])
def test_scaling_up_starts_the_old_version_for_the_saved_fault_files(sim, row):
    document = yaml.safe_load((FAULTS / f"{row}.yaml").read_text())
    (service,) = document["services"]
    sim.apply(service | {"image": "v1"}, app=document["app"])
    sim.run(10)
    if row == "freeze":
        freeze(sim)
    else:
        sim.behave("v2", exits_after=0, exit_code=1)
    sim.apply(service | {"image": "v2"}, app=document["app"])
    sim.run(20)
    before = sim.snapshot()
    sim.operator.scale("web", service.get("instances", 1) + 2)
    sim.run(10)
    assert new_images(sim, before) == ["v1", "v1"]


def test_an_automatic_rollback_over_quota_is_reported(sim):
    policy = {"update_config": {"failure_action": "rollback"}}
    sim.apply(web("v1", cpu=2, **policy))
    sim.run(10)
    sim.behave("v2", exits_after=0, exit_code=1)
    sim.apply(web("v2", cpu=1, **policy))
    sim.operator.set_grant("default", {"cpu": 2})
    sim.run(60)
    assert sim.images("web") == ["v1", "v1"]
    assert "over its quota of 2" in sim.services()["web"]["rolled_back"]
    assert any("over its quota" in event.message for event in sim.events("operator"))
