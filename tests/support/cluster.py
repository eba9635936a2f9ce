"""Real agent processes on real ZooKeeper and Docker, all on loopback.

with Cluster(folder, zookeeper.address, docker_client) as cluster:
    a, b = cluster.start("a", "b", session_timeout=4)
    app = cluster.deploy({"name": "web", "image": busybox_image})
    a.kill()
    assert cluster.docker.running(app)
"""

import json
import os
import secrets
import signal
import subprocess
import sys
from contextlib import ExitStack, suppress

import httpx
import psutil

from serviced_sched.client import Client, Unreachable
from serviced_sched.model.cluster import Cluster as ClusterRecord
from serviced_sched.runtime.process.runtime import ProcessRuntime
from serviced_sched.store import layout
from serviced_sched.store.interface import StoreUnavailable
from serviced_sched.store.zookeeper.store import ZooKeeperStore
from tests.support.containers import remove_cluster
from tests.support.docker_view import DockerView
from tests.support.waiting import until

COMMAND = (sys.executable, "-m", "serviced_sched")
# The hosts of a test share this machine, so each would measure all its load. One that had reported
# that already would then count as busy, and placements would depend on timing.
_WITHOUT_LOAD = (
    "import psutil, runpy; times = psutil.cpu_times(); psutil.cpu_times = lambda: times; "
    "runpy.run_module('serviced_sched', run_name='__main__', alter_sys=True)"
)


class AgentProcess:
    """An agent process. It keeps its flags, folders and log from one start to the next."""

    command = (sys.executable, "-c", _WITHOUT_LOAD)
    source = None  # another source tree to run from, at the next start
    patience = 60
    _host = "127.0.0.1"

    def __init__(self, folder, flags, environment, token):
        self.name, self.flags = flags["name"], {"data_dir": folder / "data"} | flags
        self.process = self.url = self.client = None
        self._environment, self._token = environment_in(folder) | environment, token
        self._log, self._shown = folder / "agent.log", 0
        folder.mkdir(parents=True)

    def start(self):
        """Starts the agent, and does not wait for it."""
        arguments = as_arguments(self.flags)
        with self._log.open("ab") as log:
            environment = self._environment | importing_from(self.source)
            self.process = self._spawn(
                [*self.command, "agent", *arguments], env=environment, stdout=log, stderr=log
            )
        self.url = None
        return self

    def wait_until_listening(self):
        if not self.url:
            self.url = until(self._listening_at, self.patience, f"{self.name} to listen")
            self._close_client()
            self.client = Client(self.url, self._token)
        return self

    def wait_until_ready(self):
        self.wait_until_listening()
        until(
            lambda: self.get("/readyz").status_code == 200,
            self.patience,
            f"{self.name} to be ready",
        )
        return self

    def get(self, path, token=None):
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        return httpx.get(
            self.url + path, headers=headers, timeout=60, trust_env=False, verify=False
        )

    @property
    def is_running(self):
        return self.process.poll() is None

    def send(self, number):
        self.process.send_signal(number)

    def exit_status(self):
        return self.process.wait(60)

    def stop(self, number=signal.SIGTERM):
        self.send(number)
        self._close_client()
        return self.exit_status()

    def kill(self):
        self.stop(signal.SIGKILL)

    def log(self):
        return self._log.read_text(errors="replace")

    def new_log(self):
        """Returns what the agent has logged since the last call."""
        log, shown = self.log(), self._shown
        self._shown = len(log)
        return log[shown:]

    def _spawn(self, command, **options):
        return subprocess.Popen(command, **options)

    def _listening_at(self):
        if not self.is_running:
            raise RuntimeError(f"agent {self.name} has exited:\n{self.log()}")
        port = self._port()
        return port and f"http://{self._host}:{port}"

    def _port(self):
        # The agent picks its own port, since one that is free now may be taken before it starts.
        process = psutil.Process(self.process.pid)
        sockets = process.net_connections("tcp")
        ports = {s.laddr.port for s in sockets if s.status == psutil.CONN_LISTEN}
        dns = {s.laddr.port for s in process.net_connections("udp")}
        return min(ports - dns - {53}, default=None)

    def _close_client(self):
        if self.client:
            self.client.close()


