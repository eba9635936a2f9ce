"""The routes for jobs and for the queue's filters."""

from pydantic import Field

from serviced_sched.api.parameters import DryRunBody, PagingQuery, StatesQuery
from serviced_sched.api.routing import operator_router, serves
from serviced_sched.model.job import MAX_REASON, FilterAction, parse_priority
from serviced_sched.operations import job_filters, jobs
from serviced_sched.operations.listings.query import ListRequest, Selection

router = operator_router()


class PriorityBody(DryRunBody):
    priority: int | str = Field(description="From -20, first, to 19; or high, normal or low")


class FilterBody(DryRunBody):
    action: FilterAction
    when: str = Field("", description="A requirement over a job's facts; by default every job")
    limit: int = Field(0, ge=0, le=1000, description="For rate-limit: how many at once")
    priority: int = Field(0, ge=-1000, le=1000, description="The lowest is tried first")
    reason: str = Field("", max_length=MAX_REASON)


@router.get("/jobs")
@serves(jobs.list_jobs)
def list_jobs(
    paging: PagingQuery, state: StatesQuery, app: str | None = None, host: str | None = None
) -> ListRequest:
    """Lists the open jobs and the most recently ended ones, oldest first."""
    return ListRequest(Selection(app=app, host=host, states=state), paging)


@router.get("/jobs/{job}")
@serves(jobs.show_job)
def show_job(job: str) -> jobs.JobRequest:
    """Returns one job, with its locks, its moves and what blocks it."""
    return jobs.JobRequest(job)


@router.post("/jobs/{job}/cancel")
@serves(jobs.cancel)
def cancel_job(job: str) -> jobs.JobRequest:
    """Cancels a job, so that it starts no more steps. Its finished steps are not undone."""
    return jobs.JobRequest(job)


@router.post("/jobs/{job}/priority")
@serves(jobs.reprioritise)
def reprioritise_job(job: str, body: PriorityBody) -> jobs.PriorityRequest:
    """Changes a job's place in the queue."""
    return jobs.PriorityRequest(job, parse_priority(body.priority))


@router.get("/filters")
@serves(job_filters.list_filters)
def list_filters() -> None:
    """Lists the queue's filter rules, in the order in which they are tried."""


@router.post("/filters")
@serves(job_filters.add_filter)
def add_filter(body: FilterBody) -> job_filters.AddFilterRequest:
    """Adds a rule that accepts, pauses, rejects or rate-limits jobs that have not started."""
    return job_filters.AddFilterRequest(
        body.action, body.when, body.limit, body.priority, body.reason
    )


@router.post("/filters/{filter}/remove")
@serves(job_filters.remove_filter)
def remove_filter(filter: str) -> job_filters.RemoveFilterRequest:
    """Removes a filter rule."""
    return job_filters.RemoveFilterRequest(filter)
