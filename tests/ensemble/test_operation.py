"""What an operator sees of the managed ZooKeeper, and does when schedulers are lost."""

import re
from contextlib import suppress

import pytest
from msgspec.structs import replace

from serviced_sched.agent.ensemble import managed
from serviced_sched.client import Unreachable
from serviced_sched.model.errors import Blocked
from tests.support.local import IDLE
from tests.support.metrics import documented_metrics
from tests.support.programs import free_port
from tests.support.secure_testbed import PATIENCE
from tests.support.waiting import until

pytestmark = [pytest.mark.full, pytest.mark.timeout(900)]


def zookeeper_line(cluster):
    return re.search(r"^ZooKeeper:? +(.*)$", cluster.run("status").stdout, re.MULTILINE)[1]


def wait_until_survives(cluster, failures):
    def survives():
        with suppress(Unreachable):
            return cluster.client.status()["zookeeper"]["survives"] == failures

    until(survives, PATIENCE, f"ZooKeeper to survive {failures} failures")


def wait_for_rotation(cluster):
    def has_ended():
        with suppress(Unreachable):
            return not cluster.client.ca_status()["rotating"]

    until(has_ended, 2 * PATIENCE, "the rotation to end")


def recover(agent, *arguments, **options):
    return agent.run("recover", "--data-dir", agent.flags["data_dir"], *arguments, **options)


def test_status_check_and_metrics_say_how_many_failures_are_survived(loopback_cluster):
    cluster = loopback_cluster
    a = cluster.bootstrap("a")
    cluster.deploy({"name": "idle"} | IDLE)
    expected = "survives no failure; voters: a; join 2 more schedulers to survive one"
    assert zookeeper_line(cluster) == expected

    cluster.join_hosts("b", token_role="scheduler")
    cluster.wait_for_voters(1)
    assert "voters: a; spare: b; join 1 more scheduler" in zookeeper_line(cluster)
    [failure] = cluster.client.check()["failures"]
    assert (failure["lose"], failure["blocked_by"]) == ("a", ["quorum"])

    [c] = cluster.join_hosts("c", token_role="scheduler")
    wait_until_survives(cluster, 1)
    assert zookeeper_line(cluster) == "survives 1 failure; voters: a, b, c"
    assert cluster.client.check()["redundant"]

    c.crash()
    wait_until_survives(cluster, 0)
    assert re.fullmatch(
        "survives no failure; voters: a, (b, c|c, b); down: c(; check .*)?", zookeeper_line(cluster)
    )

    def served():
        text = cluster.leader().get("/metrics", a.token).text
        assert set(re.findall(r"^# TYPE serviced_sched_(\w+)", text, re.M)) == documented_metrics()
        return text

    assert 'zookeeper_members{state="down"} 1.0' in until(served)


def test_it_shrinks_when_the_first_scheduler_is_removed(loopback_cluster):
    cluster = loopback_cluster
    a = cluster.bootstrap("a")
    b, _ = cluster.join_hosts("b", "c", token_role="scheduler")
    cluster.wait_for_voters(3)

    assert "ZooKeeper then survives no failure" in b.run("remove-host", "a").stderr
    assert a.exit_status() == 2
    until(lambda: not a.zookeeper.is_running, PATIENCE)
    cluster.wait_for_voters(1)
    wait_for_rotation(cluster)
    assert len(b.zookeeper.folder.loaded.trust().trusted) == 1
    members = cluster.client.status()["zookeeper"]["members"]
    assert sorted(each["host"] for each in members) == ["b", "c"]
    cluster.deploy({"name": "idle"} | IDLE)


def test_one_survivor_recovers_a_lost_quorum_and_the_others_can_join_again(loopback_cluster):
    cluster = loopback_cluster
    a = cluster.bootstrap("a")
    b, c = cluster.join_hosts("b", "c", token_role="scheduler")
    [w] = cluster.join_hosts("w")
    cluster.wait_for_voters(3)
    app = cluster.deploy({"name": "idle", "host": "w"} | IDLE)
    [before] = cluster.report("ps")
    assert "has a quorum" in recover(c, "--yes", status=1).stderr
    assert "has no ZooKeeper member" in recover(w, "--yes", status=2).stderr

    a.crash()
    b.crash()
    until(lambda: "serviced-sched recover" in c.run("status", status=None).stderr)
    preview = recover(c, "--dry-run").stdout
    assert "no longer be schedulers: a, b" in preview
    assert int(re.search(r"change is number (\d+)", preview)[1]) >> 32 >= 1  # ZooKeeper's epoch
    assert "nothing was changed" in recover(c, input="n\n", status=1).stderr
    assert not c.zookeeper.folder.load().ensemble.generation
    assert "c is now the only scheduler" in recover(c, input="y\n").stdout

    cluster.join(c, w)
    cluster.deploy({"name": "idle", "host": "w", "instances": 2} | IDLE, app=app)
    assert before["container"] in [each["container"] for each in cluster.report("ps")]
    assert c.get("/v1/status", a.token).status_code == 401
    wait_for_rotation(cluster)

    # Together they were a quorum, and must not become one again.
    for former in a.start(), b.start():
        assert former.exit_status() == 2
        assert f"join-token --role scheduler --host {former.name}" in former.log()
        assert not former.zookeeper.is_running
    tokens = {former: cluster.join_token("scheduler", host=former.name) for former in (a, b)}
    cluster.join(*[former.start("join", token) for former, token in tokens.items()])
    wait_until_survives(cluster, 1)
    assert before["container"] in [each["container"] for each in cluster.report("ps")]


def test_a_removed_scheduler_is_told_so_and_keeps_no_records_as_a_worker(loopback_cluster):
    cluster = loopback_cluster
    cluster.bootstrap("a")
    [b] = cluster.join_hosts("b", token_role="scheduler")
    cluster.wait_for_voters(1)
    cluster.run("remove-host", "b")
    assert b.exit_status() == 2
    report = b.run("doctor", "--data-dir", b.flags["data_dir"], status=1).stdout
    assert "has been removed" in report
    assert "recover" not in report
    wait_for_rotation(cluster)

    b.setup_flags = {}
    cluster.join(b.start("join", cluster.join_token(host="b")))
    assert not b.zookeeper.path.exists()
    assert not b.identity.secret_key_file.exists()


def test_join_names_the_ports_if_zookeeper_cannot_be_reached(schedulers, monkeypatch):
    monkeypatch.setattr(managed, "_REACH_TIMEOUT", 0)
    first = schedulers.create("a")
    access = replace(first.zookeeper.access(), servers=(f"127.0.0.1:{free_port()}",))
    with pytest.raises(Blocked, match="open that TCP port and the next two"):
        schedulers.new("b").zookeeper.join(access, "127.0.0.1", free_port())
