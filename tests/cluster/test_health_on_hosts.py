"""Health and exits on real hosts, each with its own Docker daemon."""

from pathlib import Path

import pytest

from tests.support.waiting import until

FAULTS = Path(__file__).parents[1] / "data/faults"
QUICK = {"interval": "500ms", "retries": 2}


def column(testbed, key, *names):
    return [row[key] for row in testbed.client.instances(*names)]


def test_hung_and_frozen_instances_are_restarted_in_turn_with_their_data(testbed):
    testbed.start("a", "b")
    script = "echo run >> /data/runs; sleep 2; exec httpd -f -p 8080 -h /www"
    web = {
        "name": "web",
        "image": "box:1",
        "instances": 2,
        "max_per_host": 1,
        "command": ["sh", "-c", script],
        "init": True,
        "volumes": ["data:/data"],
        "stop_grace_period": "1s",
        "healthcheck": {"test": "test ! -e /hang && wget -qO- 127.0.0.1:8080", "timeout": "2s"}
        | QUICK,
    }
    app = testbed.deploy(web)
    hosts, (hung, frozen) = column(testbed, "host"), testbed.docker.running(app)
    testbed.docker.execute(hung, "touch /hang")
    testbed.docker.execute(frozen, "kill -STOP $(pidof httpd)")

    until(lambda: column(testbed, "restarts") == [1, 1], timeout=90)
    testbed.settle(app)
    assert column(testbed, "host") == hosts
    runs = [testbed.docker.execute(each, "cat /data/runs") for each in testbed.docker.running(app)]
    assert [text.split() for text in runs] == [["run", "run"]] * 2
    kinds = [e["kind"] for e in testbed.report("events") if e["kind"] in ("restarted", "ready")]
    assert kinds[-4:] == ["restarted", "ready", "restarted", "ready"]


@pytest.mark.full
def test_dependents_wait_for_the_images_check_and_work_that_exits_with_0_completes(testbed):
    testbed.start("a")
    testbed.run("apply", FAULTS / "compose-run-once.yaml", "--wait")
    until(lambda: column(testbed, "state") == ["running", "completed", "completed"])
    assert column(testbed, "restarts") == [0, 0, 0]

    testbed.run("apply", FAULTS / "image-healthcheck-ignored.yaml")
    until(lambda: column(testbed, "health", "hc.db") == ["starting"])
    assert column(testbed, "state", "hc.app") == ["pending"]
    testbed.docker.execute(testbed.docker.running("hc")[0], "mkdir -p /tmp; touch /tmp/ready")
    testbed.settle("hc")


@pytest.mark.full
def test_a_crashing_release_is_rolled_back(testbed):
    testbed.start("a")
    apply = ("apply", FAULTS / "crashing-release.yaml", "--wait")
    testbed.run(*apply)
    failed = testbed.run(*apply, environment={"CMD": "sleep 4; exit 1"}, status=1)
    assert "version 2 was rolled back: web/0 on a: exited with code 1" in failed.stderr


APP = """
name: app
services:
  db:
    image: box:1
    command: [sh, -c, "trap 'exit 0' TERM; rm -f /up; sleep 3; touch /up; sleep 9999 & wait"]
    healthcheck: {test: test -f /up, interval: 1s, retries: 30}
  seed: {image: "box:1", command: [echo, seeded]}
  web:
    image: box:${V:-1}
    init: true
    depends_on: {db: {condition: service_healthy}}
    deploy: {update_config: {failure_action: rollback, monitor: 15s}}
"""


@pytest.mark.full
@pytest.mark.parametrize("fault", ["reboot", "restart of Docker"])
def test_a_host_that_goes_down_during_an_update_comes_back_in_order(testbed, tmp_path, fault):
    [a] = testbed.start("a", session_timeout=4)
    (path := tmp_path / "compose.yaml").write_text(APP)
    testbed.run("apply", path, "--wait")
    until(lambda: column(testbed, "state", "seed") == ["completed"])
    testbed.run("apply", path, environment={"V": "2"})
    until(
        lambda: [(r["outdated"], r["ready"]) for r in testbed.client.instances("web")] == [(0, 1)]
    )

    if fault == "reboot":
        a.host.reboot()
        a.start().wait_until_ready()
    else:
        a.host.restart_docker()
    until(lambda: column(testbed, "restarts") == [1, 0, 1], timeout=90)
    testbed.settle("app")
    db, _, web = column(testbed, "started_at")
    assert web - db >= 3
    assert [job["state"] for job in testbed.client.jobs()] == ["done"]
