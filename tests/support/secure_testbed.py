"""Clusters that are set up as users do it, with `bootstrap --foreground` and `join --foreground`.

    def test_example(secure_testbed):                 # or `loopback_cluster`
        a = secure_testbed.bootstrap("a")             # flags are keywords, as in `Cluster.launch`
        b, c = secure_testbed.join_hosts("b", "c", token_role="scheduler")
        [w] = secure_testbed.join_hosts("w")
        secure_testbed.wait_for_voters(3)
        app = secure_testbed.deploy({"name": "web", "image": "box:1"})
        secure_testbed.run("ps", via=b)               # as b's user, with no option or variable
        w.identity, a.zookeeper                       # an IdentityFolder and a ManagedZooKeeper
        w.stop(); w.start().wait_until_ready()        # a later start runs `agent`
        w.stop(); w.start("join", token)              # any other command, with the same flags
        a.crash()                                     # its ZooKeeper too; `kill` leaves that

In `secure_testbed` each host has a Docker daemon and a network namespace, and the methods of
`Testbed` work. In `loopback_cluster` hosts are processes on 127.0.0.1 with the process runtime,
which is much cheaper. To bootstrap on an external ensemble, pass `zookeeper` and `root`.
"""

import os
import signal
import socket
import subprocess
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import httpx
import pytest

from serviced_sched.agent.ensemble.managed import ManagedZooKeeper, keep_trying
from serviced_sched.agent.ensemble.stored import read_stored
from serviced_sched.cli.launch.config import read_keys
from serviced_sched.client import Client
from serviced_sched.client.config import read_token
from serviced_sched.runtime.process.runtime import ProcessRuntime
from serviced_sched.security.identity_folder import IdentityFolder
from serviced_sched.security.keyring import Keyring
from tests.support.cluster import COMMAND, AgentProcess, Cluster, as_arguments
from tests.support.programs import free_port, free_ports
from tests.support.testbed import API_PORT, Testbed, open_network
from tests.support.waiting import until
from tests.support.zookeeper import require_zookeeper

PATIENCE = 180


@pytest.fixture
def secure_testbed(tmp_path):
    with open_secure_testbed(tmp_path) as testbed:
        yield testbed


@pytest.fixture
def loopback_cluster(tmp_path):
    with LoopbackCluster(tmp_path) as cluster:
        yield cluster


@contextmanager
def open_secure_testbed(folder):
    with open_network() as network, SecureTestbed(folder, network, network.add("hub")) as testbed:
        yield testbed


def run_command(spawn, arguments, environment, cwd, status, input):
    """Runs the product's command to its end, and checks its exit status unless that is None."""
    process = spawn(
        [*COMMAND, *map(str, arguments)],
        cwd=cwd,
        env=environment,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )
    output, errors = process.communicate(input)
    assert status in (None, process.returncode), f"exit {process.returncode}: {output}{errors}"
    return subprocess.CompletedProcess(process.args, process.returncode, output, errors)


class JoinedAgent(AgentProcess):
    """A host's agent. `host` is its DockerHost, or None on loopback."""

    patience = PATIENCE

    def __init__(self, host, folder, flags, setup_flags, environment):
        super().__init__(folder, flags, environment, None)
        self.host, self.setup_flags, self.folder = host, setup_flags, folder
        self._log.touch()
        self.identity = IdentityFolder(self.flags["data_dir"], self.name)

    @property
    def environment(self):
        return self._environment

    @property
    def is_scheduler(self):
        return self.identity.token_file.exists()

    @property
    def token(self):
        """A scheduler's own administrator's token."""
        return read_token(self.identity.token_file)

    @property
    def zookeeper(self):
        file = self.identity.secret_key_file
        keys = read_keys(file) if file.exists() else ()
        return ManagedZooKeeper(self.identity, Keyring(keys, self.name))

    def start(self, *command, stdin=subprocess.DEVNULL):
        """Starts `agent`, or else a command such as `join TOKEN` in the foreground."""
        flags = self.flags | (self.setup_flags if command else {})
        words = [*command, "--foreground"] if command else ["agent"]
        with self._log.open("ab") as log:
            self.process = self._spawn(
                [*self.command, *map(str, words), *as_arguments(flags)],
                env=self._environment,
                stdin=stdin,
                stdout=log,
                stderr=log,
            )
        self.url = None
        return self

    def wait_until_listening(self):
        self.url = self.url or until(self._listening_at, self.patience, f"{self.name} to listen")
        return self

    def wait_until_ready(self):
        self.wait_until_listening()
        until(self._is_ready, self.patience, f"{self.name} to be ready")
        self._close_client()
        if self.is_scheduler:
            self.client = Client(self.url, self.token, ca_file=self.identity.ca_file)
        return self

    def run(self, *arguments, status=0, environment=None, input=None, cwd=None):
        """Runs a command on this host, as the user who set it up."""
        variables = self._environment | {"COLUMNS": "250"} | (environment or {})
        return run_command(self._spawn, arguments, variables, cwd or Path.cwd(), status, input)

    def crash(self):
        """Kills the agent and its ZooKeeper. A host with Docker loses power; `reboot` it."""
        self.kill()
        if self.host:
            self.host.power_off()
        elif process_id := self.zookeeper.folder.process_id():
            os.kill(process_id, signal.SIGKILL)
            until(lambda: self.zookeeper.folder.process_id() != process_id)

    def _spawn(self, command, **options):
        return (self.host.spawn if self.host else subprocess.Popen)(command, **options)

    def _listening_at(self):
        if not self.is_running:
            raise RuntimeError(f"agent {self.name} has exited:\n{self.log()}")
        address = self.flags["advertise"].partition(":")
        address = address[0], int(address[2] or API_PORT)
        with suppress(OSError), socket.create_connection(address, timeout=1):
            return f"https://{address[0]}:{address[1]}"
        return None

    def _is_ready(self):
        with suppress(httpx.TransportError):
            return self._listening_at() and self.get("/readyz").status_code == 200
        return False


