"""What a person is told after the usual mistakes in setting a host up."""

import json
import shutil
import signal

import pytest

from tests.support.secure_testbed import PATIENCE
from tests.support.waiting import until

pytestmark = [pytest.mark.full, pytest.mark.timeout(600)]


def test_a_firewall_between_schedulers_is_named_and_an_interrupted_join_goes_on(secure_testbed):
    testbed = secure_testbed
    a = testbed.bootstrap("a")
    token, b = testbed.join_token("scheduler"), testbed.new_agent("b")
    ports = "-p", "tcp", "--dport", "4984:4986", "-j", "DROP"
    b.host.run("iptables", "-A", "OUTPUT", *ports)
    b.start("join", token)
    until(b.identity.host_file.exists, PATIENCE)
    b.stop(signal.SIGINT)
    assert "interrupted; repeat the command" in b.log()
    b.start("join", token)
    until(lambda: not b.is_running, PATIENCE)
    assert f"cannot reach ZooKeeper at {a.host.address}:4984" in b.log()
    assert "recover" not in b.log()

    b.host.run("iptables", "-D", "OUTPUT", *ports)
    b.host.run("iptables", "-A", "INPUT", "!", "-i", "lo", *ports)
    testbed.join(b.start("join", token))
    until(lambda: "ports 4984 to 4986 are open" in a.log(), PATIENCE)
    assert "down: b; check that the schedulers reach" in a.run("status").stdout
    b.host.run("iptables", "-F", "INPUT")
    testbed.wait_for_voters(1)


def test_bootstrap_on_a_lost_data_folder_refuses_to_create_a_second_cluster(secure_testbed):
    testbed = secure_testbed
    a = testbed.bootstrap("a", network="local")
    testbed.deploy({"name": "web", "image": "box:1"})
    earlier = testbed.client.status()["cluster"]
    a.stop()
    a.zookeeper.stop()
    shutil.rmtree(a.flags["data_dir"])
    until(lambda: "4984" not in a.host.run("ss", "-Hltn"))
    assert a.start("bootstrap").exit_status() == 1
    assert f"a has containers of cluster {earlier}" in a.log()
    assert "4984" not in a.host.run("ss", "-Hltn")

    a.flags["leave_cluster"] = earlier
    a.start("bootstrap").wait_until_ready()
    assert json.loads(a.run("status", "-o", "json").stdout)["cluster"] != earlier
