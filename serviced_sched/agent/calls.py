"""Calls another agent's `/internal` routes: finds that agent, verifies it, and explains failures.

Every call raises only SchedulerError. An error that the other agent answers with keeps its class.
"""

import socket
import ssl
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import lru_cache
from math import inf
from pathlib import Path
from typing import Any, Generic, NamedTuple, Self, TypeVar

import anyio
import httpx
import msgspec
from websockets.asyncio.client import ClientConnection
from websockets.exceptions import InvalidStatus, WebSocketException

from serviced_sched import __version__
from serviced_sched.agent.config import AgentConfig
from serviced_sched.model.cluster import Member
from serviced_sched.model.errors import HTTP_STATUS, Denied, NotFound, SchedulerError, Unreachable
from serviced_sched.model.identity import Authority, tls_name
from serviced_sched.security.dial import Dial
from serviced_sched.security.tls import (
    KeyPair,
    client_context,
    explain_tls_error,
    named_context,
    peer_lacks_tls,
    tls_error_behind,
)
from serviced_sched.store import layout, records
from serviced_sched.store.interface import Store

T = TypeVar("T")
Query = Mapping[str, str | int | float | bool | list[str] | None]  # A None is left out.

_NO_QUERY: Query = {}
_CONNECT_TIMEOUT = 5.0
_MAX_CALLS_AT_ONCE = 64
_SYSTEM_CAS_SECONDS = 60  # how long a change to the system's CAs may go unnoticed
# A stream may be silent for hours, so TCP itself must notice a host that is gone.
# TCP_USER_TIMEOUT does not suit this, as it also ends a connection whose reader is only slow.
KEEPALIVE = (
    (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1),
    (socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 5),
    (socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 2),
    (socket.IPPROTO_TCP, socket.TCP_KEEPCNT, 5),
)
_ERROR_TYPES = {
    status: kind for kind, status in HTTP_STATUS.items() if not issubclass(kind, Denied)
}
_ADDRESS_HINT = (
    "start it with a --listen and --advertise that other agents can reach, and check that no "
    "firewall blocks that TCP port"
)


class AgentVerifier(NamedTuple):
    """Verifies a host that has an identity by its name, and any other host by its address."""

    ca_file: Path | None  # for the hosts that have their operator's certificates
    cluster_cas: Callable[[], str]  # returns the CAs of the hosts that have an identity, in PEM
    own: KeyPair | None = None  # By this, such a host knows that a scheduler is calling.

    @classmethod
    def of_agent(cls, config: AgentConfig, store: Store) -> Self:
        def cluster_cas() -> str:
            if config.identity:
                return config.identity.cas()
            key = records.AUTHORITIES.key("hosts")
            authority = layout.fetch(store, key, Authority, records.remedy(key))
            return authority.bundle if authority else ""

        return cls(
            config.ca_file, cluster_cas, config.identity.key_pair if config.identity else None
        )

    def context(self, host: str, member: Member) -> ssl.SSLContext | bool:
        """Returns the `verify` of an httpx client that calls only this agent. It may block."""
        if member.url.startswith("http:"):
            return False  # This skips the system's CAs, which are slow to load.
        if not member.has_identity:
            if self.ca_file:
                return client_context(self.ca_file)
            return _system_context(int(time.monotonic() / _SYSTEM_CAS_SECONDS))
        if not (cas := self.cluster_cas()):
            raise Unreachable("the store has lost the cluster's CA; restore a backup")
        return named_context(tls_name(host), cas, self.own)


@lru_cache(maxsize=1)
def _system_context(_period: int) -> ssl.SSLContext:
    """The system's CAs load too slowly to be read for each of hundreds of calls."""
    return client_context(None)


