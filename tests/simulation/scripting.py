"""Helpers for tests that script their faults instead of choosing them at random."""

from collections import Counter

from serviced_sched.model.assignment import HostAssignments
from serviced_sched.store import layout
from tests.simulation.kernel import suspend

GRACE, SESSION = 60, 10


def apply(world, service):
    assert world.operator.do(world.operator.apply, service)


def fail_between_documents(world, monkeypatch, is_due):
    """Gives each document its own commit, and kills the leader before one that `is_due` accepts."""
    monkeypatch.setattr(layout.batches, "__defaults__", (1,))
    leader = world.leader

    def die(writes):
        documents = (write for write in writes if write.key.startswith(layout.ASSIGNMENTS))
        if any(is_due(layout.decode(write.data, HostAssignments)) for write in documents):
            leader.kill_agent()
            suspend()

    leader.before_commit = die
    return leader


def running(world, name):
    """Returns how many of the service's containers really run on each host."""
    return Counter(
        machine.name
        for machine in world.hosts
        for ref in machine.daemon.running()
        if ref.service == f"default.{name}"
    )
