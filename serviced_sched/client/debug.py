"""The client's end of a debugging session. It runs a command, or forwards ports."""

import asyncio
import socket
from collections.abc import AsyncIterator, Callable, Coroutine, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from functools import partial
from io import BytesIO
from itertools import count
from typing import IO, Any, BinaryIO, NamedTuple, NoReturn, TypedDict, TypeVar

import msgspec
from websockets.exceptions import InvalidStatus, WebSocketException

from serviced_sched.client.connection import Connection
from serviced_sched.client.debug_link import (
    CHUNK_BYTES,
    DialledSocket,
    Link,
    Stream,
    StreamReset,
    abort,
    error_in,
    first_of,
    for_ever,
    in_thread,
)
from serviced_sched.model import debug
from serviced_sched.model.debug import CommandResult
from serviced_sched.model.errors import BadInput, Denied, Unreachable
from serviced_sched.security.dial import Dial

T = TypeVar("T")

_MAX_REQUEST_BYTES = 512 * 1024
_PROBE_TIMEOUT = 5.0


class CommandOptions(TypedDict, total=False):
    """The keyword arguments of the `Client` methods that run a command."""

    stdin: bytes | BinaryIO  # By default the input is empty.
    stdout: BinaryIO  # By default the output is collected in the result.
    stderr: BinaryIO
    action: str  # The command is then further arguments for this one of the service's `actions`.
    user: str
    working_dir: str
    environment: dict[str, str]


class Streams(NamedTuple):
    """Where a command's input comes from, and where its output goes. These functions may block."""

    read: Callable[[int], bytes]  # returns nothing at the end
    write_stdout: Callable[[bytes], object]
    write_stderr: Callable[[bytes], object]


class Session:
    """A session that has started. Its `link` takes `Resize` and `Signal` messages."""

    def __init__(self, link: Link, instance: debug.Started) -> None:
        self.link, self.instance = link, instance

    async def run_command(self, streams: Streams, *, has_terminal: bool = False) -> int:
        """Returns the exit code, once all the output is written."""
        stream = self.link.open_command_stream(has_terminal)

        async def send_input() -> NoReturn:
            while data := await in_thread(streams.read, CHUNK_BYTES):
                await stream.write(data)
            await stream.end()
            await for_ever()

        async def write(data: bytes, is_stderr: bool) -> None:
            await in_thread(streams.write_stderr if is_stderr else streams.write_stdout, data)

        async def fail_with_output() -> NoReturn:
            await asyncio.shield(output)
            await for_ever()

        output = asyncio.create_task(stream.pass_on(write))
        try:
            exited = await first_of(
                expect(self.link, debug.Exited),
                send_input(),
                fail_with_output(),
                self.link.keep_alive(),
            )
            await output
        finally:
            output.cancel()
        return exited.exit_code

    async def forward(
        self, listeners: Mapping[socket.socket, int], warn: Callable[[str], None]
    ) -> NoReturn:
        """Carries each listener's connections to its remote port, until the session fails."""
        numbers, room = count(), asyncio.Semaphore(debug.MAX_CONNECTIONS)
        connections: set[asyncio.Task[None]] = set()

        async def accept(listener: socket.socket, port: int) -> NoReturn:
            listener.setblocking(False)
            while True:
                accepted, _ = await asyncio.get_running_loop().sock_accept(listener)
                ends = await asyncio.open_connection(sock=accepted)
                try:
                    await room.acquire()  # Further connections wait in the kernel's queue.
                except BaseException:
                    abort(ends[1])
                    raise
                stream = self.link.open_stream(next(numbers))
                connections.add(task := asyncio.create_task(carry(stream, port, *ends)))
                task.add_done_callback(connections.discard)

        async def carry(
            stream: Stream, port: int, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
        ) -> None:
            try:
                await self.link.send(debug.Connect(stream.number, port))
                await stream.splice(reader, writer)
            except OSError as error:
                if isinstance(error, StreamReset) and str(error):
                    warn(str(error))
                await stream.close("")
            else:
                await stream.close()
            room.release()

        accepting = (accept(*each) for each in listeners.items())
        try:
            await first_of(expect(self.link, debug.Exited), self.link.keep_alive(), *accepting)
        finally:
            for task in connections:
                task.cancel()
            await asyncio.gather(*connections, return_exceptions=True)
        raise Unreachable("the agent ended the session")


