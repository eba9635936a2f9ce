"""`Document`, the top level of a definition file, and its JSON schema for editors."""

from typing import Annotated, Any, TypeAlias, TypeVar

from pydantic import Field, field_validator
from pydantic.json_schema import GenerateJsonSchema

from serviced_sched.formats.native.entry import SKIP_AFTER_MANY_PROBLEMS, Entry
from serviced_sched.formats.native.estimates import EstimateEntry
from serviced_sched.formats.native.inventory import (
    HostEntry,
    PlacementEntry,
)
from serviced_sched.formats.native.networks import Declarations
from serviced_sched.formats.native.pools import DatastoreEntry, PoolEntry
from serviced_sched.formats.native.records import (
    FilterEntry,
    GrantEntry,
    JobEntry,
    ScheduleEntry,
    SettingsEntry,
    VersionEntry,
)
from serviced_sched.formats.native.runs import RunEntry
from serviced_sched.formats.native.service import ServiceEntry
from serviced_sched.formats.native.values import Flag, Name, Text, Time
from serviced_sched.formats.native.volume_records import DataEntry, DiskEntry
from serviced_sched.model.names import DEFAULT_APP
from serviced_sched.model.project import MAX_MARKS, Project

SNAPSHOT_KEYS = (
    *("hosts", "placements", "data", "disks", "settings", "history", "jobs", "time"),
    *("grants", "filters", "schedules", "runs", "estimates", "restored"),
)

_Item = TypeVar("_Item")
_Section: TypeAlias = tuple[Annotated[_Item, SKIP_AFTER_MANY_PROBLEMS], ...]

_MAX_PROJECT_TEXT = 200  # kept short, because each of the app's services stores these texts


class ProjectEntry(Entry):
    """The Compose project that an app comes from. The command line adds this entry."""

    app: Name
    folder: Text = Field(description="The project's folder, for use in messages.")
    marks: tuple[Text, ...] = Field(
        (), description="Identifiers of the project. Its checkouts share at least one."
    )
    named_by_folder: Flag = Field(
        False,
        description="The app is named after the folder, so it may not replace another project's.",
    )

    def to_project(self) -> Project:
        marks = tuple(mark[:_MAX_PROJECT_TEXT] for mark in self.marks[:MAX_MARKS])
        return Project(self.folder[-_MAX_PROJECT_TEXT:], marks, self.named_by_folder)


class Document(Entry):
    """A definition file: an application, an inventory of hosts, or a snapshot of a cluster."""

    app: Name = Field(DEFAULT_APP, description="The app of every entry that names no app.")
    apps: _Section[Name] = Field((), description="Other apps that the file covers, for pruning.")
    services: _Section[ServiceEntry] = Field((), description="Placed by priority, then in order.")
    networks: Declarations = Field(
        default_factory=dict, description="The networks that services join."
    )
    projects: _Section[ProjectEntry] = Field((), description="Added for Compose files.")
    pools: _Section[PoolEntry] = ()
    datastores: _Section[DatastoreEntry] = ()
    hosts: _Section[HostEntry] = Field((), description="Live hosts register themselves.")
    placements: _Section[PlacementEntry] = Field(
        (), description="Instances that are already placed."
    )
    data: _Section[DataEntry] = Field((), description="Where volumes and paths hold data.")
    disks: _Section[DiskEntry] = Field((), description="Where sized volumes have their disks.")
    settings: SettingsEntry | None = None
    history: _Section[VersionEntry] = Field((), description="Earlier versions of services.")
    jobs: _Section[JobEntry] = Field((), description="Long-running operations in progress.")
    grants: _Section[GrantEntry] = Field((), description="What each app may use.")
    filters: _Section[FilterEntry] = Field((), description="Rules of the job queue.")
    schedules: _Section[ScheduleEntry] = ()
    runs: _Section[RunEntry] = Field((), description="Runs of batch and scheduled services.")
    estimates: _Section[EstimateEntry] = Field(
        (), description="What services were measured to use."
    )
    restored: Flag = Field(
        False, description="The brake is on, because the store has gone back to an earlier state."
    )
    time: Time = Field(0.0, description="When the snapshot was taken, in seconds since 1970.")

    @field_validator("services", "pools", "datastores", "hosts", mode="before")
    @classmethod
    def _refuse_map(cls, value: object) -> object:
        if isinstance(value, dict):
            raise ValueError("must be a list, not a map; start each item like `- name: web`")
        return value

    def named_apps(self) -> set[str]:
        """Returns the apps that the file covers, even if it gives them no service."""
        return (
            {*self.apps, self.app} if {"app", "services"} <= self.model_fields_set else {*self.apps}
        )


class _EditorSchemaGenerator(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: object) -> bool:
        return False  # a title would only repeat the key


def json_schema() -> dict[str, Any]:
    """Returns a schema of the keys and their types.

    Only the reader checks units, and the rules that involve several keys.
    """
    schema = Document.model_json_schema(schema_generator=_EditorSchemaGenerator)
    schema["title"] = "serviced-sched definitions"
    return {"$schema": _EditorSchemaGenerator.schema_dialect} | schema
