"""Traffic continues without the control plane, and a host repairs its network by itself."""

import os
import re
import shutil
import subprocess

import pytest

from serviced_sched.runtime.processes import command_lines
from tests.support.cluster import COMMAND
from tests.support.cluster_network import Inside, ask_host, capture, send_datagram, who
from tests.support.waiting import until

INGRESS = {"target": 8000, "published": 8080, "mode": "ingress"}
full = pytest.mark.full


def deploy_pair(cluster, **flags):
    """Deploys `web` on a, and `db` on b with an ingress port."""
    cluster.add_hosts("a", "b")
    a, b = cluster.join(cluster.launch("a", **flags), cluster.launch("b", role="worker", **flags))
    app = cluster.deploy(who("web", host="a"), who("db", host="b", ports=[INGRESS]))
    until(lambda: works(cluster, app))
    return a, b, app


def works(cluster, app):
    assert len(cluster.docker.running(app)) == 2
    web, db = Inside(cluster, app, "web"), Inside(cluster, app, "db")
    assert web.ask("db") == ["db", "0", "b", "1", web.address]
    assert db.ask("web")[:1] == ["web"]
    assert ask_host(cluster.hosts["a"], 8080)[:1] == ["db"]
    return True


def processes_on(host, word):
    listed = subprocess.check_output(["ip", "netns", "pids", host.node.namespace], text=True)
    own = set(map(int, listed.split()))
    return [p for p, words in command_lines() if p.pid in own and word in " ".join(words)]


def tunnels_of(host):
    return re.findall(r"sched-tun-\w+", host.run("ip", "-brief", "link"))


@pytest.mark.full
def test_traffic_names_and_repairs_go_on_without_agents_and_zookeeper(cluster):
    a, b, app = deploy_pair(cluster)
    cluster.zookeeper.stop()
    before = Inside(cluster, app, "db")
    address = before.address
    cluster.docker.kill(before.container)
    until(lambda: works(cluster, app), what="the restarted container to be reached")
    assert Inside(cluster, app, "db").address == address

    a.kill()
    b.kill()
    assert works(cluster, app)
    for host in a.host, b.host:
        host.run("nft", "flush", "ruleset")
        host.run("iptables", "-P", "FORWARD", "DROP")
    until(lambda: works(cluster, app), what="the firewall to be repaired")


@full
def test_a_service_stays_reachable_after_its_agent_is_lost(cluster):
    cluster.add_hosts("a", "b")
    _, b = cluster.join(cluster.launch("a"), cluster.launch("b", role="worker", session_timeout=4))
    db = who("db", host="b", ports=[INGRESS], on_disconnect="wait")
    app = cluster.deploy(who("web", host="a"), db, pools=[{"name": "default", "grace": "1s"}])
    until(lambda: works(cluster, app))
    b.kill()
    until(lambda: any(row["lost"] for row in cluster.client.hosts()))
    cluster.deploy(who("late", host="a"), app=app + "-other")  # the leader has published since
    assert works(cluster, app)


@full
@pytest.mark.timeout(400)
def test_a_reboot_and_a_restart_of_docker_are_repaired(cluster):
    a, b, app = deploy_pair(cluster)
    stable = Inside(cluster, app, "web").resolve("db")
    b.host.restart_docker()
    until(lambda: works(cluster, app), what="Docker's restart to be repaired")
    for agent in b, a:
        agent.host.reboot()
        # The namespace survives this simulated reboot, but a real one would remove these.
        for tunnel in tunnels_of(agent.host):
            agent.host.run("ip", "link", "delete", tunnel)
        agent.host.run("nft", "delete", "table", "ip", "serviced-sched")
        agent.start().wait_until_ready()
        until(lambda: works(cluster, app), what=f"the reboot of {agent.name} to be repaired")
    assert Inside(cluster, app, "web").resolve("db") == stable


@full
def test_removed_rules_and_devices_are_restored_and_nothing_else_is_touched(cluster):
    [host] = cluster.add_hosts("a")
    host.run("nft", "add table ip mine; add chain ip mine kept; add rule ip mine kept accept")
    host.run("iptables", "-I", "DOCKER-USER", "-s", "192.0.2.1", "-j", "DROP")
    host.run("ip", "route", "add", "192.0.2.0/24", "via", cluster.hub.address)

    def others():
        rules = [line for line in host.run("iptables", "-S").splitlines() if "192.0.2.1" in line]
        return (
            host.run("nft", "list", "table", "ip", "mine"),
            rules,
            host.run("ip", "route", "show", "192.0.2.0/24"),
        )

    before = others()
    _, _, app = deploy_pair(cluster)
    [tunnel] = tunnels_of(host)
    for damage in (
        ["nft", "delete", "table", "ip", "serviced-sched"],
        ["nft", "flush", "table", "ip", "serviced-sched"],
        ["nft", "flush", "map", "ip", "serviced-sched", "services"],
        ["iptables", "-F", "FORWARD"],
        ["ip", "route", "flush", "dev", tunnel],
        ["ip", "link", "set", tunnel, "down"],
        ["ip", "link", "delete", tunnel],
    ):
        host.run(*damage)
        until(lambda: works(cluster, app), what=f"the repair of {damage}")
    # The second runs only without the kernel's WireGuard.
    for program in "network.daemon", "wireguard-go":
        for process in processes_on(host, program):
            process.kill()
            until(lambda process=process: not process.is_running())
        until(lambda: works(cluster, app), what=f"{program} to be started again")
    assert others() == before
    assert cluster.host_states()["a"] == "ready"


