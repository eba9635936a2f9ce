"""Certificates renew themselves, and a host whose certificate has expired has a way back."""

import time

import httpx
import pytest

from serviced_sched.agent.identity.renewal import WorkerRenewer
from serviced_sched.model.errors import BadInput
from serviced_sched.model.identity import HostIdentity
from serviced_sched.store import layout, records
from serviced_sched.store.interface import Put
from tests.support.joining import requests_of_all_kinds, under_load
from tests.support.waiting import until

pytestmark = pytest.mark.full


def shorten_life(cluster, seconds, *hosts):
    cluster.admin.configure({"certificate-life": f"{seconds}s"})
    until(lambda: all(each.identity.expires <= time.time() + seconds for each in hosts))


def wait_for_expiry(host):
    expires = host.folder.holder().expires
    until(lambda: time.time() > expires + 1)


def metrics(host):
    answer = httpx.get(
        f"{host.url}/metrics",
        headers={"Authorization": "Bearer shared-token"},
        verify=host.folder.scheduler_context(),
        trust_env=False,
    )
    pairs = (line.rpartition(" ") for line in answer.text.splitlines() if line[0] != "#")
    return {name.removeprefix("serviced_sched_"): float(value) for name, _, value in pairs}


def test_short_certificates_renew_under_load_with_no_failed_request(cluster):
    schedulers = [cluster.first, cluster.add("s2", "scheduler"), cluster.add("s3", "scheduler")]
    workers = [cluster.add("a"), cluster.add("b")]
    hosts, instances = schedulers + workers, cluster.run_on(*workers)
    shorten_life(cluster, 10, *hosts)
    keys = {host: set() for host in hosts}

    def count_renewals():
        for host in hosts:
            keys[host].add(host.folder.holder().key)
        return min(map(len, keys.values())) - 1

    followed = cluster.admin.logs(instances[0], follow=True)
    assert next(followed) == b"hello from a\n"
    with under_load(*requests_of_all_kinds(schedulers, workers, instances)) as counts:
        until(lambda: count_renewals() >= 7, 120)  # That outlasts the first two certificates.
    print(f"{sum(counts)} requests")
    assert [each.agent.membership.joins for each in hosts] == [1] * 5
    assert [len(each.runtime.starts) for each in workers] == [1, 1]
    workers[0].runtime.shut_down()
    assert list(followed) == []  # A log that was cut short would raise.


def test_a_worker_that_was_off_past_its_expiry_keeps_its_containers_and_can_return(cluster, caplog):
    host = cluster.add("a")
    [instance] = cluster.run_on(host)
    assert metrics(cluster.first)["certificate_expiry_seconds"] == pytest.approx(90 * 86400, abs=99)
    shorten_life(cluster, 6, host)
    host.stop()
    wait_for_expiry(host)
    measured = metrics(cluster.first)
    assert measured["certificate_expiry_seconds"] < 0 < measured["certificate_life_seconds"] == 6
    expired = {row["name"]: row["expired"] for row in cluster.admin.ca_status()["hosts"]}
    assert expired == {"a": True, "s1": False}

    host.start(wait=False)
    until(lambda: "run `serviced-sched join-token --host a` on a scheduler" in caplog.text)
    assert (host.agent.is_ready, host.agent.refusal, len(host.running())) == (False, None, 1)

    host.join(cluster.token(host="a"))
    until(lambda: host.agent.is_ready)
    joined_until = host.folder.holder().expires
    until(lambda: time.time() > joined_until + 1)
    assert b"".join(cluster.admin.logs(instance)) == b"hello from a\n"
    assert len(host.runtime.starts) == 1


def test_a_scheduler_that_was_off_past_its_expiry_returns_by_itself(cluster):
    host = cluster.add("s2", "scheduler", roles=("scheduler", "worker"))
    [instance], before = cluster.run_on(host), host.identity.id
    shorten_life(cluster, 6, host)
    host.stop()
    wait_for_expiry(host)
    host.start(roles=("scheduler", "worker"))
    for client in host.client(), cluster.admin:
        assert b"".join(client.logs(instance)) == b"hello from s2\n"
    assert (host.identity.id, len(host.runtime.starts)) == (before, 1)


def test_a_worker_renews_through_a_scheduler_that_joined_after_it(cluster):
    worker, second = cluster.add("a"), cluster.add("s2", "scheduler")
    until(lambda: second.url in worker.folder.enrolment().schedulers)
    cluster.first.stop()
    cluster.admin = second.client()
    shorten_life(cluster, 6, worker)
    wait_for_expiry(worker)
    until(lambda: worker.agent.is_ready)
    assert worker.agent.store.read([layout.CLUSTER])


def test_the_hosts_of_a_large_cluster_do_not_all_act_on_news_at_once(cluster, monkeypatch):
    host, now = cluster.host("a"), time.time()
    host.join(cluster.token())
    others = [HostIdentity(f"h{number}", f"{number:x}", "worker") for number in range(998)]
    cluster.store.commit(
        [Put(records.IDENTITIES.key(each.name), layout.encode(each), None) for each in others]
    )
    renewer = WorkerRenewer(cluster.connect(), host.folder, "a", lambda: now, lambda: None)
    renewer.step()
    monkeypatch.setattr("random.random", lambda: 0.5)
    cluster.admin.rotate_ca()
    until(lambda: cluster.get(records.DIRECTORY, "directory").cas == cluster.authority.bundle)
    assert renewer.step() == pytest.approx(20)
    assert host.folder.cas() != cluster.authority.bundle
    now += 20
    renewer.step()
    assert host.folder.cas() == cluster.authority.bundle


def test_a_life_too_short_to_renew_in_is_refused(cluster):
    with pytest.raises(BadInput, match="less than 5s"):
        cluster.admin.configure({"certificate-life": "1s"})


def test_a_short_life_needs_its_unit_and_comes_with_a_warning(cluster):
    with pytest.raises(BadInput, match="has no unit"):
        cluster.admin.configure({"certificate-life": "90"})
    assert "warnings" not in cluster.admin.configure({"certificate-life": "2592000"})
    [warning] = cluster.admin.configure({"certificate-life": "3h"})["warnings"]
    assert "off for 2h may have to join again" in warning
