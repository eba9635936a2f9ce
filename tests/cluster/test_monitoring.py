import json
import re
import subprocess
from pathlib import Path

import httpx
import pytest

from tests.support.metrics import documented_metrics
from tests.support.programs import free_port, program
from tests.support.waiting import until

ROOT = Path(__file__).parents[2]
METRICS_TOKEN = "only-for-metrics"


@pytest.fixture
def token_file(tmp_path):
    (tmp_path / "metrics-token").write_text(METRICS_TOKEN + "\n")
    return tmp_path / "metrics-token"


def test_metrics_events_and_logs_follow_a_change_of_leader(cluster, service, token_file, tmp_path):
    options = {"metrics_token_file": token_file, "log_format": "json", "log_level": "debug"}
    (first,) = cluster.start("a", role="scheduler", **options)
    assert cluster.leader() is first
    (second,) = cluster.start("b", **options)
    app = cluster.deploy(service("web"))

    def scrape():
        """The first scrape only starts the redundancy check."""
        text = first.get("/metrics", METRICS_TOKEN).text
        return "serviced_sched_redundant" in text and text

    text = until(scrape, what="the metrics of the redundancy check")
    subprocess.run([program("promtool"), "check", "metrics"], input=text, text=True, check=True)
    assert "serviced_sched_leader 1.0" in text
    assert 'serviced_sched_instances{state="running"} 1.0' in text
    served = set(re.findall(r"^# TYPE serviced_sched_(\w+)", text, re.MULTILINE))
    assert documented_metrics(after_bootstrap=False) == served
    alerts = (ROOT / "deploy/prometheus/alerts.yaml").read_text().replace("_bucket", "")
    assert set(re.findall(r"serviced_sched_(\w+)", alerts)) <= documented_metrics()
    standby = second.get("/metrics", cluster.token).text
    assert "serviced_sched_leader 0.0" in standby
    assert "serviced_sched_instances" not in standby
    assert first.get("/v1/status", METRICS_TOKEN).status_code == 401

    output = tmp_path / "events"
    command = cluster.command_line("events", "--follow", "-o", "json", via=second)
    with output.open("w") as file, subprocess.Popen(**command, stdout=file) as follower:
        try:
            until(lambda: '"ready"' in output.read_text(), what="the history")
            first.stop()
            cluster.client.scale("web", 2)
            cluster.settle(app)
            until(lambda: output.read_text().count('"ready"') == 2, what="the new leader's events")
        finally:
            follower.terminate()
    events = [json.loads(line) for line in output.read_text().splitlines()]
    assert [e["message"].split()[0] for e in events if e["kind"] == "leader"] == ["a", "b"]
    assert [e["index"] for e in events if e["kind"] == "start"] == [0, 1]
    assert "serviced_sched_leader 1.0" in second.get("/metrics", METRICS_TOKEN).text

    entries = [json.loads(line) for line in first.log().splitlines()]
    assert {"time", "level", "logger", "message"} == entries[0].keys()
    assert f"start {app}.web/0 b: the only host that could take it" in [
        entry["message"] for entry in entries
    ]
    assert cluster.token not in first.log()


def test_metrics_are_served_without_the_store(cluster, token_file):
    relay = cluster.relay()
    (agent,) = cluster.start("a", zookeeper=relay.address, metrics_token_file=token_file)
    cluster.leader()
    relay.close()
    until(lambda: "serviced_sched_ready 0.0" in agent.get("/metrics", METRICS_TOKEN).text)
    assert "serviced_sched_leader 0.0" in agent.get("/metrics", METRICS_TOKEN).text


@pytest.mark.full
def test_prometheus_scrapes_an_agent(cluster, token_file, tmp_path):
    (agent,) = cluster.start("a", metrics_token_file=token_file)
    job = {
        "job_name": "serviced-sched",
        "scrape_interval": "1s",
        "authorization": {"credentials_file": str(token_file)},
        "static_configs": [{"targets": [agent.url.removeprefix("http://")]}],
    }
    rules = [str(ROOT / "deploy/prometheus/alerts.yaml")]
    (tmp_path / "config").write_text(json.dumps({"scrape_configs": [job], "rule_files": rules}))
    address = f"127.0.0.1:{free_port()}"
    flags = ["--config.file=config", "--storage.tsdb.path=tsdb", f"--web.listen-address={address}"]

    def ready_hosts():
        query = {"query": 'serviced_sched_hosts{state="ready"}'}
        try:
            answer = httpx.get(f"http://{address}/api/v1/query", params=query, trust_env=False)
        except httpx.TransportError:
            return None
        return answer.is_success and answer.json()["data"]["result"]

    with subprocess.Popen([program("prometheus"), *flags], cwd=tmp_path) as prometheus:
        try:
            assert until(ready_hosts)[0]["value"][1] == "1"
        finally:
            prometheus.terminate()
