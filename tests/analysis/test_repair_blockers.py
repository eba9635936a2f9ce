"""Losses for which there is room, but which the leader would not repair by itself."""

from pathlib import Path

import pytest
from msgspec.structs import replace

from serviced_sched.api.dashboard.assessment import assess_cluster
from serviced_sched.api.metrics import redundancy_metrics
from serviced_sched.formats.load import load_snapshot
from serviced_sched.model.cluster import Settings
from serviced_sched.model.control_plane import ControlPlane
from serviced_sched.model.host import Cordon, Pool
from serviced_sched.model.report import AssignmentReport, HostReport
from serviced_sched.operations.plan import edits_report
from serviced_sched.operations.redundancy import check_report
from tests.support.builders import cluster, redefine, service
from tests.support.local import Machine
from tests.support.operations import capacity_report

FAULTS = Path(__file__).parents[1] / "data/faults"
BRAKE, LIMITS_ONLY = FAULTS / "check-brake.yaml", FAULTS / "check-limits-only.yaml"


def blocked(snapshot, label="host", **control_plane):
    known = ControlPlane(**{name: frozenset(hosts) for name, hosts in control_plane.items()})
    failures = check_report(snapshot, 0, label, 10, known)["failures"]
    assert all(failure["verdict"] == "blocked" for failure in failures)
    return {failure["lose"]: failure["blocked_by"] for failure in failures}


def shop(db_hosts="b", **db):
    services = [service("web", depends_on=("db",)), service("db", **db)]
    return cluster("abc", services, {"web": "a", "db": db_hosts})


def metrics(snapshot):
    return {
        (sample.name.removeprefix("serviced_sched_"), *sample.labels.values()): sample.value
        for family in redundancy_metrics(assess_cluster(snapshot, 0))
        for sample in family.samples
    }


def test_check_plan_and_capacity_all_report_the_brake(tmp_path):
    with Machine(tmp_path) as machine:
        checked = machine.run("check", "--lose", "zone", "--cluster", BRAKE, status=1).out
        planned = machine.run("plan", "--without", "zone=x", "--cluster", BRAKE, status=1).out
        room = machine.json("capacity", "--memory", "1G", "--lose", "zone", "--cluster", BRAKE)
        assert machine.run("check", "--cluster", BRAKE).out.startswith("Redundant")
    assert "Not redundant: 1 blocked of 2 checked" in checked
    assert all("the brake stops repairs" in text for text in (checked, planned, room["blocker"]))
    assert (room["fit"], room["fit_redundant"]) == (31, 0)


def test_the_check_follows_the_brakes_settings_and_ignores_cordoned_hosts():
    snapshot = load_snapshot(BRAKE)[0]
    assert blocked(snapshot, "zone") == {"x": ["brake"]}
    snapshot.settings = Settings(brake_share=0.6)
    assert blocked(snapshot, "zone") == {}
    snapshot.settings = Settings()
    snapshot.hosts["b"] = replace(snapshot.hosts["b"], cordon=Cordon("b"))
    assert blocked(snapshot, "zone") == {}


def test_a_brake_that_is_on_blocks_its_hosts_and_any_further_loss():
    snapshot = cluster("abcde", [service("web", 2)], {"web": "ac"})
    for name in "ab":
        snapshot.hosts[name] = replace(snapshot.hosts[name], unreachable_since=-999)
    assert blocked(snapshot) == {"a": ["brake"], "c": ["brake"]}


def test_instances_that_reserve_nothing_are_not_called_redundant(tmp_path):
    with Machine(tmp_path) as machine:
        result = machine.run("check", "--cluster", LIMITS_ONLY)
        assert machine.json("check", "--cluster", LIMITS_ONLY)["unreserved"] == 2
    assert result.out.startswith("Fits by reservations only: no memory is reserved for 2 instances")
    assert "chk.db" in result.err
    assert metrics(load_snapshot(LIMITS_ONLY)[0])["instances_unreserved",] == 2


def test_the_metrics_cover_the_label_that_a_pool_requires():
    snapshot = load_snapshot(BRAKE)[0]
    snapshot.pools["default"] = Pool("default", redundancy="zone")
    found = metrics(snapshot)
    assert (found["redundant", "host"], found["redundant", "zone"]) == (1, 0)
    assert (found["unrepaired_losses", "blocked"], found["unrepaired_losses", "stuck"]) == (1, 0)


def test_the_only_scheduler_cannot_repair_its_own_loss():
    snapshot = shop()
    assert blocked(snapshot, schedulers=["a"]) == {"a": ["scheduler"]}
    assert blocked(snapshot, schedulers=["a", "b"]) == blocked(snapshot, schedulers=["x"]) == {}
    only_a = ControlPlane(frozenset("a"))
    [row] = edits_report(snapshot, [], 0, without=["a"], control_plane=only_a)["blocked"]
    assert "no scheduler would be left" in row["reason"]


def test_nothing_is_repaired_after_a_loss_that_takes_the_quorum():
    snapshot = shop()
    assert blocked(snapshot, schedulers="ab", voters="a") == {"a": ["quorum"]}
    assert blocked(snapshot, schedulers="abx", voters="abx") == {}
    assert blocked(snapshot, voters="axy", failed_voters="x") == {"a": ["quorum"]}
    assert blocked(snapshot, voters="axyvw", failed_voters="x") == {}


def test_a_restored_store_repairs_nothing():
    snapshot = shop()
    snapshot.restored = True
    assert blocked(snapshot) == {"a": ["restored"], "b": ["restored"]}
    assert len(edits_report(snapshot, [], 0, without=["a"])["blocked"]) == 1


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, {}),
        ({"held": True}, {"b": ["held"]}),
        ({"on_disconnect": "wait"}, {"b": ["on_disconnect"]}),
        ({"on_disconnect": "stop"}, {}),
        ({"state": "stopped"}, {"a": ["dependency"]}),
        ({"instances": 0}, {"a": ["dependency"]}),
    ],
)
def test_a_repair_is_blocked_by_the_services_settings_or_by_its_dependency(fields, expected):
    snapshot = shop(**fields)
    assert blocked(snapshot) == expected
    assert (capacity_report(snapshot, 0, memory="1G")["fit_redundant"] == 0) == bool(expected)


@pytest.mark.parametrize(("health", "hosts"), [("starting", []), ("unhealthy", ["a"])])
def test_only_a_dependency_that_is_failing_blocks_a_repair(health, hosts):
    snapshot = shop()
    snapshot.reports["b"] = HostReport({1: AssignmentReport("running", health)})
    assert list(blocked(snapshot)) == hosts


def test_a_per_host_dependency_that_runs_nowhere_else_blocks_a_repair():
    snapshot = shop("a", instances="per-host", requires="name = a")
    assert blocked(snapshot) == {"a": ["dependency"]}
    redefine(snapshot, "db", requires="")
    assert blocked(snapshot) == {}


def test_new_instances_that_would_wait_add_no_redundant_capacity():
    snapshot = cluster("abc", [service("db", 0, on_disconnect="wait")])
    report = capacity_report(snapshot, 0, "db")
    assert (report["fit"], report["fit_redundant"]) == (24, 0)
