"""Tests that queued commands share a commit, with the same results as if each ran alone."""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from serviced_sched.model.errors import BadInput, Unreachable
from serviced_sched.store.interface import StoreUnavailable
from tests.support.simulation import Simulation
from tests.support.waiting import until


@pytest.fixture
def sim(tmp_path):
    simulation = Simulation(tmp_path)
    yield simulation
    simulation.database.close()


@pytest.fixture
def run_queued(sim, monkeypatch):
    """Provides a function that queues commands, in order, behind one whose commit hangs.

    The function returns each command's result or error, and the number of commits that they took.
    """

    def run(*commands, commit=sim.store.commit):
        commits, release, first = [], threading.Event(), sim.store.commit

        def slow(operations):
            commits.append(operations)
            release.wait()
            (commit if len(commits) > 1 else first)(operations)

        monkeypatch.setattr(sim.store, "commit", slow)
        with ThreadPoolExecutor(len(commands) + 1) as threads:
            try:
                results = [threads.submit(sim.apply, {"name": "first"})]
                until(lambda: commits)
                for command in commands:
                    results.append(threads.submit(command))
                    until(lambda: len(sim.operator._committer._queue) == len(results))
            finally:
                release.set()
        return [result.exception() or result.result() for result in results[1:]], len(commits) - 1

    return run


def apply(sim, name, **fields):
    return partial(sim.apply, {"name": name} | fields)


def test_ten_applies_take_one_commit_and_keep_their_order(sim, run_queued):
    names = [f"s{9 - n}" for n in range(10)]
    results, commits = run_queued(*(apply(sim, name) for name in names))
    assert commits == 1
    assert [len(result["changes"]) for result in results] == [1] * 10
    stored = sorted(sim.snapshot().services.values(), key=lambda service: service.order)
    assert [(s.order, s.name) for s in stored] == list(enumerate(["first", *names]))


def test_each_command_sees_the_changes_of_those_before_it(sim, run_queued):
    results, commits = run_queued(apply(sim, "db"), apply(sim, "web", depends_on=["db"]))
    assert (commits, [type(result) for result in results]) == (1, [dict, dict])


def test_two_changes_of_one_service_are_stored_in_turn(sim, run_queued):
    _, commits = run_queued(apply(sim, "web", image="v1"), apply(sim, "web", image="v2"))
    snapshot = sim.snapshot()
    versions = snapshot.versions(snapshot.services["default.web"])
    assert (commits, [each.task.image for each in versions]) == (2, ["v1", "v2"])


def test_a_refused_command_does_not_affect_the_others(sim, run_queued):
    results, _ = run_queued(
        apply(sim, "a"), apply(sim, "b", depends_on=["absent"]), apply(sim, "c")
    )
    assert [type(result) for result in results] == [dict, BadInput, dict]
    assert sim.services().keys() == {"first", "a", "c"}


def test_every_command_in_a_commit_is_told_when_its_outcome_is_unknown(sim, run_queued):
    def lost(operations):
        raise StoreUnavailable("cut off")

    results, commits = run_queued(apply(sim, "a"), apply(sim, "b"), commit=lost)
    assert (commits, [type(result) for result in results]) == (1, [Unreachable, Unreachable])
    assert all("whole or not at all" in str(result) for result in results)
