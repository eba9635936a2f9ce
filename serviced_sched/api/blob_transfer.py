"""The routes by which agents exchange blobs, and the streaming of a blob in either direction."""

import time
from collections.abc import AsyncIterator, Generator
from functools import partial
from typing import Annotated, TypeVar

import anyio
import msgspec
from fastapi import APIRouter, Depends, Request, Response
from starlette.requests import ClientDisconnect

from serviced_sched.agent.agent import Agent
from serviced_sched.agent.artifacts import holders, schedulers
from serviced_sched.agent.gateway.policy import certificate_problem
from serviced_sched.api.auth import Bearer, ThisAgent, presented_certificate, require_agent
from serviced_sched.api.json_body import read_limited_body
from serviced_sched.api.peers import peer_of
from serviced_sched.api.streaming import read_in_thread, run_while_allowed, start_stream
from serviced_sched.model import limits
from serviced_sched.model.artifacts import Blob
from serviced_sched.model.errors import BadInput, Denied, Forbidden, NotFound, Problem, Unreachable
from serviced_sched.model.gzip_stream import CHUNK_BYTES
from serviced_sched.operations.builds import artifacts
from serviced_sched.security.certificates import Holder
from serviced_sched.store import records

T = TypeVar("T")

TRANSFER_THREADS = 4  # Checking blobs must leave the other threads, and some CPU, to requests.

router = APIRouter(include_in_schema=False)
_FROM_AN_AGENT = [Depends(require_agent)]


async def receive_blob(request: Request, agent: Agent, blob: Blob, *, dry_run: bool = False) -> int:
    """Stores the request's body, and returns its size. A failure leaves nothing behind."""
    limits.BLOB_SIZE.check(int(request.headers.get("content-length", 0)), "body")
    threads, chunks, pending = request.app.state.transfer_threads, request.stream(), bytearray()

    async def receive() -> None:
        while chunk := await _next_chunk(chunks):
            pending.extend(chunk)
            if len(pending) >= CHUNK_BYTES:
                await anyio.to_thread.run_sync(incoming.write, bytes(pending), limiter=threads)
                pending.clear()

    with agent.artifacts.folder.receiving(blob) as incoming:
        await run_while_allowed(request, receive)
        await anyio.to_thread.run_sync(incoming.write, bytes(pending), limiter=threads)
        finish = incoming.verified if dry_run else incoming.store
        await anyio.to_thread.run_sync(finish, limiter=threads)
        return incoming.size


async def _next_chunk(chunks: AsyncIterator[bytes]) -> bytes:
    try:
        with anyio.fail_after(holders.STALL_SECONDS):
            return await anext(chunks, b"")
    except (ClientDisconnect, TimeoutError):
        raise BadInput(Problem("was cut short; send it again", "body")) from None


def json_response(answer: object) -> Response:
    return Response(msgspec.json.encode(answer), media_type="application/json")


async def _send_blob(request: Request, agent: Agent, blob: Blob) -> Response:
    def read() -> Generator[bytes, None, None]:
        with agent.artifacts.folder.read(blob) as chunks:
            yield from chunks

    return await start_stream(request, read_in_thread(read()))


async def _verify(request: Request, agent: Agent, blob: Blob) -> Response:
    verify, threads = agent.artifacts.folder.verify, request.app.state.transfer_threads
    return json_response(await anyio.to_thread.run_sync(verify, blob, limiter=threads))


