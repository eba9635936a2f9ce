"""Real containers' use reaches ZooKeeper, and steers new instances."""

import pytest

from tests.support.waiting import until

M = 1024**2
# The limit holds the loop at a fifth of a core, and `dd` keeps its buffer since nothing reads it.
HOG = "dd if=/dev/zero bs=200M count=1 | while :; do :; done"


@pytest.mark.full
@pytest.mark.timeout(300)
def test_measured_use_replaces_a_limit_and_a_default_and_outlasts_the_leader(cluster, service):
    agents = cluster.start("a", "b", cores=2, memory="1G")
    hog = service("hog", HOG, host="a", limits={"cpu": 0.2}, stop_grace_period=0)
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
    busy, idle = measured = estimates()
    assert 0.1 <= busy["cpu"] <= 0.2
    assert 128 * M < busy["memory"] <= 224 * M
    assert idle["memory"] == 16 * M
    assert host_of_new_instance() == "b"

    for agent in agents:
        agent.stop()
    cluster.join(*(agent.start() for agent in agents))
    assert [each["memory"] for each in estimates()] == [each["memory"] for each in measured]
    assert {row["service"] for row in cluster.client.snapshot()["estimates"]} == {"hog", "idle"}
