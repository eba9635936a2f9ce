"""Sends requests to an agent, and turns its error responses into exceptions."""

import os
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, Self, TypeVar, cast

import httpx
import msgspec

from serviced_sched.client.config import CA_VARIABLE, Servers, bad_address_error, find_ca_file
from serviced_sched.client.contexts import HostContext
from serviced_sched.client.destination import (
    Destination,
    find_destination,
    read_directory,
)
from serviced_sched.client.failover import (
    Watchdog,
    choose_server,
    combine_failures,
    last_good_server,
    remember_good_server,
)
from serviced_sched.model.errors import (
    NOT_STARTED_HEADER,
    BadInput,
    Denied,
    NotFound,
    NotStarted,
    Problem,
    SchedulerError,
    Unreachable,
    error_of_status,
)
from serviced_sched.model.identity import DIRECTORY_ROUTE
from serviced_sched.security.tls import speaks_tls, tls_error_behind

States = str | Sequence[str]  # One state, or a list of states of which any may match.

Answer = TypeVar("Answer")

PAGE_SIZE = 5000
NO_PROXY = dict.fromkeys(("http://", "all://localhost", "all://127.0.0.1", "all://[::1]"))
_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_CONNECT_TIMEOUT = 5.0
_PROBE_TIMEOUT = 2.0
_CHOICE_TIMEOUT = 10.0
_TRUST_ANSWER_FOR = 2.0  # For this long after an answer, a read goes to that agent without a probe.
_UPDATE_INTERVAL = 60.0
_SEGMENT = re.compile(r"\w[\w.-]*")


class _ErrorBody(msgspec.Struct):
    error: str
    problems: list[Problem] = []


class HandshakeFailed(Unreachable):
    def __init__(self, problem: str, fix: str) -> None:
        super().__init__(f"{problem}; {fix}")
        self.problem, self.fix = problem, fix


class StreamBroken(Unreachable):
    """An answer that had begun to arrive was cut off."""


