"""The API of a worker that has joined. It cannot read the cluster, so it asks a scheduler."""

import json
import logging
import ssl
from collections.abc import AsyncIterator, Iterable
from contextlib import AsyncExitStack, asynccontextmanager

import httpx
from fastapi import Request, Response, WebSocket
from fastapi.responses import StreamingResponse
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send
from websockets.exceptions import InvalidStatus, WebSocketException

from serviced_sched.agent.agent import Agent
from serviced_sched.agent.artifacts.holders import STALL_SECONDS
from serviced_sched.agent.calls import KEEPALIVE
from serviced_sched.api.auth import read_bearer
from serviced_sched.api.errors import handle_error
from serviced_sched.api.web_sockets import AcceptedSocket, refuse, relay
from serviced_sched.client.debug_link import DialledSocket, error_in
from serviced_sched.model import debug
from serviced_sched.model.access import Token
from serviced_sched.model.errors import SchedulerError, Unreachable
from serviced_sched.model.identity import SCHEDULER_NAME
from serviced_sched.operations.operation import Access
from serviced_sched.security.dial import Dial
from serviced_sched.security.identity_folder import IdentityFolder
from serviced_sched.security.tls import named_context
from serviced_sched.security.tokens import same_secret

log = logging.getLogger(__name__)

_Headers = list[tuple[bytes, bytes]]

_OWN_PATHS = ("/healthz", "/readyz", "/metrics")
# These describe one connection, and not the request or its answer.
_HOP_HEADERS = frozenset(
    b"connection date expect host keep-alive server te trailer transfer-encoding upgrade".split()
)
# An answer has no time limit, since a followed log may be silent for hours.
_TIMEOUT = httpx.Timeout(None, connect=3.0, write=STALL_SECONDS)
_DIAL_TIMEOUT = 10.0


class Schedulers:
    """Sends a request to the first scheduler that can answer it."""

    def __init__(self, folder: IdentityFolder) -> None:
        self._folder = folder
        self._last_good = ""

    @asynccontextmanager
    async def ask(
        self, method: str, target: bytes, headers: _Headers, body: AsyncIterator[bytes] | None
    ) -> AsyncIterator[httpx.Response]:
        """Yields the answer, with its body unread. Raises Unreachable.

        A request that may change something is never sent twice.
        """
        urls = self._urls()
        # Each request has a new connection, since an idle one may lead to a dead scheduler.
        transport = httpx.AsyncHTTPTransport(verify=self._context(), socket_options=KEEPALIVE)
        options = {"timeout": _TIMEOUT.as_dict()}
        may_repeat, failures = method in ("GET", "HEAD") and body is None, []
        async with transport:
            for url in urls:
                address = httpx.URL(url).copy_with(raw_path=target)
                request = httpx.Request(
                    method, address, headers=headers, content=body, extensions=options
                )
                try:
                    response = await transport.handle_async_request(request)
                except httpx.TransportError as error:
                    failures.append(f"{url} ({str(error) or 'timed out'})")
                    if may_repeat or isinstance(error, httpx.ConnectError | httpx.ConnectTimeout):
                        continue
                    raise Unreachable(
                        f"the scheduler at {url} stopped answering; the change was stored either "
                        "whole or not at all"
                    ) from error
                if response.status_code != httpx.codes.SERVICE_UNAVAILABLE:
                    self._last_good = url
                elif may_repeat and url != urls[-1]:  # It may be cut off from ZooKeeper.
                    failures.append(f"{url} ({_error_in(await response.aread())})")
                    continue
                else:
                    self._last_good = urls[(urls.index(url) + 1) % len(urls)]
                yield response
                return
        raise _no_scheduler(failures)

    async def dial(self, path: str, token: str) -> DialledSocket:
        """Opens a WebSocket. Raises a scheduler's refusal, or Unreachable."""
        failures, context = [], self._context()
        for url in self._urls():
            try:
                opened = await Dial(url + path, token, ssl=context, open_timeout=_DIAL_TIMEOUT)
            except InvalidStatus as refusal:
                if (error := error_in(refusal)) and not isinstance(error, Unreachable):
                    raise error from None
                failures.append(f"{url} ({error or refusal})")
            except (OSError, WebSocketException) as failure:
                failures.append(f"{url} ({str(failure) or 'timed out'})")
            else:
                self._last_good = url
                return DialledSocket(opened, f"the connection to the scheduler at {url} broke")
        raise _no_scheduler(failures)

    def _urls(self) -> list[str]:
        return sorted(self._folder.enrolment().schedulers, key=lambda url: url != self._last_good)

    def _context(self) -> ssl.SSLContext:
        """The host's certificate is not presented, so that no caller gains this host's rights."""
        return named_context(SCHEDULER_NAME, self._folder.cas())


