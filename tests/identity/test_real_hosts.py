"""Renewal, rotation and removal on separate Docker daemons, with the managed ZooKeeper.

The tests share one cluster, and run in this order.
"""

import json
import time
from contextlib import suppress
from functools import partial
from itertools import count

import pytest

from serviced_sched.agent.ensemble.health import check_health
from serviced_sched.client import Client, Unreachable
from serviced_sched.client.destination import Destination
from serviced_sched.runtime.network.kernel_state import TUNNEL_DEVICES
from tests.support.cluster_network import Inside, ask_host, constant_requests, who
from tests.support.joining import under_load
from tests.support.secure_testbed import PATIENCE, open_secure_testbed
from tests.support.waiting import until

pytestmark = [pytest.mark.full, pytest.mark.timeout(600)]

PORT = 8080


class Site:
    """Schedulers a, b and c, and worker w. Containers run on a and w."""

    def __init__(self, testbed):
        self.testbed = testbed
        testbed.add_hosts("a", "w")
        self.a = testbed.bootstrap("a")
        self.b, self.c = testbed.join_hosts("b", "c", token_role="scheduler", role="scheduler")
        [self.w] = testbed.join_hosts("w")
        self.schedulers = [self.a, self.b, self.c]
        ports = [{"target": 8000, "published": PORT, "mode": "ingress"}]
        self.app = testbed.deploy(who("client", host="a"), who("web", host="w", ports=ports))
        self.traffic = [f"http://{self.a.host.address}:{PORT}/"]  # It goes through the tunnel.
        until(lambda: ask_host(self.a.host, PORT))
        testbed.wait_for_voters(3)

    def containers(self):
        """Returns when each of them last started."""
        hosts, running = self.testbed.hosts, self.testbed.docker.running(self.app)
        found = (hosts[each.host].docker.api.inspect_container(each.id) for each in running)
        return {each["Id"]: each["State"]["StartedAt"] for each in found}

    def requests(self, *, may_cut_commits=False):
        """Each asks one scheduler alone, on a new connection."""
        [web], numbers = self.a.client.instances("web", app=self.app), count()
        cas = self.a.identity.cas()

        def call(agent):
            with Client(Destination((agent.url,), agent.token, cas)) as client:
                client.hosts()
                list(client.logs(web["id"], tail=1))
                try:
                    client.configure({"max-running-jobs": 20 + next(numbers) % 7})
                except Unreachable as error:
                    if not (may_cut_commits and "either whole or not at all" in str(error)):
                        raise
                    print(f"a commit was cut: {error}")

        return [partial(call, each) for each in self.schedulers]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with open_secure_testbed(tmp_path_factory.mktemp("identity")) as testbed:
        yield Site(testbed)


@pytest.fixture(autouse=True)
def _no_tracebacks(site):
    yield
    site.testbed.check_logs()


def test_short_certificates_renew_under_load_with_no_failed_request(site):
    agents, before = [*site.schedulers, site.w], site.containers()
    keys = {agent: set() for agent in agents}

    def count_renewals():
        for agent in agents:
            keys[agent].add(agent.identity.holder().key)
        return min(map(len, keys.values())) - 1

    with under_load(*site.requests()) as counts, constant_requests(site.traffic) as outcomes:
        site.a.run("config", "set", "certificate-life", "20s")
        until(lambda: count_renewals() >= 6, PATIENCE)
    print(f"{sum(counts)} API calls, and {outcomes}")
    site.a.run("config", "set", "certificate-life", "90d")
    until(lambda: all(each.identity.holder().expires > time.time() + 86400 for each in agents))
    assert (set(outcomes), site.containers()) == ({200}, before)
    assert "lost the scheduler" not in site.w.log()


def test_the_secrets_key_is_changed_by_restarting_the_schedulers(site):
    before, new = site.containers(), site.a.run("secret", "keygen").stdout
    old = site.a.identity.secret_key_file.read_text()

    def restart_with(keys):
        for agent in site.schedulers:
            agent.identity.secret_key_file.write_text(keys)
            agent.stop()
            agent.start().wait_until_ready()

    restart_with(new + old)
    site.a.run("secret", "rekey")
    restart_with(new)  # The next test needs both CAs' keys.
    assert site.containers() == before


def test_a_rotation_replaces_both_cas_and_restarts_no_container(site):
    before, old = site.containers(), site.a.client.ca_status()["authorities"]
    # Nobody knows the outcome of a commit that is on its way as a ZooKeeper member stops.
    requests = site.requests(may_cut_commits=True)
    with under_load(*requests) as counts, constant_requests(site.traffic) as outcomes:
        site.b.run("ca", "rotate", "--wait", "--timeout", PATIENCE)
    print(f"{sum(counts)} API calls, and {outcomes}")
    new = site.testbed.report("ca", via=site.c)["authorities"]
    assert [row["purpose"] for row in new] == ["hosts", "zookeeper"]
    for was, now in zip(old, new, strict=True):
        assert now["trusted"] == [now["signing"]] != was["trusted"]
    assert (set(outcomes), site.containers()) == ({200}, before)


def test_a_removed_worker_is_dropped_from_the_network(site):
    a, w = site.a, site.w
    client, web = Inside(site.testbed, site.app, "client"), Inside(site.testbed, site.app, "web")
    assert until(lambda: client.ask(web.address))[0] == "web"
    assert until(lambda: web.ask(client.address))[0] == "client"
    links = json.loads(a.host.run("ip", "-json", "link"))
    [device] = (each["ifname"] for each in links if each["ifname"].startswith(f"{TUNNEL_DEVICES}w"))
    assert w.host.address in a.host.run("wg", "show", device, "endpoints")

    a.run("remove-host", "w", "--force")
    until(lambda: not a.host.run("wg", "show", device, "peers").strip())
    assert w.exit_status() == 2
    assert web.run("echo still here").strip() == "still here"
    assert (client.ask(web.address), web.ask(client.address)) == ([], [])
    until(lambda: web.address not in client.resolve("0.web"))
    assert w.start().exit_status() == 2
    assert "needs a new join token" in w.log().splitlines()[-1]


def test_a_removed_scheduler_loses_zookeeper_too(site):
    a, c = site.a, site.c
    a.run("remove-host", "c")
    until(lambda: not c.is_running, PATIENCE)
    site.testbed.wait_for_voters(1)

    def has_rotated():
        with suppress(Unreachable):  # The only voter restarts.
            return not a.client.ca_status()["rotating"]

    until(has_rotated, PATIENCE)
    members, old = a.zookeeper.folder.load().ensemble.members, c.zookeeper.folder.credentials
    own = a.zookeeper.folder.credentials
    old.ca_file.write_bytes(own.ca_file.read_bytes())  # So that only the server can refuse.
    until(
        lambda: len(check_health(members, own).up) == 2 and not check_health(members, old).up,
        PATIENCE,
    )
    assert c.start().exit_status() == 2
    assert "c has been removed" in c.log().splitlines()[-1]
