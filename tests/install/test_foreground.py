"""`bootstrap`, `join` and `leave` in the foreground, on loopback with a real ZooKeeper."""

import pytest

from tests.support.local import IDLE

pytestmark = pytest.mark.full


def test_hosts_start_again_as_plain_agents_and_keep_their_instances(loopback_cluster):
    cluster = loopback_cluster
    a = cluster.bootstrap("a")
    [w] = cluster.join_hosts("w")
    app = cluster.deploy({"name": "idle", "host": "w"} | IDLE)
    [before] = cluster.report("ps")
    zookeeper = a.zookeeper.folder.process_id()

    assert (a.stop(), w.stop()) == (0, 0)
    cluster.join(a.start(), w.start())
    cluster.settle(app)
    [after] = cluster.report("ps")
    assert (after["container"], after["restarts"]) == (before["container"], 0)
    assert a.zookeeper.folder.process_id() == zookeeper
