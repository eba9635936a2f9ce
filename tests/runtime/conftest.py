import secrets
import time
from contextlib import closing, suppress

import pytest
from docker.errors import NotFound

from serviced_sched.runtime.docker.runtime import DockerRuntime
from serviced_sched.runtime.process.runtime import ProcessRuntime
from tests.runtime.benches import Bench, FakeBench
from tests.runtime.servers import Registry
from tests.support import programs
from tests.support.containers import imported_busybox, remove_cluster
from tests.support.current_docker import ENGINE, SETTINGS
from tests.support.docker_host import DockerHost
from tests.support.fake_runtime import FakeRuntime
from tests.support.testbed import open_network


@pytest.fixture(params=["in_docker", "as_process", "in_memory"])
def bench(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["in_docker", "as_process"])
def real(request):
    return request.getfixturevalue(request.param)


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


@pytest.fixture(scope="module", params=["usual", pytest.param("current", marks=pytest.mark.full)])
def own_host(request, tmp_path_factory):
    """A simulated host with a Docker daemon and a network namespace of its own."""
    engine = (ENGINE, SETTINGS) if request.param == "current" else ()
    if engine and not ENGINE.exists():
        programs.missing("A current Docker", "run `scripts/install-test-programs --full`")
    with open_network() as network:
        nodes, private = (network.add("own"), network.add("hub")), tmp_path_factory.mktemp("own")
        with closing(DockerHost("own", *nodes, private, *engine)) as host:
            host.power_on()
            host.start_docker()
            with imported_busybox(host.docker) as host.image:
                yield host


@pytest.fixture
def on_own_host(own_host, monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", own_host.docker_url)
    bench = Bench(
        lambda cluster, host: DockerRuntime(cluster, host, "127.0.0.1"),
        image=own_host.image,
        pull_policy="never",
    )
    bench.api = own_host.docker.api
    yield bench
    for cluster in bench.clusters:
        remove_cluster(own_host.docker, cluster)


@pytest.fixture
def with_ndots(own_host):
    """Sets up the host's resolver as in a Kubernetes pod."""
    path = own_host.path("/etc/resolv.conf")
    usual = path.read_text()
    path.write_text(f"{usual}search pod.test\noptions ndots:5\n")
    yield
    path.write_text(usual)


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
