"""`port-forward`, through a joined worker and a scheduler."""

import json
import random
import signal
import socket
import socketserver
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import pytest

from serviced_sched.runtime.docker import runtime
from serviced_sched.runtime.loopback import open_socket_in
from tests.support.containers import INDEX_PAGE
from tests.support.programs import free_port
from tests.support.waiting import until


class Reverser(socketserver.StreamRequestHandler):
    """Answers only after the end of its input, so it needs a half-close."""

    def handle(self):
        first = self.rfile.read(1)
        if first == b"!":  # It floods a client that never reads.
            while self.connection.sendall(bytes(65536)) is None:
                pass
        self.wfile.write((first + self.rfile.read())[::-1])


class Server(socketserver.ThreadingTCPServer):
    daemon_threads, request_queue_size = True, 512

    def handle_error(self, *_):
        pass


@pytest.fixture(scope="module")
def ports(processes):
    """Two ports of the service `echo`. A server answers on the first, and none on the second."""
    listed = free_port(), free_port()
    processes.deploy("echo", ports=[f"{port}:{port}" for port in listed])
    with Server(("127.0.0.1", listed[0]), Reverser) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield listed
        server.shutdown()


@contextmanager
def forwarding(site, service, *ports):
    with site.spawn("port-forward", service, *(f":{p}" for p in ports), "-o", "json") as process:
        rows = json.loads(b"".join(iter(process.stdout.readline, b"]\n")) + b"]")
        yield process, *((row["address"], row["local_port"]) for row in rows)


def ask(address, data):
    with socket.create_connection(address, timeout=60) as connection:
        connection.sendall(data)
        connection.shutdown(socket.SHUT_WR)
        return connection.makefile("rb").read()


def test_it_carries_connections_with_half_close_and_is_one_event(processes, ports):
    before = len(processes.events("forward"))
    with forwarding(processes, "echo", *ports) as (process, live, dead):
        assert live[0] == "127.0.0.1"
        data = b"." + random.Random(1).randbytes(3 * 1024**2)
        assert ask(live, data) == data[::-1]
        with pytest.raises(ConnectionResetError), socket.create_connection(dead) as connection:
            connection.recv(1)
        assert b"nothing listens on port %d" % ports[1] in process.stderr.readline()
        assert ask(live, b"ab") == b"ba"
        process.send_signal(signal.SIGINT)
        assert (process.wait(60), process.stderr.read()) == (0, b"")
    assert len(processes.events("forward")) == before + 1


@pytest.mark.full
def test_many_connections_pass_one_that_is_stuck(processes, ports):
    messages = [b"%d." % number * 5000 for number in range(600)]
    with (
        forwarding(processes, "echo", ports[0]) as (_, address),
        socket.create_connection(address) as stuck,
        ThreadPoolExecutor(300) as pool,
    ):
        stuck.sendall(b"!")
        assert stuck.recv(1) == b"\0"
        answers = list(pool.map(lambda message: ask(address, message), messages))
    assert answers == [message[::-1] for message in messages]


@pytest.mark.full
def test_mistakes_are_named(processes, ports):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for status, message, *arguments in (
            (1, b"only its own `ports`", f":{free_port()}"),
            (2, b"Address already in use", f"{taken.getsockname()[1]}:{ports[0]}"),
            (2, b"not [LOCAL:]REMOTE", "80:70000"),
            (2, b"--address is empty", "80", "--address", ""),
        ):
            ended, out, err = processes.run("port-forward", "echo", *arguments)
            assert (ended, out, message in err) == (status, b"", True), err


@pytest.mark.full
def test_it_reaches_the_containers_localhost_and_not_the_hosts(containers, ports, monkeypatch):
    containers.deploy("shy", command=["httpd", "-f", "-p", "127.0.0.1:8080", "-h", "/www"])
    until(lambda: b"8080" in containers.admin.exec("shy", ["netstat", "-ltn"]).stdout)
    with forwarding(containers, "shy", 8080, ports[0]) as (process, inside, of_host):

        def refusal(address):
            with pytest.raises(ConnectionResetError), socket.create_connection(address) as refused:
                refused.recv(1)
            return process.stderr.readline()

        assert ask(inside, b"GET / HTTP/1.0\r\n\r\n").endswith(INDEX_PAGE.encode())
        assert b"nothing listens on port %d of the instance" % ports[0] in refusal(of_host)

        def open_unseen(namespace, family):
            return open_socket_in(namespace.with_name("unseen"), family)

        monkeypatch.setattr(runtime, "open_socket_in", open_unseen)
        assert b"only an agent that is root" in refusal(inside)


@pytest.mark.full
def test_it_reaches_one_container_on_an_internal_network_until_that_leaves(containers):
    script = "echo $SERVICED_SCHED_INDEX > /www/index; exec httpd -f -p 8080 -h /www"
    networks = {"back": {"internal": True}}
    containers.deploy("site", instances=2, command=["sh", "-c", script], networks=networks)

    def page(name):
        return httpx.get(f"http://{address[0]}:{address[1]}/{name}", trust_env=False).text

    until(lambda: "httpd -f" in containers.processes("site"))
    with forwarding(containers, "site/1", 8080) as (process, address):
        assert [page("index") for _ in range(10)] == ["1\n"] * 10
        assert page("") == INDEX_PAGE
        containers.admin.command("remove", "site")
        assert process.wait(60) == 1
        assert b"shop.site/1 has left w1" in process.stderr.read()
