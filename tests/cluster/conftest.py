import pytest

from tests.support.testbed import open_testbed


@pytest.fixture
def cluster(testbed):
    """With no agents yet. Each one gets a host of its own."""
    return testbed


@pytest.fixture(scope="module")
def module_cluster(tmp_path_factory):
    with open_testbed(tmp_path_factory.mktemp("cluster")) as cluster:
        yield cluster


@pytest.fixture
def service():
    """Makes a definition: by default a web server, or else a line of shell."""

    def define(name, script=None, **keys):
        command = {"command": ["sh", "-c", script]} if script else {}
        return {"name": name, "image": "box:1"} | command | keys

    return define
