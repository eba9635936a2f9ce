"""How each runtime provides GPUs and other devices, and disks on datastores."""

import secrets
from pathlib import Path

import pytest

from serviced_sched.model.devices import Device
from serviced_sched.model.task import Task, Volume
from serviced_sched.runtime.docker.container import Owner, container_config
from serviced_sched.runtime.docker.runtime import DockerRuntime
from serviced_sched.runtime.interface import CopyRef, RuntimeFailure
from serviced_sched.runtime.process.launch import launch_for
from serviced_sched.runtime.process.runtime import ProcessRuntime
from tests.support.waiting import until

REF = CopyRef("shop.db", 0, 1)
GPUS = (Device("gpu1", "gpu"), Device("GPU-3a2f", "gpu"))
FPGA = Device("fpga0", "fpga", path="/dev/zero")


def test_docker_is_asked_for_devices_by_path_or_by_the_drivers_id():
    config = container_config(Owner("c", "a"), REF, Task(granted=(*GPUS, FPGA)), "", 1)
    assert config["HostConfig"]["DeviceRequests"] == [
        {"DeviceIDs": ["1", "GPU-3a2f"], "Capabilities": [["gpu"]]}
    ]
    assert config["HostConfig"]["Devices"] == [
        {"PathOnHost": "/dev/zero", "PathInContainer": "/dev/zero", "CgroupPermissions": "rwm"}
    ]


def test_a_process_sees_only_its_own_gpus(tmp_path):
    task = Task(command="true", environment={"CUDA_VISIBLE_DEVICES": "0"}, granted=(*GPUS, FPGA))
    environment = launch_for(task, None, tmp_path, (), "").environment
    assert environment["CUDA_VISIBLE_DEVICES"] == "1,GPU-3a2f"


def test_a_process_does_not_start_without_its_device_file(tmp_path):
    task = Task(command="true", granted=(Device("a0", "a", path=str(tmp_path / "gone")),))
    with pytest.raises(RuntimeFailure, match="gone does not exist on this host"):
        launch_for(task, None, tmp_path, (), "")


@pytest.fixture(params=["process", "docker", "docker, from an agent in a container"])
def write_to(request, tmp_path, monkeypatch):
    """Starts a copy that writes a file to its disk on a datastore."""
    if request.param == "process":
        runtime, image = ProcessRuntime("c", "a", "127.0.0.1", tmp_path / "agent"), ""
    else:
        image = request.getfixturevalue("busybox_image")
        runtime = DockerRuntime(secrets.token_hex(8), "a", "127.0.0.1")
    if "container" in request.param:
        is_dir = Path.is_dir
        monkeypatch.setattr(Path, "is_dir", lambda path: path.name != "store" and is_dir(path))

    def write_to(datastore):
        disk = Volume("bind", str(datastore / "shop/db.0.data"), "/data", size=1, create=True)
        script = f"echo kept > {'/' if image else ''}data/note"
        runtime.start(REF, Task(image=image, command=("sh", "-c", script), volumes=(disk,)))
        return Path(disk.source, "note")

    yield write_to
    runtime.remove(REF)


def test_a_disk_is_made_only_once_its_datastore_is_there(write_to, tmp_path):
    with pytest.raises(RuntimeFailure, match=r"datastore's path .*store does not exist"):
        write_to(tmp_path / "store")
    assert not (tmp_path / "store").exists()

    (tmp_path / "store").mkdir()
    note = write_to(tmp_path / "store")

    assert until(lambda: note.exists() and note.read_text()) == "kept\n"