async def read_body(request: Request, kind: type[T]) -> T:
    body = await read_limited_body(request, limits.REQUEST_SIZE)
    try:
        return msgspec.json.decode(body, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise BadInput(Problem(str(error), "body")) from None


# What a scheduler asks of any host that keeps copies.


@router.post(f"{holders.ROUTE}/sizes", dependencies=_FROM_AN_AGENT)
async def blob_sizes(request: Request, agent: ThisAgent) -> Response:
    body, folder = await read_body(request, holders.SizesRequest), agent.artifacts.folder
    sizes = await anyio.to_thread.run_sync(lambda: folder.sizes(body.blobs, keep=body.keep))
    return json_response(sizes)


@router.get(holders.ROUTE + "/{app}/{digest}", dependencies=_FROM_AN_AGENT)
async def read_blob(app: str, digest: str, request: Request, agent: ThisAgent) -> Response:
    return await _send_blob(request, agent, Blob(app, digest))


@router.post(holders.ROUTE + "/{app}/{digest}", dependencies=_FROM_AN_AGENT)
async def write_blob(app: str, digest: str, request: Request, agent: ThisAgent) -> Response:
    return json_response(await receive_blob(request, agent, Blob(app, digest)))


@router.post(holders.ROUTE + "/{app}/{digest}/verify", dependencies=_FROM_AN_AGENT)
async def verify_blob(app: str, digest: str, request: Request, agent: ThisAgent) -> Response:
    return await _verify(request, agent, Blob(app, digest))


# What a worker asks of a scheduler.


def _calling_host(request: Request, agent: ThisAgent, bearer: Bearer, host: str = "") -> str:
    """Returns the caller's name, from its certificate if it has one.

    An agent with no identity can read the whole store, so it is taken at its word.
    """
    if not peer_of(request).certificate:
        require_agent(request, agent, bearer)
    holder = presented_certificate(request) if peer_of(request).certificate else None
    if "scheduler" not in agent.config.roles or not agent.membership.joined:
        raise Unreachable(
            f"{agent.config.name} is not one of the cluster's schedulers at the moment"
        )
    if not holder:
        return host
    if not _is_member(agent, holder):
        raise Denied(f"the certificate of {holder.name} is no longer valid in this cluster")
    request.state.has_access = partial(_is_still_member, agent, holder)
    return holder.name


def _is_member(agent: Agent, holder: Holder, *, fresh: bool = True) -> bool:
    with agent.cache.current(fresh=fresh) as cache:
        identity = cache.table(records.IDENTITIES).get(holder.name)
        authority = cache.table(records.AUTHORITIES).get("hosts")
    is_known = identity is not None and identity.id == holder.identity
    return is_known and not certificate_problem(holder, authority, time.time())


def _is_still_member(agent: Agent, holder: Holder) -> bool:
    try:
        return _is_member(agent, holder, fresh=False)
    except Unreachable:  # No host can be removed while the store is down.
        return True


_CallingHost = Annotated[str, Depends(_calling_host)]


def _assigned_blob(name: str, digest: str, host: _CallingHost, agent: ThisAgent) -> Blob:
    with agent.cache.current() as cache:
        assigned = {ref.name: ref for ref in artifacts.assigned_artifacts(cache.snapshot, host)}
        record = cache.table(records.ARTIFACTS).get(name)
    ref = assigned.get(name)
    if not ref or digest not in (ref.digest, *(record.layers if record else ())):
        raise Forbidden(f"host {host} is not assigned anything that uses this blob")
    if not agent.artifacts.folder.sizes([blob := Blob(ref.app, digest)])[0]:
        raise NotFound(
            f"{agent.config.name} lacks it, and if `images` shows no host, apply it again"
        )
    return blob


_AssignedBlob = Annotated[Blob, Depends(_assigned_blob)]


@router.get(schedulers.ROUTE + "/{name}/{digest}")
async def read_assigned_blob(blob: _AssignedBlob, request: Request, agent: ThisAgent) -> Response:
    return await _send_blob(request, agent, blob)


@router.post(schedulers.ROUTE + "/{name}/{digest}/verify")
async def verify_assigned_blob(blob: _AssignedBlob, request: Request, agent: ThisAgent) -> Response:
    return await _verify(request, agent, blob)


@router.post(f"{schedulers.ROUTE}/unwanted-blobs")
async def unwanted_blobs(host: _CallingHost, request: Request, agent: ThisAgent) -> Response:
    blobs = await read_body(request, list[Blob])
    decide = agent.artifacts.copies.unwanted_blobs
    return json_response(await anyio.to_thread.run_sync(decide, host, blobs))


@router.post(f"{schedulers.ROUTE}/needed-images")
async def needed_images(_: _CallingHost, request: Request, agent: ThisAgent) -> Response:
    images = await read_body(request, dict[str, list[str]])
    decide = agent.artifacts.copies.needed_images
    return json_response(await anyio.to_thread.run_sync(decide, images))
