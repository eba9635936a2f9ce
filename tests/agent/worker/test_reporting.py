"""How often a worker writes its status, and what else it does for each copy."""

import pytest

from serviced_sched.agent.worker.load import RateLimiter
from serviced_sched.agent.worker.worker import REPORT_EVERY, REPORTS_AT_ONCE
from tests.support.builders import host

STEP = 0.125


@pytest.fixture
def paced(simulate):
    sim = simulate([host("a", memory=2**40)])
    sim.start_agent("a", report_limiter=RateLimiter(sim.steady, REPORT_EVERY, REPORTS_AT_ONCE))
    sim.run(5)
    return sim


def writes_in(sim, seconds):
    before = sim.snapshot().pulse("a")
    sim.run(seconds, tick=STEP)
    return sim.snapshot().pulse("a") - before


def test_an_idle_host_writes_nothing(paced):
    paced.apply({"name": "web", "instances": 3, "healthcheck": {"test": "true", "interval": 1}})
    paced.run(5)
    assert writes_in(paced, 20) == 0


def test_one_copy_is_reported_ready_the_moment_that_it_is(paced):
    paced.apply({"name": "web"})
    paced.run(1, tick=STEP)
    assert paced.services()["web"]["ready"] == 1


def test_a_hundred_starts_take_a_few_writes_and_one_fetch(paced, monkeypatch):
    runtime, fetched = paced.runtimes["a"], []
    prepare = runtime.prepare
    monkeypatch.setattr(runtime, "prepare", lambda task: fetched.append(prepare(task)))
    paced.apply({"name": "web", "instances": 100})
    assert writes_in(paced, 1) <= 7
    assert paced.services()["web"]["ready"] == 100
    assert len(fetched) == 1

    paced.operator.scale("web", 102)  # the tag may have moved since
    paced.run()
    assert len(fetched) == 2


def test_many_crash_loops_cost_two_writes_a_second_and_are_soon_shown(paced):
    for number in range(20):
        paced.behave(f"s{number}", exits_after=number * STEP)
    paced.apply(*({"name": f"s{number}"} for number in range(20)))
    assert 15 <= writes_in(paced, 10) <= 25
    for number in range(20):
        paced.behave(f"s{number}")
    paced.run(20, tick=STEP)
    assert {row["state"] for row in paced.ps()} == {"running"}


def test_a_report_that_is_held_back_says_when_it_is_due(paced):
    paced.apply({"name": "web", "instances": 100})
    paced.run(0)
    assert len(paced.containers()) == 100
    assert {row["state"] for row in paced.ps()} != {"running"}
    assert paced.workers["a"][1].report_due_in == REPORT_EVERY
    paced.run(REPORT_EVERY, tick=REPORT_EVERY)
    assert {row["state"] for row in paced.ps()} == {"running"}


def test_a_lease_needs_its_promise_stored_but_is_renewed_whatever_the_pace(simulate):
    sim = simulate("a")
    pace = RateLimiter(sim.steady, 200, 1)
    pace.count()
    sim.start_agent("a", report_limiter=pace)
    sim.apply({"name": "writer", "on_disconnect": "stop"})
    sim.run(190)
    assert sim.containers() == []
    sim.run(20)
    running = sim.containers()
    assert len(running) == 1
    sim.run(150)
    assert (sim.containers(), sim.removals("writer")) == (running, [])
