"""Tests the pure function that chooses which queued jobs start."""

import random

import pytest

from serviced_sched.model.cluster import Settings
from serviced_sched.model.job import Dependency, Filter, Job, JobStatus
from serviced_sched.planning.queue.admission import AGEING_TIME, Entry, select_jobs
from serviced_sched.planning.queue.locks import Lock, Locks


def entry(name, *locks, state="queued", stalled=False, kind="rollout", **job):
    """Returns an entry. An upper-case service is locked exclusively, and `*` is the cluster."""
    held = [
        Lock("cluster", "", True) if each == "*" else Lock("service", each.lower(), each.isupper())
        for each in locks
    ]
    status = JobStatus(state, stalled=stalled, admitted=None if state == "queued" else 0)
    return Entry(Job(kind, str(name), **job), status, Locks(held))


def decide(*entries, slots=2, predictive=True, filters=(), ended=None, now=0):
    states = {e.job.id: e.status.state for e in entries} | (ended or {})
    settings = Settings(predictive_queue=predictive, max_running_jobs=slots)
    return {int(k): v for k, v in select_jobs(entries, states.get, filters, settings, now).items()}


def states(*entries, **keys):
    return {name: admission.state for name, admission in decide(*entries, **keys).items()}


BUSY = entry(1, "A", state="running"), entry(2, "A"), entry(3, "B")


def test_a_job_whose_lock_is_taken_lets_a_later_job_go_first():
    assert states(*BUSY) == {2: "queued", 3: "running"}


def test_in_arrival_order_a_waiting_job_holds_a_slot():
    assert decide(*BUSY, predictive=False) == {
        2: ("waiting", "rollout 1, which holds service a"),
        3: ("queued", "a slot: max-running-jobs is 2"),
    }


def test_jobs_picked_in_one_round_count_against_each_others_locks():
    assert states(entry(1, "A"), entry(2, "A"), entry(3, "B"))[3] == "running"


@pytest.mark.parametrize(("age", "first"), [(0.7, 3), (0.8, 2), (1, 2), (9, 2)])
def test_an_old_job_goes_first_even_if_its_lock_is_taken(age, first):
    """The weights are 4 and 1, so the older job wins after three quarters of `AGEING`."""
    now = age * AGEING_TIME
    found = states(*BUSY[:2], entry(3, "B", submitted=now), now=now)
    assert [name for name, state in found.items() if state != "queued"] == [first]


def test_priority_outranks_contention_and_age():
    found = states(BUSY[0], entry(3, "B"), entry(2, "A", priority=-1, submitted=9e3), now=9e3)
    assert found == {2: "waiting", 3: "queued"}


def test_a_cluster_wide_job_goes_last_and_then_alone():
    assert states(entry(1, "*"), entry(2, "A"), entry(3, "B"), slots=3) == {
        1: "waiting",
        2: "running",
        3: "running",
    }


def test_shared_locks_run_together_but_do_not_overtake_an_exclusive_one():
    sharing = entry(1, "a", state="running")
    assert states(sharing, entry(3, "a")) == {3: "running"}
    found = decide(sharing, entry(2, "A", state="waiting"), entry(3, "a"), slots=3)
    assert found[3] == ("waiting", "rollout 2, which is ahead of it for service a")


def test_a_stalled_job_and_those_behind_it_block_no_other_job():
    stuck = entry(1, "A", state="running", stalled=True), entry(2, "*", state="waiting")
    assert decide(*stuck, entry(3, "B"), slots=1) == {
        2: ("waiting", "rollout 1, which has stalled and holds the cluster"),
        3: ("running", ""),
    }


def test_making_room_needs_no_slot():
    assert states(BUSY[0], entry(2, "B", kind="make-room"), slots=1) == {2: "running"}


def test_making_room_does_not_wait_behind_a_job_that_waits():
    found = states(BUSY[0], entry(2, "*", state="waiting"), entry(3, "B", kind="make-room"))
    assert found == {2: "waiting", 3: "running"}


