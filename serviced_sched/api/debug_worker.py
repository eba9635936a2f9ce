"""The end of a debugging session on the instance's own host. It carries out a scheduler's order."""

import asyncio
import signal
import socket
import threading
from contextlib import ExitStack, suppress
from typing import NoReturn

from serviced_sched.agent.agent import Agent
from serviced_sched.api.volume_archives import stream_archive
from serviced_sched.api.web_sockets import DebugLimits
from serviced_sched.client.debug_link import Link, Stream, first_of, for_ever, in_thread
from serviced_sched.model import debug
from serviced_sched.model.errors import BadInput, Blocked, SchedulerError, Unreachable
from serviced_sched.runtime.interface import Console, CopyRef, Runtime, RuntimeDown, RuntimeFailure
from serviced_sched.runtime.loopback import HasPrivateNetworks

_Connection = tuple[asyncio.StreamReader, asyncio.StreamWriter]

_LOCALHOST = {socket.AF_INET: "127.0.0.1", socket.AF_INET6: "::1"}
_END_OF_INPUT = b"\x04"  # Ctrl-D
_CONNECT_TIMEOUT = 10.0
_INSTANCE_CHECK_INTERVAL = 1.0


async def carry_out(
    agent: Agent, limits: DebugLimits, link: Link, order: debug.Order | debug.VolumeOrder
) -> debug.Exited:
    """Returns how the command ended. A session that forwards ports ends only with an error."""
    with limits.session_on_host():
        try:
            if isinstance(order, debug.VolumeOrder):
                return await first_of(stream_archive(agent, link, order), link.keep_alive())
            request = order.request
            if isinstance(request, debug.Forward):
                work = _Forwarder(agent, limits, link, order, request.ports).serve()
                return await first_of(work, link.keep_alive())
            running = _run_command(agent, limits, link, order, request)
            return await first_of(running, link.keep_alive())
        except RuntimeFailure as error:
            kind = Unreachable if isinstance(error, RuntimeDown) else Blocked
            raise kind(f"{agent.config.name}: {error}") from error


def _find_instance(agent: Agent, order: debug.Order) -> tuple[Runtime, CopyRef]:
    if found := agent.worker and agent.worker.find(order.serial):
        return found
    instance = order.answer
    raise Blocked(f"{instance.app}.{instance.service}/{instance.index} has left {instance.host}")


async def _run_command(
    agent: Agent,
    limits: DebugLimits,
    link: Link,
    order: debug.Order,
    request: debug.Exec | debug.Run,
) -> debug.Exited:
    runtime, ref = _find_instance(agent, order)
    # A command that has started must be ended, even if the session ends while it starts.
    if isinstance(request, debug.Run):
        opening = asyncio.create_task(in_thread(runtime.take_console, ref))
    else:
        opening = asyncio.create_task(in_thread(runtime.open_console, ref, request))
    limits.open_commands.add(has_ended := threading.Event())

    def close() -> None:
        try:
            if not (opening.cancelled() or opening.exception()):
                opening.result().close()
        finally:
            limits.open_commands.discard(has_ended)
            has_ended.set()

    try:
        console = await asyncio.shield(opening)
        stream = link.open_command_stream(bool(request.terminal))
        await link.send(order.answer)
        return await first_of(
            _send_output(console, stream),
            _take_input(console, stream, bool(request.terminal)),
            _take_messages(console, link),
        )
    finally:
        opening.add_done_callback(lambda _: threading.Thread(target=close, name="hang-up").start())


async def _send_output(console: Console, stream: Stream) -> debug.Exited:
    while output := await in_thread(console.read):
        await stream.write(output.data, output.is_stderr)
    await stream.end()
    return debug.Exited(await in_thread(console.wait))


