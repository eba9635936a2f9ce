"""How an operator's request is let in: the token first, and only then the body."""

import json
from collections import Counter
from collections.abc import Callable, Coroutine
from typing import Any, NoReturn

import anyio
from fastapi import Request, Response
from fastapi.routing import APIRoute
from starlette.datastructures import MutableHeaders
from starlette.requests import ClientDisconnect

from serviced_sched.api.access import bearer_of, require_operator
from serviced_sched.formats.native.source import quoted
from serviced_sched.model.errors import BadInput, Problem


class OperatorRoute(APIRoute):
    """A dependency would run only after FastAPI had read and parsed a stranger's whole body."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def checked(request: Request) -> Response:
            bearer = await bearer_of(request)
            await anyio.to_thread.run_sync(require_operator, request.app.state.agent, bearer)
            return await handle(await _JsonRequest.read(request) if self.body_field else request)

        return checked


class _JsonRequest(Request):
    _parsed: object

    @classmethod
    async def read(cls, original: Request) -> Request:
        # Every body is JSON, whatever `curl -d` calls it.
        MutableHeaders(scope=original.scope)["content-type"] = "application/json"
        request = cls(original.scope, original.receive)
        try:
            request._parsed = await anyio.to_thread.run_sync(_parse, await request.body())
        except ClientDisconnect:
            raise BadInput(Problem("was cut short; send it again", "body")) from None
        return request

    async def json(self) -> Any:
        return self._parsed


def _parse(body: bytes) -> object:
    """As in a definition file, 1.10 keeps its text and a repeated key is an error."""
    try:
        parsed = json.loads(
            body, parse_float=str, parse_constant=_no_constant, object_pairs_hook=_unique
        )
    except (ValueError, RecursionError) as error:
        raise BadInput(Problem(f"is not valid JSON: {error}", "body")) from None
    if not isinstance(parsed, dict):
        raise BadInput(Problem("must be a JSON object", "body"))
    return parsed


def _no_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a number")


def _unique(pairs: list[tuple[str, object]]) -> dict[str, object]:
    unique = dict(pairs)
    if len(unique) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"{quoted(key)} is given twice; keep one")
    return unique
