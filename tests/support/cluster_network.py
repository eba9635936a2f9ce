"""Looks at the cluster network from inside containers, and from outside the hosts."""

import re
import select
import socket
import threading
from collections import Counter
from contextlib import contextmanager, suppress
from ipaddress import ip_address

import httpx
import yaml

from tests.support.network import in_namespace

# Answers every request on port 8000 with its service, index, host and version, and the address
# that the request came from.
_WHO = (
    "mkdir -p /tmp/cgi-bin; printf '%s\\n' '#!/bin/sh' 'echo' "
    '"echo $SERVICED_SCHED_SERVICE $SERVICED_SCHED_INDEX $SERVICED_SCHED_HOST '
    '$(cat /version) \\$REMOTE_ADDR" > /tmp/cgi-bin/index.cgi; chmod +x /tmp/cgi-bin/index.cgi; '
    "exec httpd -f -p 0.0.0.0:8000 -h /tmp"
)


def who(name, **keys):
    """Returns a service whose answer says which instance answered, and who asked."""
    return {"name": name, "image": "box:1", "command": ["sh", "-c", _WHO]} | keys


def compose_who(**keys):
    """Returns the same service as `who`, for a Compose file."""
    return {"image": "box:1", "init": True, "command": ["sh", "-c", _WHO.replace("$", "$$")]} | keys


def on_host(name):
    return {"x-serviced-sched": {"host": name}}


def apply_compose(cluster, folder, document, *arguments):
    (file := folder / f"{document['name']}.yaml").write_text(yaml.safe_dump(document))
    return cluster.run("apply", file, "--wait", *arguments)


class Inside:
    """Runs commands and requests from inside a service's running container with this index."""

    def __init__(self, cluster, app, service, index=0):
        self._cluster, self._docker = cluster, cluster.docker
        [self.container] = [c for c in cluster.docker.running(app, service) if c.index == index]

    def run(self, script):
        return self._docker.execute(self.container, script)

    def entered(self):
        """Returns a context manager that moves this thread into the container's network."""
        host = self._cluster.hosts[self.container.host]
        settings = host.docker.api.inspect_container(self.container.id)["NetworkSettings"]
        return in_namespace("net", host.path(settings["SandboxKey"].removeprefix("/var")))

    @property
    def address(self):
        return self.run("hostname -i").strip()

    def ask(self, name, port=8000):
        """Returns the words of the answer, or none if there is no answer within two seconds."""
        return self.run(f"timeout 2 wget -qO- http://{name}:{port}/ 2>/dev/null || true").split()

    def resolve(self, name):
        listed = self.run(f"timeout 2 nslookup -type=a {name}. 2>&1 || true")
        return sorted(re.findall(r"^Address: ([0-9.]+)$", listed, re.MULTILINE), key=ip_address)


def udp_socket(place):
    """Returns a UDP socket in a container or a node. It may be bound to any address."""
    with place.entered():
        made = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
    made.setsockopt(socket.SOL_IP, socket.IP_TRANSPARENT, 1)
    return made


def send_datagram(place, data, destination, source=""):
    with udp_socket(place) as sender:
        sender.bind((source, 0))
        sender.sendto(data, destination)


@contextmanager
def listening(container, port):
    """Gives a function that returns the datagrams that have arrived so far."""
    arrived = []

    def received():
        while select.select([listener], [], [], 0)[0]:
            arrived.append(listener.recv(65536))
        return arrived

    with udp_socket(container) as listener:
        listener.bind(("", port))
        yield received


def ask_host(host, port):
    """Does the same as `Inside.ask`, but from the operator's machine."""
    with suppress(httpx.TransportError):
        return httpx.get(f"http://{host.address}:{port}/", trust_env=False, timeout=5).text.split()
    return []


@contextmanager
def constant_requests(urls):
    """Keeps requesting the URLs, each time on a new connection.

    It yields a counter of the outcomes, which are status codes and kinds of error.
    """
    outcomes, stopping = Counter(), threading.Event()

    def request():
        with httpx.Client(trust_env=False, timeout=30, headers={"Connection": "close"}) as client:
            while not stopping.wait(0.02):
                for url in urls:
                    try:
                        outcomes[client.get(url).status_code] += 1
                    except httpx.TransportError as error:
                        outcomes[type(error).__name__] += 1

    thread = threading.Thread(target=request)
    thread.start()
    try:
        yield outcomes
    finally:
        stopping.set()
        thread.join()


@contextmanager
def capture(host):
    """Gives a list that holds, afterwards, the frames that the host exchanged with other nodes."""
    every_protocol, frames, stopping = socket.htons(3), [], threading.Event()
    with host.node.entered():
        tap = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, every_protocol)

    def read():
        while (ready := select.select([tap], [], [], 0.1)[0]) or not stopping.is_set():
            frames.extend(each.recv(65536) for each in ready)

    with tap:
        tap.bind(("eth0", 0))
        thread = threading.Thread(target=read)
        thread.start()
        try:
            yield frames
        finally:
            stopping.set()
            thread.join()
