"""What the routes of debugging sessions share: answering a WebSocket, and relaying one."""

import asyncio
import threading
import time
from collections import Counter
from collections.abc import Coroutine, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any, NoReturn

import msgspec
from fastapi import WebSocket, WebSocketDisconnect

from serviced_sched.api.connections import open_file_limit
from serviced_sched.api.errors import handle_error
from serviced_sched.client import debug_link
from serviced_sched.client.debug_link import Disconnected, Frame, Socket, first_of, receive_in_time
from serviced_sched.model import debug
from serviced_sched.model.errors import Blocked, SchedulerError


class AcceptedSocket:
    def __init__(self, socket: WebSocket) -> None:
        self._socket, self._is_closed = socket, False

    async def send(self, frame: Frame) -> None:
        kind = "text" if isinstance(frame, str) else "bytes"
        with suppress(WebSocketDisconnect, RuntimeError):
            await self._socket.send({"type": "websocket.send", kind: frame})

    async def receive(self) -> Frame:
        if not self._is_closed:
            try:
                message = await self._socket.receive()
            except AttributeError:
                # uvicorn resumes reading once its queue is empty. Python's TLS transport raises
                # this if the connection has broken meanwhile.
                message = {"type": "websocket.disconnect"}
            if message["type"] == "websocket.receive":
                text: str | None = message.get("text")
                return bytes(message["bytes"]) if text is None else text
        self._is_closed = True
        raise Disconnected("the client has gone")

    async def finish(self, session: Coroutine[Any, Any, debug.Exited]) -> None:
        """Runs the session, and sends its outcome.

        The caller closes first, since closing here could discard what it has yet to read.
        """
        outcome: debug.Exited | debug.Failed
        try:
            outcome = await session
        except SchedulerError as error:
            outcome = debug.Failed.of(error)
        with suppress(TimeoutError, Disconnected):
            async with asyncio.timeout(debug_link.SILENCE_LIMIT):
                await self.send(msgspec.json.encode(outcome).decode())
                while True:
                    await self.receive()


async def refuse(socket: WebSocket, error: SchedulerError) -> None:
    """Answers the handshake as any other route would answer with that error."""
    with suppress(WebSocketDisconnect, OSError):
        await socket.send_denial_response(await handle_error(socket, error))


async def relay(one: Socket, other: Socket) -> NoReturn:
    """Passes frames both ways. Raises Disconnected when either side has ended."""

    async def copy(source: Socket, destination: Socket) -> NoReturn:
        while True:
            await destination.send(await receive_in_time(source))

    await first_of(copy(one, other), copy(other, one))


class DebugLimits:
    """Counts what debugging holds open on one agent, so that it never starves the agent's work."""

    def __init__(self) -> None:
        self._counts = Counter[str]()
        self.open_commands: set[threading.Event] = set()  # Each is set once its command has ended.
        files = open_file_limit()
        self._sessions, self._connections = min(files // 16, 256), min(files // 4, 1024)

    def wait_for_commands(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        for has_ended in self.open_commands.copy():
            has_ended.wait(deadline - time.monotonic())

    @contextmanager
    def session_of(self, token: str) -> Iterator[None]:
        with (
            self._hold("sessions through this agent", self._sessions),
            self._hold(f"sessions of token {token} through this agent", self._sessions // 2),
        ):
            yield

    def session_on_host(self) -> AbstractContextManager[None]:
        return self._hold("sessions on the instance's host", self._sessions)

    def connection(self) -> AbstractContextManager[None]:
        return self._hold("forwarded connections on the instance's host", self._connections)

    @contextmanager
    def _hold(self, what: str, limit: int) -> Iterator[None]:
        if self._counts[what] >= limit:
            raise Blocked(f"there are {limit} {what}, which is the limit; end some first")
        self._counts[what] += 1
        try:
            yield
        finally:
            self._counts -= Counter([what])
