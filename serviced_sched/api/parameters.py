"""The request bodies and query parameters that several groups of routes share."""

from typing import Annotated

from fastapi import Depends, Query
from pydantic import BaseModel, ConfigDict, Field, model_validator

from serviced_sched.formats.native.source import quote
from serviced_sched.model import limits
from serviced_sched.model.job import (
    MAX_REASON,
    NO_OPTIONS,
    JobOptions,
    parse_dependency,
    parse_priority,
)
from serviced_sched.model.units import MAX_BYTES
from serviced_sched.operations.listings.query import Paging

# These keep a job, a schedule, a grant and a token well within one ZooKeeper node.
MAX_AFTER = 100
MAX_SCHEDULED = 100
MAX_NAMES = 1000
_MAX_CURSOR = 1000


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, str_max_length=limits.TEXT_LENGTH.most)

    @model_validator(mode="before")
    @classmethod
    def _check_size(cls, value: object) -> object:
        """Rejects a huge body early, or Pydantic would report an error for each of its items."""
        if isinstance(value, dict):
            limits.BODY_KEYS.check(len(value), "body")
            for key, member in value.items():
                if isinstance(member, list | dict):
                    limits.BODY_ITEMS.check(len(member), f"body[{quote(key)}]")
        return value


class JobBody(Body):
    priority: int | str = Field(0, description="From -20, first, to 19; or high, normal or low")
    reason: str = Field("", max_length=MAX_REASON, description="rate-limit:N:NAME allows N at once")
    after: list[str] = Field([], max_length=MAX_AFTER, description="ID, or ID:STATE,STATE")

    def options(self) -> JobOptions:
        after = tuple(map(parse_dependency, self.after))
        return JobOptions(parse_priority(self.priority), self.reason, after)


class DryRunBody(Body):
    dry_run: bool = Field(False, description="Only say what it would do")


class QueuedBody(DryRunBody):
    job: JobBody | None = Field(None, description="Options for the jobs that this creates")

    def job_options(self) -> JobOptions:
        return self.job.options() if self.job else NO_OPTIONS


Bandwidth = Annotated[
    int,
    Field(ge=0, le=MAX_BYTES, description="The most bytes to copy in a second; 0 for no limit"),
]


class MoveBody(QueuedBody):
    move_data: bool = Field(True, description="Instances take their local volumes and disks along")
    bandwidth: Bandwidth = 0


async def _paging(
    limit: Annotated[int | None, Query(ge=1, lt=2**31, description="By default all")] = None,
    after: Annotated[
        str | None, Query(max_length=_MAX_CURSOR, description="From the last page's Link header")
    ] = None,
) -> Paging:
    return Paging(limit, after)


PagingQuery = Annotated[Paging, Depends(_paging)]
NamesQuery = Annotated[list[str], Query(default_factory=list, description="NAME or APP.NAME")]
StatesQuery = Annotated[
    list[str], Query(default_factory=list, description="In any of these states")
]
