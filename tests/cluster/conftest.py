import pytest

from tests.support.cluster import Cluster


@pytest.fixture
def cluster(tmp_path, zookeeper, docker_client, busybox_image):
    """With no agents yet. It asks for the image so that the image outlasts its containers."""
    with Cluster(tmp_path, zookeeper.address, docker_client) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def module_cluster(tmp_path_factory, zookeeper, docker_client, busybox_image):
    with Cluster(tmp_path_factory.mktemp("cluster"), zookeeper.address, docker_client) as cluster:
        yield cluster


@pytest.fixture
def service(busybox_image):
    """Makes a definition: by default a web server, or else a line of shell."""

    def define(name, script=None, **keys):
        command = {"command": ["sh", "-c", script]} if script else {}
        return {"name": name, "image": busybox_image} | command | keys

    return define
