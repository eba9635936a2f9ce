"""`bootstrap`, `join` and `leave` with their units, under a real systemd."""

import json
import re
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from serviced_sched.cli.launch.flags import INSTALLED_CONFIG
from serviced_sched.cli.setup.units import AGENT, STATE_FOLDER, ZOOKEEPER
from tests.support.box_images import box_images
from tests.support.local import IDLE
from tests.support.systemd_host import SystemdHost
from tests.support.testbed import HubZooKeeper, open_network
from tests.support.waiting import until
from tests.support.zookeeper import require_zookeeper

pytestmark = [pytest.mark.full, pytest.mark.timeout(900)]

WAIT = ("--wait", "--timeout", "120")
PROCESSES = ("--runtime", "process")


@pytest.fixture
def boot(tmp_path):
    require_zookeeper()
    with open_network() as network, ExitStack() as stack:
        gateway = network.add("gateway")

        def boot(name, *, with_docker=False):
            host = SystemdHost(name, network.add(name), tmp_path / name, with_docker and gateway)
            stack.callback(host.close)
            host.power_on()
            stack.callback(lambda: print(f"---- {name}\n{host.journal()}"))
            if with_docker:
                host.engine.load(box_images())
            return host

        boot.gateway = gateway
        yield boot


def report(host, *arguments):
    return json.loads(host.sched(*arguments, "-o", "json").stdout)


def main_processes(host):
    return {unit: int(host.state(unit, "MainPID")) for unit in (AGENT, ZOOKEEPER)}


def wait_for_ready_hosts(host, *names):
    def are_ready():
        assert {row["name"]: row["state"] for row in report(host, "hosts")} == dict.fromkeys(
            names, "ready"
        )
        return True

    until(are_ready, 120)


def files_of(host):
    folders = "etc", "var/lib", "root/.config", "root/.local"
    return {path for folder in folders for path in host.path(folder).rglob("*")}


def test_a_cluster_from_bootstrap_to_leave(boot):
    a, b, c, w = boot("a", with_docker=True), boot("b"), boot("c"), boot("w", with_docker=True)
    both = "--runtime", "docker,process"
    printed = a.sched("bootstrap", "--advertise", a.address, "--label", "zone=1", *both).stdout
    [command] = re.findall(r"^  serviced-sched (join \S+)$", printed, re.MULTILINE)
    assert w.sched(*command.split()).stdout == "w is ready, as a worker\n"
    token = a.sched("join-token", "--role", "scheduler").stdout
    for host in b, c:
        host.sched("join", "-", *PROCESSES, input=token)
    assert {row["name"]: row["state"] for row in report(c, "hosts")} == dict.fromkeys(
        "abcw", "ready"
    )
    assert w.state(ZOOKEEPER, "LoadState") == "not-found"
    box = {"image": "box:1", "stop_grace_period": 0}
    services = [
        {"name": "plain", "host": "a"} | IDLE,
        {"name": "near", "host": "a"} | box,
        {"name": "far", "host": "w", "volumes": ["rows:/data"]} | box,
    ]
    a.path("/root/app.json").write_text(json.dumps({"app": "app", "services": services}))
    a.sched("apply", "/root/app.json", *WAIT)

    def instances():
        return [(r["service"], r["container"], r["restarts"], r["ready"]) for r in report(a, "ps")]

    def page_from_other_host():
        [near] = a.engine.docker.containers.list()
        return near.exec_run(["timeout", "5", "wget", "-qO-", "far:8080"]).exit_code == 0

    until(page_from_other_host)

    # Repeating a command restarts nothing.
    running, before = instances(), {host: main_processes(host) for host in (a, b, w)}
    a.sched("bootstrap")
    b.sched("join", token.strip())
    w.sched(*command.split())
    assert {host: main_processes(host) for host in (a, b, w)} == before

    # A new setting restarts the agent alone, and the others stay.
    a.sched("bootstrap", "--cores", "3")
    assert main_processes(a)[AGENT] != before[a][AGENT]
    [row] = [row for row in report(a, "hosts") if row["name"] == "a"]
    assert row["labels"] == {"zone": "1"}
    assert "cores: '3'" in a.path(INSTALLED_CONFIG).read_text()
    for host in a, w:
        host.run("systemctl", "stop", AGENT)
    assert page_from_other_host()
    for host in a, w:
        host.run("systemctl", "start", AGENT)
    until(lambda: instances() == running)
    assert main_processes(a)[ZOOKEEPER] == before[a][ZOOKEEPER]

    # systemd starts each program again after a crash, and both after a power cut.
    for unit, process_id in main_processes(b).items():
        b.run("kill", "-KILL", process_id)
        until(lambda: main_processes(b)[unit] not in (0, process_id))  # noqa: B023
    for host in b, c:
        host.power_off()
        host.power_on()
    until(lambda: c.sched("scale", "app.plain", "2", status=None).returncode == 0, 120)
    wait_for_ready_hosts(c, *"abcw")

    assert "drain w" in w.sched("leave", status=1).stderr
    assert "remove-host c" in c.sched("leave", status=1).stderr
    assert (w.state(AGENT), c.state(AGENT), c.state(ZOOKEEPER)) == ("active",) * 3
    assert "app.rows" in w.sched("leave", "--force").stderr
    assert w.engine.docker.containers.list(all=True) == []
    assert len(w.engine.docker.volumes.list()) == 1
    assert "sched" not in w.run("sh", "-c", "ip -brief link; nft list tables").stdout
    a.sched("remove-host", "w", "--force")
    a.sched("drain", "c", *WAIT)
    a.sched("remove-host", "c")
    c.sched("leave")
    for host in c, w:
        assert {host.state(unit, "LoadState") for unit in (AGENT, ZOOKEEPER)} == {"not-found"}
        assert not re.search("java|python|wireguard", host.run("ps", "-e").stdout)
        assert not [p for p in host.path(STATE_FOLDER).rglob("*") if p.suffix == ".pem"]
        assert "nothing was changed" in host.sched("leave").stdout

    # The removal has started a rotation, which restarts the one voter that is left.
    until(lambda: "CA for" in (s := a.sched("ca", status=None).stdout) and "rotating" not in s, 180)
    c.sched("join", a.sched("join-token").stdout.strip(), *PROCESSES)
    assert [row["state"] for row in report(a, "hosts") if row["name"] == "c"] == ["ready"]
    assert not [host.name for host in (a, b, c, w) if "Traceback" in host.journal()]


