"""The WebSocket through which a joined worker reaches the store. `agent/gateway/` decides."""

import asyncio
import logging
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import msgspec
from fastapi import APIRouter, WebSocket, WebSocketDisconnect
from fastapi.responses import PlainTextResponse

from serviced_sched.agent.gateway.connection import HostConnection
from serviced_sched.agent.gateway.gateway import Gateway
from serviced_sched.api.auth import presented_certificate
from serviced_sched.api.connections import open_file_limit
from serviced_sched.model.errors import Denied
from serviced_sched.security.certificates import Holder
from serviced_sched.store.remote import protocol

log = logging.getLogger(__name__)
router = APIRouter()

# Hosts have threads of their own, so that operators' requests and theirs never delay each other.
_THREADS = ThreadPoolExecutor(32, "gateway")
_CALLS_AT_ONCE = 4  # of one connection; the next is not read until an answer has been sent
_MAX_SOCKETS = 16  # of one host, counting those that are being opened or closed
_HELLO_WAIT = 10.0
_CLOSING_WAIT = 10.0


class HostSockets:
    """Counts the WebSockets that are open, by their hosts' identities."""

    def __init__(self) -> None:
        self._counts, self._total, self._limit = Counter[str](), 0, open_file_limit() // 2

    def refusal(self, holder: Holder) -> str:
        if self._counts[holder.identity] >= _MAX_SOCKETS:
            return f"{holder.name} has too many connections to it"
        if self._total >= self._limit:
            return f"it serves {self._total:,} hosts, and needs a higher `ulimit -n` for more"
        return ""

    @contextmanager
    def counting(self, holder: Holder) -> Iterator[None]:
        self._counts[holder.identity] += 1
        self._total += 1
        try:
            yield
        finally:
            self._total -= 1
            self._counts[holder.identity] -= 1
            if not self._counts[holder.identity]:
                del self._counts[holder.identity]


@router.websocket(protocol.ROUTE)
async def serve_host(socket: WebSocket) -> None:
    gateway, holder = socket.app.state.agent.gateway, None
    with suppress(Denied):
        holder = presented_certificate(socket)
    if not (gateway and holder):
        await socket.close()  # Before `accept`, this answers 403.
        return
    sockets: HostSockets = socket.app.state.host_sockets
    if refusal := sockets.refusal(holder):
        await socket.send_denial_response(PlainTextResponse(refusal, 503))
        return
    with sockets.counting(holder), suppress(WebSocketDisconnect, TimeoutError):
        await socket.accept()
        await _HostSocket(socket, gateway).serve(holder)


class _HostSocket:
    def __init__(self, socket: WebSocket, gateway: Gateway) -> None:
        self._socket, self._gateway = socket, gateway
        self._loop = asyncio.get_running_loop()
        self._notices: asyncio.Queue[protocol.Stale | protocol.Closing] = asyncio.Queue()
        self._free_calls = asyncio.Semaphore(_CALLS_AT_ONCE)
        self._calls: set[asyncio.Task[None]] = set()

    async def serve(self, holder: Holder) -> None:
        hello = await asyncio.wait_for(self._receive(), _HELLO_WAIT)
        if not isinstance(hello, protocol.Hello):
            return
        connection, outcome = await self._loop.run_in_executor(
            _THREADS, self._gateway.connect, holder, hello, self._queue_notice
        )
        await self._send(protocol.Answer(0, outcome))
        if isinstance(outcome, protocol.Failed):
            return
        receiver = asyncio.create_task(self._receive_calls(connection))
        try:
            while isinstance(notice := await self._notices.get(), protocol.Stale):
                await asyncio.wait_for(self._send(notice), connection.session.timeout)
            # The host sends unanswered calls again, so those that have begun must be answered.
            async with asyncio.timeout(_CLOSING_WAIT):
                if self._calls:
                    await asyncio.wait(self._calls)
                await self._send(notice)
                await receiver  # Closing first could discard what the host has yet to read.
        finally:
            connection.end("the connection is closed")
            for task in (receiver, *self._calls):  # A host that never reads would hold them up.
                task.cancel()

    def _queue_notice(self, notice: protocol.Stale | protocol.Closing) -> None:
        with suppress(RuntimeError):  # The server has stopped.
            self._loop.call_soon_threadsafe(self._notices.put_nowait, notice)

    async def _receive_calls(self, connection: HostConnection) -> None:
        try:
            while message := await self._receive():
                self._gateway.hear(connection)
                if not isinstance(message, protocol.Call):
                    await self._send(protocol.Ping())
                    continue
                await self._free_calls.acquire()
                call = asyncio.create_task(self._answer(connection, message))
                self._calls.add(call)
                call.add_done_callback(self._calls.discard)
        finally:
            connection.end("the connection is closed")

    async def _answer(self, connection: HostConnection, call: protocol.Call) -> None:
        outcome: protocol.Outcome = protocol.Failed("unavailable", "it failed; see its log")
        try:
            outcome = await self._loop.run_in_executor(_THREADS, connection.handle, call.request)
        except Exception:
            log.exception("cannot answer %s", connection.holder.name)
        await self._send(protocol.Answer(call.number, outcome))
        self._free_calls.release()

    async def _receive(self) -> protocol.ToGateway | None:
        """Returns None once the host has hung up, or has sent something that is no message."""
        data = (await self._socket.receive()).get("bytes")
        with suppress(msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            return protocol.decode_from_host(data or b"")
        return None

    async def _send(self, message: protocol.ToHost) -> None:
        with suppress(WebSocketDisconnect, RuntimeError):  # The receiver notices that it is closed.
            await self._socket.send_bytes(protocol.encode(message))
