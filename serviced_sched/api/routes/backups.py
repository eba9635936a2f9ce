"""The route that takes a backup of the store."""

from typing import Annotated

from fastapi import Depends, Request, Response

from serviced_sched.api.auth import ThisAgent
from serviced_sched.api.openapi import text_answer
from serviced_sched.api.routing import operator_router
from serviced_sched.store import backup as backup_file
from serviced_sched.store.backup import Copier

router = operator_router()

_JSON_LINES = "application/x-ndjson"


async def _copier(request: Request, agent: ThisAgent) -> Copier:
    if not hasattr(request.app.state, "copier"):
        request.app.state.copier = Copier(agent.store)
    copier: Copier = request.app.state.copier
    return copier


@router.get(
    "/backup",
    response_class=Response,
    responses={200: text_answer(_JSON_LINES, "One JSON object on each line")},
)
def backup(copier: Annotated[Copier, Depends(_copier)]) -> Response:
    """Returns every stored record, as the file that `restore` reads."""
    return Response(backup_file.encode(copier.take()), media_type=_JSON_LINES)
