"""The routes that define and control services."""

import time
from dataclasses import replace
from typing import Any

from pydantic import Field

from serviced_sched.api.auth import TheToken, ThisAgent, allow
from serviced_sched.api.image_hosts import TheBuildFinder
from serviced_sched.api.routing import Body, Queued, TheOperations, TheService, operator_router
from serviced_sched.api.schedulers import live_schedulers
from serviced_sched.formats.native.read import parse_definitions
from serviced_sched.model import limits
from serviced_sched.model.action import DEFAULT_TIME_LIMIT, Proposal, Suggestion, parse_time_limit
from serviced_sched.model.errors import BadInput, Problem, parsed_field
from serviced_sched.model.secret import missing_secret_warnings
from serviced_sched.operations import edits as intents
from serviced_sched.operations import permissions
from serviced_sched.operations.builds.lookup import Found
from serviced_sched.operations.edits import Verb
from serviced_sched.operations.listings.views import Json
from serviced_sched.operations.plan import Optimize, edits_report
from serviced_sched.operations.visibility import own_names

router = operator_router()

_SOLVING = "the solver places every app's instances, so it"


class OptimizeRequest(Body):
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


class PlanRequest(Body):
    definitions: dict[str, Any] = Field({}, description="A definition file, as JSON")
    prune: bool = False
    optimize: OptimizeRequest | None = Field(None, description="Place with the exact solver")


class PreviewRequest(PlanRequest):
    without: list[str] = Field(
        [], max_length=limits.HOSTS.most, description="Hosts to take as lost: HOST or LABEL=VALUE"
    )


class ApplyRequest(PlanRequest, Queued):
    expect: dict[str, str] | None = Field(None, description="A plan's `expect`, to apply just that")
    proposal: list[SuggestedPlacement] = Field(
        [], fail_fast=True, description="A plan's `optimization.proposal`"
    )


class ScaleRequest(Body):
    instances: int


class CommandRequest(Queued):
    services: list[str] = Field([])
    app: str | None = None


@router.post("/plan")
@allow("viewer", per_app=True)
def plan(agent: ThisAgent, token: TheToken, finder: TheBuildFinder, body: PreviewRequest) -> Json:
    """What applying would do, and where. Nothing is written."""
    definitions = parse_definitions(body.definitions)
    optimize = body.optimize.parsed() if body.optimize else None
    if optimize:
        permissions.check_unlimited(token, _SOLVING)
    found = finder.find(token, definitions)
    definitions = replace(definitions, builds=found.builds)
    snapshot, now = agent.cache.fresh_snapshot(), time.time()
    permissions.check_reach(token, snapshot, definitions, body.prune)
    edits = intents.apply(snapshot, definitions, body.prune, now)
    report = edits_report(snapshot, edits, now, optimize, body.without, live_schedulers(agent))
    report["warnings"] += found.warnings
    with agent.cache.current(fresh=False) as cache:
        report["warnings"] += missing_secret_warnings(definitions.services, cache.secrets)
    return report | {"warnings": permissions.foreseen(token, snapshot, edits) + report["warnings"]}


@router.post("/apply")
@allow("operator", per_app=True)
def apply(operations: TheOperations, finder: TheBuildFinder, body: ApplyRequest) -> Json:
    """Store definitions, whole or not at all."""
    if body.optimize and body.proposal:
        raise BadInput(Problem("would be replaced by `optimize`; give one of them", "proposal"))
    if body.optimize or body.proposal:
        permissions.check_unlimited(operations.token, _SOLVING)
    optimize = body.optimize.parsed() if body.optimize else None
    suggested = [Suggestion(s.service, s.index, s.host, tuple(s.claims)) for s in body.proposal]
    limits.PROPOSAL_SIZE.check(limits.record_size(Proposal(tuple(suggested), 0.0)), "proposal")
    definitions = parse_definitions(body.definitions)
    if body.expect is None:
        found = finder.find(operations.token, definitions)
    else:
        found = Found(intents.planned_builds(definitions, body.expect))
    answer = body.through(operations).apply(
        replace(definitions, builds=found.builds), body.prune, body.expect, optimize, suggested
    )
    return answer | {"warnings": [*found.warnings, *answer["warnings"]]}


@router.post("/services/{service}/scale")
@allow("operator", per_app=True)
def scale(operations: TheOperations, service: TheService, body: ScaleRequest) -> Json:
    """Set a service's count."""
    return operations.scale(service, body.instances)


@router.post("/commands/{verb}")
@allow("operator", per_app=True)
def command(agent: ThisAgent, operations: TheOperations, verb: Verb, body: CommandRequest) -> Json:
    """Start, stop, pause, restart or remove the named services, or else all of an app's."""
    names = own_names(operations.token, agent.cache, body.services, body.app)
    return body.through(operations).command(verb, names, body.app)
