"""The routes that list, define and control services."""

from typing import Annotated, Any

from fastapi import Depends, Query
from pydantic import Field

from serviced_sched.api.parameters import (
    Body,
    DryRunBody,
    MoveBody,
    NamesQuery,
    PagingQuery,
    QueuedBody,
    StatesQuery,
)
from serviced_sched.api.routing import operator_router, serves
from serviced_sched.formats.native.read import parse_definitions
from serviced_sched.model import limits
from serviced_sched.model.action import DEFAULT_TIME_LIMIT, Suggestion, parse_time_limit
from serviced_sched.model.definitions import Definitions
from serviced_sched.model.errors import parsed_field
from serviced_sched.operations import app_rollback, explain, moves, plan, services
from serviced_sched.operations.builds.record import with_named_builds
from serviced_sched.operations.edits import Verb
from serviced_sched.operations.listings.query import ListRequest, Selection
from serviced_sched.operations.plan import Optimize

router = operator_router()


class OptimizeBody(Body):
    time_limit: int | str = Field(DEFAULT_TIME_LIMIT, description="Seconds, or like 2m")
    fewest_hosts: bool = False

    def parsed(self) -> Optimize:
        seconds = parsed_field("optimize.time_limit", parse_time_limit, self.time_limit)
        return Optimize(seconds, self.fewest_hosts)


class SuggestedPlacement(Body):
    service: str
    index: int = Field(ge=0, lt=2**31)
    host: str
    claims: list[str] = Field([])


class PlanBody(Body):
    definitions: dict[str, Any] = Field({}, description="A definition file, as JSON")
    prune: bool = False
    optimize: OptimizeBody | None = Field(None, description="Place with the exact solver")
    builds: dict[str, str] = Field(
        {}, description="The build to run, by APP.NAME; an empty one keeps the recorded build"
    )

    def parsed_definitions(self) -> Definitions:
        return with_named_builds(parse_definitions(self.definitions), self.builds)


class PreviewBody(PlanBody):
    without: list[str] = Field(
        [], max_length=limits.HOSTS.most, description="Hosts to treat as lost: HOST or LABEL=VALUE"
    )


class ApplyBody(PlanBody, QueuedBody):
    expect: dict[str, str] | None = Field(None, description="A plan's `expect`, to apply just that")
    proposal: list[SuggestedPlacement] = Field(
        [], fail_fast=True, description="A plan's `optimization.proposal`"
    )


class ExpectingBody(DryRunBody):
    expect: dict[str, str] | None = Field(None, description="A dry run's `expect`, to do just that")


class ScaleBody(ExpectingBody):
    instances: int


class CommandBody(ExpectingBody, QueuedBody):
    services: list[str] = Field([])
    app: str | None = None


class RescheduleBody(MoveBody):
    index: int = Field(ge=0)
    to: str = Field("", description="A host; by default its strategy's choice")


class RollbackBody(ExpectingBody, QueuedBody):
    to: int | None = Field(None, description="A version; by default the latest different one")


class AppRollbackBody(ExpectingBody, QueuedBody):
    to: int | None = Field(None, description="An apply's number; by default the last is undone")


async def _selection(
    service: NamesQuery,
    state: StatesQuery,
    app: str | None = None,
    host: str | None = None,
    pool: str | None = None,
) -> Selection:
    return Selection(service, app, host, pool, state)


_Selection = Annotated[Selection, Depends(_selection)]
_Keys = Annotated[list[str], Query(default_factory=list, description="APP.NAME, if it exists")]


@router.post("/plan", name="plan")
@serves(plan.plan)
def plan_definitions(body: PreviewBody) -> plan.PlanRequest:
    """Shows what applying the definitions would do, and on which hosts. Nothing is stored."""
    definitions = body.parsed_definitions()
    optimize = body.optimize.parsed() if body.optimize else None
    return plan.PlanRequest(definitions, body.prune, optimize, body.without)


@router.post("/apply")
@serves(services.apply)
def apply(body: ApplyBody) -> services.ApplyRequest:
    """Stores definitions. Either all of them are stored, or none."""
    return services.ApplyRequest(
        body.parsed_definitions(),
        body.prune,
        body.expect,
        body.optimize.parsed() if body.optimize else None,
        [Suggestion(s.service, s.index, s.host, tuple(s.claims)) for s in body.proposal],
        job=body.job_options(),
    )


@router.post("/services/{service}/scale")
@serves(services.scale)
def scale(service: str, body: ScaleBody) -> services.ScaleRequest:
    """Sets a service's number of instances."""
    return services.ScaleRequest(service, body.instances, expect=body.expect)


@router.post("/commands/{verb}")
@serves(services.control)
def command(verb: Verb, body: CommandBody) -> services.ControlRequest:
    """Starts, stops, pauses, restarts or removes the named services, or else all of an app's."""
    return services.ControlRequest(
        verb, body.services, body.app, expect=body.expect, job=body.job_options()
    )


@router.get("/services", name="services")
@serves(services.list_services)
def list_services(
    paging: PagingQuery, selection: _Selection, key: _Keys, rolled_back: bool | None = None
) -> ListRequest:
    """Lists each service, and whether it has reached the state that was asked for."""
    return ListRequest(selection._replace(keys=key, rolled_back=rolled_back), paging)


@router.get("/instances")
@serves(services.list_instances)
def instances(paging: PagingQuery, selection: _Selection) -> ListRequest:
    """Lists each instance, both those that have a host and those that are pending."""
    return ListRequest(selection, paging)


@router.get("/services/{service}/explanation", name="explain")
@serves(explain.explain)
def explain_instance(
    service: str, index: Annotated[int | None, Query(ge=0)] = None
) -> explain.ExplainRequest:
    """Explains why an instance is pending or has its host, with each rule's result per host."""
    return explain.ExplainRequest(service, index)


@router.post("/services/{service}/reschedule")
@serves(moves.reschedule)
def reschedule(service: str, body: RescheduleBody) -> moves.RescheduleRequest:
    """Moves one instance to another host."""
    return moves.RescheduleRequest(
        service, body.index, body.to, body.move_data, body.bandwidth, job=body.job_options()
    )


@router.get("/services/{service}/history")
@serves(services.history)
def history(service: str) -> services.HistoryRequest:
    """Lists a service's latest versions, oldest first."""
    return services.HistoryRequest(service)


@router.post("/services/{service}/rollback")
@serves(services.rollback)
def rollback(service: str, body: RollbackBody) -> services.RollbackRequest:
    """Rolls a service back to an earlier version, and keeps its number of instances."""
    return services.RollbackRequest(service, body.to, body.expect, job=body.job_options())


@router.get("/apps/{app}/history")
@serves(app_rollback.app_history)
def app_history(app: str) -> app_rollback.AppHistoryRequest:
    """Lists the latest applies that changed an app, and its rollbacks, oldest first."""
    return app_rollback.AppHistoryRequest(app)


@router.post("/apps/{app}/rollback")
@serves(app_rollback.rollback_app)
def rollback_app(app: str, body: AppRollbackBody) -> app_rollback.AppRollbackRequest:
    """Returns a whole app to its state before an apply, in one change."""
    return app_rollback.AppRollbackRequest(app, body.to, body.expect, job=body.job_options())
