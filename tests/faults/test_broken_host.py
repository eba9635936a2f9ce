"""Hosts a and b are half full. Host c is empty, so every strategy but `pack` prefers it."""

from collections import Counter

import pytest

from tests.faults.rig import eventually

pytestmark = [pytest.mark.full, pytest.mark.timeout(900)]


@pytest.fixture(autouse=True)
def hosts(rig):
    rig.start_hosts("ab", "c")
    rig.set_grace("1h")
    history = rig.new_app()
    rig.apply(*(rig.service(f"on-{h}", host=h, memory="4G") for h in "ab"), app=history.app)
    eventually(lambda: len(history.running()) == 2, "the first two services to run")


def avoided(rig):
    hosts = rig.ask(lambda client: client.hosts())
    return {host["name"] for host in hosts if host["state"] == "avoided"}


def deploy_three(rig):
    history = rig.new_app()
    rig.apply(rig.service("web", instances=3, memory="1G"), app=history.app)
    eventually(lambda: len(history.running()) == 3, "three to run")
    return history


def test_a_host_on_which_every_start_fails_is_avoided_and_tried_again_later(rig):
    with rig.agent("c").docker.failing_starts():
        history = deploy_three(rig)
        assert eventually(lambda: avoided(rig), "a host to be avoided") == {"c"}
    rescued = history.runs()
    assert {run.host for run in rescued} <= {"a", "b"}

    eventually(lambda: not avoided(rig), "c to be given another chance")

    assert {run.host for run in deploy_three(rig).runs()} == {"c"}
    assert history.runs() == rescued


def test_an_image_that_fails_everywhere_gets_no_host_blamed(rig):
    history = rig.new_app()
    rig.apply(rig.service("bad", instances=3, command=["false"]), app=history.app)

    def assert_none_avoided():
        if blamed := avoided(rig):
            pytest.fail(f"{blamed} blamed")  # an AssertionError would only mean "not yet"

    def has_failed_everywhere():
        assert_none_avoided()
        tries = Counter(run.host for run in history.recorded())
        return all(tries[host] >= 3 for host in "abc")

    eventually(has_failed_everywhere, "it to be tried on every host")

    assert {run.host for run in deploy_three(rig).runs()} == {"c"}
    assert_none_avoided()
