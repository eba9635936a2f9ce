"""All instances of a version run the same build of its image. These tests use a virtual clock."""

from dataclasses import replace

import msgspec
import pytest

from serviced_sched.agent.worker.builds import LEADER_WAIT
from serviced_sched.model.errors import BadInput
from serviced_sched.operations.edits import edits_for_apply, planned_builds
from serviced_sched.planning.reported_builds import BuildRecorder
from serviced_sched.store import layout
from serviced_sched.store.cache import StoreCache
from serviced_sched.store.interface import Put
from tests.support.builders import definitions
from tests.support.operations import Commands, history_report, plan_report

ONE, TWO = f"sha256:{'1' * 64}", f"sha256:{'2' * 64}"
WEB = {"name": "web", "image": "box", "instances": 2}
KEY = "default.web"


def tag(sim, build, hosts="abc"):
    for host in hosts:
        sim.runtimes[host].load("box", build)


def wanted(build=None, **keys):
    return replace(definitions(WEB | keys), builds={KEY: (build,)} if build else {})


def apply(sim, build=None, **keys):
    """Applies the service as the API does once it has found this build for the tag."""
    (change,) = sim.operator.apply(wanted(build, **keys))["changes"]
    sim.run(30)
    return change["change"], change["fields"]


def running(sim):
    seen = (each for runtime in sim.runtimes.values() for each in runtime.observe())
    return sorted(each.build[0] for each in seen if each.state == "running")


@pytest.mark.parametrize("found", [ONE, None], ids=["found by the API", "reported by a worker"])
def test_only_an_apply_follows_a_moved_tag(sim, found):
    tag(sim, ONE)
    apply(sim, found)
    containers = sim.containers()
    assert apply(sim, ONE) == apply(sim) == ("unchanged", [])
    assert sim.containers() == containers

    tag(sim, TWO)
    sim.operator.scale("web", 3)
    sim.operator.command("restart", ["web"])
    sim.run(60)
    assert running(sim) == [ONE] * 3
    assert not set(containers) & set(sim.containers())

    assert apply(sim, TWO, instances=3) == ("changed", ["image"])
    assert running(sim) == [TWO] * 3
    sim.operator.rollback("web")
    sim.run(60)
    assert running(sim) == [ONE] * 3
    assert [row["digest"] for row in history_report(sim.snapshot(), "web")] == [ONE, TWO, ONE]
    assert sim.services()["web"]["digest"] == ONE


def test_another_change_keeps_the_build_when_the_tag_cannot_be_checked(sim):
    tag(sim, ONE)
    apply(sim)
    tag(sim, TWO)
    assert apply(sim, environment={"N": "2"}) == ("changed", ["environment"])
    assert running(sim) == [ONE] * 2


def test_a_container_that_was_deleted_comes_back_as_the_same_build(sim):
    tag(sim, ONE)
    apply(sim)
    tag(sim, TWO)
    for runtime in sim.runtimes.values():
        for seen in runtime.observe():
            runtime.remove(seen.ref)
    for host in "abc":
        sim.start_agent(host)
    sim.run(10)
    assert running(sim) == [ONE] * 2


def test_hosts_with_different_images_never_start_different_builds(simulate):
    sim = simulate("ab")
    tag(sim, ONE, "a")
    tag(sim, TWO, "b")
    builds = set()
    sim.invariants.append(lambda: builds.update(running(sim)))
    apply(sim, instances="per-host")
    assert builds == {ONE}
    assert [row["state"] for row in sim.ps()] == ["running", "failed"]


def test_a_leader_that_names_no_build_delays_a_start_only_briefly(sim, monkeypatch):
    monkeypatch.setattr(BuildRecorder, "step", lambda _: [])
    tag(sim, ONE)
    apply(sim)
    assert sim.starts("web") == [LEADER_WAIT] * 2


def test_containers_from_before_an_upgrade_stay_and_report_their_build(simulate, monkeypatch):
    sim = simulate("ab")
    tag(sim, ONE, "a")
    tag(sim, TWO, "b")
    with monkeypatch.context() as released:
        released.setattr(BuildRecorder, "step", lambda _: [])
        apply(sim)
    containers = sim.containers()
    sim.change_leader()
    sim.run(30)
    assert sim.services()["web"]["digest"] == ONE
    assert apply(sim, ONE) == ("unchanged", [])
    assert sim.containers() == containers
    same, other = (row["reason"] for row in sim.ps())
    assert same == ""
    assert other.startswith("it runs build 222222222222, and its version has 111111111111")


def test_a_build_that_an_old_agent_dropped_is_recorded_again(sim):
    tag(sim, ONE)
    apply(sim)
    key, service = layout.key(layout.SERVICES, KEY), sim.snapshot().services[KEY]
    data = layout.encode(msgspec.structs.replace(service, reported_build=""))
    sim.store.commit([Put(key, data, sim.store.read([key])[key].version)])
    sim.run()
    assert sim.services()["web"]["digest"] == ONE


def test_format_1_records_a_build_outside_the_task(sim):
    snapshot = sim.snapshot()
    snapshot.format = 1
    (edit,) = edits_for_apply(snapshot, wanted(ONE), False, 0)
    assert (edit.after.build, edit.after.task) == (ONE, wanted().services[0].task)


def test_a_saved_plan_applies_the_build_that_it_showed(sim):
    tag(sim, ONE)
    report = plan_report(sim.snapshot(), wanted(ONE), False, sim.now)
    assert report["changes"][0]["digest"] == ONE
    tag(sim, TWO)
    builds = planned_builds(wanted(), report["expect"])
    sim.operator.apply(replace(wanted(), builds=builds), expect=report["expect"])
    sim.run(10)
    assert running(sim) == [ONE] * 2
    with pytest.raises(BadInput, match="a build of another image"):
        planned_builds(wanted(), {KEY: f"absent other@{ONE}"})


@pytest.mark.parametrize(("first", "then"), [(None, ONE), (ONE, None)])
def test_applying_again_over_an_unreadable_record_replaces_nothing(sim, first, then):
    tag(sim, ONE)
    apply(sim, first)
    containers, key = sim.containers(), layout.key(layout.SERVICES, KEY)
    sim.store.commit([Put(key, b"{", sim.store.read([key])[key].version)])
    sim.operator = Commands(sim.store, StoreCache(sim.store, sim.clock, lambda: None), sim.clock)
    apply(sim, then)
    assert sim.containers() == containers
