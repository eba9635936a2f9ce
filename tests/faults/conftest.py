import pytest

from tests.faults.rig import open_rig


@pytest.fixture
def rig(tmp_path):
    with open_rig(tmp_path) as rig:
        yield rig
