"""Turns every error into a JSON response of the same shape."""

import json

from fastapi import FastAPI, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import HTTPConnection

from serviced_sched.formats.native.source import (
    MAX_PROBLEMS,
    combine_problems,
    format_path,
    shorten,
)
from serviced_sched.model import api
from serviced_sched.model.errors import (
    HTTP_STATUS,
    NOT_STARTED_HEADER,
    BadInput,
    Denied,
    NotStarted,
    Problem,
    SchedulerError,
)


def install(app: FastAPI) -> None:
    for kind in (SchedulerError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, handle_error)


async def handle_error(request: HTTPConnection, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        details = error.errors()
        shown = [
            Problem(detail["msg"], format_path(detail["loc"])) for detail in details[:MAX_PROBLEMS]
        ]
        error = combine_problems(shown, len(details))
    if isinstance(error, HTTPException):
        message = f"{request.scope['method']} {request.url.path}: {error.detail}; see /openapi.json"
        return _error_response(error.status_code, message, (), dict(error.headers or {}))
    for kind, status in HTTP_STATUS.items():
        if isinstance(error, kind):
            problems = error.problems if isinstance(error, BadInput) else ()
            headers = {"WWW-Authenticate": "Bearer"} if kind is Denied else {}
            if isinstance(error, NotStarted):
                headers[NOT_STARTED_HEADER] = "true"
            return _error_response(status, str(error), problems, headers)
    return _error_response(500, "the agent failed to handle this request; its log says why", (), {})


def _error_response(
    status: int, message: str, problems: tuple[Problem, ...], headers: dict[str, str]
) -> Response:
    body: api.ErrorBody = {
        "error": "\n".join(shorten(line) for line in message.split("\n")),
        "problems": [_problem_row(problem) for problem in problems],
    }
    # json.dumps writes ASCII, which matters when a message quotes text that UTF-8 cannot encode.
    return Response(json.dumps(body), status, headers, media_type="application/json")


def _problem_row(problem: Problem) -> api.ErrorProblem:
    row: api.ErrorProblem = {
        "message": shorten(problem.message),
        "where": shorten(problem.where),
        "service": problem.service,
    }
    if problem.pool:
        row["pool"] = problem.pool
    if problem.datastore:
        row["datastore"] = problem.datastore
    return row
