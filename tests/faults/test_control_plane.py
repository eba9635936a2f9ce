"""One fault after another on one cluster. None may lose a change or disturb a container."""

from contextlib import contextmanager

import pytest

from tests.faults.faults import DOCKER_FAULTS, FAULTS
from tests.faults.rig import eventually, open_rig
from tests.faults.writer import Writer

pytestmark = [pytest.mark.full, pytest.mark.timeout(900)]


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    with open_rig(tmp_path_factory.mktemp("rig")) as rig:
        rig.start_hosts("ab", "w")
        rig.set_grace("1h")
        yield rig


@pytest.fixture(scope="module")
def history(rig):
    return rig.deploy_everywhere()


@pytest.fixture
def survives(rig, history):
    """Returns a context manager that injects a fault while a client writes, and then checks."""
    rig.await_recovery()
    before = history.runs()

    @contextmanager
    def inflict(fault, victim):
        with Writer(rig) as writer:
            writer.await_acknowledgement()
            with fault(rig, victim):
                yield
                writer.await_acknowledgement()
            rig.await_recovery()
            rig.prove_working(victim if victim in rig.agents else rig.agent("w"))
        assert history.runs() == before
        writer.audit()
        rig.check_logs()

    return inflict


@pytest.mark.parametrize("fault", FAULTS)
def test_a_standby_takes_over_from_a_leader_that_is(rig, survives, fault):
    leader = rig.leader()
    with survives(FAULTS[fault], leader):
        rig.await_absence(leader)
        rig.prove_working(rig.agent("w"))
        assert rig.leader() is not leader


@pytest.mark.parametrize("fault", FAULTS)
def test_the_others_work_on_without_a_worker_that_is(rig, survives, fault):
    with survives(FAULTS[fault], rig.agent("w")):
        rig.await_absence(rig.agent("w"))
        rig.prove_working(rig.agent("a"))


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("role", ["leader", "follower"])
def test_the_cluster_works_on_without_a_zookeeper_member(rig, survives, role, fault):
    leader = eventually(rig.ensemble.leader, "a quorum")
    followers = [member for member in rig.ensemble.members if member is not leader]
    # The follower with most clients, since one with none would hardly be missed.
    followers.sort(key=lambda member: int(member.stats().get("zk_num_alive_connections", 0)))
    victim = leader if role == "leader" else followers[-1]
    with survives(FAULTS[fault], victim):
        eventually(
            lambda: rig.ensemble.leader(1) not in (None, victim), "a quorum of the other two"
        )
        rig.prove_working(rig.agent("w"))


@pytest.mark.parametrize("fault", DOCKER_FAULTS)
def test_a_host_keeps_its_containers_and_gets_no_more_while_its_docker_is(rig, survives, fault):
    newcomers = rig.new_app()
    with survives(DOCKER_FAULTS[fault], rig.agent("w")):
        eventually(lambda: rig.host_states()["w"] == "degraded", "the fault to be noticed")
        rig.apply(rig.service("new", instances=3, strategy="prefer-separate"), app=newcomers.app)
        eventually(lambda: len(newcomers.running()) == 3, "the other hosts to take them")
    assert {run.host for run in newcomers.runs()} == {"a", "b"}
    assert newcomers.runs() == newcomers.running()
    rig.apply(rig.service("new", instances=0), app=newcomers.app)
