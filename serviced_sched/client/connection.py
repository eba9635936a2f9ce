"""Sends requests to an agent, and turns its error responses into exceptions."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self, TypeVar, cast

import httpx
import msgspec

from serviced_sched.client.config import (
    CA_VARIABLE,
    bad_address_error,
    find_agent,
    find_ca_file,
    find_named_server,
)
from serviced_sched.model.errors import HTTP_STATUS, BadInput, NotFound, Problem, Unreachable
from serviced_sched.security.tls import (
    client_context,
    explain_tls_error,
    peer_lacks_tls,
    speaks_tls,
    tls_error_behind,
)

States = str | Sequence[str]  # One state, or a list of states of which any may match.

Answer = TypeVar("Answer")

PAGE_SIZE = 5000
_CONNECT_TIMEOUT = 5.0
_PROBE_TIMEOUT = 2.0
_SEGMENT = re.compile(r"\w[\w.-]*")
_ERROR_OF_STATUS = {status: kind for kind, status in HTTP_STATUS.items()}


class _ErrorBody(msgspec.Struct):
    error: str
    problems: list[Problem] = []


class HandshakeFailed(Unreachable):
    def __init__(self, problem: str, fix: str) -> None:
        super().__init__(f"{problem}; {fix}")
        self.problem, self.fix = problem, fix


class Connection:
    """The HTTP transport under `Client`: its address, token, timeout, paging and errors."""

    def __init__(
        self,
        server: str | None = None,
        token: str | None = None,
        *,
        timeout: float = 120.0,
        ca_file: str | os.PathLike[str] | None = None,
    ) -> None:
        ca_path = find_ca_file(ca_file)
        self.server, token = find_agent(server, token, ca_path)
        is_tls = self.server.startswith("https:")
        self._server_is_default = find_named_server(server) is None
        self.timeout = timeout
        try:
            self._http = httpx.Client(
                base_url=self.server,
                headers={"Authorization": f"Bearer {token}"} if token else {},
                limits=httpx.Limits(max_connections=None),  # Each followed log holds a connection.
                # Plain HTTP skips the CA certificates, which are slow to load. It also ignores
                # proxy variables, because a proxy would see the token.
                verify=is_tls and (client_context(ca_path) if ca_path else True),
                trust_env=is_tls,
            )
        except (httpx.InvalidURL, UnicodeError) as error:
            raise bad_address_error(self.server) from error

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._http.close()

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
        self, method: str, path: str, no_read_timeout: bool = False, **options: Any
    ) -> Iterator[httpx.Response]:
        timeout = httpx.Timeout(
            self.timeout,
            connect=min(self.timeout, _CONNECT_TIMEOUT),
            read=None if no_read_timeout else self.timeout,
        )
        try:
            with self._http.stream(method, path, timeout=timeout, **options) as response:
                if not response.is_success:
                    raise _read_error(response)
                yield response
        except UnicodeEncodeError as error:
            raise BadInput(f"{error.object[error.start]!r} is not UTF-8 text; remove it") from None
        except httpx.InvalidURL as error:
            raise BadInput(f"cannot ask for this: {error}; name fewer services") from error
        except (httpx.ConnectError, httpx.ConnectTimeout) as error:
            self._raise_if_tls_problem(error)
            advice = (
                "run `serviced-sched up`, or name an agent with --server"
                if self._server_is_default
                else "check the address, and that the agent runs and listens there, or name another"
            )
            raise Unreachable(f"no agent answers at {self.server} ({error}); {advice}") from error
        except httpx.HTTPError as error:
            self._raise_if_tls_problem(error)
            is_write = method == "POST" and path != "/v1/plan"
            outcome = "; the change was stored either whole or not at all" if is_write else ""
            raise Unreachable(f"{self.server} stopped answering ({error}){outcome}") from error
        except msgspec.DecodeError as error:
            raise Unreachable(
                f"{self.server} gave an answer that no agent gives (HTTP {response.status_code}); "
                "check the address, or that agent's log"
            ) from error

    def _raise_if_tls_problem(self, error: httpx.HTTPError) -> None:
        url = self._http.base_url
        if isinstance(error, httpx.ConnectError) and (tls_error := tls_error_behind(error)):
            problem, fix = explain_tls_error(tls_error, url.host, f"--ca-file or {CA_VARIABLE}")
            if peer_lacks_tls(tls_error):
                fix = "write http:// before the address, or give that agent tls-cert-file"
            raise HandshakeFailed(f"{self.server} {problem}", fix) from error
        hung_up = isinstance(error, httpx.RemoteProtocolError | httpx.ReadError | httpx.WriteError)
        timeout = min(self.timeout, _PROBE_TIMEOUT)
        if hung_up and url.scheme == "http" and speaks_tls(url.host, url.port or 80, timeout):
            fix = f"use https{self.server.removeprefix('http')}, with --ca-file or {CA_VARIABLE}"
            raise HandshakeFailed(f"{self.server} speaks only TLS", fix) from error


def _read_error(response: httpx.Response) -> Exception:
    body = msgspec.json.decode(response.read(), type=_ErrorBody)
    kind = _ERROR_OF_STATUS.get(response.status_code, Unreachable)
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