@pytest.mark.parametrize(
    ("ended", "accepted", "state"),
    [
        ("running", (), "queued"),
        ("done", (), "running"),
        ("failed", (), "running"),
        ("failed", ("done",), "failed"),
        ("done", ("failed",), "failed"),
        ("cancelled", (), "cancelled"),
        ("superseded", ("done",), "cancelled"),
        ("cancelled", ("cancelled",), "running"),
        (None, (), "failed"),
    ],
)
def test_a_dependency_must_end_as_it_was_asked_to(ended, accepted, state):
    assert states(entry(2, after=(Dependency("1", accepted),)), ended={"1": ended}) == {2: state}


def test_a_reason_may_name_rate_limits():
    reasons = [
        "rate-limit:1:db",
        "rate-limit:2:x; rate-limit:1:db",
        "rate-limit:2:db",
        "rate-limit:0:db",
    ]
    found = decide(*(entry(n, reason=why) for n, why in enumerate(reasons)), slots=9)
    assert {n for n, admission in found.items() if admission.state == "queued"} == {1}
    assert found[1].why == "its turn under rate-limit:1:db, which allows 1 job at once"


def test_an_old_job_under_two_limits_keeps_its_place_in_each():
    both, later = (
        entry(2, reason="rate-limit:1:a; rate-limit:1:b"),
        entry(3, reason="rate-limit:1:b"),
    )
    first = {"state": "running", "reason": "rate-limit:1:a"}
    assert states(entry(1, **first), both, later)[3] == "running"
    assert states(entry(1, **first), both, later, now=AGEING_TIME)[3] == "queued"
    assert states(entry(1, stalled=True, **first), both, later, now=AGEING_TIME)[3] == "running"


def test_the_first_filter_that_matches_decides():
    filters = [
        Filter("1", "pause", "new = yes", watermark=(1, 0)),
        Filter("2", "accept", "reason = hotfix*", priority=-1),
        Filter("3", "reject", "app = test", priority=-1),
        Filter("4", "rate-limit", "kind = drain", limit=1, priority=-1),
    ]
    jobs = [
        entry(1),
        entry(2, state="waiting"),
        entry(3, reason="hotfix 12", service="test.web"),
        entry(4, service="test.web"),
        entry(5, kind="drain"),
        entry(6, kind="drain"),
    ]
    assert states(*jobs, filters=filters, slots=9) == {
        1: "running",
        2: "queued",
        3: "running",
        4: "rejected",
        5: "running",
        6: "queued",
    }


@pytest.mark.parametrize("seed", range(6))
def test_under_endless_arrivals_nothing_conflicts_deadlocks_or_starves(seed):
    draw, entries, ends, started = random.Random(seed), {}, {}, {}
    for now in range(0, 3000, 10):
        entries = {name: e for name, e in entries.items() if ends.get(name, now + 1) > now}
        while len(entries) < 12:
            locks = ["*"] if draw.random() < 0.05 else draw.sample("abcdABCDEFGH", 2)
            name = len(started)
            entries[name], started[name] = entry(name, *locks, submitted=now), None
        for name, (state, _) in decide(*entries.values(), slots=3, now=now).items():
            admitted = entries[name].status.admitted or (now + 1 if state != "queued" else None)
            entries[name] = entries[name]._replace(status=JobStatus(state, admitted=admitted))
            if state == "running":
                ends[name] = now + draw.choice([10, 20])
        running = [e for e in entries.values() if e.status.state == "running"]
        assert 1 <= len(running) <= 3
        held = [lock for e in running for lock in e.locks]
        assert all(sum(a[:2] == b[:2] for b in held) == 1 for a in held if a.exclusive)
        assert all(now - e.job.submitted <= AGEING_TIME + 12 * 20 for e in entries.values())
