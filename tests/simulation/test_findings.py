"""Faults that random seeds found, each cut down to a script, as seeds drift with the code."""

import pytest
from msgspec.structs import replace

from serviced_sched.api import brake
from serviced_sched.store import layout
from serviced_sched.store.interface import Record
from tests.simulation.scripting import apply, running


def test_a_worker_rereads_a_revision_that_was_unreadable(cluster):
    world = cluster("a", {"name": "web"})
    key = layout.key(layout.REVISIONS, world.intents.services["default.web"].revision)
    good, machine = world.database.records[key], world.machines["a"]
    world.database.change({key: Record(b"[", good.version + 1)})
    for each in world.machines.values():
        each.power_off()
        each.start_agent()
    world.run(20)
    assert running(world, "web") == {}
    world.database.change({key: Record(good.data, good.version + 2)})
    world.run(20)
    assert running(world, "web") == {machine.name: 1}


@pytest.mark.parametrize("reissued_as", [{"goal": "follow"}, {"index": 1}], ids=str)
def test_a_restarted_worker_keeps_a_container_whose_serial_was_issued_again(cluster, reissued_as):
    """As by a leader that planned on a restored store, before any worker had told it so."""
    world = cluster("a", {"name": "web"})
    machine, (old,) = world.machines["a"], world.documents.copies()
    apply(world, {"name": "web", "image": "v2"})
    world.run(20)
    document, changes = world.documents.by_host["a"], world.containers.changes
    forked = replace(document, copies=(old, replace(document.copies[0], **reissued_as)))
    for each in world.machines.values():
        each.kill_agent()
    world.damage = "restore"
    world.database.change(
        {"assignments/a": Record(layout.encode(forked), 0), layout.RESTORED: Record(b"{}", 0)}
    )
    for each in world.machines.values():
        each.start_agent()
    world.run(30)
    assert world.containers.changes == changes
    world.operator.do(world.operator.call, brake.release)
    world.run(30)
    assert [task.image for task in machine.daemon.running().values()] == ["v2"]


def test_a_short_lease_does_not_lapse_because_its_revision_is_unreadable(cluster):
    world = cluster("a", {"name": "web", "on_disconnect": "stop", "stop_grace_period": 0}, grace=10)
    key = layout.key(layout.REVISIONS, world.intents.services["default.web"].revision)
    machine, changes = world.machines["a"], world.containers.changes
    world.database.change({key: Record(b"[", 1)})
    machine.kill_agent()
    machine.start_agent()
    world.run(30)
    assert (running(world, "web"), world.containers.changes) == ({"a": 1}, changes)
