"""One method for each route. Results are the routes' JSON, as docs/api.md describes it."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Self

import httpx
import msgspec

from serviced_sched.client.locating import locate, named_server, not_an_address
from serviced_sched.model.errors import HTTP_STATUS, BadInput, NotFound, Problem, Unreachable

_CONNECT_TIMEOUT = 5.0
_SEGMENT = re.compile(r"\w[\w.-]*")
_ERROR_OF_STATUS = {status: kind for kind, status in HTTP_STATUS.items()}


class _Refusal(msgspec.Struct):
    error: str
    problems: list[Problem] = []


class Client:
    """With no arguments it finds the agent and the token as the command line does."""

    def __init__(
        self, server: str | None = None, token: str | None = None, *, timeout: float = 120.0
    ) -> None:
        self.server, token = locate(server, token)
        self._server_is_default = named_server(server) is None
        self.timeout = timeout
        try:
            self._http = httpx.Client(
                base_url=self.server,
                headers={"Authorization": f"Bearer {token}"} if token else {},
                limits=httpx.Limits(max_connections=None),  # each followed log holds one
                # Loading the certificates is slow, and a proxy would see a plain token.
                verify=self.server.startswith("https:"),
                trust_env=self.server.startswith("https:"),
            )
        except (httpx.InvalidURL, UnicodeError) as error:
            raise not_an_address(self.server) from error

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._http.close()

    def status(self) -> Any:
        return self._call("GET", "/v1/status")

    def hosts(self) -> Any:
        return self._call("GET", "/v1/hosts")

    def services(self, *names: str, app: str | None = None) -> Any:
        return self._call("GET", "/v1/services", params=_selection(names, app))

    def instances(self, *services: str, app: str | None = None) -> Any:
        return self._call("GET", "/v1/instances", params=_selection(services, app))

    def explain(self, service: str, index: int | None = None) -> Any:
        path = f"/v1/services/{_segment(service, 'service')}/explanation"
        return self._call("GET", path, params={} if index is None else {"index": index})

    def snapshot(self) -> Any:
        return self._call("GET", "/v1/snapshot")

    def events(self, after: str | None = None) -> Any:
        return self._call("GET", "/v1/events", params={"after": after} if after else {})

    def plan(
        self,
        definitions: Mapping[str, Any] | None = None,
        *,
        prune: bool = False,
        optimize: Mapping[str, Any] | None = None,
        without: Sequence[str] = (),
    ) -> Any:
        """`optimize` may hold `time_limit` and `fewest_hosts`. `without` names hosts to lose."""
        body = {"definitions": definitions or {}, "prune": prune}
        body |= _given(without=list(without) or None)
        return self._call(
            "POST", "/v1/plan", json=body | _given(optimize=optimize), endless=optimize is not None
        )

    def apply(
        self,
        definitions: Mapping[str, Any],
        *,
        prune: bool = False,
        expect: Mapping[str, str] | None = None,
        optimize: Mapping[str, Any] | None = None,
        proposal: Sequence[Mapping[str, Any]] | None = None,
    ) -> Any:
        body = {"definitions": definitions, "prune": prune, "expect": expect}
        exact = _given(optimize=optimize, proposal=proposal or None)
        return self._call("POST", "/v1/apply", json=body | exact, endless=optimize is not None)

    def scale(self, service: str, instances: int) -> Any:
        path = f"/v1/services/{_segment(service, 'service')}/scale"
        return self._call("POST", path, json={"instances": instances})

    def command(self, verb: str, *services: str, app: str | None = None) -> Any:
        """`verb` is start, stop, pause, restart or remove."""
        path = f"/v1/commands/{_segment(verb, 'command')}"
        return self._call("POST", path, json={"services": services, "app": app})

    def history(self, service: str) -> Any:
        return self._call("GET", f"/v1/services/{_segment(service, 'service')}/history")

    def rollback(self, service: str, *, to: int | None = None, dry_run: bool = False) -> Any:
        path = f"/v1/services/{_segment(service, 'service')}/rollback"
        return self._call("POST", path, json={"to": to, "dry_run": dry_run})

    def reschedule(self, service: str, index: int, *, to: str = "", dry_run: bool = False) -> Any:
        path = f"/v1/services/{_segment(service, 'service')}/reschedule"
        return self._call("POST", path, json={"index": index, "to": to, "dry_run": dry_run})

    def cordon(self, host: str) -> Any:
        return self._call("POST", f"/v1/hosts/{_segment(host, 'host')}/cordon")

    def uncordon(self, host: str) -> Any:
        return self._call("POST", f"/v1/hosts/{_segment(host, 'host')}/uncordon")

    def drain(self, host: str, *, ignore_soft: bool = False, dry_run: bool = False) -> Any:
        body = {"ignore_soft": ignore_soft, "dry_run": dry_run}
        return self._call("POST", f"/v1/hosts/{_segment(host, 'host')}/drain", json=body)

    def remove_host(self, host: str, *, force: bool = False, dry_run: bool = False) -> Any:
        body = {"force": force, "dry_run": dry_run}
        return self._call("POST", f"/v1/hosts/{_segment(host, 'host')}/remove", json=body)

    def score(self) -> Any:
        return self._call("GET", "/v1/score")

    def rebalance(
        self,
        *,
        max_moves: int | None = None,
        consolidate: bool = False,
        pool: str | None = None,
        dry_run: bool = False,
    ) -> Any:
        body = {"max_moves": max_moves, "consolidate": consolidate, "pool": pool}
        return self._call("POST", "/v1/rebalance", json=body | {"dry_run": dry_run}, endless=True)

    def check(self, *, lose: str = "host", time_limit: float | None = None) -> Any:
        params = _given(lose=lose, time_limit=time_limit)
        return self._call("GET", "/v1/check", params=params, endless=True)

    def capacity(
        self,
        service: str | None = None,
        *,
        cpu: str | None = None,
        memory: str | None = None,
        pool: str | None = None,
        lose: str | None = None,
    ) -> Any:
        """Of a service, or of a size written as in a definition file."""
        params = _given(service=service, cpu=cpu, memory=memory, pool=pool, lose=lose)
        return self._call("GET", "/v1/capacity", params=params, endless=True)

    def jobs(self) -> Any:
        return self._call("GET", "/v1/jobs")

    def job(self, id: str) -> Any:
        return self._call("GET", f"/v1/jobs/{_segment(id, 'job')}")

    def cancel(self, id: str) -> Any:
        return self._call("POST", f"/v1/jobs/{_segment(id, 'job')}/cancel")

    def settings(self) -> Any:
        return self._call("GET", "/v1/settings")

    def configure(self, settings: Mapping[str, Any]) -> Any:
        return self._call("POST", "/v1/settings", json={"settings": settings})

    def logs(self, id: str, *, tail: int | None = None, follow: bool = False) -> Iterator[bytes]:
        """The output of the copy with this `id`, as `instances` gives it."""
        params = {"follow": follow} | ({} if tail is None else {"tail": tail})
        path = f"/v1/instances/{_segment(id, 'instance')}/logs"
        with self._answer("GET", path, params=params, endless=follow) as response:
            yield from response.iter_bytes()

    def _call(self, method: str, path: str, **options: Any) -> Any:
        with self._answer(method, path, **options) as response:
            return msgspec.json.decode(response.read())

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
            advice = (
                "run `serviced-sched up`, or name an agent with --server"
                if self._server_is_default
                else "check the address, and that the agent runs and listens there"
            )
            raise Unreachable(f"no agent answers at {self.server} ({error}); {advice}") from error
        except httpx.HTTPError as error:
            changes = method == "POST" and path != "/v1/plan"
            doubt = "; the change was stored either whole or not at all" if changes else ""
            raise Unreachable(f"{self.server} stopped answering ({error}){doubt}") from error
        except msgspec.DecodeError as error:
            raise Unreachable(
                f"{self.server} gave an answer that no agent gives (HTTP {response.status_code}); "
                "check the address, or that agent's log"
            ) from error


def _error_in(response: httpx.Response) -> Exception:
    refusal = msgspec.json.decode(response.read(), type=_Refusal)
    kind = _ERROR_OF_STATUS.get(response.status_code, Unreachable)
    return kind(*refusal.problems) if refusal.problems else kind(refusal.error)


def _segment(name: str, kind: str) -> str:
    """No escaping would keep a slash, or dots alone, from leading to another route."""
    if not _SEGMENT.fullmatch(name):
        raise NotFound(f"no {kind} named {name!r}")
    return name


def _given(**fields: object) -> dict[str, Any]:
    """An older agent refuses a field that it does not know, even an empty one."""
    return {name: value for name, value in fields.items() if value is not None}


def _selection(names: Sequence[str], app: str | None) -> dict[str, Any]:
    return {"service": list(names)} | ({} if app is None else {"app": app})
