"""The routes for jobs, the queue's filters and the cluster's settings."""

from fastapi import Request, Response
from pydantic import Field

from serviced_sched.api.auth import TheToken, ThisAgent, allow
from serviced_sched.api.routing import (
    Body,
    States,
    TheJob,
    TheOperations,
    ThePaging,
    answer,
    operator_router,
)
from serviced_sched.model.job import MAX_REASON, Filter, FilterAction, parse_priority
from serviced_sched.operations import jobs
from serviced_sched.operations import jobs as filters
from serviced_sched.operations import settings as configuring
from serviced_sched.operations.initialising import initialise
from serviced_sched.operations.listings.query import Selection
from serviced_sched.operations.listings.views import Json

router = operator_router()


class PriorityRequest(Body):
    priority: int | str = Field(description="From -20, first, to 19; or high, normal or low")


class FilterRequest(Body):
    action: FilterAction
    when: str = Field("", description="A requirement over a job's facts; by default every job")
    limit: int = Field(0, ge=0, le=1000, description="For rate-limit: how many at once")
    priority: int = Field(0, ge=-1000, le=1000, description="The lowest is tried first")
    reason: str = Field("", max_length=MAX_REASON)


class SettingsRequest(Body):
    settings: dict[str, bool | int | str]
    init: bool = Field(False, description="Refuse if other settings are stored already")


@router.get("/jobs", response_model=list[Json])
@allow("viewer", per_app=True)
def list_jobs(
    request: Request,
    agent: ThisAgent,
    token: TheToken,
    paging: ThePaging,
    state: States,
    app: str | None = None,
    host: str | None = None,
) -> Response:
    """The open jobs and the latest that have ended, oldest first."""
    wanted = Selection(app=app, host=host, states=state, within=token.apps)
    return answer(request, jobs.jobs_report(agent.cache.fresh_snapshot(), wanted, paging))


@router.get("/jobs/{job}")
@allow("viewer", per_app=True)
def show_job(agent: ThisAgent, job: TheJob) -> Json:
    """One job, with its locks, its moves and what blocks it."""
    return jobs.job_report(agent.cache.fresh_snapshot(), job)


@router.post("/jobs/{job}/cancel")
@allow("operator", per_app=True)
def cancel_job(operations: TheOperations, job: TheJob) -> Json:
    """Have a job begin nothing more. What it has done stays done."""
    return jobs.cancel(operations, job)


@router.post("/jobs/{job}/priority")
@allow("operator", per_app=True)
def reprioritise_job(operations: TheOperations, job: TheJob, body: PriorityRequest) -> Json:
    """Change a job's place in the queue."""
    return jobs.reprioritise(operations, job, parse_priority(body.priority))


@router.get("/filters")
@allow("viewer")
def list_filters(agent: ThisAgent) -> list[Json]:
    """The queue's filter rules, in the order in which they are tried."""
    return filters.filters_report(agent.cache.fresh_snapshot())


@router.post("/filters")
def add_filter(operations: TheOperations, body: FilterRequest) -> Json:
    """Accept, pause, reject or rate-limit the jobs that have yet to run."""
    return filters.add(operations, Filter("", **body.model_dump()))


@router.post("/filters/{filter}/remove")
def remove_filter(operations: TheOperations, filter: str) -> Json:
    """Remove a filter rule."""
    return filters.remove(operations, filter)


@router.get("/settings")
@allow("viewer", per_app=True)
def settings(agent: ThisAgent) -> Json:
    """Every cluster setting."""
    return configuring.values(agent.cache.fresh_snapshot().settings)


@router.post("/settings")
def configure(agent: ThisAgent, operations: TheOperations, body: SettingsRequest) -> Json:
    """Change cluster settings, all or none."""
    if body.init:
        return initialise(operations, agent.cache, body.settings)
    return operations.configure(body.settings)