def _no_scheduler(failures: list[str]) -> Unreachable:
    return Unreachable(
        f"this agent is a worker, and no scheduler could answer for it: {', '.join(failures)}"
    )


class ForwardToSchedulers:
    """Middleware that leaves the agent only the routes that concern its own host."""

    def __init__(self, app: ASGIApp, agent: Agent, folder: IdentityFolder) -> None:
        self._app, self._agent, self._schedulers = app, agent, Schedulers(folder)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "websocket" and scope["path"] == debug.ROUTE:
            return await self._forward_session(WebSocket(scope, receive, send))
        if scope["type"] != "http":  # The other WebSockets check a host's certificate themselves.
            return await self._app(scope, receive, send)
        request, path = Request(scope, receive), scope["path"]
        async with AsyncExitStack() as stack:
            try:
                if path == "/metrics":
                    handler = await self._check_monitor(request, stack)
                elif path in _OWN_PATHS or path.startswith("/internal/"):
                    handler = self._app
                else:
                    handler = await self._forward(request, stack)
            except SchedulerError as error:
                handler = await handle_error(request, error)
            except ClientDisconnect:
                return None
            return await handler(scope, receive, send)

    async def _forward(self, request: Request, stack: AsyncExitStack) -> Response:
        query = request.scope["query_string"]
        target = request.scope["raw_path"] + (b"?" + query if query else b"")
        has_body = "content-length" in request.headers or "transfer-encoding" in request.headers
        body = request.stream() if has_body else None
        asking = self._schedulers.ask(
            request.method, target, _end_to_end(request.headers.raw), body
        )
        return _RelayedResponse(await stack.enter_async_context(asking))

    async def _forward_session(self, socket: WebSocket) -> None:
        bearer = await read_bearer(socket)
        try:
            scheduler = await self._schedulers.dial(
                debug.ROUTE, bearer.credentials if bearer else ""
            )
        except SchedulerError as error:
            return await refuse(socket, error)
        try:
            await socket.accept()
            client = AcceptedSocket(socket)
            return await client.finish(relay(client, scheduler))
        finally:
            await scheduler.close()

    async def _check_monitor(self, request: Request, stack: AsyncExitStack) -> ASGIApp:
        """Has a scheduler vouch for any token but the metrics token, which must work alone."""
        bearer = await read_bearer(request)
        if not bearer or same_secret(bearer.credentials, self._agent.config.metrics_token):
            return self._app
        headers = [each for each in request.headers.raw if each[0] == b"authorization"]
        asking = self._schedulers.ask("GET", b"/v1/whoami", headers, None)
        answer = await stack.enter_async_context(asking)
        if not answer.is_success:
            return _RelayedResponse(answer)
        await answer.aread()
        row = answer.json()
        Access("viewer").check(Token("", row["name"], row["role"], tuple(row["apps"])))
        request.state.is_vouched_for = True
        return self._app


class _RelayedResponse(StreamingResponse):
    def __init__(self, answer: httpx.Response) -> None:
        super().__init__(answer.aiter_raw(), answer.status_code)
        self.raw_headers = _end_to_end(answer.headers.raw)

    async def stream_response(self, send: Send) -> None:
        """Leaves an answer unfinished if the scheduler did. Only that can tell the reader."""
        try:
            await super().stream_response(send)
        except httpx.TransportError as error:
            log.warning("a scheduler's answer was cut short: %s", error)


def _end_to_end(headers: Iterable[tuple[bytes, bytes]]) -> _Headers:
    return [(name.lower(), value) for name, value in headers if name.lower() not in _HOP_HEADERS]


def _error_in(body: bytes) -> str:
    try:
        return str(json.loads(body)["error"])
    except (ValueError, KeyError, TypeError):
        return "unavailable"
