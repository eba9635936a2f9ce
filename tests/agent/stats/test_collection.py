"""Samples on their way from joined workers to `stats` and `/metrics`, over real connections."""

import threading
import time

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from serviced_sched.agent.stats import collector
from serviced_sched.agent.stats.collector import ROUTE
from serviced_sched.api.routes import stats as routes
from serviced_sched.client import Forbidden
from serviced_sched.model.identity import tls_name
from serviced_sched.model.samples import Sample, SampleReport
from serviced_sched.security.tls import named_context
from serviced_sched.store import records
from tests.support.joining import Cluster
from tests.support.waiting import until

M = 1024**2
WEB = {"name": "web", "image": "web:1", "cpu": 1, "memory": "512M", "limits": {"memory": "1G"}}


@pytest.fixture
def cluster(tmp_path):
    """shop.web runs on both workers, and ml.train on the second."""
    with Cluster(tmp_path) as cluster:
        cluster.w1, cluster.w2 = cluster.add("w1"), cluster.add("w2")
        for worker, cpu in ((cluster.w1, 0.25), (cluster.w2, 0.5)):
            worker.runtime.behave("web:1", cpu=cpu, memory=100 * M)
            worker.runtime.behave("train", cpu=2, memory=700 * M)
        train = {"name": "train", "image": "train", "host": "w2"}
        cluster.admin.apply({"app": "shop", "services": [WEB | {"instances": "per-host"}]})
        cluster.admin.apply({"app": "ml", "services": [train]})
        yield cluster


def measured(client, count=3):
    def rows():
        found = client.stats()
        return [row["reason"] for row in found] == [""] * count and found

    return until(rows)


def get(host, path, token):
    headers = {"Authorization": f"Bearer {token}"}
    context = named_context(tls_name(host.name), host.folder.cas())
    return httpx.get(host.url + path, headers=headers, verify=context, trust_env=False)


def series(host, token):
    families = text_string_to_metric_families(get(host, "/metrics", token).raise_for_status().text)
    return {
        (s.name.removeprefix("serviced_sched_service_"), s.labels["service"]): s.value
        for family in families
        for s in family.samples
        if "service" in s.labels
    }


def admin_token(cluster):
    return cluster.first.folder.token_file.read_text().strip()


def test_use_is_shown_by_instance_service_and_host_through_any_agent(cluster):
    admin = cluster.admin
    train, *web = measured(admin)
    assert {row["host"]: row["cpu"] for row in web} == {"w1": 0.25, "w2": 0.5}
    assert (web[0]["memory"], web[0]["reserved"]) == (100 * M, {"cpu": 1, "memory": 512 * M})
    assert web[0]["limits"] == {"cpu": None, "memory": 1024 * M}
    assert time.time() - 60 < web[0]["time"] <= time.time()
    assert (train["app"], train["service"], train["index"], train["cpu"]) == ("ml", "train", 0, 2)

    [service] = admin.service_stats("web")
    assert (service["cpu"], service["memory"], service["measured"]) == (0.75, 200 * M, 2)
    assert (service["reserved"]["cpu"], service["limits"]["memory"]) == (2, 2048 * M)
    hosts = {row["host"]: (row["cpu"], row["memory"]) for row in admin.host_stats()}
    assert hosts == {"w1": (0.25, 100 * M), "w2": (2.5, 800 * M)}

    shop = cluster.first.client(admin.create_token("shop", "viewer", apps=["shop"])["token"])
    assert [(row["app"], row["limits"]["memory"]) for row in shop.stats()] == [
        ("shop", 1 << 30)
    ] * 2
    assert [row["memory"] for row in shop.host_stats()] == [100 * M, 100 * M]
    with pytest.raises(Forbidden):
        shop.service_stats("train")
    assert get(cluster.w1, "/v1/stats/services?app=shop", admin_token(cluster)).json() == [service]
    assert get(cluster.w1, ROUTE, admin_token(cluster)).status_code == 401


@pytest.mark.full
def test_only_the_leader_has_the_metrics_and_its_successor_takes_over(cluster):
    standby, token = cluster.add("s2", "scheduler"), admin_token(cluster)
    expected = {
        ("cpu_used_cores", "web"): 0.75,
        ("memory_used_bytes", "web"): 200 * M,
        ("cpu_reserved_cores", "web"): 2,
        ("memory_reserved_bytes", "web"): 1024 * M,
        ("memory_limit_bytes", "web"): 2048 * M,
        ("instances_unmeasured", "web"): 0,
        ("cpu_used_cores", "train"): 2,
        ("memory_used_bytes", "train"): 700 * M,
        ("instances_unmeasured", "train"): 0,
    }
    until(lambda: series(cluster.first, token) == expected)  # Nobody has run `stats`.
    assert len(measured(standby.client())) == 3
    assert series(standby, token) == series(cluster.w1, token) == {}

    cluster.first.stop()
    own_token = standby.folder.token_file.read_text().strip()
    until(lambda: series(standby, own_token) == expected)


