"""Three agents run an application through the loss of their leader, and of a host."""

import time

import pytest

from tests.support.containers import INDEX_PAGE
from tests.support.docker_view import page_at
from tests.support.waiting import until

SESSION = 6
GRACE = 3


def assert_all_answer(cluster, containers):
    for container in containers:
        (port,) = container.ports
        assert port[0] == cluster.hosts[container.host].address
        assert until(lambda port=port: page_at(*port), what=container) == INDEX_PAGE


def scale_up_past_a_killed_leader(cluster, service):
    """Scales up after killing the leader, and checks that nothing else changes.

    Returns the seconds from the kill to the last start.
    """
    cluster.start("a", "b", "c", session_timeout=SESSION)
    leader = cluster.leader()
    app = cluster.deploy(
        service("web", instances=3, strategy="prefer-separate", ports=[8080], memory="64M"),
        service("api", instances=2, ports=[8080], depends_on=["db"], cpu=0.1),
        service("db", ports=[8080], volumes=["data:/data"]),
    )
    before = cluster.docker.running(app)
    assert [each.service for each in before] == ["api"] * 2 + ["db"] + ["web"] * 3
    assert {each.host for each in before if each.service == "web"} == {"a", "b", "c"}
    assert_all_answer(cluster, before)
    shown = [port for row in cluster.report("ps") for port in row["ports"]]
    assert [(p["address"], p["published"]) for p in shown] == [c.ports[0] for c in before]

    with cluster.docker.events(app) as events:
        killed_at = time.time()
        leader.kill()
        cluster.client.scale("web", 5)
        until(lambda: len(events) >= 2, what="the new instances")

    after = cluster.docker.running(app)
    new = [each for each in after if each not in before]
    assert [(each.service, each.index) for each in new] == [("web", 3), ("web", 4)]
    assert leader.name not in {each.host for each in new}
    assert cluster.leader() is not leader
    assert_all_answer(cluster, after)
    assert cluster.docker.containers(app) == sorted(before + new)
    return max(each.started_at for each in new) - killed_at


@pytest.mark.full
def test_a_standby_scales_up_once_the_leader_is_killed(cluster, service):
    assert scale_up_past_a_killed_leader(cluster, service) > 0


@pytest.mark.full  # its timing needs idle cores
def test_a_standby_scales_up_within_two_seconds_of_the_end_of_the_leaders_session(
    cluster, service, record_property
):
    took = scale_up_past_a_killed_leader(cluster, service)
    record_property("seconds_to_spare", round(SESSION + 2 - took, 2))
    assert took <= SESSION + 2


def test_a_lost_hosts_instances_move_after_the_grace_but_its_data_waits_for_it(cluster, service):
    # This host starts alone, so that it gets the volume without the service being pinned to it.
    (lost,) = cluster.start("c", session_timeout=4)
    db = service("db", ports=[8080], volumes=["data:/data"])
    app = cluster.deploy(db, pools=[{"name": "default", "grace": GRACE}])
    # Each agent keeps its own time for a host's loss, so the test must ask the next leader.
    cluster.join(cluster.launch("a"), cluster.launch("b", role="worker"))
    cluster.deploy(service("web", instances=3, strategy="prefer-separate", ports=[8080]), app=app)
    before = cluster.docker.running(app)
    database, surplus = cluster.docker.running(app, host="c")

    lost.kill()
    until(lambda: cluster.host_states()["c"] == "unreachable", what="the host to be unreachable")
    (since,) = [host["unreachable_since"] for host in cluster.client.hosts() if host["name"] == "c"]
    (moved,) = until(lambda: set(cluster.docker.running(app)) - set(before), what="a new container")

    assert (moved.service, moved.index) == ("web", surplus.index)
    assert moved.host != "c"
    assert moved.started_at >= since + GRACE
    assert_all_answer(cluster, [moved])
    (waiting,) = cluster.client.instances("db")
    assert not waiting["ready"]
    assert "data" in waiting["reason"]
    assert cluster.docker.containers(app, "db") == [database]

    cluster.join(lost.start())
    until(lambda: len(cluster.docker.containers(app)) == len(before), what="the surplus to go")
    cluster.settle(app)
    assert set(cluster.docker.containers(app)) == set(before) - {surplus} | {moved}
    assert cluster.host_states() == dict.fromkeys("abc", "ready")
