"""How an operator's request is let in: the token first, and only then the body.

The answer to a token that is limited to some apps is screened on its way out.

What every group of routes shares.

What the routes that list share: their parameters, their views and the link to the next page.
"""

import json
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial, wraps
from inspect import iscoroutinefunction, unwrap
from typing import Annotated, Any, NoReturn, TypeVar
from urllib.parse import urlencode

import anyio
import msgspec
from fastapi import APIRouter, Depends, Query, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from fastapi.routing import APIRoute
from pydantic import BaseModel, ConfigDict, Field, model_validator
from starlette.datastructures import MutableHeaders
from starlette.requests import ClientDisconnect

from serviced_sched.agent.agent import Agent
from serviced_sched.api.auth import TheToken, ThisAgent, authenticate, bearer_of, is_own, rule_of
from serviced_sched.formats.input import check_depth, check_text_size
from serviced_sched.formats.native.source import quote
from serviced_sched.model import limits
from serviced_sched.model.access import Token
from serviced_sched.model.errors import BadInput, Blocked, Problem
from serviced_sched.model.job import MAX_REASON, JobOptions, parse_dependency, parse_priority
from serviced_sched.operations import visibility
from serviced_sched.operations.listings.query import Page, Paging
from serviced_sched.operations.listings.views import Viewer
from serviced_sched.operations.permissions import app_of, check_app
from serviced_sched.operations.services import Operations
from serviced_sched.operations.visibility import AppFilter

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
    def screen() -> AppFilter:
        with agent.cache.current(fresh=False) as cache:
            return AppFilter(token, cache.snapshot)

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
        check_text_size(text, "body", limits.Allowance())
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
        raise ValueError(f"{quote(key)} is given twice; keep one")
    return unique


# These keep a job, a schedule, a grant and a token well within one ZooKeeper node.
MAX_AFTER = 100
MAX_SCHEDULED = 100
MAX_NAMES = 1000


def operator_router() -> APIRouter:
    # The route class checks the token; the dependency puts it in the OpenAPI description.
    return APIRouter(prefix="/v1", route_class=OperatorRoute, dependencies=[Depends(bearer_of)])


async def _operations(request: Request, token: TheToken) -> Operations:
    operations: Operations = request.app.state.operations
    return operations.acting_for(token)


def _service(agent: ThisAgent, token: TheToken, service: str) -> str:
    return visibility.own_names(token, agent.cache, [service])[0]


def _job(agent: ThisAgent, token: TheToken, job: str) -> str:
    if token.apps and (found := agent.cache.fresh_snapshot().jobs.get(job)):
        check_app(token, app_of(found))
    return job


TheOperations = Annotated[Operations, Depends(_operations)]
# The path's {service} and {job}, provided that the token may see them.
TheService = Annotated[str, Depends(_service)]
TheJob = Annotated[str, Depends(_job)]


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, str_max_length=limits.TEXT_LENGTH.most)

    @model_validator(mode="before")
    @classmethod
    def _is_bounded(cls, value: object) -> object:
        """Pydantic would word a fault for each of millions of members."""
        if isinstance(value, dict):
            limits.BODY_KEYS.check(len(value), "body")
            for key, member in value.items():
                if isinstance(member, list | dict):
                    limits.BODY_ITEMS.check(len(member), f"body[{quote(key)}]")
        return value


class JobRequest(Body):
    priority: int | str = Field(0, description="From -20, first, to 19; or high, normal or low")
    reason: str = Field("", max_length=MAX_REASON, description="rate-limit:N:NAME allows N at once")
    after: list[str] = Field([], max_length=MAX_AFTER, description="ID, or ID:STATE,STATE")

    def options(self) -> JobOptions:
        after = tuple(map(parse_dependency, self.after))
        return JobOptions(parse_priority(self.priority), self.reason, after)


class Queued(Body):
    job: JobRequest | None = Field(None, description="For the jobs that this makes")

    def through(self, operations: Operations) -> Operations:
        return operations.queueing(self.job.options()) if self.job else operations


_MAX_CURSOR = 1000


async def _viewer(request: Request) -> Viewer:
    viewer: Viewer = request.app.state.viewer
    return viewer


async def _paging(
    limit: Annotated[int | None, Query(ge=1, lt=2**31, description="By default all")] = None,
    after: Annotated[
        str | None, Query(max_length=_MAX_CURSOR, description="From the last page's Link header")
    ] = None,
) -> Paging:
    return Paging(limit, after)


TheViewer = Annotated[Viewer, Depends(_viewer)]
ThePaging = Annotated[Paging, Depends(_paging)]
Names = Annotated[list[str], Query(default_factory=list, description="NAME or APP.NAME")]
States = Annotated[list[str], Query(default_factory=list, description="In any of these states")]


def answer(request: Request, page: Page) -> Response:
    """The link is relative, as a proxy may serve the API under another name or path."""
    response = Response(msgspec.json.encode(list(page)), media_type="application/json")
    if page.cursor:
        kept = [item for item in request.query_params.multi_items() if item[0] != "after"]
        query = urlencode([*kept, ("after", page.cursor)])
        response.headers["Link"] = f'<?{query}>; rel="next"'
    return response
