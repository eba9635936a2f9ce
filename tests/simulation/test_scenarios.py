"""Faults that operators of other schedulers report. Hosts have 8G and instances reserve 1G."""

import pytest

from serviced_sched.operations.listings.rows import brake_report
from serviced_sched.store import layout
from tests.simulation.scripting import GRACE, SESSION, apply, running
from tests.support.operations import Commands

SESSION_EXPIRED = 1.2 * SESSION  # a silent agent's session has expired by this time
WRITER = {"name": "writer", "instances": 1}


def containers(world):
    return {machine.name: machine.daemon.container_ids() for machine in world.hosts}


def brakes(world):
    return [
        row["hosts"] for row in brake_report(world.operator.do(world.operator.cache.fresh_snapshot))
    ]


def cut(world, hosts, is_cut=True):
    for name in hosts:
        world.machines[name].set_cut(is_cut)


def test_mass_loss_trips_a_visible_brake_and_the_survivors_are_not_flooded(cluster):
    world = cluster("abcdefghij", {"name": "web", "instances": 40})
    before, changes = containers(world), world.containers.changes
    assert running(world, "web") == dict.fromkeys("abcdefghij", 4)
    cut(world, "abcdefgh")
    world.run(120)
    assert brakes(world) == [list("abcdefgh")]
    cut(world, "abcdefgh", False)
    world.run(120)
    assert brakes(world) == []
    assert (containers(world), world.containers.changes) == (before, changes)


def test_an_operator_can_release_the_brake(cluster):
    world = cluster("abcdefghij", {"name": "web", "instances": 40})
    cut(world, "abcdefgh")
    world.run(110)
    assert [running(world, "web")[name] for name in "ij"] == [4, 4]
    world.operator.do(world.operator.call, Commands.release_brake)
    world.run(10)
    assert brakes(world) == []
    assert [running(world, "web")[name] for name in "ij"] == [8, 8]
    cut(world, "abcdefgh", False)
    world.run(20)
    assert running(world, "web").total() == 40


def test_a_single_loss_is_repaired_right_after_its_grace(cluster):
    world = cluster("abcdefghij", {"name": "web", "instances": 40})
    world.machines["a"].power_off()
    assert world.run_until(
        lambda: "agents/a" not in world.database.records, SESSION_EXPIRED, every=0.1
    )
    world.run(GRACE - 0.5)
    assert (running(world, "web").total(), brakes(world)) == (36, [])
    world.run(4)
    assert running(world, "web").total() == 40


@pytest.fixture
def pair(cluster):
    def make(on_disconnect):
        world = cluster(
            "ab",
            WRITER | {"on_disconnect": on_disconnect},
            {"name": "web", "instances": 2, "strategy": "prefer-separate"},
        )
        assert (running(world, "writer"), running(world, "web")) == ({"a": 1}, {"a": 1, "b": 1})
        return world

    return make


def test_a_partitioned_host_stops_its_writer_before_another_may_start(pair):
    world = pair("stop")
    cut(world, "a")
    world.run(GRACE)
    assert running(world, "writer") == {}
    world.run(300 - GRACE)
    assert (running(world, "writer"), running(world, "web")) == ({"b": 1}, {"a": 1, "b": 2})
    cut(world, "a", False)
    world.run(20)
    assert (running(world, "writer"), running(world, "web").total()) == ({"b": 1}, 2)


def test_a_frozen_agents_writer_is_not_replaced(pair):
    world = pair("wait")
    before = containers(world)["a"]
    world.machines["a"].freeze(300)
    world.run(299)
    assert (running(world, "writer"), running(world, "web")) == ({"a": 1}, {"a": 1, "b": 2})
    assert "declare-dead a" in world.intents.snapshot().waiting["default.writer"][0].reason
    world.run(20)
    assert (running(world, "writer"), running(world, "web").total()) == ({"a": 1}, 2)
    assert containers(world)["a"].items() < before.items()


def test_a_waiting_writer_is_replaced_once_its_host_is_declared_dead(pair):
    world = pair("wait")
    world.machines["a"].power_off()
    world.run(300)
    assert running(world, "writer") == {}
    world.operator.do(world.operator.call, Commands.declare_dead, "a")
    world.run(5)
    assert running(world, "writer") == {"b": 1}


def test_a_cut_off_agent_that_was_declared_dead_does_not_restart_its_writer(pair):
    world = pair("wait")
    machine = world.machines["a"]
    machine.freeze(40)
    cut(world, "a")
    world.run(30)
    machine.daemon.lose_power()
    world.operator.do(world.operator.call, Commands.declare_dead, "a")
    world.run(60)
    assert running(world, "writer") == {"b": 1}


def test_a_leader_frozen_between_deciding_and_writing_is_refused_by_the_store(cluster):
    web = {"name": "web", "instances": 4}
    world = cluster("abcd", web)
    first = world.leader

    def updated():
        assignments = ((m.name, *each) for m in world.hosts for each in m.daemon.running().items())
        return {(host, ref) for host, ref, task in assignments if task.image == "v2"}

    def freeze_half_way(writes):
        if len(updated()) == 2 and any(each.key.startswith(layout.ASSIGNMENTS) for each in writes):
            first.before_commit = None
            first.freeze(3 * SESSION)
            first.process.sleep(3 * SESSION + 1)  # so that it has a new session to write with

    first.before_commit = freeze_half_way
    apply(world, web | {"image": "v2"})
    assert world.run_until(lambda: first.process.is_frozen, 60)
    half = updated()
    world.run(3 * SESSION + 5)
    second = world.leader
    assert second is not first
    assert not first.agent.is_leading
    refusal = first.name, "is refused a write: leader/epoch has changed"
    assert refusal in [entry[1:] for entry in world.kernel.history]
    assert len(updated()) == running(world, "web").total() == 4
    assert half < updated()
    assert sum(len(machine.daemon.starts) for machine in world.hosts) == 8

    changes = world.containers.changes
    second.kill_agent()
    world.run(2 * SESSION)
    assert (world.leader, world.containers.changes) == (first, changes)


@pytest.fixture
def half_full(cluster):
    return cluster(
        "abc",
        {"name": "left", "instances": 4, "host": "a"},
        {"name": "right", "instances": 4, "host": "b"},
    )


def avoided(world):
    snapshot = world.intents.snapshot()
    return [name for name in snapshot.hosts if snapshot.avoided_until(name)]


def test_a_host_on_which_every_start_fails_is_avoided_and_retried_later(half_full):
    world, broken = half_full, half_full.machines["c"]
    broken.daemon.is_broken = broken.has_failed = True
    apply(world, {"name": "web", "instances": 3})
    assert world.run_until(lambda: running(world, "web").total() == 3, 60)
    assert avoided(world) == ["c"]
    assert world.injected["start on a broken host"] <= 15
    apply(world, {"name": "api", "instances": 1})
    world.run(5)
    assert running(world, "api").total() == 1

    broken.daemon.is_broken = False
    assert world.run_until(lambda: not avoided(world), 70)
    apply(world, {"name": "late", "instances": 1})
    world.run(5)
    assert running(world, "late") == {"c": 1}


@pytest.mark.parametrize("image", ["missing", "broken", "crashing"])
def test_an_image_that_fails_everywhere_gets_no_host_blamed(half_full, image):
    world = half_full
    apply(world, {"name": "web", "instances": 3, "image": image})
    assert not world.run_until(lambda: avoided(world), 600, every=5)
    assert not any(document.suspicion for document in world.documents.by_host.values())
