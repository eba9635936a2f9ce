"""`recommend` on a secured cluster of separate Docker daemons, with a load that is known."""

import json
import subprocess

import pytest

from tests.support.waiting import until

M = 1024**2
# The limit holds the loop at a tenth of a core, and `dd` keeps its buffer since nothing reads it.
COMPOSE = """\
name: shop
services:
  load:
    image: box:1
    command: [sh, -c, "dd if=/dev/zero bs=64M count=1 | while :; do :; done"]
    stop_grace_period: 0s
    deploy:
      replicas: 2
      resources:
        limits: {cpus: "0.1"}
        reservations:
          memory: 3G  # a guess
  hog:
    image: box:1
    command: [dd, if=/dev/zero, of=/dev/null, bs=64M]
    mem_limit: 32M
    restart: "no"
"""


@pytest.mark.timeout(600)
def test_measured_use_survives_the_leader_and_becomes_a_patch(secure_testbed, tmp_path):
    testbed = secure_testbed
    leader = testbed.bootstrap("a", memory="4G")
    testbed.join_hosts("w", memory="4G")
    (file := tmp_path / "compose.yaml").write_text(COMPOSE)
    testbed.run("apply", file)

    def proposals():
        return {row["service"]: row for row in testbed.client.recommend()}

    def is_measured():
        rows = proposals()
        return rows["hog"]["oom_kills"] and (rows["load"]["peak"]["memory"] or 0) > 64 * M

    until(is_measured, 120)
    leader.kill()
    testbed.join(leader.start())
    hog, load = json.loads(testbed.run("recommend", "-o", "json").stdout)
    assert (hog["oom_kills"], hog["memory"], hog["needed"]["memory"]) == (1, 32 * M, 40 * M)
    assert load["provisional"]
    assert 64 * M < load["memory"] < 110 * M
    assert 0.02 < load["cpu"] <= 0.1
    assert testbed.client.recommended_hosts(min_history=0)["freed"] == 1

    patch = testbed.run("recommend", "--patch", ".", "--min-history", 0, cwd=tmp_path)
    assert "shop.hog" in patch.stderr
    subprocess.run(["git", "apply"], input=patch.stdout, text=True, cwd=tmp_path, check=True)
    assert "M  # a guess" in file.read_text()
    running = {row["id"] for row in testbed.client.instances("load")}
    testbed.run("apply", file)
    assert 64 * M < proposals()["load"]["reserved"]["memory"] < 110 * M
    assert {row["id"] for row in testbed.client.instances("load")} == running
    assert not [agent.name for agent in testbed.agents if "Traceback" in agent.log()]