class _SecureCluster(Cluster):
    """What the two kinds share. Of `Cluster`'s methods, `launch` and `start` do not apply."""

    def bootstrap(self, name, **flags):
        if "zookeeper" not in flags:
            require_zookeeper()
        [agent] = self.join(self.new_agent(name, **flags).start("bootstrap"))
        return agent

    def join_token(self, role="worker", **options):
        return self.client.create_join_token(role, **options)["token"]

    def join_hosts(self, *names, token_role="worker", token=None, **flags):
        """Joins these hosts at the same time, and waits until each is ready."""
        token = token or self.join_token(token_role)
        agents = [self.new_agent(name, token_role=token_role, **flags) for name in names]
        return self.join(*[agent.start("join", token) for agent in agents])

    def new_agent(self, name, *, token_role="scheduler", environment=None, **flags):
        """Returns an agent with its flags and its host. Its `start` takes the command."""
        host, defaults, setup_flags, variables = self._place(name, flags)
        if token_role == "worker" or "zookeeper" in flags:
            setup_flags = {}
        for key in flags.keys() & {"public_address", "zookeeper_port", "zookeeper_home"}:
            setup_flags[key] = flags.pop(key)
        folder = self._folder / f"{len(self.agents)}-{name}"
        flags = {"name": name} | defaults | flags
        agent = JoinedAgent(host, folder, flags, setup_flags, variables | (environment or {}))
        self.agents.append(agent)
        self._cleanup.callback(self._end, agent)
        return agent

    @property
    def entry(self):
        """The first scheduler that still runs."""
        return next(a for a in self.agents if a.process and a.is_running and a.client)

    def open_store(self):
        """Returns a new connection to the managed ZooKeeper. The caller closes it."""
        return self.entry.zookeeper.open_store(30)

    def wait_for_voters(self, count):
        """Waits until ZooKeeper has so many voters, and each of its members is up."""
        with closing(self.open_store()) as store:

            def has_settled():
                ensemble = keep_trying(lambda: read_stored(store)).ensemble
                assert ensemble
                assert len(ensemble.voters) == count, ensemble
                return len(ensemble.up) == len(ensemble.members) and not ensemble.turn

            until(has_settled, PATIENCE, f"{count} voters")

    def run(self, *arguments, via=None, **options):
        return (via or self.entry).run(*arguments, **options)

    def _note_id(self):
        with suppress(StopIteration):
            if not self._ids:
                self._ids.add(self.client.status()["cluster"])

    def _end(self, agent):
        if agent.process:
            agent.kill()

    def _remove_volumes(self):
        """Does nothing, since volumes are in the hosts' own folders."""


class SecureTestbed(_SecureCluster, Testbed):
    __test__ = False  # despite its name

    def __init__(self, folder, network, hub):
        super().__init__(folder, network, hub, None)

    def join_hosts(self, *names, **options):
        if options.get("role") != "scheduler":
            self.add_hosts(*names)  # all at once, which is quicker
        return super().join_hosts(*names, **options)

    def _place(self, name, flags):
        host = self._host_for(name, flags)
        return host, {"advertise": host.address}, {}, {"DOCKER_HOST": host.docker_url}


class LoopbackCluster(_SecureCluster):
    def __init__(self, folder):
        super().__init__(folder, None, None)

    def _place(self, name, flags):
        defaults = {"advertise": f"127.0.0.1:{free_port()}", "publish": "127.0.0.1"}
        # Nothing may reach this machine's own Docker.
        variables = {"DOCKER_HOST": f"unix://{self._folder}/no-docker.sock"}
        return None, defaults | {"runtime": "process"}, {"zookeeper_port": free_ports(3)}, variables

    def _end(self, agent):
        super()._end(agent)
        agent.zookeeper.stop()

    def _remove_instances(self):
        for cluster in self._ids:
            for agent in self.agents:
                folder = agent.flags["data_dir"] / agent.name
                runtime = ProcessRuntime(cluster, agent.name, "127.0.0.1", folder)
                for observed in runtime.observe():
                    runtime.remove(observed.ref)
