"""A host becomes unreachable. It has one service that must never run twice, and one that may."""

import time
from math import inf

import pytest

from tests.faults.faults import FAULTS, cut_off, frozen
from tests.faults.history import overlaps
from tests.faults.rig import eventually, wait_out

pytestmark = [pytest.mark.full, pytest.mark.timeout(900)]

GRACE = 50
STOP_WITHIN = 20  # stopping takes a moment, but a loaded Docker engine may need this long


@pytest.fixture
def deploy(rig):
    """Puts `writer` on a without pinning it there, and `web` on a and b."""
    rig.join(rig.launch("s", role="scheduler"), rig.launch("a", role="worker"))
    rig.set_grace(GRACE)

    def deploy(on_disconnect):
        history = rig.new_app()
        writer = rig.service("writer", on_disconnect=on_disconnect, stop_grace_period=STOP_WITHIN)
        rig.apply(writer, app=history.app)
        eventually(history.running, "the writer to run")
        rig.start("b", role="worker")
        rig.apply(rig.service("web", instances=2, strategy="prefer-separate"), app=history.app)
        eventually(lambda: len(history.running()) == 3, "web to run")
        assert hosts(history.runs("web")) == ["a", "b"]
        return history

    return deploy


def hosts(runs):
    return sorted(run.host for run in runs)


def await_web_replaced(history):
    eventually(lambda: hosts(history.running("web")) == ["a", "b", "b"], "web to be replaced")


def assert_converges(rig, history):
    rig.await_recovery()
    eventually(lambda: len(history.running("web")) == 2, "web to return to two")
    eventually(lambda: len(history.running("writer")) == 1, "one writer")
    settled = history.runs()
    rig.prove_working(rig.agent("a"))
    assert history.runs() == settled


@pytest.mark.parametrize("fault", ["cut-off", "deaf", "mute"])
def test_with_stop_a_cut_off_host_stops_its_instance_before_another_starts(rig, deploy, fault):
    history = deploy("stop")

    with FAULTS[fault](rig, rig.agent("a")):
        eventually(lambda: "b" in hosts(history.running("writer")), "the writer to be replaced")
        await_web_replaced(history)

    assert_converges(rig, history)
    *earlier, new = history.runs("writer")
    assert (earlier[-1].host, new.host) == ("a", "b")
    assert not overlaps(history.runs("writer"))
    assert overlaps(history.runs("web"))


def declare_dead(rig, history):
    """Kills the writer and declares its host dead, as an operator would.

    Returns its replacement.
    """
    rig.docker.kill(*rig.docker.running(history.app, "writer"))
    declared_at = time.time()
    rig.run("declare-dead", "a")
    (new,) = eventually(lambda: history.runs("writer")[1:], "the writer to be replaced")
    assert new.host == "b"
    assert new.started > declared_at
    return new


def test_with_wait_an_instance_is_replaced_only_once_its_host_is_declared_dead(rig, deploy):
    history = deploy("wait")
    (old,) = history.runs("writer")

    with frozen(rig, rig.agent("a")):
        await_web_replaced(history)
        wait_out(STOP_WITHIN)
        rig.prove_working(rig.agent("b"))
        assert history.runs("writer") == [old]
        new = declare_dead(rig, history)
        rig.agent("a").kill()
    rig.agent("a").start()

    assert_converges(rig, history)
    assert history.runs("writer")[1:] == [new]
    assert not overlaps(history.runs("writer"))


def test_with_wait_an_agent_that_resumes_after_being_declared_dead_restarts_nothing(rig, deploy):
    history = deploy("wait")

    with cut_off(rig, rig.agent("a")):
        with frozen(rig, rig.agent("a")):
            rig.await_absence(rig.agent("a"))
            new = declare_dead(rig, history)
        wait_out(STOP_WITHIN)

    assert_converges(rig, history)
    assert history.runs("writer")[1:] == [new]


def test_with_wait_an_instance_keeps_running_alone_through_a_long_partition(rig, deploy):
    history = deploy("wait")

    with cut_off(rig, rig.agent("a")):
        await_web_replaced(history)
        rig.prove_working(rig.agent("b"))

    assert_converges(rig, history)
    assert [(run.host, run.finished) for run in history.runs("writer")] == [("a", inf)]
