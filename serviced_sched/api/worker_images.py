"""Lets an agent ask a worker about its images. This holds the client and the routes it calls."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Annotated, TypeVar

import msgspec
from fastapi import APIRouter, Depends, Request, Response
from starlette.requests import ClientDisconnect

from serviced_sched.agent.agent import Agent
from serviced_sched.agent.calls import AgentVerifier, RemoteAgent
from serviced_sched.api.auth import ThisAgent, require_agent
from serviced_sched.model.builds import Names, RegistryAnswer
from serviced_sched.model.cluster import Member
from serviced_sched.model.errors import BadInput, SchedulerError, Unreachable
from serviced_sched.runtime.interface import LOOKUP_SECONDS, ImageSource, RuntimeFailure

Answer = TypeVar("Answer")

router = APIRouter(
    prefix="/internal/images", dependencies=[Depends(require_agent)], include_in_schema=False
)


@contextmanager
def connect_to_workers(
    agent: Agent, workers: Mapping[str, Member]
) -> Iterator[Mapping[str, ImageSource]]:
    """Provides an image source for each worker. This agent's own images are read without HTTP."""
    local = {agent.config.name: agent.images} if agent.images else {}
    verifier = AgentVerifier.of_agent(agent.config, agent.store)
    remote = [RemoteAgent(host, member, verifier) for host, member in workers.items()]
    yield {**{worker.host: _RemoteImages(worker) for worker in remote}, **local}


class _RemoteImages:
    def __init__(self, worker: RemoteAgent) -> None:
        self._worker = worker

    def on_host(self, images: Sequence[str]) -> dict[str, Names]:
        return self._post("on-host", images, dict[str, Names])

    def has(self, images: Sequence[str]) -> dict[str, bool]:
        return self._post("has", images, dict[str, bool])

    def in_registry(self, images: Sequence[str]) -> dict[str, RegistryAnswer]:
        return self._post("in-registry", images, dict[str, RegistryAnswer])

    def _post(self, route: str, images: Sequence[str], kind: type[Answer]) -> Answer:
        try:
            path = f"{router.prefix}/{route}"
            return self._worker.call(path, kind, timeout=LOOKUP_SECONDS + 1, body=list(images))
        except SchedulerError as error:
            raise RuntimeFailure(str(error)) from error


async def _read_image_names(request: Request) -> list[str]:
    """Reads the body. It is a dependency, so that it runs only after the caller is checked."""
    try:
        return msgspec.json.decode(await request.body(), type=list[str])
    except ClientDisconnect:  # The caller timed out, for example while this agent was frozen.
        raise BadInput("the body was cut short; send it again") from None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise BadInput(f"the body must be a list of image names: {error}") from None


async def _image_source(agent: ThisAgent) -> ImageSource:
    if not agent.images:
        raise Unreachable(f"{agent.config.name} does not offer the docker runtime")
    return agent.images


_ImageNames = Annotated[list[str], Depends(_read_image_names)]
_Source = Annotated[ImageSource, Depends(_image_source)]


@router.post("/on-host")
def on_host(source: _Source, images: _ImageNames) -> Response:
    return _answer(source.on_host, images)


@router.post("/has")
def has(source: _Source, images: _ImageNames) -> Response:
    return _answer(source.has, images)


@router.post("/in-registry")
def in_registry(source: _Source, images: _ImageNames) -> Response:
    return _answer(source.in_registry, images)


def _answer(ask: Callable[[Sequence[str]], object], images: Sequence[str]) -> Response:
    try:
        return Response(msgspec.json.encode(ask(images)), media_type="application/json")
    except RuntimeFailure as error:
        raise Unreachable(str(error)) from error
