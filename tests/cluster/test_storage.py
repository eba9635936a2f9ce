"""Data on hosts that each have their own Docker daemon."""

from pathlib import Path

import pytest

from tests.support.waiting import until

FAULTS = Path(__file__).parents[1] / "data/faults"
WAIT = ("--wait", "--timeout", 120)


def on_this_testbed(testbed, name, folder):
    """Copies a file from FAULTS, with its folders moved to a place that the test owns."""
    path = testbed.private.with_name(name)
    path.write_text((FAULTS / name).read_text().replace("/srv/faults", str(folder)))
    return path


def rows_of(testbed, app, service):
    (container,) = testbed.docker.running(app, service)
    script = "cat /data/rows 2>/dev/null || true"
    return until(lambda: testbed.docker.execute(container, script).split(), what="its rows")


def reason_of(testbed, service):
    return " ".join(row["reason"] for row in testbed.client.instances(service))


def test_volumes_outlive_updates_and_only_volume_remove_deletes_them(testbed):
    _, b = testbed.start("a", "b")
    file = FAULTS / "image-volume-erased.yaml"
    testbed.run("apply", file, *WAIT)
    testbed.run("apply", file, *WAIT, environment={"N": "2"})
    assert rows_of(testbed, "vol", "db") == rows_of(testbed, "vol", "anon") == ["run-1", "run-2"]
    volumes = {row["kind"]: row for row in testbed.report("volume", "list")}
    assert {kind: row["services"] for kind, row in volumes.items()} == {
        "image": ["db"],
        "anonymous": ["anon"],
    }

    name, host = volumes["image"]["name"], testbed.hosts[volumes["image"]["host"]]
    assert "is in use" in testbed.run("volume", "remove", name, "--yes", status=1).stderr
    testbed.run("stop", "db", *WAIT)
    assert (
        "nothing was removed" in testbed.run("volume", "remove", name, input="n\n", status=1).stderr
    )
    assert len(host.docker.volumes.list(filters={"name": name})) == 1
    testbed.run("volume", "remove", name, input="y\n")
    assert host.docker.volumes.list(filters={"name": name}) == []

    b.host.docker.volumes.create("legacy")
    external = {"source": "legacy", "target": "/data", "external": True}
    app = testbed.deploy({"name": "old", "image": "box:1", "volumes": [external]})
    assert [container.host for container in testbed.docker.running(app)] == ["b"]


@pytest.mark.full
def test_a_volume_that_was_deleted_by_hand_fails_the_start(testbed):
    (a,) = testbed.start("a")
    testbed.deploy({"name": "db", "image": "box:1", "volumes": ["data:/data"]}, app="shop")
    testbed.run("stop", "db", *WAIT)
    a.host.docker.volumes.get("serviced-sched.a.shop.data").remove()
    testbed.run("start", "db")
    until(lambda: "its data is missing" in reason_of(testbed, "db"), what="the failure")
    assert "serviced-sched.a.shop.data" in reason_of(testbed, "db")
    assert (a.host.docker.volumes.list(), testbed.docker.running("shop")) == ([], [])


@pytest.mark.full
@pytest.mark.parametrize("runtime", ["process", "docker"])
@pytest.mark.parametrize("kind", ["disk", "bind"])
def test_a_share_that_is_not_mounted_fails_the_start(testbed, runtime, kind):
    (a,) = testbed.start("a", runtime=["docker", "process"])
    share, server = testbed.private / "nas", testbed.private / "server"
    a.host.run("mkdir", share, server)
    a.host.run("mount", "-t", "tmpfs", "tmpfs", server)
    a.host.run("mount", "--bind", server, share)
    disk = {"source": "d", "target": "/data", "size": "1G"}
    service = {
        "name": "db",
        "image": "box:1" if runtime == "docker" else "",
        "command": ["sh", "-c", "echo boot >> $SERVICED_SCHED_DIR/data/log; exec sleep 999"],
        "volumes": [disk if kind == "disk" else f"{share}:/data"],
    }
    store = {"name": "nas", "path": str(share), "size": "10G", "shared": True}
    testbed.deploy(
        {key: value for key, value in service.items() if value}, app="d", datastores=[store]
    )

    a.host.run("umount", "--lazy", share)
    testbed.run("restart", "db")
    until(lambda: "its data is missing" in reason_of(testbed, "db"), what="the failure")
    assert str(share) in reason_of(testbed, "db")
    assert list(a.host.path(share).iterdir()) == []

    a.host.run("mount", "--bind", server, share)
    testbed.settle("d")
    (log,) = a.host.path(server).rglob("log")
    assert log.read_text() == "boot\nboot\n"


@pytest.mark.full
def test_the_old_writer_of_a_bind_mount_stops_first(testbed, tmp_path):
    testbed.start("a", "b", runtime=["process"])
    (tmp_path / "data").mkdir()
    file = on_this_testbed(testbed, "bind-data-two-writers.yaml", tmp_path)
    testbed.run("apply", file, *WAIT)
    file.write_text(file.read_text().replace('V: "1"', 'V: "2"'))
    testbed.run("apply", file, *WAIT)
    assert (tmp_path / "data/writers").read_text().split() == ["start", "stop", "start"]


@pytest.mark.full
def test_a_shared_disk_gets_no_second_writer_when_its_agent_stops(testbed, tmp_path):
    testbed.start("s", role="scheduler")
    agents = {
        each.host.name: each for each in testbed.start("a", "b", role="worker", runtime=["process"])
    }
    (tmp_path / "nas2").mkdir()
    testbed.run("apply", on_this_testbed(testbed, "two-writers.yaml", tmp_path), *WAIT)
    (first,) = (row["host"] for row in testbed.client.instances("db"))
    agents[first].stop()
    until(lambda: f"declare-dead {first}" in reason_of(testbed, "db"), what="the grace to end")
    (log,) = (tmp_path / "nas2").rglob("log")
    assert {line.split()[1] for line in log.read_text().splitlines()} == {first}
