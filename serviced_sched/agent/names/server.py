"""The sockets on which an agent answers DNS: one for each app's network, and one for outsiders."""

import asyncio
import logging
import socket
import threading
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from functools import partial
from ipaddress import ip_address, ip_network
from typing import Any, NamedTuple

import dns.asyncquery
import dns.exception
import dns.flags
import dns.message
import dns.opcode
import dns.rcode
import dns.resolver
from dns.rdataclass import IN

from serviced_sched.agent.names.answers import Lookup, answer, may_be_a_service
from serviced_sched.model.discovery import ZONE, is_loopback
from serviced_sched.runtime.interface import Resolvers

log = logging.getLogger(__name__)

PORT = 53  # Docker can be pointed at no other
Address = tuple[str, int]

_AT_ONCE = 256  # queries and connections; more are dropped
_THREADS = 8
_UPSTREAM_TIMEOUT = 2.0
_IDLE_TIMEOUT = 10.0
_SMALLEST_DATAGRAM, _LARGEST_MESSAGE = 512, 65535


class Sockets(NamedTuple):
    datagrams: socket.socket
    streams: socket.socket


def bind(host: str, port: int) -> Sockets:
    """Raises OSError."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with ExitStack() as opened:
        streams = opened.enter_context(socket.create_server((host, port), family=family))
        datagrams = opened.enter_context(socket.socket(family, socket.SOCK_DGRAM))
        datagrams.bind(streams.getsockname())
        opened.pop_all()
    return Sockets(datagrams, streams)


def system_resolvers() -> tuple[list[Address], list[str]]:
    """With the domains to search. systemd-resolved's own servers come after its stub."""
    servers, domains = list[Address](), list[str]()
    for path in ("/etc/resolv.conf", "/run/systemd/resolve/resolv.conf"):
        with suppress(dns.exception.DNSException, ValueError):
            resolver = dns.resolver.Resolver(path)
            servers += ((str(each), PORT) for each in resolver.nameservers)
            domains += (each.to_text(omit_final_dot=True) for each in resolver.search)
    return list(dict.fromkeys(servers)), list(dict.fromkeys(domains))


