"""The runtime's connection to the Docker daemon, and the daemon's pulls from a registry."""

import json
import os
import tempfile
from pathlib import Path

import pytest

from serviced_sched.model.task import Task
from serviced_sched.runtime.docker.runtime import DockerRuntime
from serviced_sched.runtime.interface import RuntimeDown, RuntimeFailure
from tests.runtime.benches import OTHER, WEB
from tests.runtime.servers import Relay


@pytest.fixture
def relay(in_docker, monkeypatch):
    """A relay between the bench's runtime and the daemon. It is not connected yet."""
    endpoint = os.environ.get("DOCKER_HOST") or "unix:///var/run/docker.sock"
    if not endpoint.startswith("unix://"):
        pytest.skip("the relay needs a daemon on a Unix socket")
    with tempfile.TemporaryDirectory() as folder:  # tmp_path can be too long for a socket
        relay = Relay(Path(folder, "docker.sock"), endpoint.removeprefix("unix://"))
        monkeypatch.setenv("DOCKER_HOST", f"unix://{relay.path}")
        in_docker.runtime = in_docker.new_runtime()
        yield relay
        relay.cut()


@pytest.fixture
def log_in(registry, tmp_path, monkeypatch):
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))

    def write(auth):
        config = {"auths": {registry.address: {"auth": auth}}}
        (tmp_path / "config.json").write_text(json.dumps(config))

    write("d3Jvbmc6d3Jvbmc=")  # wrong:wrong
    return write


@pytest.fixture
def runtime(docker_client):
    return DockerRuntime("0" * 12, "puller", "127.0.0.1")


def test_an_unreachable_daemon_counts_as_down_until_it_returns(in_docker, relay):
    runtime, task = in_docker.runtime, in_docker.task()
    with pytest.raises(RuntimeDown) as down:
        runtime.observe()
    assert str(down.value) == (
        f"Docker does not answer at unix://{relay.path} (No such file or directory); "
        "check that the daemon is running"
    )

    relay.connect()
    in_docker.start(task)
    before = runtime.observe()
    followed_log = runtime.logs(WEB, None, follow=True)
    assert next(followed_log) == b""

    relay.cut()
    assert b"".join(followed_log) == b""
    for call in (
        runtime.observe,
        lambda: runtime.prepare(task),
        lambda: runtime.start(OTHER, task),
        lambda: runtime.pause(WEB),
        lambda: runtime.remove(WEB),
        lambda: runtime.execute(WEB, ("true",), 5),
        lambda: runtime.address(WEB, 80),
        lambda: list(runtime.logs(WEB, None, follow=False)),
    ):
        with pytest.raises(RuntimeDown, match="No such file or directory"):
            call()

    relay.connect()
    assert runtime.observe() == before


def test_observing_inspects_only_what_changed(in_docker, relay):
    def requests_to_observe():
        relay.requests.clear()
        in_docker.runtime.observe()
        return len(relay.requests)

    relay.connect()
    in_docker.runtime.observe()  # the first also looks for networks
    in_docker.run(ref=WEB)
    in_docker.run(ref=OTHER)
    # The listing, each of the two containers, and their one image.
    # 3 of the 7 are made only once for each image.
    assert [requests_to_observe(), requests_to_observe()] == [7, 1]
    in_docker.runtime.pause(WEB)
    assert [requests_to_observe(), requests_to_observe()] == [2, 1]


def test_an_unusable_endpoint_is_down_and_says_why(monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", "carrier-pigeon://loft")
    with pytest.raises(RuntimeDown, match=r"cannot use Docker at carrier-pigeon.*DOCKER_\*"):
        DockerRuntime("0" * 12, "a1", "127.0.0.1").observe()


def test_credentials_are_read_at_each_pull(log_in, registry, runtime, docker_client):
    task = Task(image=registry.image)
    with pytest.raises(RuntimeFailure, match=f"docker login {registry.address}") as refusal:
        runtime.prepare(task)
    # The daemon may name the registry's URL, but the client library's own URL is noise.
    assert "http+docker" not in str(refusal.value)

    log_in(registry.auth)
    runtime.prepare(task)
    assert registry.image in docker_client.images.get(registry.image).tags


def test_the_pull_policy_decides_whether_the_registry_is_asked(log_in, registry, runtime):
    def asks(policy):
        registry.requests.clear()
        runtime.prepare(Task(image=registry.image, pull_policy=policy))
        return bool(registry.requests)

    log_in(registry.auth)
    with pytest.raises(RuntimeFailure, match="pull_policy is never; load or build it"):
        asks("never")
    with pytest.raises(RuntimeFailure, match="is not on this host"):
        runtime.start(WEB, Task(image=registry.image))
    assert registry.requests == []
    policies = ["missing", "missing", "never", "always"]
    assert [asks(policy) for policy in policies] == [True, False, False, True]


def test_an_unknown_tag_is_a_failure(log_in, registry, runtime):
    log_in(registry.auth)
    with pytest.raises(RuntimeFailure, match=r"cannot pull .*private:2: .*(unknown|not found)"):
        runtime.prepare(Task(image=f"{registry.address}/private:2"))


def test_an_error_inside_the_pull_stream_is_a_failure(log_in, registry, runtime):
    log_in(registry.auth)
    registry.has_layer = False
    with pytest.raises(RuntimeFailure, match=r"cannot pull .*(blob|not found)"):
        runtime.prepare(Task(image=registry.image))
