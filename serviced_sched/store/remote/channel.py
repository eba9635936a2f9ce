"""Keeps one WebSocket open to any of the schedulers, and moves to another when that one fails.

With a session timeout of T, the host sends a ping every T/4, and gives up on a scheduler that says
nothing before the next. That leaves it T/2 to reach another one before its session ends.
"""

import asyncio
import logging
import random
import secrets
import ssl
import threading
import time
from collections.abc import Callable, Collection
from concurrent.futures import CancelledError
from contextlib import suppress
from itertools import count

import msgspec
from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import InvalidMessage, InvalidStatus, WebSocketException

from serviced_sched.model.errors import BadInput
from serviced_sched.model.identity import way_back
from serviced_sched.security.identity_folder import IdentityFolder
from serviced_sched.store.interface import StoreUnavailable
from serviced_sched.store.remote import protocol
from serviced_sched.store.remote.protocol import (
    Answer,
    CertificateExpired,
    Failed,
    HostRemoved,
    NotCarriedOut,
    Outcome,
    Request,
)

log = logging.getLogger(__name__)

_FIRST_PAUSE = 0.1  # between two rounds of the schedulers; it doubles up to T/4
_MIN_CONNECT_WAIT = 1.0
_LOG_AGAIN_AFTER = 60.0
_CONNECTION_ERRORS = (OSError, WebSocketException, msgspec.DecodeError)
# A server that refuses a client's certificate may only hang up, with no alert.
_HANDSHAKE_ERRORS = (ssl.SSLError, InvalidMessage)


