from contextlib import ExitStack
from itertools import count

import httpx
import pytest

from serviced_sched.client import Client
from tests.support.local import Machine

_SERIALS = count(1)


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    with Machine(tmp_path_factory.mktemp("api")) as machine:
        up = machine.up("--hosts", 3)
        yield machine
        assert "Traceback" not in up.err


@pytest.fixture
def client(cluster):
    return cluster.client


@pytest.fixture
def http(cluster):
    headers = {"Authorization": f"Bearer {cluster.token}"}
    with httpx.Client(
        base_url=cluster.server, headers=headers, trust_env=False, timeout=60
    ) as http:
        yield http


@pytest.fixture
def agent_urls(client):
    """The scheduler's URL, followed by those of the two agents that are only workers."""
    return [agent["url"] for agent in client.status()["agents"]]


@pytest.fixture
def client_with_token(cluster, client):
    """Provides a function that creates a token, and returns a client that uses it."""
    with ExitStack() as clients:

        def make(role, *apps, server=None, **options):
            name = f"token-{next(_SERIALS)}"
            secret = client.create_token(name, role, apps=apps, **options)["token"]
            new_client = clients.enter_context(Client(server or cluster.server, secret))
            new_client.name, new_client.secret = name, secret
            return new_client

        yield make
