"""The routes by which images and bundles of files reach the cluster."""

from typing import Annotated

import anyio
from fastapi import Query, Request, Response
from pydantic import Field

from serviced_sched.api.auth import ThisAgent
from serviced_sched.api.blob_transfer import json_response, receive_blob
from serviced_sched.api.openapi import json_answer
from serviced_sched.api.parameters import MAX_NAMES, Body
from serviced_sched.api.peers import peer_of
from serviced_sched.api.read_only_store import refuse_command
from serviced_sched.api.routing import allow, operator_router, serves
from serviced_sched.model import api
from serviced_sched.model.artifacts import Blob
from serviced_sched.operations.builds import listing
from serviced_sched.operations.operation import Access

router = operator_router()

_OPERATOR = Access("operator", per_app=True)
_GZIP_BODY = {
    "requestBody": {
        "required": True,
        "content": {"application/gzip": {"schema": {"type": "string", "format": "binary"}}},
    }
}


class FindBlobsBody(Body):
    digests: list[str] = Field(max_length=MAX_NAMES, description="Of the uncompressed content")


@router.get("/images")
@serves(listing.list_images)
def list_images() -> None:
    """Lists the images and files that the cluster keeps, and the hosts that have them."""


@router.post("/apps/{app}/blobs/find", responses={200: json_answer(api.FoundBlobs)})
@allow(_OPERATOR)
def find_blobs(app: str, body: FindBlobsBody, request: Request, agent: ThisAgent) -> Response:
    """Returns which of these blobs the app has sent already. They stay for another hour."""
    digests = [Blob(app, digest).checked().digest for digest in body.digests]
    answer: api.FoundBlobs = {
        "stored": agent.patience.retry(lambda: agent.artifacts.copies.find(app, digests)),
        "shares_docker": bool(agent.config.machine and peer_of(request).local_address),
    }
    return json_response(answer)


@router.post(
    "/apps/{app}/blobs/{digest}",
    responses={200: json_answer(api.StoredBlob)},
    openapi_extra=_GZIP_BODY,
)
@allow(_OPERATOR)
async def upload_blob(
    app: str,
    digest: str,
    request: Request,
    agent: ThisAgent,
    dry_run: Annotated[bool, Query(description="Only check it")] = False,
) -> Response:
    """Stores a layer, an image's config or a bundle of files, for an `apply` to refer to.

    The body is compressed with gzip, and the digest is that of its uncompressed content.
    """
    if not agent.config.stores_commands:
        await anyio.to_thread.run_sync(refuse_command, agent)
    size = await receive_blob(request, agent, Blob(app, digest), dry_run=dry_run)
    answer: api.StoredBlob = {"digest": digest, "size": size}
    return json_response(answer)
