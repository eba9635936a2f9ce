"""Moves and preemption for an instance that fits nowhere, with the real leader and workers."""

import random
from itertools import pairwise

import pytest

from serviced_sched.planning.planner import plan
from serviced_sched.planning.preemption.make_room import PAUSE_AFTER_CANCELLING
from tests.support.builders import G, host

MOVING = {"pools": [{"name": "default", "make_room": True}]}
PREEMPTING = {"pools": [{"name": "default", "preempt": True}]}
CHECKED = {"healthcheck": {"test": "true", "interval": "1s", "start_period": "60s"}}


def hosts(names, gigabytes=4):
    return [host(name, memory=gigabytes * G) for name in names]


def sized(name, gigabytes, **keys):
    return {"name": name, "memory": f"{gigabytes}G"} | keys


def job_states(sim):
    snapshot = sim.snapshot()
    return [snapshot.status(j).state for j in snapshot.jobs.values() if j.kind == "make-room"]


def watch_memory(sim):
    def no_host_runs_more_than_it_has():
        services = sim.snapshot().services
        for name, runtime in sim.runtimes.items():
            running = (seen.ref.service for seen in runtime.observe() if seen.state == "running")
            assert sum(services[key].memory for key in running) <= sim.hosts[name].memory

    sim.invariants.append(no_host_runs_more_than_it_has)


@pytest.fixture
def fragmented(simulate):
    """A cluster with enough free memory in total, but not on one host. A move takes 20 seconds."""
    sim = simulate(hosts("ab"))
    for name in "xy":
        sim.behave(name, healthy_after=20)
    sim.apply(sized("x", 2, **CHECKED), sized("y", 2, **CHECKED), **MOVING)
    sim.run(25)
    assert (sim.placed("x"), sim.placed("y")) == ([(0, "a")], [(0, "b")])
    watch_memory(sim)
    return sim


@pytest.fixture
def full(simulate):
    sim = simulate(hosts("a"))
    sim.apply(sized("low", 1, instances=2, priority=10), sized("mid", 2, priority=50), **PREEMPTING)
    sim.run(12)
    watch_memory(sim)
    return sim


@pytest.mark.parametrize("leader_changes", [False, True])
def test_one_move_makes_room_and_the_room_is_reserved_meanwhile(fragmented, leader_changes):
    fragmented.apply(sized("big", 3))
    fragmented.run(1)
    assert fragmented.ps("big")[0]["reason"].endswith("to make room on a")
    fragmented.apply(sized("rival", 2, priority=9, host="a"))
    for _ in range(30):
        if leader_changes:
            fragmented.change_leader()
        fragmented.run(1)
        assert any(row["ready"] for row in fragmented.ps("x"))
    assert [fragmented.placed(name) for name in ("big", "x", "rival")] == [
        [(0, "a")],
        [(0, "b")],
        [],
    ]
    assert job_states(fragmented) == ["done"]


def test_a_failing_move_is_retried_with_back_off_and_reserves_nothing_in_between(fragmented):
    fragmented.behave("x", healthy_after=0, startable=False)
    fragmented.apply(sized("big", 3))
    fragmented.run(1000, tick=10)
    begun = sorted(job.submitted for job in fragmented.snapshot().jobs.values())
    assert job_states(fragmented) == ["failed"] * 5
    assert all(b - a >= 60 * 2**n for n, (a, b) in enumerate(pairwise(begun)))
    assert fragmented.placed("x") == [(0, "a")]
    assert fragmented.ps("big")[0]["state"] == "pending"


def test_a_cancelled_job_releases_the_room_and_is_not_restarted_at_once(fragmented):
    fragmented.apply(sized("big", 3))
    fragmented.run(1)
    fragmented.operator.cancel(fragmented.snapshot().open_jobs()[0].id)
    fragmented.run(200, tick=20)
    assert job_states(fragmented) == ["cancelled"]
    assert (fragmented.placed("x"), fragmented.ps("big")[0]["state"]) == ([(0, "a")], "pending")
    fragmented.now += PAUSE_AFTER_CANCELLING
    fragmented.run(30)
    assert fragmented.placed("big") == [(0, "a")]


def test_removing_the_new_service_cancels_its_moves(fragmented):
    fragmented.apply(sized("big", 3))
    fragmented.run(1)
    fragmented.operator.command("remove", ["big"])
    fragmented.run(30)
    assert (job_states(fragmented), fragmented.placed("x")) == (["superseded"], [(0, "a")])


