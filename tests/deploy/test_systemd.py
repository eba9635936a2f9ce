"""The shipped unit and config file, relocate into a temporary folder. No systemd is started."""

import configparser
import json
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest
import yaml

from serviced_sched.cli.launch.config import (
    SettingSources,
    open_listener,
    read_agent_config,
    read_ensemble,
    read_logging,
)
from serviced_sched.cli.launch.flags import DEFAULT_ROOT, INSTALLED_CONFIG, SETTING_NAMES
from serviced_sched.client import Client
from tests.support.certificates import CertificateAuthority
from tests.support.cluster import Cluster
from tests.support.docker_view import DockerView
from tests.support.local import IDLE, Machine
from tests.support.programs import free_port, missing
from tests.support.waiting import until

SHIPPED = Path(__file__).parents[2] / "deploy" / "systemd"
UNIT, CONFIG = (
    (SHIPPED / "serviced-sched.service").read_text(),
    (SHIPPED / "agent.yaml").read_text(),
)
KEY = "0123456789abcdef" * 4
ALL_ENABLED = re.sub(r"^#(?=[a-z])", "", CONFIG, flags=re.MULTILINE)


def section(name, unit=UNIT):
    parser = configparser.ConfigParser(interpolation=None)
    parser.optionxform = str
    parser.read_string(unit)
    return dict(parser[name])


class Installation:
    def __init__(self, folder):
        self.folder = folder
        self.unit = folder / "serviced-sched.service"
        self.unit.write_text(self.relocate(UNIT))
        self.config = Path(self.relocate(str(INSTALLED_CONFIG)))
        self.config.parent.mkdir(parents=True)
        (folder / "opt").mkdir()
        (folder / "opt" / "serviced-sched").symlink_to(sys.prefix)
        for name in ("token", "metrics-token"):
            self.config.with_name(name).touch(0o600)
            self.config.with_name(name).write_text(f"the-{name}\n")
        self.config.with_name("secret-key").write_text(f"{KEY}\n")
        ca = CertificateAuthority(self.config.parent)
        ca.issue("tls", "a1.example.com")
        for user in ("scheduler", "worker"):
            self.config.with_name(f"{user}-password").write_text(f"{user}-{KEY}\n")
        self.exec_start = shlex.split(section("Service", self.unit.read_text())["ExecStart"])

    def relocate(self, text):
        return re.sub(r"/(opt|etc|var/lib)/serviced-sched", rf"{self.folder}\g<0>", text)

    def fill_in(self, text, **values):
        for key, value in values.items():
            text, found = re.subn(rf"^{key}:$", f"{key}: {value}", text, flags=re.MULTILINE)
            assert found == 1
        self.config.write_text(self.relocate(text))


@pytest.fixture
def installed(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("SERVICED_SCHED_")]:
        monkeypatch.delenv(name)
    return Installation(tmp_path)


def test_systemd_finds_no_fault_in_the_unit(installed):
    analyze = shutil.which("systemd-analyze") or missing("systemd", "apt-get install systemd")
    done = subprocess.run([analyze, "verify", installed.unit], capture_output=True, text=True)
    # A misspelt key is only a warning, and the machine's other units may cause warnings too.
    assert (done.returncode, re.findall(r".*serviced-sched.*", done.stderr)) == (0, [])


def test_the_unit_stops_only_the_agent_and_does_not_stop_with_docker():
    service = section("Service")
    assert (service["KillMode"], service["OOMPolicy"]) == ("process", "continue")
    assert not [key for key in service if key.startswith(("Private", "Protect", "Dynamic"))]
    assert not section("Unit").keys() & {"Requires", "Requisite", "BindsTo", "PartOf"}


def test_the_config_file_names_every_setting_and_the_units_folder():
    settings = yaml.safe_load(ALL_ENABLED)
    assert sorted(settings) == sorted(name.replace("_", "-") for name in SETTING_NAMES)
    assert settings["data-dir"] == f"/var/lib/{section('Service')['StateDirectory']}"


@pytest.mark.parametrize(
    ("text", "labels"),
    [(CONFIG, []), (ALL_ENABLED, ["zone", "disk"])],
    ids=["shipped", "all enabled"],
)
def test_the_config_file_loads_once_filled_in(installed, text, labels):
    installed.fill_in(text, zookeeper="zk1:2181,zk2:2181", listen="127.0.0.1:0")
    sources = SettingSources({}, installed.config)
    with open_listener(sources) as listener:
        settings = read_agent_config(sources, listener)
    assert (settings.token, list(settings.labels)) == ("the-token", labels)
    assert settings.secret_keys == ((KEY,) if text is ALL_ENABLED else ())
    assert read_ensemble(sources) == ("zk1:2181,zk2:2181", DEFAULT_ROOT)
    assert read_logging(sources) == ("info", "text")


def test_an_unfilled_config_ends_the_agent_with_the_status_that_is_not_restarted(installed):
    installed.fill_in(CONFIG, listen="127.0.0.1:0")
    done = subprocess.run(installed.exec_start, capture_output=True, text=True, timeout=60)
    assert str(done.returncode) == section("Service")["RestartPreventExitStatus"]
    assert "`zookeeper` in the config file" in done.stderr


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.mark.full
def test_a_restart_keeps_containers_and_processes(
    installed, zookeeper, docker_client, busybox_image
):
    with ExitStack() as stack:
        machine = stack.enter_context(Machine(installed.folder))  # ends the processes
        cluster = stack.enter_context(Cluster(installed.folder, zookeeper.address, docker_client))
        port = free_port()
        text = f"{CONFIG}root: {cluster.root}\nruntime: [docker, process]\n"
        installed.fill_in(text, zookeeper=zookeeper.address, listen=f"127.0.0.1:{port}")
        client = stack.enter_context(Client(f"127.0.0.1:{port}", "the-token"))
        # A unit gets almost no environment.
        env = {"PATH": os.defpath, "HOME": str(installed.folder)}
        env |= {name: value for name, value in os.environ.items() if name.startswith("DOCKER_")}

        def start():
            agent = stack.enter_context(subprocess.Popen(installed.exec_start, cwd="/", env=env))
            stack.callback(agent.kill)
            until(lambda: is_listening(port) or agent.poll() is not None)
            until(lambda: cluster.store.read(["leader/lock"]) and client.hosts())
            return agent

        def ready():
            rows = client.instances()
            assert [row["ready"] for row in rows] == [True] * len(rows)
            return [(row["service"], row["container"], row["restarts"]) for row in rows]

        agent = start()
        docker = DockerView(docker_client, [client.status()["cluster"]])
        services = [{"name": "box", "image": busybox_image}, {"name": "plain"} | IDLE]
        client.apply({"services": services})
        before, containers = until(ready), docker.running()
        processes = machine.await_sleepers(1)
        assert (len(containers), len(processes)) == (1, 1)

        agent.send_signal(signal.SIGTERM)  # to the main process alone, under KillMode=process
        assert agent.wait(int(section("Service")["TimeoutStopSec"])) == 0
        assert docker.running() == containers

        start()
        # Only the new agent can start this, so by then it has dealt with what it found.
        client.apply({"services": [{"name": "successor"} | IDLE]})
        assert until(ready)[:2] == before
        assert docker.containers() == containers
        assert processes[0].status() != psutil.STATUS_ZOMBIE

        doctor = [installed.exec_start[0], "doctor", "--config", installed.config, "-o", "json"]
        checks = json.loads(subprocess.check_output(doctor, env=env))["checks"]
        assert {c["check"] for c in checks if c["status"] != "ok"} == {
            "quorum",
            "leader",
            "acls",
            "certificates",
        }
