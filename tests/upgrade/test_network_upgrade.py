"""Containers that version 0.1.0 started join the cluster network without being restarted."""

import pytest

from tests.support.cluster_network import Inside, who
from tests.support.waiting import until

pytestmark = [pytest.mark.full, pytest.mark.timeout(600)]

APP = "shop"
# It exits unless its very first connection succeeds.
EAGER = {
    "name": "eager",
    "image": "box:1",
    "host": "a",
    "depends_on": ["cache"],
    "command": ["sh", "-c", "[ ! -e /armed ] || wget -qO- http://hidden:8000/ && exec sleep 999"],
}
SERVICES = [
    who("web", host="a"),
    who("cache", host="a"),
    who("db", host="b", ports=["8000:8000"]),
    who("api", host="b", ports=["18000:8000"]),
    who("hidden", host="b"),
    EAGER,
]


def test_no_container_is_restarted_and_no_name_is_lost(testbed, release):
    [a] = testbed.start("a", source=release)
    [b] = testbed.start("b", role="worker", source=release)
    testbed.client.apply({"app": APP, "services": SERVICES})
    testbed.settle(APP)
    stranger = Inside(testbed, testbed.deploy(who("stranger", host="b")), "stranger")
    web, hidden = Inside(testbed, APP, "web"), Inside(testbed, APP, "hidden")
    before = testbed.docker.containers()

    def has_its_names():
        assert web.ask("cache")[:1] == ["cache"]
        assert web.ask("db")[:1] == web.ask(f"db.{APP}.serviced.internal")[:1] == ["db"]
        assert web.ask(f"api.{APP}.serviced.internal", 18000)[:1] == ["api"]
        assert stranger.ask(f"db.{APP}.serviced.internal")[:1] == ["db"]
        return True

    until(has_its_names)
    assert web.ask("hidden") == []
    closed = "INPUT", "-p", "udp", "--dport", "4981", "-j", "DROP"
    b.host.run("iptables", "-w", "-A", *closed)
    a.host.run("iptables", "-w", "-A", *closed)
    for agent in b, a:
        agent.stop()
        agent.source = None
        agent.start().wait_until_ready()
        until(has_its_names)
    for host in a.host, b.host:
        until(lambda host=host: "peer" in host.run("wg"), what="the network to be set up")
    assert has_its_names()
    for host in a.host, b.host:
        host.run("iptables", "-w", "-D", *closed)

    # Each host finds out for itself that the tunnel works.
    [address] = until(lambda: hidden.resolve("0.web"))
    assert until(lambda: web.ask("hidden")) == ["hidden", "0", "b", "1", address]
    assert has_its_names()
    assert stranger.ask(web.resolve("0.hidden")[0]) == []
    assert testbed.docker.containers() == before

    testbed.deploy(who("new", host="a"), app=APP)
    new = Inside(testbed, APP, "new")
    for name in "web", "hidden":
        assert until(lambda name=name: new.ask(name))[::4] == [name, new.address]
    for old in web, hidden:
        assert until(lambda old=old: old.ask("new"), 10)[0] == "new"

    eager = Inside(testbed, APP, "eager")
    eager.run("touch /armed")
    testbed.docker.kill(eager.container)
    until(lambda: "hidden 0 b" in testbed.docker.output(eager.container))
    [row] = [row for row in testbed.client.instances() if row["service"] == "eager"]
    assert row["restarts"] <= 1