class WebSocketChannel:
    """Runs an event loop on a thread of its own. Any other thread may call the public methods."""

    def __init__(
        self,
        folder: IdentityFolder,
        session_timeout: float,
        on_stale: Callable[[Collection[str] | None], None],
    ) -> None:
        self._folder, self._timeout, self._on_stale = folder, session_timeout, on_stale
        self._client, self._attempts = secrets.token_hex(8), count()
        self._link: _Link | None = None
        # This is None while there is a link, and while an orderly change of links is under way.
        self._problem: StoreUnavailable | None = StoreUnavailable("not connected to a scheduler")
        self._last_url = ""
        self._logged: tuple[str, float] = "", 0.0
        self._changed = asyncio.Condition()
        self._is_closed = False
        self._loop = asyncio.new_event_loop()
        self._task = self._loop.create_task(self._stay_connected())
        threading.Thread(target=self._run, name="gateway-client", daemon=True).start()

    def check_connected(self) -> None:
        if self._is_closed:
            raise StoreUnavailable("the store is closed")
        if problem := self._problem:
            raise type(problem)(*problem.args)

    def call(self, request: Request) -> Outcome:
        self.check_connected()
        call = self._call(request)
        try:
            return asyncio.run_coroutine_threadsafe(call, self._loop).result(self._timeout)
        except (RuntimeError, CancelledError, TimeoutError):  # Another thread has ended the loop.
            raise StoreUnavailable("the store is closed") from None

    def close(self) -> None:
        self._is_closed = True
        with suppress(RuntimeError):  # It was closed before.
            self._loop.call_soon_threadsafe(self._task.cancel)

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop), suppress(asyncio.CancelledError):
            self._loop.run_until_complete(self._task)

    async def _call(self, request: Request) -> Outcome:
        link = None
        try:
            async with asyncio.timeout(self._timeout / 2):
                while True:
                    link = await self._next_link(after=link)
                    with suppress(NotCarriedOut):
                        return await link.call(request)
        except TimeoutError:
            if link:  # Its scheduler may be cut off from ZooKeeper, and not know it yet.
                link.abort("it did not answer in time")
            raise StoreUnavailable("the scheduler did not answer in time") from None

    async def _next_link(self, after: "_Link | None") -> "_Link":
        async with self._changed:
            await self._changed.wait_for(lambda: self._problem or self._link not in (None, after))
        self.check_connected()
        assert self._link
        return self._link

    async def _stay_connected(self) -> None:
        rounds = 0  # that have failed in a row
        while not isinstance(self._problem, HostRemoved):
            try:
                await self._use(await self._connect_to_any(rounds))
                rounds = 0
            except StoreUnavailable as problem:
                rounds += 1
                self._log(str(problem))
                await self._change(None, problem)
            pause = min(_FIRST_PAUSE * 2 ** min(rounds, 20), self._timeout / 4)
            await asyncio.sleep(pause * random.random())  # Hosts must not all return at once.
        await asyncio.Future()  # The loop still serves calls that are on their way.

    async def _use(self, link: "_Link") -> None:
        """Returns when there is no link any more. A renewed certificate gets a new link."""
        if self._problem:
            log.info("connected to the scheduler at %s", link.url)
        try:
            await self._change(link, None)
            while not link.end:
                await link.ping(self._timeout / 4)
                if link.certificate != self._certificate_stamp() and not link.end:
                    with suppress(StoreUnavailable):  # The old link still works.
                        old, link = link, await self._connect(link.url, self._timeout / 4)
                        await self._change(link, None)
                        self._loop.call_later(self._timeout / 2, old.abort, "it was replaced")
        finally:
            link.abort("the store is closed")
        if link.was_closed_in_order:  # Calls wait for the next link, and so do not fail.
            await self._change(None, None)
        else:
            log.warning("lost the scheduler at %s: %s", link.url, link.end)
            await self._change(None, StoreUnavailable(f"lost the scheduler at {link.url}"))

    async def _change(self, link: "_Link | None", problem: StoreUnavailable | None) -> None:
        is_news = link or self._link or type(problem) is not type(self._problem)
        self._link, self._problem = link, problem
        async with self._changed:
            self._changed.notify_all()
        if is_news:
            self._on_stale(None)

    async def _connect_to_any(self, failed_rounds: int) -> "_Link":
        try:
            urls, holder = list(self._folder.enrolment().schedulers), self._folder.holder()
        except BadInput as error:
            raise StoreUnavailable(str(error)) from None
        random.shuffle(urls)
        urls.sort(key=lambda url: url == self._last_url)
        # Connecting may be merely slow, and must get the time to finish.
        wait = max(self._timeout / 4, _MIN_CONNECT_WAIT) * min(1 + failed_rounds, 4)
        # A silent scheduler must not hold up the others, so their attempts begin meanwhile.
        delay, problems = self._timeout / 4 / max(len(urls), 1), []
        attempts: set[asyncio.Task[_Link]] = set()
        try:
            while urls or attempts:
                if urls:
                    attempts.add(asyncio.create_task(self._connect(urls.pop(0), wait)))
                done, _ = await asyncio.wait(
                    attempts, timeout=delay if urls else None, return_when="FIRST_COMPLETED"
                )
                for attempt in done:
                    attempts.remove(attempt)
                    try:
                        return attempt.result()
                    except HostRemoved:
                        raise
                    except StoreUnavailable as problem:
                        problems.append(str(problem))
        finally:
            for attempt in attempts:
                if not attempt.cancel() and not attempt.exception():
                    attempt.result().abort("another scheduler answered first")
        if holder.expires <= time.time():
            raise CertificateExpired(
                f"the certificate of {holder.name} has expired, so it cannot reach the cluster. "
                f"Its instances keep running. {way_back(holder.name)}"
            )
        raise StoreUnavailable(f"cannot reach a scheduler: {'; '.join(sorted(problems))}")

    async def _connect(self, url: str, wait: float) -> "_Link":
        stamp, link = self._certificate_stamp(), None
        try:
            async with asyncio.timeout(wait):
                socket = await connect(
                    f"wss://{url.removeprefix('https://')}{protocol.ROUTE}",
                    ssl=self._folder.scheduler_context(),
                    proxy=None,
                    compression=None,
                    open_timeout=None,
                    ping_interval=None,
                    max_size=None,
                )
                link = _Link(socket, url, stamp, self._on_stale)
                hello = protocol.Hello(self._client, next(self._attempts), self._timeout)
                outcome = await link.greet(hello)
            if isinstance(outcome, Failed):
                is_removed = outcome.kind == "removed"
                raise HostRemoved(outcome.text) if is_removed else StoreUnavailable(outcome.text)
        except BaseException as error:
            if link:
                link.abort("it did not admit the host")
            if isinstance(error, HostRemoved):
                raise
            if isinstance(error, InvalidStatus) and error.response.body:
                reason = error.response.body[:200].decode(errors="replace")
                raise StoreUnavailable(f"{url}: {reason}") from error
            if isinstance(error, _HANDSHAKE_ERRORS):
                raise StoreUnavailable(
                    f"{url}: the handshake failed ({error}), as it does for a host that was away "
                    f"while the CA was replaced. {way_back(self._folder.path.stem)}"
                ) from error
            if isinstance(error, (*_CONNECTION_ERRORS, BadInput, StoreUnavailable)):
                raise StoreUnavailable(f"{url}: {str(error) or 'no answer'}") from error
            raise
        self._last_url = url
        return link

    def _certificate_stamp(self) -> tuple[int, int] | None:
        with suppress(OSError):
            status = self._folder.host_file.stat()
            return status.st_ino, status.st_mtime_ns
        return None

    def _log(self, problem: str) -> None:
        (last, when), now = self._logged, time.monotonic()
        if problem != last or now - when > _LOG_AGAIN_AFTER:
            self._logged = problem, now
            log.warning("%s", problem)


