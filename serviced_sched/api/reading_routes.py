"""The routes that show the cluster."""

import time
from typing import Annotated

from fastapi import Query

from serviced_sched import __version__
from serviced_sched.api.access import TheToken, ThisAgent, allow
from serviced_sched.api.explanations import explanation
from serviced_sched.api.jobs import queue_status
from serviced_sched.api.routing import (
    TheService,
    operator_router,
)
from serviced_sched.api.sight import own_names
from serviced_sched.api.views import Json, Views, slot
from serviced_sched.formats.native.write import snapshot_document
from serviced_sched.store import journal

router = operator_router()

_Names = Annotated[list[str], Query(default_factory=list, description="NAME or APP.NAME")]


@router.get("/status")
@allow("viewer", per_app=True)
def status(agent: ThisAgent, token: TheToken) -> Json:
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
        "corrupt": {} if token.apps else corrupt,
        **queue_status(snapshot, token.apps),
    } | Views(snapshot).counts(token.apps)


@router.get("/hosts")
@allow("viewer", per_app=True)
def hosts(agent: ThisAgent) -> list[Json]:
    """Every host, with what is reserved on it."""
    return Views(agent.mirror.fresh_snapshot()).hosts()


@router.get("/services")
@allow("viewer", per_app=True)
def services(
    agent: ThisAgent, token: TheToken, service: _Names, app: str | None = None
) -> list[Json]:
    """Each service, and whether it has settled in the state that was asked for."""
    views = Views(agent.mirror.fresh_snapshot())
    return views.services(views.select(own_names(token, agent.mirror, service, app), app))


@router.get("/instances")
@allow("viewer", per_app=True)
def instances(
    agent: ThisAgent, token: TheToken, service: _Names, app: str | None = None
) -> list[Json]:
    """Each copy, and each slot that is pending."""
    views = Views(agent.mirror.fresh_snapshot())
    rows = views.instances(views.select(own_names(token, agent.mirror, service, app), app))
    return rows if service else rows + views.undefined(app)


@router.get("/services/{service}/explanation")
@allow("viewer", per_app=True)
def explain(
    agent: ThisAgent, service: TheService, index: Annotated[int | None, Query(ge=0)] = None
) -> Json:
    """Why an instance waits, or why its host won, with every rule's verdict on every host."""
    return explanation(agent.mirror.fresh_snapshot(), service, index)


@router.get("/snapshot")
@allow("viewer")
def snapshot(agent: ThisAgent) -> Json:
    """The live state as a definition file."""
    return snapshot_document(agent.mirror.fresh_snapshot(), time.time())


@router.get("/events")
@allow("viewer", per_app=True)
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
