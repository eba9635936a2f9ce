"""The errors that the client raises when no agent answers properly."""

import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from serviced_sched.client import Client, Unreachable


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
    with socket.create_server(("127.0.0.1", 0)) as silent:
        client = Client(f"127.0.0.1:{silent.getsockname()[1]}", "any", timeout=0.5)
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
