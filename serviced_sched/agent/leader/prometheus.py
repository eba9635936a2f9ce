"""Asks the cluster's Prometheus for the values of autoscaled services' queries."""

import asyncio
import logging
import ssl
from concurrent.futures import Executor, Future
from functools import cache
from math import isfinite
from typing import NamedTuple

import httpx
import msgspec

from serviced_sched.model.autoscale import NO_PROMETHEUS
from serviced_sched.model.samples import SAMPLE_INTERVAL
from serviced_sched.planning.autoscale.load import Answer

log = logging.getLogger(__name__)

THREADS = 8
DEADLINE = 5.0  # for a whole query, however slowly its answer arrives
_MAX_ANSWER_BYTES = 64 * 1024
_MAX_QUOTE_LENGTH = 200

_Point = tuple[float, str]  # a time and a value


class QueryFailed(Exception):
    pass


class _Series(msgspec.Struct):
    value: _Point


class _Data(msgspec.Struct, rename="camel"):
    result_type: str
    result: msgspec.Raw


class _Response(msgspec.Struct):
    status: str
    data: _Data | None = None
    error: str = ""
    warnings: list[str] = []


class _Request(NamedTuple):
    subject: tuple[str, str]  # the address and the query
    time: float
    value: Future[float]
    earlier: Answer | None  # the last answer to the same question


class QueryPoller:
    """Repeats each service's query on other threads, one request at a time."""

    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self._requests: dict[str, _Request] = {}  # the latest of each service

    def poll(self, key: str, url: str, query: str, now: float) -> Answer | None:
        """Returns the service's latest answer at once, and asks again if that is due."""
        if not url:
            return Answer(now, problem=NO_PROMETHEUS)
        request, answer = self._requests.get(key), None
        if request and request.subject == (url, query):
            answer = _answer_to(request)
            if not request.value.done() or 0 <= now - request.time < SAMPLE_INTERVAL:
                return answer
        self.forget(key)
        try:
            value = self._executor.submit(ask, url, query)
        except RuntimeError as error:  # The system could not start a thread.
            return Answer(now, problem=f"its query could not be started: {error}")
        self._requests[key] = request = _Request((url, query), now, value, answer)
        return _answer_to(request)

    def forget(self, key: str) -> None:
        if request := self._requests.pop(key, None):
            request.value.cancel()


def _answer_to(request: _Request) -> Answer | None:
    if not request.value.done():
        return request.earlier
    if not (error := request.value.exception()):
        return Answer(request.time, request.value.result())
    if not isinstance(error, QueryFailed):
        log.error("a Prometheus query failed", exc_info=error)
    return Answer(request.time, problem=str(error) or type(error).__name__)


def ask(url: str, query: str, deadline: float = DEADLINE) -> float:
    """Returns the query's one value, or raises QueryFailed."""
    try:
        status, body = asyncio.run(_fetch(url, query, deadline))
    except TimeoutError:
        raise QueryFailed(f"Prometheus did not answer within {deadline:g}s") from None
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise QueryFailed(f"cannot reach Prometheus: {_shortened(str(error))}") from None
    try:
        return _value_in(msgspec.json.decode(body, type=_Response))
    except (ValueError, RecursionError, msgspec.DecodeError):
        raise QueryFailed(f"the answer from Prometheus cannot be read (HTTP {status})") from None


async def _fetch(url: str, query: str, deadline: float) -> tuple[int, bytes]:
    """Follows no redirect and uses no proxy, so only the administrator's address is called."""
    # Prometheus stops work on the query at the deadline too. Two series are already too many.
    form = {"query": query, "timeout": f"{deadline:g}", "limit": "2"}
    headers, body = {"Accept-Encoding": "identity"}, b""
    async with (
        asyncio.timeout(deadline),
        httpx.AsyncClient(verify=_system_cas(), trust_env=False, timeout=None) as client,
        client.stream("POST", f"{url}/api/v1/query", data=form, headers=headers) as response,
    ):
        async for chunk in response.aiter_raw():
            if len(body := body + chunk) > _MAX_ANSWER_BYTES:
                raise QueryFailed("the answer to its query is too large; put the query in sum()")
    return response.status_code, body


@cache
def _system_cas() -> ssl.SSLContext:
    return ssl.create_default_context()


def _value_in(response: _Response) -> float:
    if response.status != "success" or not response.data:
        raise QueryFailed(f"Prometheus refused its query: {_shortened(response.error)}")
    if response.warnings:  # This is how a server says that part of the data was out of reach.
        raise QueryFailed(f"Prometheus warns about its query: {_shortened(response.warnings[0])}")
    kind, result = response.data.result_type, response.data.result
    if kind == "scalar":
        points = [msgspec.json.decode(result, type=_Point)]
    elif kind == "vector":
        points = [series.value for series in msgspec.json.decode(result, type=list[_Series])]
    else:
        raise QueryFailed(f"its query gives a {_shortened(kind)}, and must give one number")
    if not points:
        raise QueryFailed("its query matches no series")
    if len(points) > 1:
        raise QueryFailed("its query gives several series; put it in sum()")
    if not isfinite(value := float(points[0][1])):
        raise QueryFailed(f"its query gives {value}")
    if value < 0:
        raise QueryFailed("its query gives a negative number")
    return value


def _shortened(text: str) -> str:
    return text[:_MAX_QUOTE_LENGTH] or "no reason was given"
