"""Commands that arrive before the volume records have caught up with an earlier one."""

import pytest

from serviced_sched.model.errors import Blocked
from tests.support.operations import volumes_report

DB = {"name": "db", "image": "postgres"}
DISK = {"source": "data", "target": "/data", "size": "1G"}
NAS = {"name": "nas", "path": "/nas", "size": "9G", "shared": True}
NFS = {"source": "data", "target": "/data", "driver_opts": {"type": "nfs", "device": ":/x"}}


@pytest.fixture(autouse=True)
def image_with_a_volume(sim):
    sim.behave("postgres", volumes=("/data",))


def rename(sim, name, **keys):
    return sim.apply(DB | {"name": name} | keys, prune=True)


def start_unreported(sim, **keys):
    """Starts the container on b, and delays b's report. Returns its mounts and b's connection."""
    connection = sim.workers["b"][0].store

    def delay_reports():
        connection.is_cut = bool(sim.containers("db"))

    sim.operator.cordon("a")
    sim.invariants.append(delay_reports)
    sim.apply(DB | keys)
    sim.run(3)
    sim.invariants.pop()
    sim.operator.uncordon("a")
    mounts = sim.runtimes["b"].mounts("db")
    assert (len(mounts), volumes_report(sim.snapshot())) == (1, [])
    return mounts, connection


def test_a_rename_keeps_an_image_volume_that_was_not_on_record_yet(sim):
    mounts, connection = start_unreported(sim)
    rename(sim, "pg")
    sim.run(3)
    connection.is_cut = False
    sim.run(20)
    assert sim.runtimes["b"].mounts("pg") == mounts


@pytest.mark.parametrize("order", ["stop-first", "start-first"])
def test_a_move_is_cancelled_when_its_instance_turns_out_to_have_data(sim, order):
    mounts, connection = start_unreported(sim, update_config={"order": order})
    sim.drain("b", move_data=False)
    sim.run(3)
    connection.is_cut = False
    sim.run(20)
    sim.operator.uncordon("b")
    sim.operator.command("restart", ["db"])
    sim.run(20)
    assert (sim.placed("db"), sim.runtimes["b"].mounts("db")) == ([(0, "b")], mounts)


@pytest.mark.parametrize("order", ["stop-first", "start-first"])
def test_a_move_takes_along_the_data_that_its_instance_turns_out_to_have(sim, order):
    [mounts], connection = start_unreported(sim, update_config={"order": order})
    sim.runtimes["b"].data.rows["default", mounts["/data"]] = ["row"]
    sim.drain("b")
    sim.run(3)
    connection.is_cut = False
    sim.run(30)
    [(_, target)] = sim.placed("db")
    [mounted] = sim.runtimes[target].mounts("db")
    assert target != "b"
    assert sim.runtimes[target].data.rows["default", mounted["/data"]] == ["row"]


def test_scaling_to_zero_and_back_gives_network_storage_no_second_writer(sim):
    sim.apply(DB | {"image": "plain", "volumes": [NFS]})
    sim.run(8)
    sim.kill_agent("a")
    sim.run(90)
    for count in (0, 1):
        sim.operator.scale("db", count)
        sim.run(8)
    assert sim.placed("db") == [(0, "a")]


@pytest.mark.parametrize("name", ["db", "postgres"])
def test_a_second_rename_is_refused_until_the_first_has_taken_the_data(sim, name):
    rename(sim, "db")
    sim.run(8)
    mounts = sim.runtimes["a"].mounts("db")
    rename(sim, "pg")
    with pytest.raises(Blocked, match="pg has yet to take over the data of db"):
        rename(sim, name)
    sim.run(20)
    rename(sim, name)
    sim.run(20)
    assert sim.runtimes["a"].mounts(name) == mounts


@pytest.mark.parametrize("waits", [False, True])
def test_a_renamed_service_that_is_removed_at_once_still_gets_the_data(sim, waits):
    rename(sim, "db")
    sim.run(8)
    mounts = sim.runtimes["a"].mounts("db")
    rename(sim, "pg")
    sim.operator.command("remove", ["pg"])
    if waits:
        sim.run(20)
    rename(sim, "pg")
    sim.run(20)
    assert sim.runtimes["a"].mounts("pg") == mounts


def test_an_instance_is_not_placed_while_its_shared_disk_may_still_be_deleted(sim):
    sim.apply(DB | {"volumes": [DISK]}, datastores=[NAS])
    sim.run(8)
    sim.operator.command("stop", ["db"])
    sim.run(8)
    sim.operator.remove_volume("data")
    sim.kill_agent("a")
    sim.run(2)
    sim.operator.command("start", ["db"])
    sim.run(30)
    assert sim.ps("db")[0]["reason"] == "waiting for a to remove disk data"
    sim.start_agent("a")
    sim.run(20)
    assert len(sim.placed("db")) == len(sim.folders) == 1
