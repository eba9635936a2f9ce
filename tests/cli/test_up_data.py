"""Data under `up`, on this machine's Docker."""

import os
import secrets

import pytest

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