class NameServer:
    """Only containers have other names passed upstream, so it is no open resolver."""

    def __init__(self, lookup: Lookup, upstream: Sequence[Address], search: Sequence[str] = ()):
        self._lookup, self._upstream, self._search = lookup, upstream, search
        self._serving: dict[str | None, asyncio.Task[None]] = {}  # by app
        self._has_own_servers: dict[str | None, Callable[[str], bool]] = {}  # by app
        self._has_warned = False
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, name="dns", daemon=True).start()

    def serve(
        self, app: str, gateway: str, subnet: str, has_own_servers: Callable[[str], bool]
    ) -> Resolvers:
        self.withdraw(app)
        self._has_own_servers[app] = has_own_servers
        try:
            self.listen(bind(gateway, PORT), app, subnet)
        except OSError as error:
            if not self._has_warned:
                log.warning(
                    "containers will not find services on other hosts by name: cannot answer DNS "
                    "at %s:%d (%s); run the agent as root on the host's network, or pass --no-dns",
                    *(gateway, PORT, error.strerror),
                )
            self._has_warned = True
            return Resolvers()
        # So that other names are still found while the agent is down.
        spare = [host for host, port in self._upstream if port == PORT and not is_loopback(host)]
        # Where the host sets `ndots`, Docker passes on no name without a dot.
        return Resolvers((gateway, *spare[:2]), (f"{app.lower()}.{ZONE}", *self._search))

    def listen(self, sockets: Sockets, app: str | None = None, subnet: str = "") -> None:
        async def begin() -> None:
            self._serving[app] = asyncio.create_task(self._serve(sockets, app, subnet))
            await asyncio.sleep(0)  # so that a cancellation finds it started, and closes them

        asyncio.run_coroutine_threadsafe(begin(), self._loop).result()

    def withdraw(self, app: str | None) -> None:
        async def end() -> None:
            self._has_own_servers.pop(app, None)
            if task := self._serving.pop(app, None):
                task.cancel()
                await asyncio.wait([task])

        asyncio.run_coroutine_threadsafe(end(), self._loop).result()

    async def _serve(self, sockets: Sockets, app: str | None, subnet: str) -> None:
        """Each app has its own bounds, so that none can starve another."""
        tasks, threads = set[asyncio.Task[None]](), ThreadPoolExecutor(_THREADS, "dns")
        respond = partial(self._respond, threads, app)
        admitted = ip_network(subnet, strict=False) if subnet else None

        def admits(sender: Any, most: int) -> bool:
            return len(tasks) < most and (not admitted or ip_address(sender[0]) in admitted)

        def begin(work: Coroutine[Any, Any, None]) -> None:
            tasks.add(task := self._loop.create_task(work))
            task.add_done_callback(tasks.discard)

        async def reply(data: bytes, sender: Any) -> None:
            if response := await respond(data, sender[0], is_datagram=True):
                with suppress(OSError):
                    sockets.datagrams.sendto(response, sender)

        async def converse(connection: socket.socket, sender: Any) -> None:
            reader, writer = await asyncio.open_connection(sock=connection)
            with suppress(OSError, EOFError), closing(writer):
                while True:
                    async with asyncio.timeout(_IDLE_TIMEOUT):
                        data = await reader.readexactly(int.from_bytes(await reader.readexactly(2)))
                        if not (response := await respond(data, sender[0], is_datagram=False)):
                            return
                        writer.write(len(response).to_bytes(2) + response)
                        await writer.drain()

        def on_datagram() -> None:
            with suppress(OSError):
                received = sockets.datagrams.recvfrom(_LARGEST_MESSAGE)
                if admits(received[1], _AT_ONCE):
                    begin(reply(*received))

        def on_connection() -> None:
            with suppress(OSError):
                connection, sender = sockets.streams.accept()
                if admits(sender, _AT_ONCE // 2):  # idle ones must not shut datagrams out
                    begin(converse(connection, sender))
                else:
                    connection.close()

        with ExitStack() as opened:
            opened.callback(threads.shutdown, wait=False, cancel_futures=True)
            opened.callback(lambda: [task.cancel() for task in tasks])
            for each, ready in zip(sockets, (on_datagram, on_connection), strict=True):
                opened.enter_context(each).setblocking(False)
                self._loop.add_reader(each, ready)
                opened.callback(self._loop.remove_reader, each)
            await asyncio.Event().wait()

    async def _respond(
        self, threads: Executor, app: str | None, data: bytes, asker: str, *, is_datagram: bool
    ) -> bytes | None:
        try:
            query = dns.message.from_wire(data)
        except dns.exception.DNSException:
            return None
        if query.flags & dns.flags.QR or query.opcode() != dns.opcode.QUERY:
            return None
        response = None
        if len(query.question) == 1 and query.question[0].rdclass == IN:
            if may_be_a_service(query.question[0].name, app):
                work = partial(answer, query, app, self._lookup)
                response = await self._loop.run_in_executor(threads, work)
            # After a failure Docker asks the container's next server, which is its own.
            if response is None and app and not await self._asks_elsewhere(threads, app, asker):
                response = await self._forwarded(query)
        if response is None:
            response = dns.message.make_response(query)
            response.set_rcode(dns.rcode.SERVFAIL if app else dns.rcode.REFUSED)
        most = max(query.payload, _SMALLEST_DATAGRAM) if is_datagram else _LARGEST_MESSAGE
        return response.to_wire(max_size=most, prefer_truncation=True)

    async def _asks_elsewhere(self, threads: Executor, app: str, asker: str) -> bool:
        test = self._has_own_servers.get(app)
        return test is not None and await self._loop.run_in_executor(threads, test, asker)

    async def _forwarded(self, query: dns.message.Message) -> dns.message.Message | None:
        for host, port in self._upstream:
            with suppress(dns.exception.DNSException, OSError, EOFError):
                asked = dns.asyncquery.udp_with_fallback(query, host, _UPSTREAM_TIMEOUT, port)
                response, _ = await asked
                if response.rcode() not in (dns.rcode.SERVFAIL, dns.rcode.REFUSED):
                    return response
        return None
