"""`doctor` with real agents, run on one of their hosts and remotely."""

import pytest

from serviced_sched import __version__
from serviced_sched.cli.doctor.cluster_checks import check_cluster
from serviced_sched.cli.doctor.findings import format_names
from serviced_sched.cli.doctor.probes import AgentFacts, ClusterFacts, HostFacts
from serviced_sched.model.cluster import Member
from serviced_sched.store import layout
from tests.support.cluster import Cluster
from tests.support.waiting import until


@pytest.fixture(scope="module")
def running(tmp_path_factory, zookeeper, docker_client):
    """Two schedulers, one of which is also a host."""
    with Cluster(tmp_path_factory.mktemp("running"), zookeeper.address, docker_client) as cluster:
        cluster.join(cluster.launch("a", runtime="process"), cluster.launch("b", role="scheduler"))
        cluster.leader()
        yield cluster


@pytest.fixture
def cluster(tmp_path, zookeeper, docker_client):
    with Cluster(tmp_path / "cluster", zookeeper.address, docker_client) as cluster:
        yield cluster


@pytest.fixture
def on_a(doctor, running):
    doctor.token_file.write_text(running.token)
    listen = running.entry.url.removeprefix("http://")
    doctor.settings |= {"name": "a", "root": running.root, "listen": listen}
    return doctor


CLUSTER_CHECKS = {"https", "agent", "token", "leader", "versions", "hosts", "addresses", "records"}
CLUSTER_CHECKS |= {"network"}


def test_a_healthy_cluster_passes_on_its_host(on_a):
    report = on_a()
    assert report.having("ok") >= CLUSTER_CHECKS | {"format", "token-file"}
    assert report.having("warning") == {"quorum", "acls"}


def test_a_remote_run_says_what_it_skips(doctor, running):
    report = doctor.remote(running.entry.url, running.token)
    assert report.having("ok") == CLUSTER_CHECKS
    assert "pass --config or --zookeeper" in report.says("zookeeper", "skipped")


def test_a_worker_with_no_token_still_sees_the_cluster(on_a):
    report = on_a(role="worker", runtime="process", token_file=None)
    assert report.having("ok") >= CLUSTER_CHECKS - {"token"}


@pytest.mark.parametrize(("token", "message"), [("wrong", "refuses it"), (None, "none was given")])
def test_a_remote_run_fails_with_a_bad_token(doctor, running, token, message):
    report = doctor.remote(running.entry.url, token, status=1)
    assert report.having("failed") == {"token"}
    assert message in report.says("token", "failed")


def test_a_remote_run_fails_if_no_agent_answers(doctor):
    report = doctor.remote(doctor.machine.deaf_address, "any", status=1)
    assert "no agent answers" in report.says("agent", "failed")


def test_a_new_scheduler_with_another_token_fails_before_it_starts(doctor, running):
    assert "not the cluster's" in doctor(root=running.root, status=1).says("token", "failed")


def test_a_name_that_is_taken_is_a_warning(on_a):
    report = on_a(listen=on_a.machine.deaf_address)
    assert "the name a is in use" in report.says("agent", "warning")


def test_an_agent_that_runs_with_other_settings_fails(on_a):
    assert "another cluster" in on_a(root=on_a.root, status=1).says("agent", "failed")
    assert "no agent named z" in on_a(name="z", status=1).says("agent", "failed")


def test_an_agent_of_another_version_is_a_warning(doctor, running, znodes):
    old = Member("run", "installation", ("worker",), "http://127.0.0.1:1", "secret", "0.0.1", 10)
    znodes.create(f"{running.root}/agents/old", layout.encode(old), ephemeral=True)
    text = doctor.remote(running.entry.url, running.token).says("versions", "warning")
    assert f"0.0.1 on old; {__version__} on a, b" in text


def test_a_command_of_another_version_is_a_warning(on_a, monkeypatch):
    monkeypatch.setattr("serviced_sched.cli.doctor.runner.__version__", "9.0")
    assert "this command is 9.0, but" in on_a().says("versions", "warning")


