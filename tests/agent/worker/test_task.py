import pytest
from msgspec.structs import replace

from serviced_sched.agent.worker.mounts import mounts_of
from serviced_sched.agent.worker.task import task_of
from serviced_sched.model.assignment import Assignment
from serviced_sched.model.devices import Device, DeviceRequest
from serviced_sched.model.host import Host
from serviced_sched.model.task import Task, Volume
from serviced_sched.runtime.interface import RuntimeFailure

HOST = Host("a", devices=(Device("gpu0", "gpu"), Device("gpu1", "gpu")))
TASK = Task(
    devices=(DeviceRequest("gpu", share=500),),
    volumes=(Volume("volume", "data", "/data", read_only=True, per_instance=True, size=1),),
)
GPU, DISK = "device:gpu1=500", "disk:data=nfs:/mnt/nfs/"


def task_with_claims(*claims):
    assignment = Assignment("shop.db", 2, "a", 1, "", claims=claims)
    mounts = mounts_of(assignment, TASK, (), {}, has_run=False)
    return task_of(assignment, replace(TASK, volumes=mounts), HOST)


def test_claims_become_gpus_and_bind_mounts():
    task = task_with_claims(GPU, DISK)
    assert task.granted == (Device("gpu1", "gpu"),)
    assert task.environment["SERVICED_SCHED_DEVICES"] == "gpu1"
    folder = "/mnt/nfs/shop/db.2.data"
    assert task.volumes == (Volume("bind", folder, "/data", True, size=1, create=True),)


@pytest.mark.parametrize(
    ("claims", "expected"),
    [
        (["device:gpu2=500", DISK], "a no longer lists device gpu2"),
        ([DISK], "holds 0 gpu of the 1"),
        ([GPU], "volume data has no datastore"),
    ],
)
def test_an_instance_does_not_start_without_its_devices_and_disks(claims, expected):
    with pytest.raises(RuntimeFailure, match=expected):
        task_with_claims(*claims)
