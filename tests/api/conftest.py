import httpx
import pytest

from tests.support.local import Machine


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
    """The scheduler's, then the two plain workers'."""
    return [agent["url"] for agent in client.status()["agents"]]
