"""The routes for the dashboard's files, which hold no data and need no token, and its overview."""

from functools import cache
from hashlib import sha256
from importlib.resources import files
from pathlib import PurePath
from typing import Annotated

import msgspec
from fastapi import APIRouter, HTTPException, Query, Request, Response

from serviced_sched.api import dashboard
from serviced_sched.api.auth import CallerToken
from serviced_sched.api.dashboard.overview import OverviewCache
from serviced_sched.api.openapi import json_answer
from serviced_sched.api.routing import allow, operator_router
from serviced_sched.model import api
from serviced_sched.operations.operation import Access
from serviced_sched.operations.runner import Operations

router = operator_router()
pages = APIRouter(include_in_schema=False)

_MEDIA_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_CONTENT_SECURITY_POLICY = (
    "default-src 'none'",
    *(f"{kind}-src 'self'" for kind in ("script", "style", "img", "connect")),
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    # The browser then refuses to parse any string as markup, should a script ever ask it to.
    "require-trusted-types-for 'script'",
    "trusted-types 'none'",
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_CONTENT_SECURITY_POLICY),
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
    "Cache-Control": "no-cache",  # so that an upgrade never mixes old modules with new
}


@router.get("/overview", responses={200: json_answer(api.Overview | api.OverviewTag)})
@allow(Access("viewer", per_app=True))
def overview(
    request: Request,
    token: CallerToken,
    unless: Annotated[str, Query(max_length=64, description="The last answer's `tag`")] = "",
) -> Response:
    """Returns a summary of the cluster, for polling. If it is unchanged, only `tag` and `lag`."""
    overviews: OverviewCache = request.app.state.overviews
    operations: Operations = request.app.state.operations
    tag, lag, content = overviews.overview(token.apps, token.sees_values)
    answer: api.OverviewTag = {"tag": tag, "lag": lag}
    if tag != unless:
        if token.apps:
            content = operations.app_filter(token).filter_answer(api.OverviewContent, content)
        answer = api.Overview(tag=tag, lag=lag, **content)
    body = msgspec.json.encode(answer)
    return Response(body, media_type="application/json", headers={"Cache-Control": "no-store"})


@pages.get("/")
async def page(request: Request) -> Response:
    return _file_response(request, "index.html")


@pages.get("/dashboard/{name}")
async def asset(request: Request, name: str) -> Response:
    if name not in _files():
        raise HTTPException(404)
    return _file_response(request, name)


def _file_response(request: Request, name: str) -> Response:
    content = _files()[name]
    headers = _HEADERS | {"ETag": f'"{sha256(content).hexdigest()[:16]}"'}
    if request.headers.get("If-None-Match") == headers["ETag"]:
        return Response(status_code=304, headers=headers)
    return Response(content, headers=headers, media_type=_MEDIA_TYPES[PurePath(name).suffix])


@cache
def _files() -> dict[str, bytes]:
    """Loads the files once. A request picks one by name, so its path never reaches the disk."""
    found = files(dashboard).iterdir()
    return {f.name: f.read_bytes() for f in found if PurePath(f.name).suffix in _MEDIA_TYPES}
