import secrets
from contextlib import contextmanager

import pytest

from serviced_sched.runtime.docker.runtime import DockerRuntime
from serviced_sched.runtime.process.runtime import ProcessRuntime
from tests.support.containers import remove_cluster
from tests.support.debugging import open_site


@contextmanager
def _with_web(folder, runtime, image=""):
    with open_site(folder, runtime, image) as site:
        site.admin.set_secret("shop", "key", "open-sesame")
        uses = [{"source": "key", "environment": "KEY"}]
        site.deploy("web", instances=2, environment={"COLOUR": "red"}, secrets=uses)
        yield site


@pytest.fixture(scope="session")
def processes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("debug")
    runtime = ProcessRuntime("debug", "w1", "127.0.0.1", folder / "runtime")
    try:
        with _with_web(folder, runtime) as site:
            yield site
    finally:
        for copy in runtime.observe():
            runtime.remove(copy.ref)


@pytest.fixture(scope="session")
def containers(tmp_path_factory, docker_client, busybox_image):
    cluster = secrets.token_hex(6)
    runtime = DockerRuntime(cluster, "w1", "127.0.0.1")
    try:
        with _with_web(tmp_path_factory.mktemp("debug"), runtime, busybox_image) as site:
            yield site
    finally:
        remove_cluster(docker_client, cluster)


@pytest.fixture(params=["processes", pytest.param("containers", marks=pytest.mark.full)])
def site(request):
    return request.getfixturevalue(request.param)
