"""Access tokens, and reading an instance's logs through another host's agent."""

import subprocess
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import httpx
import psutil
import pytest

from serviced_sched.client import Client, NotFound, Unreachable
from serviced_sched.model.cluster import Member
from serviced_sched.model.errors import Denied
from serviced_sched.model.identity import DIRECTORY_ROUTE
from serviced_sched.store import layout
from serviced_sched.store.interface import Delete, Put
from tests.support.waiting import until

# This script prints whatever is appended to /tmp/say.
TALKER = "echo hello from $SERVICED_SCHED_HOST; echo >&2 oh; touch /tmp/say; exec tail -f /tmp/say"


@pytest.fixture(scope="module")
def agents(module_cluster):
    scheduler = module_cluster.launch("scheduler", role="scheduler", session_timeout=30)
    workers = [module_cluster.launch(name, role="worker", session_timeout=30) for name in "ab"]
    return module_cluster.join(scheduler, *workers)


@pytest.fixture
def cluster(module_cluster, agents):
    yield module_cluster
    module_cluster.check_logs()


@pytest.fixture
def talker(cluster, service):
    """Deploys TALKER on host a, and returns its row in `ps`."""
    app = cluster.deploy(service("talker", TALKER, host="a"))
    (row,) = cluster.client.instances(app=app)
    until(lambda: len(cluster.docker.output(container_of(cluster, row)).splitlines()) == 2)
    return row


def container_of(cluster, row):
    (container,) = cluster.docker.running(row["app"])
    return container


def print_line(cluster, row, line):
    cluster.docker.execute(container_of(cluster, row), f"echo {line} >> /tmp/say")


def secret_of(cluster, name):
    (record,) = cluster.store.read([layout.key(layout.AGENTS, name)]).values()
    return layout.decode(record.data, Member).secret


def test_a_worker_that_was_not_given_the_token_still_requires_it(cluster, agents, service):
    worker = agents[1]
    assert "SERVICED_SCHED_TOKEN" not in psutil.Process(worker.process.pid).environ()

    worker.client.apply({"app": "through-a-worker", "services": [service("web")]})

    assert len(cluster.docker.running(cluster.settle("through-a-worker"))) == 1
    assert cluster.report("status", via=worker)["leader"] == "scheduler"
    assert worker.get("/v1/status").status_code == 401
    with Client(worker.url, "not-the-token") as stranger, pytest.raises(Denied):
        stranger.scale("through-a-worker.web", 0)
    assert cluster.client.services(app="through-a-worker")[0]["instances"] == 1


def test_an_unreadable_token_record_refuses_everyone_and_says_what_to_do(cluster, agents):
    (good,) = cluster.store.read([layout.ADMIN_TOKEN]).values()
    cluster.store.commit([Put(layout.ADMIN_TOKEN, b"{", good.version)])
    try:
        with pytest.raises(Unreachable, match="restart a scheduler"):
            agents[1].client.status()
    finally:
        cluster.store.commit([Put(layout.ADMIN_TOKEN, good.data, good.version + 1)])


def test_a_hosts_secret_gives_access_to_its_own_logs_and_nothing_else(cluster, agents, talker):
    scheduler, a, b = agents
    secret, route = secret_of(cluster, "a"), f"/internal/logs/{talker['id'].removeprefix('a-')}"

    assert "hello from a" in a.get(route, secret).text

    for token in (None, secret_of(cluster, "b"), cluster.token):
        assert a.get(route, token).status_code == 401
    assert b.get(route, secret).status_code == 401
    names = defaultdict(lambda: "1", id=talker["id"], service="talker", verb="stop", host="a")
    routes = [
        (method, path.format_map(names))
        for path, methods in a.get("/openapi.json", cluster.token).json()["paths"].items()
        for method in methods
        if path.startswith("/v1/") and path != DIRECTORY_ROUTE  # That needs no token at all.
    ]
    assert len(routes) > 10
    with httpx.Client(headers={"Authorization": f"Bearer {secret}"}, trust_env=False) as http:
        for agent in (scheduler, a):
            for method, path in routes:
                assert http.request(method, agent.url + path).status_code == 401, path


def test_logs_come_through_any_agent(cluster, agents, talker):
    name = f"{talker['app']}.talker"
    print_line(cluster, talker, "last")
    until(lambda: "last" in cluster.docker.output(container_of(cluster, talker)))

    printed = cluster.run("logs", name, via=agents[2]).stdout
    assert sorted(printed.splitlines()) == ["hello from a", "last", "oh"]
    for agent in agents:
        assert b"".join(agent.client.logs(talker["id"], tail=1)) == b"last\n"
        with pytest.raises(NotFound, match="a-999 has no logs"):
            list(agent.client.logs("a-999"))
    with pytest.raises(NotFound, match=r"no host named .nowhere"):
        list(agents[2].client.logs("nowhere-1"))


def test_following_through_another_agent_shows_new_lines_until_the_instance_ends(
    cluster, agents, talker
):
    name = f"{talker['app']}.talker"
    command = cluster.command_line("logs", name, "--follow", via=agents[2])
    with subprocess.Popen(**command, stdout=subprocess.PIPE) as follower:
        try:
            assert {follower.stdout.readline() for _ in range(2)} == {"hello from a\n", "oh\n"}
            print_line(cluster, talker, "news")
            assert follower.stdout.readline() == "news\n"
            cluster.client.command("stop", name)
            assert follower.wait(60) == 0
        finally:
            follower.kill()


def test_closing_a_followed_silent_log_frees_its_sockets_on_both_agents(cluster, agents, talker):
    _, owner, relay = agents

    def sockets(agent):
        held = set()
        for descriptor in Path(f"/proc/{agent.process.pid}/fd").iterdir():
            with suppress(FileNotFoundError):
                held.add(str(descriptor.readlink()))
        return {name for name in held if name.startswith("socket:")}

    def opened():
        return [len(sockets(agent) - idle[agent]) for agent in (owner, relay)]

    idle = {agent: sockets(agent) for agent in (owner, relay)}
    with Client(relay.url, cluster.token) as client:
        followers = [client.logs(talker["id"], follow=True) for _ in range(5)]
        assert all(next(follower) for follower in followers)
        assert min(opened()) >= 5
        for follower in followers:
            follower.close()

    until(lambda: opened() == [0, 0], 20, "the sockets to the follower, the owner and Docker")


def test_an_unreadable_member_record_is_reported_when_its_logs_are_requested(cluster, agents):
    key = layout.key(layout.AGENTS, "garbled")
    cluster.store.commit([Put(key, b"{", None)])
    try:
        with pytest.raises(Unreachable, match=f"{key} is unreadable"):
            list(agents[1].client.logs("garbled-1"))
    finally:
        cluster.store.commit([Delete(key, 0)])


@pytest.mark.full
def test_a_followed_log_fails_when_the_instances_agent_dies(cluster, agents, talker):
    _, owner, relay = agents
    follower = relay.client.logs(talker["id"], follow=True)
    assert next(follower)

    owner.kill()
    try:
        with pytest.raises(Unreachable):
            list(follower)
    finally:
        cluster.join(owner.start())

    assert "cut short: agent a does not answer" in relay.log()
