"""Real containers' use reaches ZooKeeper, and steers new instances."""

import pytest

from tests.support.cluster import Cluster
from tests.support.waiting import until

M = 1024**2
# The limit holds the loop at a fifth of a core, and `dd` keeps its buffer since nothing reads it.
HOG = "dd if=/dev/zero bs=200M count=1 | while :; do :; done"


@pytest.fixture
def cluster(tmp_path, zookeeper, docker_client):
    """Its agents share one Docker daemon, and each measures only its own containers."""
    with Cluster(tmp_path, zookeeper.address, docker_client) as cluster:
        yield cluster


@pytest.fixture
def service(busybox_image):
    def define(name, script="exec sleep 600", **keys):
        task = {"image": busybox_image, "command": ["sh", "-c", script], "stop_grace_period": 0}
        return {"name": name} | task | keys

    return define


@pytest.mark.full
@pytest.mark.timeout(300)
def test_measured_use_replaces_a_limit_and_a_default(cluster, service):
    cluster.start("a", "b", cores=2, memory="1G")
    hog = service("hog", HOG, host="a", limits={"cpu": 0.2})
    app = cluster.deploy(hog, service("idle", host="b", limits={"memory": "900M"}))

    def estimates():
        return [cluster.client.explain(f"{app}.{name}")["estimate"] for name in ("hog", "idle")]

    def host_of_new_instance():
        # It reserves CPU, so that this machine's own load plays no part.
        new = cluster.deploy(service("new", cpu=0.01, memory="1M"))
        return cluster.docker.running(new)[0].host

    assert [each["memory_source"] for each in estimates()] == ["default", "limit"]
    assert host_of_new_instance() == "a"

    def is_measured():
        return all(e["cpu_source"] == e["memory_source"] == "measured" for e in estimates())

    until(is_measured, 120, what="the measured estimates")
    busy, idle = estimates()
    assert 0.1 <= busy["cpu"] <= 0.2
    assert 128 * M < busy["memory"] <= 224 * M
    assert idle["memory"] == 16 * M
    assert host_of_new_instance() == "b"
    stored = cluster.client.snapshot()["estimates"]
    assert [row["service"] for row in stored if row["app"] == app] == ["hog", "idle"]
