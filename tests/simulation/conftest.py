from contextlib import ExitStack

import pytest

from tests.simulation.scripting import GRACE, SESSION, apply
from tests.simulation.world import SCHEDULER, WORKER, World


@pytest.fixture
def cluster():
    """Returns a function that creates a World. Every invariant is checked, as in a random run."""
    with ExitStack() as stack:

        def make(hosts, *services, grace=GRACE):
            roles = dict.fromkeys(hosts, WORKER) | {"l1": SCHEDULER, "l2": SCHEDULER}
            world = stack.enter_context(World(0, roles, grace=grace, session_timeout=SESSION))
            world.run(3)
            for service in services:
                apply(world, service)
                world.run(10)
            return world

        yield make
