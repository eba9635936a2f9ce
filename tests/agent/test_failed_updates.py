"""What counts as a failure of a new version, and when waiting for a service is pointless."""

from pathlib import Path

import pytest

from serviced_sched.formats.load import load_definitions
from serviced_sched.formats.native.read import parse_definitions

FAULTS = Path(__file__).parents[1] / "data/faults"


def deploy(sim, image, **keys):
    """Applies this image with the defaults of a definition file."""
    web = {"name": "web", "image": image} | keys
    sim.operator.apply(parse_definitions({"services": [web]}), False)


def test_a_version_that_crashes_after_four_seconds_is_rolled_back(sim, monkeypatch):
    def apply():
        sim.operator.apply(load_definitions([FAULTS / "crashing-release.yaml"])[0], False)

    apply()
    sim.run(10)
    monkeypatch.setenv("CMD", "sleep 4; exit 1")
    apply()
    sim.run(4)
    assert not sim.services()["web"]["settled"]
    runtime = sim.runtimes["a"]
    runtime.crash(runtime.starts[-1][1])
    sim.run(15)
    row = sim.services()["web"]
    assert (row["settled"], row["rolled_back"]) == (True, "web/0 on a: exited with code 1")


def test_a_late_crash_counts_for_as_long_as_the_update_lasts(sim):
    deploy(sim, "v1", instances=9)
    sim.run(10)
    deploy(sim, "v2", instances=9)
    sim.run(20)
    runtime = sim.runtimes["a"]
    runtime.crash(next(ref for at, ref in runtime.starts if at > sim.now - 21))
    sim.run(120)
    assert sim.images("web").count("v1") >= 4
    assert sim.services()["web"]["failure"] == (
        "its update is stalled: web/0 on a: exited with code 1"
    )
    sim.operator.command("restart", ["web"])
    sim.run(90)
    assert (sim.images("web"), sim.services()["web"]["settled"]) == (["v2"] * 9, True)


@pytest.mark.parametrize("fault", ["reboot", "daemon", "killed while away"])
def test_a_host_fault_does_not_count_against_the_version(sim, fault):
    keys = {"instances": 3, "update_config": {"failure_action": "rollback"}}
    deploy(sim, "v1", **keys)
    sim.run(10)
    deploy(sim, "v2", **keys)
    sim.run(3)
    runtime = sim.runtimes["a"]
    assert runtime.images_running("web") == ["v2"]
    if fault != "daemon":
        sim.kill_agent("a")
    if fault == "killed while away":
        runtime.crash(runtime.starts[-1][1], 137)
    else:
        runtime.shut_down()
    sim.run(5)
    if fault != "daemon":
        sim.start_agent("a")
    sim.run(30)
    assert (sim.images("web"), sim.jobs()) == (["v2"] * 3, [("rollout", "done")])


def test_a_stall_is_not_a_failure_if_a_rollback_will_follow(sim):
    keys = {"update_config": {"failure_action": "rollback"}}
    sim.behave("bad", exits_after=2, exit_code=1)
    deploy(sim, "v1", **keys)
    sim.run(5)
    failures = set()
    sim.invariants.append(lambda: failures.add(sim.services()["web"]["failure"]))
    deploy(sim, "bad", **keys)
    sim.run(20)
    assert (failures, sim.images("web")) == ({None}, ["v1"])


def test_a_first_deploy_has_failed_once_it_keeps_crashing(simulate):
    sim = simulate("a")
    sim.behave("bad", exits_after=0.1, exit_code=2)
    deploy(sim, "bad")
    sim.run(8)
    assert sim.services()["web"]["failure"] is None
    sim.run(20)
    assert sim.services()["web"]["failure"] == "web/0: exited with code 2"


def test_a_service_that_waits_for_a_failed_migration_names_it(sim):
    sim.behave("migrate", exits_after=1, exit_code=3)
    migrate = {"name": "migrate", "one_shot": True, "restart_policy": {"condition": "none"}}
    sim.apply(migrate, {"name": "web", "depends_on": ["migrate"]})
    sim.run(3)
    assert sim.services()["web"]["failure"].startswith(
        "waiting for migrate, which has failed: migrate/0: exited with code 3"
    )
