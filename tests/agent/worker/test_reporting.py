"""How often a worker writes its status, and how often it pulls an image."""

import pytest

from serviced_sched.agent.worker.load import RateLimiter
from serviced_sched.agent.worker.worker import REPORT_EVERY, REPORTS_AT_ONCE
from tests.support.builders import host

STEP = 0.125


@pytest.fixture
def limited(simulate):
    sim = simulate([host("a", memory=2**40)])
    sim.start_agent("a", report_limiter=RateLimiter(sim.steady, REPORT_EVERY, REPORTS_AT_ONCE))
    sim.run(5)
    return sim


def writes_in(sim, seconds):
    before = sim.snapshot().pulse("a")
    sim.run(seconds, tick=STEP)
    return sim.snapshot().pulse("a") - before


def test_an_idle_host_writes_nothing(limited):
    limited.apply({"name": "web", "instances": 3, "healthcheck": {"test": "true", "interval": 1}})
    limited.run(5)
    assert writes_in(limited, 20) == 0


def test_a_single_instance_is_reported_ready_at_once(limited):
    limited.apply({"name": "web"})
    limited.run(1, tick=STEP)
    assert limited.services()["web"]["ready"] == 1


def test_a_hundred_starts_take_a_few_writes_and_one_fetch(limited, monkeypatch):
    runtime, fetched = limited.runtimes["a"], []
    prepare = runtime.prepare
    monkeypatch.setattr(runtime, "prepare", lambda task: fetched.append(prepare(task)))
    limited.apply({"name": "web", "instances": 100})
    assert writes_in(limited, 1) <= 7
    assert limited.services()["web"]["ready"] == 100
    assert len(fetched) == 1

    limited.operator.scale("web", 102)  # the tag may have moved since
    limited.run()
    assert len(fetched) == 2


def test_many_crash_loops_cost_two_writes_a_second_and_are_soon_shown(limited):
    for number in range(20):
        limited.behave(f"s{number}", exits_after=number * STEP)
    limited.apply(*({"name": f"s{number}"} for number in range(20)))
    assert 15 <= writes_in(limited, 10) <= 25
    for number in range(20):
        limited.behave(f"s{number}")
    limited.run(20, tick=STEP)
    assert {row["state"] for row in limited.ps()} == {"running"}


def test_a_report_that_is_held_back_says_when_it_is_due(limited):
    limited.apply({"name": "web", "instances": 100})
    limited.run(0)
    assert len(limited.containers()) == 100
    assert {row["state"] for row in limited.ps()} != {"running"}
    assert limited.workers["a"][1].report_due_in == REPORT_EVERY
    limited.run(REPORT_EVERY, tick=REPORT_EVERY)
    assert {row["state"] for row in limited.ps()} == {"running"}


def test_a_lease_waits_for_its_stored_promise_but_is_renewed_despite_the_rate_limit(simulate):
    sim = simulate("a")
    limiter = RateLimiter(sim.steady, 200, 1)
    limiter.count()
    sim.start_agent("a", report_limiter=limiter)
    sim.apply({"name": "writer", "on_disconnect": "stop"})
    sim.run(190)
    assert sim.containers() == []
    sim.run(20)
    running = sim.containers()
    assert len(running) == 1
    sim.run(150)
    assert (sim.containers(), sim.removals("writer")) == (running, [])
