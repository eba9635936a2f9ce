"""Tests the multi-host fixture. Other tests prove nothing unless its hosts are really separate."""

from pathlib import Path

import psutil
import pytest

from tests.support.testbed import open_testbed, source_tree
from tests.support.waiting import until

pytestmark = pytest.mark.full


def test_hosts_share_no_containers_names_or_private_files(testbed):
    a, b = testbed.start("a", "b")
    mount = f"{testbed.private}:/private"
    script = "echo written > /private/file; exec sleep 600"
    web = {"name": "web", "image": "box:1", "host": "a", "command": ["sh", "-c", script]}
    testbed.deploy(web | {"volumes": [mount]})

    until(a.host.path(testbed.private / "file").exists)
    assert not b.host.path(testbed.private / "file").exists()
    assert [len(agent.host.docker.containers.list()) for agent in (a, b)] == [1, 0]
    assert [agent.host.run("hostname") for agent in (a, b)] == ["a\n", "b\n"]
    assert a.host.docker.images.get("box:2").id == b.host.docker.images.get("box:2").id


def test_an_image_travels_through_the_registry(testbed):
    a, b = testbed.add_hosts("a", "b")
    image = testbed.start_registry().push(a, "box:2", "web:1")
    assert b.docker.containers.run(image, "cat /version") == b"2\n"


def test_an_instance_comes_back_after_a_daemons_restart_a_reboot_and_an_upgrade(testbed, tmp_path):
    [a] = testbed.start("a", source=source_tree("HEAD", tmp_path), session_timeout=4)
    app = testbed.deploy({"name": "web", "image": "box:1", "init": True})
    runs = testbed.docker.running(app)

    def new_runs():
        return [run for run in testbed.docker.running(app) if run not in runs]

    a.host.restart_docker()
    runs += until(new_runs)
    a.host.reboot()
    assert not a.is_running
    assert not testbed.docker.running(app)
    a.source = None
    a.start().wait_until_ready()
    until(new_runs)


def test_a_host_that_is_cut_off_still_answers_the_test(testbed):
    testbed.start("a")
    [b] = testbed.start("b", role="worker", session_timeout=4)
    with testbed.cut_off(b.host):
        until(lambda: testbed.host_states()["b"] != "ready")
        assert b.get("/healthz").status_code == 200
    until(lambda: testbed.host_states()["b"] == "ready")


def test_nothing_is_left_after_a_failure(tmp_path):
    left = {}

    def fail():
        with open_testbed(tmp_path) as testbed:
            [host] = testbed.add_hosts("a")
            host.docker.containers.run("box:1", detach=True).pause()
            left.update(host=host, processes=psutil.Process().children(recursive=True))
            raise ZeroDivisionError

    before = psutil.Process().children(recursive=True)
    with pytest.raises(ZeroDivisionError):
        fail()

    namespace = left["host"].node.namespace
    assert not [each for each in left["processes"] if each not in before and each.is_running()]
    assert not left["host"].socket.parent.exists()
    assert not Path("/run/netns", namespace).exists()
    assert not list(Path("/sys/fs/cgroup").glob(f"**/{namespace}"))
