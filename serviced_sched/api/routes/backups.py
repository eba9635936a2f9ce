"""The routes that take a backup of the store."""

import threading
from typing import Annotated

from fastapi import Depends, Request, Response
from pydantic import Field

from serviced_sched.api.auth import ThisAgent
from serviced_sched.api.openapi import text_answer
from serviced_sched.api.parameters import Body
from serviced_sched.api.routing import operator_router
from serviced_sched.operations.builds.backup_files import with_files
from serviced_sched.store import backup as backup_file
from serviced_sched.store.backup import Backup, Copier

router = operator_router()

_JSON_LINES = "application/x-ndjson"
_ANSWER = text_answer(_JSON_LINES, "One JSON object on each line")
_ONE_AT_A_TIME = threading.Lock()  # Deriving a key from a passphrase takes much memory.


class EncryptedBackupBody(Body):
    passphrase: str = Field(description="Encrypts the file")


async def _copier(request: Request, agent: ThisAgent) -> Copier:
    if not hasattr(request.app.state, "copier"):
        request.app.state.copier = Copier(agent.store)
    copier: Copier = request.app.state.copier
    return copier


def _take(copier: Copier, agent: ThisAgent) -> Backup:
    return with_files(copier.take(), agent.artifacts.folder)


@router.get("/backup", response_class=Response, responses={200: _ANSWER})
def backup(agent: ThisAgent, copier: Annotated[Copier, Depends(_copier)]) -> Response:
    """Returns every stored record and projects' mounted files, as the file that `restore` reads."""
    return Response(backup_file.encode(_take(copier, agent)), media_type=_JSON_LINES)


@router.post("/backup", response_class=Response, responses={200: _ANSWER})
def encrypted_backup(
    body: EncryptedBackupBody, agent: ThisAgent, copier: Annotated[Copier, Depends(_copier)]
) -> Response:
    """Returns every stored record and this agent's keys for secrets, as an encrypted file."""
    with _ONE_AT_A_TIME:
        data = backup_file.encrypt(_take(copier, agent), agent.config.secret_keys, body.passphrase)
    return Response(data, media_type=_JSON_LINES)
