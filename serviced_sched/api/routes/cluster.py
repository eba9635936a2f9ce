"""The routes that show the cluster."""

import time
from typing import Annotated

from fastapi import Depends, Query, Request, Response

from serviced_sched import __version__
from serviced_sched.api.auth import TheToken, ThisAgent, allow
from serviced_sched.api.routing import (
    Names,
    States,
    ThePaging,
    TheService,
    TheViewer,
    answer,
    operator_router,
)
from serviced_sched.formats.native.write import snapshot_document
from serviced_sched.model.upgrade import hosts_to_upgrade
from serviced_sched.operations.explain import explanation
from serviced_sched.operations.jobs import queue_status
from serviced_sched.operations.listings.query import Selection
from serviced_sched.operations.listings.views import Json, event_row
from serviced_sched.operations.visibility import own_names
from serviced_sched.store import event_log

router = operator_router()

_Keys = Annotated[list[str], Query(default_factory=list, description="APP.NAME, if it exists")]


@router.get("/status")
@allow("viewer", per_app=True)
def status(agent: ThisAgent, token: TheToken, viewer: TheViewer) -> Json:
    """The leader, the store, the live agents, and counts by state."""
    with agent.cache.current() as cache:
        snapshot, leader = cache.snapshot.fork(), cache.leader
        members, corrupt = sorted(cache.agents.items()), dict(cache.corrupt)
    cluster = agent.membership.cluster
    return {
        "leader": leader.name if leader else None,
        "cluster": cluster.id if cluster else None,
        "store": agent.store_name,
        "agent": agent.settings.name,
        "version": __version__,
        "format": snapshot.format,
        "to_upgrade": hosts_to_upgrade(snapshot, dict(members)),
        "agents": [
            {"name": name, "roles": member.roles, "url": member.url, "version": member.version}
            for name, member in members
        ],
        "corrupt": {} if token.apps else corrupt,
        **queue_status(snapshot, token.apps),
    } | viewer.of(snapshot).counts(token.apps)


@router.get("/hosts", response_model=list[Json])
@allow("viewer", per_app=True)
def hosts(
    request: Request,
    agent: ThisAgent,
    viewer: TheViewer,
    paging: ThePaging,
    state: States,
    host: str | None = None,
    pool: str | None = None,
) -> Response:
    """Hosts by name, with what is reserved on each."""
    wanted = Selection(host=host, pool=pool, states=state)
    return answer(request, viewer.of(agent.cache.fresh_snapshot()).hosts(wanted, paging))


def _selection(
    agent: ThisAgent,
    token: TheToken,
    service: Names,
    state: States,
    app: str | None = None,
    host: str | None = None,
    pool: str | None = None,
) -> Selection:
    """Other apps are left out before paging, so that no cursor names one."""
    names = own_names(token, agent.cache, service, app)
    return Selection(names, app, host, pool, state, within=token.apps)


_Wanted = Annotated[Selection, Depends(_selection)]


@router.get("/services", response_model=list[Json])
@allow("viewer", per_app=True)
def services(
    request: Request,
    agent: ThisAgent,
    viewer: TheViewer,
    paging: ThePaging,
    wanted: _Wanted,
    key: _Keys,
    rolled_back: bool | None = None,
) -> Response:
    """Each service, and whether it has settled in the state that was asked for."""
    wanted = wanted._replace(keys=key, rolled_back=rolled_back)
    return answer(request, viewer.of(agent.cache.fresh_snapshot()).services(wanted, paging))


@router.get("/instances", response_model=list[Json])
@allow("viewer", per_app=True)
def instances(
    request: Request, agent: ThisAgent, viewer: TheViewer, paging: ThePaging, wanted: _Wanted
) -> Response:
    """Each copy, and each slot that is pending."""
    return answer(request, viewer.of(agent.cache.fresh_snapshot()).instances(wanted, paging))


@router.get("/services/{service}/explanation")
@allow("viewer", per_app=True)
def explain(
    agent: ThisAgent, service: TheService, index: Annotated[int | None, Query(ge=0)] = None
) -> Json:
    """Why an instance waits, or why its host won, with every rule's verdict on every host."""
    return explanation(agent.cache.fresh_snapshot(), service, index, time.time())


@router.get("/snapshot")
@allow("viewer")
def snapshot(agent: ThisAgent) -> Json:
    """The live state as a definition file."""
    return snapshot_document(agent.cache.fresh_snapshot(), time.time())


@router.get("/events")
@allow("viewer", per_app=True)
def events(
    agent: ThisAgent, after: Annotated[str, Query(pattern=r"^[0-9]{1,18}\.[0-9]{1,18}$")] = "0.0"
) -> Json:
    """Recent history, oldest first. Pass the `cursor` back as `after` for what follows."""
    with agent.cache.current() as cache:
        pages = dict(cache.event_pages)
    found = [
        event
        for source, seen in zip(event_log.SOURCES, map(int, after.split(".")), strict=True)
        for page in event_log.pages_of(pages, source)
        for event in page.events[max(0, seen - page.first) :]
    ]
    return {
        "cursor": ".".join(str(event_log.last_page(pages, s).end) for s in event_log.SOURCES),
        "events": [event_row(event) for event in sorted(found, key=lambda event: event.time)],
    }
