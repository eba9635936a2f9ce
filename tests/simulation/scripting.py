"""For tests that script a world's faults, rather than draw them."""

from collections import Counter

GRACE, SESSION = 60, 10


def apply(world, service):
    assert world.operator.do(world.operator.apply, service)


def running(world, name):
    """How many copies really run on each host."""
    return Counter(
        machine.name
        for machine in world.hosts
        for ref in machine.daemon.running()
        if ref.service == f"default.{name}"
    )