def test_a_host_that_lacks_programs_is_not_changed(boot):
    a = boot("a")
    before = files_of(a)
    hide = "mount -t tmpfs none /usr/share/java && mount --bind /dev/null /usr/sbin/nft"
    hide += " && mount -t tmpfs none /etc/alternatives && mount --bind /dev/null /usr/sbin/dockerd"
    command = f'{hide} && exec "$0" -m serviced_sched bootstrap'
    errors = a.run("unshare", "--mount", "sh", "-c", command, sys.executable, status=2).stderr
    assert errors.splitlines()[-1].split() == [
        *("apt-get", "update", "&&", "apt-get", "install", "-y", "--no-install-recommends"),
        *("default-jre-headless", "libzookeeper-java", "libslf4j-java", "libnetty-java"),
        *("docker.io", "nftables", "iptables"),
    ]
    assert files_of(a) == before


@pytest.mark.parametrize(
    "written", ["a.identity/secret-key", "a.zookeeper/run.lock", "a.identity/enrolment.json"]
)
def test_an_interrupted_bootstrap_is_finished_by_the_next(boot, written):
    a = boot("a")
    script = 'echo $$; exec "$0" -m serviced_sched bootstrap --runtime process'
    with a.spawn("sh", "-c", script, sys.executable) as first:
        process_id = first.stdout.readline().strip()
        until(a.path(STATE_FOLDER / written).exists, 120)
        a.run("kill", "-KILL", process_id)
        assert "is ready" not in first.stdout.read()
    key = a.path(STATE_FOLDER / "a.identity/secret-key").read_text()

    a.sched("bootstrap", *PROCESSES)

    assert [row["state"] for row in report(a, "hosts")] == ["ready"]
    assert a.path(STATE_FOLDER / "a.identity/secret-key").read_text() == key


def test_bootstrap_says_so_if_the_host_is_degraded(boot):
    a = boot("a", with_docker=True)
    a.run("mount", "--bind", "/usr/bin/false", "/usr/sbin/nft")
    assert "warning: a is degraded" in a.sched("bootstrap").stderr


