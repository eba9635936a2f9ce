"""With `on_disconnect: stop` or `wait`, a slot never runs two containers at once."""

import pytest

from serviced_sched.model.errors import BadInput, Blocked
from serviced_sched.store.interface import Delete
from tests.support.simulation import EPOCH

EXCLUSIVE = pytest.mark.parametrize("policy", ["stop", "wait"])


def start_writer(sim, policy, **keys):
    sim.apply({"name": "writer", "on_disconnect": policy} | keys)
    sim.run()
    assert sim.placed("writer") == [(0, "a")]

    def check_at_most_one():
        assert len(sim.placed("writer")) <= 1

    sim.invariants.append(check_at_most_one)


def test_stop_ends_the_container_in_time_for_its_replacement(sim):
    start_writer(sim, "stop")
    cut = sim.now - EPOCH
    sim.cut("a")
    sim.run(70)
    (stopped,), (_, started) = sim.removals("writer"), sim.starts("writer")
    assert cut + 30 < stopped <= cut + 60 - 10  # A container may take 10 s to stop.
    assert started == cut + 60
    sim.heal("a")
    sim.run()
    assert sim.placed("writer") == [(0, "b")]


@EXCLUSIVE
def test_a_short_outage_stops_nothing(sim, policy):
    start_writer(sim, policy)
    before = sim.containers()
    for _ in range(4):
        sim.cut("a")
        sim.run(30)
        sim.heal("a")
        sim.run(15)
    assert sim.containers() == before


def test_a_stopped_instance_starts_again_if_its_host_returns_first(sim):
    start_writer(sim, "stop")
    sim.cut("a")
    sim.run(50)
    assert sim.placed("writer") == []
    sim.heal("a")
    sim.run(30)
    assert sim.placed("writer") == [(0, "a")]


def test_the_leader_waits_for_a_container_that_takes_longer_than_the_grace_period_to_stop(sim):
    start_writer(sim, "stop", stop_grace_period="2m")
    sim.cut("a")
    sim.run(150)
    (stopped,), (_, started) = sim.removals("writer"), sim.starts("writer")
    assert started >= stopped + 120


def test_lowering_the_grace_period_during_a_partition_causes_no_overlap(sim):
    start_writer(sim, "stop")
    sim.cut("a")
    sim.apply(pools=[{"name": "default", "grace": "5s"}])
    sim.run(70)
    assert sim.placed("writer") == [(0, "b")]


def test_changing_the_policy_or_the_grace_restarts_nothing(sim):
    start_writer(sim, "replace")
    before = sim.containers()
    sim.apply(
        {"name": "writer", "on_disconnect": "stop"}, pools=[{"name": "default", "grace": "5m"}]
    )
    sim.run()
    sim.cut("a")
    sim.run(200, tick=5)
    assert sim.containers() == before
    sim.run(105, tick=5)
    assert sim.placed("writer") == [(0, "b")]


def test_a_policy_that_the_worker_never_received_is_not_relied_on(sim):
    start_writer(sim, "replace")
    sim.cut("a")
    sim.apply({"name": "writer", "on_disconnect": "stop"})
    sim.run(200, tick=5)
    assert sim.placed("writer") == [(0, "a")]


def test_a_host_that_returns_just_as_it_is_marked_as_lost_keeps_its_instance(sim, monkeypatch):
    start_writer(sim, "stop")
    sim.cut("a")
    sim.run(59)
    store = sim.scheduler.store
    commit = store.commit

    def after_its_return(operations):
        monkeypatch.undo()
        sim.heal("a")
        for _ in range(4):
            sim.workers["a"][1].step(sim.now)
        commit(operations)

    monkeypatch.setattr(store, "commit", after_its_return, raising=False)
    sim.run(10)
    assert sim.placed("writer") == [(0, "a")]


def test_a_wiped_store_ends_no_lease(sim):
    start_writer(sim, "stop")
    before, (_, worker) = sim.containers(), sim.workers["a"]
    sim.store.commit([Delete("meta/cluster", 0)])
    for _ in range(200):
        sim.now += 1
        worker.step(sim.now, in_cluster=False)
    assert sim.containers() == before


def test_wait_needs_an_operator_to_declare_the_host_dead(sim):
    start_writer(sim, "wait")
    with pytest.raises(Blocked, match="its agent answers"):
        sim.operator.declare_dead("a")
    sim.kill_agent("a")
    sim.run(300, tick=10)
    (row,) = sim.ps()
    assert (row["host"], row["state"]) == ("a", "unreachable")
    assert "`declare-dead a`" in row["reason"]
    sim.runtimes["a"].remove(sim.runtimes["a"].observe()[0].ref)
    report = sim.operator.declare_dead("a")
    sim.run()
    assert [action["host"] for action in report["actions"]] == ["b"]
    assert sim.placed("writer") == [(0, "b")]
    sim.start_agent("a")
    sim.run()
    assert sim.placed("writer") == [(0, "b")]


def test_declare_dead_is_forgotten_once_the_host_has_returned(sim):
    sim.run()
    sim.kill_agent("a")
    sim.operator.declare_dead("a")
    sim.start_agent("a")
    start_writer(sim, "wait")
    sim.cut("a")
    sim.run(100, tick=10)
    assert sim.placed("writer") == [(0, "a")]


@pytest.mark.parametrize("verb", ["stop", "remove"])
def test_stopping_and_starting_does_not_bypass_wait(sim, verb):
    start_writer(sim, "wait")
    sim.cut("a")
    sim.run(70, tick=10)
    sim.operator.command(verb, ["writer"])
    sim.run()
    assert "may still be running it" in sim.ps()[0]["reason"]
    sim.apply({"name": "writer", "on_disconnect": "wait"})
    sim.operator.command("start", ["writer"])
    sim.run(20)
    sim.heal("a")
    sim.run()
    assert (len(sim.placed("writer")), len(sim.starts("writer"))) == (1, 2)


def test_a_standby_waits_too(sim):
    start_writer(sim, "wait", standby=True)
    sim.cut("a")
    sim.run(100, tick=10)
    assert sim.placed("writer") == [(0, "a")]


@EXCLUSIVE
def test_a_move_stops_first(sim, policy):
    start_writer(sim, policy)
    assert "stops first" in sim.drain("a")["warnings"][0]
    sim.run()
    assert sim.placed("writer") == [(0, "b")]


@EXCLUSIVE
def test_starting_first_is_refused(sim, policy):
    with pytest.raises(BadInput, match="allows no second container"):
        sim.apply({"name": "w", "on_disconnect": policy, "update_config": {"order": "start-first"}})
