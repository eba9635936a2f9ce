"""The contract of `Runtime.data`, for volumes and for disks."""

import pytest

from serviced_sched.model.storage import FoundVolume
from serviced_sched.model.task import Volume
from tests.runtime.benches import WEB

DATA = Volume("volume", "data", "/data")


@pytest.fixture(params=["in_docker", "as_process"])
def bench(request):
    if request.param == "in_docker":
        request.getfixturevalue("docker_client")
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["volume", "disk"])
def volume(request, bench, tmp_path):
    (tmp_path / "store").mkdir()
    disk = Volume("bind", f"{tmp_path}/store/shop/web.0.data", "/data", size=1, create=True)
    volume = DATA if request.param == "volume" else disk
    yield volume
    bench.runtime.data.write_lock("shop", volume, 0)


def test_a_lock_needs_no_volume_and_outlives_the_agent(bench, volume):
    data, found = bench.runtime.data, bench.runtime.volumes()
    assert data.read_lock("shop", volume) == 0
    for lock in (9, 10, 10, 3):
        data.write_lock("shop", volume, lock)
        assert bench.new_runtime().data.read_lock("shop", volume) == lock
    assert data.read_lock("shop", Volume("volume", "other", "/data")) == 0
    assert data.read_lock("blog", DATA) == 0
    assert not data.exists("shop", volume)
    assert bench.runtime.volumes() == found

    data.write_lock("shop", volume, 0)
    assert data.read_lock("shop", volume) == 0


def test_a_created_volume_is_the_one_that_an_instance_mounts(bench, volume):
    data = bench.runtime.data
    data.create("shop", volume)
    data.create("shop", volume)
    assert data.exists("shop", volume)
    assert (FoundVolume("data", "shop") in bench.runtime.volumes()) == (volume == DATA)
    assert data.running_users("shop", volume) == []

    bench.run(volumes=(volume,), stop_signal="SIGKILL")
    assert len(data.running_users("shop", volume)) == 1
    assert data.running_users("blog", DATA) == []
    bench.runtime.stop(WEB)
    assert data.running_users("shop", volume) == []

    bench.runtime.remove(WEB)
    bench.runtime.remove_volume("shop", volume)
    assert not data.exists("shop", volume)
