"""Entries that follow from the model's structs, so that a new field needs no code here.

The standing orders that a snapshot records: grants, job filters and schedules.

What a cluster keeps beside its hosts and definitions: settings, earlier versions and jobs.
"""

import re
from collections.abc import Mapping
from functools import cache
from types import NoneType, UnionType
from typing import (
    TYPE_CHECKING,
    Annotated,
    Any,
    ClassVar,
    Literal,
    Self,
    Union,
    get_args,
    get_origin,
)

from msgspec import NODEFAULT, Struct
from msgspec.structs import fields
from pydantic import Field, create_model, model_validator

from serviced_sched.formats.native.entry import Entry, one_or_more
from serviced_sched.formats.native.expressions import Requirement
from serviced_sched.formats.native.service import ServiceEntry, ServiceReference
from serviced_sched.formats.native.source import quoted
from serviced_sched.formats.native.values import (
    MAX_WHOLE,
    Cpu,
    Duration,
    Flag,
    HostName,
    Number,
    Size,
    Text,
    Time,
    Whole,
    one_of,
    parse_whole,
    scalar,
    typed,
    whole,
)
from serviced_sched.model.access import Grant, Quota, check_app_or_every, check_pattern
from serviced_sched.model.address_range import parse_range
from serviced_sched.model.cluster import DEFAULT_SETTINGS, Settings
from serviced_sched.model.job import (
    AUTOMATIC,
    FIRST_PRIORITY,
    JOB_TRAITS,
    LAST_PRIORITY,
    MAX_MOVES,
    QUEUED,
    Filter,
    Job,
    JobKind,
    JobStatus,
    Move,
)
from serviced_sched.model.names import service_key
from serviced_sched.model.schedule import Schedule
from serviced_sched.model.service import Service

_SCALARS = {bool: Flag, int: Whole, float: Number, str: Text}


class DerivedEntry(Entry):
    """A subclass of `entry_for(...)` may narrow or describe a key, and add others."""

    struct: ClassVar[type[Struct]]

    def value(self, **instead: object) -> Any:
        given = self.model_fields_set & set(self.struct.__struct_fields__)
        return self.struct(**{key: _value(getattr(self, key)) for key in given} | instead)


@cache
def entry_for(struct: type[Struct], *left_out: str) -> Any:
    keys: dict[str, Any] = {}
    for field in (field for field in fields(struct) if field.name not in left_out):
        # An absent key is not passed on, so the struct's own default applies.
        shown = field.default if isinstance(field.default, str | int | float) else None
        required = field.default is NODEFAULT and field.default_factory is NODEFAULT
        keys[field.name] = _annotation(field.type), Field() if required else Field(shown)
    entry = create_model(f"{struct.__name__}Entry", __base__=DerivedEntry, **keys)
    entry.struct = struct
    return entry


def _annotation(kind: Any) -> Any:
    origin, parts = get_origin(kind), get_args(kind)
    if origin is Literal:
        return Annotated[kind, one_of(kind)]
    if origin in (Union, UnionType):
        (present,) = (part for part in parts if part is not NoneType)
        return _annotation(present) | None
    if origin:
        return origin[tuple(part if part is ... else _annotation(part) for part in parts)]
    return _SCALARS.get(kind) or entry_for(kind)


def _value(item: object) -> object:
    if isinstance(item, DerivedEntry):
        return item.value()
    if isinstance(item, dict):
        return {key: _value(member) for key, member in item.items()}
    return tuple(map(_value, item)) if isinstance(item, tuple) else item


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


if TYPE_CHECKING:  # a type checker cannot follow a computed base class
    _Settings = DerivedEntry
    _Job = DerivedEntry
    _JobStatus = DerivedEntry
    _Move = DerivedEntry
else:
    _Settings, _JobStatus, _Move = map(entry_for, (Settings, JobStatus, Move))
    _Job = entry_for(Job, "restarts")

_JOB_ID = re.compile(rf"{AUTOMATIC}?(?:0|[1-9][0-9]{{0,17}})")


def key_of(reference: str, file_app: str) -> str:
    return reference if "." in reference or not reference else service_key(file_app, reference)


class SettingsEntry(_Settings):
    """What holds for the whole cluster."""

    rebalance_settle: Duration = DEFAULT_SETTINGS.rebalance_settle
    network_range: Annotated[str, scalar(lambda text: str(parse_range(text))), typed("string")] = (
        DEFAULT_SETTINGS.network_range
    )

    @classmethod
    def spellings(cls, key: str) -> tuple[str, ...]:
        return key, key.replace("_", "-")


class VersionEntry(ServiceEntry):
    """A service as it was at an earlier version."""

    is_record: ClassVar[bool] = True

    version: Annotated[int, whole(1)] = Field(description="Below the service's present one.")


def _job_id(text: str) -> str:
    if not _JOB_ID.fullmatch(text):
        raise ValueError(f"{quoted(text)} is not a job's id; write it like 12 or {AUTOMATIC}3")
    return text


class MoveEntry(_Move):
    """A copy, named by its host and serial, and where it is to go."""

    service: ServiceReference = Field(description="NAME within the file's app, or APP.NAME.")


class JobStatusEntry(_JobStatus):
    """How far the leader has come with a job."""

    admitted: Time | None = None
    started: Time | None = None
    progressed: Time | None = None
    ended: Time | None = None


class JobEntry(_Job):
    """A long operation."""

    id: Annotated[str, scalar(_job_id), typed("string", "integer")] = Field(
        "", description="By default the next free number."
    )
    priority: Annotated[int, whole(FIRST_PRIORITY, LAST_PRIORITY)] = 0
    planned: Time | None = Field(None, description="When a rebalance's moves were chosen.")
    submitted: Time | None = Field(None, description="By default the snapshot's time.")
    host: HostName = Field("", description="That is drained, or that room is made on.")
    service: ServiceReference = Field("", description="That is updated, or that room is made for.")
    moves: tuple[MoveEntry, ...] = Field((), description="In an order in which each fits.")
    restart_due: Flag = Field(False, description="A restart was asked for since it was submitted.")
    status: JobStatusEntry | None = None

    if TYPE_CHECKING:
        kind: JobKind
        cancelled: bool

    @model_validator(mode="after")
    def _makes_sense(self) -> Self:
        if (subject := JOB_TRAITS[self.kind].subject) and not getattr(self, subject):
            raise ValueError(f"a {self.kind} needs a `{subject}`; add it")
        if len(self.moves) > MAX_MOVES:
            raise ValueError(f"has more than {MAX_MOVES} moves; split it into several jobs")
        return self

    @property
    def progress(self) -> JobStatus:
        return self.status.value() if self.status else QUEUED

    def job(self, job_id: str, file_app: str, services: Mapping[str, Service], now: float) -> Job:
        keys: dict[str, object] = {
            "id": job_id,
            "submitted": now if self.submitted is None else self.submitted,
            "service": (key := key_of(self.service, file_app)),
            "moves": tuple(m.value(service=key_of(m.service, file_app)) for m in self.moves),
        }
        if JOB_TRAITS[self.kind].is_update and (service := services.get(key)):
            # Counted as a placement's are, so that the two agree.
            keys["restarts"] = service.restarts - self.restart_due
            if "revision" not in self.model_fields_set:
                keys["revision"] = service.revision
        job: Job = self.value(**keys)
        return job
