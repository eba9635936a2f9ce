"""A ZooKeeper with passwords is wiped, and the scheduler comes back as a new pod."""

import pytest

from tests.security.credentials import S, W
from tests.support.cluster import Cluster
from tests.support.waiting import until

WORKER = {"SERVICED_SCHED_ZOOKEEPER_WORKER_PASSWORD": W}
SCHEDULER = WORKER | {"SERVICED_SCHED_ZOOKEEPER_SCHEDULER_PASSWORD": S}


@pytest.mark.full
def test_the_new_scheduler_creates_no_cluster_while_old_workers_run(
    tmp_path, own_zookeeper, docker_client
):
    own_zookeeper.start()
    with Cluster(tmp_path, own_zookeeper.address, docker_client) as cluster:
        old = cluster.launch("old", role="scheduler", environment=SCHEDULER)
        worker = cluster.launch("w", role="worker", runtime="process", environment=WORKER)
        cluster.join(old, worker)
        old.stop()
        own_zookeeper.stop()
        own_zookeeper.wipe()
        own_zookeeper.start()
        until(lambda: "no longer holds" in worker.log())

        new = cluster.launch("new", role="scheduler", environment=SCHEDULER)

        assert new.exit_status() == 2
        assert "w belongs to cluster" in new.log()
