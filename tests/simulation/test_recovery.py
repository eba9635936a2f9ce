"""Whole agents that restart on a store that was wiped, or restored to an earlier time."""

from contextlib import ExitStack

import pytest

from serviced_sched.agent.saved_state import SavedState
from serviced_sched.store import layout
from serviced_sched.store.interface import Record
from tests.simulation.scripting import apply, running
from tests.simulation.world import BOTH, SCHEDULER, WORKER, World
from tests.support.operations import Commands

DB = {"name": "db", "instances": 1, "on_disconnect": "wait"}


@pytest.fixture
def start():
    with ExitStack() as stack:

        def start(**roles):
            world = stack.enter_context(World(0, roles))
            world.run(3)
            return world

        yield start


def copy_of_store(world):
    records = world.database.records.items()
    return {key: record for key, record in records if key not in world.database.owners}


def replace_store(world, records, *, stopping=""):
    for name in stopping:
        world.machines[name].kill_agent()
    world.damage = "restore"
    world.set_store_down(True)
    world.run(1)
    for link in world.links:
        link.session = None
    world.database.owners.clear()
    world.database.change(dict.fromkeys(world.database.records) | records)
    world.set_store_down(False)


def start_agents(world, names):
    for name in names:
        world.machines[name].start_agent()
    world.run(20)


def is_brake_on(world):
    return layout.RESTORED in world.database.records


@pytest.mark.parametrize(
    "roles", [{"a": BOTH, "b": BOTH}, {"a": WORKER, "b": WORKER, "s": SCHEDULER}]
)
def test_a_host_that_an_instance_has_left_does_not_start_it_again(start, roles):
    world = start(**roles)
    apply(world, DB)
    world.run(5)
    old, [home] = copy_of_store(world), running(world, "db")
    world.operator.do(world.operator.call, Commands.drain, home, False, False)
    world.run(20)
    moved = running(world, "db")
    assert home not in moved
    replace_store(world, old, stopping=roles)

    start_agents(world, home)
    assert running(world, "db") == moved

    if "s" in roles:
        # A new pod, which has no saved state to compare with.
        world.machines["s"].disk = SavedState()
        start_agents(world, "s")
    assert is_brake_on(world)
    start_agents(world, roles)
    world.operator.do(world.operator.call, Commands.release_brake)
    world.run(60)
    assert (running(world, "db").total(), is_brake_on(world)) == (1, False)


def test_a_scheduler_does_not_fill_a_slot_that_only_seems_vacant(start):
    world = start(a=WORKER, b=WORKER, s=SCHEDULER)
    world.machines["a"].kill_agent()  # so that it has no later report to miss
    world.machines["b"].kill_agent()
    world.run(15)
    apply(world, DB)
    world.run(2)
    old = copy_of_store(world)
    start_agents(world, "b")
    assert running(world, "db") == {"b": 1}
    replace_store(world, old, stopping="bs")

    start_agents(world, "as")

    assert (running(world, "db"), is_brake_on(world)) == ({"b": 1}, True)


def test_agents_that_restart_on_a_store_that_lost_nothing_set_no_brake(start):
    world = start(a=BOTH, b=BOTH)
    apply(world, DB)
    world.run(5)
    replace_store(world, copy_of_store(world), stopping="ab")
    start_agents(world, "ab")
    assert (running(world, "db").total(), is_brake_on(world)) == (1, False)


@pytest.mark.parametrize(
    "marker", [{}, {layout.RESTORED: Record(b"{}", 0)}], ids=["files", "restore"]
)
def test_a_revoked_token_that_returns_with_an_old_store_is_revoked_again(start, marker):
    world = start(a=BOTH)
    operator = world.operator
    for name in ("kept", "revoked"):
        operator.do(operator.call, Commands.create_token, name, "viewer", (), None)
    world.run(3)
    old = copy_of_store(world)
    operator.do(operator.call, Commands.revoke_token, "revoked")
    world.run(3)
    replace_store(world, old | marker, stopping="a")

    start_agents(world, "a")

    stored = {key for key in world.database.records if key.startswith(layout.TOKENS)}
    assert stored == {layout.ADMIN_TOKEN, "tokens/kept"}
