"""When a service moves, the services that have an affinity to it follow."""

from pathlib import Path

import pytest

from serviced_sched.formats.load import load_definitions
from serviced_sched.operations.rebalance import score_report

FAULTS = Path(__file__).parents[1] / "data/faults"


def move(sim, how):
    if how == "restart":
        sim.operator.command("restart", [], "aff")
    else:
        sim.operator.rebalance()
    sim.run(40)
    assert {state for _, state in sim.jobs()} == {"done"}


@pytest.mark.parametrize("how", ["restart", "rebalance"])
def test_new_affinities_move_the_target_and_then_its_follower(simulate, how):
    sim = simulate(["host-1", "host-2", "host-3"])
    for name in ("affinity-before.yaml", "affinity-after.yaml"):
        sim.operator.apply(load_definitions([FAULTS / name])[0])
        sim.run()
    assert sim.placed("redis") == sim.placed("worker") == [(0, "host-3")]
    move(sim, how)
    assert sim.placed("db") == sim.placed("redis") == sim.placed("worker") == [(0, "host-1")]
    assert sim.starts("redis")[-1] <= sim.starts("worker")[-1]
    assert score_report(sim.snapshot())["score"] < 1


@pytest.mark.parametrize("how", ["restart", "rebalance"])
@pytest.mark.parametrize("rule", [{"host": "a"}, {"requires": "name = a"}, {"anti_affinity": "x"}])
def test_followers_do_not_keep_a_service_on_a_host_that_its_own_rules_forbid(simulate, how, rule):
    sim = simulate("ab")
    others = {"name": "x", "host": "b"}, {"name": "web", "instances": 2, "affinity": "redis"}
    for keys in ({"host": "b"}, rule):
        sim.apply({"name": "redis"} | keys, *others, app="aff")
        sim.run()
    move(sim, how)
    assert sim.placed("redis") + sim.placed("web") == [(0, "a"), (0, "a"), (1, "a")]
