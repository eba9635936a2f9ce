"""What every group of routes shares."""

from typing import Annotated

from fastapi import APIRouter, Depends, Request
from pydantic import BaseModel, ConfigDict, Field, model_validator

from serviced_sched.api import sight
from serviced_sched.api.access import TheToken, ThisAgent, bearer_of
from serviced_sched.api.operations import Operations
from serviced_sched.api.permissions import app_of, check_app
from serviced_sched.api.requests import OperatorRoute
from serviced_sched.formats.native.source import quoted
from serviced_sched.model import limits
from serviced_sched.model.job import JobOptions
from serviced_sched.planning.queue.options import MAX_REASON, parse_dependency, parse_priority

# These keep a job, a schedule, a grant and a token well within one ZooKeeper node.
MAX_AFTER = 100
MAX_SCHEDULED = 100
MAX_NAMES = 1000


def operator_router() -> APIRouter:
    # The route class checks the token; the dependency puts it in the OpenAPI description.
    return APIRouter(prefix="/v1", route_class=OperatorRoute, dependencies=[Depends(bearer_of)])


async def _operations(request: Request, token: TheToken) -> Operations:
    operations: Operations = request.app.state.operations
    return operations.acting_for(token)


def _service(agent: ThisAgent, token: TheToken, service: str) -> str:
    return sight.own_names(token, agent.mirror, [service])[0]


def _job(agent: ThisAgent, token: TheToken, job: str) -> str:
    if token.apps and (found := agent.mirror.fresh_snapshot().jobs.get(job)):
        check_app(token, app_of(found))
    return job


TheOperations = Annotated[Operations, Depends(_operations)]
# The path's {service} and {job}, provided that the token may see them.
TheService = Annotated[str, Depends(_service)]
TheJob = Annotated[str, Depends(_job)]


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, str_max_length=limits.TEXT_LENGTH.most)

    @model_validator(mode="before")
    @classmethod
    def _is_bounded(cls, value: object) -> object:
        """Pydantic would word a fault for each of millions of members."""
        if isinstance(value, dict):
            limits.BODY_KEYS.check(len(value), "body")
            for key, member in value.items():
                if isinstance(member, list | dict):
                    limits.BODY_ITEMS.check(len(member), f"body[{quoted(key)}]")
        return value


class JobRequest(Body):
    priority: int | str = Field(0, description="From -20, first, to 19; or high, normal or low")
    reason: str = Field("", max_length=MAX_REASON, description="rate-limit:N:NAME allows N at once")
    after: list[str] = Field([], max_length=MAX_AFTER, description="ID, or ID:STATE,STATE")

    def options(self) -> JobOptions:
        after = tuple(map(parse_dependency, self.after))
        return JobOptions(parse_priority(self.priority), self.reason, after)


class Queued(Body):
    job: JobRequest | None = Field(None, description="For the jobs that this makes")

    def through(self, operations: Operations) -> Operations:
        return operations.queueing(self.job.options()) if self.job else operations
