"""The standing orders that a snapshot records: grants, job filters and schedules."""

from typing import TYPE_CHECKING, Annotated, Self

from pydantic import Field, model_validator

from serviced_sched.formats.native.derived import DerivedEntry, entry_for
from serviced_sched.formats.native.entry import one_or_more
from serviced_sched.formats.native.expressions import Requirement
from serviced_sched.formats.native.values import (
    MAX_WHOLE,
    Cpu,
    Size,
    Time,
    parse_whole,
    scalar,
    typed,
    whole,
)
from serviced_sched.model.access import Grant, Quota
from serviced_sched.model.job import Filter
from serviced_sched.model.patterns import check_app_or_every, check_pattern
from serviced_sched.model.schedule import Schedule

if TYPE_CHECKING:  # a type checker cannot follow a computed base class
    _Quota = DerivedEntry
    _Grant = DerivedEntry
    _Filter = DerivedEntry
    _Schedule = DerivedEntry
else:
    _Quota, _Grant, _Filter, _Schedule = map(entry_for, (Quota, Grant, Filter, Schedule))

_Pattern = Annotated[str, scalar(check_pattern), typed("string", "number")]
_Patterns = Annotated[tuple[_Pattern, ...], one_or_more(_Pattern)]


class QuotaEntry(_Quota):
    """The most that an app's instances may reserve together. An absent key is no limit."""

    cpu: Cpu | None = Field(None, description="Cores.")
    memory: Size | None = None


class GrantEntry(_Grant):
    """What an app may use. An absent list is no limit."""

    app: Annotated[str, scalar(check_app_or_every), typed("string", "integer")] = Field(
        description='An app, or "*" for each that has no grant of its own.'
    )
    pools: _Patterns | None = Field(None, description="Names or globs.")
    hosts: _Patterns | None = Field(None, description="Names or globs.")
    datastores: _Patterns | None = Field(None, description="Names or globs.")
    networks: _Patterns = Field((), description="Shared networks; absent allows none.")
    shared_domains: _Patterns = Field((), description="Host names that it may route too.")
    quota: QuotaEntry | None = None


def _filter_id(text: str) -> str:
    return str(parse_whole(text, 0, MAX_WHOLE))


class FilterEntry(_Filter):
    """A rule over the jobs that have yet to run."""

    id: Annotated[str, scalar(_filter_id), typed("string", "integer")]
    when: Requirement = Field("", description="Over a job's facts; by default all jobs.")
    priority: Annotated[int, whole(-MAX_WHOLE)] = Field(0, description="The lowest is tried first.")


class ScheduleEntry(_Schedule):
    """A command that the leader gives at set times."""

    at: Time | None = None

    if TYPE_CHECKING:
        name: str
        cron: str

    @model_validator(mode="after")
    def _has_one_time(self) -> Self:
        if (self.at is None) == (not self.cron):
            raise ValueError("give exactly one of `at` and `cron`")
        return self
