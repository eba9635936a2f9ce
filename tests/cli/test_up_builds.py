"""`up` builds images and follows a moved tag, as `apply` does."""

import json
import os
import secrets

import pytest

from serviced_sched.client import Blocked
from tests.support.containers import remove_cluster
from tests.support.waiting import until

pytestmark = pytest.mark.full


def test_up_makes_a_version_of_a_moved_tag(machine, docker_client, busybox_image, request):
    docker = {name: value for name, value in os.environ.items() if name.startswith("DOCKER_")}
    name = f"moving-{secrets.token_hex(4)}"
    file = machine.write("web.json", {"services": [{"name": "web", "image": name}]})
    source = docker_client.containers.create(busybox_image)
    request.addfinalizer(source.remove)
    builds = []

    for _ in range(2):
        image = source.commit(name, message=secrets.token_hex(4))
        request.addfinalizer(lambda image=image: image.remove(force=True))
        builds.append(image.id)
        up = machine.up(file, **{"DOCKER_HOST": None} | docker)
        cluster = machine.client.status()["cluster"]
        request.addfinalizer(lambda cluster=cluster: remove_cluster(docker_client, cluster))
        until(lambda: machine.client.services()[0]["settled"])
        (row,) = machine.client.instances()
        assert docker_client.containers.get(row["container"]).image.id == image.id
        assert [version["digest"] for version in machine.client.history("web")] == builds
        assert up.signal() == 0


def test_up_builds_and_shows_edits_at_once(machine, docker_client, busybox_image, request):
    docker = {name: value for name, value in os.environ.items() if name.startswith("DOCKER_")}
    docker = {"DOCKER_HOST": None} | docker
    app, project = f"live{secrets.token_hex(4)}", machine.folder / "project"
    (project / "site").mkdir(parents=True)
    (project / "site" / "page").write_text("1")
    (project / "Dockerfile").write_text(f"FROM {busybox_image}\nRUN echo {app} > /built\n")
    web = {"build": ".", "command": "sleep 999", "init": True}
    services = {"web": web | {"volumes": ["./site:/www:ro", "./data:/data"]}}
    (project / "compose.json").write_text(json.dumps({"name": app, "services": services}))

    up = machine.up(project / "compose.json", **docker)
    request.addfinalizer(lambda: docker_client.images.get(f"{app}-web").remove(force=True))
    cluster = machine.client.status()["cluster"]
    request.addfinalizer(lambda: remove_cluster(docker_client, cluster))
    until(lambda: machine.client.services()[0]["settled"])
    container = docker_client.containers.get(machine.client.instances()[0]["container"])
    (project / "site" / "page").write_text("2")
    assert container.exec_run("cat /built /www/page").output.decode().split() == [app, "2"]
    assert (project / "data").is_dir()

    assert "unchanged" in machine.run("apply", project / "compose.json", **docker).out

    # Here the only copy of an image is Docker's, so a rollback depends on that.
    first = container.image
    (project / "Dockerfile").write_text(f"FROM {busybox_image}\nRUN echo {app} 2 > /built\n")
    machine.run("apply", project / "compose.json", "--wait", **docker)
    assert machine.client.rollback("web", dry_run=True)["warnings"] == []
    until(lambda: not docker_client.containers.list(all=True, filters={"id": container.id}))
    first.remove(force=True)
    with pytest.raises(Blocked, match="which is on no live host"):
        machine.client.rollback("web")
    assert up.signal() == 0
