"""Connects a route to its operation, and holds what all groups of routes share.

A request is let in by its token first, and only then is its body read.
"""

import json
from collections import Counter
from collections.abc import Callable, Coroutine
from functools import partial, wraps
from inspect import Parameter, Signature, iscoroutinefunction, signature, unwrap
from typing import Annotated, Any, NoReturn, TypeVar
from urllib.parse import urlencode

import anyio
import msgspec
from fastapi import APIRouter, Depends, Query, Request, Response
from fastapi.routing import APIRoute
from pydantic import BaseModel, ConfigDict, Field, model_validator
from pydantic_core import to_json
from starlette.datastructures import MutableHeaders
from starlette.requests import ClientDisconnect

from serviced_sched.api.auth import authenticate, bearer_of, is_own
from serviced_sched.api.openapi import json_answer
from serviced_sched.formats.input import check_depth, check_text_size
from serviced_sched.formats.native.source import quote
from serviced_sched.model import limits
from serviced_sched.model.errors import BadInput, Problem
from serviced_sched.model.job import (
    MAX_REASON,
    NO_OPTIONS,
    JobOptions,
    parse_dependency,
    parse_priority,
)
from serviced_sched.operations.listings.query import Page, Paging
from serviced_sched.operations.operation import Access, Operation
from serviced_sched.operations.permissions import check_app
from serviced_sched.operations.runner import Operations

T = TypeVar("T")

OperationRequest = TypeVar("OperationRequest")
Endpoint = TypeVar("Endpoint", bound=Callable[..., Any])

# These keep a job, a schedule, a grant and a token well within one ZooKeeper node.
MAX_AFTER = 100
MAX_SCHEDULED = 100
MAX_NAMES = 1000
_MAX_CURSOR = 1000
_SMALL_BODY = 64 * 1024

_ACCESS: dict[Callable[..., Any], Access] = {}
_RESPONSE_TYPES: dict[Callable[..., Any], Any] = {}


def operator_router() -> APIRouter:
    # The route class checks the token; the dependency puts it in the OpenAPI description.
    return APIRouter(prefix="/v1", route_class=OperatorRoute, dependencies=[Depends(bearer_of)])


def serves(
    operation: Operation[OperationRequest, Any],
) -> Callable[[Callable[..., OperationRequest]], Callable[..., Response]]:
    """Makes an endpoint of a function that turns HTTP parameters into the operation's request.

    It goes below the route's decorator. The route takes its role and its response type from the
    operation.
    """

    def make_endpoint(translate: Callable[..., OperationRequest]) -> Callable[..., Response]:
        @wraps(translate)
        def endpoint(http_request: Request, **parameters: Any) -> Response:
            operations: Operations = http_request.app.state.operations
            answer = operations.run(operation, translate(**parameters), http_request.state.token)
            return _json_response(http_request, answer)

        # FastAPI reads the signature to find out which parameters to pass.
        own = Parameter("http_request", Parameter.KEYWORD_ONLY, annotation=Request)
        parameters = [*signature(translate).parameters.values(), own]
        vars(endpoint)["__signature__"] = Signature(parameters, return_annotation=Response)
        _ACCESS[translate], _RESPONSE_TYPES[translate] = operation.access, operation.response_type
        return endpoint

    return make_endpoint


def allow(access: Access) -> Callable[[Endpoint], Endpoint]:
    """Opens a route that serves no operation, such as a stream. It must hide other apps itself."""

    def declare(endpoint: Endpoint) -> Endpoint:
        _ACCESS[endpoint] = access
        return endpoint

    return declare


def access_of(endpoint: Callable[..., Any]) -> Access:
    """A route that declares nothing is for administrators."""
    return _ACCESS.get(unwrap(endpoint), Access())


def _json_response(request: Request, answer: object) -> Response:
    if not isinstance(answer, Page):  # msgspec is faster, but refuses numpy's floats
        return Response(to_json(answer, inf_nan_mode="null"), media_type="application/json")
    response = Response(msgspec.json.encode(list(answer)), media_type="application/json")
    if answer.cursor:
        kept = [item for item in request.query_params.multi_items() if item[0] != "after"]
        query = urlencode([*kept, ("after", answer.cursor)])
        # The link is relative, as a proxy may serve the API under another name or path.
        response.headers["Link"] = f'<?{query}>; rel="next"'
    return response


class OperatorRoute(APIRoute):
    """A dependency would run only after FastAPI had read and parsed a stranger's whole body."""

    def __init__(self, path: str, endpoint: Callable[..., Any], **options: Any) -> None:
        if kind := _RESPONSE_TYPES.get(unwrap(endpoint)):
            options["responses"] = {200: json_answer(kind), **(options.get("responses") or {})}
        super().__init__(path, _threaded(endpoint), **options)

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()
        access = access_of(self.endpoint)

        async def checked(request: Request) -> Response:
            agent, bearer = request.app.state.agent, await bearer_of(request)
            token = await _run(authenticate, agent, bearer, is_quick=is_own(agent, bearer))
            access.check(token, dry_run=True)
            target = len(request.scope["raw_path"]) + len(request.scope["query_string"])
            limits.QUERY_SIZE.check(target, "the path with its query")
            if "app" in request.path_params:
                check_app(token, request.path_params["app"])
            request.state.token = token
            if self.body_field:
                request = await _JsonRequest.read(request)
            body = await request.json() if self.body_field else {}
            access.check(token, dry_run=body.get("dry_run") is True)
            return await handle(request)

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


class JobBody(Body):
    priority: int | str = Field(0, description="From -20, first, to 19; or high, normal or low")
    reason: str = Field("", max_length=MAX_REASON, description="rate-limit:N:NAME allows N at once")
    after: list[str] = Field([], max_length=MAX_AFTER, description="ID, or ID:STATE,STATE")

    def options(self) -> JobOptions:
        after = tuple(map(parse_dependency, self.after))
        return JobOptions(parse_priority(self.priority), self.reason, after)


class DryRunBody(Body):
    dry_run: bool = Field(False, description="Only say what it would do")


class QueuedBody(Body):
    job: JobBody | None = Field(None, description="For the jobs that this makes")

    def job_options(self) -> JobOptions:
        return self.job.options() if self.job else NO_OPTIONS


async def _paging(
    limit: Annotated[int | None, Query(ge=1, lt=2**31, description="By default all")] = None,
    after: Annotated[
        str | None, Query(max_length=_MAX_CURSOR, description="From the last page's Link header")
    ] = None,
) -> Paging:
    return Paging(limit, after)


ThePaging = Annotated[Paging, Depends(_paging)]
Names = Annotated[list[str], Query(default_factory=list, description="NAME or APP.NAME")]
States = Annotated[list[str], Query(default_factory=list, description="In any of these states")]
