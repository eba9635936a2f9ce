"""Requests to an agent, and its refusals as exceptions."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self

import httpx
import msgspec

from serviced_sched.client.config import (
    CA_VARIABLE,
    locate,
    named_ca_file,
    named_server,
    not_an_address,
)
from serviced_sched.model.errors import HTTP_STATUS, BadInput, NotFound, Problem, Unreachable
from serviced_sched.security.tls import (
    client_context,
    explain,
    peer_lacks_tls,
    speaks_tls,
    tls_error_behind,
)

States = str | Sequence[str]  # one, or any of several

PAGE_SIZE = 5000
_CONNECT_TIMEOUT = 5.0
_PROBE_TIMEOUT = 2.0
_SEGMENT = re.compile(r"\w[\w.-]*")
_ERROR_OF_STATUS = {status: kind for kind, status in HTTP_STATUS.items()}


class _Refusal(msgspec.Struct):
    error: str
    problems: list[Problem] = []


class HandshakeFailed(Unreachable):
    def __init__(self, problem: str, fix: str) -> None:
        super().__init__(f"{problem}; {fix}")
        self.problem, self.fix = problem, fix


class Connection:
    def __init__(
        self,
        server: str | None = None,
        token: str | None = None,
        *,
        timeout: float = 120.0,
        ca_file: str | os.PathLike[str] | None = None,
    ) -> None:
        authority = named_ca_file(ca_file)
        self.server, token = locate(server, token, authority)
        is_tls = self.server.startswith("https:")
        self._server_is_default = named_server(server) is None
        self.timeout = timeout
        try:
            self._http = httpx.Client(
                base_url=self.server,
                headers={"Authorization": f"Bearer {token}"} if token else {},
                limits=httpx.Limits(max_connections=None),  # each followed log holds one
                # Loading the certificates is slow, and a proxy would see a plain token.
                verify=is_tls and (client_context(authority) if authority else True),
                trust_env=is_tls,
            )
        except (httpx.InvalidURL, UnicodeError) as error:
            raise not_an_address(self.server) from error

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._http.close()

    def _call(self, method: str, path: str, **options: Any) -> Any:
        with self._answer(method, path, **options) as response:
            return msgspec.json.decode(response.read())

    def _list(self, path: str, limit: int | None, **filters: Any) -> Any:
        """Page by page, so that the agent never holds the whole of a long list."""
        if limit is not None and limit < 1:
            raise BadInput(Problem("must be at least 1", "limit"))
        rows: list[Any] = []
        params = given(**filters)
        while True:
            params["limit"] = PAGE_SIZE if limit is None else min(PAGE_SIZE, limit - len(rows))
            with self._answer("GET", path, params=params) as response:
                page = msgspec.json.decode(response.read(), type=list[Any])
                following = response.links.get("next")
            rows += page
            if not (following and page) or (limit is not None and len(rows) >= limit):
                return rows
            # Only the cursor is taken from it, so the token goes nowhere else.
            params["after"] = httpx.URL(following["url"]).params.get("after", "")

    @contextmanager
    def _answer(
        self, method: str, path: str, endless: bool = False, **options: Any
    ) -> Iterator[httpx.Response]:
        timeout = httpx.Timeout(
            self.timeout,
            connect=min(self.timeout, _CONNECT_TIMEOUT),
            read=None if endless else self.timeout,
        )
        try:
            with self._http.stream(method, path, timeout=timeout, **options) as response:
                if not response.is_success:
                    raise _error_in(response)
                yield response
        except UnicodeEncodeError as error:
            raise BadInput(f"{error.object[error.start]!r} is not UTF-8 text; remove it") from None
        except httpx.InvalidURL as error:
            raise BadInput(f"cannot ask for this: {error}; name fewer services") from error
        except (httpx.ConnectError, httpx.ConnectTimeout) as error:
            self._blame_tls(error)
            advice = (
                "run `serviced-sched up`, or name an agent with --server"
                if self._server_is_default
                else "check the address, and that the agent runs and listens there, or name another"
            )
            raise Unreachable(f"no agent answers at {self.server} ({error}); {advice}") from error
        except httpx.HTTPError as error:
            self._blame_tls(error)
            changes = method == "POST" and path != "/v1/plan"
            doubt = "; the change was stored either whole or not at all" if changes else ""
            raise Unreachable(f"{self.server} stopped answering ({error}){doubt}") from error
        except msgspec.DecodeError as error:
            raise Unreachable(
                f"{self.server} gave an answer that no agent gives (HTTP {response.status_code}); "
                "check the address, or that agent's log"
            ) from error

    def _blame_tls(self, error: httpx.HTTPError) -> None:
        url = self._http.base_url
        if isinstance(error, httpx.ConnectError) and (refusal := tls_error_behind(error)):
            problem, fix = explain(refusal, url.host, f"--ca-file or {CA_VARIABLE}")
            if peer_lacks_tls(refusal):
                fix = "write http:// before the address, or give that agent tls-cert-file"
            raise HandshakeFailed(f"{self.server} {problem}", fix) from error
        hung_up = isinstance(error, httpx.RemoteProtocolError | httpx.ReadError | httpx.WriteError)
        patience = min(self.timeout, _PROBE_TIMEOUT)
        if hung_up and url.scheme == "http" and speaks_tls(url.host, url.port or 80, patience):
            fix = f"use https{self.server.removeprefix('http')}, with --ca-file or {CA_VARIABLE}"
            raise HandshakeFailed(f"{self.server} speaks only TLS", fix) from error


def _error_in(response: httpx.Response) -> Exception:
    refusal = msgspec.json.decode(response.read(), type=_Refusal)
    kind = _ERROR_OF_STATUS.get(response.status_code, Unreachable)
    return kind(*refusal.problems) if refusal.problems else kind(refusal.error)


def segment(name: str, kind: str) -> str:
    """No escaping would keep a slash, or dots alone, from leading to another route."""
    if not _SEGMENT.fullmatch(name):
        raise NotFound(f"no {kind} named {name!r}")
    return name


def given(**fields: object) -> dict[str, Any]:
    """An older agent refuses a field that it does not know, even an empty one."""
    return {name: value for name, value in fields.items() if value is not None}
