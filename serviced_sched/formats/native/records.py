"""A snapshot's settings, history, jobs, grants, job filters and schedules.

Most of these entries are derived from the model's structs, so a new field needs no code here.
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
from serviced_sched.formats.native.source import quote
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
    json_type,
    one_of,
    parse_whole,
    scalar,
    whole_number,
)
from serviced_sched.model.access import Grant, Quota, check_app_or_every, check_pattern
from serviced_sched.model.address_range import parse_range
from serviced_sched.model.autoscale import parse_prometheus_url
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

_Pattern = Annotated[str, scalar(check_pattern), json_type("string", "number")]
_Patterns = Annotated[tuple[_Pattern, ...], one_or_more(_Pattern)]


_JOB_ID = re.compile(rf"{AUTOMATIC}?(?:0|[1-9][0-9]{{0,17}})")


class DerivedEntry(Entry):
    """The base of the entry classes that `derive_entry` creates.

    A subclass of such a class may narrow or describe a key, and add other keys.
    """

    struct: ClassVar[type[Struct]]

    def to_struct(self, **overrides: object) -> Any:
        written = self.model_fields_set & set(self.struct.__struct_fields__)
        return self.struct(
            **{key: _convert_entries(getattr(self, key)) for key in written} | overrides
        )


@cache
def derive_entry(struct: type[Struct], *left_out: str) -> Any:
    """Creates an entry class with one key for each field of a struct."""
    keys: dict[str, Any] = {}
    for field in (field for field in fields(struct) if field.name not in left_out):
        # An absent key is not passed on, so the struct's own default applies.
        shown = field.default if isinstance(field.default, str | int | float) else None
        required = field.default is NODEFAULT and field.default_factory is NODEFAULT
        keys[field.name] = _derive_annotation(field.type), Field() if required else Field(shown)
    entry = create_model(f"{struct.__name__}Entry", __base__=DerivedEntry, **keys)
    entry.struct = struct
    return entry


def _derive_annotation(kind: Any) -> Any:
    origin, parts = get_origin(kind), get_args(kind)
    if origin is Literal:
        return Annotated[kind, one_of(kind)]
    if origin in (Union, UnionType):
        (present,) = (part for part in parts if part is not NoneType)
        return _derive_annotation(present) | None
    if origin:
        return origin[tuple(part if part is ... else _derive_annotation(part) for part in parts)]
    return _SCALARS.get(kind) or derive_entry(kind)


def _convert_entries(item: object) -> object:
    if isinstance(item, DerivedEntry):
        return item.to_struct()
    if isinstance(item, dict):
        return {key: _convert_entries(member) for key, member in item.items()}
    return tuple(map(_convert_entries, item)) if isinstance(item, tuple) else item


if TYPE_CHECKING:  # a type checker cannot follow a computed base class
    _Quota = DerivedEntry
    _Grant = DerivedEntry
    _Filter = DerivedEntry
    _Schedule = DerivedEntry
    _Settings = DerivedEntry
    _Job = DerivedEntry
    _JobStatus = DerivedEntry
    _Move = DerivedEntry
else:
    _Quota, _Grant, _Filter, _Schedule = map(derive_entry, (Quota, Grant, Filter, Schedule))
    _Settings, _JobStatus, _Move = map(derive_entry, (Settings, JobStatus, Move))
    _Job = derive_entry(Job, "restarts")


class QuotaEntry(_Quota):
    """The most that an app's instances may reserve together. An absent key means no limit."""

    cpu: Cpu | None = Field(None, description="Cores.")
    memory: Size | None = None


class GrantEntry(_Grant):
    """What an app may use. An absent list means no limit."""

    app: Annotated[str, scalar(check_app_or_every), json_type("string", "integer")] = Field(
        description='An app, or "*" for every app that has no grant of its own.'
    )
    pools: _Patterns | None = Field(None, description="Names or globs.")
    hosts: _Patterns | None = Field(None, description="Names or globs.")
    datastores: _Patterns | None = Field(None, description="Names or globs.")
    networks: _Patterns = Field((), description="The shared networks allowed; by default none.")
    shared_domains: _Patterns = Field(
        (), description="Host names that the app may share with others."
    )
    quota: QuotaEntry | None = None


def _parse_filter_id(text: str) -> str:
    return str(parse_whole(text, 0, MAX_WHOLE))


class FilterEntry(_Filter):
    """A rule that applies to jobs that have not run yet."""

    id: Annotated[str, scalar(_parse_filter_id), json_type("string", "integer")]
    when: Requirement = Field("", description="The jobs that it applies to; by default all.")
    priority: Annotated[int, whole_number(-MAX_WHOLE)] = Field(
        0, description="The lowest is tried first."
    )


