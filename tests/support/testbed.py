"""A cluster of several hosts on one machine, each with its own Docker daemon.

    def test_example(testbed):
        a, b = testbed.start("a", "b")               # two hosts, each with an agent
        app = testbed.deploy({"name": "web", "image": "box:1", "host": "a"})
        testbed.run("ps", cwd=folder, environment={"V": "2"})   # the command line
        testbed.docker.running(app)                  # the containers of all hosts
        a.host.docker.volumes.list()                 # one host's daemon
        a.host.path(testbed.private / "file")        # a folder that differs from host to host
        a.host.run("mount", ...)                     # any command, on that host
        a.stop(); a.start().wait_until_ready()       # or a.kill()
        a.host.restart_docker()
        a.host.reboot(); a.start().wait_until_ready()
        with testbed.cut_off(a.host): ...            # from ZooKeeper and the other hosts
        image = testbed.start_registry().push(a.host, "box:2", "web:1")
        [c] = testbed.start("c", source=source_tree("5c49b3b", tmp_path))
        c.stop(); c.source = None; c.start()         # an upgrade

`Testbed` is a `Cluster`, and has all its methods. Every host has the images of `box_images`.
ZooKeeper and the registry run on one more node, the hub. The test's own thread runs on another,
the operator's, which no partition touches. Nothing has a route to this machine's network.
"""

import signal
import socket
import subprocess
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

import pytest

from tests.support.box_images import box_images
from tests.support.cluster import AgentProcess, Cluster
from tests.support.docker_host import DockerHost
from tests.support.docker_view import HostsView
from tests.support.network import Network, partition
from tests.support.registry import Registry
from tests.support.relay import Relay
from tests.support.zookeeper import ZooKeeperServer

API_PORT = 4980


@pytest.fixture
def testbed(tmp_path):
    """A testbed that has no hosts yet."""
    with open_testbed(tmp_path) as testbed:
        yield testbed


class HostAgent(AgentProcess):
    """An agent on a host of its own. Its URL stays the same from one start to the next."""

    def __init__(self, host, *arguments):
        super().__init__(*arguments)
        self.host, self._host = host, host.address

    def _spawn(self, command, **options):
        return self.host.spawn(command, **options)

    def _port(self):
        port = int(self.flags["listen"].rpartition(":")[2])
        with suppress(OSError), socket.create_connection((self._host, port), timeout=1):
            return port
        return None


class HubZooKeeper(ZooKeeperServer):
    def __init__(self, folder, node):
        super().__init__(folder, host=node.address)
        self._node = node

    def start(self):
        with self._node.entered():
            super().start()


class Testbed(Cluster):
    __test__ = False  # despite its name

    def __init__(self, folder, network, hub, zookeeper, session_timeout=30):
        super().__init__(folder, zookeeper and zookeeper.address, None, session_timeout)
        self.zookeeper, self.hub, self._network = zookeeper, hub, network
        self.hosts = {}
        self.docker = HostsView(self.hosts, self._ids)
        self.private = folder / "private"
        self.private.mkdir()

    def add_hosts(self, *names):
        """Boots any new hosts, with Docker but no agents, and returns all the named hosts."""
        new = [self._boot(name) for name in names if name not in self.hosts]
        for host in new:
            host.launch_docker()
        for host in new:
            host.wait_for_docker()
            host.load(box_images())
            self.docker.follow(host)
        return [self.hosts[name] for name in names]

    def launch(self, name, *, on=None, environment=None, kind=HostAgent, **flags):
        """Start an agent without waiting, on the host of the same name unless `on` names another.

        A new host is booted first. It gets no Docker if its agent is only a scheduler.
        """
        host = self._host_for(on or name, flags)
        return super().launch(
            name,
            kind=partial(kind, host),
            # This is a variable, because the previous release does not know the flag.
            environment={"DOCKER_HOST": host.docker_url, "SERVICED_SCHED_INSECURE": "true"}
            | (environment or {}),
            **{"listen": f"{host.address}:{API_PORT}", "publish": host.address} | flags,
        )

    def start(self, *names, **options):
        if options.get("role") != "scheduler" and "on" not in options:
            self.add_hosts(*names)  # all at once, which is quicker
        return super().start(*names, **options)

    def add_node(self, name):
        """Returns a new node of the network, for a machine that is not one of the hosts."""
        return self._network.add(name)

    def relay(self):
        """Returns a relay to ZooKeeper that can be cut. Pass its address as `zookeeper`."""
        with self.hub.entered():
            return self._cleanup.enter_context(Relay(self._zookeeper, self.hub.address))

    def cut_off(self, *hosts):
        """Within this block, these hosts reach only each other and the test."""
        others = [host.node for host in self.hosts.values() if host not in hosts]
        return partition([host.node for host in hosts], [*others, self.hub])

    def start_registry(self, **settings):
        registry = Registry(self._folder / "registry", self.hub, settings)
        self._cleanup.callback(registry.stop)
        registry.start()
        return registry

    def _host_for(self, name, flags):
        if flags.get("role") == "scheduler":
            return self.hosts.get(name) or self._boot(name)
        return self.add_hosts(name)[0]

    def _boot(self, name):
        host = DockerHost(name, self._network.add(name), self.hub, self.private)
        self._cleanup.callback(host.close)
        self.hosts[name] = host
        host.power_on()
        return host

    def _remove_instances(self):
        """Does nothing, since containers and processes end with their hosts."""

    def _remove_volumes(self):
        """Does nothing, since volumes are removed with their hosts."""


@contextmanager
def open_network():
    """Yields a new network. This thread is on it, as the operator, until the block ends."""
    with ExitStack() as stack:
        # Handle SIGTERM, so that even a run that is terminated removes its namespaces.
        usual = signal.signal(signal.SIGTERM, signal.default_int_handler)
        stack.callback(signal.signal, signal.SIGTERM, usual)
        network = stack.enter_context(Network())
        stack.enter_context(network.add("operator").entered())
        yield network


@contextmanager
def open_testbed(folder):
    with open_network() as network, ExitStack() as stack:
        hub = network.add("hub")
        zookeeper = HubZooKeeper(folder / "zookeeper", hub)
        stack.callback(zookeeper.stop)
        zookeeper.start()
        yield stack.enter_context(Testbed(folder, network, hub, zookeeper))


def source_tree(commit, folder):
    """Unpack the product as it was at a commit. Pass the result as `source`."""
    tree = folder / f"source-{commit}"
    tree.mkdir()
    archive = subprocess.check_output(
        ["git", "archive", commit, "serviced_sched", "strategies"], cwd=Path(__file__).parents[2]
    )
    subprocess.run(["tar", "-x", "-C", tree], input=archive, check=True)
    (tree / "strategies").rename(tree / "serviced_strategies")
    return tree
