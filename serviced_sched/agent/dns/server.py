"""The sockets on which an agent answers DNS: one for each local bridge, and one for outsiders."""

import asyncio
import logging
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from functools import partial
from ipaddress import ip_address, ip_network

import dns.rcode
from dns.message import Message

from serviced_sched.agent.dns import transport
from serviced_sched.agent.dns.resolver import Records, answer
from serviced_sched.agent.dns.transport import PORT, Address, Sockets, bind, empty_response
from serviced_sched.model.endpoints import is_loopback
from serviced_sched.runtime.interface import Asker

log = logging.getLogger(__name__)

_THREADS = 8
_AskerAt = Callable[[str], Asker]


class NameServer:
    """Only containers have other names passed upstream, so it is no open resolver."""

    def __init__(self, records: Records, upstream: Sequence[Address]) -> None:
        self._records, self._upstream = records, upstream
        self._serving: dict[str | None, asyncio.Task[None]] = {}  # by network
        self._has_warned = False
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, name="dns", daemon=True).start()

    def serve(self, network: str, gateway: str, subnet: str, asker_at: _AskerAt) -> tuple[str, ...]:
        self.withdraw(network)
        try:
            self.listen(bind(gateway, PORT), network, subnet, asker_at)
        except OSError as error:
            if not self._has_warned:
                log.warning(
                    "containers will not find services on other hosts by name: cannot answer DNS "
                    "at %s:%d (%s); run the agent as root on the host's network, or pass --no-dns",
                    *(gateway, PORT, error.strerror),
                )
            self._has_warned = True
            return ()
        # So that other names are still found while the agent is down.
        spare = [host for host, port in self._upstream if port == PORT and not is_loopback(host)]
        return gateway, *spare[:2]

    def listen(
        self,
        sockets: Sockets,
        network: str | None = None,
        subnet: str = "",
        asker_at: _AskerAt | None = None,
    ) -> None:
        """With the sockets alone, it answers clients outside Docker."""

        async def begin() -> None:
            self._serving[network] = asyncio.create_task(self._serve(sockets, subnet, asker_at))
            await asyncio.sleep(0)  # so that a cancellation finds it started, and closes them

        asyncio.run_coroutine_threadsafe(begin(), self._loop).result()

    def withdraw(self, network: str | None) -> None:
        async def end() -> None:
            if task := self._serving.pop(network, None):
                task.cancel()
                await asyncio.wait([task])

        asyncio.run_coroutine_threadsafe(end(), self._loop).result()

    async def _serve(self, sockets: Sockets, subnet: str, asker_at: _AskerAt | None) -> None:
        """Each network has its own threads, so that none can starve another."""
        threads = ThreadPoolExecutor(_THREADS, "dns")
        admitted = ip_network(subnet, strict=False) if subnet else None

        def admit(address: str) -> str | None:
            return subnet if not admitted or ip_address(address) in admitted else None

        try:
            await transport.serve(sockets, admit, partial(self._respond, threads, asker_at))
        finally:
            threads.shutdown(wait=False, cancel_futures=True)

    async def _respond(
        self, threads: Executor, asker_at: _AskerAt | None, query: Message, address: str
    ) -> Message | None:
        def look_up() -> tuple[Asker | None, Message | None]:
            asker = asker_at(address) if asker_at else None
            return asker, answer(query, asker.group if asker else None, self._records)

        asker, response = await self._loop.run_in_executor(threads, look_up)
        if response:
            return response
        if not asker:
            return empty_response(query, dns.rcode.REFUSED)
        if asker.has_own_servers:  # after a failure, Docker asks those
            return empty_response(query, dns.rcode.SERVFAIL)
        if asker.group.internal:  # a name can carry data out of the cluster
            return empty_response(query, dns.rcode.NXDOMAIN)
        return await self._forwarded(query)

    async def _forwarded(self, query: Message) -> Message | None:
        return await transport.forward(query, self._upstream)
