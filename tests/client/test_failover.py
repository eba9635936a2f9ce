"""The client with several addresses, against real schedulers that die, hang or lose the store."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from serviced_sched.client import Client, NotFound, Unreachable
from serviced_sched.client.failover import choose_server, last_good_server
from serviced_sched.store.interface import StoreUnavailable
from tests.client.schedulers import recording_server
from tests.support.relay import Relay
from tests.support.waiting import until

WEB = {"services": [{"name": "web", "image": "web:1", "host": "s2"}]}


@pytest.fixture
def relay(cluster):
    """A second way to the first scheduler, which a test may break."""
    with Relay(cluster.first.address) as relay:
        yield relay


@pytest.fixture
def connect(cluster, laptop):
    """Makes a client whose addresses are these, and then the second scheduler's."""

    def connect(*addresses, **options):
        servers = [*addresses, cluster.all[1].address]
        return Client(servers, cluster.token, ca_file=cluster.first.folder.ca_file, **options)

    cluster.call(lambda admin: admin.apply(WEB))
    return connect


def restarts(cluster):
    return sum(event["kind"] == "restart" for event in cluster.call(Client.events)["events"])


@pytest.mark.parametrize("fault", [Relay.close, Relay.cut])
@pytest.mark.parametrize("is_open", [False, True])
def test_a_write_goes_once_to_the_next_agent(cluster, connect, relay, fault, is_open):
    before = restarts(cluster)
    with connect(relay.address) as client:
        if is_open:
            client.status()
        fault(relay)
        start = time.monotonic()
        client.command("restart", "web")
        assert time.monotonic() - start < 4  # It has waited for no timeout.
        assert client.server == cluster.urls[1]
    assert restarts(cluster) == before + 1


def test_the_next_command_starts_with_the_agent_that_answered(cluster, laptop, log_in, relay):
    log_in(cluster, address=relay.address)
    relay.cut()
    laptop.run("ps")
    with Client() as client:
        servers = client.destination.servers
        assert client.server in servers[1:]
    for path in laptop.address_file.parent.iterdir():
        os.utime(path, (0, time.time() - 601))
    assert last_good_server(servers) == servers[0]


def test_reads_and_writes_pass_over_an_agent_that_has_lost_the_store(cluster, connect, monkeypatch):
    before = restarts(cluster)
    for call in (Client.status, lambda client: client.command("restart", "web")):
        with connect(cluster.first.address) as client, monkeypatch.context() as patch:
            client.server = cluster.first.url
            patch.setattr(cluster.first.store, "is_down", True)
            call(client)
            assert client.server == cluster.urls[1]
    assert restarts(cluster) == before + 1


@pytest.mark.full
def test_after_a_proxys_503_a_read_is_repeated_and_a_write_is_not(cluster, connect):
    answer = {"ready": True}  # It passes the probe, and is no error of an agent's.
    with recording_server(cluster.first.folder.key_pair, answer, 503) as (address, requests):
        before = restarts(cluster)
        with connect(address) as client:
            with pytest.raises(Unreachable, match="503"):
                client.command("restart", "web")
            assert client.whoami()["name"] == "ann"
    assert restarts(cluster) == before
    assert sum(request.startswith("POST") for request in requests) == 1


@pytest.mark.parametrize("loss", ["the connection", "the store's answer"])
def test_a_write_whose_outcome_is_unknown_is_not_sent_again(
    cluster, connect, relay, monkeypatch, loss
):
    def lose(operations):
        if any(each.key.startswith("services/") for each in operations):
            if loss == "the store's answer":
                raise StoreUnavailable("the connection was lost")
            relay.close()

    before = restarts(cluster)
    monkeypatch.setattr(cluster.first.store, "after_commit", lose)
    with connect(relay.address) as client, pytest.raises(Unreachable, match="whole or not at all"):
        client.command("restart", "web")
    assert restarts(cluster) == before + 1


def test_a_refusal_is_not_tried_elsewhere(cluster, connect):
    with connect(cluster.first.address) as client:
        with pytest.raises(NotFound):
            client.scale("wbe", 1)
        assert client.server == cluster.first.url


def test_a_read_that_loses_its_connection_is_repeated(connect, relay):
    with connect(relay.address) as client, ThreadPoolExecutor(1) as pool:
        client.status()
        relay.cut()
        sent = len(relay.sent)
        answer = pool.submit(client.whoami)
        until(lambda: len(relay.sent) > sent)
        relay.close()
        assert answer.result()["name"] == "ann"


@pytest.mark.full
def test_a_read_leaves_an_agent_that_hangs_long_before_its_timeout(connect, relay):
    with connect(relay.address, timeout=120) as client:
        client.status()
        relay.cut()
        start = time.monotonic()
        assert client.whoami()["name"] == "ann"
        assert time.monotonic() - start < 20


@pytest.mark.full
def test_a_write_to_an_agent_that_hangs_is_not_sent_again(cluster, connect, relay, monkeypatch):
    def hang(operations):
        if any(each.key.startswith("services/") for each in operations):
            relay.cut()

    before = restarts(cluster)
    monkeypatch.setattr(cluster.first.store, "after_commit", hang)
    with connect(relay.address, timeout=6) as client, pytest.raises(Unreachable, match="timed out"):
        client.command("restart", "web")
    assert restarts(cluster) == before + 1


@pytest.mark.full
def test_the_error_names_every_address(cluster, laptop, relay):
    relay.cut()
    servers, ca_file = [relay.address, laptop.deaf_address], cluster.first.folder.ca_file
    with Client(servers, "token", ca_file=ca_file, timeout=0.3) as client:
        with pytest.raises(Unreachable, match="2 agents were tried") as raised:
            client.status()
        assert all(server in str(raised.value) for server in servers)


@pytest.mark.parametrize(("ready", "chosen"), [("b", "b"), ("", "a")])
def test_an_agent_that_is_not_ready_is_used_only_if_none_is(ready, chosen):
    assert choose_server(["a", "b"], lambda server, _: server == ready, 1).server == chosen


@pytest.mark.full
@pytest.mark.parametrize("fault", [Relay.close, Relay.cut])
def test_followed_logs_and_events_go_on_through_another_agent(own_cluster, laptop, log_in, fault):
    cluster = own_cluster(2)
    log_in(cluster)
    runtime = cluster.all[1].runtime
    runtime.behave("web:1", output=b"before\n")
    laptop.run("apply", laptop.write("web.json", WEB), "--wait")
    logs, events = laptop.start("logs", "web", "-f"), laptop.start("events", "-f")
    until(lambda: "before" in logs.out and "apply" in events.out)
    fault(cluster.first.relay)
    laptop.run("hold", "web")
    until(lambda: "connecting again" in logs.err and " hold " in events.out)
    [running] = runtime.observe()
    until(lambda: runtime.write_log(running.ref, b"after\n") or "after" in logs.out)
    assert (logs.out.count("before"), events.out.count(" apply ")) == (1, 1)
