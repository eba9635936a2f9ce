import pytest
from msgspec.structs import replace

from serviced_sched.analysis.preview import preview
from serviced_sched.model.storage import Datastore
from serviced_sched.model.task import Task, Volume
from tests.support.builders import G, cluster, host, reasons, redefine, service, spread, where


def store(name, size, **fields):
    return Datastore(name, f"/{name}", size * G, **fields)


def service_with_disks(name, instances=1, sizes=(2,), **fields):
    volumes = (
        Volume("volume", f"v{n}", f"/{n}", size=s * G, **fields) for n, s in enumerate(sizes)
    )
    return service(name, instances, Task(image=name, volumes=tuple(volumes)))


def outcome(hosts, services, *stores):
    snapshot = cluster(hosts, services)
    snapshot.datastores.update({each.name: each for each in stores})
    return preview(snapshot, 0).outcome


def datastores(snapshot):
    return [
        disk.datastore
        for document in snapshot.host_assignments.values()
        for disk in document.volumes
    ]


def test_a_shared_datastore_has_one_capacity_and_a_local_one_has_it_on_each_host():
    assert spread(outcome("ab", [service_with_disks("db", 5)], store("ssd", 5)), "db") == {
        "a": 2,
        "b": 2,
    }
    result = outcome("ab", [service_with_disks("db", 5)], store("nfs", 5, shared=True))
    assert len(where(result, "db")) == 2
    assert reasons(result, "db")[2].startswith("a lacks 1G of the 2G for volume v0, on nfs")


def test_a_volume_goes_to_a_datastore_that_suits_it_on_a_host_that_has_it():
    fast = store("ssd", 2, hosts="name = b", labels={"tier": "fast"})
    result = outcome(
        "ab", [service_with_disks("db", 2, requires="tier = fast")], fast, store("hdd", 9)
    )
    assert (where(result, "db"), datastores(result)) == ({0: "b"}, ["ssd"])


@pytest.mark.parametrize(("rank", "expected"), [("", "big"), ("packing", "small")])
def test_the_rank_chooses_among_datastores(rank, expected):
    result = outcome("a", [service_with_disks("db", rank=rank)], store("big", 9), store("small", 3))
    assert datastores(result) == [expected]


def test_an_instances_volumes_are_fitted_together():
    result = outcome(
        "a", [service_with_disks("db", sizes=(2, 4))], store("big", 4), store("small", 2)
    )
    assert datastores(result) == ["small", "big"]


def test_a_disk_takes_room_for_as_long_as_its_service_is_defined():
    snapshot = outcome("a", [service_with_disks("db"), service_with_disks("log")], store("ssd", 3))
    redefine(snapshot, "db", instances=0)
    snapshot = preview(snapshot, 0).outcome
    assert where(snapshot, "log") == {}
    redefine(snapshot, "db", state="removed")
    assert where(preview(snapshot, 0).outcome, "log") == {0: "a"}


def test_an_update_that_has_to_move_keeps_a_shared_disk_even_if_it_is_disposable():
    hosts = ["a", host("b", labels={"new": "yes"})]
    snapshot = outcome(hosts, [service_with_disks("db")], store("nfs", 2, shared=True))
    task = replace(snapshot.services["default.db"].task, image="db2")
    redefine(snapshot, "db", task=task, requires="new = yes", disposable_data=True)
    result = preview(snapshot, 0).outcome
    assert (where(result, "db"), datastores(result)) == ({0: "b"}, ["nfs"])
