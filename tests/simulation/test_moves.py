"""Moves of data under random kills, faults and commands, and the bugs that need virtual threads."""

from collections import Counter
from itertools import count

import pytest

from serviced_sched.agent.worker import transfers
from serviced_sched.planning.planner import Planner
from tests.simulation.damage import Damage
from tests.simulation.kinds import KINDS
from tests.simulation.moves import KILLS, MOVE_CASES, Ambush, run_kill_seed, run_move_seed
from tests.simulation.mutations import MOVE_MUTATIONS
from tests.simulation.scripting import apply, fail_between_documents, running
from tests.simulation.world import SCHEDULER, WORKER, World
from tests.support.operations import Commands

DB = {"name": "db", "instances": 1} | KINDS["db"]
REPLAY = "replay one with `python -m tests.simulation --scenario {} --trace --seed N`"


def run_seeds(run, seeds):
    """Returns what was counted, and the violations by seed."""
    counted, failures = Counter(), {}
    for seed in seeds:
        outcome = run(seed)
        counted += outcome.injected
        if outcome.violation:
            failures[seed] = str(outcome.violation)
    return counted, failures


@pytest.mark.parametrize("rounds", [range(1), pytest.param(range(1, 10), marks=pytest.mark.full)])
def test_a_drain_keeps_every_write_whichever_host_is_killed_at_whichever_step(rounds):
    seeds = range(rounds.start * len(KILLS), rounds.stop * len(KILLS))
    counted, failures = run_seeds(run_kill_seed, seeds)
    assert not failures, REPLAY.format("kills")
    assert {counted[f"{victim} killed at {step}"] for step, victim in KILLS} == {len(rounds)}
    assert counted["start on moved data"] >= len(seeds)


@pytest.mark.full
@pytest.mark.timeout(900)
def test_every_invariant_holds_under_faults_and_commands_that_aim_at_moves():
    counted, failures = run_seeds(run_move_seed, range(150))
    for favoured in ["db", "adopt a copy", "adopt a copy"], ["db", "full disk", "full disk"]:
        aimed, violations = run_seeds(lambda n, f=favoured: run_move_seed(n, f), range(10))
        counted += aimed
        assert not violations, f"favouring {favoured}"
    assert not failures, REPLAY.format("moves")
    assert set(counted) >= MOVE_CASES | {"restore", "broken copy", "move to another gateway"}


@pytest.mark.full
@pytest.mark.parametrize("name", MOVE_MUTATIONS)
def test_without_a_safeguard_some_seed_fails(name, monkeypatch):
    replacement, favoured, invariant = MOVE_MUTATIONS[name]
    monkeypatch.setattr(*replacement)
    violations = (run_move_seed(seed, favoured).violation for seed in range(150))
    assert any(violation and violation.invariant == invariant for violation in violations)


@pytest.mark.full
def test_a_new_planner_decides_as_the_running_one_does(monkeypatch):
    usual, compared = Planner.step, []

    def step(planner, now, held=()):
        fresh = usual(Planner(planner.state.snapshot.fork()), now, held)
        plan = usual(planner, now, held)
        assert (fresh.documents, fresh.progress) == (plan.documents, plan.progress)
        compared.extend(action.kind for action in plan.actions)
        return plan

    monkeypatch.setattr(Planner, "step", step)
    assert not run_seeds(run_kill_seed, range(len(KILLS)))[1]
    assert {"copy", "switch", "cancel-copy"} <= set(compared)


def drain(world, host):
    return world.operator.do(world.operator.call, Commands.drain, host)["job"]


def cancel(world, job):
    world.operator.do(world.operator.call, Commands.cancel, job)


def run_to(world, step):
    ambush = Ambush(world)
    ambush.at(step, lambda: None)
    assert world.run_until(lambda: ambush.is_over, within=30, every=0.001)


def fail_at_second_document(world, monkeypatch):
    documents = count()
    return fail_between_documents(world, monkeypatch, lambda _: next(documents))


