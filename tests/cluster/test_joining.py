"""Which agents may join a cluster, and when."""

import pytest

from serviced_sched.model.cluster import FORMAT_VERSION, Cluster
from serviced_sched.store import layout
from serviced_sched.store.interface import Put
from tests.support.waiting import until


@pytest.mark.full
def test_a_second_live_agent_of_one_name_is_refused_from_any_data_dir(cluster, service):
    (original,) = cluster.start("a", session_timeout=4, label="who=original")
    app = cluster.deploy(service("web"))
    before = cluster.docker.containers(app)

    data_dir, spare = original.flags["data_dir"], f"{original.host.address}:0"
    same_folder = cluster.launch("a", data_dir=data_dir, listen=spare, label="who=twin")
    other_folder = cluster.launch("a", on="other", label="who=twin")

    for twin in (same_folder, other_folder):
        assert twin.exit_status() == 2
        assert "an agent named a is already running" in twin.log()
    assert original.url in other_folder.log()
    status = cluster.client.status()
    assert (status["leader"], status["agents"][0]["url"]) == ("a", original.url)
    assert [host["labels"] for host in cluster.client.hosts()] == [{"who": "original"}]
    assert cluster.docker.containers(app) == before


@pytest.mark.full
def test_a_dead_agents_name_passes_to_a_new_data_dir_once_its_session_ends(cluster, service):
    (dead,) = cluster.start("a", session_timeout=4)
    app = cluster.deploy(service("web"))
    before = cluster.docker.containers(app)

    dead.kill()
    (successor,) = cluster.start("a", listen=f"{dead.host.address}:4981")

    assert [agent["url"] for agent in cluster.client.status()["agents"]] == [successor.url]
    cluster.client.scale("web", 2)
    cluster.settle(app)
    assert cluster.docker.running(app)[:1] == before


def test_a_store_in_a_newer_format_is_refused_and_left_as_it_is(cluster):
    newer = layout.encode(Cluster("0123456789ab", FORMAT_VERSION + 1))
    cluster.store.commit([Put(layout.CLUSTER, newer, None)])

    agent = cluster.launch("a")

    assert agent.exit_status() == 2
    assert f"format {FORMAT_VERSION + 1}" in agent.log()
    assert "upgrade" in agent.log()
    folders = (layout.META, layout.AGENTS, layout.HOSTS, layout.STATUS, "leader", "tokens")
    records = cluster.store.feed(lambda: None, folders=folders).poll(fresh=True)
    assert records == {layout.CLUSTER: (newer, 0)}


@pytest.mark.full
def test_an_agent_started_before_zookeeper_is_alive_but_unready_until_it_joins(cluster, service):
    relay = cluster.relay()
    relay.cut()
    agent = cluster.launch("a", zookeeper=relay.address, session_timeout=4).wait_until_listening()

    assert agent.get("/healthz").status_code == 200
    assert agent.get("/readyz").status_code == 503
    assert "ZooKeeper" in cluster.run("ps", status=3).stderr
    until(lambda: f"ZooKeeper at {relay.address}; still trying" in agent.log(), what="a log line")

    relay.heal()
    cluster.join(agent)
    assert len(cluster.docker.running(cluster.deploy(service("web")))) == 1


def test_an_agent_that_never_reached_zookeeper_stops_when_asked(cluster):
    relay = cluster.relay()
    relay.cut()
    agent = cluster.launch("a", zookeeper=relay.address).wait_until_listening()
    assert agent.get("/healthz").status_code == 200

    assert agent.stop() == 0
