"""Which workers are asked about an image, and the agents' routes for asking them."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from time import monotonic
from typing import Annotated, TypeVar

import httpx
import msgspec
from fastapi import APIRouter, Depends, Request, Response
from starlette.requests import ClientDisconnect

from serviced_sched.agent.agent import Agent
from serviced_sched.api.auth import ThisAgent, require_agent
from serviced_sched.model.access import Token, covers
from serviced_sched.model.builds import Names, RegistryAnswer
from serviced_sched.model.cluster import Member
from serviced_sched.model.definitions import Definitions
from serviced_sched.model.errors import BadInput, Unreachable
from serviced_sched.model.service import Service
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.operations import permissions
from serviced_sched.operations.builds.lookup import NOTHING_FOUND, Found, Question, look_up
from serviced_sched.operations.builds.record import has_tag, last_build
from serviced_sched.runtime.interface import LOOKUP_SECONDS, ImageSource, RuntimeFailure
from serviced_sched.security.tls import client_context

Answer = TypeVar("Answer")

MAX_HOSTS_ASKED = 16  # for one service; the others are checked when an instance starts there
_NO_WORKERS_REST = 1.0

router = APIRouter(
    prefix="/internal/images", dependencies=[Depends(require_agent)], include_in_schema=False
)


class BuildFinder:
    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        # So that a rush of applies does not search all hosts each time, to find nobody to ask.
        self._no_workers_until = 0.0

    def find(self, token: Token, definitions: Definitions) -> Found:
        tagged = [service for service in definitions.services if has_tag(service)]
        if not tagged or monotonic() < self._no_workers_until:
            return NOTHING_FOUND
        agent = self._agent
        with agent.cache.current() as cache:
            snapshot = cache.snapshot
            workers = {
                name: presence
                for name, presence in cache.agents.items()
                if presence.url and (host := snapshot.hosts.get(name))
                if "docker" in host.runtimes and "docker" not in host.faults
            }
            if not workers:
                self._no_workers_until = monotonic() + _NO_WORKERS_REST
                return NOTHING_FOUND
            permissions.check_reach(token, snapshot, definitions, prune=False)
            allowed = [service for service in tagged if _may_ask(token, snapshot, service)]
            questions = _questions(snapshot, allowed, workers)
        asked = {host: workers[host] for question in questions for host in question.hosts}
        own = {agent.settings.name: agent.images} if agent.images else {}
        is_plain = all(presence.url.startswith("http:") for presence in asked.values())
        verify = False if is_plain else client_context(agent.settings.ca_file)
        with httpx.Client(timeout=LOOKUP_SECONDS + 1, verify=verify, trust_env=False) as http:
            remote = {host: _RemoteImages(http, presence) for host, presence in asked.items()}
            return look_up(questions, {**remote, **own})


async def _build_finder(request: Request) -> BuildFinder:
    finder: BuildFinder = request.app.state.build_finder
    return finder


TheBuildFinder = Annotated[BuildFinder, Depends(_build_finder)]


def _may_ask(token: Token, snapshot: Snapshot, service: Service) -> bool:
    """A viewer can deploy nothing, so it learns only about what a stored service would run."""
    if token.role != "viewer":
        return True
    stored = snapshot.services.get(service.key)
    return stored is not None and _subject(stored) == _subject(service)


def _subject(service: Service) -> tuple[str, ...]:
    return service.task.image, service.task.pull_policy, service.pool, service.host


def _questions(
    snapshot: Snapshot, services: Sequence[Service], workers: Mapping[str, Member]
) -> list[Question]:
    """Only the hosts that a service may use are asked about its image."""
    scopes: dict[tuple[str, str, str], list[Service]] = defaultdict(list)
    for service in services:
        scopes[service.app, service.pool, service.host].append(service)
    questions = []
    for (app, pool, pin), own in scopes.items():
        grant = snapshot.grant(app)
        hosts = sorted(
            name
            for name, host in snapshot.hosts.items()
            if host.pool == pool and pin in ("", name)
            if "docker" in host.runtimes and not host.is_dead
            if not grant or (covers(grant.pools, pool) and covers(grant.hosts, name))
        )
        present = [host for host in hosts if host in workers]
        in_use = _hosts_in_use(snapshot, own, present) if len(present) > MAX_HOSTS_ASKED else {}
        for service in own:
            first = dict.fromkeys([*in_use.get(service.key, ()), *present[:MAX_HOSTS_ASKED]])
            asked, recorded = list(first)[:MAX_HOSTS_ASKED], last_build(snapshot, service)
            questions.append(Question(service, recorded, asked, len(present) == len(hosts)))
    return questions


def _hosts_in_use(
    snapshot: Snapshot, services: Sequence[Service], hosts: Sequence[str]
) -> dict[str, list[str]]:
    stored: dict[str, list[str]] = {s.key: [] for s in services if s.key in snapshot.services}
    for document in filter(None, map(snapshot.host_assignments.get, hosts if stored else ())):
        for assignment in document.assignments:
            if assignment.service in stored:
                stored[assignment.service].append(assignment.host)
    return stored


class _RemoteImages:
    def __init__(self, http: httpx.Client, owner: Member) -> None:
        self._http, self._owner = http, owner

    def on_host(self, images: Sequence[str]) -> dict[str, Names]:
        return self._post("on-host", images, dict[str, Names])

    def in_registry(self, images: Sequence[str]) -> dict[str, RegistryAnswer]:
        return self._post("in-registry", images, dict[str, RegistryAnswer])

    def _post(self, question: str, images: Sequence[str], kind: type[Answer]) -> Answer:
        url = f"{self._owner.url}{router.prefix}/{question}"
        headers = {"Authorization": f"Bearer {self._owner.secret}"}
        try:
            response = self._http.post(url, json=images, headers=headers).raise_for_status()
            return msgspec.json.decode(response.content, type=kind)
        except (httpx.HTTPError, httpx.InvalidURL, msgspec.DecodeError) as error:
            raise RuntimeFailure(f"{url} does not answer: {error}") from error


async def _images(request: Request) -> list[str]:
    """As a dependency, so that the body is read only after the caller has been checked."""
    try:
        return msgspec.json.decode(await request.body(), type=list[str])
    except ClientDisconnect:  # the asking agent gave up, as it does while this one is frozen
        raise BadInput("the body was cut short; send it again") from None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise BadInput(f"the body must be a list of image names: {error}") from None


async def _source(agent: ThisAgent) -> ImageSource:
    if not agent.images:
        raise Unreachable(f"{agent.settings.name} does not offer the docker runtime")
    return agent.images


_Images = Annotated[list[str], Depends(_images)]
_Source = Annotated[ImageSource, Depends(_source)]


@router.post("/on-host")
def on_host(source: _Source, images: _Images) -> Response:
    try:
        return _json(source.on_host(images))
    except RuntimeFailure as error:
        raise Unreachable(str(error)) from error


@router.post("/in-registry")
def in_registry(source: _Source, images: _Images) -> Response:
    return _json(source.in_registry(images))


def _json(answer: object) -> Response:
    return Response(msgspec.json.encode(answer), media_type="application/json")
