"""Faults that random seeds found, each cut down to a script, as seeds drift with the code."""

from serviced_sched.store import layout
from serviced_sched.store.interface import Record
from tests.simulation.scripting import running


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