class ScheduleEntry(_Schedule):
    """A command that the leader runs at set times."""

    at: Time | None = None

    if TYPE_CHECKING:
        name: str
        cron: str

    @model_validator(mode="after")
    def _check_at_or_cron(self) -> Self:
        if (self.at is None) == (not self.cron):
            raise ValueError("give exactly one of `at` and `cron`")
        return self


def resolve_service_key(reference: str, file_app: str) -> str:
    """Returns APP.NAME for a reference, which may leave out the file's app."""
    return reference if "." in reference or not reference else service_key(file_app, reference)


class SettingsEntry(_Settings):
    """The settings of the whole cluster."""

    rebalance_settle: Duration = DEFAULT_SETTINGS.rebalance_settle
    certificate_life: Duration = DEFAULT_SETTINGS.certificate_life
    network_range: Annotated[
        str, scalar(lambda text: str(parse_range(text))), json_type("string")
    ] = DEFAULT_SETTINGS.network_range
    prometheus_url: Annotated[str, scalar(parse_prometheus_url), json_type("string")] = ""

    @classmethod
    def spellings(cls, key: str) -> tuple[str, ...]:
        return key, key.replace("_", "-")


class VersionEntry(ServiceEntry):
    """A service as it was at an earlier version."""

    is_record: ClassVar[bool] = True

    version: Annotated[int, whole_number(1)] = Field(
        description="Must be below the service's current version."
    )


def _parse_job_id(text: str) -> str:
    if not _JOB_ID.fullmatch(text):
        raise ValueError(f"{quote(text)} is not a job's id; write it like 12 or {AUTOMATIC}3")
    return text


class MoveEntry(_Move):
    """A move of one instance. `source` and `serial` identify it, and `target` is its new host."""

    service: ServiceReference = Field(description="NAME within the file's app, or APP.NAME.")


class JobStatusEntry(_JobStatus):
    """The progress of a job, as the leader reports it."""

    admitted: Time | None = None
    started: Time | None = None
    progressed: Time | None = None
    ended: Time | None = None


class JobEntry(_Job):
    """A long-running operation, such as a rollout or a drain."""

    id: Annotated[str, scalar(_parse_job_id), json_type("string", "integer")] = Field(
        "", description="By default the next free number."
    )
    priority: Annotated[int, whole_number(FIRST_PRIORITY, LAST_PRIORITY)] = 0
    planned: Time | None = Field(None, description="When a rebalance's moves were chosen.")
    submitted: Time | None = Field(None, description="By default the snapshot's time.")
    host: HostName = Field("", description="The host to drain, or to make room on.")
    service: ServiceReference = Field("", description="The service to update, or to make room for.")
    moves: tuple[MoveEntry, ...] = Field(
        (), description="The moves, in an order in which each one fits."
    )
    restart_due: Flag = Field(
        False, description="A restart was requested after the job was submitted."
    )
    move_data: Flag = Field(False, description="Instances take their local data with them.")
    bandwidth: Size = Field(0, description="The most data to copy in a second; 0 for no limit.")
    status: JobStatusEntry | None = None

    if TYPE_CHECKING:
        kind: JobKind
        cancelled: bool

    @model_validator(mode="after")
    def _check_job(self) -> Self:
        if (subject := JOB_TRAITS[self.kind].subject) and not getattr(self, subject):
            raise ValueError(f"a {self.kind} needs a `{subject}`; add it")
        if len(self.moves) > MAX_MOVES:
            raise ValueError(f"has more than {MAX_MOVES} moves; split it into several jobs")
        return self

    @property
    def progress(self) -> JobStatus:
        return self.status.to_struct() if self.status else QUEUED

    def to_job(
        self, job_id: str, file_app: str, services: Mapping[str, Service], now: float
    ) -> Job:
        keys: dict[str, object] = {
            "id": job_id,
            "submitted": now if self.submitted is None else self.submitted,
            "service": (key := resolve_service_key(self.service, file_app)),
            "moves": tuple(
                m.to_struct(service=resolve_service_key(m.service, file_app)) for m in self.moves
            ),
        }
        if JOB_TRAITS[self.kind].is_update and (service := services.get(key)):
            # Restarts are counted in the same way as for a placement, so that the two agree.
            keys["restarts"] = service.restarts - self.restart_due
            if "revision" not in self.model_fields_set:
                keys["revision"] = service.revision
        job: Job = self.to_struct(**keys)
        return job
