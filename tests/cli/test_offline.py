import gc

import pytest

from serviced_sched.cli import offline
from serviced_sched.model.errors import BadInput
from tests.support.zenoss import write_zenoss_tree

CLUSTER = """\
app: shop
services:
  - name: web
    image: nginx:1.27
    instances: 3
    cpu: 0.5
    memory: 512M
    strategy: prefer-separate
    pool: default
    oversubscribe: false
pools:
  - {name: default, overcommit: {cpu: 4}}
hosts:
  - name: a1
    cores: 8
    memory: 32G
    pool: default
    labels: {zone: a, disk: ssd}
placements:
  - {service: web, index: 0, host: a1}
"""


@pytest.fixture
def cluster(machine):
    return "--cluster", machine.write("cluster.yaml", CLUSTER)


def test_plan_lists_the_whole_resulting_state(machine, cluster):
    plan = machine.json("plan", *cluster)
    assert plan["placements"] == [
        {"app": "shop", "service": "web", "index": index, "host": "a1"} for index in range(3)
    ]
    assert [(a["action"], a["index"]) for a in plan["actions"]] == [("start", 1), ("start", 2)]
    assert plan["pending"] == []
    assert machine.run(*cluster, "plan").out.endswith("Plan: 2 to start.\n")


def test_plan_exits_with_1_and_the_reason_when_something_would_wait(machine, cluster):
    file = machine.write("big.yaml", "services: [{name: big, instances: 3, memory: 20G}]")
    pending = machine.json("plan", file, *cluster, status=1)["pending"]
    assert [(row["service"], row["index"]) for row in pending] == [("big", 1), ("big", 2)]
    assert "memory" in pending[0]["reason"]
    assert "big/1 and 1 more" in machine.run("plan", file, *cluster, status=1).out


def test_reports_read_a_snapshot(machine, cluster):
    assert [(row["host"], row["state"]) for row in machine.json("ps", *cluster)] == [
        ("a1", "running"),
        (None, "pending"),
        (None, "pending"),
    ]
    [host] = machine.json("hosts", *cluster)
    assert (host["state"], host["capacity"]["cpu"], host["reserved"]["cpu"]) == ("ready", 32, 0.5)
    assert machine.run("hosts", *cluster).rows[1][-1] == "disk=ssd,zone=a"
    assert machine.run("services", *cluster).rows[1][:3] == ["shop.web", "running", "1/3"]
    status = machine.json("status", *cluster)
    assert (status["leader"], status["instances"]) == (None, {"running": 1, "pending": 2})
    assert ["Hosts:", "1", "ready"] in machine.run("status", *cluster).rows


def test_a_snapshot_of_a_snapshot_is_the_same_cluster(machine, cluster):
    text = machine.run("snapshot", *cluster).out
    assert machine.json("plan", "--cluster", "-", stdin=text) == machine.json("plan", *cluster)


def test_ages_are_measured_from_the_snapshots_time(machine):
    text = CLUSTER.replace("host: a1}", "host: a1, status: {started_at: 1000}}") + "time: 1300"
    assert machine.run("ps", "--cluster", "-", stdin=text).rows[1][-1] == "5m"


def test_convert_gives_bytes_and_cores(machine, cluster):
    [web] = machine.json("convert", cluster[1])["services"]
    assert (web["memory"], web["cpu"]) == (512 << 20, 0.5)


@pytest.mark.parametrize(
    ("old", "new", "line", "message"),
    [
        ("memory: 512M", "memroy: 512M", 7, "did you mean memory?"),
        ("host: a1}", "host: a2}", 20, "there is no host a2"),
        ("service: web", "service: db", 20, "has no service db"),
        ("prefer-separate", "prefer-seperate", 3, "did you mean prefer-separate?"),
        ("oversubscribe: false", "depends_on: [web]", 3, "cycle: web -> web"),
        ("overcommit: {cpu: 4}", "strategy: pakc", 12, "did you mean pack?"),
    ],
)
def test_a_bad_snapshot_is_refused_with_file_and_line(machine, old, new, line, message):
    machine.write("bad.yaml", CLUSTER.replace(old, new))
    for command in ("plan", "ps"):
        result = machine.run(command, "--cluster", "bad.yaml", "-o", "json", status=2)
        assert result.err.startswith(f"error: bad.yaml:{line}: ")
        assert message in result.err
        assert result.out == ""


def test_warnings_stay_out_of_the_json(machine, cluster):
    result = machine.run("plan", cluster[1], *cluster, "-o", "json")
    assert result.err.startswith("warning: cluster.yaml: its hosts and placements are ignored")
    assert len(result.json["placements"]) == 3


def test_a_large_serviced_tree_is_planned(machine):
    tree = write_zenoss_tree(machine.folder, "zenoss", "run")
    hosts = [{"name": name, "cores": 8, "memory": "32G"} for name in "abc"]
    plan = machine.json("plan", tree, "--cluster", machine.write("hosts.json", {"hosts": hosts}))
    assert len(plan["changes"]) == 35
    assert {row["host"] for row in plan["placements"]} == {"a", "b", "c"}


def test_an_imported_value_that_cannot_be_stored_names_its_own_file(machine, cluster):
    machine.write("old/service.json", {"Name": "old"})
    web = {"Name": "web", "Command": "run", "ImageID": "web", "MemoryLimit": 1000}
    machine.write("old/web/service.json", web)
    for command in (["convert"], ["apply"], ["plan", *cluster]):
        assert machine.run(*command, "old", status=2).err.startswith("error: old/web/service.json")


def test_plan_will_not_save_over_its_own_input(machine, cluster):
    assert "would be lost" in machine.run("plan", *cluster, "--out", "./cluster.yaml", status=2).err
    assert (machine.folder / "cluster.yaml").read_text() == CLUSTER
    assert "cannot be written" in machine.run("plan", *cluster, "--out", "no/where", status=2).err


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is not a saved plan"),
        (CLUSTER, "is not a saved plan"),
        ('{"plan_format": 1}', "is not a saved plan"),
        ('{"x": ' + "[" * 100_000, "is not a saved plan"),
        ('{"plan_format": 2, "steps": []}', "newer version"),
    ],
    ids=["empty", "definitions", "partial", "deep", "newer"],
)
def test_a_bad_saved_plan_is_refused(machine, text, message):
    refusal = machine.run("apply", "--plan", machine.write("saved", text), status=2).err
    assert refusal.startswith("error: saved: ")
    assert message in refusal


def test_apply_takes_either_files_or_a_plan(machine):
    assert "name the files" in machine.run("apply", status=2).err
    assert "give it alone" in machine.run("apply", "a.yaml", "--plan", "saved", status=2).err


def test_garbage_collection_is_paused_only_while_a_snapshot_loads(monkeypatch, tmp_path):
    def load(*_):
        raise BadInput(f"collecting: {gc.isenabled()}")

    monkeypatch.setattr(offline, "load_snapshot", load)
    with pytest.raises(BadInput, match="collecting: False"):
        offline.SnapshotFile(tmp_path / "cluster.yaml")
    assert gc.isenabled()
