import pytest

from tests.ensemble.schedulers import Schedulers


@pytest.fixture
def schedulers(tmp_path):
    made = Schedulers(tmp_path)
    yield made
    made.close()
