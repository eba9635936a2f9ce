"""Hosts are drained and updates rolled while a client counts the containers that answer it."""

import json
import subprocess

import pytest

from tests.support.availability import HEALTHCHECK, SERVER, answers, polled
from tests.support.waiting import until

INSTANCES = 4
MINIMUM = 3


class Shop:
    def __init__(self, cluster, service, folder, **agent_flags):
        self.cluster, self._service, self._file = cluster, service, folder / "web.json"
        cluster.start("a", "b", "c", **agent_flags)
        self.app = cluster.deploy(self._web("1"))

    def file(self, version, **policy):
        document = {"app": self.app, "services": [self._web(version, **policy)]}
        self._file.write_text(json.dumps(document))
        return self._file

    def hosts(self):
        return [each.host for each in self.cluster.docker.running(self.app)]

    def answers(self):
        return answers(self.cluster, self.app)

    def polled(self):
        return polled(self.cluster, self.app)

    def _web(self, version, **policy):
        return self._service(
            "web",
            SERVER,
            instances=INSTANCES,
            strategy="prefer-separate",
            ports=[8080],
            environment={"VERSION": version},
            healthcheck=HEALTHCHECK,
            min_available=MINIMUM,
            # Parallelism is unlimited, so that only min_available limits the update.
            update_config={"parallelism": 0, "monitor": 0} | policy,
        )


def test_min_available_holds_through_a_drain_and_an_update(cluster, service, tmp_path):
    shop = Shop(cluster, service, tmp_path)
    busiest = max("abc", key=shop.hosts().count)

    with shop.polled() as counts:
        cluster.run("drain", busiest, "--wait", "--timeout", 90)
        assert cluster.docker.running(shop.app, host=busiest) == []
        assert shop.answers() == ["1"] * INSTANCES
        assert min(counts) == INSTANCES  # a move starts the new instance first
        cluster.run("apply", shop.file("2"), "--wait", "--timeout", 90)
        assert shop.answers() == ["2"] * INSTANCES

    # The count is exactly the minimum, which shows that the client saw each instance go down.
    assert min(counts) == MINIMUM
    assert sorted(shop.hosts()) == sorted("abc".replace(busiest, "") * 2)


@pytest.mark.full
@pytest.mark.parametrize("operation", ["drain", "update"])
def test_min_available_holds_when_the_leader_is_killed_midway(
    cluster, service, tmp_path, operation
):
    # The schedulers are not workers, so every container can still be replaced after one is killed.
    schedulers = cluster.start("s1", "s2", role="scheduler", session_timeout=4)
    shop = Shop(cluster, service, tmp_path, role="worker")
    leader, busiest = cluster.leader(), max("abc", key=shop.hosts().count)
    (standby,) = set(schedulers) - {leader}
    words = ["drain", busiest] if operation == "drain" else ["apply", shop.file("2")]
    command = cluster.command_line(*words, "--wait", "--timeout", 120, via=standby)
    before = set(cluster.docker.running(shop.app))

    with shop.polled() as counts, subprocess.Popen(**command) as waiting:
        until(lambda: set(cluster.docker.running(shop.app)) - before, what="the first successor")
        leader.kill()
        assert [job["state"] for job in cluster.client.jobs()] == ["running"]
        assert waiting.wait(130) == 0

    assert cluster.leader() is standby
    assert min(counts) >= MINIMUM
    assert shop.answers() == ["1" if operation == "drain" else "2"] * INSTANCES
    assert (busiest in shop.hosts()) == (operation == "update")


@pytest.mark.full
def test_min_available_holds_through_an_automatic_rollback(cluster, service, tmp_path):
    shop = Shop(cluster, service, tmp_path)
    broken = shop.file("broken", failure_action="rollback")

    with shop.polled() as counts:
        result = cluster.run("apply", broken, "--wait", "--timeout", 90, status=1)

    assert "version 2 was rolled back: web/" in result.stderr.splitlines()[-1]
    assert min(counts) == MINIMUM
    assert shop.answers() == ["1"] * INSTANCES
