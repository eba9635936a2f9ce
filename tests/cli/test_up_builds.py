"""`up` follows a moved tag, as `apply` does."""

import os
import secrets

import pytest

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
