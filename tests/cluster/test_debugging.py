"""`exec`, `run` and `port-forward` between real hosts, on a secured cluster."""

import json
import subprocess
from contextlib import contextmanager

import httpx
import pytest

from tests.support.cluster import COMMAND
from tests.support.waiting import until

pytestmark = pytest.mark.full

SERVE = ["sh", "-c", "echo $SERVICED_SCHED_HOST > /www/host; exec httpd -f -p 8080 -h /www"]
WAIT = ("--", "sh", "-c", "echo up; exec sleep 777")


@contextmanager
def started(agent, *arguments):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with agent.host.spawn([*COMMAND, *arguments], env=agent.environment, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.mark.timeout(600)
def test_an_operator_reaches_an_instance_on_an_internal_network_of_another_host(secure_testbed):
    a = secure_testbed.bootstrap("a")
    [w] = secure_testbed.join_hosts("w")
    network = {"image": "box:1", "networks": {"back": {"internal": True}}}
    secure_testbed.deploy(
        network | {"name": "db", "host": "w", "command": SERVE, "volumes": ["data:/data"]},
        network | {"name": "tool", "host": "a", "launch": "manual", "depends_on": ["db"]},
    )

    a.run("exec", "db", "--", "tee", "/data/rows", input="one\ntwo\n")
    assert a.run("run", "tool", "--", "wget", "-qO-", "db:8080/host").stdout == "w\n"
    ran = a.run("run", "db", "--", "sh", "-c", "cat /data/rows; exit 3", status=3)
    assert (ran.stdout, ran.stderr) == ("one\ntwo\n", "")
    until(lambda: [len(each.host.docker.api.containers(all=True)) for each in (a, w)] == [0, 1])

    with started(
        a, "port-forward", "db", ":8080", "--address", a.host.address, "-ojson"
    ) as process:
        [row] = json.loads(b"".join(iter(process.stdout.readline, b"]\n")) + b"]")
        url = f"http://{row['address']}:{row['local_port']}/host"
        assert httpx.get(url, trust_env=False).text == "w\n"

    # A scheduler that dies ends the command, and the one-off container.
    [db] = w.host.docker.containers.list()
    with started(a, "exec", "db", *WAIT) as entered, started(a, "run", "db", *WAIT) as one_off:
        assert [each.stdout.readline() for each in (entered, one_off)] == [b"up\n"] * 2
        a.kill()
        assert [each.wait(60) for each in (entered, one_off)] == [3, 3]
    until(lambda: len(w.host.docker.api.containers()) == 1 and "777" not in str(db.top()))
    a.start().wait_until_ready()

    # So does a worker that stops in an orderly way.
    until(lambda: a.run("exec", "db", "--", "true", status=None).returncode == 0, 120)
    with started(a, "exec", "db", *WAIT) as entered:
        assert entered.stdout.readline() == b"up\n"
        w.stop()
        assert (entered.wait(60), b"host w broke" in entered.stderr.read()) == (3, True)
    until(lambda: "777" not in str(db.top()), 10)
