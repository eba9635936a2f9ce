"""Eight hosts of ten are cut off from ZooKeeper, and their containers run on."""

import time
from collections import Counter

import pytest

from tests.faults.faults import cut_off, killed
from tests.faults.rig import eventually, wait_out

pytestmark = [pytest.mark.full, pytest.mark.timeout(1800)]

GRACE = 30


def test_a_mass_loss_is_braked_until_it_is_released_but_a_single_loss_is_repaired(rig):
    a, b, *many = rig.start_hosts("ab", "cdefghij")
    rig.set_grace(GRACE)
    history = rig.deploy_everywhere()
    before = history.runs()

    def brake():
        return a.client.status()["brake"]

    def wait_beyond_grace():
        rig.await_absence(*many)
        wait_out(GRACE + 5)
        rig.prove_working(b)  # so a leader has had its chance to flood the survivors
        assert history.runs() == before
        eventually(brake, "the brake to be shown")

    with cut_off(rig, *many):
        wait_beyond_grace()
    rig.await_recovery()
    eventually(lambda: not brake(), "the brake to lift")
    rig.prove_working(many[0])
    assert history.runs() == before

    with cut_off(rig, *many):
        wait_beyond_grace()
        rig.run("brake", "release")
        eventually(lambda: len(history.running()) == 18, "the survivors to take over")
        assert Counter(run.host for run in history.runs()[10:]) == {"a": 4, "b": 4}
    eventually(lambda: len(history.running()) == 10, "the surplus to go")
    assert {run.host for run in history.running()} == {"a", "b"}

    rig.await_recovery()
    history = rig.deploy_everywhere()
    before, victim, died_at = history.runs(), many[0], time.time()
    with killed(rig, victim):
        (container,) = rig.docker.running(history.app, host=victim.name)
        rig.docker.kill(container)
        (repair,) = eventually(lambda: history.runs()[10:], "a repair that nobody asked for")
        assert not eventually(lambda: [brake()], "an answer")[0]
        assert repair.index == container.index
        assert repair.started >= died_at + GRACE
        assert set(history.running()) == {r for r in before if r.host != victim.name} | {repair}
