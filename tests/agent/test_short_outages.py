"""A host outage shorter than the grace period costs no container, whatever is under way."""

from itertools import product
from typing import NamedTuple

import pytest

from tests.support.builders import G, host
from tests.support.simulation import Simulation

WEB = {"name": "web", "instances": 2, "memory": "1G"}
WEB |= {"healthcheck": {"test": "true", "interval": "1s", "start_period": "60s"}}
START_FIRST = {"update_config": {"order": "start-first"}}
STOP_FIRST = {"update_config": {"order": "stop-first"}}
SHORT_DEADLINE = {"update_config": {"order": "start-first", "deadline": "8s"}}
TOGETHER = {"change_options": ["restartAllOnInstanceChanged"]}
BIG = {"name": "big", "memory": "4G", "priority": 90}


def update(**keys):
    return lambda sim: sim.apply(WEB | keys | {"image": "v2"})


def drain(sim):
    sim.drain("a")


def reschedule(sim):
    sim.operator.reschedule("web", 0, "", False)


def add_big_service(pool_option):
    return lambda sim: sim.apply(BIG, pools=[{"name": "default", pool_option: True}])


CHANGES = {
    "start-first": (START_FIRST, update(**START_FIRST)),
    "stop-first": ({}, update()),
    "per-host": (
        START_FIRST | {"instances": "per-host"},
        update(**START_FIRST, instances="per-host"),
    ),
    "standby": (START_FIRST | {"standby": True}, update(**START_FIRST, standby=True)),
    "gang": ({"gang": True}, update(gang=True)),
    "wait": ({"on_disconnect": "wait"}, drain),
    "drain": ({}, drain),
    "drain with a deadline": (SHORT_DEADLINE, drain),
    "reschedule": ({}, reschedule),
    "reschedule with a deadline": (SHORT_DEADLINE, reschedule),
    "update together": (TOGETHER, update(**TOGETHER)),
    "drain together": (TOGETHER | STOP_FIRST, drain),
    "scale together": (TOGETHER, lambda sim: sim.operator.scale("web", 3)),
    "preempt": ({"instances": 3}, add_big_service("preempt")),
    "make room": ({"instances": 6}, add_big_service("make_room")),
}


class Outcome(NamedTuple):
    starts: int
    removals: int
    images: list[str]
    big_instances: int
    jobs: set[str]


def run_change(folder, keys, change, away="", turns=0):
    """Makes a change, and returns its cost and result.

    The hosts in `away` vanish for a short time, `turns` turns after the change begins.
    """
    folder.mkdir()
    sim = Simulation(folder, [host(name, memory=4 * G) for name in "abc"])
    sim.behave("web", healthy_after=2)
    sim.behave("v2", healthy_after=2)
    sim.apply(WEB | keys)
    sim.run(3)
    change(sim)
    for _ in range(turns):
        sim.turn()
        sim.now += 0.5
    for name in away:
        sim.kill_agent(name)
    sim.run(10, tick=2)
    for name in away:
        sim.start_agent(name)
    sim.run(20, tick=2)
    outcome = Outcome(
        len(sim.starts("web")),
        len(sim.removals("web")),
        sim.images("web"),
        len(sim.placed("big")),
        {state for _, state in sim.jobs()},
    )
    sim.database.close()
    return outcome


@pytest.mark.parametrize(
    ("name", "away", "turns"),
    [
        ("start-first", "a", 2),
        ("start-first", "abc", 5),
        ("per-host", "a", 3),
        ("standby", "a", 3),
        ("drain", "c", 2),
        ("drain with a deadline", "c", 3),
        ("reschedule", "abc", 1),
        ("reschedule with a deadline", "c", 3),
        ("update together", "a", 3),
        ("drain together", "c", 4),
        ("scale together", "a", 1),
        ("scale together", "b", 3),
        ("preempt", "a", 3),
        ("make room", "a", 1),
        ("make room", "b", 2),
        ("make room", "c", 3),
    ],
)
def test_a_short_outage_at_a_critical_moment_changes_nothing(tmp_path, name, away, turns):
    expected = run_change(tmp_path / "normal", *CHANGES[name])
    assert expected.removals > 0
    assert expected.jobs <= {"done"}
    assert run_change(tmp_path / "outage", *CHANGES[name], away, turns) == expected


@pytest.mark.full
@pytest.mark.parametrize("name", CHANGES)
def test_a_short_outage_at_any_moment_changes_nothing(tmp_path, name):
    expected = run_change(tmp_path / "normal", *CHANGES[name])
    assert expected.removals > 0
    assert expected.jobs <= {"done"}
    for away, turns in product(("a", "b", "c", "abc"), range(1, 8)):
        outcome = run_change(tmp_path / f"{away}{turns}", *CHANGES[name], away, turns)
        assert outcome == expected, f"{away} away after {turns} turns"


def test_a_successor_whose_host_is_lost_is_started_elsewhere(tmp_path):
    sim = Simulation(tmp_path)
    sim.behave("web", healthy_after=2)
    sim.apply(WEB)
    sim.run(3)
    sim.drain("a")
    sim.run(0)
    assert sim.placed("web") == [(0, "a"), (0, "c"), (1, "b")]
    sim.kill_agent("c")
    sim.run(55, tick=5)
    assert sim.placed("web") == [(0, "a"), (0, "c"), (1, "b")]
    sim.run(15)
    assert sim.placed("web") == [(0, "b"), (0, "c"), (1, "b")]
    assert sim.jobs() == [("drain", "done")]
    sim.database.close()


def test_a_restart_of_all_instances_waits_for_an_old_one_whose_host_is_cut_off(simulate):
    sim = simulate("a")
    sim.apply({"name": "zk"} | TOGETHER)
    sim.run()
    sim.operator.scale("zk", 2)
    sim.leader.step(sim.scheduler.cluster)
    for _ in range(3):  # The worker fetches the image, and reports that.
        sim.workers["a"][1].step(sim.now)
    assert [row["state"] for row in sim.ps()] == ["running", "prepared", "prepared"]
    sim.cut("a")
    sim.run()
    assert [each.goal for each in sim.snapshot().assignments() if not each.index] == [
        "stop",
        "follow",
    ]
    sim.heal("a")
    sim.run()
    assert sim.placed("zk") == [(0, "a"), (1, "a")]
