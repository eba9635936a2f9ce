import pytest

from serviced_sched.agent.leader import background
from serviced_sched.model import limits
from tests.support.local import IDLE
from tests.support.stage import Stage, host
from tests.support.waiting import until

SERVICES = [
    {"name": "small", "instances": 2, "memory": "3G"} | IDLE,
    {"name": "big", "memory": "6G"} | IDLE,
]


@pytest.fixture
def offline(machine):
    hosts = [{"name": name, "cores": 8, "memory": "8G"} for name in "ab"]
    return "plan", "--cluster", machine.write("c.json", {"hosts": hosts, "services": SERVICES})


def test_a_plain_plan_says_that_the_leader_would_try_the_solver(machine, offline):
    report = machine.json(*offline, status=1)
    assert "--optimize" in report["warnings"][0]
    assert "optimization" not in report


def test_optimizing_a_snapshot(machine, offline):
    report = machine.json(*offline, "--optimize", "--time-limit", "20.5")
    found = report["optimization"]
    assert (len(report["placements"]), report["pending"], report["warnings"]) == (3, [], [])
    assert (found["status"], found["ordinary_placed"], found["gap"]) == ("optimal", 2, 0)
    assert "Solver: 3 of 3 placed, 2 hosts in use" in machine.run(*offline, "--optimize").out


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--fewest-hosts"], "add --optimize"),
        (["--optimize", "--time-limit", "0"], "above 0"),
        (["--optimize", "--time-limit", "soon"], "not a duration"),
    ],
)
def test_bad_options(machine, offline, options, message):
    assert message in machine.run(*offline, *options, status=2).err


def test_applying_on_the_fewest_hosts(app):
    file = app.file(web={"instances": 3, "memory": "1M"})
    result = app.machine.json("apply", file, "--optimize", "--fewest-hosts", "--wait")
    assert result["optimization"]["status"] == "optimal"
    assert len({row["host"] for row in app.instances()}) == 1


def test_a_saved_plan_carries_its_placements(app):
    file = app.file(web={"instances": 3, "memory": "1M"})
    report = app.machine.json("plan", file, "--optimize", "--fewest-hosts", "--out", "exact.plan")
    app.machine.run("apply", "--plan", "exact.plan", "--wait")
    planned = [row["host"] for row in report["placements"] if row["app"] == app.name]
    assert [row["host"] for row in app.instances()] == planned == planned[:1] * 3


def test_the_leader_uses_the_solver_by_itself(tmp_path, monkeypatch):
    # On a busy machine the solver could miss the budget, and the leader would go on without it.
    monkeypatch.setattr(background, "LEADER_BUDGET", 50)
    monkeypatch.setattr(background, "_TIME_LIMIT", 40)
    small, big = {"name": "small", "instances": 3, "memory": "3G"}, {"name": "big", "memory": "6G"}
    with Stage(tmp_path, [host(name, gigabytes=8) for name in "abc"]) as stage:
        stage.apply("shop", small, big)
        assert [row["state"] for row in stage.client.instances()] == ["running"] * 4


def test_a_proposal_that_is_too_large_for_one_record_is_still_followed(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "PROPOSAL_SIZE", limits.PROPOSAL_SIZE._replace(most=100))
    web = {"name": "web", "instances": 8, "memory": "1G", "image": "web"}
    with Stage(tmp_path, [host(name, gigabytes=8) for name in "abc"]) as stage:
        stage.client.apply({"app": "shop", "services": [web]}, optimize={"fewest_hosts": True})
        until(lambda: all(row["settled"] for row in stage.client.services()))
        placed = [row["host"] for row in stage.client.instances()]
        assert placed == placed[:1] * 8