@asynccontextmanager
async def open_session(
    connection: Connection,
    request: debug.Request,
    on_wait: Callable[[str], None] = lambda reason: None,
) -> AsyncIterator[Session]:
    """Starts a session. Leaving it ends a command that still runs."""
    async with open_link(connection, request) as link:
        yield Session(link, await first_of(expect(link, debug.Started, on_wait), link.keep_alive()))


@asynccontextmanager
async def open_link(connection: Connection, request: debug.Request) -> AsyncIterator[Link]:
    """Sends the request that begins a session."""
    text = _encode(request)
    socket = await _dial(connection)
    try:
        await socket.send(text)
        yield Link(socket)
    finally:
        await socket.close()


def run_to_end(
    connection: Connection,
    make_request: Callable[..., debug.Request],
    command: Sequence[str],
    options: CommandOptions,
) -> CommandResult:
    """Runs a command, and collects the output that is given no file."""
    if isinstance(command, str):
        raise BadInput(f"give the command as a list of words, such as ['sh', '-c', {command!r}]")
    settings: dict[str, Any] = dict(options)
    out, err, stdin = BytesIO(), BytesIO(), settings.pop("stdin", b"")
    source = BytesIO(stdin) if isinstance(stdin, bytes) else stdin
    files = settings.pop("stdout", out), settings.pop("stderr", err)
    request = make_request(command=tuple(command), **settings)
    streams = Streams(source.read, *(partial(write_all, file) for file in files))

    async def run() -> int:
        async with open_session(connection, request) as session:
            return await session.run_command(streams)

    return CommandResult(run_in_own_loop(run()), out.getvalue(), err.getvalue())


def write_all(file: IO[bytes], data: bytes) -> None:
    """A file with no buffer may take only a part."""
    while data:
        data = data[file.write(data) :]
    file.flush()


def run_in_own_loop(coroutine: Coroutine[Any, Any, T]) -> T:
    """Uses another thread, since the caller's may be running a loop already."""
    loop = asyncio.new_event_loop()
    task = loop.create_task(coroutine)

    def run() -> T:
        with asyncio.Runner(loop_factory=lambda: loop):
            return loop.run_until_complete(task)

    with ThreadPoolExecutor(1) as pool:
        try:
            return pool.submit(run).result()
        finally:
            with suppress(RuntimeError):  # The loop has closed, unless the caller was interrupted.
                loop.call_soon_threadsafe(task.cancel)


async def _dial(connection: Connection) -> DialledSocket:
    """Tries each agent. Nothing is started before the request is sent, so that is safe."""
    failures: dict[str, Unreachable] = {}
    while True:
        server = await in_thread(connection.choose_server, False, failures)
        try:
            return await _dial_agent(connection, server)
        except Unreachable as error:
            failures[server] = error


async def _dial_agent(connection: Connection, server: str) -> DialledSocket:
    destination, is_tls = connection.destination, server.startswith("https:")
    try:
        opened = await Dial(
            server + debug.ROUTE,
            destination.token,
            ssl=(destination.tls() or True) if is_tls else None,
            proxy=True if connection.may_use_proxy(server) else None,
            open_timeout=connection.timeout,
        )
    except InvalidStatus as refusal:
        if not (error := error_in(refusal)):
            raise Unreachable(
                f"{server} refused the WebSocket (HTTP {refusal.response.status_code}); it is an "
                "older agent, or a proxy that does not pass WebSockets on"
            ) from None
        if type(error) is Denied:
            raise Denied(f"{error}{destination.explain_denial()}") from None
        raise error from None
    except (OSError, WebSocketException) as error:
        await in_thread(connection.probe, server, _PROBE_TIMEOUT)  # It explains most failures.
        raise Unreachable(f"{server} did not open a WebSocket ({error!r})") from error
    return DialledSocket(opened, f"the connection to {server} broke before the session had ended")


def _encode(request: debug.Request) -> str:
    try:
        encoded = msgspec.json.encode(request)
    except UnicodeEncodeError as error:
        raise BadInput(f"{error.object[error.start]!r} is not UTF-8 text; remove it") from None
    if len(encoded) > _MAX_REQUEST_BYTES:
        raise BadInput("the command and its variables are too long; pass data on standard input")
    return encoded.decode()


async def expect(link: Link, kind: type[T], on_wait: Callable[[str], None] | None = None) -> T:
    while isinstance(message := await link.receive(), debug.Waiting) and on_wait:
        on_wait(message.reason)
    if isinstance(message, debug.Failed):
        raise message.to_error()
    if not isinstance(message, kind):
        raise Unreachable("the agent sent a message out of turn; see its log")
    return message
