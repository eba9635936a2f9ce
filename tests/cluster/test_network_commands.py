"""`network serve` and `network remove`."""

import signal
import subprocess

import pytest

from serviced_sched.runtime.processes import command_lines
from tests.support.cluster import COMMAND, environment_in
from tests.support.cluster_network import Inside, who
from tests.support.waiting import until

pytestmark = pytest.mark.full


def network(agent, *words):
    folder = agent.flags["data_dir"]
    return agent.host.spawn(
        [*COMMAND, "network", *words, "--name", agent.name, "--data-dir", folder],
        env=environment_in(folder.parent),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def outcome(process):
    output = process.communicate(timeout=60)[0]
    return process.returncode, output


def own_daemons(agent):
    folder = str(agent.flags["data_dir"] / f"{agent.name}.network")
    return [process for process, words in command_lines() if folder in words]


def leftovers(host):
    listings = ("nft", "list", "tables"), ("iptables", "-S"), ("ip", "link")
    lines = [line for command in listings for line in host.run(*command).splitlines()]
    return [line for line in lines if "serviced-sched" in line or "sched-tun" in line]


def test_a_sidecar_runs_the_daemon_and_follows_the_agents_settings(cluster):
    [agent] = cluster.start("a", environment={"SERVICED_SCHED_NETWORK_SIDECAR": "true"})
    until(lambda: "network serve" in cluster.client.hosts()[0]["faults"].get("network", ""))
    assert own_daemons(agent) == []

    sidecar = network(agent, "serve")
    app = cluster.deploy(who("one"), who("two"))
    one = Inside(cluster, app, "one")
    agent.stop()
    assert until(lambda: one.ask("two"))[0] == "two"

    agent.flags["network_port"] = 5000
    agent.start().wait_until_ready()
    until(lambda: agent.host.run("wg", "show", "all", "listen-port").split()[1:] == ["5000"])
    assert until(lambda: one.ask("two"))[0] == "two"
    assert (sidecar.poll(), own_daemons(agent)) == (None, [])
    sidecar.send_signal(signal.SIGTERM)
    assert outcome(sidecar)[0] == 0


def test_remove_refuses_while_the_network_is_in_use_and_then_leaves_nothing(cluster):
    [agent] = cluster.start("a")
    cluster.deploy(who("one"))
    status, output = outcome(network(agent, "remove", "--force"))
    assert (status, "agent a runs" in output) == (2, True)

    agent.stop()
    status, output = outcome(network(agent, "remove"))
    assert (status, "one/0" in output, "--force" in output) == (2, True, True)
    agent.flags["network"] = "local"
    assert agent.start().exit_status() == 2
    assert "network remove --force" in agent.log()
    assert own_daemons(agent)
    assert leftovers(agent.host)

    for flags in ["--force"], []:
        assert outcome(network(agent, "remove", *flags))[0] == 0
        assert leftovers(agent.host) == []
    until(lambda: not own_daemons(agent))
    agent.start().wait_until_ready()
