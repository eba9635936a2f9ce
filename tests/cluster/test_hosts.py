"""What a host reports about itself: its size, its pool and labels, and its runtimes."""

from contextlib import suppress

import psutil
import pytest

from tests.runtime.servers import Relay
from tests.support.waiting import until

GIB = 1024**3


def test_hosts_register_their_size_minus_a_reserve_with_labels_and_a_pool(cluster, service):
    measured = cluster.launch("measured", pool="edge", label=["zone=a", "disk=ssd"])
    cluster.join(measured, cluster.launch("given", cores=3, memory="5G", reserve_memory="1G"))

    given, measured = cluster.report("hosts")

    cores, memory = psutil.cpu_count(), psutil.virtual_memory().total
    assert (measured["cores"], measured["memory"]) == (cores, memory)
    assert measured["capacity"] == {
        "cpu": pytest.approx(cores - 0.1),
        "memory": pytest.approx(memory - min(memory / 10, 2 * GIB), abs=1),
    }
    assert (measured["pool"], measured["labels"]) == ("edge", {"zone": "a", "disk": "ssd"})
    assert (given["pool"], given["capacity"]) == ("default", {"cpu": 3, "memory": 4 * GIB})
    app = cluster.deploy(service("far", pool="edge"), service("near"))
    assert [each.host for each in cluster.docker.running(app)] == ["measured", "given"]


@pytest.mark.full
def test_a_plain_command_runs_only_on_a_host_that_offers_processes(cluster, tmp_path):
    cluster.start("a")
    pid_file = tmp_path / "pid"
    app = cluster.apply({"name": "job", "command": f"echo $$ > {pid_file}; exec sleep 600"})
    until(lambda: "process" in cluster.client.instances()[0]["reason"], what="the reason")
    assert cluster.client.instances()[0]["state"] == "pending"
    assert not pid_file.exists()

    (b,) = cluster.start("b", runtime="process")

    cluster.settle(app)
    assert [host["runtimes"] for host in cluster.client.hosts()] == [["docker"], ["process"]]
    job = b.host.process(int(until(pid_file.read_text)))
    assert job.environ()["SERVICED_SCHED_HOST"] == "b"
    assert "SERVICED_SCHED_TOKEN" not in job.environ()

    b.kill()
    cluster.join(b.start())
    assert job.is_running()
    assert b.host.process(int(pid_file.read_text())) == job
    cluster.client.command("stop", "job")
    until(lambda: not job.is_running(), what="the new agent to stop what it adopted")


@pytest.fixture
def docker_relay(cluster, tmp_path_factory):
    """A relay to the Docker daemon of host a."""
    [host] = cluster.add_hosts("a")
    # A socket's path must be short.
    relay = Relay(tmp_path_factory.mktemp("relay") / "sock", str(host.socket))
    yield relay
    with suppress(OSError):
        relay.cut()


@pytest.mark.full
def test_a_host_is_degraded_only_while_its_docker_daemon_is_unreachable(
    cluster, service, docker_relay
):
    (agent,) = cluster.start("a", environment={"DOCKER_HOST": f"unix://{docker_relay.path}"})
    assert cluster.host_states() == {"a": "degraded"}
    assert "Docker does not answer" in cluster.run("hosts").stdout
    app = cluster.apply(service("web"))
    until(lambda: "docker" in cluster.client.instances()[0]["reason"].lower(), what="the reason")

    docker_relay.connect()
    cluster.settle(app)
    before = cluster.docker.running(app)
    assert len(before) == 1

    docker_relay.cut()
    until(lambda: cluster.host_states() == {"a": "degraded"}, what="the fault to show")
    (row,) = cluster.client.instances()
    assert (row["state"], row["ready"]) == ("unknown", False)
    assert "Docker does not answer" in row["reason"]
    assert "Docker does not answer" in cluster.run("logs", "web", status=3).stderr
    assert agent.get("/healthz").status_code == 200

    docker_relay.connect()
    cluster.settle(app)
    assert cluster.host_states() == {"a": "ready"}
    assert cluster.docker.containers(app) == before
    assert cluster.client.instances()[0]["restarts"] == 0


@pytest.mark.full
def test_a_host_is_removed_once_it_is_drained_and_its_agent_has_stopped(cluster, service):
    _, leaving = cluster.start("a", "b")
    app = cluster.deploy(service("web", instances=2, strategy="prefer-separate"))
    cluster.run("drain", "b", "--wait")
    assert "stop its agent" in cluster.run("remove-host", "b", status=1).stderr

    leaving.stop()
    until(lambda: cluster.host_states()["b"] == "unreachable", what="the host to be unreachable")
    assert cluster.run("remove-host", "b").stdout == "b: removed\n"
    until(lambda: cluster.host_states() == {"a": "ready"}, what="the host to be forgotten")
    assert [each.host for each in cluster.docker.running(app)] == ["a", "a"]
