"""Network namespaces on a bridge of their own. Nothing in them has a route to anywhere else."""

import ctypes
import secrets
import shutil
import subprocess
from contextlib import ExitStack, contextmanager
from ipaddress import ip_network
from itertools import count
from pathlib import Path

from tests.support import programs

SUBNET = ip_network("198.51.100.0/24")  # reserved for examples
_libc = ctypes.CDLL(None, use_errno=True)


class Node:
    def __init__(self, namespace, address):
        self.namespace, self.address = namespace, address

    def entered(self):
        """Returns a context manager that moves this thread into the node's namespace.

        The sockets, threads and processes that it creates there stay there.
        """
        return in_namespace("net", Path("/run/netns", self.namespace))

    def route_through(self, gateway):
        _configure(self.namespace, f"route add default via {gateway.address}")

    @contextmanager
    def drop_packets_from(self, sources):
        """Drops packets from these nodes as they arrive, so that their senders get no error."""
        table = f"ip partition_{secrets.token_hex(4)}"  # its own, so that partitions may overlap
        rule = f"ip saddr {{ {', '.join(source.address for source in sources)} }} drop"
        hook = "type filter hook prerouting priority 0"  # it also sees packets for containers
        self._nft(f"table {table} {{\nchain arriving {{\n{hook}\n{rule}\n}}\n}}")
        try:
            yield
        finally:
            self._nft(f"delete table {table}")

    def _nft(self, script):
        _ip("netns", "exec", self.namespace, "nft", "-f", "-", script=script)


class Network:
    def __init__(self):
        if not (shutil.which("ip") and shutil.which("nft")):
            programs.missing("ip or nft", "apt-get install iproute2 nftables, and run as root")
        self._prefix, self._numbers = f"sched-test-{secrets.token_hex(4)}", count(1)

    def __enter__(self):
        with ExitStack() as self._cleanup:
            try:
                self._switch = self._namespace("switch")
            except RuntimeError as error:  # root in a container may be refused too
                programs.missing("The right to make network namespaces", f"run as root ({error})")
            _configure(self._switch, "link add name bridge0 up type bridge")
            self._cleanup = self._cleanup.pop_all()
        return self

    def __exit__(self, *_):
        self._cleanup.close()

    def add(self, name):
        number = next(self._numbers)
        node = Node(self._namespace(name), str(SUBNET[number]))
        _configure(
            self._switch,
            f"link add name port{number} type veth peer name eth0 netns {node.namespace}",
            f"link set dev port{number} master bridge0 up",
        )
        _configure(
            node.namespace,
            f"address add {node.address}/{SUBNET.prefixlen} dev eth0",
            "link set dev eth0 up",
            "link set dev lo up",
        )
        return node

    def _namespace(self, name):
        namespace = f"{self._prefix}-{name}"
        _ip("netns", "add", namespace)
        self._cleanup.callback(_ip, "netns", "delete", namespace)
        return namespace


@contextmanager
def partition(side, others, *, incoming=True, outgoing=True):
    """Drop what comes in to `side` from `others`, what goes out to them, or both."""
    with ExitStack() as rules:
        if incoming:
            for node in side:
                rules.enter_context(node.drop_packets_from(others))
        if outgoing:
            for node in others:
                rules.enter_context(node.drop_packets_from(side))
        yield


@contextmanager
def in_namespace(kind, path):
    """Move this thread into the namespace at `path`, of a kind such as "net" or "pid"."""
    with Path("/proc/thread-self/ns", kind).open() as home:
        with path.open() as namespace:
            _move_thread_to(namespace)
        try:
            yield
        finally:
            _move_thread_to(home)


def _move_thread_to(namespace):
    if _libc.setns(namespace.fileno(), 0):
        raise OSError(ctypes.get_errno(), f"cannot enter {namespace.name}")


def _configure(namespace, *commands):
    _ip("-netns", namespace, "-batch", "-", script="\n".join(commands))


def _ip(*arguments, script=""):
    done = subprocess.run(["ip", *arguments], input=f"{script}\n", text=True, capture_output=True)
    if done.returncode:
        raise RuntimeError(f"ip {' '.join(arguments)} failed: {done.stderr.strip()}")