def slow_down(monkeypatch, machine, call, seconds):
    """Delays the daemon's next call of this kind."""
    usual, delays = machine.daemon.simulate_call, [seconds]

    def simulate_call(what, longest):
        if what == call and delays:
            machine.process.sleep(delays.pop())
        usual(what, longest)

    monkeypatch.setattr(machine.daemon, "simulate_call", simulate_call)


def test_a_cancelled_move_waits_for_a_container_that_was_still_starting(cluster, monkeypatch):
    world = cluster("ab", DB)
    source, (ref,) = world.machines["a"], world.machines["a"].daemon.running()
    slow_down(monkeypatch, source, "start", 15)
    source.daemon.discard(ref)
    world.run(3)
    job = drain(world, "a")
    run_to(world, "stop")
    cancel(world, job)
    world.run(30)
    assert running(world, "db") == {"a": 1}


def test_a_thread_that_is_late_does_not_seal_the_data_of_a_cancelled_move(cluster, monkeypatch):
    world = cluster("ab", DB)
    source, usual = world.machines["a"], transfers.Sending._send_last_changes

    def late(*arguments):
        source.process.sleep(5)
        usual(*arguments)

    monkeypatch.setattr(transfers.Sending, "_send_last_changes", late)
    job = drain(world, "a")
    run_to(world, "final")
    world.run(1)
    cancel(world, job)
    world.run(10)
    assert (running(world, "db"), source.daemon.storage.locks) == ({"a": 1}, {})


@pytest.mark.full
@pytest.mark.parametrize("restarted", ["ab", "b"])
def test_a_restored_report_of_a_final_copy_switches_to_no_new_volume(cluster, restarted):
    world = cluster("ab", DB)
    operator = world.operator
    damage, source = Damage(world), world.machines["a"]
    operator.do(operator.command, "stop", "db")
    world.run(5)
    job = drain(world, "a")
    run_to(world, "last round")
    world.leader.freeze(3)
    world.run(1)
    source.set_cut(True)  # It has reported the final copy, and hears of nothing after that.
    damage.back_up()
    cancel(world, job)
    world.run(4)
    assert not world.machines["b"].daemon.storage.volumes()
    for name in restarted:
        world.machines[name].kill_agent()
    damage.inflict("restore")
    source.set_cut(False)
    for name in restarted:
        world.machines[name].start_agent()
    world.run(5)
    operator.do(operator.call, Commands.release_brake)
    world.run(20)
    cancel(world, job)
    world.run(10)
    # Nothing proves that the move never finished, so only the operator may unlock the source.
    assert not operator.do(operator.call, Commands.adopt_volume, "data", "a")
    assert operator.do(operator.call, Commands.adopt_volume, "data", "a", True)
    world.run(5)
    drain(world, "a")
    operator.do(operator.command, "start", "db")
    world.run(20)
    assert running(world, "db") == {"b": 1}


@pytest.mark.full
@pytest.mark.parametrize(
    ("moves", "away", "is_contested"),
    [("b", 0, False), ("b", 0, True), ("b", 200, False), ("ba", 0, False), ("ba", 200, False)],
)
def test_an_adoption_is_completed_if_the_leader_dies_half_way(
    cluster, monkeypatch, moves, away, is_contested
):
    """After 200 s the request has expired. A later request may name data that is then a copy."""
    world = cluster("ab", DB)
    operator = world.operator
    for target in moves:
        operator.do(operator.call, Commands.reschedule, "db", 0, target)
        world.run(10)
    back = "a" if target == "b" else "b"
    operator.do(operator.command, "stop", "db")
    world.run(5)
    (spare,) = (each for each in world.schedulers if each is not world.leader)
    spare.kill_agent()
    leader = fail_at_second_document(world, monkeypatch)
    operator.do(operator.call, Commands.adopt_volume, "data", back, True)
    world.may_idle_long = True
    world.run(1 + away)
    world.may_idle_long = False
    if is_contested:
        assert operator.do(operator.call, Commands.adopt_volume, "data", target)
    operator.do(operator.command, "start", "db")
    spare.start_agent()
    world.run(25)
    assert (leader.is_up, running(world, "db")) == (False, {back: 1})
    assert all(record.moved_to for record in world.documents.by_host[target].volumes)


