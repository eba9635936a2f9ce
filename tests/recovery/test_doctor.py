"""`doctor` on hosts that were set up with `bootstrap` and `join`."""

import re
import time

import pytest

from tests.cli.doctor.conftest import Report
from tests.recovery.conftest import doctor
from tests.support.waiting import until

pytestmark = pytest.mark.full


def test_it_follows_a_managed_cluster_from_one_scheduler_to_a_lost_quorum(cluster):
    a = cluster.bootstrap("a")
    [w] = cluster.join_hosts("w")
    assert doctor(a).having("warning") == {"quorum", "leader"}

    b, c = cluster.join_hosts("b", "c", token_role="scheduler")
    cluster.wait_for_voters(3)
    until(lambda: len(w.identity.enrolment().schedulers) == 3)
    until(lambda: all(len(each.zookeeper.folder.load().ensemble.voters) == 3 for each in (a, b)))
    for agent in a, b, w:
        report = doctor(agent)
        assert not report.having("warning"), report.checks
        assert report.having("ok") >= {
            "identity",
            "host-certificate",
            "schedulers",
            "clock",
            "agent",
        }
    assert "survives 1 failure" in doctor(a).says("quorum", "ok")
    with_token = doctor(w, "--token-file", a.identity.token_file)
    assert with_token.having("ok") >= {"quorum", "leader", "hosts", "token"}
    remote = "--server", b.url, "--ca-file", a.identity.ca_file
    assert "survives 1" in doctor(w, *remote, "--token-file", a.identity.token_file).says(
        "quorum", "ok"
    )

    c.crash()
    report = until(lambda: doctor(a))
    assert "survives no failure" in report.says("quorum", "warning")
    assert "c at 127.0.0.1" in report.says("zookeeper", "warning")
    assert c.url in doctor(w).says("schedulers", "warning")

    b.crash()
    assert "serviced-sched recover" in until(lambda: doctor(a, status=1).says("quorum", "failed"))
    assert "recover" in until(lambda: doctor(w, status=1).says("schedulers", "failed"))

    a.crash()
    assert "join-token --host w" in doctor(w, status=1).says("schedulers", "failed")


def test_a_scheduler_with_an_external_ensemble_is_checked_against_it(cluster, zookeeper):
    a = cluster.bootstrap("a", zookeeper=zookeeper.address, root=cluster.root)
    [b] = cluster.join_hosts(
        "b", token_role="scheduler", zookeeper=zookeeper.address, root=cluster.root
    )
    for agent in a, b:
        report = doctor(agent)
        # The test's ensemble is one open server.
        assert report.having("warning") - {"session", "tick"} == {"quorum", "acls"}, report.checks
        assert report.having("ok") >= {"zookeeper", "identity", "agent", "token", "https", "leader"}

    a.run("remove-host", "b", "--force")
    b.exit_status()
    assert "has been removed" in doctor(b, status=1).says("identity", "failed")


def test_it_tells_a_worker_of_its_removal_and_of_its_expiry(cluster):
    a = cluster.bootstrap("a")
    [removed] = cluster.join_hosts("removed")
    a.run("remove-host", "removed", "--force")
    removed.exit_status()
    assert "join-token --host removed" in doctor(removed, status=1).says("identity", "failed")

    a.run("config", "set", "certificate-life", "6s")
    [w] = cluster.join_hosts("w")
    w.stop()
    until(lambda: time.time() > w.identity.holder().expires + 1)
    report = doctor(w, "--data-dir", w.flags["data_dir"], status=1)
    assert report.having("failed") == {"host-certificate"}
    assert "join-token --host w" in report.says("host-certificate", "failed")
    assert "none runs" in report.says("agent", "warning")
    assert "expired on w" in doctor(a).says("host-certificate", "warning")


def test_it_measures_the_clock_against_the_schedulers(cluster, machine, monkeypatch):
    cluster.bootstrap("a")
    [w] = cluster.join_hosts("w")
    real = time.time
    monkeypatch.setattr(time, "time", lambda: real() + 600)
    report = Report(
        machine.json("doctor", "--data-dir", str(w.flags["data_dir"]), SERVICED_SCHED_SERVER=None)
    )
    assert re.search(r"it is 60\d s ahead", report.says("clock", "warning"))
