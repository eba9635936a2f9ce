"""How the client finds its agent and its token."""

import json
import os
import subprocess

import pytest

from serviced_sched.client import BadInput, Client
from serviced_sched.client.config import local_cluster_file
from serviced_sched.client.destination import find_destination


def find_agent(server, token):
    found = find_destination(server, token)
    return *found.servers, found.token


@pytest.fixture
def write_up_file(tmp_path, monkeypatch):
    """Returns a function that writes the file of a running `up`. No test here calls its address."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    monkeypatch.delenv("SERVICED_SCHED_SERVER", raising=False)
    monkeypatch.delenv("SERVICED_SCHED_TOKEN", raising=False)
    local_cluster_file().parent.mkdir()
    return lambda pid: local_cluster_file().write_text(
        json.dumps({"server": "http://up:1", "token": "ups", "pid": pid})
    )


def test_the_token_of_up_is_sent_only_to_up(write_up_file, monkeypatch):
    write_up_file(os.getpid())
    assert find_agent(None, None) == find_agent("up:1", None) == ("http://up:1", "ups")
    assert find_agent("other:1", None) == ("http://other:1", "")
    monkeypatch.setenv("SERVICED_SCHED_SERVER", "other:2")
    monkeypatch.setenv("SERVICED_SCHED_TOKEN", "mine")
    assert find_agent(None, None) == ("http://other:2", "mine")


def test_the_address_of_a_killed_up_is_not_used(write_up_file):
    with subprocess.Popen(["true"]) as ended:
        write_up_file(ended.pid)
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
def test_a_server_is_a_host_an_address_or_a_url(write_up_file, server, url):
    assert find_destination(server).servers == (url,)


@pytest.mark.parametrize(
    "server", ["", "a:70000", "a:port", "ftp://a", "a b", "a..b", "me:pw@a", "[zz]", "[:::]", "a?b"]
)
def test_a_malformed_server_is_bad_input(write_up_file, server):
    with pytest.raises(BadInput, match="is not an address"):
        Client(server)