@pytest.mark.full
def test_a_host_that_is_down_has_missing_figures_and_hides_no_other(cluster):
    measured(cluster.admin)
    cluster.w2.stop()
    until(lambda: cluster.admin.hosts(host="w2")[0]["state"] == "unreachable")

    rows = {(r["service"], r["host"]): r for r in cluster.admin.stats()}
    assert rows["web", "w1"]["cpu"] == 0.25
    lost = rows["train", "w2"]
    assert (lost["cpu"], lost["memory"], lost["time"]) == (None, None, None)
    assert lost["reason"] == "host w2 is unreachable"
    train, web = cluster.admin.service_stats()
    assert (train["cpu"], train["memory"]) == (None, None)
    assert (web["cpu"], web["instances"], web["measured"]) == (0.25, 2, 1)
    assert [row["memory"] for row in cluster.admin.host_stats()] == [100 * M, None]
    metrics = series(cluster.first, admin_token(cluster))
    assert ("cpu_used_cores", "train") not in metrics
    assert metrics["instances_unmeasured", "train"] == 1

    cluster.w2.start()
    measured(cluster.admin)


@pytest.mark.full
def test_a_silent_host_delays_the_others_only_briefly(cluster, monkeypatch):
    standby = cluster.add("s2", "scheduler")
    measured(cluster.admin)
    thawed, report = threading.Event(), cluster.w1.agent.sampler.report
    cluster.callback(thawed.set)
    monkeypatch.setattr(cluster.w1.agent.sampler, "report", lambda: thawed.wait() and report())
    monkeypatch.setattr(collector, "_LONGEST_WAIT", 3600)
    rows = standby.client().stats("web")
    assert {row["host"]: row["reason"] for row in rows}["w1"] == "agent w1 has not answered yet"
    assert until(lambda: standby.client().stats("web", host="w2")[0]["cpu"]) == 0.5
    thawed.set()
    measured(standby.client())


@pytest.mark.full
def test_a_worker_is_believed_only_about_its_own_assignments(cluster, monkeypatch):
    def send(report):
        monkeypatch.setattr(cluster.w1.agent.sampler, "report", lambda: report)

    def on_w1():
        return cluster.admin.stats(host="w1")[0]

    measured(cluster.admin)
    send(SampleReport(dict.fromkeys(range(50), Sample(9.0, 9)), 0.0, 5.0))
    until(lambda: on_w1()["cpu"] == 9)
    assert [row["cpu"] for row in cluster.admin.host_stats()] == [9, 2.5]

    for report, reason in (
        (SampleReport({1: Sample(-1.0, 9)}, 0.0, 5.0), "agent w1 sent samples that cannot be read"),
        (SampleReport({1: Sample(1.0, 9)}, 600.0, 5.0), "its host's samples are out of date"),
        (
            SampleReport(dict.fromkeys(range(200_000), Sample(1.0, 9)), 0.0, 5.0),
            "agent w1 sent samples that cannot be read",
        ),
    ):
        send(report)
        until(lambda reason=reason: on_w1()["reason"] == reason)
        assert (on_w1()["cpu"], on_w1()["memory"]) == (None, None)


@pytest.mark.full
def test_samples_stay_while_a_stream_is_renewed_and_write_nothing(cluster, monkeypatch):
    monkeypatch.setattr(routes, "_STREAM_SECONDS", 0.1)
    standby = cluster.add("s2", "scheduler").client()
    measured(standby)
    until(lambda: all(row["settled"] for row in standby.services()))
    reports, times = cluster.store.read(["status/w1", "status/w2"]), set()

    def has_seen_three_rounds():
        rows = standby.stats(host="w1")
        assert rows[0]["cpu"] == 0.25
        times.add(round(rows[0]["time"]) // 3)
        return len(times) >= 3

    until(has_seen_three_rounds)
    assert cluster.store.read(["status/w1", "status/w2"]) == reports


@pytest.mark.full
def test_a_worker_checks_the_reader_of_its_samples_without_the_store(cluster, monkeypatch):
    measured(cluster.admin)
    agent, checks, reads = cluster.w1.agent, [], []
    last_seen, read = agent.last_seen_directory, agent.store.read
    monkeypatch.setattr(agent.store, "read", lambda keys: reads.extend(keys) or read(keys))
    monkeypatch.setattr(agent, "last_seen_directory", lambda: checks.append(1) or last_seen())
    until(lambda: len(checks) >= 2)
    assert records.DIRECTORY.path not in reads


@pytest.mark.full
def test_a_runs_tasks_count_for_its_service(cluster):
    cluster.admin.start_one_off("train", ["work"], detach=True)
    assert [row["service"] for row in measured(cluster.admin, 4)[:2]] == ["train", "train.run-1"]
    [train] = cluster.admin.service_stats("train")
    assert (train["service"], train["instances"], train["cpu"]) == ("train", 2, 4)
    assert {service for _, service in series(cluster.first, admin_token(cluster))} == {
        "train",
        "web",
    }


@pytest.mark.full
def test_a_service_is_autoscaled_on_a_host_that_takes_samples_only_every_two_minutes(cluster):
    runtime = cluster.w1.runtime
    measure = runtime.measure
    runtime.measure = lambda copies: {r: x._replace(cost=5) for r, x in measure(copies).items()}
    until(lambda: cluster.w1.agent.sampler.report().interval == 120)
    runtime.behave("api", cpu=0.9)
    api = {"name": "api", "image": "api", "host": "w1", "max_instances": 2}
    cluster.admin.apply({"app": "api", "services": [api | {"autoscale": {"cpu": "70%"}}]})
    until(lambda: cluster.admin.services(app="api")[0]["instances"] == 2, 90)
