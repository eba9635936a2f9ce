from itertools import pairwise
from random import Random

from serviced_sched.agent.worker.load import INTERVAL, LoadMeter, cpu_seconds
from serviced_sched.agent.worker.session import Lease, WorkerSession
from serviced_sched.agent.worker.worker import Worker
from tests.support.simulation import Inline
from tests.support.waiting import until


def reported_loads(loads, reported=0.0):
    """Returns the reported load after each second, given each second's real load."""
    busy = seconds = 0
    meter = LoadMeter(lambda: (busy, seconds - busy), lambda: seconds)
    seen = []
    for load in loads:
        busy, seconds = busy + load, seconds + 1
        seen.append(reported := meter.revised(reported))
    return seen


def test_it_follows_the_load_with_at_most_one_change_an_interval():
    seen = reported_loads([1.0] * 300 + [0.0] * 300)
    changed_at = [n for n, (before, after) in enumerate(pairwise(seen)) if before != after]
    assert (seen[299], seen[-1]) == (1.0, 0.0)
    assert min(later - earlier for earlier, later in pairwise(changed_at)) >= INTERVAL


def test_a_load_that_varies_between_two_steps_changes_nothing():
    assert set(reported_loads(([0.505] * 30 + [0.545] * 30) * 10, reported=0.5)) == {0.5}


def test_a_jittering_load_is_reported_about_once_in_five_minutes():
    draw = Random(0)
    for most in (0.2, 1.0):
        hour = [load for _ in range(120) for load in [draw.uniform(0, most)] * 30]
        changes = sum(before != after for before, after in pairwise(reported_loads(hour)))
        assert 10 <= changes <= 20


def test_jitter_does_not_hold_up_a_large_change():
    jitter = ([0.0] * 30 + [0.2] * 30) * 20
    assert reported_loads(jitter + [1.0] * 60)[-1] >= 0.75


def test_a_short_spike_is_smoothed():
    assert max(reported_loads([0.0] * 60 + [1.0] * 6 + [0.0] * 60)) == 0.1


def test_the_load_from_before_a_restart_is_kept_until_it_is_measured_again():
    assert reported_loads([0.2] * 30, reported=0.8)[-2:] == [0.8, 0.2]


def test_work_on_this_machine_counts_as_busy():
    busy, _ = cpu_seconds()
    assert until(lambda: sum(range(10**6)) and cpu_seconds()[0] > busy)


def test_a_worker_publishes_its_load_and_the_next_agent_starts_from_it(sim):
    member, _ = sim.workers["a"]
    for expected in (0.25, 0.5):
        session = WorkerSession(member.store, member.cluster, "a", lambda: None)
        worker = Worker(
            sim.hosts["a"],
            session,
            {},
            Inline(),
            lambda: None,
            Lease(sim.clock, 10),
            lambda load: load + 0.25,
        )
        worker.step(sim.now)
        assert session.read_last_report().load == expected
