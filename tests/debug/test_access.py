"""Who may open a debugging session, what it records, and how it ends."""

import asyncio
import json
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import msgspec
import pytest
from websockets.exceptions import InvalidStatus

from serviced_sched.client import Blocked, Client, Denied, Forbidden, Unreachable, debug_link
from serviced_sched.model import debug
from serviced_sched.model.identity import tls_name
from serviced_sched.security.dial import Dial
from serviced_sched.security.tls import named_context
from tests.support.joining import Cluster
from tests.support.local import IDLE, Machine
from tests.support.programs import free_port
from tests.support.waiting import until


@contextmanager
def running(client, service="shop.web"):
    """Starts `cat`, and gives the future of its result."""
    (source, feed), (echo, sink) = os.pipe(), os.pipe()
    with (
        os.fdopen(source, "rb", buffering=0) as stdin,
        os.fdopen(echo, "rb", buffering=0) as output,
        os.fdopen(sink, "wb", buffering=0) as stdout,
        ThreadPoolExecutor(1) as pool,
        os.fdopen(feed, "wb", buffering=0) as keyboard,
    ):
        result = pool.submit(client.exec, service, ["cat"], stdin=stdin, stdout=stdout)
        result.add_done_callback(lambda _: stdout.close())
        keyboard.write(b"x")
        assert output.read(1) == b"x", result.result()
        yield result


def exchange(url, secret, *messages, **options):
    """Sends the messages, and returns the one that ends the session."""

    async def talk():
        async with Dial(url, secret, **options) as socket:
            for each in messages:
                is_frame = isinstance(each, str | bytes)
                await socket.send(each if is_frame else msgspec.json.encode(each).decode())
            while (answer := json.loads(await socket.recv()))["type"] not in ("exited", "failed"):
                pass
            return answer

    return asyncio.run(talk())


def test_it_needs_an_operator_of_the_app_with_the_services_privileges(processes):
    site, before = processes, processes.events("exec")
    for client, message in (
        (site.token("viewer"), "needs the role operator"),
        (site.token("operator", "blog"), "limited to app blog"),
        (operator := site.token("operator", "shop"), "shop.web needs process"),
        (site.token("operator"), "shop.web needs process"),
    ):
        with pytest.raises(Forbidden, match=message):
            client.exec("shop.web", ["true"])
    with Client(site.door.url, "wrong", ca_file=operator.destination.ca) as stranger:  # noqa: SIM117
        with pytest.raises(Denied, match="unknown or revoked"):
            stranger.exec("shop.web", ["true"])
    assert site.events("exec") == before

    site.admin.set_grant("shop", privileges=["process"])
    assert operator.exec("web", ["true"]).exit_code == 0
    site.admin.remove_grant("shop")


def test_the_event_comes_first_names_the_token_and_holds_no_value(processes):
    client, viewer = processes.token("admin"), processes.token("viewer")
    with running(client):
        event = processes.events("exec")[-1]
    expected = {"by": client.name, "service": "web", "index": 0, "host": "w1"}
    assert event.items() >= (expected | {"message": "ran a program: cat"}).items()

    client.exec("web", ["echo", "hunter2"], environment={"PASSWORD": "hunter2"})
    client.exec("web", ["PASSWORD=hunter2 psql"])
    assert not [r for r in processes.cluster.contents().values() if b"hunter2" in r.data]
    assert {each["message"] for each in processes.events("exec", viewer)} == {
        "ran a program: <hidden>"
    }


def test_a_workers_route_is_only_for_schedulers(processes):
    site = processes
    member, cas = site.worker.agent.member, site.worker.folder.cas()
    for own, secret in (
        (None, member.secret),
        (site.door.folder.key_pair, member.secret),
        (site.cluster.first.folder.key_pair, site.secret),
    ):
        context = named_context(tls_name("w1"), cas, own)
        with pytest.raises(InvalidStatus, match=r"HTTP 4(01|12)"):
            exchange(member.url + debug.WORKER_ROUTE, secret, ssl=context)


