import pytest

from tests.chart.helm import Helm
from tests.chart.release import release, zookeeper_image
from tests.support.kubernetes import api_server

__all__ = ["release", "zookeeper_image"]


@pytest.fixture
def helm(tmp_path):
    return Helm("helm", tmp_path)


@pytest.fixture(scope="module")
def new_namespace(tmp_path_factory):
    with api_server(tmp_path_factory.mktemp("kubernetes")) as make:
        yield make
