import json
import os
import secrets
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest
from kazoo.client import KazooClient
from kazoo.exceptions import NoAuthError

from serviced_sched.security.tls import speaks_tls
from tests.packaging.zookeeper_image import zookeeper_image
from tests.support.containers import remove_cluster
from tests.support.docker_view import DockerView, page_at
from tests.support.image import ROOT
from tests.support.programs import free_port, missing, program
from tests.support.waiting import until

FOLDER = ROOT / "deploy" / "compose"
AGENTS = ["trial-1", "trial-2", "trial-3"]
SECRETS = (
    *("SERVICED_SCHED_TOKEN", "SERVICED_SCHED_SECRET_KEY"),
    *("TRIAL_SCHEDULER_PASSWORD", "TRIAL_WORKER_PASSWORD"),
)
REQUIRED = {name: secrets.token_hex(32) for name in SECRETS} | {"DOCKER_GID": "999"}


class Trial:
    """The Compose file as a project of its own, whatever .env lies beside it."""

    def __init__(self, settings):
        self.project = f"test-{secrets.token_hex(4)}"
        self.settings = settings
        self.clusters = set()  # whose containers are to be removed after it
        self._command = [program("docker-compose"), "-p", self.project, "--env-file", os.devnull]
        ours = ("SERVICED_SCHED_", "TRIAL_", "COMPOSE_", "DOCKER_GID")
        self._env = {k: v for k, v in os.environ.items() if not k.startswith(ours)}
        self._env |= {name: str(value) for name, value in settings.items()}

    def compose(self, *arguments, stdin="", succeeds=True):
        done = subprocess.run(
            [*self._command, *arguments],
            cwd=FOLDER,
            env=self._env,
            input=stdin,
            capture_output=True,
            text=True,
        )
        assert (done.returncode == 0) == succeeds, done.stdout + done.stderr
        return done

    def run(self, agent, *arguments, stdin=""):
        return self.compose("exec", "-T", agent, "serviced-sched", *arguments, stdin=stdin).stdout

    def report(self, agent, *arguments):
        return json.loads(self.run(agent, *arguments, "-o", "json"))


@pytest.fixture
def trial(docker_client, product_image):
    socket = Path(os.environ.get("DOCKER_HOST", "/var/run/docker.sock").removeprefix("unix://"))
    if not socket.is_socket():
        missing("A local Docker socket", "unset DOCKER_HOST")
    with zookeeper_image(docker_client) as zookeeper, ExitStack() as cleanup:
        ports = ("PORT_1", "PORT_2", "PORT_3", "ZOOKEEPER_PORT")
        settings = REQUIRED | {f"TRIAL_{name}": free_port() for name in ports}
        settings |= {
            "DOCKER_GID": socket.stat().st_gid,
            "TRIAL_DOCKER_SOCKET": socket,
            "TRIAL_IMAGE": product_image,
            "TRIAL_ZOOKEEPER_IMAGE": zookeeper,
        }
        trial = Trial(settings)
        cleanup.callback(lambda: [remove_cluster(docker_client, id) for id in trial.clusters])
        cleanup.callback(trial.compose, "down", "--volumes", "--timeout", "0")
        cleanup.callback(lambda: print(trial.compose("logs").stdout))
        yield trial


@pytest.mark.parametrize("name", REQUIRED)
def test_the_trial_names_a_setting_that_is_missing(name):
    refusal = Trial(REQUIRED | {name: ""}).compose("config", succeeds=False).stderr

    assert f"{name} is missing a value: set it to" in refusal


def test_the_trial_listens_on_loopback_only():
    config = json.loads(Trial(REQUIRED).compose("config", "--format", "json").stdout)
    zookeeper, agents = config["services"].pop("zookeeper"), config["services"]

    assert zookeeper["image"].startswith("zookeeper:")
    assert [port["host_ip"] for port in zookeeper["ports"]] == ["127.0.0.1"]
    assert list(agents) == AGENTS
    for port, agent in enumerate(agents.values(), 4980):
        assert agent["environment"]["SERVICED_SCHED_LISTEN"] == f"127.0.0.1:{port}"
        assert agent["environment"]["SERVICED_SCHED_PUBLISH"] == "127.0.0.1"


@pytest.mark.full
@pytest.mark.timeout(600)
def test_the_trial_serves_outlives_its_leader_and_leaves_nothing(
    trial, docker_client, busybox_image
):
    trial.compose("up", "--wait")
    trial.clusters.add(trial.report("trial-1", "status")["cluster"])
    docker = DockerView(docker_client, trial.clusters)

    def hosts_are(via, states):
        assert {host["name"]: host["state"] for host in trial.report(via, "hosts")} == states
        return True

    all_ready = dict.fromkeys(AGENTS, "ready")
    until(lambda: hosts_are("trial-1", all_ready), what="three hosts")

    assert all(speaks_tls("127.0.0.1", trial.settings[f"TRIAL_PORT_{n}"], 10) for n in (1, 2, 3))
    with ExitStack() as cleanup:
        anyone = KazooClient(f"127.0.0.1:{trial.settings['TRIAL_ZOOKEEPER_PORT']}")
        cleanup.callback(anyone.close)
        cleanup.callback(anyone.stop)
        anyone.start(60)
        with pytest.raises(NoAuthError):
            anyone.get_children("/serviced-sched")

    hello = (FOLDER / "hello.yaml").read_text().replace("busybox:1.37", busybox_image)
    trial.run("trial-1", "apply", "-", "--wait", "--timeout", "90", stdin=hello)
    rows = trial.report("trial-1", "ps")
    assert sorted((row["host"], row["health"]) for row in rows) == [(a, "healthy") for a in AGENTS]
    for row in rows:
        [port] = row["ports"]
        assert page_at(port["address"], port["published"]) == "Hello from serviced-sched\n"
    before = docker.running("hello")

    leader = trial.report("trial-1", "status")["leader"]
    others = [agent for agent in AGENTS if agent != leader]
    trial.compose("kill", leader)
    until(lambda: trial.report(others[0], "status")["leader"] in others, what="a new leader")
    until(lambda: hosts_are(others[0], all_ready | {leader: "unreachable"}), what="the loss")
    trial.run(others[0], "scale", "web", "4")
    until(lambda: len(docker.running("hello")) == 4, what="the new leader to place an instance")
    trial.compose("start", leader)
    until(lambda: hosts_are(others[0], all_ready), what="the old leader's return")
    assert docker.running("hello")[:3] == before

    trial.run("trial-1", "remove", "--app", "hello", "--wait", "--timeout", "90")
    assert "Traceback" not in trial.compose("logs").stdout
    trial.compose("down", "--volumes")
    project = {"label": f"com.docker.compose.project={trial.project}"}
    assert not docker.containers()
    assert not docker_client.containers.list(all=True, filters=project)
    assert not docker_client.volumes.list(filters=project)
    assert not docker_client.networks.list(filters=project)
