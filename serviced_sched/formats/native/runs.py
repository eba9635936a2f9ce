"""The `runs` of a snapshot: their history, and the service records of those under way."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, ClassVar, Self

from msgspec.structs import replace
from pydantic import Field, model_validator

from serviced_sched.formats.native.entry import Entry
from serviced_sched.formats.native.networks import NetworkEntry
from serviced_sched.formats.native.records import DerivedEntry, derive_entry
from serviced_sched.formats.native.service import ServiceEntry
from serviced_sched.formats.native.values import Name, whole_number
from serviced_sched.model.names import run_name, service_key
from serviced_sched.model.run import MAX_COMPLETIONS, Run, RunStatus, with_indexes
from serviced_sched.model.service import Service, as_run

if TYPE_CHECKING:  # a type checker cannot follow a computed base class
    _Run = DerivedEntry
    _Status = DerivedEntry
else:
    _Run = derive_entry(Run)
    _Status = derive_entry(RunStatus, "run")


class RunRequestEntry(_Run):
    """What was asked of a run."""

    number: Annotated[int, whole_number(1, 10**15 - 1)]


class RunStatusEntry(_Status):
    """How far a run has come."""

    tasks: Annotated[int, whole_number(0, MAX_COMPLETIONS)]


class RunDefinitionEntry(ServiceEntry):
    """A run's own settings, under the name of its service."""

    is_record: ClassVar[bool] = True


class RunEntry(Entry):
    """One run of a service. Placements name it SERVICE.run-NUMBER."""

    app: Name = Field("", description="By default, the file's app.")
    service: Name
    run: RunRequestEntry
    status: RunStatusEntry | None = None
    definition: RunDefinitionEntry | None = Field(None, description="While it is under way.")

    @model_validator(mode="after")
    def _check_parts(self) -> Self:
        if not (self.status or self.definition):
            raise ValueError("give `status`, `definition` or both")
        if self.definition and not self.definition.batch:
            raise ValueError("its `definition` needs `batch`")
        if self.status and self.definition:
            run, batch = self.run.to_struct(), self.definition.batch
            if isinstance(batch and batch.completions, str) and self.status.tasks != len(run.hosts):
                raise ValueError("a per-host run has one task for each of its `hosts`")
        return self

    def key(self, file_app: str) -> str:
        return run_name(service_key(self.app or file_app, self.service), self.run.number)

    def to_status(self) -> RunStatus | None:
        if not self.status:
            return None
        status: RunStatus = self.status.to_struct(
            run=replace(self.run.to_struct(), hosts=(), done=())
        )
        return replace(status, finished=with_indexes(status.finished, ()))

    def to_service(self, file_app: str, networks: Mapping[str, NetworkEntry]) -> Service | None:
        if not self.definition:
            return None
        service = self.definition.to_service(file_app, networks)
        return as_run(
            replace(service, app=self.app or file_app, name=self.service), self.run.to_struct()
        )
