"""Helpers for tests that script their faults instead of choosing them at random."""

from collections import Counter

GRACE, SESSION = 60, 10


def apply(world, service):
    assert world.operator.do(world.operator.apply, service)


def running(world, name):
    """Returns how many of the service's containers really run on each host."""
    return Counter(
        machine.name
        for machine in world.hosts
        for ref in machine.daemon.running()
        if ref.service == f"default.{name}"
    )
