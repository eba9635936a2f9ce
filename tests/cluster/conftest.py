import pytest

from tests.support.testbed import open_testbed


@pytest.fixture
def cluster(testbed):
    """A cluster with no agents yet. Each agent that a test starts gets a host of its own."""
    return testbed


@pytest.fixture(scope="module")
def module_cluster(tmp_path_factory):
    with open_testbed(tmp_path_factory.mktemp("cluster")) as cluster:
        yield cluster


@pytest.fixture
def service():
    """Returns a function that defines a service: a web server, or else a shell script."""

    def define(name, script=None, **keys):
        command = {"command": ["sh", "-c", script]} if script else {}
        return {"name": name, "image": "box:1"} | command | keys

    return define
