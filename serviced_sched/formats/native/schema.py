"""A whole definition file, and its description for editors."""

from typing import Annotated, Any, TypeAlias, TypeVar

from pydantic import Field, field_validator
from pydantic.json_schema import GenerateJsonSchema

from serviced_sched.formats.native.data import DataEntry, DiskEntry
from serviced_sched.formats.native.entry import UNLESS_HOPELESS, Entry
from serviced_sched.formats.native.inventory import (
    HostEntry,
    PlacementEntry,
)
from serviced_sched.formats.native.networks import Declarations
from serviced_sched.formats.native.pools import DatastoreEntry, PoolEntry
from serviced_sched.formats.native.projects import ProjectEntry
from serviced_sched.formats.native.records import (
    FilterEntry,
    GrantEntry,
    JobEntry,
    ScheduleEntry,
    SettingsEntry,
    VersionEntry,
)
from serviced_sched.formats.native.service import ServiceEntry
from serviced_sched.formats.native.values import Flag, Name, Time
from serviced_sched.model.names import DEFAULT_APP

SNAPSHOT_KEYS = (
    *("hosts", "placements", "data", "disks", "settings", "history", "jobs", "time"),
    *("grants", "filters", "schedules", "restored"),
)

_Item = TypeVar("_Item")
_Section: TypeAlias = tuple[Annotated[_Item, UNLESS_HOPELESS], ...]


class Document(Entry):
    """An application, an inventory or a whole snapshot."""

    app: Name = Field(DEFAULT_APP, description="The app of whatever names none.")
    apps: _Section[Name] = Field((), description="Further apps that the file speaks for.")
    services: _Section[ServiceEntry] = Field((), description="Placed by priority, then in order.")
    networks: Declarations = Field(default_factory=dict, description="Those that services name.")
    projects: _Section[ProjectEntry] = Field((), description="Added for Compose files.")
    pools: _Section[PoolEntry] = ()
    datastores: _Section[DatastoreEntry] = ()
    hosts: _Section[HostEntry] = Field((), description="Live hosts register themselves.")
    placements: _Section[PlacementEntry] = Field((), description="What is already assigned.")
    data: _Section[DataEntry] = Field((), description="Where volumes and paths hold data.")
    disks: _Section[DiskEntry] = Field((), description="Where sized volumes have their disks.")
    settings: SettingsEntry | None = None
    history: _Section[VersionEntry] = Field((), description="Earlier versions of services.")
    jobs: _Section[JobEntry] = Field((), description="Long operations that are under way.")
    grants: _Section[GrantEntry] = Field((), description="What each app may use.")
    filters: _Section[FilterEntry] = Field((), description="Rules of the job queue.")
    schedules: _Section[ScheduleEntry] = ()
    restored: Flag = Field(
        False, description="The brake is on, as the store has gone back in time."
    )
    time: Time = Field(0.0, description="When the snapshot was taken, in seconds since 1970.")

    @field_validator("services", "pools", "datastores", "hosts", mode="before")
    @classmethod
    def _not_keyed_by_name(cls, value: object) -> object:
        if isinstance(value, dict):
            raise ValueError("must be a list, not a map; start each item like `- name: web`")
        return value

    def named_apps(self) -> set[str]:
        """The apps that it speaks for even if it gives them no service."""
        return (
            {*self.apps, self.app} if {"app", "services"} <= self.model_fields_set else {*self.apps}
        )


class _ForEditors(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: object) -> bool:
        return False  # it would only repeat the key


def json_schema() -> dict[str, Any]:
    """Keys and the kinds of their values. Units and rules between keys are left to the reader."""
    described = Document.model_json_schema(schema_generator=_ForEditors)
    described["title"] = "serviced-sched definitions"
    return {"$schema": _ForEditors.schema_dialect} | described
