"""The routes that read and change the cluster."""

import time
from typing import Annotated, Any

from fastapi import Query
from pydantic import Field

from serviced_sched import __version__
from serviced_sched.api.access import ThisAgent
from serviced_sched.api.explanations import explanation
from serviced_sched.api.optimizing import Optimize
from serviced_sched.api.previews import plan_report
from serviced_sched.api.routing import Body, Queued, TheOperations, operator_router
from serviced_sched.api.views import Json, Views, slot
from serviced_sched.formats.native.read import parse_definitions
from serviced_sched.formats.native.write import snapshot_document
from serviced_sched.model.action import Suggestion
from serviced_sched.model.errors import BadInput, Problem
from serviced_sched.model.proposal import DEFAULT_TIME_LIMIT, parse_time_limit
from serviced_sched.planning import configuring
from serviced_sched.planning.intents import Verb
from serviced_sched.store import journal

router = operator_router()

_Names = Annotated[list[str], Query(default_factory=list, description="NAME or APP.NAME")]


class OptimizeRequest(Body):
    time_limit: int | str = Field(DEFAULT_TIME_LIMIT, description="Seconds, or like 2m")
    fewest_hosts: bool = False

    def parsed(self) -> Optimize:
        try:
            return Optimize(parse_time_limit(self.time_limit), self.fewest_hosts)
        except ValueError as error:
            raise BadInput(Problem(str(error), "optimize.time_limit")) from None


class SuggestedPlacement(Body):
    service: str
    index: int = Field(ge=0, lt=2**31)
    host: str
    claims: list[str] = Field([])


class PlanRequest(Body):
    definitions: dict[str, Any] = Field({}, description="A definition file, as JSON")
    prune: bool = False
    optimize: OptimizeRequest | None = Field(None, description="Place with the exact solver")


class PreviewRequest(PlanRequest):
    without: list[str] = Field([], description="Hosts to take as lost: HOST or LABEL=VALUE")


class ApplyRequest(PlanRequest, Queued):
    expect: dict[str, str] | None = Field(None, description="A plan's `expect`, to apply just that")
    proposal: list[SuggestedPlacement] = Field([], description="A plan's `optimization.proposal`")


class ScaleRequest(Body):
    instances: int


class CommandRequest(Queued):
    services: list[str] = Field([])
    app: str | None = None


@router.get("/status")
def status(agent: ThisAgent) -> Json:
    """The leader, the store, the live agents, and counts by state."""
    with agent.mirror.current() as mirror:
        snapshot, leader = mirror.snapshot.fork(), mirror.leader
        members, corrupt = sorted(mirror.agents.items()), dict(mirror.corrupt)
    cluster = agent.membership.cluster
    return {
        "leader": leader.name if leader else None,
        "cluster": cluster.id if cluster else None,
        "store": agent.store_name,
        "agent": agent.settings.name,
        "version": __version__,
        "agents": [
            {"name": name, "roles": member.roles, "url": member.url, "version": member.version}
            for name, member in members
        ],
        "corrupt": corrupt,
        "settings": configuring.values(snapshot.settings),
    } | Views(snapshot).counts()


@router.get("/hosts")
def hosts(agent: ThisAgent) -> list[Json]:
    """Every host, with what is reserved on it."""
    return Views(agent.mirror.fresh_snapshot()).hosts()


@router.get("/services")
def services(agent: ThisAgent, service: _Names, app: str | None = None) -> list[Json]:
    """Each service, and whether it has settled in the state that was asked for."""
    views = Views(agent.mirror.fresh_snapshot())
    return views.services(views.select(service, app))


@router.get("/instances")
def instances(agent: ThisAgent, service: _Names, app: str | None = None) -> list[Json]:
    """Each copy, and each slot that is pending."""
    views = Views(agent.mirror.fresh_snapshot())
    return views.instances(views.select(service, app))


@router.get("/services/{service}/explanation")
def explain(
    agent: ThisAgent, service: str, index: Annotated[int | None, Query(ge=0)] = None
) -> Json:
    """Why an instance waits, or why its host won, with every rule's verdict on every host."""
    return explanation(agent.mirror.fresh_snapshot(), service, index)


@router.get("/snapshot")
def snapshot(agent: ThisAgent) -> Json:
    """The live state as a definition file."""
    return snapshot_document(agent.mirror.fresh_snapshot(), time.time())


@router.get("/events")
def events(
    agent: ThisAgent, after: Annotated[str, Query(pattern=r"^[0-9]{1,18}\.[0-9]{1,18}$")] = "0.0"
) -> Json:
    """Recent history, oldest first. Pass the `cursor` back as `after` for what follows."""
    with agent.mirror.current() as mirror:
        pages = dict(mirror.event_pages)
    found = [
        event
        for source, seen in zip(journal.SOURCES, map(int, after.split(".")), strict=True)
        for page in journal.pages_of(pages, source)
        for event in page.events[max(0, seen - page.first) :]
    ]
    return {
        "cursor": ".".join(str(journal.last_page(pages, s).end) for s in journal.SOURCES),
        "events": [
            {"time": event.time, "kind": event.kind}
            | {
                key: value if value != "" else None
                for key, value in slot(event.service, event.index).items()
            }
            | {"host": event.host or None, "message": event.message, "by": event.by or None}
            for event in sorted(found, key=lambda event: event.time)
        ],
    }


@router.post("/plan")
def plan(agent: ThisAgent, body: PreviewRequest) -> Json:
    """What applying would do, and where. Nothing is written."""
    definitions = parse_definitions(body.definitions)
    optimize = body.optimize.parsed() if body.optimize else None
    snapshot = agent.mirror.fresh_snapshot()
    return plan_report(snapshot, definitions, body.prune, time.time(), optimize, body.without)


@router.post("/apply")
def apply(operations: TheOperations, body: ApplyRequest) -> Json:
    """Store definitions, whole or not at all."""
    if body.optimize and body.proposal:
        raise BadInput(Problem("would be replaced by `optimize`; give one of them", "proposal"))
    optimize = body.optimize.parsed() if body.optimize else None
    suggested = [Suggestion(s.service, s.index, s.host, tuple(s.claims)) for s in body.proposal]
    definitions = parse_definitions(body.definitions)
    return body.through(operations).apply(definitions, body.prune, body.expect, optimize, suggested)


@router.post("/services/{service}/scale")
def scale(operations: TheOperations, service: str, body: ScaleRequest) -> Json:
    """Set a service's count."""
    return operations.scale(service, body.instances)


@router.post("/commands/{verb}")
def command(operations: TheOperations, verb: Verb, body: CommandRequest) -> Json:
    """Start, stop, pause, restart or remove the named services, or else all of an app's."""
    return body.through(operations).command(verb, body.services, body.app)
