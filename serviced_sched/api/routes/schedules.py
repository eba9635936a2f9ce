"""The routes for schedules."""

from pydantic import Field

from serviced_sched.api.parameters import MAX_SCHEDULED, DryRunBody
from serviced_sched.api.routing import operator_router, serves
from serviced_sched.model.cron_text import MAX_CRON
from serviced_sched.model.schedule import DEFAULT_ZONE, ScheduledAction
from serviced_sched.operations import schedules

router = operator_router()


class ScheduleBody(DryRunBody):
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
@serves(schedules.list_schedules)
def list_schedules() -> None:
    """Lists the schedules, each with its next occurrence and the result of its last one."""


@router.post("/schedules")
@serves(schedules.add_schedule)
def add_schedule(body: ScheduleBody) -> schedules.AddScheduleRequest:
    """Schedules a start, stop, restart, scale or rebalance, at a time or by a cron expression."""
    return schedules.AddScheduleRequest(**body.model_dump())


@router.post("/schedules/{schedule}/remove")
@serves(schedules.remove_schedule)
def remove_schedule(schedule: str) -> schedules.RemoveScheduleRequest:
    """Removes a schedule by its id, which is APP.NAME, or only NAME for a rebalance."""
    return schedules.RemoveScheduleRequest(schedule)
