"""Real containers on separate Docker daemons, under a load generator."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import pytest

from tests.support.traffic import reversals, steps_in
from tests.support.waiting import until

# Each request takes 40 ms of CPU, on a machine of any speed.
WORK = """#!/bin/sh
while read -r stat < /proc/$$/stat; set -- $stat; [ $((${14} + ${15})) -lt 4 ]; do :; done
printf 'Content-Type: text/plain\\r\\n\\r\\n%s' "$HOSTNAME"
"""
WEB = {
    "name": "web",
    "image": "box:1",
    "configs": [{"target": "/www/cgi-bin/work", "content": WORK, "mode": "0755"}],
    "ports": [{"target": 8080, "published": 8080, "mode": "ingress"}],
    "cpu": 0.1,
    "max_instances": 8,
    "autoscale": {"cpu": "70%", "down_after": "20s"},
    "stop_grace_period": 0,
}
REQUESTS_A_SECOND = (
    4  # They take about 0.17 cores, which is the target of two and a half instances.
)


@contextmanager
def load_on(url):
    """Sends requests at a fixed rate, each on a new connection. Yields who has answered them."""
    answers, ended = [], threading.Event()
    client = httpx.Client(trust_env=False, headers={"Connection": "close"}, timeout=30)

    def generate():
        while not ended.wait(1 / REQUESTS_A_SECOND):
            pool.submit(lambda: answers.append(client.get(url).raise_for_status().text))

    with client, ThreadPoolExecutor(16) as pool:
        generator = pool.submit(generate)
        try:
            yield answers
        finally:
            ended.set()
            generator.result()


@pytest.mark.full
@pytest.mark.timeout(600)
def test_containers_scale_up_under_load_and_down_again_without_oscillating(secure_testbed):
    """With `-s`, it prints the times that docs/scaling.md gives."""
    testbed = secure_testbed
    a = testbed.bootstrap("a")
    testbed.join_hosts("b")
    app = testbed.deploy(WEB)

    def events():
        return [each for each in testbed.client.events()["events"] if each["kind"] == "autoscale"]

    until(lambda: testbed.client.services()[0]["autoscale"]["state"] == "steady")
    began = time.time()
    with load_on(f"http://{a.host.address}:8080/cgi-bin/work") as answers:
        until(lambda: len(set(answers)) > 1, 90, "an answer from a new instance")
        decided, answered = events()[0]["time"] - began, time.time() - began
        print(f"decided after {decided:.1f} s; a new instance answered after {answered:.1f} s")
        # The load stays for longer than a warm-up and `down_after`, in which the count could turn.
        until(lambda: len(answers) > (answered + 40) * REQUESTS_A_SECOND, 120, "the load to pass")
        assert len(testbed.docker.running(app)) in (3, 4)
        assert {each.host for each in testbed.docker.running(app)} == {"a", "b"}
        testbed.apply(WEB | {"instances": 1}, app=app)
        assert testbed.client.services()[0]["instances"] in (3, 4)
    until(lambda: testbed.client.services()[0]["instances"] == 1, 120, "the steps down")
    until(lambda: len(testbed.docker.running(app)) == 1)

    print(*(f"{each['time'] - began:5.1f} {each['message']}" for each in events()), sep="\n")
    assert reversals(steps_in(each["message"] for each in events())) == 1
    assert not [agent.name for agent in testbed.agents if "Traceback" in agent.log()]
    assert "autoscaled from 1 to 8" in testbed.run("services").stdout
    assert "ago, from 2 to 1: the load has been low" in testbed.run("explain", "web").stdout