@pytest.mark.full
@pytest.mark.parametrize("source", "ab")
def test_a_rename_waits_for_both_halves_of_a_switch(cluster, monkeypatch, source):
    vm = {"name": "vm", "image": "vm:v1", "instances": 1} | KINDS["vm"]
    world = cluster("ab", vm)
    operator, target = world.operator, "b" if source == "a" else "a"
    if source == "b":
        operator.do(operator.call, Commands.reschedule, "vm", 0, "b")
        world.run(10)
    drain(world, source)
    run_to(world, "last round")
    leader = fail_at_second_document(world, monkeypatch)
    leader.freeze(2)  # It then hears of the rename and of the final copy in one step.
    operator.do(lambda: operator.apply(vm | {"name": "vm-x"}, prune=True))
    world.run(40)
    assert (leader.is_up, running(world, "vm-x")) == (False, {target: 1})


@pytest.mark.full
def test_a_cancellation_restarts_the_instance_though_half_of_a_later_move_is_stored(
    cluster, monkeypatch
):
    """The leader cancels one move and begins the next in one step, and stores the source last."""
    world = cluster("abc")
    operator = world.operator
    for name in "ab":
        operator.do(operator.call, Commands.cordon, name)
    apply(world, DB)
    world.run(10)
    for name in "ab":
        operator.do(operator.call, Commands.uncordon, name)
    drain(world, "c")
    run_to(world, "last round")
    world.machines["c"].freeze(5)
    leader = fail_between_documents(
        world, monkeypatch, lambda document: any(r.generation for r in document.volumes)
    )
    operator.do(operator.call, Commands.cordon, "a")
    assert world.run_until(lambda: not leader.is_up, 5, every=0.01)
    operator.do(operator.call, Commands.cordon, "b")
    world.run(30)
    assert running(world, "db") == {"c": 1}


@pytest.mark.full
def test_a_joined_worker_is_adopted_once_though_its_successor_has_started_since_the_backup():
    with World(0, {"a": WORKER, "b": WORKER, "s": SCHEDULER}, gateways=True) as world:
        damage, target = Damage(world), world.machines["b"]
        world.run(3)
        apply(world, DB)
        world.run(10)
        drain(world, "a")
        run_to(world, "copied")
        damage.back_up()
        world.run(10)
        target.kill_agent()
        damage.inflict("restore")
        target.start_agent()
        world.run(10)
        writes = world.documents.writes
        world.run(10)
        assert world.documents.writes == writes
        world.operator.do(world.operator.call, Commands.release_brake)
        world.run(30)
        assert not world.intents.snapshot().restored
        assert running(world, "db") == {"b": 1}


@pytest.mark.full
def test_a_rename_waits_for_both_halves_of_an_adoption(cluster, monkeypatch):
    vm = {"name": "vm", "image": "vm:v1", "instances": 1} | KINDS["vm"]
    world = cluster("ab", vm)
    operator = world.operator
    operator.do(operator.call, Commands.reschedule, "vm", 0, "b")
    world.run(10)
    operator.do(operator.command, "stop", "vm")
    world.run(5)
    leader = fail_at_second_document(world, monkeypatch)
    leader.freeze(2)
    operator.do(operator.call, Commands.adopt_volume, "vm", "a", True)
    operator.do(lambda: operator.apply(vm | {"name": "vm-x"}, prune=True))
    world.run(30)
    operator.do(operator.command, "start", "vm-x")
    world.run(10)
    assert (leader.is_up, running(world, "vm-x")) == (False, {"a": 1})
    assert [record.moved_to for record in world.documents.by_host["b"].volumes] == ["a"]


@pytest.mark.full
def test_a_start_is_not_late_because_a_joined_worker_had_no_scheduler_to_report_to():
    with World(0, {"a": WORKER, "b": WORKER, "s": SCHEDULER}, gateways=True) as world:
        world.run(3)
        apply(world, DB | {"update_config": {"deadline": 20}})
        world.run(10)
        job = drain(world, "a")
        run_to(world, "start")
        world.machines["s"].kill_agent()
        world.run(30)
        world.machines["s"].start_agent()
        world.run(20)
        assert world.intents.snapshot().progress[job].state == "done"
