"""`stats` on a secured cluster of separate Docker daemons, with containers whose load is known."""

import json
import re
import signal

import pytest

from tests.support.waiting import until

M = 1024**2
# The limit holds the loop at a fifth of a core, and `dd` keeps its buffer since nothing reads it.
LOAD = {
    "name": "load",
    "image": "box:1",
    "instances": "per-host",
    "command": ["sh", "-c", "dd if=/dev/zero bs=64M count=1 | while :; do :; done"],
    "memory": "100M",
    "limits": {"cpu": 0.2, "memory": "200M"},
    "stop_grace_period": 0,
}
IN_A_POD = ["unshare", "--mount", "sh", "-ec", 'mount -t tmpfs none /sys/fs/cgroup; exec "$@"', "-"]


@pytest.mark.full
@pytest.mark.timeout(600)
def test_a_known_load_is_shown_with_and_without_cgroups_and_past_a_frozen_host(secure_testbed):
    testbed = secure_testbed
    testbed.bootstrap("a")
    [worker] = testbed.join_hosts("w")
    pod = testbed.new_agent("pod", token_role="worker")
    pod._spawn = lambda command, **options: pod.host.spawn([*IN_A_POD, *command], **options)
    testbed.join(pod.start("join", testbed.join_token()))
    testbed.deploy(LOAD)

    def loaded_hosts():
        rows = json.loads(testbed.run("stats", "-o", "json").stdout)
        known = (row for row in rows if row["cpu"] is not None)
        return {r["host"] for r in known if 0.18 < r["cpu"] < 0.22 and 64 < r["memory"] / M < 72}

    until(lambda: loaded_hosts() == {"a", "pod", "w"}, 120)
    table = testbed.run("stats", "--by", "service").stdout
    assert re.search(r"load +3 +0\.\d{3} +- +0\.6 +\d{3}[.\d]*M +300M +600M", table), table

    worker.process.send_signal(signal.SIGSTOP)
    until(lambda: loaded_hosts() == {"a", "pod"} and not testbed.client.stats(host="w")[0]["time"])
    table = testbed.run("stats", "--by", "host").stdout
    assert re.search(r"^w +1 +\? +- +\S+ +\? +100M +\S+ +\w+ w ", table, re.MULTILINE), table
    worker.process.send_signal(signal.SIGCONT)
    until(lambda: "w" in loaded_hosts(), 120)
    assert not [agent.name for agent in testbed.agents if "Traceback" in agent.log()]
