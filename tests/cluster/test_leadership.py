import signal

import pytest

from serviced_sched.store import election, layout
from tests.support.waiting import until

# This is longer than any wait below, so that no test can pass by waiting for a session to end.
ENDLESS_SESSION = 60
PROMPTLY = 20


def epoch(cluster):
    return int(cluster.store.read([election.EPOCH])[election.EPOCH].data)


def wait_for_leader(cluster, agent, timeout=60):
    until(lambda: cluster.client.status()["leader"] == agent.name, timeout, f"{agent.name} to lead")


def start_leader_and_standby(cluster, session_timeout):
    """Starts two agents that are only schedulers. API calls go to a worker, w."""
    worker = cluster.launch("w", role="worker")
    first = cluster.launch("first", role="scheduler", session_timeout=session_timeout)
    cluster.join(worker, first)
    wait_for_leader(cluster, first)
    (second,) = cluster.start("second", role="scheduler", session_timeout=ENDLESS_SESSION)
    return first, second


@pytest.mark.full
def test_sigterm_hands_leadership_over_without_waiting_for_the_session(cluster, service):
    first, second = start_leader_and_standby(cluster, ENDLESS_SESSION)
    app = cluster.deploy(service("web"))
    before = cluster.docker.running(app)

    first.send(signal.SIGTERM)

    wait_for_leader(cluster, second, PROMPTLY)
    assert first.exit_status() == 0
    assert [agent["name"] for agent in cluster.client.status()["agents"]] == ["second", "w"]
    cluster.client.scale("web", 2)
    cluster.settle(app)
    assert cluster.docker.running(app)[:1] == before


@pytest.mark.full
def test_a_killed_leader_that_restarts_does_not_wait_for_its_own_old_session(cluster):
    (agent,) = cluster.start("a", session_timeout=ENDLESS_SESSION)
    wait_for_leader(cluster, agent)
    before = epoch(cluster)

    agent.kill()
    agent.start().wait_until_listening()

    until(lambda: epoch(cluster) > before, PROMPTLY, "a new term")
    cluster.join(agent)
    assert cluster.host_states() == {"a": "ready"}


def test_a_frozen_leader_changes_nothing_when_it_resumes_and_becomes_a_standby(cluster, service):
    first, second = start_leader_and_standby(cluster, 4)
    app = cluster.deploy(service("web", instances=2))

    first.send(signal.SIGSTOP)
    # These changes wait for the frozen leader, and are out of date when it resumes.
    cluster.client.scale("web", 0)
    cluster.client.scale("web", 3)
    wait_for_leader(cluster, second)
    cluster.settle(app)
    decisions = [election.EPOCH, election.LOCK, layout.key(layout.ASSIGNMENTS, "w")]
    before = cluster.store.read(decisions), cluster.docker.containers(app)
    assert len(before[1]) == 3

    first.send(signal.SIGCONT)

    until(lambda: "no longer the leader" in first.log(), what="the old leader to learn of it")
    cluster.join(first)
    until(
        lambda: "serviced_sched_leader 0.0" in first.get("/metrics", cluster.token).text,
        what="the old leader to stand by",
    )
    assert first.client.status()["leader"] == "second"
    assert (cluster.store.read(decisions), cluster.docker.containers(app)) == before

    second.stop()
    wait_for_leader(cluster, first)
    cluster.client.scale("web", 4)
    cluster.settle(app)
    assert cluster.docker.running(app)[:3] == before[1]
