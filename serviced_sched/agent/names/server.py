"""The sockets on which an agent answers DNS: one for each app's network, and one for outsiders."""

import asyncio
import logging
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from functools import partial
from ipaddress import ip_address, ip_network

import dns.rcode
from dns.message import Message

from serviced_sched.agent.names import transport
from serviced_sched.agent.names.answers import Lookup, answer, may_be_a_service
from serviced_sched.agent.names.transport import PORT, Address, Sockets, bind, empty_response
from serviced_sched.model.discovery import ZONE, is_loopback
from serviced_sched.runtime.interface import Resolvers

log = logging.getLogger(__name__)

_THREADS = 8


class NameServer:
    """Only containers have other names passed upstream, so it is no open resolver."""

    def __init__(self, lookup: Lookup, upstream: Sequence[Address], search: Sequence[str] = ()):
        self._lookup, self._upstream, self._search = lookup, upstream, search
        self._serving: dict[str | None, asyncio.Task[None]] = {}  # by app
        self._has_own_servers: dict[str | None, Callable[[str], bool]] = {}  # by app
        self._has_warned = False
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, name="dns", daemon=True).start()

    def serve(
        self, app: str, gateway: str, subnet: str, has_own_servers: Callable[[str], bool]
    ) -> Resolvers:
        self.withdraw(app)
        self._has_own_servers[app] = has_own_servers
        try:
            self.listen(bind(gateway, PORT), app, subnet)
        except OSError as error:
            if not self._has_warned:
                log.warning(
                    "containers will not find services on other hosts by name: cannot answer DNS "
                    "at %s:%d (%s); run the agent as root on the host's network, or pass --no-dns",
                    *(gateway, PORT, error.strerror),
                )
            self._has_warned = True
            return Resolvers()
        # So that other names are still found while the agent is down.
        spare = [host for host, port in self._upstream if port == PORT and not is_loopback(host)]
        # Where the host sets `ndots`, Docker passes on no name without a dot.
        return Resolvers((gateway, *spare[:2]), (f"{app.lower()}.{ZONE}", *self._search))

    def listen(self, sockets: Sockets, app: str | None = None, subnet: str = "") -> None:
        async def begin() -> None:
            self._serving[app] = asyncio.create_task(self._serve(sockets, app, subnet))
            await asyncio.sleep(0)  # so that a cancellation finds it started, and closes them

        asyncio.run_coroutine_threadsafe(begin(), self._loop).result()

    def withdraw(self, app: str | None) -> None:
        async def end() -> None:
            self._has_own_servers.pop(app, None)
            if task := self._serving.pop(app, None):
                task.cancel()
                await asyncio.wait([task])

        asyncio.run_coroutine_threadsafe(end(), self._loop).result()

    async def _serve(self, sockets: Sockets, app: str | None, subnet: str) -> None:
        """Each app has its own threads, so that none can starve another."""
        threads = ThreadPoolExecutor(_THREADS, "dns")
        admitted = ip_network(subnet, strict=False) if subnet else None

        def admit(asker: str) -> str | None:
            return subnet if not admitted or ip_address(asker) in admitted else None

        try:
            await transport.serve(sockets, admit, partial(self._respond, threads, app))
        finally:
            threads.shutdown(wait=False, cancel_futures=True)

    async def _respond(
        self, threads: Executor, app: str | None, query: Message, asker: str
    ) -> Message | None:
        if may_be_a_service(query.question[0].name, app):
            work = partial(answer, query, app, self._lookup)
            if response := await self._loop.run_in_executor(threads, work):
                return response
        if not app:
            return empty_response(query, dns.rcode.REFUSED)
        # After a failure Docker asks the container's next server, which is its own.
        if await self._asks_elsewhere(threads, app, asker):
            return None
        return await self._forwarded(query)

    async def _asks_elsewhere(self, threads: Executor, app: str, asker: str) -> bool:
        test = self._has_own_servers.get(app)
        return test is not None and await self._loop.run_in_executor(threads, test, asker)

    async def _forwarded(self, query: Message) -> Message | None:
        return await transport.forward(query, self._upstream)
