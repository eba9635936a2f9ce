"""The tags that keep recent builds from `docker image prune`."""

import secrets

import pytest

from serviced_sched.runtime.docker import kept_images
from tests.runtime.servers import _layer


@pytest.fixture
def builds(docker_client):
    made = [docker_client.api.import_image_from_data(_layer()) for _ in range(3)]
    ids = [line[line.index("sha256:") :][:71] for line in made]
    yield ids
    for image in docker_client.images.list():
        if image.id in ids:
            image.remove(force=True)


def test_the_builds_that_were_used_last_are_kept(docker_client, builds, monkeypatch):
    monkeypatch.setattr(kept_images, "KEPT_BUILDS", 2)
    first, second, third = builds
    name = f"test-{secrets.token_hex(4)}"
    for build in (first, second, first, third):
        kept_images.keep_build(docker_client.api, f"{name}:latest", build)
    tagged = {image.id for image in docker_client.images.list(kept_images.KEPT_REPOSITORY)}
    assert tagged & set(builds) == {first, third}
