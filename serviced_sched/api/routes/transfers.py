"""The WebSocket on which the target of a move receives one volume from its source."""

import asyncio
from contextlib import suppress
from functools import partial
from typing import NoReturn

import anyio
import msgspec
from fastapi import APIRouter, WebSocket

from serviced_sched.agent.agent import Agent
from serviced_sched.agent.transfers import protocol
from serviced_sched.agent.transfers.interface import Incoming
from serviced_sched.agent.transfers.threads import start_thread
from serviced_sched.api.auth import known_callers, presented_certificate, read_bearer
from serviced_sched.api.peers import peer_of
from serviced_sched.api.web_sockets import AcceptedSocket, refuse
from serviced_sched.client.debug_link import Disconnected, first_of, in_thread, receive_in_time
from serviced_sched.model.errors import Blocked, Denied, SchedulerError
from serviced_sched.model.storage import VolumeId
from serviced_sched.runtime.interface import RuntimeFailure, Tool, VolumeAccess

router = APIRouter()


_CHECK_SECONDS = 0.1
_FAREWELL_SECONDS = 5.0
_NOT_ALLOWED = "the move has ended, or a newer connection has taken over"


@router.websocket(protocol.ROUTE)
async def receive_volume(socket: WebSocket) -> None:
    bearer = await read_bearer(socket)
    admit = partial(_admit, socket.app.state.agent, socket, bearer.credentials if bearer else "")
    try:
        incoming = await anyio.to_thread.run_sync(admit)
    except Denied as error:
        # A caller takes `Denied` to mean that it has reached the wrong agent, and shows no reason.
        return await refuse(socket, Blocked(str(error)) if bearer else error)
    except SchedulerError as error:
        return await refuse(socket, error)
    await socket.accept()
    return await _Session(AcceptedSocket(socket), incoming).serve()


def _admit(agent: Agent, socket: WebSocket, secret: str) -> Incoming:
    """Only with an external ensemble can a host that has an identity have a peer without one."""
    caller = None
    if agent.config.identity and (peer_of(socket).certificate or known_callers(agent)):
        caller = presented_certificate(socket).name
    refusal = Denied(f"host {agent.config.name} expects no such data from this caller")
    try:
        number = int(socket.query_params["move"])
        volume = msgspec.json.decode(socket.query_params["volume"], type=VolumeId)
    except (KeyError, ValueError, msgspec.DecodeError):
        raise refusal from None
    if not (agent.worker and secret):
        raise refusal
    incoming = agent.worker.transfers.admit(number, volume, secret)
    if caller not in (None, incoming.source):
        raise refusal
    return incoming


class _Session:
    def __init__(self, socket: AcceptedSocket, incoming: Incoming) -> None:
        self._socket, self._incoming = socket, incoming
        self._tools: asyncio.Queue[Tool] = asyncio.Queue()
        self._received = 0

    async def serve(self) -> None:
        opening = start_thread(self._open)

        async def take_input() -> NoReturn:
            await self._take_input(await in_thread(opening.result))

        try:
            await first_of(take_input(), self._send_output(), self._ping(), self._watch())
        except Disconnected:
            return
        except (RuntimeFailure, msgspec.DecodeError) as error:
            reason = str(error)
        finally:
            start_thread(lambda: opening.result().close())
        # The source closes first, since closing here could discard what it has yet to read.
        with suppress(TimeoutError, Disconnected):
            async with asyncio.timeout(_FAREWELL_SECONDS):
                await self._socket.send(protocol.encode(protocol.Failed(reason)))
                while True:
                    await self._socket.receive()

    def _open(self) -> VolumeAccess:
        store, app, mount = self._incoming.volume
        store.end_access(app, mount)
        return store.open(app, mount, writable=True)

    async def _take_input(self, access: VolumeAccess) -> NoReturn:
        tool = None
        while True:
            frame = await receive_in_time(self._socket)
            self._check_allowed()
            message = frame if isinstance(frame, bytes) else protocol.FROM_SOURCE.decode(frame)
            if isinstance(message, protocol.Run):
                tool = await in_thread(access.run, message.command)
                self._tools.put_nowait(tool)
            elif tool and isinstance(message, bytes):
                await in_thread(tool.write, message)
                self._received += len(message)
            elif tool and isinstance(message, protocol.EndInput):
                await in_thread(tool.close_input)

    async def _send_output(self) -> NoReturn:
        while True:
            tool = await self._tools.get()
            while data := await in_thread(tool.read):
                await self._socket.send(data)
            await self._socket.send(protocol.encode(protocol.Exited(*tool.wait())))

    async def _ping(self) -> NoReturn:
        while True:
            await self._socket.send(protocol.encode(protocol.Ping(self._received)))
            await asyncio.sleep(protocol.PING_SECONDS)

    async def _watch(self) -> NoReturn:
        while True:
            self._check_allowed()
            await asyncio.sleep(_CHECK_SECONDS)

    def _check_allowed(self) -> None:
        if not self._incoming.is_allowed():
            raise RuntimeFailure(_NOT_ALLOWED)
