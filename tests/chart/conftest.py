import pytest

from tests.chart.helm import Helm


@pytest.fixture
def helm(tmp_path):
    return Helm("helm", tmp_path)
