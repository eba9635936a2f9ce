"""Data under `up`, on this machine's Docker."""

import json
import os
import secrets
import signal

import pytest

from serviced_sched.model.errors import Unreachable
from tests.support.archives import MIB, SlowFile, archive_of, exported, halfway, noise, put
from tests.support.containers import remove_image
from tests.support.waiting import until


@pytest.fixture
def project(machine, docker_client, busybox_image):
    app = f"app-{secrets.token_hex(4)}"

    def write(name):
        script = "echo run >> /data/rows; cat /data/rows; exec sleep 999"
        service = {"name": name, "image": busybox_image, "command": ["sh", "-c", script]}
        return machine.write(
            "app.json", {"app": app, "services": [service | {"volumes": ["d:/data"]}]}
        )

    yield write
    label = {"label": f"serviced-sched.app={app}"}
    for container in docker_client.containers.list(all=True, filters=label):
        container.remove(force=True)
    for each in (
        *docker_client.volumes.list(filters=label),
        *docker_client.networks.list(filters=label),
    ):
        each.remove()


@pytest.fixture
def image_with_volume(docker_client, busybox_image):
    container = docker_client.containers.create(busybox_image, network_mode="none")
    container.commit("serviced-sched-test", tag := secrets.token_hex(6), changes="VOLUME /image")
    container.remove()
    yield (name := f"serviced-sched-test:{tag}")
    remove_image(docker_client.api, name)


def up(machine, *arguments):
    docker = {name: value for name, value in os.environ.items() if name.startswith("DOCKER_")}
    return machine.up(*arguments, **{"DOCKER_HOST": None} | docker)


def rows_of(machine, service):
    until(lambda: all(row["settled"] for row in machine.client.services()), what="the services")
    return machine.run("logs", service).out.count("run")


@pytest.mark.full
def test_a_second_cluster_is_refused_the_first_ones_volume_until_it_adopts_it(
    machine, project, tmp_path
):
    first = up(machine, project("db"))
    assert rows_of(machine, "db") == 1
    assert first.signal() == 0

    second = up(machine, project("db"), "--data-dir", tmp_path / "second")
    until(lambda: "another cluster" in machine.client.instances()[0]["reason"], what="the refusal")
    assert "foreign" in machine.run("volume", "list").out
    machine.run("volume", "adopt", "d", "--app", machine.client.services()[0]["app"])
    assert rows_of(machine, "db") == 2
    assert second.signal() == 0


@pytest.mark.full
def test_a_service_that_was_renamed_between_runs_keeps_its_data_to_itself(machine, project):
    assert up(machine, project("db")).signal() == 0
    second = up(machine, project("pg"))
    assert rows_of(machine, "pg") == 2
    assert [row["service"] for row in machine.client.instances()] == ["pg"]
    assert second.signal() == 0


@pytest.mark.full
def test_a_compose_volume_comes_in_and_is_backed_up(
    image_with_volume, machine, project, docker_client, busybox_image
):
    app = json.loads((machine.folder / project("db")).read_text())["app"]
    script = "cat /data/rows; touch /data/new && echo wrote; exec sleep 999"
    db = {"image": busybox_image, "user": "999", "command": ["sh", "-c", script]}
    db |= {"volumes": ["data:/data"], "stop_signal": "SIGKILL"}
    web = db | {"command": ["sleep", "999"], "depends_on": ["db"]}
    web |= {"image": image_with_volume, "volumes": ["/cache", "named:/named"]}
    declared = {"data": {}, "named": {"name": f"{app}-named"}}
    compose = {"name": app, "services": {"db": db, "web": web}, "volumes": declared}
    machine.write("compose.yaml", compose)
    running, client = up(machine, "--hosts", 2), machine.client
    labels = {"serviced-sched.app": app}  # The fixture removes what has this label.
    before = docker_client.containers.run(
        busybox_image,
        ["sh", "-c", "mkdir /data; echo from-compose > /data/rows; chown -R 999 /data"],
        detach=True,
        labels=labels,
        network_mode="none",
    )
    before.wait()
    (machine.folder / "cp.tar").write_bytes(b"".join(before.get_archive("/data")[0]))

    machine.run("apply", ".", "--no-start")
    done = machine.run("volume", "import", "data", "cp.tar", "--host", "host-2")
    assert "from the archive's folder data, into" in done.out
    put(client, f"{app}-named", {".": None})
    machine.run("start", "--app", app, "--wait")
    until(lambda: machine.run("logs", "db").out.split() == ["from-compose", "wrote"])
    assert client.instances("db")[0]["host"] == "host-2"

    kept = {"rows": b"from-compose\n", "new": b""}
    machine.run("pause", "db", "--wait")
    assert exported(client, "data") == kept
    machine.run("stop", "--app", app, "--wait")
    others = [row for row in client.volumes() if row["app"] == app and row["name"] != "data"]
    assert sorted(row["kind"] for row in others) == ["anonymous", "image", "volume"]
    for row in others:
        put(client, row["name"], kept)
        assert exported(client, row["name"]) == kept

    volumes = [f"serviced-sched.host-2.{app}.data:/data"]
    stranger = docker_client.containers.run(
        busybox_image, "sleep 999", detach=True, labels=labels, volumes=volumes, network_mode="none"
    )
    assert (
        f"in use by {stranger.name}"
        in machine.run("volume", "export", "data", "x.tar", status=1).err
    )
    stranger.remove(force=True)

    file = SlowFile(archive_of({"rows": noise(12 * MIB)}))
    with halfway(client.import_volume, "data", file, replace=True) as importing:
        running.signal(signal.SIGKILL)
        assert isinstance(importing.exception(60), Unreachable)
    up(machine)
    assert exported(machine.client, "data") == kept
