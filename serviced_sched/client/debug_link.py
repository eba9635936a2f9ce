"""Carries a debugging session's messages and streams over one WebSocket. Both ends use it.

A sender may be only one window ahead of what the other end has passed on. So each end always keeps
reading: a slow stream holds up no other, a signal overtakes input that is stuck, and silence always
means that the other end is gone. The agents between the two ends only pass frames on.
"""

import asyncio
import math
import struct
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from socket import SO_LINGER, SOL_SOCKET
from typing import Any, NoReturn, Protocol, TypeVar

import anyio
import msgspec
from websockets.asyncio.client import ClientConnection
from websockets.exceptions import ConnectionClosed, InvalidStatus

from serviced_sched.model import debug
from serviced_sched.model.errors import BadInput, SchedulerError, Unreachable

T = TypeVar("T")
Frame = str | bytes

CHUNK_BYTES = 256 * 1024
# A stream moves one window in each round trip at most. But a host may have a thousand forwarded
# connections, and a terminal shows a whole window of output before the effect of Ctrl-C.
_WINDOW_BYTES, _PIPE_WINDOW_BYTES = 1024**2, 4 * 1024**2
PING_INTERVAL = 5.0
SILENCE_LIMIT = 60.0
# A binary frame starts with its stream's number, and whether its data is a command's stderr.
_HEADER = struct.Struct(">I?")
_DECODER = msgspec.json.Decoder(debug.Message)


class Disconnected(Unreachable):
    """The WebSocket ended before the session did."""


class StreamReset(ConnectionError):
    """The other end has broken one stream off. The message says why, or is empty."""


class Socket(Protocol):
    async def send(self, frame: Frame) -> None:
        """Does nothing once the socket has closed, since earlier frames may still be unread."""

    async def receive(self) -> Frame:
        """Raises Disconnected."""


def error_in(refusal: InvalidStatus) -> SchedulerError | None:
    """Returns the error with which an agent has refused a handshake."""
    with suppress(msgspec.DecodeError, KeyError, TypeError):
        text = msgspec.json.decode(refusal.response.body)["error"]
        return debug.Failed(refusal.response.status_code, str(text)).to_error()
    return None


class DialledSocket:
    def __init__(self, connection: ClientConnection, lost: str) -> None:
        """`lost` is the message for a connection that ends too early."""
        self._connection, self._lost = connection, lost

    async def send(self, frame: Frame) -> None:
        with suppress(ConnectionClosed):
            await self._connection.send(frame)

    async def receive(self) -> Frame:
        try:
            return await self._connection.recv()
        except ConnectionClosed:
            raise Disconnected(self._lost) from None

    async def close(self) -> None:
        await self._connection.close()


async def receive_in_time(socket: Socket) -> Frame:
    try:
        async with asyncio.timeout(SILENCE_LIMIT):
            return await socket.receive()
    except TimeoutError:
        raise Disconnected(
            f"the other end of the session was silent for {SILENCE_LIMIT:g} s"
        ) from None


class Link:
    def __init__(self, socket: Socket) -> None:
        self.socket = socket
        self.streams: dict[int, Stream] = {}

    def open_stream(self, number: int, window: int = _WINDOW_BYTES) -> "Stream":
        self.streams[number] = stream = Stream(self, number, window)
        return stream

    def open_command_stream(self, has_terminal: bool) -> "Stream":
        window = _WINDOW_BYTES if has_terminal else _PIPE_WINDOW_BYTES
        return self.open_stream(debug.COMMAND_STREAM, window)

    async def send(self, message: debug.Message) -> None:
        await self.socket.send(msgspec.json.encode(message).decode())

    async def receive(self) -> debug.Message:
        """Returns the next message that is for no stream. Streams move only during this call."""
        while True:
            frame = await receive_in_time(self.socket)
            try:
                if message := self._deliver(frame):
                    return message
            except (msgspec.DecodeError, struct.error) as error:
                raise BadInput(f"the session cannot use this message: {error}") from None

    async def keep_alive(self) -> NoReturn:
        while True:
            await asyncio.sleep(PING_INTERVAL)
            await self.send(debug.Ping())

    def _deliver(self, frame: Frame) -> debug.Message | None:
        """Frames that were under way when their stream closed are dropped."""
        if isinstance(frame, bytes):
            number, is_stderr = _HEADER.unpack_from(frame)
            if stream := self.streams.get(number):
                stream.take_data(memoryview(frame)[_HEADER.size :], is_stderr)
            return None
        message: debug.Message = _DECODER.decode(frame)
        if isinstance(message, debug.Ack | debug.End | debug.Reset):
            if stream := self.streams.get(message.stream):
                stream.take_message(message)
            return None
        return None if isinstance(message, debug.Ping) else message


