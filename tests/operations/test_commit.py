"""Commands that queue up share a commit, and fare as they would have one by one."""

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
def queued(sim, monkeypatch):
    """Runs commands, in order, behind one whose commit hangs. Gives their ends and commit count."""

    def run(*commands, commit=sim.store.commit):
        commits, go_on, first = [], threading.Event(), sim.store.commit

        def slow(operations):
            commits.append(operations)
            go_on.wait()
            (commit if len(commits) > 1 else first)(operations)

        monkeypatch.setattr(sim.store, "commit", slow)
        with ThreadPoolExecutor(len(commands) + 1) as threads:
            try:
                ends = [threads.submit(sim.apply, {"name": "first"})]
                until(lambda: commits)
                for command in commands:
                    ends.append(threads.submit(command))
                    until(lambda: len(sim.operator._committer._queue) == len(ends))
            finally:
                go_on.set()
        return [end.exception() or end.result() for end in ends[1:]], len(commits) - 1

    return run


def apply(sim, name, **fields):
    return partial(sim.apply, {"name": name} | fields)


def test_ten_applies_take_one_commit_and_keep_their_order(sim, queued):
    names = [f"s{9 - n}" for n in range(10)]
    ends, commits = queued(*(apply(sim, name) for name in names))
    assert commits == 1
    assert [len(end["changes"]) for end in ends] == [1] * 10
    stored = sorted(sim.snapshot().services.values(), key=lambda service: service.order)
    assert [(s.order, s.name) for s in stored] == list(enumerate(["first", *names]))


def test_each_sees_what_those_before_it_did(sim, queued):
    ends, commits = queued(apply(sim, "db"), apply(sim, "web", depends_on=["db"]))
    assert (commits, [type(end) for end in ends]) == (1, [dict, dict])


def test_two_changes_of_one_service_are_stored_in_turn(sim, queued):
    _, commits = queued(apply(sim, "web", image="v1"), apply(sim, "web", image="v2"))
    snapshot = sim.snapshot()
    versions = snapshot.versions(snapshot.services["default.web"])
    assert (commits, [each.task.image for each in versions]) == (2, ["v1", "v2"])


def test_a_refusal_is_its_own_commands_alone(sim, queued):
    ends, _ = queued(apply(sim, "a"), apply(sim, "b", depends_on=["absent"]), apply(sim, "c"))
    assert [type(end) for end in ends] == [dict, BadInput, dict]
    assert sim.services().keys() == {"first", "a", "c"}


def test_all_that_share_a_commit_hear_that_its_outcome_is_unknown(sim, queued):
    def lost(operations):
        raise StoreUnavailable("cut off")

    ends, commits = queued(apply(sim, "a"), apply(sim, "b"), commit=lost)
    assert (commits, [type(end) for end in ends]) == (1, [Unreachable, Unreachable])
    assert all("whole or not at all" in str(end) for end in ends)
