"""A new task of the leader is one controller, and one entry in the list of controllers."""

import pytest
from msgspec.structs import replace

from serviced_sched.agent.leader.controller import Controller
from serviced_sched.agent.leader.cycle import CONTROLLERS
from serviced_sched.agent.leader.planning import PlanMaker
from serviced_sched.store import layout, records
from serviced_sched.store.interface import Put


@pytest.fixture
def add_controller():
    """Adds a controller just before planning, for the terms that begin from now on."""
    original = list(CONTROLLERS)
    yield lambda controller: CONTROLLERS.insert(CONTROLLERS.index(PlanMaker), controller)
    CONTROLLERS[:] = original


class AtLeastThree(Controller):
    """Scales up each service that has fewer than three instances."""

    def __init__(self, leader):
        super().__init__(leader)
        self._due = []

    def notice(self, changes):
        services = changes.of(records.SERVICES).values()
        self._due += (service for service in services if service and service.instances < 3)

    def step(self, now):
        scaled, self._due = [replace(service, instances=3) for service in self._due], []
        if scaled and self.leader.commands.commit(lambda _: (scaled, [])):
            self.leader.catch_up()


def test_the_plan_of_the_same_cycle_sees_a_controllers_command(sim, add_controller):
    add_controller(AtLeastThree)
    sim.run()
    sim.apply({"name": "web"})
    sim.leader.step(sim.scheduler.cluster)
    assert len(list(sim.snapshot().assignments())) == 3


def test_the_view_holds_the_old_value_while_a_controller_notices_the_new(sim, add_controller):
    seen = []

    class Watcher(Controller):
        def notice(self, changes):
            for key, new in changes.of(records.SERVICES).items():
                seen.append((self.leader.view.snapshot.services[key].instances, new.instances))

        def step(self, now):
            pass

    add_controller(Watcher)
    sim.apply({"name": "web"})
    sim.run()
    sim.apply({"name": "web", "instances": 2})
    sim.run()
    assert seen == [(1, 2)]


@pytest.mark.parametrize("opts_in", [False, True])
def test_a_controller_runs_on_a_restored_store_only_if_it_says_so(sim, add_controller, opts_in):
    steps = []

    class Counter(Controller):
        runs_while_paused = opts_in

        def step(self, now):
            steps.append(now)

    add_controller(Counter)
    sim.store.commit([Put(layout.RESTORED, layout.EMPTY, None)])
    sim.run()
    assert bool(steps) == opts_in


def test_a_controller_can_shorten_the_leaders_sleep(sim, add_controller):
    class Hurried(Controller):
        def step(self, now):
            pass

        def max_sleep(self, now):
            return 0.125

    sim.run()
    assert sim.leader.sleep_time(0.5) == 0.5
    add_controller(Hurried)
    sim.change_leader()
    sim.run()
    assert sim.leader.sleep_time(0.5) == 0.125
