"""Batch and cron on a secured cluster of separate daemons, through a joined worker's API."""

import json
from contextlib import suppress

import pytest

from serviced_sched.client import Unreachable
from tests.support.waiting import until

pytestmark = [pytest.mark.full, pytest.mark.timeout(900)]

COMPOSE = """
name: etl
services:
  db:
    image: box:1
    volumes: ["data:/www"]
  load:
    image: box:volume
    # Task 3 fails once. Every task needs its run's name, its app's network and db's volume.
    command:
      - sh
      - -c
      - |
        i=$$SERVICED_SCHED_INDEX
        if [ $$i = 3 ] && mkdir /out/failed 2> /dev/null; then echo "no luck"; exit 7; fi
        until ping -c 1 tasks.load.run-1 > /dev/null 2>&1; do sleep 1; done
        echo $$i >> /out/done && wget -q -O - http://db:8080/done > /dev/null && echo "task $$i"
    volumes: ["data:/out"]
    depends_on: [db]
    deploy: {mode: replicated-job, replicas: 8, max_concurrent: 3}
  dump:
    image: box:1
    profiles: [tools]
    restart: "no"
    command: sh -c 'echo $$SERVICED_SCHED_RUN >> /dumps/runs; cat /dumps/runs; sleep 5'
    volumes: ["dumps:/dumps"]
    x-serviced-sched: {schedule: "* * * * *", host: w}
volumes: {data: {}, dumps: {}}
"""
POLITE = """
app: etl
services:
  - name: polite
    image: box:1
    host: w
    command: [sh, -c, "trap 'exit 0' TERM; echo up; until test -e /end; do sleep 0.2; done"]
    batch: {retries: 1}
"""


def test_a_batch_and_a_schedule_go_on_through_a_retry_and_a_killed_leader(secure_testbed, tmp_path):
    testbed = secure_testbed
    testbed.bootstrap("a")
    testbed.join_hosts("b", "c", token_role="scheduler", role="scheduler")
    [worker] = testbed.join_hosts("w")
    testbed.wait_for_voters(3)
    token = testbed.client.create_token("etl", "operator", apps=["etl"])["token"]

    def run(*words, **options):
        return worker.run(*words, environment={"SERVICED_SCHED_TOKEN": token}, **options).stdout

    (tmp_path / "compose.yaml").write_text(COMPOSE)
    run("apply", tmp_path / "compose.yaml", "--wait", "--timeout", "5m")
    load = json.loads(run("runs", "show", "load", "-o", "json"))
    assert (load["state"], load["succeeded"], load["retries"]) == ("succeeded", 8, 1)
    [db] = testbed.docker.running("etl", "db")
    assert sorted(testbed.docker.execute(db, "cat /www/done").split()) == list("01234567")
    assert run("runs", "logs", "load/3").splitlines() == [
        "etl.load.run-1/3 | no luck",
        "etl.load.run-1/3 | task 3",
    ]
    until(lambda: not testbed.docker.containers("etl", "load.run-1"), what="the tasks' removal")
    volumes = [v for host in ("a", "w") for v in testbed.hosts[host].docker.volumes.list()]
    assert all(volume.name.startswith("serviced-sched") for volume in volumes)

    def dumps(state):
        with suppress(Unreachable):
            return testbed.client.runs("dump", state=[state])
        return []

    [under_way] = until(lambda: dumps("running"), 120, "a scheduled run")
    testbed.leader().kill()
    last = under_way["number"] + 1
    until(lambda: any(row["number"] == last for row in dumps("succeeded")), 240, "the next run")
    times = [row["scheduled_for"] for row in testbed.client.runs("dump")]
    assert len(set(times)) == len(times)
    assert run("runs", "logs", f"dump.run-{last}").split() == [str(n + 1) for n in range(last)]

    # A task that Docker's shutdown ends with 0 has failed. One that finishes while its agent is
    # away has succeeded, even if Docker has dropped the event of its exit.
    def is_up(attempts):
        return run("runs", "logs", "polite", status=None).count("up") == attempts

    host = testbed.hosts["w"]
    (tmp_path / "polite.yaml").write_text(POLITE)
    run("apply", tmp_path / "polite.yaml")
    until(lambda: is_up(1), 60, "the task")
    host.restart_docker()
    until(lambda: is_up(2), 60, "its retry")
    [task] = testbed.docker.running("etl", "polite.run-1")
    worker.kill()
    testbed.docker.execute(task, "touch /end")
    until(lambda: not testbed.docker.running("etl", "polite.run-1"), what="the task's end")
    for _ in range(256):
        host.docker.api.tag("box:1", "noise")
    worker.start().wait_until_ready()
    until(lambda: testbed.client.get_run("etl.polite.run-1")["ended"], 60, "the run's end")
    attempts = testbed.client.get_run("etl.polite.run-1")["attempts"]
    assert [row["state"] for row in attempts] == ["failed", "succeeded"]
