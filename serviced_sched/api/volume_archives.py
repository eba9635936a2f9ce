"""The agents' parts in a session that exports or imports a volume."""

import asyncio
import logging
import threading
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import NoReturn

import anyio
import msgspec

from serviced_sched.agent.agent import Agent
from serviced_sched.agent.worker.archives import Exporter, Importer
from serviced_sched.client.debug_link import Frame, Link, Socket, Stream, first_of, in_thread
from serviced_sched.model import debug
from serviced_sched.model.access import ADMINISTRATOR, Token
from serviced_sched.model.errors import BadInput, Blocked, Denied, SchedulerError, Unreachable
from serviced_sched.model.units import counted, format_duration, format_size
from serviced_sched.operations.runner import Operations
from serviced_sched.operations.volume_archives import ArchiveOutcome, record_outcome

log = logging.getLogger(__name__)

# A client that is stuck must not keep a service from starting for ever.
STALL_SECONDS = 600.0
_FAILED = "failed"  # The reason may name the volume's files, and viewers read the events.


async def stream_archive(agent: Agent, link: Link, order: debug.VolumeOrder) -> debug.Exited:
    """Carries out the order on the volume's host."""
    if not agent.worker:
        raise Unreachable(f"{agent.config.name} is not a worker at the moment")
    archiver = agent.worker.make_archiver(order)
    stream = link.open_command_stream(has_terminal=False)

    async def work() -> debug.Archived:
        try:
            await in_thread(archiver.start)
            await link.send(order.answer)
            try:
                if isinstance(archiver, Importer):
                    await _receive(archiver, stream)
                else:
                    await _send(archiver, stream)
            except TimeoutError:
                raise Blocked(f"no data has moved for {format_duration(STALL_SECONDS)}") from None
            return await in_thread(archiver.finish)
        finally:
            # The thread goes on if this task is cancelled. Otherwise the answer waits for it.
            closing = threading.Thread(target=archiver.close, name="archive-close")
            closing.start()
            task = asyncio.current_task()
            if not (task and task.cancelling()):
                await in_thread(closing.join)

    await link.send(await first_of(work(), _refuse_messages(link)))
    return debug.Exited(0)


async def _send(exporter: Exporter, stream: Stream) -> None:
    while data := await in_thread(exporter.read):
        async with asyncio.timeout(STALL_SECONDS):
            await stream.write(data)
    await stream.end()


async def _receive(importer: Importer, stream: Stream) -> None:
    async def write(data: bytes, _: bool) -> None:
        deadline.reschedule(asyncio.get_running_loop().time() + STALL_SECONDS)
        await in_thread(importer.write, data)

    async with asyncio.timeout(STALL_SECONDS) as deadline:
        await stream.pass_on(write)


async def _refuse_messages(link: Link) -> NoReturn:
    await link.receive()
    raise BadInput("the session of an archive takes no such message")


async def with_outcome_recorded(
    operations: Operations,
    token: Token,
    link: Link,
    order: debug.VolumeOrder,
    session: Callable[[Link], Awaitable[debug.Exited]],
) -> debug.Exited:
    """Runs the session on a scheduler, and stores an event that says how it ended."""
    socket = _RecordingSocket(link.socket, partial(_record, operations, token, order))
    try:
        return await session(Link(socket))
    except SchedulerError:
        await socket.record(_FAILED)
        raise
    finally:
        await socket.record("was broken off")


class _RecordingSocket:
    """Watches what the client is sent, since the volume's host may not store events."""

    def __init__(self, socket: Socket, store: Callable[[str], None]) -> None:
        self._socket, self._store, self._is_recorded = socket, store, False

    async def send(self, frame: Frame) -> None:
        if isinstance(frame, str):
            with suppress(msgspec.DecodeError):
                match msgspec.json.decode(frame, type=debug.Archived | debug.Failed):
                    case debug.Archived(size, files):
                        await self.record(
                            f"finished, with {counted(files, 'file')} in {format_size(size)}"
                        )
                    case debug.Failed():
                        await self.record(_FAILED)
        await self._socket.send(frame)

    async def receive(self) -> Frame:
        return await self._socket.receive()

    async def record(self, text: str) -> None:
        if not self._is_recorded:
            self._is_recorded = True
            with anyio.CancelScope(shield=True):
                await in_thread(self._store, text)


def _record(operations: Operations, token: Token, order: debug.VolumeOrder, text: str) -> None:
    outcome = ArchiveOutcome(order=order, text=text)
    try:
        try:
            operations.run_unfiltered(record_outcome, outcome, token)
        except Denied:  # The token has been revoked meanwhile.
            operations.run_unfiltered(record_outcome, outcome, ADMINISTRATOR)
    except SchedulerError as error:
        log.warning("could not record how the session of %s ended: %s", order.record.id, error)
