import pytest

from tests.support.local import IDLE, Machine
from tests.support.waiting import until

SNAPSHOT = """
services:
  - {name: db, memory: 6G}
  - {name: web, instances: 2, memory: 1G}
  - {name: batch, cpu: 3}
  - {name: hog, cpu: 3, memory: 5G}
hosts:
  - {name: a, cores: 4, memory: 8G}
  - {name: b, cores: 4, memory: 8G}
placements:
  - {service: db, host: a}
  - {service: web, index: 0, host: a}
  - {service: batch, host: a}
  - {service: web, index: 1, host: b}
  - {service: hog, host: b}
"""
WITH_A_DEAD_HOST = """
services: [{name: db, volumes: ["data:/data"], image: db}]
hosts: [{name: a}, {name: b, state: lost}]
placements: [{service: db, host: b}]
data: [{service: db, index: 0, host: b}]
"""


@pytest.fixture
def offline(machine):
    file = machine.write("cluster.yaml", SNAPSHOT)
    return lambda *words, **options: machine.run(*words, "--cluster", file, **options)


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """A separate cluster of two hosts, because a drain disturbs every app."""
    with Machine(tmp_path_factory.mktemp("pair")) as machine:
        machine.up("--hosts", 2, "--cores", 4, "--memory", "4G")
        yield machine


@pytest.fixture
def deploy(pair):
    def deploy(**services):
        entries = [{"name": name} | IDLE | keys for name, keys in services.items()]
        pair.run("apply", pair.write("app.json", {"services": entries}), "--wait")

    yield deploy
    pair.run("remove", "--app", "default", "--wait")
    pair.run("uncordon", "host-1", "host-2")


def hosts_of(machine, name):
    return [row["host"] for row in machine.client.instances(name)]


def states(machine):
    return [row[1] for row in machine.run("hosts").rows[1:]]


def test_a_drain_of_a_snapshot_says_what_moves_and_what_is_blocked(offline):
    lines = offline("drain", "a", status=1).out.splitlines()
    assert lines[0] == "web/0 moves: a -> b"
    assert any(line.startswith("db/0 blocked: b lacks ") for line in lines)
    assert lines[-1] == "Plan: 1 move, 2 blocked. Nothing was changed."
    report = offline("drain", "a", "--dry-run", "--wait", "-o", "json", status=1).json
    assert [(m["service"], m["from"], m["to"]) for m in report["moves"]] == [("web", "a", "b")]
    assert {row["service"] for row in report["blocked"]} == {"db", "batch"}


def test_ignoring_soft_rules_lists_each_waiver_and_waives_no_memory(offline):
    out = offline("drain", "a", "--ignore-soft", status=1).out
    assert "batch/0 moves: a -> b" in out
    assert out.count("waived for ") == out.count("waived for batch/0: ") == 1
    assert "db/0 blocked: " in out


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ("reschedule web/0", 0, "web/0 moves: a -> b"),
        ("reschedule db", 1, "db/0 blocked: "),
        ("reschedule web", 2, "web has 2 instances; name one, like web/0"),
        ("reschedule web/7", 2, "is not on a host"),
        ("reschedule web/0 --to a", 1, "is on a already"),
        ("reschedule web/0 --to z", 2, "no host named 'z'"),
        ("reschedule web/0 --to=", 2, "--to is empty"),
        ("drain aa", 2, "did you mean a?"),
        ("drain a --timeout soon", 2, "--timeout"),
        ("remove-host a", 1, "stop its agent"),
    ],
)
def test_host_commands_give_the_right_status_and_message(offline, words, status, message):
    result = offline(*words.split(), status=status)
    assert message in result.out + result.err


def test_a_host_with_data_is_removed_only_by_force(machine):
    words = ["remove-host", "b", "--cluster", machine.write("dead.yaml", WITH_A_DEAD_HOST)]
    assert "--force" in machine.run(*words, status=1).err
    result = machine.run(*words, "--force")
    assert ["start", "db/0", "b", "->", "a"] in [row[:5] for row in result.rows]
    assert result.out.endswith("b: would be removed\n")


def test_one_unknown_name_leaves_every_host_uncordoned(pair):
    assert "did you mean host-" in pair.run("cordon", "host-1", "hots-2", status=2).err
    assert states(pair) == ["ready", "ready"]


def test_a_cordoned_host_gets_no_work_until_an_instance_is_sent_back(pair, deploy):
    assert pair.run("cordon", "host-1").out == "host-1: cordoned\n"
    assert pair.json("cordon", "host-1") == [{"host": "host-1", "changed": False}]
    deploy(web={})
    assert (states(pair), hosts_of(pair, "web")) == (["cordoned", "ready"], ["host-2"])
    assert "cordoned: host-1" in pair.run("doctor").out
    assert "cordoned" in pair.run("reschedule", "web", "--wait", status=1).out

    pair.run("uncordon", "host-1")
    assert pair.json("reschedule", "web", "--dry-run")["job"] is None
    assert "reschedule web: done, 1/1" in pair.run("reschedule", "web", "--wait").err
    assert hosts_of(pair, "web") == ["host-1"]


def test_a_blocked_drain_says_so_at_once_and_finishes_when_room_appears(pair, deploy):
    deploy(db={"memory": "3G"}, hog={"memory": "3G"})
    [home] = hosts_of(pair, "db")
    pair.run("drain", home, "--dry-run", status=1)
    assert states(pair) == ["ready", "ready"]

    waiting = pair.start("drain", home, "--wait")
    until(lambda: "db/0 blocked: " in waiting.out and "db/0 blocked: " in waiting.err)
    assert "draining" in states(pair)
    assert "1 stalled" in pair.run("status").out
    job, *row = pair.run("jobs").rows[-1]
    assert row[:3] == ["drain", home, "stalled"]
    assert "db/0 blocked: " in pair.run("jobs", "show", job).out
    assert "The job goes on" in pair.run("jobs", "watch", job, "--timeout", 0, status=1).err

    pair.run("stop", "hog")
    assert waiting.process.wait(60) == 0
    assert home not in hosts_of(pair, "db")
    assert pair.run("jobs", "cancel", job).out == f"job {job}: unchanged (done)\n"


def test_a_cancelled_drain_fails_its_watcher_and_leaves_the_cordon(pair, deploy):
    deploy(db={"host": "host-1"})
    job = pair.json("drain", "host-1", status=1)["job"]
    assert pair.run("jobs", "cancel", job).out == f"job {job}: cancelling\n"
    assert pair.json("jobs", "watch", job, status=1)["state"] == "cancelled"
    assert states(pair) == ["cordoned", "ready"]
