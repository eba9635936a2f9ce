"""Relief of a host while the control plane fails. Every invariant is checked meanwhile."""

from random import Random

import pytest

from serviced_sched.agent.stats.collector import Collector
from serviced_sched.model.samples import HostSamples
from tests.simulation.faults import Faults
from tests.simulation.invariants.convergence import check_stays_quiet, unsettled
from tests.simulation.machine import Machine
from tests.simulation.scripting import apply, running
from tests.simulation.seeds import RECOVERY, make_world, run_faults
from tests.support.builders import G
from tests.support.operations import Commands
from tests.support.pressure import received


@pytest.fixture
def world(monkeypatch, seed):
    """Its agents take samples, which reach the leader from any host that is in contact."""
    start_agent = Machine.start_agent

    def start_and_sample(machine):
        was_up = machine.is_up
        start_agent(machine)
        if machine.is_up and not was_up:
            machine.agent.sampler._spent = float
            machine.process.spawn(lambda: sample(machine.agent.sampler, machine.process))

    def sample(sampler, process):
        while True:
            process.sleep(sampler.step())

    def samples_of(machine):
        if machine.is_up and not machine.is_cut:
            return received(machine.agent.sampler.report())
        return HostSamples(problem="it does not answer")

    def latest(_collector, hosts):
        return {name: samples_of(made.machines[name]) for name in hosts}

    monkeypatch.setattr(Machine, "start_agent", start_and_sample)
    monkeypatch.setattr(Collector, "latest", latest)
    with make_world(seed, Random(seed)) as made:
        yield made


@pytest.mark.parametrize(
    "seed", [*range(3), *(pytest.param(seed, marks=pytest.mark.full) for seed in range(3, 40))]
)
def test_a_short_host_is_relieved_whatever_fails_and_then_nothing_moves(world):
    world.run(3)
    apply(world, {"name": "web", "instances": 2 * len(world.hosts)})
    settings = {"auto-rebalance": "yes", "rebalance-gain": "100"}
    assert world.operator.do(world.operator.call, Commands.configure, settings)
    world.run(10)
    victim = world.hosts[-1]
    victim.daemon.total_memory = 8 * G
    for machine in world.hosts:
        machine.daemon.behave("v1", memory=G // 2)
    victim.daemon.other_memory = int(6.75 * G)  # Both of its instances must leave.
    run_faults(world, Faults(world, control_plane_only=True), None, 0)

    def is_relieved():
        hosts = world.intents.snapshot().hosts.values()
        return not unsettled(world) and not any(host.pressure for host in hosts)

    assert world.run_until(is_relieved, RECOVERY, every=2)
    assert running(world, "web")[victim.name] == 0
    assert running(world, "web").total() == 2 * len(world.hosts)
    check_stays_quiet(world)
