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
CARD, DISK = "device:gpu1=500", "disk:data=nfs:/mnt/nfs/"


def holding(*claims):
    assignment = Assignment("shop.db", 2, "a", 1, "", claims=claims)
    mounts = mounts_of(assignment, TASK, (), {}, has_run=False)
    return task_of(assignment, replace(TASK, volumes=mounts), HOST)


def test_claims_become_cards_and_binds():
    task = holding(CARD, DISK)
    assert task.granted == (Device("gpu1", "gpu"),)
    assert task.environment["SERVICED_SCHED_DEVICES"] == "gpu1"
    folder = "/mnt/nfs/shop/db.2.data"
    assert task.volumes == (Volume("bind", folder, "/data", True, size=1, create=True),)


@pytest.mark.parametrize(
    ("claims", "expected"),
    [
        (["device:gpu2=500", DISK], "a no longer lists device gpu2"),
        ([DISK], "holds 0 gpu of the 1"),
        ([CARD], "volume data has no datastore"),
    ],
)
def test_a_copy_does_not_start_without_what_it_asks_for(claims, expected):
    with pytest.raises(RuntimeFailure, match=expected):
        holding(*claims)
