"""Each check of the fault tests reports a problem when it should, and only then."""

import pytest

from tests.faults.history import Run, overlaps, runs_in
from tests.faults.leaks import Sample, Usage, process_leaks, watch_leaks, znode_leaks
from tests.faults.nemesis import GRACE, Trouble, disturbances, forbidden_overlaps
from tests.faults.writer import PARTS, find_broken_applies
from tests.support.docker_view import Event


def test_a_restart_is_a_run_of_its_own_and_overlaps_are_found_within_a_slot():
    events = [
        Event("start", "db", 0, "x", 1, "a"),
        Event("die", "db", 0, "x", 2, "a"),
        Event("start", "db", 1, "z", 3, "b"),
        Event("start", "db", 0, "y", 4, "b"),
        Event("start", "db", 0, "x", 5, "a"),
    ]
    first, _, successor, revived = runs = runs_in(events)
    assert first == Run("db", 0, "a", "x", 1, 2)
    assert overlaps(runs) == [(successor, revived)]


def test_an_apply_is_wrong_if_it_is_partial_or_acknowledged_and_missing():
    stored = {"kept": PARTS, "late": PARTS, "dropped": [], "lost": [], "torn": PARTS[:1]}
    problems = find_broken_applies(stored, {"kept", "lost"})
    assert [problem.split()[0] for problem in problems] == ["lost", "torn"]


@pytest.mark.parametrize(
    ("service", "kind", "victim", "seconds", "is_wrong"),
    [
        ("waits", "frozen", "a", GRACE + 9, True),
        ("stops", "frozen", "a", GRACE + 9, False),
        ("stops", "frozen", "b", GRACE + 9, True),
        ("stops", "mute", "a", GRACE + 9, True),
        ("steady", "mute", "a", GRACE + 9, False),
        ("steady", "mute", "a", GRACE - 1, True),
        ("steady", "mute", "zk1", GRACE + 9, True),
        ("steady", "hanging", "a", GRACE + 9, True),
    ],
)
def test_only_the_right_fault_allows_a_second_container(service, kind, victim, seconds, is_wrong):
    runs = [Run(service, 0, "a", "x", 0), Run(service, 0, "b", "y", 10 + GRACE + 5)]
    troubles = [Trouble(kind, "worker", (victim,), 10, 10 + seconds)]
    assert bool(forbidden_overlaps(runs, troubles) + disturbances(runs, troubles, [])) == is_wrong


@pytest.mark.parametrize(
    ("usage_at", "problems"),
    [
        (lambda n: Usage(1, 80 + 5 * min(n, 8), 20 + 30 * (n == 38), 20), []),
        (lambda n: Usage(1, 80 + n, 20, 20), ["agent a went from 94.5 to 114.5 mebibytes"]),
        (lambda n: Usage(1, 80, n, 20), ["agent a went from 14.5 to 34.5 threads"]),
        (lambda n: Usage(1, 80, 20, n), ["agent a went from 14.5 to 34.5 files"]),
        (lambda n: Usage(n // 20, 80, 20, 20), ["agent a did not live through the run"]),
    ],
)
def test_steady_growth_is_a_leak_but_warming_up_and_a_burst_are_not(usage_at, problems):
    samples = [Sample(n, {"a": usage_at(n)}, 100, 100) for n in range(40)]
    assert process_leaks(samples, ["a"]) == problems


def test_only_znodes_and_watches_beyond_their_bounds_are_leaks():
    after = {"events": 200, "jobs": 200, "revisions": 90, "services": 4, "staged": 9}
    problems = znode_leaks({"services": 4}, after, services=4)
    assert [problem.split()[0] for problem in problems] == ["revisions", "staged"]
    agents = {"a": Usage(1, 80, 20, 20)}
    assert not watch_leaks(Sample(0, agents, znodes=100, watches=110))
    assert watch_leaks(Sample(0, agents, znodes=100, watches=300))
