"""The sockets on which an agent answers DNS: one for each app's network, and one for outsiders."""

import asyncio
import logging
import socket
import threading
from collections.abc import Coroutine, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from functools import partial
from typing import Any, NamedTuple

import dns.asyncquery
import dns.exception
import dns.flags
import dns.message
import dns.opcode
import dns.rcode
import dns.resolver
from dns.rdataclass import IN

from serviced_sched.agent.names.answers import Lookup, answer
from serviced_sched.model.discovery import is_loopback

log = logging.getLogger(__name__)

PORT = 53  # Docker can be pointed at no other
Address = tuple[str, int]

_AT_ONCE = 256  # queries and connections; more are dropped
_THREADS = 16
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


def system_resolvers() -> list[Address]:
    try:
        return [(str(each), PORT) for each in dns.resolver.Resolver().nameservers]
    except (dns.exception.DNSException, ValueError):
        return []


class NameServer:
    """Only containers have other names passed upstream, so it is no open resolver."""

    def __init__(self, lookup: Lookup, upstream: Sequence[Address]) -> None:
        self._lookup, self._upstream = lookup, upstream
        self._serving: dict[str | None, asyncio.Task[None]] = {}  # by app
        self._tasks: set[asyncio.Task[Any]] = set()
        self._threads = ThreadPoolExecutor(_THREADS, "dns")
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, name="dns", daemon=True).start()

    def serve(self, app: str, address: str) -> list[str]:
        """The resolvers to give the app's containers: none, if it cannot listen there."""
        self.withdraw(app)
        try:
            self.listen(bind(address, PORT), app)
        except OSError as error:
            log.warning(
                "app %s will not find services on other hosts by name: cannot answer DNS at %s:%d "
                "(%s); run the agent as root on the host's network, or pass --no-dns",
                *(app, address, PORT, error.strerror),
            )
            return []
        # So that other names are still found while the agent is down.
        spare = [host for host, port in self._upstream if port == PORT and not is_loopback(host)]
        return [address, *spare[:2]]

    def listen(self, sockets: Sockets, app: str | None = None) -> None:
        async def begin() -> None:
            self._serving[app] = asyncio.create_task(self._serve(sockets, app))
            await asyncio.sleep(0)  # so that a cancellation finds it started, and closes them

        asyncio.run_coroutine_threadsafe(begin(), self._loop).result()

    def withdraw(self, app: str | None) -> None:
        async def end() -> None:
            if task := self._serving.pop(app, None):
                task.cancel()
                await asyncio.wait([task])

        asyncio.run_coroutine_threadsafe(end(), self._loop).result()

    async def _serve(self, sockets: Sockets, app: str | None) -> None:
        async def reply(data: bytes, sender: Any) -> None:
            if response := await self._respond(data, app, is_datagram=True):
                with suppress(OSError):
                    sockets.datagrams.sendto(response, sender)

        async def converse(connection: socket.socket) -> None:
            reader, writer = await asyncio.open_connection(sock=connection)
            with suppress(OSError, EOFError), closing(writer):
                while True:
                    async with asyncio.timeout(_IDLE_TIMEOUT):
                        data = await reader.readexactly(int.from_bytes(await reader.readexactly(2)))
                        if not (response := await self._respond(data, app, is_datagram=False)):
                            return
                        writer.write(len(response).to_bytes(2) + response)
                        await writer.drain()

        def on_datagram() -> None:
            with suppress(OSError):
                received = sockets.datagrams.recvfrom(_LARGEST_MESSAGE)
                if len(self._tasks) < _AT_ONCE:
                    self._keep(reply(*received))

        def on_connection() -> None:
            with suppress(OSError):
                connection, _ = sockets.streams.accept()
                if len(self._tasks) < _AT_ONCE // 2:  # idle ones must not shut datagrams out
                    self._keep(converse(connection))
                else:
                    connection.close()

        with ExitStack() as opened:
            for each, ready in zip(sockets, (on_datagram, on_connection), strict=True):
                opened.enter_context(each).setblocking(False)
                self._loop.add_reader(each, ready)
                opened.callback(self._loop.remove_reader, each)
            await asyncio.Event().wait()

    def _keep(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := self._loop.create_task(work))
        task.add_done_callback(self._tasks.discard)

    async def _respond(self, data: bytes, app: str | None, *, is_datagram: bool) -> bytes | None:
        try:
            query = dns.message.from_wire(data)
        except dns.exception.DNSException:
            return None
        if query.flags & dns.flags.QR or query.opcode() != dns.opcode.QUERY:
            return None
        response = None
        if len(query.question) == 1 and query.question[0].rdclass == IN:
            work = partial(answer, query, app, self._lookup)
            response = await self._loop.run_in_executor(self._threads, work)
            if response is None and app:
                response = await self._forwarded(query)
        if response is None:
            response = dns.message.make_response(query)
            response.set_rcode(dns.rcode.SERVFAIL if app else dns.rcode.REFUSED)
        most = max(query.payload, _SMALLEST_DATAGRAM) if is_datagram else _LARGEST_MESSAGE
        return response.to_wire(max_size=most, prefer_truncation=True)

    async def _forwarded(self, query: dns.message.Message) -> dns.message.Message | None:
        for host, port in self._upstream:
            with suppress(dns.exception.DNSException, OSError, EOFError):
                asked = dns.asyncquery.udp_with_fallback(query, host, _UPSTREAM_TIMEOUT, port)
                response, _ = await asked
                if response.rcode() not in (dns.rcode.SERVFAIL, dns.rcode.REFUSED):
                    return response
        return None