class RemoteAgent(NamedTuple):
    """Another agent. Each call has a connection of its own, so any thread may make one."""

    host: str
    member: Member
    verifier: AgentVerifier

    @classmethod
    def find(cls, config: AgentConfig, store: Store, host: str) -> Self:
        """Reads the store. Raises NotFound for an unknown host, and Unreachable if it is down."""
        key = layout.key(layout.AGENTS, host)
        if member := layout.fetch(store, key, Member, "delete it, and restart that agent"):
            return cls(host, member, AgentVerifier.of_agent(config, store))
        if not store.read([layout.key(layout.HOSTS, host)]):
            raise NotFound(f"no host named {host!r}; `ps -o json` gives each instance's id")
        raise Unreachable(f"host {host} is unreachable")

    def call(
        self,
        path: str,
        kind: type[T],
        *,
        timeout: float,
        body: object = None,
        query: Query = _NO_QUERY,
    ) -> T:
        """Returns the JSON answer as a `kind`. The request is a POST if it has a body."""
        content = None if body is None else msgspec.json.encode(body)
        with self.stream(path, timeout=timeout, content=content, query=query) as chunks:
            answer = b"".join(chunks)
        try:
            return msgspec.json.decode(answer, type=kind)
        except msgspec.DecodeError as error:
            raise self._impostor() from error

    @contextmanager
    def stream(
        self,
        path: str,
        *,
        timeout: float | None,
        content: bytes | Iterable[bytes] | None = None,
        query: Query = _NO_QUERY,
    ) -> Iterator[Iterator[bytes]]:
        """Yields the answer's chunks. The request is a POST if it has content.

        `timeout` limits each silence, and not the whole call.
        """
        with self._explaining_failures():
            transport = httpx.HTTPTransport(verify=self._verify(), socket_options=KEEPALIVE)
            with (
                httpx.Client(transport=transport, trust_env=False) as client,
                client.stream(**self._request(path, query, content, timeout)) as response,
            ):
                if not response.is_success:
                    raise self._error(response.status_code, response.read())
                yield response.iter_raw()

    async def relay(
        self,
        path: str,
        *,
        timeout: float | None = None,
        content: bytes | AsyncIterator[bytes] | None = None,
        query: Query = _NO_QUERY,
    ) -> AsyncGenerator[bytes, None]:
        """Does what `stream` does, in an event loop. It first yields b"", once the agent agrees."""
        with self._explaining_failures():
            # Loading the certificates is slow, and would hold up every other request.
            verify = await anyio.to_thread.run_sync(self._verify)
            transport = httpx.AsyncHTTPTransport(verify=verify, socket_options=KEEPALIVE)
            async with (
                httpx.AsyncClient(transport=transport, trust_env=False) as client,
                client.stream(**self._request(path, query, content, timeout)) as response,
            ):
                if not response.is_success:
                    raise self._error(response.status_code, await response.aread())
                yield b""
                async for chunk in response.aiter_raw():
                    yield chunk

    @asynccontextmanager
    async def websocket(
        self, path: str, *, query: Query = _NO_QUERY
    ) -> AsyncIterator[ClientConnection]:
        """Opens a WebSocket. The caller handles the library's errors once it is open.

        Sending waits for a slow reader, however long that takes. A message may have 1 MiB at most.
        """
        with self._explaining_failures():
            verify = await anyio.to_thread.run_sync(self._verify)
            url = httpx.URL(self.member.url + path).copy_merge_params(_without_none(query))
            try:
                connection = await Dial(
                    str(url), self.member.secret, ssl=verify or None, open_timeout=_CONNECT_TIMEOUT
                )
            except InvalidStatus as error:
                raise self._error(error.response.status_code, bytes(error.response.body)) from None
            except (OSError, WebSocketException) as error:
                raise self._no_answer(error) from error
        async with connection:
            for option in KEEPALIVE:
                with suppress(OSError, AttributeError):  # The other agent may have closed it.
                    connection.transport.get_extra_info("socket").setsockopt(*option)
            yield connection

    def _verify(self) -> ssl.SSLContext | bool:
        return self.verifier.context(self.host, self.member)

    def _request(
        self, path: str, query: Query, content: object, timeout: float | None
    ) -> dict[str, Any]:
        return {
            "method": "GET" if content is None else "POST",
            "url": self.member.url + path,
            "params": _without_none(query),
            "content": content,
            "headers": {"Authorization": f"Bearer {self.member.secret}"},
            "timeout": httpx.Timeout(timeout, connect=min(timeout or inf, _CONNECT_TIMEOUT)),
        }

    @contextmanager
    def _explaining_failures(self) -> Iterator[None]:
        try:
            yield
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise self._no_answer(error) from error

    def _no_answer(self, error: Exception) -> Unreachable:
        if tls_error := tls_error_behind(error):
            problem = self._explain_refusal(tls_error)
            return Unreachable(f"agent {self.host} at {self.member.url} {problem}")
        return Unreachable(
            f"agent {self.host} does not answer at {self.member.url}; {_ADDRESS_HINT}"
        )

    def _explain_refusal(self, error: ssl.SSLError) -> str:
        """Returns why the handshake failed, and the fix, as words to follow the agent's name."""
        if self.member.has_identity and not peer_lacks_tls(error):
            reason = getattr(error, "verify_message", error.reason)
            return (
                f"has no valid certificate of host {self.host} ({reason}); check its --advertise, "
                "and see `ca status` and that agent's log"
            )
        address = httpx.URL(self.member.url).host
        return "; ".join(explain_tls_error(error, address, "the caller's ca-file"))

    def _error(self, status: int, body: bytes) -> SchedulerError:
        """Returns the error that the agent answered with.

        A refusal of this agent's credentials must not reach a user as a refusal of their token.
        """
        try:
            message = msgspec.json.decode(body, type=_ErrorBody).error
        except msgspec.DecodeError:
            return self._impostor()
        if status == HTTP_STATUS[Denied]:
            return self._impostor()
        if status not in _ERROR_TYPES:
            return Unreachable(f"agent {self.host} refused: {message}")
        if status == HTTP_STATUS[NotFound] and self.member.version != __version__:
            message += f" (agent {self.host} runs another version, {self.member.version})"
        return _ERROR_TYPES[status](message)

    def _impostor(self) -> Unreachable:
        return Unreachable(
            f"what answers at {self.member.url} is not agent {self.host}; {_ADDRESS_HINT}"
        )


class _ErrorBody(msgspec.Struct):
    error: str


class Answers(NamedTuple, Generic[T]):
    """Each host that was asked is in exactly one of the two."""

    answers: dict[str, T]
    failures: dict[str, str]  # a full sentence, without its final stop


def ask_all(
    agents: Iterable[RemoteAgent], ask: Callable[[RemoteAgent], T], seconds: float
) -> Answers[T]:
    """Calls `ask` for the agents in parallel, and returns what it has after `seconds` at most."""
    threads = ThreadPoolExecutor(_MAX_CALLS_AT_ONCE, "call")
    calls = [(agent, threads.submit(ask, agent)) for agent in agents]
    done = wait([call for _, call in calls], seconds).done
    threads.shutdown(wait=False, cancel_futures=True)
    result = Answers[T]({}, {})
    for agent, call in calls:
        try:
            if call not in done:
                raise Unreachable(
                    f"agent {agent.host} does not answer at {agent.member.url} within "
                    f"{seconds:g} s; {_ADDRESS_HINT}"
                )
            result.answers[agent.host] = call.result()
        except SchedulerError as error:
            result.failures[agent.host] = str(error)
    return result


def _without_none(query: Query) -> dict[str, Any]:
    return {name: value for name, value in query.items() if value is not None}
