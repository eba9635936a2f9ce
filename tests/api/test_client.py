import json
import os
import re
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from serviced_sched.client import BadInput, Client, Denied, NotFound, Stale, Unreachable
from serviced_sched.client.config import find_agent, local_cluster_file
from tests.support.local import IDLE
from tests.support.waiting import until

MANUAL = Path(__file__).parents[2] / "docs" / "api.md"


def test_a_service_is_driven_from_apply_to_removal(client):
    web = IDLE | {"name": "web", "command": "echo one; echo two; exec sleep 600"}
    cursor = client.events()["cursor"]
    client.apply({"app": "py", "services": [web]})
    client.scale("py.web", 2)
    until(lambda: client.services("web", app="py")[0]["ready"] == 2)
    for row in client.instances(app="py"):
        until(lambda id=row["id"]: b"".join(client.logs(id, tail=1)) == b"two\n")
    client.command("remove", "py.web")
    kinds = [e["kind"] for e in client.events(cursor)["events"] if e["app"] == "py"]
    assert [kind for kind in kinds if kind in ("apply", "scale", "remove")] == [
        "apply",
        "scale",
        "remove",
    ]


def test_each_refusal_is_an_exception_of_its_own(cluster, client):
    with pytest.raises(BadInput) as caught:
        client.apply({"services": [{"name": "a", "memroy": 1}, {"name": "b", "cpu": "lots"}]})
    assert [p.where for p in caught.value.problems] == ["services[0].memroy", "services[1].cpu"]
    with pytest.raises(NotFound, match="no service named 'nothing'"):
        client.scale("nothing", 1)
    with pytest.raises(NotFound):
        list(client.logs("host-1-999999"))
    with pytest.raises(BadInput, match="verb"):
        client.command("explode", "web")
    with pytest.raises(Stale):
        client.apply({}, expect={"default.web": "absent"})
    with Client(cluster.server, "wrong") as stranger, pytest.raises(Denied):
        stranger.hosts()
    with Client(cluster.deaf_address, "any") as lost, pytest.raises(Unreachable, match="no agent"):
        lost.hosts()


@pytest.mark.parametrize("named_by", ["argument", "variable", None])
def test_up_is_advised_only_if_no_server_was_named(named_by, monkeypatch, tmp_path):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        monkeypatch.setattr("serviced_sched.client.config.DEFAULT_LISTEN", address)
        monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
        monkeypatch.setenv("SERVICED_SCHED_SERVER", address if named_by == "variable" else "")
        client = Client(address if named_by == "argument" else None, "any")
        with client, pytest.raises(Unreachable, match="no agent answers") as caught:
            client.status()
    assert ("serviced-sched up" in str(caught.value)) == (named_by is None)


def test_an_unanswered_change_is_not_reported_as_undone():
    with socket.create_server(("127.0.0.1", 0)) as mute:
        client = Client(f"127.0.0.1:{mute.getsockname()[1]}", "any", timeout=0.5)
        with client, pytest.raises(Unreachable, match="either whole or not at all"):
            client.apply({})


@pytest.mark.parametrize("status", [200, 302, 404, 502])
def test_another_kind_of_server_counts_as_unreachable(status):
    class Page(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(b"<html>")

    with HTTPServer(("127.0.0.1", 0), Page) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        client = Client(f"127.0.0.1:{server.server_port}", "any")
        with client, pytest.raises(Unreachable, match=f"no agent gives .HTTP {status}"):
            client.status()


def test_the_manuals_example_runs(cluster):
    [example] = re.findall(r"```python\n(.*?)```", MANUAL.read_text(), re.DOTALL)
    result = subprocess.run(
        [sys.executable, "-c", example], env=cluster.env, capture_output=True, text=True
    )
    assert (result.returncode, result.stderr) == (0, "")
    assert len(cluster.client.instances("shop.clock")) == 3
    cluster.client.command("remove", app="shop")


@pytest.fixture
def leave_address(tmp_path, monkeypatch):
    """As `up` does. Locating calls nothing."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    monkeypatch.delenv("SERVICED_SCHED_SERVER", raising=False)
    monkeypatch.delenv("SERVICED_SCHED_TOKEN", raising=False)
    local_cluster_file().parent.mkdir()
    return lambda pid: local_cluster_file().write_text(
        json.dumps({"server": "http://up:1", "token": "ups", "pid": pid})
    )


def test_the_token_of_up_goes_to_up_alone(leave_address, monkeypatch):
    leave_address(os.getpid())
    assert find_agent(None, None) == find_agent("up:1", None) == ("http://up:1", "ups")
    assert find_agent("other:1", None) == ("http://other:1", "")
    monkeypatch.setenv("SERVICED_SCHED_SERVER", "other:2")
    monkeypatch.setenv("SERVICED_SCHED_TOKEN", "mine")
    assert find_agent(None, None) == ("http://other:2", "mine")


def test_the_address_of_a_killed_up_is_not_used(leave_address):
    with subprocess.Popen(["true"]) as ended:
        leave_address(ended.pid)
    assert find_agent(None, None) == ("http://127.0.0.1:4980", "")


@pytest.mark.parametrize(
    ("server", "url"),
    [
        ("node1", "http://node1:4980"),
        (" Node1:80/ ", "http://node1:80"),
        ("[::1]", "http://[::1]:4980"),
        ("HTTPS://proxy.example/Sched/", "https://proxy.example/Sched"),
    ],
)
def test_a_server_is_a_host_an_address_or_a_url(leave_address, server, url):
    assert find_agent(server, None).server == url


@pytest.mark.parametrize(
    "server", ["", "a:70000", "a:port", "ftp://a", "a b", "a..b", "me:pw@a", "[zz]", "[:::]", "a?b"]
)
def test_anything_else_is_bad_input(leave_address, server):
    with pytest.raises(BadInput, match="is not an address"):
        Client(server)
