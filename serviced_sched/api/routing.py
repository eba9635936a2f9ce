"""Connects a route to its operation, and checks the caller's access to it.

A request's token is checked first, and only then is its body read.
"""

from collections.abc import Callable, Coroutine
from functools import partial, wraps
from inspect import Parameter, Signature, iscoroutinefunction, signature, unwrap
from typing import Any, TypeVar
from urllib.parse import urlencode

import anyio
import msgspec
from fastapi import APIRouter, Depends, Request, Response
from fastapi.routing import APIRoute
from pydantic_core import to_json

from serviced_sched.api.auth import is_agents_own_token, read_bearer, require_token
from serviced_sched.api.json_body import JsonRequest, run_inline_if_quick
from serviced_sched.api.openapi import json_answer
from serviced_sched.api.parameters import DryRunBody
from serviced_sched.model import limits
from serviced_sched.model.errors import NotStarted, Unreachable
from serviced_sched.operations.listings.query import Page
from serviced_sched.operations.operation import Access, Command, Operation
from serviced_sched.operations.permissions import check_app
from serviced_sched.operations.runner import Operations

OperationRequest = TypeVar("OperationRequest")
Endpoint = TypeVar("Endpoint", bound=Callable[..., Any])

_ACCESS: dict[Callable[..., Any], Access] = {}
_RESPONSE_TYPES: dict[Callable[..., Any], Any] = {}
_OPTIONAL_BODY = Parameter(
    "body", Parameter.KEYWORD_ONLY, annotation=DryRunBody, default=DryRunBody(dry_run=False)
)


def operator_router() -> APIRouter:
    """Returns a router for `/v1` routes, which need a token."""
    # The route class checks the token; the dependency puts it in the OpenAPI description.
    return APIRouter(prefix="/v1", route_class=OperatorRoute, dependencies=[Depends(read_bearer)])


def serves(
    operation: Operation[OperationRequest, Any],
) -> Callable[[Callable[..., OperationRequest]], Callable[..., Response]]:
    """Makes an endpoint of a function that turns HTTP parameters into the operation's request.

    It goes below the route's decorator. The route takes its role and its response type from the
    operation. Every command takes `dry_run`: its `body` is a `DryRunBody`, or it is given one.
    """

    def make_endpoint(translate: Callable[..., OperationRequest]) -> Callable[..., Response]:
        declared = signature(translate).parameters
        is_command = isinstance(operation, Command)

        @wraps(translate)
        def endpoint(http_request: Request, **parameters: Any) -> Response:
            operations: Operations = http_request.app.state.operations
            request: Any = translate(**{name: parameters[name] for name in declared})
            if is_command:
                request = msgspec.structs.replace(request, dry_run=parameters["body"].dry_run)
            answer = operations.run(operation, request, http_request.state.token)
            return _json_response(http_request, answer)

        # FastAPI reads the signature to find out which parameters to pass.
        request_parameter = Parameter("http_request", Parameter.KEYWORD_ONLY, annotation=Request)
        parameters = [*declared.values(), request_parameter]
        if is_command and "body" not in declared:
            parameters.append(_OPTIONAL_BODY)
        vars(endpoint)["__signature__"] = Signature(parameters, return_annotation=Response)
        _ACCESS[translate], _RESPONSE_TYPES[translate] = operation.access, operation.response_type
        return endpoint

    return make_endpoint


def allow(access: Access) -> Callable[[Endpoint], Endpoint]:
    """Declares who may call a route that serves no operation, such as a stream.

    The route itself must hide other apps from a limited token.
    """

    def declare(endpoint: Endpoint) -> Endpoint:
        _ACCESS[endpoint] = access
        return endpoint

    return declare


def access_of(endpoint: Callable[..., Any]) -> Access:
    """Returns who may call the endpoint. A route that declares nothing is for administrators."""
    return _ACCESS.get(unwrap(endpoint), Access())


class OperatorRoute(APIRoute):
    """A route that checks the caller's token before it reads the body.

    A FastAPI dependency cannot do that. It runs only after the whole body has been read and parsed,
    even for an unknown caller.
    """

    def __init__(self, path: str, endpoint: Callable[..., Any], **options: Any) -> None:
        if kind := _RESPONSE_TYPES.get(unwrap(endpoint)):
            options["responses"] = {200: json_answer(kind), **(options.get("responses") or {})}
        super().__init__(path, _in_one_thread(endpoint), **options)

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()
        access = access_of(self.endpoint)
        may_have_no_body = _OPTIONAL_BODY in signature(self.endpoint).parameters.values()

        async def check_and_handle(request: Request) -> Response:
            agent, bearer = request.app.state.agent, await read_bearer(request)
            try:
                is_quick = is_agents_own_token(agent, bearer)
                token = await run_inline_if_quick(
                    require_token, request, agent, bearer, is_quick=is_quick
                )
            except Unreachable as error:
                raise NotStarted(str(error)) from error
            # The body is not read yet, so this check assumes a dry run. It is repeated below.
            access.check(token, dry_run=True)
            url_length = len(request.scope["raw_path"]) + len(request.scope["query_string"])
            limits.QUERY_SIZE.check(url_length, "the path with its query")
            if "app" in request.path_params:
                check_app(token, request.path_params["app"])
            request.state.token = token
            if self.body_field:
                request = await JsonRequest.read(request, may_be_empty=may_have_no_body)
            body = await request.json() if self.body_field else {}
            access.check(token, dry_run=body.get("dry_run") is True)
            return await handle(request)

        return check_and_handle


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


def _in_one_thread(endpoint: Callable[..., Any]) -> Callable[..., Any]:
    """Makes a blocking endpoint run in a worker thread, with only one switch of threads.

    FastAPI would switch twice: once for the endpoint, and once to validate its answer.
    """

    @wraps(endpoint)
    async def threaded(**arguments: Any) -> Any:
        return await anyio.to_thread.run_sync(partial(endpoint, **arguments))

    return endpoint if iscoroutinefunction(endpoint) else threaded
