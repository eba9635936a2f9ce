"""Three schedulers and a worker on separate Docker daemons, each set up with one command."""

import re
import socket
from contextlib import suppress

from serviced_sched.client import Unreachable
from tests.support.waiting import until

# The API, and ZooKeeper's ports for clients, the quorum and elections.
CONTROL_PORTS = {4980, 4984, 4985, 4986}
CONTAINERS_DNS_PORT = 4983
CLEAR_TEXT = (
    b"GET /healthz HTTP/1.1\r\nHost: host\r\n\r\n",
    b"srvr",
    (45).to_bytes(4) + bytes(12) + (10_000).to_bytes(4) + bytes(8) + (16).to_bytes(4) + bytes(17),
    # How the member with id 1 opens an election.
    (-65536).to_bytes(8, signed=True) + (1).to_bytes(8) + (11).to_bytes(4) + b"127.0.0.1:1",
)
TLS_ALERT = b"\x15\x03"


def listening_ports(agent):
    """Returns the TCP ports that the agent and its ZooKeeper listen on, beyond loopback."""
    lines = agent.host.run("ss", "-Hltnp").splitlines()
    found = [
        line.split()[3].rpartition(":") for line in lines if re.search('"(java|python|serv)', line)
    ]
    everywhere = {int(port) for host, _, port in found if host in ("*", "0.0.0.0", "[::]")}
    assert everywhere.isdisjoint(CONTROL_PORTS)  # The host may have a public address too.
    return everywhere | {int(port) for host, _, port in found if agent.host.address in host}


def answer_to(message, address, port):
    with socket.create_connection((address, port), timeout=30) as connection:
        connection.sendall(message)
        with suppress(OSError):  # The server may have hung up already. Any answer is still read.
            connection.shutdown(socket.SHUT_WR)
        with suppress(ConnectionResetError):
            return connection.recv(4096)
    return b""


def test_one_command_on_each_host_makes_a_secure_cluster_that_outlives_the_first(secure_testbed):
    testbed = secure_testbed
    testbed.add_hosts("a", "b", "c", "w")
    a = testbed.bootstrap("a", session_timeout=6)
    token = a.run("join-token", "--role", "scheduler").stdout.strip()
    [printed] = until(lambda: re.findall(r"^  serviced-sched join (\S+)$", a.log(), re.MULTILINE))
    b, c, w = testbed.join(
        *[testbed.new_agent(name, session_timeout=6).start("join", token) for name in "bc"],
        testbed.new_agent("w").start("join", printed),
    )
    web = {"name": "web", "image": "box:1", "host": "w"}
    app = testbed.deploy(web)
    [container] = testbed.docker.running(app)
    testbed.wait_for_voters(3)

    ports = {agent: listening_ports(agent) - {CONTAINERS_DNS_PORT} for agent in (a, b, c, w)}
    assert ports[w] == {4980}
    assert ports[a] | ports[b] | ports[c] == CONTROL_PORTS  # Only the leader has the quorum's.
    for agent, numbers in ports.items():
        for port in numbers:
            for message in CLEAR_TEXT:
                answer = answer_to(message, agent.host.address, port)
                assert answer[:2] in (b"", TLS_ALERT), (agent.name, port, answer)

    a.crash()

    def scale():
        with suppress(Unreachable):
            return testbed.apply(web | {"instances": 2}, app=app)

    testbed.settle(until(scale))
    running = testbed.docker.running(app)
    assert len(running) == 2
    assert container in running
    assert app in b.run("ps").stdout
