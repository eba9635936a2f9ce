import secrets
import time
from contextlib import suppress

import pytest
from docker.errors import NotFound

from serviced_sched.runtime.docker.runtime import DockerRuntime
from serviced_sched.runtime.process.runtime import ProcessRuntime
from tests.runtime.benches import Bench, FakeBench
from tests.runtime.servers import Registry
from tests.support.containers import remove_cluster
from tests.support.fake_runtime import FakeRuntime


@pytest.fixture
def in_docker(docker_client, busybox_image):
    bench = Bench(
        lambda cluster, host: DockerRuntime(cluster, host, "127.0.0.1"),
        image=busybox_image,
        pull_policy="never",
    )
    yield bench
    for cluster in bench.clusters:
        remove_cluster(docker_client, cluster)
    label = f"serviced-sched.host={bench.host}"
    for volume in docker_client.volumes.list(filters={"label": label}):
        volume.remove()


@pytest.fixture
def registry(docker_client):
    registry = Registry(docker_client.version()["Arch"])
    yield registry
    registry.close()
    with suppress(NotFound):
        docker_client.api.remove_image(docker_client.images.get(registry.image).id, force=True)


@pytest.fixture
def as_process(tmp_path):
    bench = Bench(lambda cluster, host: ProcessRuntime(cluster, host, "127.0.0.1", tmp_path))
    yield bench
    bench.remove_all()


@pytest.fixture
def in_memory():
    runtime = FakeRuntime(time.time)
    return FakeBench(lambda cluster, host: runtime, image=secrets.token_hex(4))