class Connection:
    """The HTTP transport under `Client`: its addresses, token, timeout, paging and errors.

    With several addresses, a read goes to the next agent after any failure. A write does so only if
    it certainly was not carried out.
    """

    def __init__(
        self,
        server: Servers | Destination | None = None,
        token: str | None = None,
        *,
        timeout: float = 120.0,
        ca_file: str | os.PathLike[str] | None = None,
        context: str | None = None,
    ) -> None:
        if not isinstance(server, Destination):
            server = find_destination(server, token or None, find_ca_file(ca_file), context)
        self.timeout = timeout
        self._cleanup = ExitStack()
        self._use(server)
        self.server = last_good_server(server.servers)  # the agent that is asked first
        self._watchdog = Watchdog(lambda: self.destination.servers, self.probe)
        self._cleanup.callback(self._watchdog.close)
        self._trusted_until = self._next_update = 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._cleanup.close()

    def find_server(self) -> str:
        """Returns the URL of the agent that a request would go to now."""
        return self.choose_server(False, {})

    def directory(self) -> tuple[str, tuple[str, ...]]:
        """Returns the cluster's own CAs in PEM, and its schedulers' URLs."""
        with self._request("GET", DIRECTORY_ROUTE) as response:
            return read_directory(response.read())

    def may_use_proxy(self, server: str) -> bool:
        """Returns whether the proxy variables apply to this address, as they do for requests."""
        url = httpx.URL(server)
        is_direct = isinstance(self.destination.context, HostContext) or url.host in _LOOPBACK
        return url.scheme == "https" and not is_direct

    def _use(self, destination: Destination) -> None:
        """An earlier HTTP client stays open, because another thread may be following a log."""
        is_tls = any(server.startswith("https:") for server in destination.servers)
        for server in destination.servers:
            try:
                httpx.URL(server).host  # noqa: B018 (this decodes the name, which may fail)
            except (httpx.InvalidURL, UnicodeError) as error:
                raise bad_address_error(server) from error
        http = httpx.Client(
            limits=httpx.Limits(max_connections=None),  # Each followed log holds a connection.
            # Plain HTTP skips the CA certificates, which are slow to load. It also ignores proxy
            # variables, because a proxy would see the token. A host calls its cluster directly.
            verify=is_tls and (destination.tls() or True),
            trust_env=is_tls and not isinstance(destination.context, HostContext),
            mounts=NO_PROXY,
        )
        self._cleanup.callback(http.close)
        self._http, self.destination = http, destination

    def _call(self, method: str, path: str, **options: Any) -> Answer:  # type: ignore[type-var]
        """Returns the JSON answer, unchecked, as the type that the calling method declares."""
        with self._request(method, path, **options) as response:
            return cast(Answer, msgspec.json.decode(response.read()))

    def _list(self, path: str, limit: int | None, **filters: Any) -> list[Any]:
        """Fetches a list page by page, so that the agent never builds a long list all at once."""
        if limit is not None and limit < 1:
            raise BadInput(Problem("must be at least 1", "limit"))
        rows: list[Any] = []
        params = without_none(**filters)
        while True:
            params["limit"] = PAGE_SIZE if limit is None else min(PAGE_SIZE, limit - len(rows))
            with self._request("GET", path, params=params) as response:
                page = msgspec.json.decode(response.read(), type=list[Any])
                next_link = response.links.get("next")
            rows += page
            if not (next_link and page) or (limit is not None and len(rows) >= limit):
                return rows
            # Only the link's cursor is used, so that the token is never sent to another address.
            params["after"] = httpx.URL(next_link["url"]).params.get("after", "")

    @contextmanager
    def _request(
        self,
        method: str,
        path: str,
        no_read_timeout: bool = False,
        *,
        is_read: bool = False,
        is_stream: bool = False,
        **options: Any,
    ) -> Iterator[httpx.Response]:
        """Yields the first good answer. `is_read` marks a POST that changes nothing.

        A stream does not move to another agent once it has begun, since its start would repeat.
        """
        is_dry_run = (options.get("json") or {}).get("dry_run") is True
        is_read = is_read or method == "GET" or is_dry_run
        timeout = httpx.Timeout(
            self.timeout,
            connect=min(self.timeout, _CONNECT_TIMEOUT),
            read=None if no_read_timeout else self.timeout,
        )
        failures: dict[str, Unreachable] = {}
        while True:
            server, has_begun = self.choose_server(is_read, failures), False
            try:
                with self._exchange(server, method, path, is_read, timeout, **options) as response:
                    if not response.is_success:
                        raise self._read_error(response)
                    if not is_stream:
                        response.read()
                    has_begun = True
                    self._trusted_until = time.monotonic() + _TRUST_ANSWER_FOR
                    yield response
                    return
            except Unreachable as error:
                self._trusted_until = 0.0
                if has_begun and is_stream:
                    raise StreamBroken(str(error)) from error.__cause__
                if has_begun or not (is_read or isinstance(error, NotStarted)):
                    raise combine_failures([*failures, server], failures | {server: error})  # noqa: B904
                failures[server] = error

    def choose_server(self, is_read: bool, failures: dict[str, Unreachable]) -> str:
        """Returns the agent to try next. Raises the failures if none is left.

        A write always follows a probe, because one that goes to a frozen agent cannot be repeated.
        """
        servers = self.destination.servers
        untried = [server for server in servers if server not in failures]
        untried.sort(key=lambda server: server != self.server)
        is_trusted = is_read and self.server in untried and time.monotonic() < self._trusted_until
        chosen = next(iter(untried), None)
        if len(servers) > 1 and not is_trusted:
            choice = choose_server(untried, self.probe, min(self.timeout, _CHOICE_TIMEOUT))
            failures.update(choice.failures)
            chosen = choice.server
            if chosen and choice.is_ready and chosen != self.server:
                remember_good_server(servers, chosen)
        if not chosen:
            raise combine_failures(servers, failures)
        self.server = chosen
        if time.monotonic() >= self._next_update:
            self._update_context(chosen)
        return chosen

    def probe(self, server: str, seconds: float) -> bool:
        """Returns whether the agent is ready. This sends no token."""
        timeout = httpx.Timeout(seconds, connect=min(seconds, _CONNECT_TIMEOUT))
        with self._exchange(server, "GET", "/readyz", None, timeout) as response:
            body = response.read()
        with suppress(msgspec.DecodeError):
            return bool(msgspec.json.decode(body) == {"ready": True})
        return False

    def _update_context(self, server: str) -> None:
        """Takes in new schedulers and a new CA. After a failure, the old ones stay in use."""

        def fetch_directory() -> bytes:
            timeout = httpx.Timeout(min(self.timeout, _PROBE_TIMEOUT))
            with self._exchange(server, "GET", DIRECTORY_ROUTE, None, timeout) as response:
                return response.read()

        self._next_update = time.monotonic() + _UPDATE_INTERVAL
        with suppress(SchedulerError):
            if (updated := self.destination.updated(fetch_directory)) != self.destination:
                self._use(updated)

    @contextmanager
    def _exchange(
        self,
        server: str,
        method: str,
        path: str,
        is_read: bool | None,
        timeout: httpx.Timeout,
        **options: Any,
    ) -> Iterator[httpx.Response]:
        """Sends one request to one agent. `is_read` is None for a request that needs no token."""
        token = self.destination.token if is_read is not None else ""
        try:
            with (
                self._watchdog.watch(server, is_read),
                self._http.stream(
                    method,
                    server + path,
                    headers={"Authorization": f"Bearer {token}"} if token else {},
                    timeout=timeout,
                    extensions={"trace": self._watchdog.tracer(server)},
                    **options,
                ) as response,
            ):
                yield response
        except UnicodeEncodeError as error:
            raise BadInput(f"{error.object[error.start]!r} is not UTF-8 text; remove it") from None
        except httpx.InvalidURL as error:
            raise BadInput(f"cannot ask for this: {error}; name fewer services") from error
        except (httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError) as error:
            self._raise_if_tls_problem(server, error)
            raise NotStarted(f"no agent answers at {server} ({error}){self._advice()}") from error
        except httpx.HTTPError as error:
            self._raise_if_tls_problem(server, error)
            outcome = "; the change was stored either whole or not at all" * (is_read is False)
            raise Unreachable(f"{server} stopped answering ({error}){outcome}") from error
        except msgspec.DecodeError as error:
            raise Unreachable(
                f"{server} gave an answer that no agent gives (HTTP {response.status_code}); "
                "check the address, or that agent's log"
            ) from error

    def _advice(self) -> str:
        if self.destination.is_default:
            return "; run `serviced-sched up`, `login` or `context use`, or name one with --server"
        if len(self.destination.servers) > 1:
            return ""
        if self.destination.name:
            return f"; it is the only address of context {self.destination.name}"
        return "; check the address, and that the agent runs and listens there, or name another"

    def _raise_if_tls_problem(self, server: str, error: httpx.HTTPError) -> None:
        url = httpx.URL(server)
        if isinstance(error, httpx.ConnectError) and (tls_error := tls_error_behind(error)):
            problem, fix = self.destination.explain_tls_error(tls_error, url.host)
            raise HandshakeFailed(f"{server} {problem}", fix) from error
        hung_up = isinstance(error, httpx.RemoteProtocolError | httpx.ReadError | httpx.WriteError)
        timeout = min(self.timeout, _PROBE_TIMEOUT)
        if hung_up and url.scheme == "http" and speaks_tls(url.host, url.port or 80, timeout):
            fix = (
                f"use https{server.removeprefix('http')}, with --ca-file or {CA_VARIABLE}, or run "
                "`serviced-sched login`"
            )
            if self.destination.is_default:
                fix += "; the user who ran `bootstrap` or `join` here, usually root, needs neither"
            raise HandshakeFailed(f"{server} speaks only TLS", fix) from error

    def _read_error(self, response: httpx.Response) -> Exception:
        body = msgspec.json.decode(response.read(), type=_ErrorBody)
        kind = error_of_status(response.status_code)
        if kind is Unreachable and NOT_STARTED_HEADER in response.headers:
            kind = NotStarted
        if kind is Denied:
            return Denied(body.error + self.destination.explain_denial())
        return kind(*body.problems) if body.problems else kind(body.error)


def check_path_segment(name: str, kind: str) -> str:
    """Returns a name that is safe to put in a URL path, or raises NotFound.

    Escaping would not stop a slash, or a name made of dots, from leading to another route.
    """
    if not _SEGMENT.fullmatch(name):
        raise NotFound(f"no {kind} named {name!r}")
    return name


def without_none(**fields: object) -> dict[str, Any]:
    """Returns the fields that have a value, so that the agent uses its defaults for the rest."""
    return {name: value for name, value in fields.items() if value is not None}
