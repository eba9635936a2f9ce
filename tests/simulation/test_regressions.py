"""Bugs that random seeds found. Each is scripted, since a seed's history changes with the code."""

import pytest
from msgspec.structs import replace

from serviced_sched.store import layout
from serviced_sched.store.interface import Record
from tests.simulation.kinds import KINDS
from tests.simulation.scripting import GRACE, apply, fail_between_documents, running
from tests.support.operations import Commands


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
    """A leader does this if it plans on a restored store before any worker has noticed."""
    world = cluster("a", {"name": "web"})
    machine, (old,) = world.machines["a"], world.documents.assignments()
    apply(world, {"name": "web", "image": "v2"})
    world.run(20)
    document, changes = world.documents.by_host["a"], world.containers.changes
    forked = replace(document, assignments=(old, replace(document.assignments[0], **reissued_as)))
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
    world.operator.do(world.operator.call, Commands.release_brake)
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


def test_a_shared_disk_stays_on_record_if_the_leader_dies_while_moving_it(cluster, monkeypatch):
    world = cluster("ab", {"name": "san"} | KINDS["san"])
    operator = world.operator
    assert running(world, "san") == {"a": 1}
    operator.do(operator.command, "stop", "san")
    operator.do(operator.call, Commands.cordon, "a")
    world.run(10)
    world.shared_storage["san.0.san"].exists = False
    leader = fail_between_documents(world, monkeypatch, lambda document: document.assignments)
    operator.do(operator.command, "start", "san")
    world.run(40)
    assert (leader.is_up, running(world, "san")) == (False, {})
    assert world.machines["b"].daemon.take_missing() == {"san.0.san"}
    assert [len(world.documents.by_host[host].volumes) for host in "ab"] == [0, 1]


def test_completed_work_stays_done_if_the_leader_dies_while_moving_it(cluster, monkeypatch):
    world = cluster("ab", {"name": "migrate", "image": "migrate:v1", "one_shot": True})
    world.machines["a"].kill_agent()
    world.run(GRACE / 2)
    leader = fail_between_documents(world, monkeypatch, lambda document: not document.lost)
    world.run(3 * GRACE)
    assert not leader.is_up
    assert [
        (assignment.host, assignment.completed) for assignment in world.documents.assignments()
    ] == [("b", True)]
    assert world.machines["b"].daemon.starts == []


def test_an_instance_stays_on_a_broken_host_once_another_shares_its_volume(cluster):
    world = cluster("ab")
    broken = world.machines["a"]
    broken.daemon.is_broken = broken.has_failed = True
    apply(world, {"name": "db", "instances": 1} | KINDS["db"])
    assert world.run_until(
        lambda: any(c.tried for c in world.documents.assignments()), 60, every=0.001
    )
    broken.freeze(3)  # so that it does not confirm the stop before the second replica is placed
    world.operator.do(world.operator.scale, "db", 2)
    world.run(5)
    broken.daemon.is_broken = False
    world.run(30)
    assert running(world, "db") == {"a": 2}


def test_a_per_host_service_reaches_a_host_once_that_is_no_longer_avoided(cluster):
    world = cluster("ab")
    broken = world.machines["a"]
    broken.daemon.is_broken = broken.has_failed = True
    apply(world, {"name": "web"})
    assert world.run_until(lambda: world.intents.snapshot().avoided_until("a"), 60)
    broken.daemon.is_broken = False
    apply(world, {"name": "log", "instances": "per-host"})
    world.run(10)
    assert running(world, "log") == {"b": 1}
    world.run(90)
    assert running(world, "log") == {"a": 1, "b": 1}


def test_an_older_version_does_not_redo_what_a_cancelled_update_has_completed(cluster):
    # A completed instance takes no room, so only the spread sends the second one to b.
    batch = {"name": "batch", "image": "batch:v1", "completes": True, "spread": ["host"]}
    world = cluster("ab", batch)
    world.machines["a"].freeze(5)  # so that its instance stays on the older version
    apply(world, batch | {"image": "batch:v2", "instances": 2})
    world.run(0.5)
    (job,) = world.intents.snapshot().open_jobs()
    world.operator.do(world.operator.call, Commands.cancel, job.id)
    world.run(20)
    revision = world.intents.services["default.batch"].revision
    assert [c.host for c in world.documents.assignments() if c.revision == revision] == ["b"]
    world.machines["b"].kill_agent()
    world.run(2 * GRACE)
    assert [(c.host, c.completed) for c in world.documents.assignments() if c.index] == [
        ("a", True)
    ]
