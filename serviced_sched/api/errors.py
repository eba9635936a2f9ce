"""Every failure, in one JSON shape."""

import json
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, Field
from starlette.exceptions import HTTPException

from serviced_sched.formats.native.source import (
    MAX_PROBLEMS,
    combine_problems,
    format_path,
    shorten,
)
from serviced_sched.model.errors import HTTP_STATUS, BadInput, Denied, Problem, SchedulerError


class Fault(BaseModel):
    message: str
    where: str = Field(description="Its key path, or empty")
    service: str = Field(description="APP.NAME of the service that it concerns, or empty")


class Refusal(BaseModel):
    error: str
    problems: list[Fault]


# Naming the range also keeps FastAPI from describing a 422 that is never sent.
DESCRIBED: dict[int | str, dict[str, Any]] = {
    "4XX": {
        "model": Refusal,
        "description": "400 bad input, 401 denied, 403 forbidden, 404 unknown, 409 stale, "
        "412 blocked",
    },
    "503": {"model": Refusal, "description": "The store or another agent does not answer"},
}


def install(app: FastAPI) -> None:
    for kind in (SchedulerError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, _refuse)


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        faults = error.errors()
        shown = [Problem(f["msg"], format_path(f["loc"])) for f in faults[:MAX_PROBLEMS]]
        error = combine_problems(shown, len(faults))
    if isinstance(error, HTTPException):
        message = f"{request.method} {request.url.path}: {error.detail}; see /openapi.json"
        return _response(error.status_code, message, (), dict(error.headers or {}))
    for kind, status in HTTP_STATUS.items():
        if isinstance(error, kind):
            problems = error.problems if isinstance(error, BadInput) else ()
            headers = {"WWW-Authenticate": "Bearer"} if kind is Denied else {}
            return _response(status, str(error), problems, headers)
    return _response(500, "the agent failed to handle this request; its log says why", (), {})


def _response(
    status: int, message: str, problems: tuple[Problem, ...], headers: dict[str, str]
) -> Response:
    faults = [
        {"message": shorten(p.message), "where": shorten(p.where), "service": p.service}
        | {key: name for key, name in (("pool", p.pool), ("datastore", p.datastore)) if name}
        for p in problems
    ]
    message = "\n".join(shorten(line) for line in message.split("\n"))
    # As ASCII, since a message may quote text that UTF-8 cannot hold.
    body = json.dumps({"error": message, "problems": faults})
    return Response(body, status, headers, media_type="application/json")
