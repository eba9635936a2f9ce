"""Outages of ZooKeeper or of an agent, which must not disturb any container."""

import signal

import pytest
from kazoo.client import KazooClient

from serviced_sched.client import Unreachable
from serviced_sched.store import layout
from serviced_sched.store.interface import Put
from tests.support.waiting import until

SESSION = 4


@pytest.fixture
def relay(cluster):
    return cluster.relay()


@pytest.fixture
def host(cluster, relay):
    """Host a, which leads and reaches ZooKeeper through the relay.

    API calls go to b, which has room for a's instances.
    """
    b = cluster.launch("b", role="worker")
    a = cluster.launch("a", zookeeper=relay.address, session_timeout=SESSION)
    cluster.join(a, b)
    return a


def deploy_on_a(cluster, service, instances):
    # The instances are packed rather than pinned, so that the leader could move them.
    web = service("web", instances=instances, strategy="pack", memory="64M")
    app = cluster.deploy(web, pools=[{"name": "default", "grace": "10m"}])
    assert len(cluster.docker.running(app, host="a")) == instances
    return app


def assert_shown_unreachable(cluster):
    until(lambda: cluster.host_states()["a"] == "unreachable", what="a's session to end")
    assert {(row["host"], row["state"]) for row in cluster.client.instances()} == {
        ("a", "unreachable")
    }


def assert_undisturbed(cluster, service, app, before):
    # Once the host has run a new service, it has also handled all its earlier assignments.
    marker = cluster.deploy(service("marker", host="a"))
    cluster.client.command("remove", app=marker)
    until(lambda: len(cluster.client.services()) == 1, what="the marker to go")
    assert cluster.docker.containers(app) == before
    rows = cluster.client.instances(app=app)
    assert [(row["state"], row["restarts"], row["container"]) for row in rows] == [
        ("running", 0, each.id) for each in before
    ]


@pytest.mark.full
def test_neither_an_expired_session_nor_a_restarted_agent_restarts_anything(
    cluster, service, host, relay
):
    cluster.start("standby", role="scheduler")
    app = deploy_on_a(cluster, service, 5)
    before = cluster.docker.containers(app)

    relay.cut()
    assert_shown_unreachable(cluster)
    until(lambda: host.get("/readyz").status_code == 503, what="a to notice")
    assert host.get("/healthz").status_code == 200
    relay.heal()
    cluster.join(host)
    assert "a new session" in host.log()
    assert_undisturbed(cluster, service, app, before)

    for number, status in ((signal.SIGKILL, -signal.SIGKILL), (signal.SIGTERM, 0)):
        assert host.stop(number) == status
        assert_shown_unreachable(cluster)
        assert cluster.docker.containers(app) == before
        cluster.join(host.start())
        assert_undisturbed(cluster, service, app, before)


def test_a_host_that_is_cut_off_still_restarts_what_crashes(cluster, service, host, relay):
    app = deploy_on_a(cluster, service, 1)
    (before,) = cluster.docker.running(app)
    relay.cut()
    until(lambda: host.get("/readyz").status_code == 503, what="a to notice")

    cluster.docker.kill(before)

    (after,) = until(lambda: set(cluster.docker.running(app)) - {before}, what="a restart")
    assert after.id == before.id
    relay.heal()
    until(lambda: cluster.client.instances()[0]["restarts"] == 1, what="the restart to be reported")
    assert cluster.client.instances()[0]["exit_code"] == 137


@pytest.fixture
def wipe(cluster):
    kazoo = KazooClient(cluster.zookeeper.address)
    kazoo.start(60)

    def delete_root():
        # A recursive delete removes one znode at a time. In the worst case, the leader is still
        # leading when the definitions vanish.
        kazoo.delete(f"{cluster.root}/{layout.SERVICES}", recursive=True)
        assert not cluster.client.services()
        kazoo.delete(f"{cluster.root}/{layout.CLUSTER}")
        until(lambda: cluster.entry.get("/readyz").status_code == 503, what="the agent to notice")
        kazoo.delete(cluster.root, recursive=True)

    yield delete_root
    kazoo.stop()
    kazoo.close()


@pytest.mark.full
def test_a_wiped_root_stops_no_container_even_once_a_new_cluster_runs(cluster, service, wipe):
    (agent,) = cluster.start("a")
    app = deploy_on_a(cluster, service, 2)
    survivor, crashing = cluster.docker.containers(app)
    wiped = cluster.client.status()["cluster"]

    wipe()

    assert "no longer holds cluster" in agent.log()
    with pytest.raises(Unreachable, match="no longer holds"):
        cluster.client.instances()
    assert agent.get("/healthz").status_code == 200
    cluster.docker.kill(crashing)
    until(lambda: set(cluster.docker.running(app)) - {survivor, crashing}, what="a restart")
    before = cluster.docker.running(app)
    assert [before[0], before[1].id] == [survivor, crashing.id]

    agent.stop()
    agent.flags["leave_cluster"] = wiped
    cluster.join(agent.start())
    cluster.deploy(service("newcomer", instances=3))  # it reuses the old containers' serials
    assert cluster.docker.containers(app) == before


@pytest.mark.full
def test_a_host_reports_again_to_a_store_that_was_restored(cluster, service, wipe):
    (agent,) = cluster.start("a")
    app = deploy_on_a(cluster, service, 1)
    (before,) = cluster.docker.running(app)
    folders = (layout.META, layout.SERVICES, layout.REVISIONS, layout.HOSTS, layout.ASSIGNMENTS)
    backup = cluster.store.feed(lambda: None, folders=folders).poll(fresh=True)

    wipe()
    cluster.store.commit([Put(key, record.data, None) for key, record in backup.items()])

    cluster.join(agent)
    cluster.settle(app, timeout=20)
    cluster.client.scale("web", 2)
    cluster.settle(app)
    assert cluster.docker.running(app)[0] == before
