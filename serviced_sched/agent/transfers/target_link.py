"""The source's connection to the target of a move, on which it runs the target's tools."""

import asyncio
import queue
import threading
import time
from collections.abc import Callable
from contextlib import suppress

import msgspec
from websockets.asyncio.client import ClientConnection
from websockets.exceptions import ConnectionClosed

from serviced_sched import __version__
from serviced_sched.agent.calls import AgentVerifier, RemoteAgent
from serviced_sched.agent.transfers import protocol
from serviced_sched.agent.transfers.interface import Destination
from serviced_sched.model.cluster import Member
from serviced_sched.model.errors import SchedulerError
from serviced_sched.runtime.helper.wire import CHUNK_BYTES
from serviced_sched.runtime.interface import RuntimeFailure, ToolResult

SILENCE_SECONDS = 20.0
_WRITES_PER_SECOND = 20  # under a limit on the bandwidth
_LEAST_WRITE = 1024


class TargetLink:
    """It has an event loop on a thread of its own, and any other thread may call it."""

    def __init__(
        self, destination: Destination, verifier: AgentVerifier, on_activity: Callable[[], None]
    ) -> None:
        self.bandwidth = 0
        self._destination, self._on_activity = destination, on_activity
        url, has_identity = destination.contact.url, destination.contact.has_identity
        member = Member("", "", (), url, destination.secret, __version__, 0, 0, has_identity)
        self._agent = RemoteAgent(destination.host, member, verifier)
        self._outgoing: asyncio.Queue[str | bytes] = asyncio.Queue()
        self._changed = threading.Condition()
        self._unsent, self._failure = 0, ""
        self._tool: TargetTool | None = None
        self._next_write = 0.0
        self._loop = asyncio.new_event_loop()
        self._task = self._loop.create_task(self._serve())
        threading.Thread(target=self._run_loop, name="transfer-link", daemon=True).start()

    @property
    def failure(self) -> str:
        """Why the link has ended, or "" while it lasts."""
        return self._failure

    def run(self, request: protocol.Run) -> "TargetTool":
        self._tool = TargetTool(self)
        self.send(protocol.encode(request))
        return self._tool

    def close(self) -> None:
        self._fail("the copy was stopped")
        with suppress(RuntimeError):  # The loop has ended already.
            self._loop.call_soon_threadsafe(self._task.cancel)

    def send(self, frame: str | bytes) -> None:
        """Waits while earlier frames have not left. Raises RuntimeFailure once the link ends."""
        with self._changed:
            self._changed.wait_for(lambda: self._failure or self._unsent <= CHUNK_BYTES)
            if self._failure:
                raise RuntimeFailure(self._failure)
            self._unsent += len(frame)
            self._loop.call_soon_threadsafe(self._outgoing.put_nowait, frame)

    def send_data(self, data: bytes) -> None:
        limit = self.bandwidth
        size = min(max(limit // _WRITES_PER_SECOND, _LEAST_WRITE), CHUNK_BYTES)
        size = size if limit else CHUNK_BYTES
        for start in range(0, len(data), size):
            chunk = data[start : start + size]
            if limit:
                now = time.monotonic()
                began = max(self._next_write, now - 1 / _WRITES_PER_SECOND)
                self._next_write = began + len(chunk) / limit
                with self._changed:
                    self._changed.wait_for(lambda: self._failure, self._next_write - now)
            self.send(chunk)

    def _fail(self, reason: str) -> None:
        with self._changed:
            self._failure = self._failure or reason
            self._changed.notify_all()
        if self._tool:
            self._tool.output.put(RuntimeFailure(self._failure))

    def _run_loop(self) -> None:
        try:
            with suppress(asyncio.CancelledError):
                self._loop.run_until_complete(self._task)
        finally:
            self._fail(f"the connection to host {self._agent.host} broke")
            with asyncio.Runner(loop_factory=lambda: self._loop):
                pass  # Leaving it ends the loop's other tasks, and closes the loop.

    async def _serve(self) -> None:
        volume = msgspec.json.encode(self._destination.volume).decode()
        query: dict[str, str | int] = {"move": self._destination.number, "volume": volume}
        try:
            async with self._agent.websocket(protocol.ROUTE, query=query) as connection:
                sending = asyncio.create_task(self._send_all(connection))
                try:
                    self._fail(await self._receive_all(connection))
                finally:
                    sending.cancel()
                    connection.transport.abort()  # A polite close would wait behind the data.
        except SchedulerError as error:
            self._fail(str(error))

    async def _send_all(self, connection: ClientConnection) -> None:
        with suppress(ConnectionClosed):
            while True:
                try:
                    async with asyncio.timeout(protocol.PING_SECONDS):
                        frame = await self._outgoing.get()
                except TimeoutError:
                    await connection.send(protocol.encode(protocol.Ping()))
                    continue
                await connection.send(frame)
                with self._changed:
                    self._unsent -= len(frame)
                    self._changed.notify_all()

    async def _receive_all(self, connection: ClientConnection) -> str:
        """Returns why the session has ended."""
        host, received = self._agent.host, 0
        while True:
            try:
                async with asyncio.timeout(SILENCE_SECONDS):
                    frame = await connection.recv()
                message = frame if isinstance(frame, bytes) else protocol.FROM_TARGET.decode(frame)
            except TimeoutError:
                return f"host {host} has been silent for {SILENCE_SECONDS:g} s; check the network"
            except ConnectionClosed:
                return f"the connection to host {host} broke"
            except msgspec.DecodeError:
                return f"host {host} speaks another protocol; run one version on both hosts"
            if isinstance(message, protocol.Failed):
                return f"host {host} has ended the copy: {message.reason}"
            if isinstance(message, protocol.Ping):
                if received != (received := message.received):
                    self._on_activity()
            elif self._tool:
                self._on_activity()
                if isinstance(message, protocol.Exited):
                    self._tool.result = ToolResult(message.code, message.errors)
                self._tool.output.put(message if isinstance(message, bytes) else b"")


class TargetTool:
    """A `Tool` that runs on the target."""

    def __init__(self, link: TargetLink) -> None:
        self._link, self._has_ended = link, False
        self.output: queue.SimpleQueue[bytes | RuntimeFailure] = queue.SimpleQueue()
        self.result: ToolResult | None = None  # set as soon as it has exited

    def read(self) -> bytes:
        if self._has_ended:
            return b""
        if isinstance(data := self.output.get(), RuntimeFailure):
            self.output.put(data)
            raise data
        self._has_ended = not data and self.result is not None
        return data

    def write(self, data: bytes) -> None:
        if not self.result:
            self._link.send_data(data)

    def close_input(self) -> None:
        self._link.send(protocol.encode(protocol.EndInput()))

    def wait(self) -> ToolResult:
        while not (self._has_ended and self.result):
            self.read()
        return self.result