class _Link:
    """One WebSocket, with the calls that wait for their answers."""

    def __init__(
        self,
        socket: ClientConnection,
        url: str,
        certificate: object,
        on_stale: Callable[[Collection[str]], None],
    ) -> None:
        self.url, self.certificate = url, certificate
        self.end = ""  # why it has ended
        self.was_closed_in_order = False
        self._socket, self._on_stale = socket, on_stale
        self._numbers = count(1)
        self._waiting: dict[int, asyncio.Future[Outcome]] = {}
        self._has_heard = False  # since the last ping
        self._receiver = asyncio.create_task(self._receive())

    async def greet(self, hello: protocol.Hello) -> Outcome:
        return await self._exchange(0, hello)

    async def call(self, request: Request) -> Outcome:
        number = next(self._numbers) % (2**31 - 1) + 1
        outcome = await self._exchange(number, protocol.Call(number, request))
        if isinstance(outcome, Failed) and outcome.kind == "not carried out":
            raise NotCarriedOut(outcome.text)
        return outcome

    async def ping(self, interval: float) -> None:
        """Sends a ping, and waits for the interval. It ends a link that stays silent meanwhile."""
        self._has_heard = False
        sending = asyncio.create_task(self._send(protocol.Ping()))  # A full socket would block.
        await asyncio.wait([self._receiver], timeout=interval)
        sending.cancel()
        if not self._has_heard:
            self.abort("it has fallen silent")

    def abort(self, reason: str) -> None:
        self.end = self.end or reason
        self._socket.transport.abort()

    async def _exchange(self, number: int, message: protocol.ToGateway) -> Outcome:
        if self.end:
            raise NotCarriedOut(self.end)
        answer = self._waiting[number] = asyncio.Future[Outcome]()
        try:
            await self._send(message)
            return await answer
        finally:
            del self._waiting[number]

    async def _send(self, message: protocol.ToGateway) -> None:
        with suppress(*_CONNECTION_ERRORS):  # The receiver notices this too, and fails the calls.
            await self._socket.send(protocol.encode(message))

    async def _receive(self) -> None:
        try:
            while not self.was_closed_in_order:
                message = protocol.decode_from_gateway(await self._socket.recv(decode=False))
                self._has_heard = True
                if isinstance(message, protocol.Stale):
                    self._on_stale(message.keys)
                elif isinstance(message, protocol.Closing):
                    self.end, self.was_closed_in_order = message.reason, True
                elif isinstance(message, Answer):
                    answer = self._waiting.get(message.number)
                    if answer and not answer.done():
                        answer.set_result(message.outcome)
        except _CONNECTION_ERRORS as error:
            self.end = self.end or str(error)
        finally:
            self.abort("the store is closed")
            failure = NotCarriedOut if self.was_closed_in_order else StoreUnavailable
            for answer in self._waiting.values():
                if not answer.done():
                    answer.set_exception(failure(f"the connection has ended: {self.end}"))