def test_only_a_scheduler_keeps_a_secret_from_the_environment(boot):
    a, w, variable = boot("a"), boot("w"), {"SERVICED_SCHED_TOKEN": "the-shared-token"}
    token = a.sched("bootstrap", *PROCESSES, environment=variable).stdout.partition(" join ")[2]
    w.sched("join", token.split()[0], *PROCESSES, environment=variable)

    def holders(host):
        files = [path for path in files_of(host) if path.is_file()]
        return [
            path.stat().st_mode & 0o777
            for path in files
            if b"the-shared-token" in path.read_bytes()
        ]

    assert (holders(a), holders(w)) == ([0o600], [])
    assert "ready" in w.sched("hosts", environment=variable).stdout


def test_the_user_behind_sudo_needs_no_option(boot):
    a = boot("a")
    a.sched("bootstrap", *PROCESSES, environment={"SUDO_UID": 1000})
    file = a.path("/home/ada/.config/serviced-sched/contexts.json")
    assert (file.stat().st_uid, file.stat().st_mode & 0o777) == (1000, 0o600)
    a.path(STATE_FOLDER).rename(hidden := a.path("/var/lib/hidden"))  # which that user cannot read
    assert "ready" in a.sched("hosts", environment={"HOME": "/home/ada"}).stdout
    hidden.rename(a.path(STATE_FOLDER))

    assert "ends the cluster" in a.sched("leave", status=1).stderr
    a.sched("leave", "--force", environment={"SUDO_UID": 1000})
    assert "host-a" not in file.read_text()
    [kept] = a.path(STATE_FOLDER).glob("a.left-*")
    assert (kept / "a.identity/secret-key").exists()
    assert list(kept.glob("a.zookeeper/data/version-2/log.*"))


def test_hosts_that_were_set_up_by_hand_move_to_identities(boot, tmp_path, request):
    zookeeper = HubZooKeeper(tmp_path / "zookeeper", boot.gateway)
    request.addfinalizer(zookeeper.stop)
    zookeeper.start()
    a, w = boot("a"), boot("w")
    shipped = Path(__file__).parents[2] / "deploy" / "systemd"
    unit = (shipped / AGENT).read_text()
    unit = unit.replace(
        "/opt/serviced-sched/bin/serviced-sched", f"{sys.executable} -m serviced_sched"
    )
    unit = unit.replace("[Service]", f"[Service]\nEnvironment=PYTHONPATH={shipped.parents[1]}")
    for host, role in (a, "[scheduler, worker]"), (w, "worker"):
        text = (
            shipped / "agent.yaml"
        ).read_text() + f"role: {role}\nruntime: process\ninsecure: true\n"
        text = text.replace("\nzookeeper:\n", f"\nzookeeper: {zookeeper.address}\n")
        text = text.replace("\nlisten:\n", f"\nlisten: {host.address}:4980\n")
        host.path(INSTALLED_CONFIG).parent.mkdir()
        host.path(INSTALLED_CONFIG).write_text(text, "utf-8-sig", newline="\r\n")
        host.path(INSTALLED_CONFIG).with_name("token").write_text("the-token")
        host.path(f"/etc/systemd/system/{AGENT}").write_text(unit)
        host.run("systemctl", "enable", "--now", AGENT)
    access = {"SERVICED_SCHED_SERVER": a.address, "SERVICED_SCHED_TOKEN": "the-token"}
    until(lambda: a.sched("hosts", environment=access, status=None).stdout.count("ready") == 2)
    service = {"name": "idle", "instances": 2, "strategy": "require-separate"} | IDLE
    a.path("/root/app.json").write_text(json.dumps({"services": [service]}))
    a.sched("apply", "/root/app.json", *WAIT, environment=access)
    before = [host.run("ps", "-o", "pid=", "-C", "sleep").stdout for host in (a, w)]

    assert "leave out --name" in a.sched("bootstrap", "--name", "other", status=2).stderr
    a.sched("bootstrap")
    w.sched("join", a.sched("join-token", "--host", "w").stdout)

    assert [row["name"] for row in report(a, "ca", "status")["hosts"]] == ["a", "w"]
    until(lambda: [row["ready"] for row in report(a, "ps")] == [True, True])
    assert [host.run("ps", "-o", "pid=", "-C", "sleep").stdout for host in (a, w)] == before
    assert a.state(ZOOKEEPER, "LoadState") == "not-found"
    assert "# Every member of the ensemble" in a.path(INSTALLED_CONFIG).read_text()
    assert a.path(f"/etc/systemd/system/{AGENT}.old").read_text() == unit
