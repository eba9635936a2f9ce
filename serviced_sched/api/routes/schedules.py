"""The routes for schedules."""

from pydantic import Field

from serviced_sched.api.auth import ThisAgent, allow
from serviced_sched.api.routing import MAX_SCHEDULED, Body, TheOperations, operator_router
from serviced_sched.model.schedule import DEFAULT_ZONE, ScheduledAction
from serviced_sched.operations import schedules
from serviced_sched.operations.cron import MAX_CRON
from serviced_sched.operations.listings.views import Json
from serviced_sched.operations.permissions import check_app, check_unlimited
from serviced_sched.operations.visibility import own_names

router = operator_router()


class ScheduleRequest(Body):
    name: str = Field(description="Within the app")
    action: ScheduledAction
    services: list[str] = Field(
        [], max_length=MAX_SCHEDULED, description="Of one app; by default all of it"
    )
    app: str | None = None
    instances: int | None = Field(None, description="For scale")
    at: str | None = Field(None, max_length=100, description="An ISO time, or like +10m")
    cron: str | None = Field(None, max_length=MAX_CRON, description="Five fields")
    timezone: str = Field(DEFAULT_ZONE, max_length=100, description="Like Europe/Berlin")


@router.get("/schedules")
@allow("viewer", per_app=True)
def list_schedules(operations: TheOperations) -> list[Json]:
    """The schedules, with the next occurrence of each and what came of the last."""
    return schedules.schedules_report(*operations.now())


@router.post("/schedules")
@allow("operator", per_app=True)
def add_schedule(agent: ThisAgent, operations: TheOperations, body: ScheduleRequest) -> Json:
    """Start, stop, restart, scale or rebalance, at a time or on a cron expression."""
    if body.action == "rebalance":
        check_unlimited(operations.token, "a rebalance concerns the whole cluster, so it")
    names = own_names(operations.token, agent.cache, body.services, body.app)
    return schedules.add(operations, schedules.Wanted(**body.model_dump())._replace(services=names))


@router.post("/schedules/{schedule}/remove")
@allow("operator", per_app=True)
def remove_schedule(operations: TheOperations, schedule: str) -> Json:
    """Remove a schedule by its id, which is APP.NAME or a rebalance's bare name."""
    check_app(operations.token, schedule.rpartition(".")[0] or None)
    return schedules.remove(operations, schedule)
