"""ZooKeeper is down for longer than the hosts' grace period."""

import time

import pytest

from tests.faults.faults import cut_off, frozen, killed
from tests.faults.rig import eventually, wait_out
from tests.faults.writer import Writer

pytestmark = [pytest.mark.full, pytest.mark.timeout(900)]

GRACE = 40  # enough for every agent to find ZooKeeper again, even on a loaded machine


@pytest.fixture
def history(rig):
    rig.start_hosts("ab", "w")
    rig.set_grace(GRACE)
    rig.run("config", "set", "brake-hosts", 0)  # the brake could hide an expired grace period
    return rig.deploy_everywhere()


@pytest.mark.parametrize(("fault", "members"), [(killed, 2), (frozen, 2), (cut_off, 3)])
def test_an_outage_acknowledges_nothing_loses_nothing_and_disturbs_nothing(
    rig, history, fault, members
):
    before = history.runs()

    with Writer(rig) as writer:
        writer.await_acknowledgement()
        with fault(rig, *rig.ensemble.members[:members]):
            too_late = writer.next_app()
            wait_out(GRACE + 5)
            assert max(writer.acknowledged) < too_late < max(writer.unanswered)
        writer.await_acknowledgement()
        rig.await_recovery()
        rig.prove_working(rig.agent("w"))

    writer.audit()
    assert history.runs() == before


def test_a_host_that_vanished_before_an_outage_gets_a_whole_grace_after_it(rig, history):
    before = history.runs()

    with cut_off(rig, rig.agent("w")):
        rig.await_absence(rig.agent("w"))
        with killed(rig, *rig.ensemble.members[:2]):
            wait_out(GRACE + 5)
            restored_at = time.time()
        (replacement,) = eventually(lambda: history.runs()[len(before) :], "a replacement")

    (stranded,) = [run for run in before if run.host == "w"]
    assert replacement.index == stranded.index
    assert replacement.started >= restored_at + GRACE
    expected = {*before, replacement} - {stranded}
    eventually(lambda: set(history.running()) == expected, "the surplus to go")
