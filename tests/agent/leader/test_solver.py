"""The leader's own use of the solver."""

from concurrent.futures import Executor, Future

import pytest

from serviced_sched.model.host import Pool
from serviced_sched.operations.plan import Optimize
from serviced_sched.planning.planner import SOLVING
from tests.support.builders import definitions, host, reasons
from tests.support.simulation import Simulation

SMALL, BIG = {"name": "small", "instances": 2, "memory": "3G"}, {"name": "big", "memory": "6G"}


class ManualExecutor(Executor):
    """Solves only when told to."""

    def __init__(self):
        self.jobs = []

    def submit(self, work, /, *arguments):
        future = Future()
        future.set_running_or_notify_cancel()
        self.jobs.append((future, lambda: future.set_result(work(*arguments))))
        return future


@pytest.fixture
def solver():
    return ManualExecutor()


@pytest.fixture
def slow(tmp_path, solver):
    simulation = Simulation(tmp_path, ["a", "b", host("c", pool="other")], solver)
    yield simulation
    simulation.database.close()


def test_the_solver_places_what_the_ordinary_plan_would_leave_pending(simulate):
    sim = simulate("ab")
    sim.apply(SMALL, BIG)
    sim.run()
    assert (len(sim.placed("small")), len(sim.placed("big")), sim.removals("small")) == (2, 1, [])


def test_other_work_goes_on_while_the_solver_runs(slow, solver):
    slow.apply(SMALL, BIG, {"name": "apart", "pool": "other"})
    slow.run(1)
    assert (slow.placed("apart"), slow.placed("small")) == ([(0, "c")], [])
    assert reasons(slow.snapshot(), "big") == {0: SOLVING.text}
    [(_, finish)] = solver.jobs
    finish()
    slow.run(1)
    assert len(slow.placed("big")) == 1


def test_a_solver_that_hangs_costs_the_budget_once(slow, solver):
    slow.apply(SMALL, BIG)
    slow.run(30)
    assert (slow.starts("small"), slow.placed("big"), len(solver.jobs)) == ([2, 2], [], 1)


def test_a_solver_that_fails_leaves_the_ordinary_plan(slow, solver):
    slow.apply(SMALL, BIG)
    slow.run(0)
    solver.jobs[0][0].set_exception(MemoryError())
    slow.run(5)
    assert (slow.starts("small"), len(solver.jobs)) == ([0, 0], 1)


def test_the_solver_is_not_asked_when_the_total_capacity_is_too_small(slow, solver):
    slow.apply(SMALL | {"instances": 4}, BIG)
    slow.run()
    assert (len(slow.placed("small")), solver.jobs) == (4, [])


def test_a_repair_waits_no_longer_than_the_budget(slow, solver):
    slow.add_host(host("d"))
    slow.apply({"name": "web"})
    slow.run(0)
    slow.kill_agent("a")
    slow.run(Pool("default").grace - 1)
    slow.apply(SMALL, BIG)
    slow.run(2)
    assert len(solver.jobs) == 1
    assert {home for _, home in slow.placed("web")} - {"a"}


def test_a_stored_proposal_outlives_a_leader_and_is_used_once(slow, solver):
    slow.run(0)
    result = slow.operator.apply(definitions(SMALL, BIG), optimize=Optimize(10))
    assert (result["optimization"]["placed"], len(slow.snapshot().proposals)) == (3, 1)
    slow.change_leader()
    slow.run()
    assert (len(slow.placed("big")), slow.snapshot().proposals, solver.jobs) == (1, {}, [])
