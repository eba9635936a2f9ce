"""What the routes that list share: their parameters, their views and the link to the next page."""

from typing import Annotated
from urllib.parse import urlencode

import msgspec
from fastapi import Depends, Query, Request, Response

from serviced_sched.api.listings.paging import Page, Paging
from serviced_sched.api.views import Viewer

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