class Stream:
    """Bytes in both directions. One task may write to it while another passes on what arrives."""

    def __init__(self, link: Link, number: int, window: int) -> None:
        self._link, self.number = link, number
        self._arrived: asyncio.Queue[tuple[bytearray, bool] | None] = asyncio.Queue()
        self._newest = bytearray(), False
        self._has_ended = False
        self._may_send = self._may_receive = window
        self._was_acked, self._was_reset = asyncio.Event(), asyncio.Event()
        self._reset_error = ""

    async def write(self, data: bytes, is_stderr: bool = False) -> None:
        for start in range(0, len(data), CHUNK_BYTES):
            chunk = data[start : start + CHUNK_BYTES]
            while self._may_send < len(chunk):
                self._was_acked.clear()
                await self._was_acked.wait()
            self._may_send -= len(chunk)
            await self._link.socket.send(_HEADER.pack(self.number, is_stderr) + chunk)

    async def end(self) -> None:
        await self._link.send(debug.End(self.number))

    async def pass_on(self, write: Callable[[bytes, bool], Awaitable[None]]) -> None:
        """Calls `write(data, is_stderr)` with all that arrives, until the other side ends."""
        unacked = 0
        while chunk := await self._arrived.get():
            await write(bytes(chunk[0]), chunk[1])
            unacked += len(chunk[0])
            if unacked >= CHUNK_BYTES:
                self._may_receive += unacked
                await self._link.send(debug.Ack(self.number, unacked))
                unacked = 0

    async def splice(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Joins it to a TCP connection, until both directions have ended. Raises OSError."""

        async def send_all() -> None:
            while data := await reader.read(CHUNK_BYTES):
                await self.write(data)
            await self.end()

        async def write(data: bytes, _: bool) -> None:
            writer.write(data)
            await writer.drain()

        async def receive_all() -> None:
            await self.pass_on(write)
            if self._was_reset.is_set():
                raise StreamReset(self._reset_error)
            writer.write_eof()

        async def wait_for_reset() -> None:
            """This catches a reset that follows the end, such as from a client that has exited."""
            await asyncio.wait([receiving])
            receiving.result()
            await self._was_reset.wait()
            raise StreamReset(self._reset_error)

        async def finish_both() -> None:
            await send_all()
            await asyncio.shield(receiving)

        receiving = asyncio.create_task(receive_all())
        try:
            await first_of(wait_for_reset(), finish_both())
        except BaseException:
            receiving.cancel()
            abort(writer)
            raise
        writer.close()

    async def close(self, error: str | None = None) -> None:
        """Forgets the stream. With an error, even an empty one, it also breaks it off."""
        del self._link.streams[self.number]
        if error is not None and not self._was_reset.is_set():
            await self._link.send(debug.Reset(self.number, error))

    def take_data(self, data: memoryview, is_stderr: bool) -> None:
        self._may_receive -= len(data)
        if self._may_receive < 0:
            raise BadInput("the session was sent more data than it had acknowledged room for")
        if not data or self._has_ended:
            return
        # Joining what waits saves a change of threads for each of a program's small writes.
        # Joining a whole window would leave the sender idle until all of that was passed on.
        is_full = len(self._newest[0]) >= CHUNK_BYTES
        if self._arrived.empty() or is_full or self._newest[1] != is_stderr:
            self._newest = bytearray(), is_stderr
            self._arrived.put_nowait(self._newest)
        self._newest[0].extend(data)

    def take_message(self, message: debug.Ack | debug.End | debug.Reset) -> None:
        if isinstance(message, debug.Ack):
            self._may_send += message.size
            self._was_acked.set()
            return
        if isinstance(message, debug.Reset):
            self._reset_error = message.error
            self._was_reset.set()
        if not self._has_ended:
            self._has_ended = True
            self._arrived.put_nowait(None)


def abort(writer: asyncio.StreamWriter) -> None:
    """Resets a TCP connection. An ordinary close would look like the end of complete data."""
    with suppress(OSError):
        no_linger = struct.pack("ii", 1, 0)
        writer.get_extra_info("socket").setsockopt(SOL_SOCKET, SO_LINGER, no_linger)
    writer.transport.abort()


async def first_of(*coroutines: Coroutine[Any, Any, T]) -> T:
    """Gives the result or the error of the first to end, once the others have been cancelled."""
    tasks = [asyncio.create_task(each) for each in coroutines]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    return next(task for task in tasks if task in done).result()


async def for_ever() -> NoReturn:
    while True:
        await asyncio.Event().wait()


async def in_thread(function: Callable[..., T], *arguments: object) -> T:
    """Calls a function that may block for hours, so it takes no thread that requests need."""
    return await anyio.to_thread.run_sync(
        function, *arguments, abandon_on_cancel=True, limiter=anyio.CapacityLimiter(math.inf)
    )
