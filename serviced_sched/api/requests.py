"""How an operator's request is let in: the token first, and only then the body.

The answer to a token that is limited to some apps is screened on its way out.
"""

import json
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial, wraps
from inspect import iscoroutinefunction, unwrap
from typing import Any, NoReturn, TypeVar

import anyio
from fastapi import Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from fastapi.routing import APIRoute
from starlette.datastructures import MutableHeaders
from starlette.requests import ClientDisconnect

from serviced_sched.agent.agent import Agent
from serviced_sched.api.access import authenticate, bearer_of, is_own, rule_of
from serviced_sched.api.permissions import check_app
from serviced_sched.api.sight import Screen
from serviced_sched.formats.bounds import check_depth, check_text
from serviced_sched.formats.native.source import quoted
from serviced_sched.model import limits
from serviced_sched.model.access import Token
from serviced_sched.model.errors import BadInput, Blocked, Problem

T = TypeVar("T")

_SMALL_BODY = 64 * 1024


class OperatorRoute(APIRoute):
    """A dependency would run only after FastAPI had read and parsed a stranger's whole body."""

    def __init__(self, path: str, endpoint: Callable[..., Any], **options: Any) -> None:
        super().__init__(path, _threaded(endpoint), **options)

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()
        rule = rule_of(unwrap(self.endpoint))

        async def checked(request: Request) -> Response:
            agent, bearer = request.app.state.agent, await bearer_of(request)
            token = await _run(authenticate, agent, bearer, is_quick=is_own(agent, bearer))
            rule.check(token, dry_run=True)
            target = len(request.scope["raw_path"]) + len(request.scope["query_string"])
            limits.QUERY_SIZE.check(target, "the path with its query")
            if "app" in request.path_params:
                check_app(token, request.path_params["app"])
            request.state.token = token
            if self.body_field:
                request = await _JsonRequest.read(request)
            body = await request.json() if self.body_field else {}
            rule.check(token, dry_run=body.get("dry_run") is True)
            answer = handle(request)
            return await (_screened(agent, token, answer) if token.apps else answer)

        return checked


def _threaded(endpoint: Callable[..., Any]) -> Callable[..., Any]:
    """FastAPI would go to another thread twice: for the endpoint, and to check its answer."""

    @wraps(endpoint)
    async def threaded(**arguments: Any) -> Any:
        return await anyio.to_thread.run_sync(partial(endpoint, **arguments))

    return endpoint if iscoroutinefunction(endpoint) else threaded


async def _run(work: Callable[..., T], *arguments: Any, is_quick: bool) -> T:
    """Going to another thread and back costs more than quick work does."""
    return work(*arguments) if is_quick else await anyio.to_thread.run_sync(work, *arguments)


async def _screened(agent: Agent, token: Token, answer: Awaitable[Response]) -> Response:
    def screen() -> Screen:
        with agent.mirror.current(fresh=False) as mirror:
            return Screen(token, mirror.snapshot)

    def screen_body(whole: Response) -> Response:
        link = {"Link": whole.headers["Link"]} if "Link" in whole.headers else None
        return JSONResponse(screen().answer(json.loads(bytes(whole.body))), headers=link)

    try:
        response = await answer
    except (BadInput, Blocked) as error:
        raise (await anyio.to_thread.run_sync(screen)).refusal(error) from None
    if isinstance(response, StreamingResponse):
        return response
    return await anyio.to_thread.run_sync(screen_body, response)


class _JsonRequest(Request):
    _parsed: object

    @classmethod
    async def read(cls, original: Request) -> Request:
        # Every body is JSON, whatever `curl -d` calls it.
        MutableHeaders(scope=original.scope)["content-type"] = "application/json"
        request = cls(original.scope, original.receive)
        try:
            body = await _bounded_body(original)
        except ClientDisconnect:
            raise BadInput(Problem("was cut short; send it again", "body")) from None
        request._parsed = await _run(_parse, body, is_quick=len(body) < _SMALL_BODY)
        return request

    async def body(self) -> bytes:
        """FastAPI asks only whether there is one, and then for the JSON."""
        return b"{}"

    async def json(self) -> Any:
        return self._parsed


async def _bounded_body(request: Request) -> bytearray:
    """A chunked body states no length, and may never end."""
    limits.REQUEST_SIZE.check(int(request.headers.get("content-length", 0)), "body")
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        limits.REQUEST_SIZE.check(len(body), "body")
    return body


def _parse(body: bytearray) -> object:
    """As in a definition file, 1.10 keeps its text and a repeated key is an error."""
    try:
        text = body.decode("utf-8-sig")
        check_text(text, "body", limits.Allowance())
        parsed = json.loads(
            text, parse_float=str, parse_constant=_no_constant, object_pairs_hook=_unique
        )
    except (ValueError, RecursionError) as error:
        raise BadInput(Problem(f"is not valid JSON: {error}", "body")) from None
    if not isinstance(parsed, dict):
        raise BadInput(Problem("must be a JSON object", "body"))
    check_depth(parsed, "body")
    return parsed


def _no_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a number")


def _unique(pairs: list[tuple[str, object]]) -> dict[str, object]:
    unique = dict(pairs)
    if len(unique) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"{quoted(key)} is given twice; keep one")
    return unique
