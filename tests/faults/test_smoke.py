import pytest

from tests.faults.faults import cut_off, killed
from tests.faults.rig import eventually
from tests.faults.writer import Writer


@pytest.mark.timeout(900)
def test_losing_both_leaders_at_once_loses_no_change_and_disturbs_no_container(rig):
    rig.start_hosts("ab", "")
    rig.set_grace("1h")
    history = rig.deploy_everywhere()
    before = history.runs()
    leader = rig.leader()
    (standby,) = set(rig.agents) - {leader}

    with Writer(rig) as writer:
        writer.await_acknowledgement()
        with cut_off(rig, leader), killed(rig, eventually(rig.ensemble.leader, "a quorum")):
            rig.await_absence(leader)
            writer.await_acknowledgement()
            rig.prove_working(standby)
        rig.prove_working(leader)

    writer.audit()
    assert writer.unanswered  # the old leader was asked, and promised nothing
    assert history.runs() == before
