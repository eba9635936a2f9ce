import json
import os
import signal
import stat
from contextlib import closing

import httpx
import pytest

from serviced_sched.store import layout
from serviced_sched.store.interface import Put
from serviced_sched.store.sqlite import SqliteDatabase
from tests.support.containers import INDEX_PAGE, remove_cluster
from tests.support.local import EXAMPLES, IDLE
from tests.support.programs import free_port
from tests.support.waiting import until


def page_of(row):
    [port] = row["ports"]
    return httpx.get(f"http://{port['address']}:{port['published']}", trust_env=False).text


def settled(machine):
    until(lambda: all(row["settled"] for row in machine.client.services()), what="the services")
    return machine.client.instances()


def sleepers(machine):
    return sorted(process.pid for process in machine.sleepers())


def idle_file(machine, **keys):
    return machine.write("idle.json", {"services": [{"name": "web"} | IDLE | keys]})


def test_the_demo_serves_http_without_docker_until_ctrl_c(machine):
    machine.write(machine.address_file, "left by an older run")
    machine.address_file.chmod(0o644)
    up = machine.up(EXAMPLES / "demo.yaml", "--hosts", 3)
    rows = settled(machine)

    assert len(rows) == 7
    for row in rows:
        assert page_of(row) == f"{row['service']}/{row['index']} on {row['host']}\n"
        assert f"demo.{row['service']}/{row['index']}" in up.out
    assert len({row["host"] for row in rows if row["service"] == "web"}) == 3
    assert len({row["host"] for row in rows if row["service"] == "batch"}) == 1

    assert stat.S_IMODE(machine.address_file.stat().st_mode) == 0o600
    assert machine.server.startswith("http://127.0.0.1:")
    assert f"Dashboard: {machine.server}/ " in up.out
    assert machine.token not in up.out + up.err
    hosts = machine.run_apart("hosts", "-o", "json", SERVICED_SCHED_SERVER=None).json
    assert [(host["name"], host["state"]) for host in hosts] == [
        (f"host-{number}", "ready") for number in (1, 2, 3)
    ]

    assert len(machine.instance_processes()) >= 7
    assert up.signal(signal.SIGINT) == 0
    until(lambda: not machine.instance_processes(), timeout=5, what="no process to be left")
    assert not machine.address_file.exists()
    assert "Traceback" not in up.err


@pytest.mark.full
def test_services_counts_and_hosts_survive_a_restart(machine):
    up = machine.up(idle_file(machine), "--hosts", 2)
    machine.run("scale", "web", 2, "--wait")
    before = [(row["index"], row["host"]) for row in settled(machine)]
    cluster = machine.client.status()["cluster"]
    assert up.signal(signal.SIGTERM) == 0
    assert not sleepers(machine)

    up = machine.up()
    assert [(row["index"], row["host"]) for row in settled(machine)] == before
    assert len(machine.await_sleepers(2)) == 2
    assert machine.client.status()["cluster"] == cluster
    assert up.signal(signal.SIGHUP) == 0

    smaller = machine.start("up", "--hosts", 1)
    until(lambda: "is up at" in smaller.out)
    assert "this cluster had 2 hosts" in smaller.err
    assert smaller.signal() == 0  # while it still waits for the services


@pytest.mark.full
def test_processes_are_adopted_after_sigkill(machine):
    file = idle_file(machine, instances=3)
    up = machine.up(file, "--hosts", 3)
    before = [(row["id"], row["container"], row["started_at"]) for row in settled(machine)]
    pids = [process.pid for process in machine.await_sleepers(3)]
    assert len(pids) == 3
    up.signal(signal.SIGKILL)

    up = machine.up(file, "--hosts", 3)
    machine.run("scale", "web", 4, "--wait")  # by now every worker has looked at its host
    after = [(row["id"], row["container"], row["started_at"]) for row in settled(machine)]
    assert after[:3] == before
    assert len(machine.await_sleepers(4)) == 4
    assert set(pids) < set(sleepers(machine))
    assert up.signal() == 0
    assert not sleepers(machine)


@pytest.mark.full
def test_a_second_up_needs_a_data_dir_of_its_own(machine):
    address = f"127.0.0.1:{free_port()}"
    machine.up("--listen", address)
    first = machine.address_file.read_text()
    assert json.loads(first)["server"] == f"http://{address}"

    refusal = machine.run_apart("up", status=2).err
    assert "--data-dir" in refusal
    assert "in use by another process" in refusal
    assert machine.address_file.read_text() == first

    second = machine.up("--data-dir", "elsewhere")
    assert machine.server != f"http://{address}"
    assert second.signal() == 0
    assert machine.address_file.read_text() == first
    assert machine.json("status", "--server", address)["leader"] == "host-1"


def test_a_service_with_an_image_runs_in_docker_until_ctrl_c(
    machine, docker_client, busybox_image, request
):
    docker = {name: value for name, value in os.environ.items() if name.startswith("DOCKER_")}
    web = {"name": "web", "image": busybox_image, "ports": [8080], "healthcheck": {"http": 8080}}
    up = machine.up(
        machine.write("web.json", {"services": [web]}), **{"DOCKER_HOST": None} | docker
    )
    cluster = machine.client.status()["cluster"]
    request.addfinalizer(lambda: remove_cluster(docker_client, cluster))
    ours = {"label": f"serviced-sched.cluster={cluster}"}

    [row] = settled(machine)
    assert page_of(row) == INDEX_PAGE
    [container] = docker_client.containers.list(filters=ours)
    assert container.id.startswith(row["container"])
    assert up.signal() == 0
    assert not docker_client.containers.list(all=True, filters=ours)


@pytest.mark.full
def test_a_bad_file_starts_nothing_not_even_what_was_stored(machine):
    trace = machine.folder / "trace"
    up = machine.up(idle_file(machine, command=f"echo started >> '{trace}'; exec sleep 600"))
    until(lambda: trace.exists() and trace.read_text())
    settled(machine)
    assert up.signal() == 0

    for keys, message in [
        ("memroy: 1G", "did you mean memory?"),
        ("command: run, depends_on: [bad]", "bad -> bad"),
        ("cpu: 1", "nothing to run"),
    ]:
        machine.write("bad.yaml", f"services:\n- {{name: bad, {keys}}}")
        result = machine.run_apart("up", "bad.yaml", status=2)
        assert result.err.startswith("error: bad.yaml:2: ")
        assert message in result.err
        assert result.out == ""
    assert trace.read_text() == "started\n"
    assert not machine.address_file.exists()


def test_a_data_dir_of_a_newer_version_is_left_alone(machine):
    path = machine.folder / "newer" / "store.sqlite"
    with closing(SqliteDatabase(path)) as database:
        database.connect().commit([Put(layout.CLUSTER, b'{"id": "c", "format": 999}', None)])
    result = machine.run_apart("up", idle_file(machine), "--data-dir", "newer", status=2)
    assert "upgrade" in result.err
    with closing(SqliteDatabase(path)) as database:
        assert not database.connect().read([layout.key(layout.SERVICES, "default.web")])


@pytest.mark.parametrize(
    ("flag", "value"), [("--hosts", 0), ("--memory", "lots"), ("--listen", "127.0.0.1:70000")]
)
def test_a_bad_flag_is_named(machine, flag, value):
    assert flag in machine.run_apart("up", flag, value, status=2).err