def test_a_session_that_breaks_the_protocol_is_ended(processes):
    url, context = processes.cluster.first.url + debug.ROUTE, processes.admin.destination.tls()
    sleep = debug.Exec(service="web", command=("sleep", "600"))
    processes.deploy("listed", ports=[f"{(port := free_port())}:{port}"])
    for message, *sent in (
        ("not valid", "{"),
        ("unknown field `privileged`", '{"type": "exec", "service": "web", "privileged": true}'),
        ("cannot use this message", sleep, b"\0"),
        ("takes no such message", sleep, debug.Connect(1, 80)),
        ("more data than", sleep, *[bytes(256 * 1024)] * 24),
        ("not opened for port", debug.Forward("listed", (port,)), debug.Connect(1, free_port())),
    ):
        answer = exchange(url, processes.secret, *sent, ssl=context)
        assert (answer["status"], message in answer["error"]) == (400, True), answer


@pytest.mark.full
def test_privileges_are_those_of_the_version_that_runs(containers):
    site, operator = containers, containers.token("operator", "shop")
    site.deploy("tool", cap_add=["NET_ADMIN"])
    site.admin.command("hold", "tool")
    site.define("tool")
    with pytest.raises(Forbidden, match=r"shop\.tool needs capabilities"):
        operator.exec("tool", ["true"])
    site.admin.command("release", "tool")
    until(lambda: site.admin.services("tool")[0]["settled"])
    assert operator.exec("tool", ["true"]).exit_code == 0


@pytest.mark.full
def test_revoking_a_token_ends_its_sessions(processes):
    client = processes.token("admin")
    with running(client) as result:
        processes.admin.revoke_token(client.name)
        with pytest.raises(Denied, match="no longer valid"):
            result.result(60)


@pytest.mark.full
def test_sessions_are_limited_for_each_token(processes, monkeypatch):
    limits = processes.cluster.first._server._server.config.app._app.state.debug_limits
    monkeypatch.setattr(limits, "_sessions", 3)
    client = processes.token("admin")
    with running(client):
        with pytest.raises(Blocked, match=f"1 sessions of token {client.name}"):
            client.exec("web", ["true"])
        assert processes.token("admin").exec("web", ["true"]).exit_code == 0
    until(lambda: not limits._counts)


@pytest.mark.full
@pytest.mark.parametrize("host", ["door", "worker"])
def test_an_agent_that_stops_is_no_success(processes, host):
    with running(processes.token("admin")) as result:
        getattr(processes, host).restart(**processes.options[host])
        with pytest.raises(Unreachable, match="broke"):
            result.result(60)


@pytest.mark.full
def test_pings_keep_a_quiet_session_open_and_silence_ends_it(processes, monkeypatch):
    monkeypatch.setattr(debug_link, "SILENCE_LIMIT", 3)
    monkeypatch.setattr(debug_link, "PING_INTERVAL", 0.2)
    client = processes.token("admin")
    assert client.exec("web", ["sleep", "4"]).exit_code == 0
    monkeypatch.setattr(debug_link, "PING_INTERVAL", 600)
    with pytest.raises(Unreachable, match=r"silent for 3 s|broke"):
        client.exec("web", ["sleep", "600"])


@pytest.mark.full
def test_the_client_passes_over_a_dead_agent(processes):
    first = processes.cluster.first
    servers = [f"https://127.0.0.1:{free_port()}", first.url]
    with Client(servers, processes.secret, ca_file=first.folder.ca_file) as client:
        assert client.exec("web", ["echo", "hi"]).stdout == b"hi\n"


@pytest.mark.full
def test_a_host_that_has_not_joined_obeys_only_an_order_that_an_event_admits(tmp_path):
    with Cluster(tmp_path) as cluster:
        old = cluster.host("old")
        old.url = old.url.replace("https:", "http:")
        old.start(roles=("worker",))
        [instance] = cluster.run_on(old)
        started = debug.Started("default", "old", 0, "old")
        request = debug.Exec(service="old", command=("true",))
        order = debug.Order(int(instance.rpartition("-")[2]), request, started, "guess")
        answer = exchange(old.url + debug.WORKER_ROUTE, old.agent.member.secret, order)
        assert answer["error"] == "old finds no event that admits this session"


@pytest.mark.full
def test_every_agent_of_up_reaches_every_host(tmp_path):
    with Machine(tmp_path) as machine:
        machine.up("--hosts", 2)
        machine.client.apply({"services": [IDLE | {"name": "each", "instances": "per-host"}]})
        until(lambda: machine.client.services()[0]["settled"])
        for agent in machine.client.status()["agents"]:
            with Client(agent["url"], machine.token) as client:
                for row in client.instances():
                    result = client.exec(
                        "each", ["printenv", "SERVICED_SCHED_HOST"], index=row["index"]
                    )
                    assert result.stdout.decode().strip() == row["host"]