def test_an_unreadable_record_fails_both_locally_and_remotely(on_a, running, znodes):
    znodes.create(f"{running.root}/pools/bad", b"{", ephemeral=True, makepath=True)
    for report in on_a(status=1), on_a.remote(running.entry.url, running.token, status=1):
        assert "pools/bad" in report.says("records", "failed")


@pytest.mark.full
def test_hosts_and_the_leader_are_followed_from_an_empty_cluster_to_a_dead_one(doctor, cluster):
    def remote(status=0):
        return doctor.remote(cluster.entry.url, cluster.token, status=status)

    (scheduler,) = cluster.start("s", role="scheduler")
    cluster.leader()
    assert remote().having("warning") == {"hosts", "leader"}

    no_docker = {"DOCKER_HOST": doctor.machine.env["DOCKER_HOST"]}
    cluster.start("sick", role="worker", environment=no_docker)
    until(lambda: cluster.host_states() == {"sick": "degraded"})
    assert "sick says: Docker does not answer" in remote(status=1).says("hosts", "failed")

    (far,) = cluster.start("far", role="worker", runtime="process", advertise="far.example")
    report = remote()
    assert "degraded: sick" in report.says("hosts", "warning")
    assert "their logs: s, sick" in report.says("addresses", "warning")

    far.stop()
    scheduler.stop()
    report = remote(status=1)
    assert "unreachable: far" in report.says("hosts", "failed")
    assert "no scheduler runs" in report.says("leader", "failed")


@pytest.mark.full
def test_an_agent_that_cannot_reach_zookeeper_fails(doctor, cluster):
    agent = cluster.launch("a", role="scheduler", zookeeper=doctor.machine.deaf_address)
    report = doctor.remote(agent.wait_until_listening().url, cluster.token, status=1)
    assert "not connected to ZooKeeper" in report.says("agent", "failed")


@pytest.mark.full
def test_a_cluster_on_one_machine_has_no_warnings(doctor, machine):
    machine.up("--hosts", 2)
    until(lambda: machine.client.status()["leader"])
    assert doctor.remote(machine.server, None).having("ok") == CLUSTER_CHECKS


def statuses_of(leader, *urls):
    agents = [AgentFacts(f"a{n}", ("scheduler",), url, "1") for n, url in enumerate(urls)]
    facts = ClusterFacts("c", leader, "ZooKeeper", agents, {}, [])
    return {finding.check: finding.status for finding in check_cluster(facts, "1")}


def test_agents_with_the_same_loopback_address_are_on_several_machines():
    assert statuses_of("a0", "http://[::1]:4980", "http://[::1]:4980")["addresses"] == "warning"
    assert statuses_of("a0", "http://a0:4980", "http://a1:4980")["addresses"] == "ok"


def test_the_leader_check_fails_if_no_scheduler_leads():
    assert statuses_of(None, "http://a0:4980")["leader"] == "failed"


@pytest.mark.parametrize(
    ("hosts", "statuses"),
    [
        ([("ready", False), ("unreachable", True)], {"ok"}),
        ([("cordoned", True), ("draining", True)], {"warning"}),
        ([("cordoned", True), ("unreachable", False)], {"warning"}),
        ([("degraded", True)], {"warning"}),
    ],
)
def test_a_cordon_fails_nothing(hosts, statuses):
    known = [HostFacts(f"h{n}", state, {}, cordoned) for n, (state, cordoned) in enumerate(hosts)]
    findings = check_cluster(ClusterFacts("c", "a", "ZooKeeper", [], {}, known), "1")
    assert {finding.status for finding in findings if finding.check == "hosts"} == statuses


def test_a_short_host_is_a_warning():
    known = [HostFacts("a", "ready", {}, pressure={"disk": "1M of 9G was free at /x"})]
    findings = check_cluster(ClusterFacts("c", "a", "ZooKeeper", [], {}, known), "1")
    [warning] = (each for each in findings if (each.check, each.status) == ("hosts", "warning"))
    assert "a is short of disk (1M of 9G was free at /x)" in warning.fix


def test_long_lists_of_names_are_cut():
    assert format_names("gfedcba") == "a, b, c, d, e and 2 more"
