"""The sizes of data, and the free space of hosts, in a file that is written by hand."""

import pytest

from serviced_sched.cli.offline import SnapshotFile
from serviced_sched.formats.native.volume_records import DataEntry, DiskEntry
from serviced_sched.model.errors import BadInput
from serviced_sched.model.storage import VolumeRecord

G = 1024**3
CLUSTER = """
services: [{name: db, volumes: ["pgdata:/data"]}]
hosts: [{name: a1}, {name: a2, free_disk: 30G}, {name: a3, free_disk: 500G}]
placements: [{service: db, host: a1}]
"""
WITH_DISK = """
services: [{name: db, volumes: [{source: main, target: /data, size: 40G}]}]
datastores: [{name: ssd, path: /ssd, size: 100G}]
hosts: [{name: a1}, {name: a2}]
placements: [{service: db, host: a1}]
"""


@pytest.fixture
def drain(write):
    def drain(text):
        file = SnapshotFile(write(text))
        plan = file.drain("a1", ignore_soft=False, move_data=True, bandwidth=0)
        return [(row["to"], row["bytes"], row["pause"]) for row in plan["data"]] or plan["blocked"]

    return drain


def data(keys):
    return CLUSTER + f"data: [{{service: db, volume: pgdata, host: a1, {keys}}}]"


def test_a_drain_chooses_a_host_with_room_for_the_data(drain):
    assert drain(data("size: 20G")) == [("a2", 20 * G, 1)]
    assert drain(data("size: 80G, files: 100000, changing: 1G")) == [("a3", 80 * G, 11)]
    assert drain(data("size: 2G, changing: 2G, read_ms: 1200")) == [("a2", 2 * G, 2)]
    assert "of free disk space" in drain(data("size: 1T"))[0]["reason"]


def test_every_field_of_a_record_has_a_key():
    """`snapshot` writes any new field, so a file could not be read back without its key."""
    keys = {*DataEntry.model_fields, *DiskEntry.model_fields}
    assert set(VolumeRecord.__struct_fields__) - keys == {"id", "users", "copy_of", "project"}


def test_a_volume_of_unknown_size_fits_anywhere(drain):
    assert drain(CLUSTER) == [("a2", None, None)]


@pytest.mark.parametrize(
    ("entry", "size"),
    [(None, 40 * G), ("", 40 * G), (", size: 3G", 3 * G), (", size: 0", 0)],
)
def test_a_disk_counts_as_full_unless_it_has_a_size(drain, entry, size):
    disks = f"disks: [{{service: db, volume: main, datastore: ssd, host: a1{entry}}}]"
    assert drain(WITH_DISK + ("" if entry is None else disks)) == [("a2", size, 1)]


def test_free_disk_does_not_say_that_a_host_lacks_external_volumes(write):
    services = "services: [{name: db, volumes: [{source: x, target: /x, external: true}]}]\n"
    for keys, host in (("free_disk: 1G", "a1"), ("free_disk: 1G, volumes: []", None)):
        file = SnapshotFile(write(services + f"hosts: [{{name: a1, {keys}}}]"))
        assert file.explain("db")["host"] == host
        assert ("volumes" in file.snapshot()["hosts"][0]) == (host is None)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (CLUSTER + "data: [{service: db, host: a1, size: 1G}]", "add `volume`"),
        (data("size: big"), "is not a size"),
        (data("files: 3"), "give its `size` too"),
        (data("moved_to: a2"), "only an old copy has `moved_to`"),
        (data("transfer: {number: 1, source: a1, target: a1, job: 1}"), "goes nowhere"),
        (data("transfer: {number: 1, source: a2, target: a3, job: 1}"), "a1 has no part in"),
        (data("move: 1, transfer: {number: 1, source: a1, target: a3, job: 1}"), "its `target`"),
    ],
)
def test_keys_that_contradict_each_other_are_refused(write, text, words):
    with pytest.raises(BadInput, match=words):
        SnapshotFile(write(text))