def test_the_search_is_repeated_when_readiness_allows_a_move(simulate):
    sim = simulate(hosts("abc"))
    sim.behave("x", healthy_after=20)
    careful = {"min_available": 2, "update_config": {"order": "stop-first"}}
    sim.apply(sized("x", 2, instances=3, **careful, **CHECKED), **MOVING)
    sim.run(1)
    sim.apply(sized("big", 3))
    sim.run(60)
    assert len(sim.placed("big")) == 1


def test_room_is_made_for_a_repair(simulate):
    sim = simulate(hosts("abc"))
    sim.apply(sized("big", 3), sized("x", 2, instances=2), **MOVING)
    sim.run(12)
    sim.kill_agent("a")
    sim.run(100, tick=5)
    assert [(row["host"], row["ready"]) for row in sim.ps("big")] == [("b", True)]


@pytest.mark.parametrize("leader_changes", [False, True])
def test_the_lowest_priorities_are_preempted_and_their_room_is_reserved(full, leader_changes):
    mid = full.containers("mid")
    full.apply(sized("high", 2, priority=90))
    for _ in range(12):
        if leader_changes:
            full.change_leader()
        full.turn()
    full.run(12)
    assert (full.placed("high"), full.containers("mid")) == ([(0, "a")], mid)
    assert [row["state"] for row in full.ps("low")] == ["pending"] * 2
    assert len(full.starts("low")) == 2


@pytest.mark.parametrize("high", [sized("high", 5, priority=90), sized("high", 1, priority=10)])
def test_nothing_is_preempted_if_that_would_not_help_or_the_priority_is_equal(full, high):
    before = full.containers()
    full.apply(high)
    full.run(12)
    assert (full.containers(), full.ps("high")[0]["state"]) == (before, "pending")


def test_nothing_is_preempted_until_the_new_instance_has_its_image(full):
    before = full.containers()
    full.behave("high", pullable=False)
    full.apply(sized("high", 2, priority=90))
    full.run(30)
    assert full.containers() == before
    assert "cannot pull" in full.ps("high")[0]["reason"]

    full.apply(sized("other", 1, priority=95))
    full.run(5)
    assert (len(full.placed("other")), len(full.placed("low"))) == (1, 1)
    assert full.placed("mid")


def test_a_preempting_instance_still_restarts_the_others_of_its_service(full):
    zk = sized("zk", 1, priority=90, change_options=["restartAllOnInstanceChanged"])
    full.apply(zk)
    full.run(12)
    (first,) = full.containers("zk")
    full.operator.scale("zk", 2)
    full.run(12)
    assert len(full.containers("zk")) == 2
    assert first not in full.containers("zk")


def random_event(sim, rng):
    number, name = rng.randrange(6), rng.choice("abcd")
    extras = [{}, {"gang": True}, {"min_available": 1}, {"ports": ["80:80"]}, {"standby": True}, {}]
    match rng.randrange(8):
        case 0 if name in sim.workers:
            sim.kill_agent(name)
        case 1:
            sim.start_agent(name)
        case 2:
            sim.change_leader()
        case _:
            keys = {"instances": rng.randrange(4), "priority": number % 3} | extras[number]
            sim.apply(sized(f"s{number}", [1, 2, 2, 1, 2, 3][number], **keys))
    for _ in range(rng.randrange(5)):
        sim.turn()
    sim.now += rng.choice([0, 1, 12, 70])


@pytest.mark.parametrize(
    "seed", [*range(2), *(pytest.param(n, marks=pytest.mark.full) for n in range(2, 30))]
)
def test_any_history_overfills_no_host_and_settles(simulate, seed):
    sim, rng = simulate(hosts("abcd")), random.Random(seed)
    sim.apply(pools=[{"name": "default", "make_room": True, "preempt": True}])
    watch_memory(sim)
    for _ in range(40):
        random_event(sim, rng)
    for name in "abcd":
        sim.start_agent(name)
    sim.run(400, tick=20)
    snapshot = sim.snapshot()
    assert plan(snapshot, sim.now).actions == []
    assert {assignment.goal for assignment in snapshot.assignments()} <= {"run", "standby"}
    assert not snapshot.open_jobs()