class Cluster:
    def __init__(self, folder, zookeeper_address, docker_client, session_timeout=30):
        self.root, self.token = f"/test-{secrets.token_hex(8)}", secrets.token_hex(16)
        self.agents = []
        self._folder, self._zookeeper, self._engine = folder, zookeeper_address, docker_client
        self._ids, self._apps = set(), []
        self.docker = DockerView(docker_client, self._ids)
        self._cleanup = ExitStack()
        # Last in, first out. Each is done even if one before it fails.
        if zookeeper_address:  # A secure cluster brings its own.
            self.store = ZooKeeperStore(zookeeper_address, self.root, session_timeout)
            self._cleanup.callback(self.store.close)
            until(self._store_answers, what="ZooKeeper")
        for step in (self._remove_volumes, self._remove_instances):
            self._cleanup.callback(step)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._cleanup.close()
        self.check_logs()

    def launch(self, name, *, environment=None, kind=AgentProcess, source=None, **flags):
        """Start an agent without waiting. Flags are keywords; a list repeats one."""
        defaults = {
            "name": name,
            "zookeeper": self._zookeeper,
            "root": self.root,
            "listen": "127.0.0.1:0",
            "publish": "127.0.0.1",
        }
        token = {} if flags.get("role") == "worker" else {"SERVICED_SCHED_TOKEN": self.token}
        folder = self._folder / f"{len(self.agents)}-{name}"
        agent = kind(folder, defaults | flags, token | (environment or {}), self.token)
        agent.source = source
        self.agents.append(agent.start())
        self._cleanup.callback(agent.kill)
        return agent

    def start(self, *names, **options):
        """Starts agents with the same options, and waits until each is ready."""
        return self.join(*[self.launch(name, **options) for name in names])

    def join(self, *agents):
        for agent in agents:
            agent.wait_until_ready()
        self._note_id()
        return agents

    @property
    def entry(self):
        """The agent that is called when none is named: the first that still runs."""
        return next(agent for agent in self.agents if agent.is_running)

    @property
    def client(self):
        return self.entry.client

    def leader(self):
        name = until(lambda: self.client.status()["leader"], what="a leader")
        return next(agent for agent in self.agents if agent.name == name)

    def host_states(self):
        return {host["name"]: host["state"] for host in self.client.hosts()}

    def apply(self, *services, app=None, **document):
        """Applies services, and returns the app's name.

        A new app gets a unique name, since volumes outlive clusters.
        """
        if not app:
            self._apps.append(app := f"app-{secrets.token_hex(4)}")
        # Unless a test sets `monitor`, a replacement does not wait the default five seconds.
        entries = [
            each | {"update_config": {"monitor": 0} | each.get("update_config", {})}
            for each in services
        ]
        self.client.apply({"app": app, "services": entries} | document)
        return app

    def deploy(self, *services, **options):
        """Applies services, and waits until they have settled."""
        return self.settle(self.apply(*services, **options))

    def settle(self, app, timeout=60):
        def is_settled():
            try:
                behind = [row for row in self.client.services(app=app) if not row["settled"]]
            except Unreachable as error:  # as with `--wait`: a stall can outlast a short session
                raise AssertionError(error) from error
            assert not behind, [(row["service"], row["reason"]) for row in behind]
            return True

        until(is_settled, timeout, f"{app} to settle")
        return app

    def command_line(self, *arguments, via=None):
        """Returns the arguments for `subprocess` that run a command as the administrator."""
        access = {"SERVER": (via or self.entry).url, "TOKEN": self.token}
        environment = {f"SERVICED_SCHED_{name}": value for name, value in access.items()}
        return {
            "args": [*COMMAND, *map(str, arguments)],
            "env": environment_in(self._folder / "operator") | environment | {"COLUMNS": "250"},
            "text": True,
        }

    def run(self, *arguments, via=None, status=0, environment=None, source=None, **options):
        """Runs a command.

        `status=None` accepts any exit status, and `options` go to `subprocess`.
        """
        call = self.command_line(*arguments, via=via)
        call["env"] |= (environment or {}) | importing_from(source)
        done = subprocess.run(**call, capture_output=True, **options)
        assert status in (None, done.returncode), (
            f"exit {done.returncode}: {done.stdout}{done.stderr}"
        )
        return done

    def report(self, *arguments, via=None):
        return json.loads(self.run(*arguments, "-o", "json", via=via).stdout)

    def check_logs(self):
        """Prints the new log lines for pytest to show on failure, and asserts that none is a
        traceback.
        """
        logs = [(agent.name, agent.new_log()) for agent in self.agents]
        for name, log in logs:
            print(f"---- agent {name}\n{log}" if log else "", end="")
        crashed = [name for name, log in logs if "Traceback" in log]
        assert not crashed, f"a traceback is in the log of {crashed}"

    def _store_answers(self):
        with suppress(StoreUnavailable):
            return not self.store.read([layout.CLUSTER])
        return False

    def _note_id(self):
        with suppress(StoreUnavailable, layout.CorruptRecord):
            for record in self.store.read([layout.CLUSTER]).values():
                self._ids.add(layout.decode(record.data, ClusterRecord).id)

    def _remove_instances(self):
        self._note_id()
        for cluster in self._ids:
            for agent in self.agents:
                if "process" in agent.flags.get("runtime", ()):
                    folder = agent.flags["data_dir"] / agent.name
                    runtime = ProcessRuntime(cluster, agent.name, "127.0.0.1", folder)
                    for observed in runtime.observe():
                        runtime.remove(observed.ref)
            remove_cluster(self._engine, cluster)

    def _remove_volumes(self):
        for app in self._apps:
            for volume in self._engine.volumes.list(filters={"label": f"serviced-sched.app={app}"}):
                volume.remove()


def as_arguments(flags):
    """Turns keywords into a command's flags. A list repeats one."""
    return [
        f"--{flag.replace('_', '-')}={value}"
        for flag, values in flags.items()
        for value in (values if isinstance(values, list) else [values])
    ]


def importing_from(source):
    """Returns the variables that make Python run the product from `source`, if it is given."""
    return {"PYTHONPATH": str(source), "PYTHONSAFEPATH": "1"} if source else {}


def environment_in(folder):
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("SERVICED_SCHED_")}
    kinds = ("CONFIG", "DATA", "STATE")
    return inherited | {f"XDG_{kind}_HOME": str(folder / kind.lower()) for kind in kinds}