@full
def test_without_its_tunnel_a_host_sends_nothing_in_clear_text(cluster):
    a, _, app = deploy_pair(cluster)
    web, db = Inside(cluster, app, "web"), Inside(cluster, app, "db")
    address, [daemon] = db.address, processes_on(a.host, "network.daemon")
    [tunnel] = tunnels_of(a.host)
    daemon.suspend()
    a.host.run("ip", "link", "delete", tunnel)
    with capture(a.host) as frames:
        send_datagram(web, b"private", (address, 7000))
        send_datagram(web, b"public", (cluster.hub.address, 7000))
    daemon.resume()
    assert any(b"public" in frame for frame in frames)
    assert not any(b"private" in frame for frame in frames)


@full
def test_a_host_without_the_tools_is_degraded_unless_it_is_local(cluster):
    [host] = cluster.add_hosts("a")
    nft = os.path.realpath(shutil.which("nft"))
    host.run("mount", "--bind", "/dev/null", nft)
    [a] = cluster.start("a")
    [row] = cluster.client.hosts()
    assert row["state"] == "degraded"
    assert "apt-get install --no-install-recommends nftables" in str(row)
    assert "--network local" in str(row)
    app = cluster.apply(who("web"))
    until(lambda: "network down" in str(cluster.client.services(app=app)), what="the reason")
    assert not cluster.docker.containers(app)

    a.stop()
    a.flags["network"] = "local"
    a.start().wait_until_ready()
    cluster.settle(app)
    assert cluster.host_states() == {"a": "ready"}


@full
def test_an_overlapping_range_is_refused_and_changing_the_range_restarts_nothing(cluster):
    _, _, app = deploy_pair(cluster)
    before = cluster.docker.containers(app)
    [host] = cluster.add_hosts("c")
    host.run("ip", "route", "add", "10.192.0.0/16", "via", cluster.hub.address)
    cluster.start("c", role="worker")
    assert cluster.host_states()["c"] == "degraded"
    assert "overlaps this host's route to 10.192.0.0/16" in str(cluster.client.hosts())
    assert "sched-" not in host.run("ip", "route")

    refused = cluster.run("config", "set", "network-range", "10.192.0.0/12", status=None)
    assert refused.returncode
    assert "10.192.0.0/16" in refused.stderr
    cluster.run("config", "set", "network-range", "10.64.0.0/16")
    until(lambda: cluster.host_states()["c"] == "ready")
    other = cluster.deploy(who("one", host="c"), who("two", host="a"))
    one = Inside(cluster, other, "one")
    assert one.address.startswith("10.64.")
    assert until(lambda: one.ask("two"))[0] == "two"
    assert works(cluster, app)
    assert cluster.docker.containers(app) == before


@full
def test_a_host_cannot_turn_local_while_containers_use_the_network(cluster):
    _, b, app = deploy_pair(cluster)
    b.stop()
    b.flags["network"] = "local"
    assert b.start().exit_status() == 2
    assert "run `drain b`" in b.log()
    assert works(cluster, app)

    del b.flags["network"]
    b.start().wait_until_ready()
    cluster.run("remove", "--app", app, "db", "--wait")
    until(lambda: "sched-0" not in b.host.run("ip", "link"))
    b.stop()
    b.flags["network"] = "local"
    b.start().wait_until_ready()
    assert "sched" not in b.host.run("sh", "-c", "ip link; iptables -S; nft list tables")
    until(lambda: not processes_on(b.host, "network.daemon"))


@full
def test_a_renamed_host_is_told_how_to_stop_its_former_daemon(cluster):
    [old] = cluster.start("old")
    old.stop()
    folder = old.flags["data_dir"]
    [new] = cluster.start("new", on="old", data_dir=folder)
    assert "`network remove --name old`" in str(cluster.client.hosts())
    new.host.run(*COMMAND, "network", "remove", "--name", "old", "--data-dir", folder)
    until(lambda: cluster.host_states()["new"] == "ready")
