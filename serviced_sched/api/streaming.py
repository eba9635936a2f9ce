"""What long answers share: they start only if they can, and end when their caller's access does."""

import logging
import math
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Generator
from contextlib import closing
from functools import partial
from typing import TypeVar

import anyio
from fastapi.responses import StreamingResponse
from starlette.requests import HTTPConnection
from starlette.types import Receive, Scope, Send

from serviced_sched.agent.agent import Agent
from serviced_sched.agent.calls import RemoteAgent
from serviced_sched.api.auth import AccessCheck
from serviced_sched.model.errors import Denied, SchedulerError

log = logging.getLogger(__name__)

T = TypeVar("T")
Chunks = AsyncGenerator[bytes, None]

_ACCESS_CHECK_INTERVAL = 2.0


async def find_agent(agent: Agent, host: str) -> RemoteAgent:
    """Raises NotFound for an unknown host, and Unreachable if its agent is down."""
    find = partial(RemoteAgent.find, agent.config, agent.store, host)
    return await anyio.to_thread.run_sync(agent.patience.retry, find)


async def run_while_allowed(caller: HTTPConnection, work: Callable[[], Awaitable[T]]) -> T:
    """Runs `work`. Cancels it and raises Denied as soon as the caller has lost access."""
    has_access: AccessCheck = caller.state.has_access

    async def watch() -> None:
        thread = anyio.CapacityLimiter(1)
        while True:
            await anyio.sleep(_ACCESS_CHECK_INTERVAL)
            if not await anyio.to_thread.run_sync(
                has_access, abandon_on_cancel=True, limiter=thread
            ):
                raise Denied("the token is no longer valid, or cannot be checked")

    try:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(watch)
            result = await work()
            tasks.cancel_scope.cancel()
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from errors.exceptions[0].__cause__
    return result


async def read_in_thread(chunks: Generator[bytes, None, None]) -> Chunks:
    """Reads a blocking generator. It must yield often, if only b"", so that it can be closed."""
    # Many readers may stay for a long time, so they must not use other requests' threads.
    thread = anyio.CapacityLimiter(math.inf)
    with closing(chunks):
        while (
            chunk := await anyio.to_thread.run_sync(next, chunks, None, limiter=thread)
        ) is not None:
            yield chunk


async def start_stream(
    caller: HTTPConnection, chunks: Chunks, media_type: str = "application/octet-stream"
) -> StreamingResponse:
    """Reads the first chunk before responding, while an error can still set the status."""
    return _GuardedResponse(caller, await anext(chunks, b""), chunks, media_type)


class _GuardedResponse(StreamingResponse):
    def __init__(self, caller: HTTPConnection, first: bytes, rest: Chunks, kind: str) -> None:
        self._caller, self._first, self._rest = caller, first, rest
        super().__init__(self._all_chunks(), media_type=kind)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await super().__call__(scope, receive, send)
        finally:
            # Otherwise the source would stay open until garbage collection when a reader leaves.
            await self._rest.aclose()

    async def stream_response(self, send: Send) -> None:
        """Sends the chunks. After an error, it leaves the response unfinished.

        The status has already been sent, so that is the only way to tell the reader.
        """
        try:
            await run_while_allowed(self._caller, partial(super().stream_response, send))
        except SchedulerError as error:
            log.warning("a stream was cut short: %s", error)

    async def _all_chunks(self) -> AsyncIterator[bytes]:
        yield self._first
        async for chunk in self._rest:
            yield chunk
