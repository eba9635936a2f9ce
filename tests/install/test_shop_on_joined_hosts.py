"""The shop on three schedulers and a worker, while each host in turn loses power."""

from contextlib import suppress

import pytest

from serviced_sched.client import Unreachable
from tests.examples.shop import TIMEOUT, ShopOnThreeHosts
from tests.support.waiting import until

pytestmark = [pytest.mark.full, pytest.mark.timeout(1800)]


class ShopOnJoinedHosts(ShopOnThreeHosts):
    host_names = ("a", "b", "c", "w")

    def start(self):
        self.testbed.bootstrap("a")
        self.testbed.join_hosts("b", "c", token_role="scheduler")
        self.testbed.join_hosts("w")
        self.testbed.wait_for_voters(3)
        self.release(self.version)

    def _access(self):
        return self.testbed.entry.environment


def test_the_cluster_stays_writable_without_any_one_host(secure_testbed, tmp_path):
    testbed, shop = secure_testbed, ShopOnJoinedHosts(secure_testbed, tmp_path)
    rows = shop.order()

    def write(name, host):
        with suppress(Unreachable):
            return testbed.apply({"name": name, "image": "box:1", "host": host}, app=name)

    for number, agent in enumerate(testbed.agents):
        # The shop's own worker exits when it loses Redis.
        steady = [c for c in testbed.docker.running("shop") if c.service != "worker"]
        elsewhere = {c for c in steady if c.host != agent.name}
        agent.crash()

        # What is written also runs, so a leader and the other workers have carried on.
        other = testbed.agents[number - 1].name
        app = until(lambda: write(f"without-{agent.name}", other), TIMEOUT)  # noqa: B023
        testbed.settle(app, TIMEOUT)
        assert [c.host for c in testbed.docker.running(app)] == [other]
        assert elsewhere <= set(testbed.docker.running("shop"))

        agent.host.reboot()
        testbed.join(agent.start())
        testbed.wait_for_voters(3)
        until(lambda: len(testbed.docker.running("shop")) == 7, TIMEOUT, "every container")
        shop.wait_until_settled()
        assert shop.rows()[: len(rows)] == rows
        rows = shop.order()
