import pytest

from tests.faults.rig import open_rig


@pytest.fixture
def rig(tmp_path, docker_client, busybox_image):
    with open_rig(tmp_path, docker_client, busybox_image) as rig:
        yield rig
