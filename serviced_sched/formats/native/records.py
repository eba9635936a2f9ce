"""What a cluster keeps beside its hosts and definitions: settings, earlier versions and jobs."""

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, ClassVar, Self

from pydantic import Field, model_validator

from serviced_sched.formats.native.constraints import ServiceReference
from serviced_sched.formats.native.derived import DerivedEntry, entry_for
from serviced_sched.formats.native.service import ServiceEntry
from serviced_sched.formats.native.source import quoted
from serviced_sched.formats.native.values import (
    Duration,
    Flag,
    HostName,
    Time,
    scalar,
    typed,
    whole,
)
from serviced_sched.model.address_range import parse_range
from serviced_sched.model.job import (
    AUTOMATIC,
    FIRST_PRIORITY,
    LAST_PRIORITY,
    MAX_MOVES,
    QUEUED,
    Job,
    JobKind,
    JobStatus,
    Move,
)
from serviced_sched.model.names import service_key
from serviced_sched.model.service import Service
from serviced_sched.model.settings import DEFAULT_SETTINGS, Settings

if TYPE_CHECKING:  # a type checker cannot follow a computed base class
    _Settings = DerivedEntry
    _Job = DerivedEntry
    _JobStatus = DerivedEntry
    _Move = DerivedEntry
else:
    _Settings, _JobStatus, _Move = map(entry_for, (Settings, JobStatus, Move))
    _Job = entry_for(Job, "restarts")

_JOB_ID = re.compile(rf"{AUTOMATIC}?(?:0|[1-9][0-9]{{0,17}})")
_SUBJECTS: dict[JobKind, str] = {
    "drain": "host",
    "rollout": "service",
    "restart": "service",
    "rollback": "service",
}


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
        if (subject := _SUBJECTS.get(self.kind)) and not getattr(self, subject):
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
        if Job(self.kind).is_update and (service := services.get(key)):
            # Counted as a placement's are, so that the two agree.
            keys["restarts"] = service.restarts - self.restart_due
            if "revision" not in self.model_fields_set:
                keys["revision"] = service.revision
        job: Job = self.value(**keys)
        return job