async def _take_input(console: Console, stream: Stream, has_terminal: bool) -> NoReturn:
    is_within_line = False

    async def write(data: bytes, _: bool) -> None:
        nonlocal is_within_line
        is_within_line = not data.endswith(b"\n")
        await in_thread(console.write, data)

    await stream.pass_on(write)
    if has_terminal:  # Within a line, the first Ctrl-D only hands over that line.
        await in_thread(console.write, _END_OF_INPUT * (2 if is_within_line else 1))
    else:
        await in_thread(console.close_input)
    await for_ever()


async def _take_messages(console: Console, link: Link) -> NoReturn:
    while True:
        match await link.receive():
            case debug.Resize(terminal):
                await in_thread(console.resize, terminal)
            case debug.Signal(name):
                await in_thread(console.signal, signal.Signals[name])
            case _:
                raise BadInput("a command's session takes no such message")


class _Forwarder:
    def __init__(
        self,
        agent: Agent,
        limits: DebugLimits,
        link: Link,
        order: debug.Order,
        ports: tuple[int, ...],
    ) -> None:
        self._agent, self._limits, self._link = agent, limits, link
        self._order, self._ports = order, ports
        self._connections: set[asyncio.Task[None]] = set()
        self._lookups = asyncio.Semaphore(4)  # A burst of connections must not flood the runtime.

    async def serve(self) -> NoReturn:
        _find_instance(self._agent, self._order)
        await self._link.send(self._order.answer)
        try:
            await first_of(self._take_messages(), self._watch_instance())
        finally:
            for connection in self._connections:
                connection.cancel()

    async def _watch_instance(self) -> NoReturn:
        while True:
            await asyncio.sleep(_INSTANCE_CHECK_INTERVAL)
            _find_instance(self._agent, self._order)

    async def _take_messages(self) -> NoReturn:
        while True:
            message = await self._link.receive()
            if not isinstance(message, debug.Connect) or message.stream in self._link.streams:
                raise BadInput("a session that forwards ports takes no such message")
            if message.port not in self._ports:
                raise BadInput(f"this session was not opened for port {message.port}")
            stream = self._link.open_stream(message.stream)
            connection = asyncio.create_task(self._carry(stream, message.port))
            self._connections.add(connection)
            connection.add_done_callback(self._connections.discard)
            await asyncio.sleep(0)  # It is counted before the next one is read.

    async def _carry(self, stream: Stream, port: int) -> None:
        problem = ""
        try:
            with self._limits.connection(), suppress(OSError):
                await stream.splice(*await self._connect(port))
                return await stream.close()
        except (SchedulerError, RuntimeFailure) as error:
            problem = str(error)
        return await stream.close(problem)

    async def _connect(self, port: int) -> _Connection:
        """Looks the address up each time, since a container that has stopped gives it up."""
        async with self._lookups:
            runtime, ref = _find_instance(self._agent, self._order)
            address = await in_thread(runtime.address, ref, port)
        try:
            async with asyncio.timeout(_CONNECT_TIMEOUT):
                with suppress(ConnectionRefusedError):
                    return await asyncio.open_connection(*address)
                return await self._connect_to_localhost(runtime, ref, port)
        except OSError as error:
            raise Blocked(f"cannot connect to port {port}: {str(error) or 'timed out'}") from None

    async def _connect_to_localhost(self, runtime: Runtime, ref: CopyRef, port: int) -> _Connection:
        problem = f"nothing listens on port {port}"
        if not isinstance(runtime, HasPrivateNetworks):
            raise Blocked(f"{problem} of the instance")
        for family, address in _LOCALHOST.items():
            with suppress(OSError), ExitStack() as on_failure:
                try:
                    async with self._lookups:
                        inside = await in_thread(runtime.private_socket, ref, family)
                except RuntimeFailure as error:
                    raise Blocked(f"{problem} at the instance's address, and {error}") from None
                if not inside:
                    break
                on_failure.enter_context(inside).setblocking(False)
                await asyncio.get_running_loop().sock_connect(inside, (address, port))
                on_failure.pop_all()
                return await asyncio.open_connection(sock=inside)
        raise Blocked(f"{problem} of the instance")
