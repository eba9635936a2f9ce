"""Serves and forwards DNS over UDP and TCP, with limits for each group of clients.

The network daemon uses this too, so it imports nothing from the store or the runtimes.
"""

import asyncio
import socket
from collections import defaultdict
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from contextlib import ExitStack, closing, suppress
from typing import Any, NamedTuple

import dns.asyncquery
import dns.exception
import dns.flags
import dns.message
import dns.opcode
import dns.rcode
import dns.resolver
from dns.message import Message
from dns.rdataclass import IN

PORT = 53  # Docker cannot use a DNS server on another port
Address = tuple[str, int]

# Takes a client's IP address, and returns its group, or None to ignore it. It must not block.
Admit = Callable[[str], str | None]
# Takes a query with one question of class IN, and the client's IP address. None sends SERVFAIL.
Respond = Callable[[Message, str], Awaitable[Message | None]]

_MAX_PER_GROUP = 256  # queries and connections at once; more are dropped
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
    """Returns the host's DNS servers and search domains.

    The servers that systemd-resolved uses come after its own stub.
    """
    servers, domains = list[Address](), list[str]()
    for path in ("/etc/resolv.conf", "/run/systemd/resolve/resolv.conf"):
        with suppress(dns.exception.DNSException, ValueError):
            resolver = dns.resolver.Resolver(path)
            servers += ((str(each), PORT) for each in resolver.nameservers)
            domains += (each.to_text(omit_final_dot=True) for each in resolver.search)
    return list(dict.fromkeys(servers)), list(dict.fromkeys(domains))


async def serve(sockets: Sockets, admit: Admit, respond: Respond) -> None:
    """Answers until cancelled, and then closes the sockets.

    Each group has its own limits, so that none can starve another.
    """
    loop = asyncio.get_running_loop()
    running: dict[str, set[asyncio.Task[None]]] = defaultdict(set)  # by group

    def group_with_room(sender: Any, limit: int) -> str | None:
        group = admit(sender[0])
        return group if group is not None and len(running.get(group, ())) < limit else None

    def begin(group: str, work: Coroutine[Any, Any, None]) -> None:
        def forget(task: asyncio.Task[None]) -> None:
            running[group].discard(task)
            if not running[group]:
                del running[group]

        running[group].add(task := loop.create_task(work))
        task.add_done_callback(forget)

    async def reply(data: bytes, sender: Any) -> None:
        if response := await _response_to(data, sender[0], respond, is_datagram=True):
            with suppress(OSError):
                sockets.datagrams.sendto(response, sender)

    def on_datagram() -> None:
        with suppress(OSError):
            data, sender = sockets.datagrams.recvfrom(_LARGEST_MESSAGE)
            if (group := group_with_room(sender, _MAX_PER_GROUP)) is not None:
                begin(group, reply(data, sender))

    def on_connection() -> None:
        with suppress(OSError):
            connection, sender = sockets.streams.accept()
            # Connections get only half of the limit, so that idle ones cannot block datagrams.
            if (group := group_with_room(sender, _MAX_PER_GROUP // 2)) is not None:
                begin(group, _serve_connection(connection, sender[0], respond))
            else:
                connection.close()

    with ExitStack() as opened:
        opened.callback(lambda: [task.cancel() for tasks in running.values() for task in tasks])
        for each, ready in zip(sockets, (on_datagram, on_connection), strict=True):
            opened.enter_context(each).setblocking(False)
            loop.add_reader(each, ready)
            opened.callback(loop.remove_reader, each)
        await asyncio.Event().wait()


async def forward(query: Message, upstream: Sequence[Address]) -> Message | None:
    """Returns the response of the first server that gives one, or None if they all fail."""
    for host, port in upstream:
        with suppress(dns.exception.DNSException, OSError, EOFError):
            request = dns.asyncquery.udp_with_fallback(query, host, _UPSTREAM_TIMEOUT, port)
            response, _ = await request
            if response.rcode() not in (dns.rcode.SERVFAIL, dns.rcode.REFUSED):
                return response
    return None


def empty_response(query: Message, rcode: dns.rcode.Rcode) -> Message:
    response = dns.message.make_response(query, recursion_available=rcode != dns.rcode.REFUSED)
    response.set_rcode(rcode)
    return response


async def _serve_connection(connection: socket.socket, client: str, respond: Respond) -> None:
    reader, writer = await asyncio.open_connection(sock=connection)
    with suppress(OSError, EOFError), closing(writer):
        while True:
            async with asyncio.timeout(_IDLE_TIMEOUT):
                data = await reader.readexactly(int.from_bytes(await reader.readexactly(2)))
                if not (response := await _response_to(data, client, respond, is_datagram=False)):
                    return
                writer.write(len(response).to_bytes(2) + response)
                await writer.drain()


async def _response_to(
    data: bytes, client: str, respond: Respond, *, is_datagram: bool
) -> bytes | None:
    try:
        query = dns.message.from_wire(data)
    except dns.exception.DNSException:
        return None
    if query.flags & dns.flags.QR or query.opcode() != dns.opcode.QUERY:
        return None
    response: Message | None
    if len(query.question) != 1 or query.question[0].rdclass != IN:
        response = empty_response(query, dns.rcode.REFUSED)
    else:
        response = await respond(query, client)
    response = response or empty_response(query, dns.rcode.SERVFAIL)
    limit = max(query.payload, _SMALLEST_DATAGRAM) if is_datagram else _LARGEST_MESSAGE
    return response.to_wire(max_size=limit, prefer_truncation=True)
