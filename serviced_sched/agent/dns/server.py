"""The agent's DNS server. It listens on each local bridge, and for clients outside Docker."""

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
from serviced_sched.runtime.interface import DnsClient

log = logging.getLogger(__name__)

_THREADS = 8
_FindClient = Callable[[str], DnsClient]


class NameServer:
    """Forwards other names upstream only for containers, so that it is not an open resolver."""

    def __init__(self, records: Records, upstream: Sequence[Address]) -> None:
        self._records, self._upstream = records, upstream
        self._serving: dict[str | None, asyncio.Task[None]] = {}  # by network
        self._has_warned = False
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, name="dns", daemon=True).start()

    def serve(
        self, network: str, gateway: str, subnet: str, find_client: _FindClient
    ) -> tuple[str, ...]:
        self.withdraw(network)
        try:
            self.listen(bind(gateway, PORT), network, subnet, find_client)
        except OSError as error:
            if not self._has_warned:
                log.warning(
                    "containers will not find services on other hosts by name: cannot answer DNS "
                    "at %s:%d (%s); run the agent as root on the host's network, or pass --no-dns",
                    *(gateway, PORT, error.strerror),
                )
            self._has_warned = True
            return ()
        # With these, containers still resolve outside names while the agent is down.
        fallbacks = [
            host for host, port in self._upstream if port == PORT and not is_loopback(host)
        ]
        return gateway, *fallbacks[:2]

    def listen(
        self,
        sockets: Sockets,
        network: str | None = None,
        subnet: str = "",
        find_client: _FindClient | None = None,
    ) -> None:
        """Answers on the sockets. With no other argument, it serves clients outside Docker."""

        async def begin() -> None:
            self._serving[network] = asyncio.create_task(self._serve(sockets, subnet, find_client))
            await asyncio.sleep(0)  # let the task start, so that cancelling it closes the sockets

        asyncio.run_coroutine_threadsafe(begin(), self._loop).result()

    def withdraw(self, network: str | None) -> None:
        async def end() -> None:
            if task := self._serving.pop(network, None):
                task.cancel()
                await asyncio.wait([task])

        asyncio.run_coroutine_threadsafe(end(), self._loop).result()

    async def _serve(self, sockets: Sockets, subnet: str, find_client: _FindClient | None) -> None:
        """Each network has its own threads, so that none can starve another."""
        threads = ThreadPoolExecutor(_THREADS, "dns")
        allowed = ip_network(subnet, strict=False) if subnet else None

        def admit(address: str) -> str | None:
            return subnet if not allowed or ip_address(address) in allowed else None

        try:
            await transport.serve(sockets, admit, partial(self._respond, threads, find_client))
        finally:
            threads.shutdown(wait=False, cancel_futures=True)

    async def _respond(
        self, threads: Executor, find_client: _FindClient | None, query: Message, address: str
    ) -> Message | None:
        def look_up() -> tuple[DnsClient | None, Message | None]:
            client = find_client(address) if find_client else None
            return client, answer(query, client.group if client else None, self._records)

        client, response = await self._loop.run_in_executor(threads, look_up)
        if response:
            return response
        if not client:
            return empty_response(query, dns.rcode.REFUSED)
        if client.has_own_servers:  # after a failure, Docker asks those servers
            return empty_response(query, dns.rcode.SERVFAIL)
        if client.group.internal:  # a query could carry data out of the cluster
            return empty_response(query, dns.rcode.NXDOMAIN)
        return await self._forward(query)

    async def _forward(self, query: Message) -> Message | None:
        return await transport.forward(query, self._upstream)
